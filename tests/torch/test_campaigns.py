"""Campaigns on torch and Triton kernels, emulated."""

import contextlib
import json
from pathlib import Path

import numpy
import pytest
import torch
import torch.nn.functional as F

import gpuemu
from gpuemu_core.adapters import adapter_for
from gpuemu_core.adapters.detect import detect_framework

ROOT = Path(__file__).parents[2]


@pytest.fixture
def in_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


def test_the_demo_kernel_passes(in_checkout):
    result = gpuemu.fuzz(gpuemu.load("flash_attention"), iterations=25, device="emulated")
    assert (result.passed, result.device, list(result.launched)) == (25, "emulated", ["attend"])


def test_the_demo_bug_is_caught_replayed_and_shrunk(cli, in_checkout, tmp_path):
    status, out, _ = cli("fuzz", "flash_attention_buggy", "-n", 30, "--device", "emulated", "--json")
    found = json.loads(out)
    assert status == 1 and found["device_name"] == "sm_90"
    assert all(each["sizes"]["N"] > 64 and each["verdict"]["cause"] == "logic" for each in found["failures"])
    failure = found["failures"][0]
    assert json.loads(cli("reproduce", failure["seed"], "--json")[1])["verdict"] == failure["verdict"]
    shrunk = json.loads(cli("minimize", failure["seed"], "-o", tmp_path / "test_it.py", "--json")[1])
    assert 64 < shrunk["sizes"]["N"] <= 66 and shrunk["shapes"]["q"][0] == 1


def test_a_kernel_that_only_runs_on_the_cpu_is_run_there():
    op = gpuemu.Op("x[N] -> [N]", lambda x: x + torch.arange(len(x)) % 3)
    result = gpuemu.fuzz(lambda x: x + torch.arange(len(x)) % 3, op, iterations=10)
    assert result.ok and result.device == "cpu" and not result.rejected


def test_falling_back_on_torch_is_said():
    result = gpuemu.fuzz(lambda x: torch.softmax(x, -1), "softmax", iterations=5, device="emulated")
    assert result.ok and "no kernel was launched" in str(result)


def test_a_reference_from_a_gpu_test_runs_in_float64():
    weight = torch.full((3,), 0.1)
    seen = set()

    def reference(x):
        steps = [x.float(), x.half(), x.cuda() * weight, torch.ones(3, device="cuda"), torch.arange(3) / 3]
        seen.update(
            step.dtype for step in [*steps, torch.tensor([0.1]), F.softmax(x, 0, dtype=torch.float32)]
        )
        return x

    x = torch.ones(3)
    assert gpuemu.check(gpuemu.Op("x[N] -> [N]", reference), x, x).ok
    assert seen == {torch.float64}


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, upstream):
        return 2 * ctx.saved_tensors[0] * upstream


class HalfTheGradient(Square):
    @staticmethod
    def backward(ctx, upstream):
        return ctx.saved_tensors[0] * upstream


def test_an_autograd_function_is_a_kernel():
    op = gpuemu.Op("x[N] -> [N]", lambda x: x * x, domains={"x": (-9, 9)})
    assert gpuemu.fuzz(Square.apply, op, iterations=10, grad=True).ok
    assert gpuemu.fuzz(HalfTheGradient, op, iterations=10).ok
    assert {each.kind for each in gpuemu.fuzz(HalfTheGradient, op, iterations=10, grad=True).failures} == {
        "gradient"
    }


def test_array_methods_tell_numpy_from_torch_where_a_file_imports_both():
    scope = {"numpy": numpy, "torch": torch}
    exec("def by_numpy(x): return x.copy()\ndef by_torch(x): return x.clone()", scope)
    assert [detect_framework(scope[name]) for name in ("by_numpy", "by_torch")] == ["numpy", "torch"]


def test_an_ambiguous_framework_is_asked_for():
    def kernel(x):
        import jax

        return torch.as_tensor(jax.nn.relu(x))

    with pytest.raises(gpuemu.UsageError, match="jax or torch; pass framework="):
        gpuemu.fuzz(kernel, "relu")


SQUARE = gpuemu.Op(
    "x[N] -> [N]", lambda x: x * x, dims={"N": range(1, 61)}, dtypes=["float32"], domains={"x": (-9, 9)}
)


def compiled_square(late, **options):
    """Each shape is compiled anew. `late` is the backend from the twelfth on, past Dynamo's limit."""
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward if len(graphs) < 12 else late(graph)

    return torch.compile(lambda x: x * x, backend=backend, dynamic=False, **options)


def fuzz_square(kernel):
    return gpuemu.fuzz(kernel, SQUARE, iterations=20, device="cpu", seed=0, framework="torch")


def miscompile(graph):
    return lambda x: [1.01 * each for each in graph(x)]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_every_case_runs_compiled_code(fullgraph):
    assert fuzz_square(compiled_square(lambda graph: graph.forward, fullgraph=fullgraph)).ok
    result = fuzz_square(compiled_square(miscompile, fullgraph=fullgraph))
    assert {each.kind for each in result.failures} == {"mismatch"}


def test_a_function_that_hit_the_limit_before_the_campaign_is_compiled_again():
    kernel = compiled_square(miscompile)
    for size in range(1, 15):
        assert kernel(torch.ones(size)).sum() == size
    assert fuzz_square(kernel).failures


def test_a_suppressed_compiler_error_is_no_pass():
    kernel = compiled_square(lambda graph: 1 / 0)
    with torch._dynamo.config.patch(suppress_errors=True):
        result = fuzz_square(kernel)
    assert not (result.ok or result.failures) and "suppress_errors" in str(result)


def test_endless_recompiling_is_cut_short_and_is_no_pass(monkeypatch):
    monkeypatch.setattr("gpuemu_torch.recompiles.MAX_COMPILATIONS", 1)
    square = compiled_square(lambda graph: graph.forward)
    op = SQUARE.changed(dims={"N": 12})
    result = gpuemu.fuzz(
        lambda x: [square(x[:n]) for n in range(1, 13)][-1], op, iterations=2, device="cpu", framework="torch"
    )
    assert not (result.ok or result.passed) and "recompile_limit" in str(result)


def test_a_compiler_error_that_the_kernel_catches_is_reported_and_one_that_it_lets_out_is_a_crash():
    torch.compiler.reset()
    broken, reported = torch.compile(lambda x: x * x, backend=lambda graph, inputs: 1 / 0), []
    with adapter_for("torch").calling("cpu", ["float32"], reported.append), contextlib.suppress(Exception):
        broken(torch.ones(3))
    assert len(reported) == 1 and "its caller caught BackendCompilerFailed" in str(reported[0])
    result = gpuemu.fuzz(broken, SQUARE, iterations=2, device="cpu", framework="torch")
    assert [each.kind for each in result.failures] == ["crash"] * 2


def test_a_graph_break_is_no_fallback():
    def square(x):
        for _ in range(2):
            torch._dynamo.graph_break()
        return x * x

    assert fuzz_square(torch.compile(square, backend="eager")).ok
