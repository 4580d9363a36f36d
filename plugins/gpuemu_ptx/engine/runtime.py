"""The native runtime, which is built from `native/` on first use."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from gpuemu_core.sdk.basics import BuildError
from gpuemu_device.cache import cached
from gpuemu_ptx.engine import layout

SOURCES = Path(__file__).with_name("native")
FLAGS = (
    "-std=c++17",
    "-O1",  # runs as fast as -O2 here, and builds in two thirds of the time
    "-foptimize-sibling-calls",
    "-fno-exceptions",
    "-fPIC",
    "-shared",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    "-fno-semantic-interposition",
)
_WORD, _POINTER = ctypes.c_uint64, ctypes.c_void_p
_FOR_PYTHON = {
    "gpuemu_start": (None, _POINTER),
    "gpuemu_resume": (_WORD,),
    "gpuemu_finish": (None,),
    "gpuemu_add_region": (ctypes.POINTER(layout.Region), _WORD, _WORD),
    "gpuemu_free_region": (None, _POINTER),
    "gpuemu_finished_stores": (None, _POINTER, _POINTER),
    "gpuemu_expose": (None, _WORD, _POINTER),
}


@functools.cache
def library() -> ctypes.CDLL:
    files = {
        path.name: path.read_text() for path in sorted(SOURCES.iterdir()) if path.suffix in (".h", ".cpp")
    }
    files["layout.h"] = layout.header()
    # One unit, so that the compiler can inline across the files.
    files["all.cc"] = "".join(f'#include "{name}"\n' for name in files if name.endswith(".cpp"))
    code = cached(repr((files, FLAGS, platform.machine(), platform.libc_ver())), lambda: _build(files))
    descriptor = os.memfd_create("gpuemu_ptx")
    with open(descriptor, "wb", closefd=False) as file:  # left open: the loader knows libraries by path
        file.write(code)
    loaded = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    for name, (result, *parameters) in _FOR_PYTHON.items():
        getattr(loaded, name).restype, getattr(loaded, name).argtypes = result, parameters
    return loaded


def _build(files: dict[str, str]) -> bytes:
    if shutil.which("g++") is None:
        raise BuildError("g++, which running PTX needs, is not installed; on Debian: apt-get install g++")
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        built = subprocess.run(
            ["g++", *FLAGS, "all.cc", "-o", "all.so"], cwd=folder, capture_output=True, text=True
        )
        if built.returncode:
            raise BuildError(f"g++ could not build the PTX engine, which needs C++17:\n{built.stderr[:2000]}")
        return Path(folder, "all.so").read_bytes()
