"""Correct kernels that decline some inputs, in the ways that people write it. Each must pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import gpuemu
from tests.verdicts.launchers import in_torch, silu
from tests.verdicts.wrong_kernels import np_silu

RIGHT = {}


def right(op="silu", framework="torch", **options):
    def register(kernel):
        RIGHT[kernel.__name__] = (kernel, op, {"framework": framework, **options})
        return kernel

    return register


@right()
def asserts_without_a_message(x):
    assert x.is_cuda and x.is_contiguous()
    return silu(x)


@right()
def raises_a_type_of_its_own(x):
    if x.shape[-1] % 2:
        raise type("NoKernelForThat", (Exception,), {})("sorry")
    return silu(x)


@right()
def raises_in_words_that_sound_like_a_crash(x):
    if x.shape[-1] % 2:
        raise RuntimeError("cannot reshape or broadcast: index out of bounds")
    return silu(x)


@right()
def unpacks_a_shape(x):
    _batch, _length, _width = x.shape
    return silu(x)


@right()
def unpacks_a_shape_that_it_has_named(x):
    dims = x.shape
    _batch, _length, _width = dims
    return silu(x)


def prepared(x):
    x = x.contiguous()
    assert x.shape[-1] % 2 == 0
    return x


@right()
def has_a_helper_that_returns_what_it_checked(x):
    return silu(prepared(x))


@right(framework="tf", dtypes=["float32"], iterations=10)
def asserts_in_a_graph(x):
    import tensorflow as tf

    @tf.function
    def traced(x):
        tf.debugging.assert_equal(tf.shape(x)[-1] % 2, 0)
        return tf.nn.silu(x)

    return traced(x)


@right(framework="tf", dtypes=["float32"], iterations=6)
def asserts_its_rank_in_tensorflow(x):
    import tensorflow as tf

    tf.debugging.assert_rank(x, 3)
    return tf.nn.silu(x)


@right()
def scales_and_pads_before_it_checks_a_size(x):
    doubled = torch.nn.functional.pad(2 * x.float(), (0, 3), value=-1e4)
    width = x.shape[-1]
    assert width % 2 == 0 and doubled.is_cuda
    return silu(doubled[..., :width] / 2).to(x.dtype)


@right("matmul", iterations=8, device="cpu")
def takes_only_batches(a, b):
    return torch.bmm(a.float(), b.float()).to(a.dtype)


@right()
def reads_a_third_axis(x):
    return silu(x) if x.size(2) else x


@right()
def calls_torch_check(x):
    torch._check(x.shape[-1] % 2 == 0, lambda: "odd")
    return silu(x)


def needs_even_rows(function):
    @functools.wraps(function)
    def checked(x):
        x = x.contiguous()
        if x.shape[-1] % 2:
            raise ValueError("odd")
        return function(x)

    return checked


@right()
@needs_even_rows
def is_guarded_by_a_decorator(x):
    return silu(x)


@right()
def allocates_casts_and_pads_first(x):
    out, wide = torch.empty_like(x), x.float().contiguous()
    table = torch.arange(x.shape[-1], device=x.device).float().cos()
    padded = torch.nn.functional.pad(wide, (0, 3))
    assert x.shape[-1] % 2 == 0 and padded.ndim == 2 and len(table)
    return out.copy_(silu(wide))


@right(framework="numpy")
def allocates_first_in_numpy(x):
    out = np.empty(x.shape, x.dtype)
    assert x.shape[-1] % 2 == 0
    out[...] = np_silu(x)
    return out


@right()
def checks_the_range_of_its_input(x):
    largest = x.abs().max()
    assert largest < 50
    return silu(x)


@right(iterations=52)
def checks_its_input_after_making_a_table(x):
    table = torch.arange(x.shape[-1], device=x.device).float().cos()
    assert x.abs().max() < 50 and len(table)
    return silu(x)


@right()
def rewords_a_failed_lookup(x):
    try:
        warps = {0: 4}[x.shape[-1] % 2]
    except KeyError:
        raise ValueError("no config for odd rows") from None
    return silu(x, num_warps=warps)


@right()
def has_a_table_of_dtypes(x):
    return silu(x, num_warps={torch.float32: 4, torch.float16: 8}[x.dtype])


@right(device="cpu")
def meets_a_dtype_that_torch_lacks(x):
    return in_torch(x) + 0 * torch.linalg.inv(torch.eye(2, dtype=x.dtype))[0, 1]


@right()
def views_its_input(x):
    return silu(x.view(-1)).view(x.shape)


@triton.jit
def _square_tile(a, b, c, M: tl.constexpr, K: tl.constexpr, N: tl.constexpr):
    m, k, n = tl.arange(0, M), tl.arange(0, K), tl.arange(0, N)
    left, other = tl.load(a + m[:, None] * K + k), tl.load(b + k[:, None] * N + n)
    tl.store(c + m[:, None] * N + n, tl.dot(left, other, input_precision="ieee"))


SMALL_DOT = gpuemu.Op(
    "a[16, K], b[K, 16] -> [16, 16]", lambda a, b: a @ b, dims={"K": range(4, 33, 4)}, dtypes=["float32"]
)


@right(SMALL_DOT)
def meets_the_limits_of_a_dot(a, b):
    c = a.new_empty(16, 16)
    _square_tile[(1,)](a.contiguous(), b.contiguous(), c, 16, len(b), 16)
    return c


@right(grad=True, dtypes=["float32"])
class refuses_in_backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, y := silu(x))
        return y

    @staticmethod
    def backward(ctx, upstream):
        x, _ = ctx.saved_tensors
        assert upstream.is_contiguous()
        return torch.ops.aten.silu_backward(upstream, x)


@right(framework="jax", dtypes=["float32"], iterations=10)
@jax.jit
def asserts_while_traced(x):
    assert x.shape[-1] % 2 == 0
    return x * jax.nn.sigmoid(x.astype(jnp.float32))


@pytest.mark.parametrize("name", RIGHT)
def test_a_deliberate_refusal_is_no_fault(name):
    kernel, op, options = RIGHT[name]
    result = gpuemu.fuzz(kernel, op, **{"iterations": 26, **options})
    assert result.ok and (result.rejected or result.scope.refused["ranks"]), result
    assert "Refused: " in str(result)


def without_autocast(x):
    with torch.autocast(x.device.type, enabled=False):
        return in_torch(x) * torch.ones(x.shape[-1], dtype=x.dtype)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: torch.from_numpy(np_silu(x.float().numpy())).to(x.dtype),
        lambda x: in_torch(x) * torch.ones(x.shape[-1], dtype=x.dtype),
        without_autocast,
    ],
)
def test_code_for_the_cpu_alone_is_checked_there_and_says_so(kernel):
    result = gpuemu.fuzz(kernel, "silu", iterations=8, framework="torch")
    assert result.ok and result.device == "cpu" and "CPU-only" in result.warnings[0]


def test_a_kernel_that_is_cpu_only_on_small_cases_gets_its_launches_checked():
    def by_size(gain):
        return lambda x: (
            silu(x, gain) if x.numel() > 1000 else in_torch(x) * torch.ones(x.shape[-1]).to(x.dtype)
        )

    assert gpuemu.fuzz(by_size(1.0), "silu", iterations=12, framework="torch").ok
    failures = gpuemu.fuzz(by_size(2.0), "silu", iterations=12, framework="torch").failures
    assert {failure.kind for failure in failures} == {"mismatch"}
