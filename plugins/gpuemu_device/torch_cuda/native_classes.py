"""Native classes that cannot be patched in place: generators, streams, events and `torch.cuda.FloatTensor`."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from gpuemu_device.patches import ABSENT, Patch
from gpuemu_device.recording import emulating
from gpuemu_device.torch_cuda import streams
from gpuemu_device.torch_cuda.generators import DEFAULT_GENERATOR, CudaGenerator
from gpuemu_device.torch_cuda.handlers import are_sizes
from gpuemu_device.torch_cuda.transfers import is_cuda


def _tensor_type(name: str) -> type:
    on_cpu = getattr(torch, name)

    def is_instance(cls: type, instance: Any) -> bool:
        return isinstance(instance, on_cpu) and instance.is_cuda

    def new(cls: type, *args: Any, device: Any = None) -> Any:
        made = on_cpu(*args).cuda(device)
        return torch.empty_like(made) if are_sizes(args) else made

    kind = type("StandIn", (type,), {"__instancecheck__": is_instance})
    members = {"__new__": new, "__module__": "torch.cuda", "dtype": on_cpu.dtype, "is_cuda": True}
    made: type = kind(name, (), members)
    return made


def _emulated_attribute(name: str, emulated: Any) -> property:
    def write(module: Any, value: Any) -> None:
        vars(module)[name] = value

    return property(lambda module: emulated if _is_for_user() else vars(module)[name], write)


def _is_for_user() -> bool:
    """Torch's own modules, which keep tables of types, get the real classes."""
    return bool(emulating()) and str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0] != "torch"


def _cuda_module(_: Patch) -> type:
    kinds = "BFloat16 Bool Byte Char Double Float Half Int Long Short".split()  # noqa: SIM905
    emulated: dict[str, Any] = {f"{kind}Tensor": _tensor_type(f"{kind}Tensor") for kind in kinds}
    emulated["default_generators"] = (DEFAULT_GENERATOR,)
    members = {name: _emulated_attribute(name, value) for name, value in emulated.items()}
    return type("module", (types.ModuleType,), members)


def _accepting_cuda(real: Any, emulated: Callable[..., Any], default: str) -> type:
    """A class that passes for `real`, and builds `emulated` when its device is "cuda"."""

    def new(cls: type, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        if emulating() and is_cuda(default if device is None else device):
            return emulated(*args, **kwargs)
        return real(**kwargs) if device is None else real(device, *args, **kwargs)

    def is_instance(cls: type, instance: Any) -> bool:
        return isinstance(instance, real) or type(instance) is emulated

    kind = type("StandIn", (type(real),), {"__instancecheck__": is_instance})
    made: type = kind(real.__name__, (real,), {"__new__": new, "__module__": "torch"})
    return made


_REAL = {name: getattr(torch, name) for name in ("Generator", "Stream", "Event")}
_STAND_INS = {
    "Generator": _accepting_cuda(_REAL["Generator"], CudaGenerator, "cpu"),
    "Stream": _accepting_cuda(_REAL["Stream"], streams.Stream, "cuda"),
    "Event": _accepting_cuda(_REAL["Event"], streams.Event, "cuda"),
}


def _torch_attribute(patch: Patch) -> Callable[[str], Any]:
    def look_up(name: str) -> Any:
        # Torch silences the warnings of its own look-ups, which it would not know from this frame.
        if name in torch._deprecated_attrs and sys._getframe(1).f_globals.get("__package__") == "torch":
            return torch._deprecated_attrs[name]()
        if name not in _REAL:
            return patch.original(name)
        return (_STAND_INS if _is_for_user() else _REAL)[name]

    return look_up


def patches() -> list[Patch]:
    return [
        Patch(torch, "__getattr__", _torch_attribute),
        Patch(torch.cuda, "__class__", _cuda_module),
        *(Patch(torch, name, lambda _: ABSENT) for name in _REAL),
    ]
