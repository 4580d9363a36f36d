"""Autocast on the emulated device against torch's own, which runs on fake CUDA tensors in any build."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F  # noqa: F401
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

import gpuemu

# `a`, `b` and `c` are 4 by 4, and `u` and `v` are their rows. `i` is an index. `image(a, n)` has n axes.
_UNARY = """acos asin cosh erfinv exp expm1 log log10 log1p log2 reciprocal rsqrt sinh tan square sqrt sin tanh
sigmoid relu abs sum prod mean var norm max"""
_ALONG = "softmax log_softmax cumsum cumprod logsumexp sum prod amax"
_BINARY = """mm matmul add mul pow atan2 dist cdist cosine_similarity tensordot pairwise_distance kron inner
linalg.vecdot trapezoid maximum"""
_LOSSES = """mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss soft_margin_loss
binary_cross_entropy binary_cross_entropy_with_logits hinge_embedding_loss cross_entropy linear"""
CALLS = [
    *(f"torch.{name}(a)" for name in _UNARY.split()),
    *(f"a.{name}(0)" for name in _ALONG.split()),
    *(f"torch.{name}(a, b)" for name in _BINARY.split()),
    *(f"F.{name}(a, b)" for name in _LOSSES.split()),
    *(f"F.{name}(a, i)" for name in ("nll_loss", "cross_entropy", "multi_margin_loss")),
    *(f"F.{name}(a, (4,))" for name in ("rms_norm", "layer_norm")),
    *(f"F.{name}(a)" for name in ("softplus", "normalize", "gelu", "silu", "pdist", "logsigmoid")),
    *(f"torch.{name}(a, b, c)" for name in ("addmm", "addcmul", "addcdiv", "triplet_margin_loss")),
    *(
        f"F.{name}{n}d(image(a, {n + 2}), image(b, {n + 2}))"
        for name in ("conv", "conv_transpose")
        for n in (1, 2, 3)
    ),
    *(
        f"F.interpolate(image(a, 4), scale_factor=2, mode='{mode}')"
        for mode in ("nearest", "bilinear", "bicubic")
    ),
    *(f"torch.linalg.{name}(a)" for name in ("norm", "vector_norm", "matrix_norm")),
    "2**a",
    "a**2",
    "1 / a",
    "a @ b",
    "a.clone().exp_()",
    "torch.exp(a, out=a.clone())",
    "a.norm(dim=1)",
    "a.sum(dtype=torch.float16)",
    "a.softmax(0, torch.float16)",
    "i.sum()",
    "a.double() @ b.double()",
    "torch.mv(a, v)",
    "torch.addmv(u, b, v)",
    "torch.dot(u, v)",
    "torch.vdot(u, v)",
    "torch.addr(a, u, v)",
    "torch.bmm(a.view(1, 4, 4), b.view(1, 4, 4))",
    "torch.baddbmm(c, a.view(1, 4, 4), b.view(1, 4, 4))",
    "torch.linalg.multi_dot([a, b, c])",
    "torch.einsum('ij,ij->ij', a, b)",
    "torch.einsum('ij,jk', a, b)",
    "torch.linalg.matrix_power(a, 3)",
    "torch.scatter_add(u, 0, i, v)",
    "torch.index_put(u, (i,), v)",
    "torch.cat([a, b])",
    "a.renorm(2, 0, 1)",
    "F.pad(a.view(1, 4, 4), (1, 1), mode='reflect')",
    "F.avg_pool3d(image(a, 5), 1)",
    "torch.special.expm1(a)",
    "F.group_norm(a, 2, u, v)",
    "F.layer_norm(a, (4,), u, v)",
    "F.prelu(a, v)",
    "F.bilinear(a, b, c.view(1, 4, 4))",
    "F.scaled_dot_product_attention(a.view(1, 4, 4), b.view(1, 4, 4), c.view(1, 4, 4))",
    "F.embedding(i, a)",
    "a.sum_to_size(4)",
    "torch.cross(u.narrow(0, 0, 3), v.narrow(0, 0, 3), 0)",
    "torch.rnn_tanh_cell(a, b, c, c)",
]
MIXTURES = ["low low low", "wide wide wide", "wide low low", "low wide wide"]


def outcome(call, dtypes):
    a, b, c = (torch.full((4, 4), 0.25, dtype=dtype, device="cuda") for dtype in dtypes)
    names = {"a": a, "b": b, "c": c, "i": torch.zeros(4, dtype=torch.int64, device="cuda")}
    names |= {"u": a.select(0, 0), "v": b.select(0, 0), "image": lambda x, n: x.view(4, 4, *[1] * (n - 2))}
    try:
        with warnings.catch_warnings(action="ignore"):
            return [result.dtype for result in tree_leaves(eval(call, globals(), names))]
    except RuntimeError as error:
        if "unsafe to autocast" not in str(error):
            raise
        return "refused"


@contextlib.contextmanager
def on_fake_tensors(low):
    """`torch.autocast` would switch itself off where there is no GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", low)
    try:
        with FakeTensorMode():
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


