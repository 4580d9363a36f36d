"""What each of torch's operators does with its arguments, as far as the emulator cares."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gpuemu_device.torch_cuda.autocast import autocast_resumed
from gpuemu_device.torch_cuda.native_operators import is_emulated
from gpuemu_device.torch_cuda.storage import storage_of, tensors_in

# Calls a function without the function modes, but leaves them on for what it calls. Newer than torch 2.11.
redispatch_function = getattr(torch.overrides, "redispatch_function", None)


class Effect(enum.Enum):
    VIEW = enum.auto()  # touches no element
    FILL = enum.auto()  # writes elements and reads none
    COPY = enum.auto()  # one tensor into another, perhaps with a cast
    MOVE = enum.auto()  # selects and rearranges values without rounding any
    COMPUTE = enum.auto()
    COMPOSITE = enum.auto()  # defined by other operators; seen whole only where autograd is off
    PYTHON = enum.auto()  # a custom operator written in Python, or in C++ that was built for the emulator
    OPAQUE = enum.auto()  # an extension's native code


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Names are given without the trailing underscore of their in-place form.
ALLOCATORS = names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_VIEWS = names(
    """_unsafe_view _reshape_alias set resize resize_as is_same_size is_set_to is_pinned record_stream
    sym_size sym_stride sym_numel sym_storage_offset _has_same_storage_numel"""
)
_FILLS = ALLOCATORS | names(
    """zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full zero fill eye arange
    scalar_tensor rand randn randint randperm rand_like randn_like randint_like uniform random exponential
    cauchy log_normal geometric _foreach_zero _efficientzerotensor"""
)
_FILL_OVERLOADS = names("normal_.default bernoulli_.float")
_COPIES = names("copy _to_copy clone lift_fresh_copy")
_MOVES = names(
    """cat stack index _unsafe_index index_select gather take embedding where masked_fill masked_select
    masked_scatter index_fill index_copy index_put _index_put_impl scatter flip roll repeat repeat_interleave
    constant_pad_nd tril triu diag_embed slice_scatter select_scatter slice_backward select_backward
    diagonal_backward split_with_sizes_copy unbind_copy im2col pixel_shuffle neg abs sign relu max min amax
    amin maximum minimum sort topk threshold_backward"""
)
POOLS = names(
    """avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d max_pool2d_with_indices
    max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"""
)
PADS = names(
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d"
)
# Continuous, and the same function in any float dtype.
SMOOTH = (
    POOLS
    | PADS
    | names(
        """add sub rsub mul div addcmul addcdiv lerp reciprocal sqrt rsqrt pow exp exp2 expm1 log log2 log1p sin
    cos tanh erf sigmoid silu gelu softplus clamp clamp_min clamp_max sum mean var std cumsum logsumexp
    linalg_vector_norm _softmax _log_softmax mm bmm addmm baddbmm mv dot index_add scatter_add
    tanh_backward sigmoid_backward silu_backward gelu_backward
    log10 sinh cosh atan erfc xlogy logaddexp prod cumprod logcumsumexp var_mean std_mean addmv addbmm
    leaky_relu elu celu hardtanh hardswish hardsigmoid mish softshrink glu _prelu_kernel log_sigmoid_forward
    leaky_relu_backward elu_backward hardtanh_backward hardswish_backward hardsigmoid_backward mish_backward
    softplus_backward glu_backward _prelu_kernel_backward log_sigmoid_backward
    _safe_softmax _softmax_backward_data _log_softmax_backward_data
    convolution convolution_backward native_layer_norm native_layer_norm_backward native_group_norm
    native_group_norm_backward native_batch_norm native_batch_norm_backward _native_batch_norm_legit
    _native_batch_norm_legit_no_training _weight_norm_interface
    avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d col2im mse_loss smooth_l1_loss huber_loss nll_loss_forward mse_loss_backward
    nll_loss_backward _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward _native_multi_head_attention"""
    )
)
_ELEMENTWISE_LIKE = names("where masked_fill")
# Beside the elementwise operators, these refuse a mixture of devices on a GPU. Others may accept one.
_ONE_DEVICE = names(
    """mm bmm addmm baddbmm mv addmv dot cat stack gather scatter scatter_add index_select index_add embedding
    convolution native_layer_norm native_group_norm native_batch_norm nll_loss_forward mse_loss equal allclose
    _scaled_dot_product_flash_attention_for_cpu"""
)


@dataclass(frozen=True)
class Operator:
    name: str
    effect: Effect
    arguments: tuple[str, ...]
    mutated: frozenset[str]
    outs: frozenset[str]  # mutated without being read
    elementwise: bool
    one_device: bool
    random: bool


@dataclass(frozen=True)
class Call:
    """One call of an operator, with its tensors sorted by role."""

    func: Any
    operator: Operator
    effect: Effect
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    tensors: list[Any]
    read: list[Any]
    mutated: list[Any]

    @property
    def named(self) -> dict[str, Any]:
        """The arguments, without those that were left at their defaults."""
        return {**dict(zip(self.operator.arguments, self.args, strict=False)), **self.kwargs}

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def written(self, result: Any) -> list[Any]:
        """The tensors whose elements the call set: mutated arguments, then new results."""
        returned = tensors_in([result])
        given = [storage_of(tensor) for tensor in self.tensors] if returned else []
        return self.mutated + [new for new in returned if not any(storage_of(new) is old for old in given)]


def describe_call(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    operator = describe(func)
    effect = operator.effect
    tensors = read = tensors_in((*args, *kwargs.values()))
    mutated = []
    if operator.mutated or effect in (Effect.FILL, Effect.MOVE):
        named = {**dict(zip(operator.arguments, args, strict=False)), **kwargs}
        mutated = tensors_in(value for name, value in named.items() if name in operator.mutated)
        ignored = operator.outs
        if effect is Effect.FILL or operator.name == "copy":
            ignored |= {"self"}
        read = tensors_in(value for name, value in named.items() if name not in ignored)
        if effect is Effect.MOVE and (named.get("accumulate") or named.get("reduce")):
            effect = Effect.COMPUTE
        elif effect is Effect.FILL and read:
            effect = Effect.MOVE
    elif operator.name == "native_batch_norm" and args[5]:
        mutated = tensors_in(
            args[3:5]
        )  # In training it updates its running statistics, whatever its schema says.
    return Call(func, operator, effect, args, kwargs, tensors, read, mutated)


@functools.cache
def describe(func: Any) -> Operator:
    schema = func._schema
    name = func.overloadpacket.__name__.removesuffix("_")
    mutated = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    elementwise = torch.Tag.pointwise in func.tags or name in _ELEMENTWISE_LIKE
    return Operator(
        name=name,
        effect=_effect(func, name),
        arguments=tuple(each.name for each in schema.arguments),
        mutated=frozenset(each.name for each in mutated),
        outs=frozenset(each.name for each in mutated if each.kwarg_only),
        elementwise=elementwise,
        one_device=elementwise or name in _ONE_DEVICE,
        random=torch.Tag.nondeterministic_seeded in func.tags,
    )


def _effect(func: Any, name: str) -> Effect:
    if func.namespace in ("prim", "profiler"):
        return Effect.VIEW
    if has_kernel(func, "CompositeImplicitAutograd") and not has_kernel(func, "CPU"):
        return Effect.VIEW if name in _VIEWS else Effect.COMPOSITE
    if func.namespace not in ("aten", "prims"):
        return Effect.OPAQUE if python_kernel(func) is None else Effect.PYTHON
    if func.is_view or torch.Tag.inplace_view in func.tags or name in _VIEWS:
        return Effect.VIEW
    if name in _FILLS or func.__name__ in _FILL_OVERLOADS:
        return Effect.FILL
    if name in _COPIES:
        return Effect.COPY
    return Effect.MOVE if name in _MOVES else Effect.COMPUTE


def has_kernel(func: Any, key: str) -> bool:
    name = func.name()
    return bool(
        torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


@functools.cache
def python_kernel(func: Any) -> Any:
    """The dispatch key of the kernel that a GPU would run, if Python implements it or an engine runs it."""
    # Only the dump says who registered a kernel: one from Python has no unboxed form.
    kernels = dict(line.partition(": ")[::2] for line in torch._C._dispatch_dump(func.name()).splitlines())
    for key in ("CUDA", "CompositeExplicitAutograd[alias]"):
        if key in kernels:
            hidden = "unboxed" in kernels[key] and not is_emulated(func, key.removesuffix("[alias]"))
            return None if hidden else torch._C.DispatchKey.CUDA
    return None


def run_inside(mode: Any, call: Call) -> Any:
    """Run a composite or Python operator with `mode` watching the operators that it calls in turn."""
    keys, composite, own = (
        torch._C.DispatchKey,
        call.effect is Effect.COMPOSITE,
        call.func.namespace == "aten",
    )
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        with autocast_resumed():
            # Only `_op_dk` takes numbers for tensors, but a function mode that is on would restart the call.
            if composite and own:
                return call.func._op_dk(keys.CompositeImplicitAutograd, *call.args, **call.kwargs)
            if own and redispatch_function:
                return redispatch_function(call.func._op_dk, (), (keys.CUDA, *call.args), call.kwargs)
            key = (
                keys.CPU if composite else keys.CUDA
            )  # a composite is the kernel of any backend that lacks one
            return call.func.redispatch(torch._C.DispatchKeySet(key), *call.args, **call.kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)
