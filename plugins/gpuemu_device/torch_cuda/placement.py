"""The emulator's view of torch's Python interface: "cuda" as an argument, an attribute and a destination."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import Recording, emulating, unsupported
from gpuemu_device.torch_cuda import allocations, definedness, exactness, native_operators, ordering
from gpuemu_device.torch_cuda.aten import (
    ALLOCATORS,
    Effect,
    describe,
    has_kernel,
    names,
    python_kernel,
    redispatch_function,
)
from gpuemu_device.torch_cuda.autocast import apply_rule, call_with_autocast, has_rule
from gpuemu_device.torch_cuda.default_device import default_device
from gpuemu_device.torch_cuda.modes import DISPATCH_MODES, FUNCTION_MODES, is_compiling, is_tracing
from gpuemu_device.torch_cuda.precision import made_from_data
from gpuemu_device.torch_cuda.storage import (
    allocation_of,
    has_memory,
    is_wrapper,
    known,
    on_device,
    pin_in_place,
    place,
    storage_of,
    tensors_in,
    unobserved,
)
from gpuemu_device.torch_cuda.tracking import Sending, Tracking

CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")
Tensor = torch.Tensor
Handler = Callable[[Recording, Any, Sequence[Any], dict[str, Any]], Any]


def is_cuda(device: Any) -> bool:
    """Whether a device argument means the emulated GPU, which is the only one."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "cuda":
            return False
        device = device.index or 0
    if not isinstance(device, int):
        return False
    if device != 0:
        raise RuntimeError(f"CUDA error: invalid device ordinal {device}; one GPU is emulated")
    return True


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
            emulated = _is_on_device(args[0]) and not _needs_the_truth(sys._getframe(1))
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
    if isinstance(func, _OPERATORS) and not str(func).startswith("aten.") and func not in _HANDLERS:
        with native_operators.guarded():
            return _custom_operator(func, types, args, kwargs)
    return _HANDLERS.get(func, _call)(session, func, args, dict(kwargs))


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
    cuda = any(map(_is_on_device, tensors_in((*args, *kwargs.values()))))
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
    cuda = any(map(_is_on_device, tensors_in((*args, *kwargs.values()))))
    with Sending(None, cuda):
        return call_with_autocast(function, args, kwargs) if cuda else function(*args, **kwargs)


