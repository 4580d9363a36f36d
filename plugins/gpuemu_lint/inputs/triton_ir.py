"""What Triton's IR shows and the machine code does not."""

from __future__ import annotations

import importlib.util
import math
import re
import tempfile
from pathlib import Path

from gpuemu_lint.kernels import Place

_SIGNATURE = re.compile(r"^\s*tt\.func public [^\n]*", re.MULTILINE)
_POINTEE = re.compile(r"!tt\.(?:ptr<|tensordesc<(?:tensor<)?(?:\d+x)+)(\w+)|: (f64)\b")
_NARROW_FLOAT = re.compile(r"f16|f8E")
_BLOCK = re.compile(r"tensor<((?:\d{1,9}x)+)")


def argument_types(ttir: str) -> list[str]:
    """The element types that the kernel's pointers and descriptors have, each once, and f64 for a scalar."""
    if not (signature := _SIGNATURE.search(ttir)):
        return []
    return list(dict.fromkeys(map("".join, _POINTEE.findall(signature[0]))))


def largest_block(ttir: str) -> str:
    shapes = {shape.rstrip("x") for shape in _BLOCK.findall(ttir)}
    return max(shapes, key=lambda shape: (math.prod(map(int, shape.split("x"))), shape), default="")


def half_accumulators(ttir: str) -> tuple[tuple[str, Place], ...] | None:
    """By the emulator's own analysis. None if it cannot read this IR, as when another Triton wrote it."""
    if not _NARROW_FLOAT.search(ttir):
        return ()
    if importlib.util.find_spec("triton") is None:
        return None
    from gpuemu_triton.frontend import read_program
    from gpuemu_triton.ir.program import narrow_accumulators

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "kernel.ttir")
        path.write_text(ttir, encoding="utf-8")
        try:
            steps = narrow_accumulators(read_program(path))
        except RuntimeError:  # from the parser of MLIR, or Unsupported from the analysis
            return None
    return tuple((step.dtype, Place(step.file, step.line)) for step in steps)
