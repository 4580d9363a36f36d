"""What each of torch's functions does about "cuda" as an argument or a destination."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._device import _device_constructors

from gpuemu_device.recording import Recording, unsupported
from gpuemu_device.torch_cuda import allocations, definedness, exactness, ordering
from gpuemu_device.torch_cuda.aten import (
    ALLOCATORS,
)
from gpuemu_device.torch_cuda.autocast import call_with_autocast
from gpuemu_device.torch_cuda.default_device import default_device
from gpuemu_device.torch_cuda.precision import made_from_data
from gpuemu_device.torch_cuda.storage import (
    allocation_of,
    has_memory,
    known,
    on_device,
    pin_in_place,
    place,
    storage_of,
    tensors_in,
    unobserved,
)
from gpuemu_device.torch_cuda.tracking import Sending
from gpuemu_device.torch_cuda.transfers import (
    CPU,
    CUDA,
    device_of,
    is_cuda,
    is_on_device,
    is_pinned,
    pin,
    transfer,
)

Tensor = torch.Tensor
Handler = Callable[[Recording, Any, Sequence[Any], dict[str, Any]], Any]


def place_call(session: Recording, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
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


def _to(session: Recording, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor, *rest = args
    for name in ("other", "tensor"):
        if name in kwargs:
            rest.insert(0, kwargs.pop(name))
    if rest and isinstance(rest[0], Tensor):
        rest[:1] = [device_of(rest[0]), rest[0].dtype]
    elif rest and isinstance(rest[0], torch.dtype):
        rest.insert(0, None)
    if len(rest) > 1 and isinstance(rest[1], bool):
        rest.insert(1, None)
    kwargs |= zip(("device", "dtype", "non_blocking", "copy"), rest, strict=False)
    device = kwargs.pop("device", None)
    return transfer(tensor, device_of(tensor) if device is None else device, **kwargs)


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
        return func(tensor).replace("torch.", "torch.cuda.") if is_on_device(tensor) else func(tensor)
    if isinstance(wanted, torch.dtype):
        return place_call(session, func, args, kwargs)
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
        return place_call(session, func, args[:1], kwargs)
    with Sending(None, False):
        made = func(*args[:1], **{**kwargs, "device": CPU if is_cuda(device) else device})
    return transfer(made, device)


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


def _resize(session: Recording, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Growing an empty tensor is an old way to allocate."""
    fresh = is_on_device(args[0]) and not storage_of(args[0]).nbytes()
    try:
        result = place_call(session, func, args, kwargs)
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
    if not any(map(is_on_device, tensors_in((*args, *kwargs.values())))):
        return func(*args, **kwargs)
    allowed = torch._C._get_math_sdp_enabled()
    torch._C._set_sdp_use_math(True)
    try:
        return place_call(session, func, args, kwargs)
    finally:
        if not allowed:
            torch._C._set_sdp_use_math(False)


def _numbered(session: Recording, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A bare number means that device of the accelerator."""
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    elif args and isinstance(args[0], Tensor):
        args = (device_of(args[0]), args[0].dtype, *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = f"cuda:{kwargs['device']}"
    return func(*args, **kwargs)


_SHARING = (Tensor.numpy, Tensor.__array__)
# These build their result without the dispatcher.
_FROM_DATA = frozenset({"tensor", "new_tensor", "new", "__deepcopy__"})
HANDLERS: dict[Any, Handler] = {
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
