"""Python kernels that a library registers for CUDA in place of torch's own, as FlagGems does.

The dispatcher sees CPU tensors, so left to itself it would run torch's CPU code and check nothing.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import emulating
from gpuemu_device.torch_cuda.aten import has_kernel
from gpuemu_device.torch_cuda.storage import on_device, tensors_in, unobserved

Key = torch._C.DispatchKey
# Torch's own overrides fall back on native CUDA code.
_TORCHS_OWN = os.path.join(os.path.dirname(torch.__file__), "_native")


def is_overridden(func: Any) -> bool:
    """Registrations come and go, so the answer is not kept."""
    if _registry_key(func) not in torch.library._impls:
        return False
    lines = torch._C._dispatch_dump(func.name()).splitlines()
    return any(
        line.startswith("CUDA: ") and "unboxed" not in line and _TORCHS_OWN not in line for line in lines
    )


@functools.cache
def _registry_key(func: Any) -> str | None:
    return f"{func.name().replace('::', '/')}/CUDA" if func.namespace == "aten" else None


def _keep_whole(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    with unobserved():
        cuda = emulating() and any(map(on_device, tensors_in((*args, *kwargs.values()))))
        if not (cuda and is_overridden(func)):
            return func._op_dk(Key.CompositeImplicitAutograd, *args, **kwargs)
    with torch._C._AutoDispatchBelowAutograd():
        return func(*args, **kwargs)


def _register(original: Callable[..., None], library: Any, op_name: Any, *args: Any, **kwargs: Any) -> None:
    """Autograd takes a composite operator apart before any mode sees it, unless its backend has a kernel."""
    before = set(library._op_impls)
    original(library, op_name, *args, **kwargs)
    for key in library._op_impls - before if emulating() else ():
        namespace, name, backend = key.split("/")
        packet, _, overload = name.partition(".")
        func = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        composite = func is not None and has_kernel(func, "CompositeImplicitAutograd")
        if (namespace, backend) == ("aten", "CUDA") and composite and not has_kernel(func, "CPU"):
            original(library, name, functools.partial(_keep_whole, func), "AutogradCPU")


def patches() -> list[Patch]:
    return [around(torch.library.Library, "impl", _register)]
