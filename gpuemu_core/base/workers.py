"""What every process that runs kernels for another has in common."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator

from gpuemu_core.base.breakpoints import skipping_breakpoints

COMPILER_POLL, LONGEST_COMPILE = 0.25, 900.0
_MALLOC_SETTINGS = {-1: 128 << 20, -3: 32 << 20}  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD
_OBJECTS_OF_A_FRAMEWORK = 1_000_000
_COMPILERS = (
    "<frozen importlib._bootstrap>",
    "torch/_dynamo/convert_frame.py",
    "torch/_inductor/compile_fx.py",
    "torch/utils/cpp_extension.py",
    "triton/compiler/compiler.py",
    "triton/runtime/build.py",
    "gpuemu_triton/frontend.py",
    "gpuemu_triton/compiled/compiler.py",
    "gpuemu_triton/compiled/cross_check.py",  # whose launches have timeouts of their own
    "gpuemu_ptx/engine/compiler.py",
    "gpuemu_device/llvm/jit.py",
    "jax/_src/compiler.py",
    "numba/core/compiler.py",
    "cupy/cuda/compiler.py",
)
_for_life = contextlib.ExitStack()


def is_compiling() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return any(each.f_code.co_filename.endswith(_COMPILERS) for each, _ in traceback.walk_stack(frame))


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """For importing a framework: a sixth of that time goes on searching its objects for cycles, and finds none."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_OF_A_FRAMEWORK, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def settle_in() -> None:
    # The oracle frees and takes the same few megabytes over and over; fresh pages cost more than its sums.
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        for setting, size in _MALLOC_SETTINGS.items():
            libc.mallopt(setting, size)
    # Advice on a default that emulation follows.
    warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
    _for_life.enter_context(skipping_breakpoints())  # Nobody is at its standard input.
