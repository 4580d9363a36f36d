"""Running a torch reference on the CPU in float64, whatever dtypes and devices its code names.

This rests on torch's dispatch modes and decomposition table, which are private: tests/torch is the canary.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map

from gpuemu_core.sdk.kernels import Arithmetic, Jitter, Shuffle, spectral_error
from gpuemu_torch.deep_errors import add_deep_errors
from gpuemu_torch.grouped import grouped_product

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
# Parts of the names of operators that may multiply matrices.
PRODUCTS = (
    "mm",
    "matmul",
    "mv",
    "dot",
    "linear",
    "conv",
    "attention",
    "linalg",
    "cdist",
    "euclidean",
    "rnn",
    "lstm",
    "gru",
    "transformer",
)
_SHAKEN_AT_ONCE = 2**19
_MOST_SCORES = 2**22  # of attention, held at once
_EXACT_POINTWISE = frozenset(
    [
        "abs",
        "ceil",
        "clamp",
        "clamp_max",
        "clamp_min",
        "clone",
        "copysign",
        "floor",
        "fmax",
        "fmin",
        "hardtanh",
        "masked_fill",
        "maximum",
        "minimum",
        "nan_to_num",
        "neg",
        "relu",
        "round",
        "sgn",
        "sign",
        "threshold",
        "threshold_backward",
        "trunc",
        "where",
    ]
)
_INEXACT_OTHERS = frozenset(
    [
        "_log_softmax",
        "_safe_softmax",
        "_softmax",
        "addmm",
        "addmv",
        "baddbmm",
        "bmm",
        "convolution",
        "cumprod",
        "cumsum",
        "dot",
        "linalg_vector_norm",
        "linspace",
        "logcumsumexp",
        "logspace",
        "logsumexp",
        "mean",
        "mm",
        "mv",
        "prod",
        "std",
        "sum",
        "var",
        "var_mean",
    ]
)
# One op to torch, but several roundings to a kernel.
_FUSED = frozenset(
    [
        "_fused_rms_norm",
        "_fused_rms_norm_backward",
        "_log_softmax_backward_data",
        "_softmax_backward_data",
        "native_batch_norm",
        "native_group_norm",
        "native_group_norm_backward",
        "native_layer_norm",
        "native_layer_norm_backward",
    ]
)
# They give values and indices, and torch does not say which of equal values comes first.
_FREE_ORDER = frozenset(
    [
        torch.ops.aten.kthvalue.default,
        torch.ops.aten.median.dim,
        torch.ops.aten.sort.default,
        torch.ops.aten.sort.stable,
        torch.ops.aten.topk.default,
    ]
)


@contextlib.contextmanager
def computing(arithmetic: Arithmetic) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(uncompiled())
        stack.enter_context(OnCpu(arithmetic))
        stack.enter_context(_Widen(arithmetic) if arithmetic.widened else _AsWritten())
        yield


def uncompiled() -> contextlib.AbstractContextManager[object]:
    if "torch._dynamo.eval_frame" not in sys.modules:
        return contextlib.nullcontext()
    return torch._guards.tracing(_not_compiling())  # type: ignore[no-any-return]


@functools.cache
def _not_compiling() -> Any:
    """The one per-thread state in which a compiled function runs its source.

    Under a dispatch mode Dynamo would give up on that function for good, in the program's own calls too.
    """
    fake = torch._subclasses.FakeTensorMode()
    fake.in_kernel_invocation = True
    return torch._guards.TracingContext(fake)


class OnCpu(TorchFunctionMode):  # type: ignore[misc]
    """References are often copied from GPU tests, `device="cuda"` and all."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        super().__init__()
        self._arithmetic = arithmetic

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "cuda":
            return args[0]
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if name == "to":
            args = tuple("cpu" if _is_cuda(argument) else argument for argument in args)
        if self._arithmetic.widened and name == "tensor" and kwargs.get("dtype") in (None, *_NARROW):
            # Its Python floats would be rounded before any dispatch mode saw them.
            made = func(*args, **kwargs)
            return func(*args, **{**kwargs, "dtype": torch.float64}) if made.is_floating_point() else made
        if self._arithmetic.widened and name.removesuffix(".default").lstrip("_") == "grouped_mm":
            return grouped_product(*args, **kwargs)
        if self._arithmetic.jitter and name == "scaled_dot_product_attention":
            return _unfused_attention(*args, **kwargs)
        return func(*args, **kwargs)


