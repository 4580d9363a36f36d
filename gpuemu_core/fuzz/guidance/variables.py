"""A case as numbers, which goals are written in. Dimensions and scalars keep their names."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError
from gpuemu_core.model.expressions import Expression, parse_condition
from gpuemu_core.model.layouts import LAYOUTS
from gpuemu_core.model.op import MAX_RANK
from gpuemu_core.model.signature import LEADING, leading_names, leading_rank

AXES = tuple(f"_axis{axis}" for axis in range(MAX_RANK))  # the leading ones; 1 where there is none
ROWS = "_rows"  # their product
INNER = "_inner"  # the last of them
RANK = "_rank"  # their number
ITEMSIZE = "_itemsize"
IS, HAS = "_is_", "_has_"  # before a dtype or a layout, and before a scalar that may be None
DENSE = f"{IS}contiguous"


def variables(
    sizes: Mapping[str, Any], scalars: Mapping[str, Any], dtype: str, layout: str
) -> dict[str, Any]:
    """One size or scalar may be an array of candidates."""
    leading = [sizes[name] for name in leading_names(leading_rank(sizes))]
    found: dict[str, Any] = {name: size for name, size in sizes.items() if not name.startswith(LEADING)}
    found |= {ROWS: math.prod(leading), INNER: leading[-1] if leading else 1, RANK: len(leading)}
    found |= dict(zip(AXES, [*leading, *[1] * MAX_RANK], strict=False))
    for name, value in scalars.items():
        if name not in sizes and not isinstance(value, str):
            found |= {name: math.nan if value is None else value, HAS + name: int(value is not None)}
    found |= {IS + name: int(name == dtype) for name in dtypes.NAMES}
    found |= {IS + name: int(name == layout) for name in LAYOUTS}
    return found | {ITEMSIZE: dtypes.itemsize(dtype)}


def parsed(text: str) -> Expression | None:
    try:
        return parse_condition(text)
    except UsageError:
        return None


def layout_of(layouts: Mapping[str, str], inputs: Iterable[str]) -> str:
    """The first that is not contiguous stands for them all."""
    unusual = (layouts[name] for name in inputs if layouts.get(name, "contiguous") != "contiguous")
    return next(unusual, "contiguous")


def names_in(goals: Iterable[str]) -> set[str]:
    return {name for goal in goals if (expression := parsed(goal)) for name in expression.names}


def holds(goal: str, values: Mapping[str, Any]) -> np.ndarray | None:
    """None if the goal is about something that these values lack."""
    expression = parsed(goal)
    if expression is None or not expression.names <= values.keys():
        return None
    try:
        return np.asarray(expression(values), bool)
    except (TypeError, ValueError, OverflowError):  # such as a shift of a float
        return None
