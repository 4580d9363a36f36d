"""Opening a session on a device."""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import CodeType

from gpuemu_core.base.errors import missing_extra
from gpuemu_core.model.options import DEFAULT_ARCH, parse_engine
from gpuemu_core.plugin.device import Engine, Session, SessionRequest
from gpuemu_core.plugin.hooks import hook


def find_engines(device: str) -> list[Engine]:
    return [engine for engines in hook().gpuemu_engines(device=device) for engine in engines]


def find_session(request: SessionRequest) -> AbstractContextManager[Session] | None:
    found: AbstractContextManager[Session] | None = hook().gpuemu_session(request=request)
    return found


def require_session(request: SessionRequest) -> AbstractContextManager[Session]:
    session = find_session(request)
    if session is None:
        raise missing_extra("Triton, PyTorch or llvmlite, which emulation needs,", "triton")
    return session


def emulate(
    arch: str = DEFAULT_ARCH, *, timeout: float = 60.0, engine: str = "auto"
) -> AbstractContextManager[Session]:
    """A context in which "cuda" tensors, Triton kernels and torch's CUDA extensions work without a GPU.

    A defect that the sanitizer finds raises KernelFault, as does a launch longer than `timeout` seconds.
    Leaving the block warns of a finding that was caught by code that does not name KernelFault.
    `engine` runs Triton's source ("ttir"), its compiled code ("ptx"), or both and compares them ("auto").
    """
    return require_session(
        SessionRequest(arch=arch, engine=parse_engine(engine), timeout=timeout, spans="block")
    )


def caught_by_name(error: BaseException) -> CodeType | None:
    """The code that caught this error, if it names the error's class: it knows that it is being emulated."""
    frame = error.__traceback__ and error.__traceback__.tb_frame
    while frame and str(frame.f_globals.get("__name__")).startswith(
        "_pytest."
    ):  # pytest.raises(kind, function)
        frame = frame.f_back
    return frame.f_code if frame and type(error).__name__ in frame.f_code.co_names else None
