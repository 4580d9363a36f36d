"""The session in which "cuda" and Triton work without a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton

from gpuemu_core.base.errors import UsageError
from gpuemu_core.plugin.device import SessionRequest
from gpuemu_triton.engine.buffers import Buffer
from gpuemu_triton.host import (
    classes,
    comparisons,
    cuda_api,
    default_device,
    definedness,
    driver,
    inductor,
    overrides,
    placement,
)
from gpuemu_triton.host.archs import Arch
from gpuemu_triton.host.patches import PatchSet
from gpuemu_triton.host.recording import Recording
from gpuemu_triton.host.shared import opened
from gpuemu_triton.host.storage import allocation_of, has_memory, known, on_device, place, unobserved, view_of

_PARTS = (classes, comparisons, cuda_api, default_device, driver, overrides, placement)
_PATCHES = PatchSet(patch for part in _PARTS for patch in part.patches())
_PATCHES.extend(inductor.patches(_PATCHES))


class EmulatedSession(Recording):
    def to_device(self, tensor: Any) -> Any:
        with unobserved():
            if not (has_memory(tensor) and tensor.is_cpu):
                raise UsageError("only a dense CPU tensor can be put on the emulated device")
            place(tensor)
            allocation = allocation_of(tensor)
            allocation.buffer = Buffer(allocation.buffer.address, allocation.buffer.nbytes)
            allocation.rounded = None
        return tensor

    def check_written(self, tensor: Any) -> None:
        with unobserved():
            definedness.require_defined(self, tensor)
            if self.request.exact:
                self.results.append(known(tensor))

    def exact_values(self, tensor: Any) -> np.ndarray | None:
        with unobserved():
            if self.unseen or not (self.request.exact and on_device(tensor)) or tensor.is_complex():
                return None
            return view_of(tensor).exact_values()


def refuse_interpreter() -> None:
    """Kernels that were defined for Triton's interpreter never reach its compiler."""
    if triton.knobs.runtime.interpret or not isinstance(triton.language.cdiv, triton.JITFunction):
        raise UsageError("TRITON_INTERPRET is set, so kernels would bypass the emulator's checks; unset it")


@contextmanager
def emulated_session(request: SessionRequest, arch: Arch) -> Iterator[EmulatedSession]:
    session = EmulatedSession(request, arch)
    with default_device.default_device_restored(), _PATCHES, opened(session), placement.emulated_torch():
        yield session
