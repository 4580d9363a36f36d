"""Attaching Triton to a session on either device."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
from triton.runtime import Autotuner, Heuristics, JITFunction

from gpuemu_core.sdk.basics import UsageError
from gpuemu_device.patches import PatchSet, around
from gpuemu_device.recording import Recording, current
from gpuemu_triton import breakpoints
from gpuemu_triton.runtime import autotune, versions

_LOCK = threading.Lock()  # two sets of the same patches would undo each other


def _attempt(original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Much can fail before a launch reaches the device: pruning, a heuristic, the compiler."""
    session, function = current(), kernel
    if session is None:
        return original(kernel, *args, **kwargs)
    while hasattr(function, "fn"):
        function = function.fn
    with session.attempting(function.__name__, launches=not kwargs.get("warmup")):
        return original(kernel, *args, **kwargs)


_EITHER_DEVICE = PatchSet(
    [
        *autotune.patches(),
        *breakpoints.patches(),
        *(around(kind, "run", _attempt) for kind in (Autotuner, Heuristics, JITFunction)),
    ],
    may_linger=True,
)


@functools.cache
def _patches(device: str) -> PatchSet:
    """Imported late: a real GPU needs no LLVM."""
    if device == "cuda":
        from gpuemu_triton.runtime import real_gpu

        return PatchSet(real_gpu.patches())
    from gpuemu_triton.runtime import driver, inductor

    patches = PatchSet(driver.patches(), may_linger=True)
    inductor.add_patches(patches)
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
    with _EITHER_DEVICE, patches:
        yield
