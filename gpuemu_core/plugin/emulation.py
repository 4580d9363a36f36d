"""Opening a session on a device."""

from __future__ import annotations

from contextlib import AbstractContextManager

from gpuemu_core.base.errors import missing_extra
from gpuemu_core.model.options import DEFAULT_ARCH
from gpuemu_core.plugin.device import Engine, Session, SessionRequest
from gpuemu_core.plugin.hooks import hook


def find_engines(device: str) -> list[Engine]:
    return [engine for engines in hook().gpuemu_engines(device=device) for engine in engines]


def find_session(request: SessionRequest) -> AbstractContextManager[Session] | None:
    found: AbstractContextManager[Session] | None = hook().gpuemu_session(request=request)
    return found


def emulate(arch: str = DEFAULT_ARCH, *, timeout: float = 60.0) -> AbstractContextManager[Session]:
    """A context in which "cuda" tensors and Triton kernels work without a GPU.

    A defect that the sanitizer finds raises KernelFault, as does a launch longer than `timeout` seconds.
    """
    session = find_session(SessionRequest(arch=arch, timeout=timeout))
    if session is None:
        raise missing_extra("Triton or PyTorch, which emulation needs,", "triton")
    return session
