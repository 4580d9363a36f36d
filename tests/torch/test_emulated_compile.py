"""`torch.compile` on the emulated device."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch._inductor import config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gpuemu
from gpuemu_core.sdk.basics import Unsupported
from tests.device.kernels import scale, session
from tests.live.conftest import fresh_counts  # noqa: F401
from tests.live.support import counts
from tests.torch.test_compile import fresh_compiler  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:TensorFloat32")
# Inductor's own switch for testing: in GPU code, and only there, relu becomes x + 1.
WRONG_RELU = {"triton.inject_relu_bug_TESTING_ONLY": "accuracy"}


@pytest.fixture
def emulated():
    with gpuemu.emulate(engine="ttir") as seen:
        yield seen


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device="cuda", dtype=dtype, requires_grad=True)


def with_gradients(function, *inputs):
    result = function(*inputs)
    upstream = torch.linspace(-1, 1, result.numel()).view(result.shape).to(result)
    return result, *torch.autograd.grad(result, inputs, upstream)


def assert_like_eager(function, *inputs, compiled=None, **tolerances):
    got = with_gradients(compiled or torch.compile(function, fullgraph=True), *inputs)
    assert all(each.is_cuda for each in got)
    torch.testing.assert_close(got, with_gradients(function, *inputs), **tolerances)


def generated(seen):
    return [each.kernel for each in seen.launches if each.kernel.startswith("triton_")]


def test_forward_and_backward_over_a_graph_break_and_changing_shapes(emulated):
    def function(x):
        y = checkpoint(torch.sin, x, use_reentrant=False) * torch.tensor(2.0, device=x.device)
        torch._dynamo.graph_break()
        return y[:, 1:].softmax(-1)

    compiled = torch.compile(function, dynamic=True)
    for rows in (3, 5):
        before = len(generated(emulated))
        assert_like_eager(function, randn(rows, 20), compiled=compiled)
        assert len(generated(emulated)) - before >= 4


def test_the_program_sees_the_sessions_gpu_and_its_own_kernel_is_checked():
    def function(x, skip):
        assert x.is_cuda and torch.cuda.is_available()
        return scale(x + torch.cuda.get_device_properties(x.device).major, skip=skip).neg()

    compiled = torch.compile(function, fullgraph=True, dynamic=False)
    with gpuemu.emulate(arch="sm_80") as seen:
        assert compiled(torch.ones(40, device="cuda"), 0).tolist() == [-18] * 40
        assert [each.kernel[:10] for each in seen.launches] == ["triton_poi", "scale_kern", "triton_poi"]
        with pytest.raises(gpuemu.KernelFault, match="written"):
            compiled(torch.ones(40, device="cuda"), 1).cpu()


def test_code_is_not_shared_between_devices_or_archs():
    targets = []

    def backend(graph, inputs):
        where = torch.cuda.get_device_capability() if inputs[0].is_cuda else "cpu"
        return lambda *given: targets.append(where) or graph(*given)

    compiled = torch.compile(lambda x: x + 1, backend=backend)
    for _ in range(2):
        compiled(torch.ones(3))
        for arch in ("sm_80", "sm_90"):
            with gpuemu.emulate(arch=arch):
                compiled(torch.ones(3, device="cuda"))
                compiled(torch.ones(3))
    assert targets == ["cpu", (8, 0), "cpu", (9, 0), "cpu"] * 2


def test_inductor_compiles_for_each_arch_and_leaves_its_own_caches_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    for arch in ("sm_80", "sm_90"):
        with gpuemu.emulate(arch=arch, engine="ttir"):
            torch.compile(lambda x: x * 5 - 2)(torch.ones(3, device="cuda"))
        sources = "".join(path.read_text() for path in (tmp_path / f"gpuemu_{arch}").rglob("*.py"))
        assert f"cc={arch[3:]}," in sources
    assert not {path.name for path in tmp_path.iterdir()} & {"fxgraph", "aotautograd"}
    assert torch.utils._triton.has_triton() == torch.cuda.is_available()


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("arch", "dtype", "heads", "width", "kernel"),
    [
        ("sm_90", torch.float16, 1, 8, "cudnn"),
        ("sm_80", torch.float16, 1, 12, "flash"),
        ("sm_90", torch.float32, 2, 8, "efficient"),
    ],
)
def test_attention_calls_the_kernel_that_the_gpu_would(arch, dtype, heads, width, kernel):
    def attend(q, k, v, bias=None):
        return F.scaled_dot_product_attention(q, k, v, bias, is_causal=bias is None, enable_gqa=heads == 1)

    with gpuemu.emulate(arch=arch), Operators() as seen:
        inputs = [randn(2, each, 5, width, dtype=dtype) for each in (2, heads, heads)]
        inputs += [randn(2, 1, 5, 5)] * (kernel == "efficient")
        compiled, tolerance = torch.compile(attend, backend="aot_eager"), 64 * torch.finfo(dtype).eps
        assert_like_eager(attend, *inputs, compiled=compiled, atol=tolerance, rtol=0)
    assert f"_scaled_dot_product_{kernel}_attention_backward.default" in seen.names


def test_attentions_dropout_is_the_same_backward(emulated):
    attend = torch.compile(
        lambda v: F.scaled_dot_product_attention(x, x, v, dropout_p=0.5), backend="aot_eager"
    )
    x, v = randn(1, 1, 8, 8).detach(), torch.eye(8, device="cuda")[None, None].requires_grad_()
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        weights = attend(v)
    assert 8 < (weights == 0).sum() < 56
    torch.testing.assert_close(torch.autograd.grad(weights, v, v)[0], weights.mT)


def test_a_convolution_gets_a_gpus_layout(emulated):
    x, weight = randn(2, 4, 6, 6, dtype=torch.float64), randn(8, 4, 3, 3, dtype=torch.float64)
    with torch.no_grad():
        x = x.contiguous(memory_format=torch.channels_last)
        got = torch.compile(lambda: F.conv2d(x, weight).relu())()
        torch.testing.assert_close(got, F.conv2d(x, weight).relu())


def test_each_template_config_can_be_asked_for():
    compiled, texts = torch.compile(lambda x: (x @ x).relu(), mode="max-autotune"), []
    for wanted in (0, 3, 0):
        with session(config=wanted, engine="ttir") as seen:
            x = torch.randn(48, 48, device="cuda")
            torch.testing.assert_close(compiled(x), (x @ x).relu(), atol=1e-4, rtol=0)
        (launch,) = seen.launches
        assert launch.kernel.startswith("triton_tem") and launch.configs > 3
        assert "CUDA graphs were not captured" in seen.warnings[0]
        texts.append(launch.config)
    assert texts[0] == texts[2] != texts[1]


def test_flex_attention(emulated):
    from torch.nn.attention.flex_attention import flex_attention

    def causal(score, batch, head, row, column):
        return torch.where(row >= column, score, -torch.inf)

    q = torch.randn(1, 1, 130, 16, device="cuda")
    got = torch.compile(flex_attention)(q, q, q, causal)
    torch.testing.assert_close(got, F.scaled_dot_product_attention(q, q, q, is_causal=True))
    assert any(name.startswith("triton_tem") for name in generated(emulated))
    with pytest.warns(UserWarning, match="without torch.compile"):
        torch.testing.assert_close(got, flex_attention(q, q, q, causal))


def test_compiled_code_can_be_captured_but_an_eager_branch_cannot():
    compiled, graph = torch.compile(lambda x: x.cos() + 2), torch.cuda.CUDAGraph
    with session(engine="ttir"):
        x = torch.ones(3, device="cuda")
        compiled(x)
        with torch.cuda.graph(captured := graph()):
            result = compiled(x)
        x.zero_()
        captured.replay()
        assert result.tolist() == [3] * 3
        with pytest.raises(Unsupported, match="cond cannot be captured"), torch.cuda.graph(graph()):
            torch.cond(x[0] > 0, torch.sin, torch.cos, (x,))


def test_a_language_model_passes(emulated):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, use_cache=False)).cuda()
    with torch.no_grad():
        torch.compile(model, backend="gpuemu")(torch.randint(50, (2, 7), device="cuda"))
    assert gpuemu.flush(120) and len(generated(emulated)) > 5
    assert {(each.passed, each.failed) for each in gpuemu.stats().values()} == {(1, 0)}


def rectified(x):
    return (x * 2).relu().exp()


def test_the_decorator_fails_wrong_gpu_code(emulated):
    gpuemu.validate(torch.compile(rectified, options=WRONG_RELU))(randn(9))
    assert (counts().passed, counts().failed) == (0, 1)


def test_the_decorator_does_not_pass_code_that_ran_eagerly(emulated):
    with torch.compiler.set_stance("force_eager"):
        gpuemu.validate(torch.compile(rectified))(randn(9))
    assert (counts().passed, counts().inconclusive) == (0, 1)


def test_the_decorator_follows_autocast(emulated):
    def function(x):
        with torch.autocast("cuda", torch.bfloat16):
            return x @ x, (x @ x).exp()

    gpuemu.validate(torch.compile(function), mode="raise")(randn(4, 4).detach())
    assert counts().passed == 1


def test_the_backend_names_the_operation_that_goes_wrong(emulated, monkeypatch):
    monkeypatch.setenv("GPUEMU_MODE", "raise")
    with pytest.raises(gpuemu.ValidationError, match="first operation to diverge is relu"):
        torch.compile(rectified, backend="gpuemu", options=WRONG_RELU)(randn(9).detach())


@pytest.mark.parametrize("options", [{}, WRONG_RELU], ids=["right", "wrong"])
def test_a_campaign_runs_the_gpus_code(options):
    compiled = torch.compile(lambda x: x.relu(), dynamic=True, options=options)
    op = gpuemu.Op("x[N] -> [N]", reference=lambda x: x.clip(0), dims={"N": (5, 300)})
    result = gpuemu.fuzz(
        compiled, op, iterations=3, dtypes=["float32"], device="emulated", framework="torch", engine="ttir"
    )
    assert (result.device, list(result.launched), result.ok) == (
        "emulated",
        ["triton_poi_fused_relu_0"],
        not options,
    )
    assert {each.kind for each in result.failures} == ({"mismatch"} if options else set())


def wrong_derivative(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
        node.target = torch.ops.aten.sin.default


def test_a_program_is_compared_with_its_eager_code():
    with session(spans="program", engine="ttir") as seen:
        with_gradients(torch.compile(lambda x: x.sin() * 3), randn(9))
        assert not seen.raised and sum(each.passed for each in gpuemu.stats().values()) == 2
        with pytest.raises(gpuemu.KernelFault, match=r"graph rectified .* differs from eager"):
            torch.compile(rectified, options=WRONG_RELU)(randn(9))
        with config.patch(post_grad_custom_post_pass=wrong_derivative):
            result = torch.compile(lambda x: x.sin() * 4)(randn(9))
            with pytest.raises(gpuemu.KernelFault, match=r"graph backward .* differs from eager"):
                result.sum().backward()
    assert len(seen.record().findings) == 2


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 64})], key=[])
@triton.jit
def unmasked_kernel(x, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at))


def test_a_program_has_every_config_checked():
    def copy(x):
        out = torch.empty_like(x)
        unmasked_kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out)
        return out

    with session(spans="program"), pytest.raises(gpuemu.KernelFault) as caught:
        torch.compile(copy)(torch.ones(32, device="cuda"))
    assert caught.value.kind == "out_of_bounds" and "BLOCK=64" in caught.value.details["config"]


def on_a_side_stream(x):
    with torch.cuda.stream(torch.cuda.Stream()):
        return x + 1


@pytest.mark.parametrize(
    ("function", "options", "reason"),
    [(on_a_side_stream, {}, "streams and events"), (rectified, {"cpp_wrapper": True}, "C\\+\\+ wrapper")],
)
def test_what_cannot_be_emulated_is_refused(function, options, reason):
    with session() as seen, pytest.raises(Unsupported, match=reason):
        torch.compile(function, options=options)(randn(3))
    assert seen.record().unchecked


@pytest.mark.parametrize(
    ("settings", "backend", "reason"),
    [
        ({"suppress_errors": True}, lambda graph, inputs: 1 / 0, "suppress_errors"),
        ({"recompile_limit": 1}, "eager", "recompile_limit"),
    ],
)
def test_falling_back_on_eager_code_is_on_record(settings, backend, reason):
    compiled = torch.compile(lambda x: x + 1, backend=backend, dynamic=False)
    with session() as seen, torch._dynamo.config.patch(settings):
        assert [compiled(torch.ones(size, device="cuda")).sum().item() for size in (2, 3)] == [4, 6]
    assert reason in seen.record().unchecked[0]
