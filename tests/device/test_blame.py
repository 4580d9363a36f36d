"""A bug in an engine says nothing about the kernel that it was running."""

import pytest
import torch
import triton
import triton.language as tl

import gpuemu
from gpuemu_triton.engine import launch

OP = gpuemu.Op("x[N] -> [N]", lambda x: 2 * x, dtypes=["float32"], layouts=["contiguous"], dims={"N": [16]})


@triton.jit
def _double(x, y):
    at = tl.arange(0, 16)
    tl.store(y + at, 2 * tl.load(x + at))


def double(x, grid=(1,)):
    y = torch.empty_like(x)
    _double[grid](x, y)
    return y


def campaign(kernel):
    return gpuemu.fuzz(kernel, OP, iterations=6, device="emulated", engine="ttir")


def test_an_engines_own_error_is_neither_a_fault_nor_a_pass(monkeypatch, cli, tmp_path):
    assert campaign(double).ok
    monkeypatch.setattr(launch, "_first_frame", None)
    result = campaign(double)
    assert result.exit_status == 3 and "gpuemu itself failed on _double: TypeError" in str(result)
    script = f"import torch; from {__name__} import double; double(torch.ones(16, device='cuda'))"
    (tmp_path / "script.py").write_text(script)
    assert cli("run", tmp_path / "script.py")[0] == 3


@pytest.mark.parametrize("grid", [(1.5,), (-1,), (1, 70_000)])
def test_a_callers_own_mistake_is_still_a_crash(grid):
    assert {case.kind for case in campaign(lambda x: double(x, grid)).failures} == {"crash"}