def _call(session: Recording, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with unobserved():
        named = _take_device(func, args, kwargs)
        given = tensors_in((*args, *kwargs.values()))
        cuda = any(map(on_device, given)) if named is None else named
    pinned = kwargs.pop("pin_memory", False)
    if cuda and not pinned and allocations.is_plain(session, func, given, kwargs):
        return allocations.allocate(session, func, args, kwargs)
    if (generator := kwargs.get("generator")) is not None:
        _check_generator(generator, cuda)
        kwargs["generator"] = getattr(generator, "engine", generator)
    with Sending(named, cuda):
        result = call_with_autocast(func, args, kwargs) if cuda else func(*args, **kwargs)
    name = getattr(func, "__name__", "").partition(".")[0]
    if name == "new" and are_sizes(args[1:]):
        name = "empty"
    if isinstance(result, Tensor) and (cuda or pinned or name in ALLOCATORS):
        with unobserved():
            _settle(session, name, result, given, cuda=cuda, pinned=pinned)
    return result


def are_sizes(args: Sequence[Any]) -> bool:
    """Whether a legacy constructor such as `x.new` is asked for uninitialised memory."""
    return all(isinstance(each, int | torch.Size) for each in args)


def _settle(
    session: Recording, name: str, result: Any, given: Sequence[Any], *, cuda: bool, pinned: bool
) -> None:
    if not has_memory(result) or any(storage_of(result) is storage_of(each) for each in given):
        return
    if pinned or not cuda:
        if name in ALLOCATORS:
            definedness.spoil(session, result)  # it may be copied to the device as it is
        if pinned:
            pin_in_place(result)
    elif name in _FROM_DATA and not on_device(result):
        place(result)
        allocation_of(result).buffer.inexact = result.is_floating_point()
        made_from_data(result)
        if name != "__deepcopy__":
            ordering.uploaded(session, result)
    elif name in ALLOCATORS and on_device(result):
        definedness.poison(session, result)


def _take_device(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool | None:
    """Swap "cuda" for the CPU in the call's arguments, and say which of them it named."""
    device = kwargs.get("device")
    if device is None and func in _device_constructors():
        device = default_device()
        converts = (
            func in (torch.tensor, torch.as_tensor, torch.asarray) and args and isinstance(args[0], Tensor)
        )
        if device is None and not converts and kwargs.get("out") is None:
            return False  # whatever device its sizes or elements are on
    if device is None:
        return None
    cuda = is_cuda(device)
    kwargs["device"] = CPU if cuda else device
    return cuda


def _check_generator(generator: Any, cuda: bool) -> None:
    if (generator.device.type == "cuda") != cuda:
        wanted = "cuda" if cuda else "cpu"
        raise RuntimeError(
            f"Expected a '{wanted}' device type for generator but found '{generator.device.type}'"
        )


def _is_on_device(tensor: Any) -> bool:
    with unobserved():
        return on_device(tensor)


def transfer(tensor: Any, device: Any, **options: Any) -> Any:
    """`tensor.to(device, **options)`: a copy whenever the device changes, forward and backward."""
    source, target = _is_on_device(tensor), is_cuda(device)
    real = CPU if target else device
    if source == target:
        with Sending(target, target):
            return tensor.to(real, **options)
    with Sending(target, target):
        moved = tensor.to(real, **{**options, "copy": True})
    if moved.grad_fn is not None:
        back = CUDA if source else CPU
        moved.grad_fn.register_hook(lambda grads, _: tuple(_transfer_gradient(each, back) for each in grads))
    return moved


def _transfer_gradient(gradient: Any, device: Any) -> Any:
    with unobserved():
        return gradient if gradient is None or not emulating() else transfer(gradient, device)


def _device_of(tensor: Any) -> Any:
    return CUDA if _is_on_device(tensor) else tensor.device


def _to(session: Recording, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor, *rest = args
    for name in ("other", "tensor"):
        if name in kwargs:
            rest.insert(0, kwargs.pop(name))
    if rest and isinstance(rest[0], Tensor):
        rest[:1] = [_device_of(rest[0]), rest[0].dtype]
    elif rest and isinstance(rest[0], torch.dtype):
        rest.insert(0, None)
    if len(rest) > 1 and isinstance(rest[1], bool):
        rest.insert(1, None)
    kwargs |= zip(("device", "dtype", "non_blocking", "copy"), rest, strict=False)
    device = kwargs.pop("device", None)
    return transfer(tensor, _device_of(tensor) if device is None else device, **kwargs)


def _cuda(session: Recording, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kwargs |= zip(("device", "non_blocking"), args[1:], strict=False)
    device = kwargs.pop("device", None)
    if device is not None and not is_cuda(device):
        raise RuntimeError("Invalid device, must be cuda device")
    return transfer(args[0], CUDA, **kwargs)


def _type(session: Recording, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    wanted = args[1] if len(args) > 1 else kwargs.get("dtype")
    if wanted is None:
        return func(tensor).replace("torch.", "torch.cuda.") if _is_on_device(tensor) else func(tensor)
    if isinstance(wanted, torch.dtype):
        return _call(session, func, args, kwargs)
    name = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
    dtype = func(torch.empty(0, device=CPU), name.replace(".cuda.", ".")).dtype
    return transfer(tensor, CUDA if ".cuda." in name else CPU, dtype=dtype)


def _as_tensor(session: Recording, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """These share memory with their argument where they can, which they cannot across devices."""
    if func is torch.as_tensor:
        kwargs |= zip(("dtype", "device"), args[1:], strict=False)
    device = kwargs.get("device")
    device = default_device() if device is None else device
    if device is None:
        return _call(session, func, args[:1], kwargs)
    with Sending(None, False):
        made = func(*args[:1], **{**kwargs, "device": CPU if is_cuda(device) else device})
    return transfer(made, device)


def _needs_the_truth(caller: Any) -> bool:
    # Checkpointing compares this with what it read inside an operator, where no mode is on.
    if caller.f_code.co_name == "_default_meta_extractor":
        return True
    # Outside the compiler, fake copies are made for the CPU: autograd aborts the process on a "cuda" one.
    return not is_compiling() and str(caller.f_globals.get("__name__")).startswith(_FAKERS)


def _read_by_host(session: Recording, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    with unobserved():
        if known(tensor) is None:
            return func(*args, **kwargs)
        cuda = on_device(tensor)
        if cuda and func in _SHARING:
            if not kwargs.get("force"):
                raise TypeError(
                    "can't convert cuda:0 device type tensor to numpy. "
                    "Use Tensor.cpu() to copy the tensor to host memory first."
                )
            args = (transfer(tensor.detach(), CPU),)
        if func not in _SHARING:
            ordering.read_by_host(session, func.__name__, tensor)
        definedness.require_untainted(session, tensor)
        definedness.warn_if_undefined(session, tensor)
        exactness.leaves_device(session, tensor)
        with torch._C._DisableTorchDispatch():
            result = func(*args, **kwargs)
        if func in _SHARING:
            ordering.lent_to_numpy(session, tensor, result)
    return _with_device(result) if cuda and func is Tensor.__repr__ else result


def _with_device(text: str) -> str:
    end = text.rfind("]") + 1
    ends = [at for at in (text.find(", ", end), text.rfind(")")) if at >= 0]
    return f"{text[: min(ends)]}, device='cuda:0'{text[min(ends) :]}" if ends else text


def pin(tensor: Any) -> Any:
    if _is_on_device(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    if is_pinned(tensor):
        return tensor
    pinned = tensor.clone()
    with unobserved():
        pin_in_place(pinned)
    return pinned


def is_pinned(tensor: Any) -> bool:
    with unobserved():
        allocation = known(tensor)
    return allocation is not None and allocation.pinned


def _resize(session: Recording, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Growing an empty tensor is an old way to allocate."""
    fresh = _is_on_device(args[0]) and not storage_of(args[0]).nbytes()
    try:
        result = _call(session, func, args, kwargs)
    except RuntimeError as error:
        if session.request.sample and "not resizable" in str(error):
            raise unsupported("a tensor of this size cannot grow in a sampled run") from None
        raise
    if fresh:
        with unobserved():
            definedness.poison(session, result)
    return result


def _attention(session: Recording, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The caller may have allowed only a backend that a CPU lacks."""
    if not any(map(_is_on_device, tensors_in((*args, *kwargs.values())))):
        return func(*args, **kwargs)
    allowed = torch._C._get_math_sdp_enabled()
    torch._C._set_sdp_use_math(True)
    try:
        return _call(session, func, args, kwargs)
    finally:
        if not allowed:
            torch._C._set_sdp_use_math(False)


def _numbered(session: Recording, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A bare number means that device of the accelerator."""
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    elif args and isinstance(args[0], Tensor):
        args = (_device_of(args[0]), args[0].dtype, *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = f"cuda:{kwargs['device']}"
    return func(*args, **kwargs)


def _run_backward(original: Callable[..., Any], outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    if not emulating() or is_compiling():
        return original(outputs, *args, **kwargs)
    cuda = any(map(_is_on_device, tensors_in((outputs, args[:1]))))
    with (
        FUNCTION_MODES.holding(PLACEMENT),
        Sending(None, cuda, in_backward=True),
        native_operators.guarded(),
    ):
        return original(outputs, *args, **kwargs)


def patches() -> list[Patch]:
    return [around(torch.autograd, "_engine_run_backward", _run_backward)]


_SHARING = (Tensor.numpy, Tensor.__array__)
_CONSTANTS = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
_FAKERS = ("torch._subclasses", "torch._prims_common")
_PYTHON = torch._C.DispatchKey.Python
_is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
# These build their result without the dispatcher.
_FROM_DATA = frozenset({"tensor", "new_tensor", "new", "__deepcopy__"})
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
_HANDLERS: dict[Any, Handler] = {
    **dict.fromkeys(
        (Tensor.backward, torch.autograd.backward, torch.autograd.grad),
        lambda session, func, args, kwargs: func(*args, **kwargs),
    ),
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cuda: _cuda,
    torch.ops.prims.device_put.default: lambda session, func, args, kwargs: transfer(*args[:2]),
    Tensor.cpu: lambda session, func, args, kwargs: transfer(args[0], CPU, **kwargs),
    Tensor.type: _type,
    torch.as_tensor: _as_tensor,
    torch.asarray: _as_tensor,
    Tensor.numpy: _read_by_host,
    Tensor.__array__: _read_by_host,
    Tensor.tolist: _read_by_host,
    Tensor.__repr__: _read_by_host,
    Tensor.resize_: _resize,
    Tensor.resize_as_: _resize,
    Tensor.pin_memory: lambda session, func, args, kwargs: pin(args[0]),
    Tensor.is_pinned: lambda session, func, args, kwargs: is_pinned(args[0]),
    torch.nn.functional.scaled_dot_product_attention: _attention,
    torch.device: _numbered,
    torch._C._nn._parse_to: _numbered,
}
