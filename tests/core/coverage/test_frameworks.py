"""What a campaign's call records of kernels in each framework."""

import linecache
import logging
from dataclasses import replace

import pytest
import torch

from gpuemu_core.inputs.case import Case
from gpuemu_core.model.options import Options
from gpuemu_core.model.unreached import unreached
from gpuemu_core.run.calls import call_kernel
from gpuemu_core.run.subject import prepare


@pytest.fixture(autouse=True)
def recording_never_fails(caplog):
    caplog.set_level(logging.DEBUG, "gpuemu.coverage")
    yield
    assert not [each.exc_text for each in caplog.get_records("call") if each.name == "gpuemu.coverage"]


def recorded(kernel, **options):
    """Made twice: the second call finds every cache warm, and has to record the same."""
    subject = prepare(kernel, "relu", Options(dtypes=["float32"], **options))
    case = Case(subject.op, sizes={"...": [3], "H": 40})
    first, second = (call_kernel(replace(subject, records_coverage=True), case) for _ in range(2))
    assert first.raised is None
    assert first.observation.device.coverage == second.observation.device.coverage
    return first.observation.device.coverage


def branches(coverage):
    """By the comment at the end of the line."""
    ours = [each for each in coverage.visits if each.site.number < 0]
    assert {each.site.file for each in ours} == {__file__}
    assert not any(each.excused for each in ours)
    return {
        linecache.getline(*each.site[:2]).partition("  # ")[2].strip(): set(each.outcomes) for each in ours
    }


def texts(coverage):
    return {each.text for each in coverage.conditions}


def test_triton_with_its_heuristics_grid_and_backward():
    import triton
    import triton.language as tl

    @triton.jit
    def gate(x, g, N: tl.constexpr):
        if N == 2880:  # folded
            x = x + 0
        return tl.where(x > 0, g, 0.0)

    @triton.heuristics({"EVEN": lambda given: given["size"] % 96 == 0})
    @triton.jit
    def launched(X, G, Y, size, N: tl.constexpr, EVEN: tl.constexpr):
        at = tl.program_id(0) * 64 + tl.arange(0, 64)
        if size > 1 << 30:  # It is in the IR, and the engine's to report.
            at += 0
        tl.store(Y + at, gate(tl.load(X + at, at < size), tl.load(G + at, at < size), N), at < size)

    def run(x, g, width):
        x, y, size = x.contiguous(), torch.empty(x.shape, device=x.device), x.numel()
        launched[lambda meta: (triton.cdiv(size, 64),)](x, g.contiguous(), y, size, width)
        return y

    class Relu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.tiles = x.size(-1) // 8
            return run(x, x, x.size(-1))

        @staticmethod
        def backward(ctx, g):
            if ctx.tiles == 77 and g.stride(-1) == 1:  # backward
                pass
            return run(ctx.saved_tensors[0], g, g.size(-1))

    found = recorded(Relu.apply, device="emulated", engine="ttir", grad=True, framework="torch")
    assert branches(found) == {"folded": {"false"}, "backward": {"false"}}
    wanted = {"x_shape_m1 == 2880", "x_shape_m1 // 8 == 77 and g_stride_m1 == 1"}
    assert wanted | {"given_size % 96 == 0", "size % 64 == 0"} <= texts(found)


def test_an_argument_of_1_and_a_kept_kernel_leave_no_false_gap():
    import triton
    import triton.language as tl

    @triton.jit
    def copy(X, Y, n, MODE: tl.constexpr):
        at = tl.arange(0, 128)
        x = tl.load(X + at, at < 120)
        if n == 1:  # one
            tl.store(Y + 119, 0.0)
        if MODE == 7:  # mode
            x *= 2
        tl.store(Y + at, x, at < 120)

    def kernel(x):
        y = torch.empty_like(x)
        copy[(1,)](x, y, 1, 0)
        kept = copy[(1,)](x, y, 2, 0)
        copy.warmup(x, y, 2, 7, grid=(1,))[(1, 1, 1)](x, y, 2, 7)
        return y if kept else x

    found = unreached(recorded(kernel, device="emulated", engine="ttir", framework="torch"))
    lines = [linecache.getline(file, gap.line).strip() for gap, file in found.items()]
    assert lines == ["return y if kept else x"]


def test_a_custom_operator():
    @torch.library.custom_op("coverage_test::relu", mutates_args=())
    def relu(x: torch.Tensor) -> torch.Tensor:
        return x.clamp(min=0) if x.shape[-1] != 1440 else x.clone()  # inside

    assert branches(recorded(lambda x: relu(x), device="emulated", framework="torch")) == {"inside": {"true"}}


def test_a_compiled_function_is_read_and_dynamo_meets_none_of_the_recording():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend)
    def compiled(x):
        x = x.relu()
        torch._dynamo.graph_break()
        return x * 1

    @torch.compile(backend=backend, fullgraph=True)
    def whole(x):
        if x.shape[-1] == 1440:  # compiled
            return x
        return x.relu()

    def kernel(x):
        y = compiled(whole(x))
        return y if len(x) != 4321 else x  # after

    found = recorded(kernel, device="cpu", framework="torch")
    assert branches(found) == {"compiled": {"false"}, "after": {"true"}}
    assert len(graphs) == 3


def test_jax_under_jit_and_in_a_custom_gradient():
    import jax
    import jax.numpy as jnp

    @jax.jit
    def jitted(x):
        n = x.shape[-1]
        return x if n == 1440 else jnp.maximum(x, 0)  # jitted

    @jax.custom_vjp
    def relu(x):
        return jitted(x)

    def backward(x, g):
        return (g if g.size == 4321 else jnp.where(x > 0, g, 0),)  # backward

    relu.defvjp(lambda x: (jitted(x), x), backward)
    found = recorded(lambda x: relu(x), framework="jax", grad=True)
    assert branches(found) == {"jitted": {"false"}, "backward": {"false"}}
    assert texts(found) == {"x_shape_m1 == 1440", "g_size == 4321"}
    assert texts(recorded(jitted, framework="jax")) == {"x_shape_m1 == 1440"}
