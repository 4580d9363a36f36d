"""Telling a live check which kernels its call launches on a real GPU, and whether they multiply in tf32."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Iterator
from typing import Any

from triton.runtime.jit import JITFunction

from gpuemu_core.sdk.kernels import LaunchListener

_thread = threading.local()
_TF32_DOT = re.compile(r"inputPrecision = tf32\b.*: tensor<[\dx]+xf32[,>].* \* ")


@contextlib.contextmanager
def launches(launched: LaunchListener) -> Iterator[None]:
    _install()
    listeners = vars(_thread).setdefault("listeners", [])
    listeners.append(launched)
    try:
        yield
    finally:
        listeners.remove(launched)


@functools.cache
def _install() -> None:
    """For good: others replace this method too, and could not be unwound in any order."""
    original = JITFunction.run

    @functools.wraps(original)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        kernel = original(self, *args, **kwargs)
        for launched in () if kwargs.get("warmup") else vars(_thread).get("listeners", ()):
            with contextlib.suppress(Exception):  # It then counts as native code.
                arguments = [getattr(each, "base", each) for each in (*args, *kwargs.values())]
                launched(arguments, _multiplies_in_tf32(kernel))
        return kernel

    JITFunction.run = run


def _multiplies_in_tf32(kernel: Any) -> bool:
    if not hasattr(kernel, "_gpuemu_tf32"):
        kernel._gpuemu_tf32 = has_tf32_dot(kernel.asm.get("ttir"), kernel.asm.get("ptx", ""))
    return bool(kernel._gpuemu_tf32)


def has_tf32_dot(ttir: str | None, ptx: str) -> bool:
    """Three tf32 products that make up a float32 one are not that. Gluon has no TTIR, and assembly hides in it."""
    if ttir is None or "tf32x3" not in ttir:
        return ".tf32" in ptx or bool(ttir and _TF32_DOT.search(ttir))
    return bool(_TF32_DOT.search(ttir))