@pytest.mark.parametrize("mixture", MIXTURES)
@pytest.mark.parametrize(
    ("low", "mode"), [(torch.float16, torch.enable_grad), (torch.bfloat16, torch.inference_mode)]
)
def test_results_have_the_dtypes_that_cuda_gives(low, mode, mixture):
    dtypes = [low if word == "low" else torch.float32 for word in mixture.split()]
    calls = [call for call in CALLS if mixture in MIXTURES[:2] or "b" in call or "v" in call]
    with on_fake_tensors(low):
        expected = {call: outcome(call, dtypes) for call in calls}
    with gpuemu.emulate(), torch.autocast("cuda", low), mode():
        assert {call: outcome(call, dtypes) for call in calls} == expected


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_recurrent_layers_run_in_float16_as_on_an_h200(layer):
    with gpuemu.emulate():
        model, x = layer(4, 4).cuda(), torch.randn(3, 2, 4, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            y, _ = model(x)
        assert y.dtype == torch.float16
        torch.testing.assert_close(y.float(), model(x)[0], atol=5e-3, rtol=0)
        y.sum().backward()
        assert model.weight_ih_l0.grad.dtype == torch.float32


def test_values_and_gradients_are_those_of_the_casts():
    with gpuemu.emulate():
        x, w = torch.randn(8, 8, device="cuda"), torch.randn(8, 8, device="cuda", requires_grad=True)
        with torch.autocast("cuda", torch.bfloat16):
            automatic = (x @ w).softmax(0)
        manual = (x.bfloat16() @ w.bfloat16()).float().softmax(0)
        assert automatic.is_cuda and torch.equal(automatic, manual)
        assert torch.equal(*(torch.autograd.grad(y, w, x)[0] for y in (automatic, manual)))


@pytest.mark.parametrize(("cached", "inside"), [(True, 1), (False, 2)])
def test_the_cast_of_a_weight_is_kept_until_the_block_ends(cached, inside):
    with gpuemu.emulate():
        x, w = torch.ones(1, 1, device="cuda"), torch.ones(1, 1, device="cuda", requires_grad=True)
        with torch.autocast("cuda", cache_enabled=cached):
            x @ w
            w.data += 1
            assert (x @ w).item() == inside
        with torch.autocast("cuda"):
            assert (x @ w).item() == 2


def test_cpu_tensors_follow_only_the_cpus_autocast():
    with gpuemu.emulate():
        x = torch.ones(4, 4, device="cuda")
        with torch.autocast("cuda"):
            assert (x.cpu() @ x.cpu()).dtype == torch.float32
        with torch.autocast("cpu"):
            assert (x @ x).dtype == torch.float32
            assert (x.cpu() @ x.cpu()).dtype == torch.bfloat16


def test_a_custom_operator_has_its_own_rule_or_autocast_inside():
    def product(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    ruled, plain = (
        torch.library.custom_op(f"autocast_test::{name}", product, mutates_args=())
        for name in ("ruled", "plain")
    )
    ruled.register_autocast("cuda", torch.bfloat16)
    with gpuemu.emulate():
        x = torch.ones(4, 4, device="cuda")
        with torch.autocast("cuda", torch.float16):
            assert (ruled(x).dtype, plain(x).dtype) == (torch.bfloat16, torch.float16)
            assert ruled(x).is_cuda and ruled(x.cpu()).dtype == torch.float32
        assert ruled(x).dtype == plain(x).dtype == torch.float32
