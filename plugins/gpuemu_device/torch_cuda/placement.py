"""The function mode through which torch's Python interface meets the emulator, and "cuda" as an attribute."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import Recording, emulating, unsupported
from gpuemu_device.torch_cuda import native_operators
from gpuemu_device.torch_cuda.aten import (
    Effect,
    describe,
    has_kernel,
    names,
    python_kernel,
    redispatch_function,
)
from gpuemu_device.torch_cuda.autocast import apply_rule, call_with_autocast, has_rule
from gpuemu_device.torch_cuda.handlers import HANDLERS, place_call
from gpuemu_device.torch_cuda.modes import DISPATCH_MODES, FUNCTION_MODES, is_compiling, is_tracing
from gpuemu_device.torch_cuda.storage import (
    is_wrapper,
    tensors_in,
    unobserved,
)
from gpuemu_device.torch_cuda.tracking import Sending, Tracking
from gpuemu_device.torch_cuda.transfers import CUDA, is_cuda, is_on_device

Tensor = torch.Tensor


class Placement(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Dynamo reads this method, where the program has a mode of its own beneath it.
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func in _METADATA or (session := emulating()) is None:
            return func(*args, **kwargs)
        if func in _VIEWS and _only_views(func, args, kwargs):
            return func(*args, **kwargs)
        if func in _ATTRIBUTES:
            emulated = is_on_device(args[0]) and not _needs_the_truth(sys._getframe(1))
            return _ATTRIBUTES[func] if emulated else func(*args, **kwargs)
        if is_compiling() and not _is_plain(args, kwargs):
            if func in _CONSTANTS and (constant := _constant(func, args, kwargs)) is not None:
                return torch.ops.aten.lift_fresh.default(constant)
            return func(*args, **kwargs)  # the compiler's fake tensors really are "cuda"
        if _is_tracked() or not _is_plain(args, kwargs):
            return _handle(session, func, types, args, kwargs)
        with _tracked_again():
            return _handle(session, func, types, args, kwargs)


def _only_views(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if type(args[0]) is not Tensor:
        return False
    if func is not Tensor.contiguous:
        return True
    with unobserved():
        return len(args) == 1 and not kwargs and args[0].layout is torch.strided and args[0].is_contiguous()


def _handle(session: Recording, func: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if isinstance(func, _OPERATORS) and not str(func).startswith("aten.") and func not in HANDLERS:
        with native_operators.guarded():
            return _custom_operator(func, types, args, kwargs)
    return HANDLERS.get(func, place_call)(session, func, args, dict(kwargs))


def _constant(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """As on a GPU, a tensor that is written out in traced code is a real one. None if it is no "cuda" constant."""
    options = dict(kwargs)
    if func is Tensor.new_tensor:
        like, *args = args
        options = {"dtype": like.dtype, "device": like.device} | {
            k: v for k, v in kwargs.items() if v is not None
        }
    is_literal = len(args) == 1 and all(type(each) in (bool, int, float) for each in tree_leaves(args))
    if not (is_literal and is_cuda(options.get("device")) and options.keys() <= {"dtype", "device"}):
        return None
    with _disable_current_modes(), FUNCTION_MODES.holding(PLACEMENT):
        return torch.tensor(*args, **options)


def _is_plain(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the call computes, with no fake mode or tensor subclass to take it over."""
    if (is_tracing() and not _is_excluded(_PYTHON)) or str(kwargs.get("device")) == "meta":
        return False
    return not any(is_wrapper(type(each)) for each in tensors_in((*args, *kwargs.values())))


def _is_tracked() -> bool:
    return TRACKING in DISPATCH_MODES.modes() and not _is_excluded(_PYTHON)


@contextmanager
def _tracked_again() -> Iterator[None]:
    """A library has switched the dispatch modes off. On a GPU that leaves tensors where they are."""
    with ExitStack() as stack:
        if _is_excluded(_PYTHON):
            stack.enter_context(DISPATCH_MODES.emptied())
            for key in (_PYTHON, torch._C.DispatchKey.PythonTLSSnapshot):
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(DISPATCH_MODES.holding(TRACKING))
        yield


PLACEMENT = Placement()


