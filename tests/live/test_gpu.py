"""Live checks on a real GPU."""

import functools
import threading

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import gpuemu
from gpuemu_core.live.worker import WORKER
from tests.live.support import counts, outcome, tf32_allowed
from tests.live.test_torch import FAILED, PASSED, randn

pytestmark = pytest.mark.gpu


@triton.jit
def _softmax(x, y, width, padding: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * width + tl.arange(0, BLOCK)
    row = tl.load(x + at, tl.arange(0, BLOCK) < width, other=padding).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(y + at, weights / tl.sum(weights), tl.arange(0, BLOCK) < width)


@triton.jit
def _matmul(a, b, c, SIZE: tl.constexpr, HOW: tl.constexpr = "tf32"):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(c + at, tl.dot(tl.load(a + at), tl.load(b + at), input_precision=HOW))


def launching(padding):
    def softmax(x):
        y = torch.empty_like(x)
        _softmax[(len(x),)](x, y, x.shape[1], padding, triton.next_power_of_2(x.shape[1]))
        return y

    return softmax


def on_gpu(*shape, **options):
    return randn(*shape, **options).cuda()


@pytest.mark.parametrize("rows", [7, 20_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_triton_wrapper_is_judged_without_a_device_sync(rows, dtype):
    right = gpuemu.validate("softmax", name="right")(launching(-float("inf")))
    wrong, x = gpuemu.validate("softmax", name="wrong")(launching(0.0)), on_gpu(rows, 300, dtype=dtype)
    right.__wrapped__(x), wrong.__wrapped__(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        right(x).zero_(), wrong(x), x.zero_()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (outcome("right"), outcome("wrong")) == (PASSED, FAILED)


def test_tf32_is_no_false_alarm():
    def matmul(a, b):
        c = torch.empty_like(a)
        _matmul[(1,)](a, b, c, len(a))
        return c

    for precision in (None, "tf32", "float32"):
        gpuemu.validate(precision=precision, name=str(precision), op="matmul")(matmul)(
            on_gpu(64, 64), on_gpu(64, 64, seed=1)
        )
    assert [outcome(name) for name in ("None", "tf32", "float32")] == [PASSED, PASSED, FAILED]


def test_a_capture_survives_a_check_that_ends_during_it():
    kernel = gpuemu.validate("softmax", sample_rate=1)(launching(-float("inf")))
    x, graph, stream, release = on_gpu(8, 100), torch.cuda.CUDAGraph(), torch.cuda.Stream(), threading.Event()
    WORKER.add(lambda: release.wait(60))
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        kernel(x)
    with torch.cuda.graph(graph, stream=stream):
        release.set()
        assert outcome() == PASSED
        y = kernel(x)
    x.copy_(on_gpu(8, 100, seed=1))
    graph.replay()
    assert torch.allclose(y, x.softmax(-1), atol=1e-6)
    kernel(x)
    assert outcome() == (2, 0, 0, {"capturing a CUDA graph": 1})


@pytest.mark.parametrize("how", ["inside", "above", "backend"])
def test_torch_compile_keeps_its_cuda_graphs(how):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    softmax = launching(-1e30)  # Inductor cannot write down an infinite constexpr.
    inner = gpuemu.validate("softmax", sample_rate=1)(softmax) if how == "inside" else lambda x: x.softmax(-1)
    options = {
        "mode": "reduce-overhead",
        "fullgraph": True,
        "backend": "gpuemu" if how == "backend" else "inductor",
    }
    compiled = torch.compile(lambda x: inner(x * 2) + 1, **options)
    compiled = gpuemu.validate(sample_rate=1)(compiled) if how == "above" else compiled
    for seed in range(5):
        x = on_gpu(8, 100, seed=seed)
        assert torch.allclose(compiled(x), (x * 2).softmax(-1) + 1, atol=1e-6)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert counts().passed >= (5 if how == "above" else 1) and counts().failed == 0


def test_large_weights_and_convolutions():
    model = torch.nn.Sequential(torch.nn.Conv1d(64, 64, 3), torch.nn.Linear(2100, 2100)).cuda()
    gpuemu.validate(torch.compile(model, backend="aot_eager"))(on_gpu(1, 64, 2102))
    assert outcome() == PASSED


SLIGHTLY = 1.0005  # an error of tf32's size


def dot(how, gain=1.0):
    def matmul(a, b):
        c = torch.empty_like(a)
        _matmul[(1,)](a, b, c, len(a), how)
        return c * gain

    return matmul


def natively(function):
    """As an extension does, it fills a tensor where torch cannot see."""

    def kernel(a, b):
        c = torch.empty_like(a)
        with torch._C._DisableTorchDispatch(), tf32_allowed():
            c.copy_(function(a, b))
        return c

    return kernel


@pytest.mark.parametrize("against", [{"op": "matmul"}, {"reference": lambda a, b: a @ b}])
@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (dot("tf32"), PASSED),
        (dot("ieee"), PASSED),
        (dot("tf32x3"), PASSED),
        (dot("tf32", 1.02), FAILED),
        (dot("ieee", SLIGHTLY), FAILED),
        (dot("tf32x3", SLIGHTLY), FAILED),
        (lambda a, b: a @ b * SLIGHTLY, FAILED),
        (natively(torch.mm), PASSED),
        (natively(lambda a, b: a @ b * SLIGHTLY), (0, 0, 1, {})),
    ],
)
def test_float32_is_held_to_what_the_call_ran(kernel, expected, against):
    gpuemu.validate(**against)(lambda a, b: kernel(a, b))(on_gpu(64, 64), on_gpu(64, 64, seed=1))
    assert outcome() == expected


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("kernel", "reference", "expected"),
    [
        (lambda a, b: F.linear(a, b).relu(), lambda a, b: (a @ b.T).relu(), PASSED),
        (dot("ieee", SLIGHTLY), lambda a, b: a @ b, FAILED),
        (natively(lambda a, b: (a + b).softmax(1) * SLIGHTLY), lambda a, b: (a + b).softmax(1), FAILED),
    ],
)
def test_leave_to_use_tf32_excuses_only_a_product_of_torch(kernel, reference, expected, mode):
    with mode(), tf32_allowed():
        gpuemu.validate(reference=reference)(lambda a, b: kernel(a, b))(
            on_gpu(64, 64), on_gpu(64, 64, seed=1)
        )
    assert outcome() == expected


def test_a_compiled_function_inside_a_watched_call_stays_compiled():
    ran = []
    inner = torch.compile(lambda x: x.sin(), backend=lambda graph, _: lambda x: ran.append(1) or graph(x))
    kernel = gpuemu.validate(reference=torch.sin, sample_rate=1)(lambda x: inner(x))
    kernel(x := on_gpu(8, 8)), kernel(x), inner(x)
    assert (len(ran), counts().passed) == (3, 2)


@pytest.mark.parametrize("gain", [1, 1.02])
def test_a_backward_pass_in_tf32(gain):
    @gpuemu.validate("matmul", name="product")
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return dot("tf32")(a, b)

        @staticmethod
        def backward(ctx, dc):
            a, b = (each.T.contiguous() for each in ctx.saved_tensors)
            return dot("tf32")(dc, b), dot("tf32", gain)(a, dc)

    Product.apply(
        on_gpu(64, 64).requires_grad_(), on_gpu(64, 64, seed=1).requires_grad_()
    ).sin().sum().backward()
    assert (outcome("product"), outcome("product (backward)")) == (PASSED, PASSED if gain == 1 else FAILED)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_with_dropout_keeps_its_bits_and_never_waits(dtype):
    def block(x, w):
        return F.dropout(F.gelu(F.linear(x, w)), 0.2) + x

    x, w, found = on_gpu(4, 33, 64, dtype=dtype), on_gpu(64, 64, dtype=dtype, seed=1) / 8, []
    for kernel in (block, gpuemu.validate(reference=block, name="block")(block)):
        given = [x.clone().requires_grad_(), torch.nn.Parameter(w.clone())]
        torch.manual_seed(0)
        gpuemu.flush()
        release = threading.Event()
        WORKER.add(functools.partial(release.wait, 60))
        torch.cuda.set_sync_debug_mode("error")
        try:
            kernel(*given).sin().sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
            release.set()
        found.append([*(each.grad for each in given), torch.cuda.get_rng_state()])
    assert all(map(torch.equal, *found))
    assert (outcome("block"), outcome("block (backward)")) == (PASSED, PASSED)


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("gain", [1, 1.05])
def test_a_large_weight_is_read_in_slices_during_a_capture(has_room, gain, monkeypatch):
    if not has_room:
        monkeypatch.setattr("gpuemu_torch.snapshots._ROOM", 1 << 50)
    w, release = (
        torch.nn.Parameter(torch.randn(16384, 4096, dtype=torch.bfloat16, device="cuda")),
        threading.Event(),
    )
    WORKER.add(lambda: release.wait(60))
    ids, x, graph = torch.tensor([3, 16383], device="cuda"), on_gpu(8), torch.cuda.CUDAGraph()
    with torch.no_grad():
        gpuemu.validate(reference=lambda ids, w: F.embedding(ids, w) @ w.T)(
            lambda ids, w: w[ids] @ w.T * gain
        )(ids, w)
    with torch.cuda.graph(graph):
        y = x + 1
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        release.set()
        assert outcome() == (PASSED if gain == 1 else FAILED)
    graph.replay()
    assert torch.equal(y, x + 1) and torch.cuda.max_memory_allocated() - before < w.nbytes
