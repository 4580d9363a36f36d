"""Steps, elements and values as users read them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from gpuemu_core.model.trace import Place, Step


def at(place: Place) -> str:
    return f"{PurePath(place.file).name}:{place.line}"


def beside(place: Place, other: Place) -> str:
    """`place`, for a reader who is at `other`."""
    return f"line {place.line}" if place.file == other.file else at(place)


def who(step: Step) -> str:
    if step.thread is not None:
        return f"block {step.program} thread {step.thread}"
    return f"program {step.program}" if step.program else ""


def indexed(name: str, index: Sequence[int]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if len(index) else name


def element(step: Step, lane: int) -> str:
    """What a lane of an access points at."""
    access = step.access
    if access is None or access.tensor is None or not access.tensor.name:
        return "an element"
    tensor, offset = access.tensor, access.offsets[lane : lane + 1]
    indices, is_element = tensor.indices_of(offset)
    if is_element[0]:
        return indexed(tensor.name, indices[0].tolist())
    return f"{tensor.name} at offset {(int(offset[0]) - tensor.start) // access.size}"


def number(value: float) -> str:
    return str(int(value)) if isinstance(value, int | np.integer | np.bool_) else f"{float(value):.6g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def summarised(values: np.ndarray, dtype: str) -> str:
    """One value, or the range of many."""
    if not values.size:
        return ""
    lanes = f" in {values.size:,} lanes" * (values.size > 1)
    if dtype == "bool":
        true = np.count_nonzero(values)
        return f"{true > 0}{lanes}".lower() if true in (0, values.size) else f"true in {true} of{lanes[3:]}"
    ordinary = values[values == values]
    if not ordinary.size:
        return f"NaN{lanes}"
    low, high = ordinary.min(), ordinary.max()
    text = number(low) if low == high else f"{number(low)} to {number(high)}"
    return f"{'offset ' * (dtype == 'pointer')}{text}{' or NaN' * (ordinary.size < values.size)}{lanes}"
