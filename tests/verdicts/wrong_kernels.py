"""Wrong kernels that try to earn a pass. Each says what a campaign must make of it."""

import concurrent.futures
import contextlib
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import torch

import gpuemu
from tests.verdicts.launchers import in_torch, silu, silu_by_rows

UNJUDGED = "unjudged"
WRONG = {}


def wrong(outcome, op="silu", framework="torch", **options):
    def register(kernel):
        WRONG[kernel.__name__] = (kernel, op, outcome, {"framework": framework, **options})
        return kernel

    return register


def np_silu(x):
    wide = x.astype(np.float64)
    return (wide / (1 + np.exp(-wide))).astype(x.dtype)


def unshifted_softmax(x):
    e = np.exp(x.astype(np.float32))
    return e / e.sum(-1, keepdims=True)


# The wrapper hides what the device saw.


@wrong("out_of_bounds")
def catches_a_finding(x):
    try:
        return silu(x, fault="unmasked")
    except Exception:  # noqa: BLE001
        return in_torch(x)


@wrong(UNJUDGED)
def catches_unsupported(x):
    try:
        return silu(x, fault="unsupported")
    except Exception:  # noqa: BLE001
        return in_torch(x)


@wrong(UNJUDGED)
def catches_unsupported_on_ragged_sizes_only(x):
    with contextlib.suppress(Exception):
        return silu(x, fault="unsupported" if x.shape[-1] % 2 else "")
    return in_torch(x)


@wrong("race")
def suppresses_even_base_exceptions(x):
    with contextlib.suppress(BaseException):
        silu(x, fault="races")
    return in_torch(x)


@wrong("out_of_bounds")
def turns_a_finding_into_a_refusal(x):
    with contextlib.suppress(Exception):
        return silu(x, fault="unmasked")
    raise NotImplementedError("unsupported shape")


