"""Attaching Triton to a session on either device."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton

from gpuemu_core.base.errors import UsageError
from gpuemu_device.patches import PatchSet
from gpuemu_device.recording import Recording
from gpuemu_triton.runtime import autotune, versions

_LOCK = threading.Lock()  # two sets of the same patches would undo each other
_AUTOTUNE = PatchSet(autotune.patches())


@functools.cache
def _patches(device: str) -> PatchSet:
    """Imported late: a real GPU needs no LLVM."""
    if device == "cuda":
        from gpuemu_triton.runtime import real_gpu

        return PatchSet(real_gpu.patches())
    from gpuemu_triton.runtime import driver, inductor

    patches = PatchSet(driver.patches())
    patches.extend(inductor.patches(patches))
    return patches


def _refuse_interpreter() -> None:
    """Kernels that were defined for Triton's interpreter never reach its compiler."""
    if triton.knobs.runtime.interpret or not isinstance(triton.language.cdiv, triton.JITFunction):
        raise UsageError("TRITON_INTERPRET is set, so kernels would bypass the emulator's checks; unset it")


@contextmanager
def attached(session: Recording) -> Iterator[None]:
    if warning := versions.untested(triton.__version__, torch.__version__):
        session.warn(warning)
    if session.request.device == "emulated":
        _refuse_interpreter()
    with _LOCK:
        patches = _patches(session.request.device)
    with _AUTOTUNE, patches:
        yield
