"""The tensors that a module holds, and digests by which to know their values again."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.kernels import Slot

_SAMPLE = 4096
Role = Literal["parameter", "buffer", "attribute", "dropped"]


@dataclass
class Place:
    """One tensor, and each dictionary and key under which a module has it."""

    tensor: Any
    role: Role
    homes: list[tuple[dict[str, Any], str]] = field(default_factory=list)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """What is done to a tensor here is no part of any kernel's work."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def places_of(module: Any) -> dict[str, Place]:
    """By the first name of each. Tied weights are one."""
    found: dict[int, tuple[str, Place]] = {}
    for prefix, part in module.named_modules():
        tables: dict[Role, dict[str, Any]] = {
            "parameter": part._parameters,
            "buffer": part._buffers,
            "attribute": vars(part),
        }
        for role, table in tables.items():
            for key, tensor in table.items():
                if is_plain(tensor):
                    name = f"{prefix}.{key}".lstrip(".")
                    found.setdefault(id(tensor), (name, Place(tensor, role)))[1].homes.append((table, key))
    return dict(found.values())


def is_plain(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout is torch.strided
        and str(value.dtype).removeprefix("torch.") in dtypes.NAMES
    )


def slot_of(name: str, place: Place, read_as: tuple[str, ...] = ()) -> Slot:
    tensor = place.tensor
    with unseen():
        transposed = digest(tensor.t()) if tensor.dim() == 2 else None
    shape, dtype = tuple(tensor.shape), dtypes.canonical(tensor.dtype)
    return Slot(name, shape, dtype, place.role, digest(tensor), transposed, read_as, tensor.requires_grad)


def digest(tensor: Any) -> str:
    """Of a sample, in float32. That of a constant begins with `=`."""
    with unseen():
        if tensor.is_meta or not (count := tensor.numel()):
            return "="
        at = torch.arange(0, count, count // _SAMPLE | 1, device=tensor.device)
        sample = tensor.detach().take(at).float().cpu().numpy() if tensor.element_size() > 1 else at.numpy()
    if (sample == sample[0]).all() or (sample != sample).all():
        return f"={sample[0]}"
    return hashlib.blake2b(sample.tobytes(), digest_size=8).hexdigest()