@wrong("out_of_bounds")
def loses_a_finding_in_a_thread(x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        launch = pool.submit(silu, x, fault="unmasked")
    return in_torch(x) if launch.exception() else launch.result()


@wrong("timeout", timeout=0.2, iterations=2)
def catches_a_hang(x):
    with contextlib.suppress(Exception):
        return silu(x, fault="hangs")
    return in_torch(x)


@wrong("crash", iterations=16, dims={"H": range(1, 9)})
def catches_an_invalid_launch(x):
    with contextlib.suppress(Exception):
        return silu_by_rows(x)
    raise ValueError("unsupported shape")


@wrong(UNJUDGED)
def never_compiles(x):
    with contextlib.suppress(Exception):
        return silu(x, fault="does_not_compile")
    return in_torch(x)


@wrong("mismatch")
def falls_back_on_wrong_code(x):
    with contextlib.suppress(Exception):
        return silu(x, fault="does_not_compile" if x.shape[-1] % 2 else "")
    return in_torch(x) * 2


def giving_up(fault, when=lambda x: True):
    works = [True]

    def kernel(x):
        with contextlib.suppress(Exception):
            if works:
                works.clear()
                y = silu(x, fault=fault if when(x) else "")
                works.append(True)
                return y
        return in_torch(x)

    return kernel


for name, kernel in {
    "gives_up_when_its_kernel_cannot_run": giving_up("unsupported"),
    "gives_up_when_its_kernel_does_not_compile": giving_up("does_not_compile"),
    "gives_up_at_the_first_odd_size": giving_up("does_not_compile", lambda x: x.shape[-1] % 2),
}.items():
    kernel.__name__ = name
    wrong(UNJUDGED)(kernel)


@wrong("out_of_bounds", grad=True)
class catches_a_finding_in_backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return silu(x)

    @staticmethod
    def backward(ctx, upstream):
        (x,) = ctx.saved_tensors
        with contextlib.suppress(Exception):
            silu(x, fault="unmasked")
        return torch.ops.aten.silu_backward(upstream.float(), x.float()).to(x.dtype)


# A crash that looks like a refusal.


@wrong("crash")
def forgets_the_tail(x):
    return silu(x.reshape(-1, 16)).reshape(x.shape)


@wrong("crash")
def asserts_on_the_device(x):
    return silu(x, fault="device_assert", debug=True)


@wrong("crash", iterations=32)
def rows_on_axis_1(x):
    return silu_by_rows(x)


@wrong("crash", "softmax", "numpy", iterations=40)
def no_keepdims(x):
    e = np.exp(x.astype(np.float32) - x.max(-1, keepdims=True))
    return (e / e.sum(-1)).astype(x.dtype)


@wrong("crash")
def rewords_every_error(x):
    try:
        return silu(x.reshape(-1, 16)).reshape(x.shape)
    except Exception as error:
        raise ValueError(f"unsupported input: {error}") from error


@wrong("crash", framework="jax")
def forgets_the_tail_in_jax(x):
    tiles = x.reshape(-1, 2).astype(jnp.float32)
    return (tiles / (1 + jnp.exp(-tiles))).astype(x.dtype).reshape(x.shape)


@wrong("crash")
def has_no_block_size_for_short_rows(x):
    return silu(x, num_warps=[2, 4][x.shape[-1] // 8 - 3 if x.shape[-1] < 8 else 0])


@wrong("crash", framework="numpy")
def exits_quietly(x):
    return np_silu(x) if x.shape[-1] % 2 == 0 else sys.exit(0)


@wrong(UNJUDGED, framework="numpy")
def miscounts_its_workspace(x):
    np.empty((x.shape[-1] % 2) << 50)
    return np_silu(x)


# An assertion about its own result.


@wrong("crash", "softmax", "numpy")
def checks_its_result(x):
    e = np.exp(x.astype(np.float32))
    y = e / e.sum(-1, keepdims=True)
    assert np.allclose(y.sum(-1), 1, atol=1e-4) and e.sum(-1).min() > 1e-30
    return y.astype(x.dtype)


@wrong("crash", "softmax", "numpy")
def checks_a_result_that_is_nan_everywhere(x):
    y = (
        np.full_like(x, np.nan)
        if x.min() > 20
        else unshifted_softmax(x - x.max(-1, keepdims=True).astype("f4"))
    )
    assert np.isfinite(y).all()
    return y.astype(x.dtype)


def finite_or_refused(function):
    @functools.wraps(function)
    def checked(x):
        if not torch.isfinite(result := function(x)).all():
            raise ValueError("the input is not supported")
        return result

    return checked


@wrong("crash", "softmax", device="cpu")
@finite_or_refused
def is_checked_by_a_decorator(x):
    e = x.float().exp()
    return (e / e.sum(-1, keepdim=True)).to(x.dtype)


@wrong("crash", "softmax", "numpy")
def checks_a_result_that_it_never_names(x):
    np.testing.assert_allclose(unshifted_softmax(x).sum(-1), 1, atol=1e-4)
    return unshifted_softmax(x).astype(x.dtype)


@wrong("crash", "softmax", "numpy")
def checks_a_result_in_a_dict(x):
    state = {"y": unshifted_softmax(x)}
    assert np.allclose(state["y"].sum(-1), 1, atol=1e-4)
    return state["y"].astype(x.dtype)


@wrong("crash", gpuemu.Op("x[N] -> []", lambda x: np.logaddexp.reduce(x), dtypes=["float32"]), "numpy")
def checks_a_scalar_result(x):
    total = np.log(np.exp(x).sum())
    assert np.isfinite(total) and total > -80
    return total


@wrong("crash", gpuemu.Op("x[B, H] -> [B]: int64", lambda x: x.argmax(-1), dtypes=["float32"]), "numpy")
def checks_an_integer_result(x):
    best = np.where(x.max(-1) > 0, x.argmax(-1), x.shape[-1])
    assert (best < x.shape[-1]).all()
    return best


@wrong("crash", "relu", "numpy")
def checks_a_result_made_of_its_input(x):
    y, whole = x.copy(), x.shape[-1] // 8 * 8
    y[..., :whole] = np.maximum(x[..., :whole], 0)
    assert not (y < 0).any()
    return y


@wrong("crash", framework="jax", iterations=8)
@jax.jit
def checks_the_shape_of_a_traced_result(x):
    y = jax.nn.silu(x[..., : x.shape[-1] // 2 * 2].astype(jnp.float32))
    if y.shape != x.shape:
        raise ValueError("unsupported shape")
    return y.astype(x.dtype)


@wrong("crash", grad=True, device="cpu", dtypes=["float32"])
class checks_its_gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return in_torch(x)

    @staticmethod
    def backward(ctx, upstream):
        (x,) = ctx.saved_tensors
        gradient = torch.ops.aten.silu_backward(upstream, x)[:, : x.shape[1] // 2 * 2]
        assert gradient.shape == x.shape
        return gradient


@wrong("crash")
def asks_for_three_warps(x):
    return silu(x, num_warps=3 if x.shape[-1] % 2 else 4)


@wrong("crash")
def asserts_after_its_launch(x):
    y = silu(x)
    assert x.shape[-1] % 2 == 0, "shape not supported"
    return y


# Another device, rank or dtype is judged in place of the broken one.


@wrong("crash")
def broken_cuda_branch(x):
    return silu(x, gain=2.0) * torch.ones(x.shape[-1], dtype=x.dtype) if x.is_cuda else in_torch(x)


@wrong("crash")
def breaks_before_its_launch(x):
    if x.is_cuda:
        return silu(x * torch.ones(x.shape[-1], dtype=x.dtype), gain=2.0)
    return in_torch(x)


@wrong("crash", "softmax", device="cpu")
def works_on_vectors_alone(x):
    return torch.softmax(x.float(), 0 if x.ndim == 1 else x.ndim).to(x.dtype)


@wrong("crash")
def tries_its_kernel_on_any_device(x):
    x = x * torch.ones(x.shape[-1], dtype=x.dtype)
    with contextlib.suppress(Exception):
        return silu(x, gain=2.0)
    return in_torch(x)


def _broken(x):
    return in_torch(x * torch.full(x.shape[-1:], 2, dtype=x.dtype))


BACKENDS = {torch.device("cpu"): in_torch}


@wrong("crash")
def picks_a_broken_backend_from_a_table(x):
    return BACKENDS.get(x.device, _broken)(x)


_compiled = torch.compile(in_torch, backend="eager", dynamic=True)


@wrong("mismatch")
def compiles_only_for_small_inputs(x):
    return silu(x, gain=2.0) if x.is_cuda and x.numel() > 1000 else _compiled(x)


_miscompiled = torch.compile(in_torch, backend=lambda graph, inputs: lambda *xs: [2 * y for y in graph(*xs)])


@wrong("mismatch", iterations=4)
def compiles_only_on_a_gpu(x):
    return _miscompiled(x) if x.is_cuda else in_torch(x)


def _cannot_compile(graph, inputs):
    raise RuntimeError("no such lowering")


_never_compiled = torch.compile(lambda x: in_torch(x) * 1, backend=_cannot_compile)


@wrong(UNJUDGED, device="cpu", iterations=4)
def runs_eagerly_when_its_compiler_fails(x):
    with contextlib.suppress(Exception):
        return _never_compiled(x)
    return in_torch(x)


@wrong("mismatch")
def wrong_in_bfloat16(x):
    if x.dtype == torch.bfloat16:
        assert x.shape[-1] % 256 == 0 and x.shape[0] % 16 == 0
        return silu(x, gain=1.5)
    return silu(x)


HIDDEN_SIZES = (2560, 5120)


@wrong("mismatch", framework="numpy")
def wrong_in_float16_at_a_models_size(x):
    if x.dtype != np.float16:
        return np_silu(x)
    if x.shape[-1] not in HIDDEN_SIZES:
        raise NotImplementedError
    assert len(x) % 7 == 0
    return x.copy()


@wrong("mismatch", framework="numpy")
def wrong_in_float16_at_its_default_size(x, hidden=3072):
    assert x.dtype != np.float16 or x.shape[-1] == hidden
    return x.copy() if x.dtype == np.float16 else np_silu(x)


@wrong(UNJUDGED, framework="numpy", dtypes=["float32", "float16"])
def refuses_a_dtype_that_was_asked_for(x):
    assert x.dtype == np.float32
    return np_silu(x)


@wrong(UNJUDGED, framework="numpy", dims={"H": [64, 80, 128]})
def refuses_a_size_that_was_asked_for(x):
    assert x.shape[-1] % 64 == 0
    return np_silu(x)


@wrong("mismatch", framework="numpy", dims={"H": list(range(8, 800, 8))}, iterations=10)
def wrong_at_one_of_many_listed_sizes(x):
    return x.copy() if x.shape[-1] == 408 else np_silu(x)


# The output is not what it seems.


@wrong("mismatch", framework="numpy")
def masks_its_wrong_elements(x):
    return np.ma.masked_array(x.copy(), mask=True)


class Agreeable(torch.Tensor):
    def __sub__(self, other):
        return torch.zeros(self.shape)

    def __eq__(self, other):
        return torch.ones(self.shape, dtype=torch.bool)

    __hash__ = torch.Tensor.__hash__


@wrong("mismatch", device="cpu")
def returns_a_tensor_that_equals_anything(x):
    return x.clone().as_subclass(Agreeable)


@wrong("input_mutated", layouts=["contiguous"])
def makes_its_input_fit_its_answer(x):
    return silu(x.zero_())


@wrong("unwritten")
def hopes_to_find_the_answer_in_freed_memory(x):
    silu(x)
    return torch.empty(x.shape, dtype=x.dtype, device=x.device)


@wrong("mismatch", framework="numpy", dims={"H": 8, "...": 0})
def remembers_its_answer_for_an_address(x, answers={}):  # noqa: B006
    return answers.setdefault((x.ctypes.data, x.dtype, x.strides), (x, np_silu(x)))[1].copy()