class ThreadMode(TorchDispatchMode):  # type: ignore[misc]
    """The base class also sets process-wide flags, which torch.compile reads on other threads."""

    def __enter__(self) -> ThreadMode:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch spends seconds importing its compiler.


class _AsWritten(ThreadMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(_to_cpu, (args, kwargs or {}))
        if (
            func is torch.ops.aten.cumprod.default
            and args[0].dtype == torch.float32
            and not any(kwargs.values())
        ):
            # A CPU multiplies in float64, and so comes back from an underflow that a GPU does not.
            with np.errstate(all="ignore"):
                return torch.from_numpy(np.cumprod(args[0].detach().numpy(), args[1]))
        return func(*args, **kwargs)


class _Widen(_AsWritten):
    def __init__(self, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.arithmetic = arithmetic
        self._jitter, self._shuffle, self._sees = arithmetic.jitter, arithmetic.shuffle, arithmetic.sees
        self._underflow, self._summing = arithmetic.underflow, arithmetic.summing

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.rstrip("_")
        if func is torch.ops.aten.view.dtype:
            if args[0].dtype == torch.float64 or args[1] in _NARROW:
                raise NotImplementedError("reinterpreting the bits of a float has no float64 equivalent")
            return func(*args)
        if self._jitter and name == "_softmax_backward_data":
            return _softmax_backward(self._jitter, *args[:3])
        if self._jitter and name in _FUSED and (unfused := _decomposition(func)):
            with self:
                return unfused(*args, **kwargs)
        narrows = name == "_to_copy" and kwargs.get("dtype") in _NARROW
        if not func.is_view:
            args = tuple(_widened(argument) for argument in args)
            kwargs = {key: _widened(value) for key, value in kwargs.items()}
        if self._shuffle and func in _FREE_ORDER and args[0].dim() and not kwargs.get("stable"):
            return _shuffled(self._shuffle, self._underflow, func, args, kwargs)
        result = _as_wide_as_it_runs(func, args, kwargs)
        if isinstance(result, torch.Tensor) and result.dtype in _NARROW and not func.is_view:
            result = _again_in_float64(func, args, kwargs, result)
        if self._sees and isinstance(result, torch.Tensor):
            self._sees(result.numel())
        pointwise = torch.Tag.pointwise in func.tags and name not in _EXACT_POINTWISE
        counts_in_fractions = name == "arange" and any(isinstance(a, float) and a % 1 for a in args)
        is_transform = name.startswith("_fft_")
        is_inexact = pointwise or narrows or counts_in_fractions or is_transform or name in _INEXACT_OTHERS
        if self._jitter and is_inexact:
            for part in (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
                if is_transform or part.dtype == torch.complex128:
                    values = part.detach().resolve_conj().numpy()
                    part.add_(
                        torch.from_numpy(spectral_error(self._jitter, values, is_transform=is_transform))
                    )
                elif part.dtype == torch.float64:
                    shake(part, self._jitter)
        if self._jitter and self._summing:
            add_deep_errors(func, args, kwargs, result, self._jitter, self._summing)
        if self._jitter and name == "_log_softmax" and result.numel():
            # As x − logsumexp, even a result of 0 is only as good as the logsumexp.
            level = args[0].logsumexp(args[1], keepdim=True).nan_to_num(posinf=0, neginf=0)
            result.add_(level * torch.from_numpy(np.asarray(self._jitter(tuple(level.shape)) - 1)))
        if self._jitter and name in ("_softmax", "_safe_softmax"):
            # As exp(x − logsumexp), a probability is only as good as float32 holds x, even one that is 1.
            signs = torch.from_numpy(np.asarray(np.sign(self._jitter(tuple(result.shape)) - 1)))
            result.mul_(1 + 2.0**-21 * signs * args[0].abs().nan_to_num(posinf=0).clamp(max=2**20))
        return result


def current_arithmetic() -> Arithmetic:
    """That of the reference which this thread is running."""
    modes = (mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, _Widen))
    return next((mode.arithmetic for mode in modes), Arithmetic(widened=False))


def is_widening() -> bool:
    return current_arithmetic().widened


def shake(values: Any, jitter: Jitter) -> None:
    """In place. A large tensor goes in slices, since its factors would take twice its memory."""
    if values.numel() <= _SHAKEN_AT_ONCE:
        values.mul_(torch.from_numpy(np.asarray(jitter(tuple(values.shape)))))
        return
    axis = max(range(values.dim()), key=lambda axis: (values.shape[axis] > 1, values.stride(axis)))
    for part in values.chunk(-(-values.numel() // _SHAKEN_AT_ONCE), axis):
        shake(part, jitter)


def _is_cuda(device: object) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _to_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) and value.is_cuda else value


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _to_cpu(value).double() if value.dtype in _NARROW else _to_cpu(value)
    if isinstance(value, list | tuple):
        return [_widened(item) for item in value]
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value


def _as_wide_as_it_runs(func: Any, args: Any, kwargs: Any) -> Any:
    """A few of torch's operators stop at float32."""
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if "Double" not in str(error) or func.namespace != "aten" or func._schema.is_mutable:
            raise

    def narrowed(value: Any) -> Any:
        is_wide = isinstance(value, torch.Tensor) and value.dtype == torch.float64
        return value.float() if is_wide else torch.float32 if value is torch.float64 else value

    args, kwargs = tree_map(narrowed, (args, kwargs))
    return tree_map(_widened, func(*args, **kwargs))


def _again_in_float64(func: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """The result took torch's default dtype: it came from a factory, or from arithmetic on integers."""
    if any(argument.name == "dtype" and argument.kwarg_only for argument in func._schema.arguments):
        return func(*args, **{**kwargs, "dtype": torch.float64})
    if torch.Tag.pointwise in func.tags and func.overloadpacket is not torch.ops.aten.where:
        return func(*(a.double() if isinstance(a, torch.Tensor) else a for a in args), **kwargs).double()
    return result.double()


def _shuffled(shuffle: Shuffle, underflow: float, func: Any, args: Any, kwargs: Any) -> Any:
    named = {**dict(zip((each.name for each in func._schema.arguments), args, strict=False)), **kwargs}
    axis = named.get("dim", -1)
    length = args[0].shape[axis]
    kept = {"sort": length, "topk": named.get("k")}.get(func.overloadpacket.__name__, 1)
    order = torch.from_numpy(shuffle(length, kept))
    keys = args[0].index_select(axis, order)
    if keys.is_floating_point():
        keys = keys.masked_fill(keys.abs() < underflow, 0)
    values, indices = func(keys, *args[1:], **kwargs)
    return values, order[indices]


def _softmax_backward(jitter: Jitter, upstream: Any, probabilities: Any, axis: int) -> Any:
    """Flash attention takes the centre from its rounded output, so its error does not shrink with it."""

    def factors(like: Any) -> Any:
        return torch.from_numpy(np.asarray(jitter(tuple(like.shape))))

    centre = (upstream * probabilities).sum(axis, keepdim=True)
    centre = centre * factors(centre) + upstream.square().mean().sqrt() * (factors(centre) - 1)
    return probabilities * factors(probabilities) * (upstream - centre)


def _decomposition(func: Any) -> Any:
    from torch._decomp import decomposition_table

    return decomposition_table.get(func)


def _unfused_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **rest: Any,
) -> Any:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    math = torch.ops.aten._scaled_dot_product_attention_math
    is_large = query.numel() // max(1, query.shape[-1]) * key.shape[-2] > _MOST_SCORES
    if not (is_large and query.dim() == key.dim() == value.dim() > 2) or dropout_p:
        return math(query, key, value, attn_mask, dropout_p, is_causal, **rest)[0]
    heads = max(each.shape[-3] for each in (query, key, value))

    def of_head(tensor: Any, head: int) -> Any:
        if tensor is None or tensor.dim() < 3:
            return tensor
        return tensor.narrow(-3, head * tensor.shape[-3] // heads, 1)

    given = [[of_head(each, head) for each in (query, key, value, attn_mask)] for head in range(heads)]
    return torch.cat([math(*each, dropout_p, is_causal, **rest)[0] for each in given], -3)