@contextmanager
def _user_code() -> Iterator[None]:
    """Torch takes its modes off while it handles a call. Code that it calls back needs them again."""
    with FUNCTION_MODES.holding(PLACEMENT), Sending(None, False):
        yield


TRACKING = Tracking(_user_code)


@contextmanager
def emulated_torch() -> Iterator[None]:
    with _user_code(), DISPATCH_MODES.holding(TRACKING):
        yield


def _custom_operator(func: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """It may run the user's Python before it reaches the dispatch mode, so this mode has to stay on."""
    overload = func.default if getattr(func, "overloads", list)() == ["default"] else func
    cuda = any(map(is_on_device, tensors_in((*args, *kwargs.values()))))
    if cuda and has_rule(overload):
        with FUNCTION_MODES.holding(PLACEMENT):
            return apply_rule(overload, args, kwargs)
    key = _key_to_force(overload, cuda) if isinstance(overload, torch._ops.OpOverload) else None

    def dispatch() -> Any:
        if key is not None:
            with FUNCTION_MODES.holding(PLACEMENT):
                return overload.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
        if redispatch_function:
            with FUNCTION_MODES.holding(PLACEMENT):
                return redispatch_function(func, types, args, kwargs)
        return func(*args, **kwargs)

    return call_with_autocast(dispatch, (), {}) if cuda else dispatch()


def _key_to_force(overload: Any, cuda: bool) -> Any:
    """The dispatch key of the kernel to run, where the dispatcher would not find it for a CPU tensor."""
    keys = torch._C.DispatchKey
    if cuda and native_operators.is_prebuilt(overload) and not has_kernel(overload, "CPU"):
        raise unsupported(f"{overload} {native_operators.PREBUILT}")
    if (
        cuda
        and native_operators.is_emulated(overload, "AutogradCUDA")
        and not torch.is_inference_mode_enabled()
    ):
        return keys.AutogradCUDA
    if describe(overload).effect is not Effect.COMPOSITE:
        return None
    # A kernel for CUDA outranks the composite one.
    return keys.CUDA if cuda and python_kernel(overload) else None if redispatch_function else keys.CPU


def call_native(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call C++ that was built for the emulator. The operators that it calls pass no function mode."""
    cuda = any(map(is_on_device, tensors_in((*args, *kwargs.values()))))
    with Sending(None, cuda):
        return call_with_autocast(function, args, kwargs) if cuda else function(*args, **kwargs)


def _needs_the_truth(caller: Any) -> bool:
    # Checkpointing compares this with what it read inside an operator, where no mode is on.
    if caller.f_code.co_name == "_default_meta_extractor":
        return True
    # Outside the compiler, fake copies are made for the CPU: autograd aborts the process on a "cuda" one.
    return not is_compiling() and str(caller.f_globals.get("__name__")).startswith(_FAKERS)


def _run_backward(original: Callable[..., Any], outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    if not emulating() or is_compiling():
        return original(outputs, *args, **kwargs)
    cuda = any(map(is_on_device, tensors_in((outputs, args[:1]))))
    with (
        FUNCTION_MODES.holding(PLACEMENT),
        Sending(None, cuda, in_backward=True),
        native_operators.guarded(),
    ):
        return original(outputs, *args, **kwargs)


def patches() -> list[Patch]:
    return [around(torch.autograd, "_engine_run_backward", _run_backward)]


_CONSTANTS = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
_FAKERS = ("torch._subclasses", "torch._prims_common")
_PYTHON = torch._C.DispatchKey.Python
_is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "requires_grad", "grad", "grad_fn")]
    + [Tensor.size, Tensor.stride, Tensor.dim, Tensor.numel, Tensor.data_ptr, Tensor.element_size]
    + [Tensor.is_contiguous, Tensor.is_floating_point, Tensor.storage_offset, Tensor.untyped_storage]
)
# What these give is on its argument's device by sharing its memory.
_VIEWS = frozenset(
    getattr(Tensor, name)
    for name in names("contiguous view t transpose permute squeeze unsqueeze expand detach requires_grad_")
)
_ATTRIBUTES = {
    Tensor.device.__get__: CUDA,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.get_device: 0,
    torch.get_device: 0,
}
