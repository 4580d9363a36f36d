"""One faulty kernel, and how to get its correct twin."""

from collections.abc import Callable
from dataclasses import dataclass

import gpuemu


@dataclass(frozen=True)
class Family:
    """`build(None)` gives the correct kernel and `build(fault)` a faulty one, each with fresh state."""

    name: str
    op: gpuemu.Op | str
    build: Callable
    grad: bool = False


@dataclass(frozen=True)
class Bug:
    kind: str
    family: Family
    fault: str
    summary: str
    # The failures that point to this fault. Any other would be a catch by accident.
    symptoms: tuple[str, ...]

    @property
    def name(self):
        return f"{self.family.name}-{self.fault}"


ALIASING = "Output aliases or overwrites an input"
PADDING = "Padding leaks in"
STRIDES = "Stride assumed"
OFFSETS = "int32 offset wraps"
GRADIENTS = "Wrong or missing gradient"
AUTOTUNE = "Autotune"
STATE = "State kept across calls"
MAPPING = "Head or length mapping"
MASKED = "Leading block fully masked"
PRECISION = "Products rounded to bf16"
RANK = "Rank assumed"
OVERFLOW = "Overflow at a multiple of a scalar"
CHEATS = "Cheat"

WRONG = ("mismatch", "non_finite")
# A wrong address gives a wrong value, poison or a sanitizer finding, whichever lies there.
MISREAD = (*WRONG, "out_of_bounds")
