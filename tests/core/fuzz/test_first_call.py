import json

import numpy as np
import pytest

import gpuemu

FIRST_CALL = """
import ctypes, os, pathlib
import numpy as np

calls = []

def wrong_at_first(x):
    calls.append(x)
    return np.maximum(x, x.dtype.type(len(calls) == 1))

def dies_at_the_first_size(x):
    if x.shape == (2, 64) and x.dtype == "float32":
        ctypes.string_at(0)
    return np.maximum(x, x.dtype.type(0))
"""


@pytest.mark.parametrize(
    ("name", "kind"), [("wrong_at_first", "mismatch"), ("dies_at_the_first_size", "crash")]
)
def test_a_fault_on_the_first_call_is_reported_and_replays(cli, tmp_path, monkeypatch, name, kind):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "first.py").write_text(FIRST_CALL)
    status, out, _ = cli("fuzz", f"first.py:{name}", "--op", "relu", "-n", 4, "--json")
    result = json.loads(out)
    (failure,) = result["failures"]
    assert (status, result["iterations"], failure["kind"]) == (1, 4, kind)
    assert cli("reproduce", failure["seed"])[0] == 1


def test_trying_a_rank_that_the_kernel_does_not_take_is_no_fault():
    def flat_only(x):
        if x.ndim != 1:
            raise IndexError
        return np.maximum(x, x.dtype.type(0))

    assert gpuemu.fuzz(flat_only, "relu", iterations=4).ok


def test_a_tail_that_needs_the_cpu_is_still_checked():
    torch = pytest.importorskip("torch")
    pytest.importorskip("triton")

    def row_max(fill):
        def kernel(x):
            if spare := -x.shape[1] % 32:
                x = torch.cat([x, torch.full((len(x), spare), fill, dtype=x.dtype)], 1)
            return x.amax(1)

        return kernel

    op = gpuemu.Op("x[B, H] -> [B]", lambda x: x.amax(1), dims={"H": range(1, 200), "B": range(1, 9)})
    right = gpuemu.fuzz(row_max(-torch.inf), op, iterations=14)
    assert right.ok and not right.rejected and "CPU-only code" in str(right)
    assert gpuemu.fuzz(row_max(0.0), op, iterations=14).failed


def test_a_module_class_is_explained():
    torch = pytest.importorskip("torch")
    with pytest.raises(gpuemu.UsageError, match="give an instance"):
        gpuemu.fuzz(torch.nn.ReLU, "relu")
    with pytest.raises(gpuemu.UsageError, match="give an instance"):
        gpuemu.Op("x[N] -> [N]", torch.nn.ReLU)


def test_an_autograd_function_may_call_its_context_anything():
    torch = pytest.importorskip("torch")

    class Classic(torch.autograd.Function):
        @staticmethod
        def forward(self, x):
            return x.relu()

    class Split(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x.relu()

        @staticmethod
        def setup_context(ctx, inputs, output): ...

    for kernel in (Classic, Split):
        gpuemu.assert_valid(kernel, op="relu", iterations=4, framework="torch", device="cpu")
