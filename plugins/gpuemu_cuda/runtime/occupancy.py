"""The registers that a kernel takes, and so how many of its warps fit a multiprocessor."""

from __future__ import annotations

import functools
import re
import tempfile
from pathlib import Path

from gpuemu_cuda.runtime.fatbins import Image
from gpuemu_cuda.toolchain import CompileError, run_compiler, toolkit
from gpuemu_device.archs import Arch
from gpuemu_device.cache import cached
from gpuemu_ptx.engine.frames import aligned
from gpuemu_ptx.engine.layout import WARP

REGISTERS = 65536  # of a multiprocessor, and of a block
DEFAULT_SHARED = 48 << 10
CONSTANT_BYTES = 64 << 10
ALWAYS_FITS = 256  # threads, however many registers each takes
_ASSUMED_REGISTERS = 32  # when ptxas cannot say; any block then fits
_SCHEDULERS = 4


@functools.cache
def registers_of(image: Image, symbol: str, arch: Arch) -> int:
    """Only ptxas knows, so it assembles the kernel. Raises CompileError if that takes too much memory."""
    if "--compile-only" in image.options:  # the linker would decide
        return _ASSUMED_REGISTERS
    tools = toolkit()
    special = "a" if f".target {arch.name}a" in image.text else ""
    command = [
        str(tools.nvcc.with_name("ptxas")),
        f"-arch={arch.name}{special}",
        *image.options,
        "-v",
        "-e",
        symbol,
    ]

    def assemble() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.ptx").write_text(image.text, encoding="utf-8")
            try:
                said = run_compiler([*command, "kernel.ptx"], cwd=Path(folder))
            except CompileError as error:
                if "too much" in str(error):
                    raise
                said = ""
        found = re.search(r"Used (\d+) registers", said)
        return (found[1] if found else str(_ASSUMED_REGISTERS)).encode()

    return int(cached("\0".join([*tools.identity, *command, image.text]), assemble))


def warps_that_fit(registers: int) -> int:
    """Each of the four schedulers has a quarter of the registers, and gives them out by 256."""
    return REGISTERS // _SCHEDULERS // aligned(max(registers, 1) * WARP, 256) * _SCHEDULERS
