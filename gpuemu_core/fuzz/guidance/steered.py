"""Making the case that a `Steering` asks for."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from gpuemu_core.base import dtypes
from gpuemu_core.base.rng import Rng, derive
from gpuemu_core.fuzz.guidance.solving import solved
from gpuemu_core.fuzz.guidance.variables import layout_of
from gpuemu_core.inputs.adjustments import position_limits
from gpuemu_core.inputs.case import Case
from gpuemu_core.inputs.scalars import scalar_choices
from gpuemu_core.model.domains import Between, Logits
from gpuemu_core.model.signature import LEADING, Param, leading_rank
from gpuemu_core.model.steps import Steering

# The largest of the values drawn is about so many times their root mean square.
_PEAK_PER_SPREAD = 4
_BESIDE, _SEVERAL = (0, 0, -1, 1, -3), 4
_PAST_EXP = 128.0  # exp2 overflows there, and exp before
_CAPS, _SLOPES = (1.5, 2.0**17), (2.0**-6, 0.25)


def steered(dealt: Case, steering: Steering, number: int) -> Case | None:
    """None if the op has no such case. Its seed is below those of any mapping, so only its record makes it again."""
    seed = derive(dealt.seed, "steered", number) >> 2
    positioned = None
    if steering.position is not None:
        if (positioned := _with_positions(dealt, seed)) is None:
            return None
        steering = _reaching(dealt, positioned, steering)
    if steering.scaled_to:
        if (scaled := _scaled(dealt, steering)) is None:
            return None
        steering = scaled
    if (choice := solved(dealt, steering)) is None:
        return None
    if positioned and steering.position is not None:
        values: dict[str, Any] | None = {
            "planted": {positioned.name: [steering.position + step for step in _BESIDE]}
        }
    else:
        values = _values(dealt, steering, choice.dtype)
    if values is None:
        return None
    sizes = dict(choice.sizes) if leading_rank(choice.sizes) else {**choice.sizes, LEADING: []}
    layouts = _layouts(dealt, choice.layout, Rng(seed, "layout"))
    return dealt.changed(
        sizes=sizes, dtype=choice.dtype, layouts=layouts, seed=seed, inputs=choice.scalars, **values
    )


def _layouts(dealt: Case, layout: str, rng: Rng) -> dict[str, str]:
    if layout == "huge_stride" and "contiguous" in dealt.op.layouts:
        layout = "contiguous"  # That is dealt only with sizes that suit it.
    if layout == layout_of(dealt.layouts, dealt.shapes):
        return dealt.layouts
    # One input alone shows a kernel that takes one tensor's strides for another's.
    names = list(dealt.shapes)
    return dict.fromkeys(names[:1] if "contiguous" in dealt.op.layouts and rng.chance(0.5) else names, layout)


def _with_positions(dealt: Case, seed: int) -> Param | None:
    able = [param for param in dealt.op.arrays if position_limits(dealt.op.domains.get(param.name))]
    return Rng(seed, "positions").choice(able) if able else None


def _reaching(dealt: Case, param: Param, steering: Steering) -> Steering:
    """With sizes at which these lengths or indices can reach the position, and are several."""
    _, last = position_limits(dealt.op.domains[param.name]) or ("", "")
    several = [f"{axis.text} >= {_SEVERAL}" for axis in (param.dims or ())[-1:]]
    return replace(
        steering,
        goals=(*steering.goals, f"{last} >= {steering.position}"),
        wishes=(*steering.wishes, *several),
    )


def _scaled(dealt: Case, steering: Steering) -> Steering | None:
    """A cap divides what goes into an exponential, and a slope multiplies it. The kernel may have it built in."""
    op, rng, is_cap = dealt.op, Rng(dealt.seed, "scalar"), steering.scaled_to == "cap"
    low, high = _CAPS if is_cap else _SLOPES
    found = []
    for param in op.arguments:
        if param.scalar_type == "float" and param.name in (*op.omitted, *dealt.free_scalars):
            choices = [param.default] if param.name in op.omitted else scalar_choices(op, param.name, (), rng)
            if suited := [
                each for each in choices if isinstance(each, int | float) and low < abs(each) < high
            ]:
                found.append((param.name, (max if is_cap else min)(suited, key=abs)))
    if not found:
        return None
    name, value = rng.choice(found)
    goals = (*steering.goals, *[f"{name} == {value!r}"] * (name not in op.omitted))
    return replace(steering, goals=goals, spread=_PAST_EXP * abs(value) ** (1 if is_cap else -1))


def _values(dealt: Case, steering: Steering, dtype: str) -> dict[str, Any] | None:
    """Only an input that may hold any number within its bounds is given other values."""
    op = dealt.op
    domains = {p.name: op.domains.get(p.name, Between()) for p in op.arrays if p.name not in op.out}
    free = [
        param.name
        for param in op.arrays
        if isinstance(domains.get(param.name), Between | Logits)
        and (dtypes.is_float(param.dtype(dtype)) or (steering.planted and param.dtype(dtype) != "bool"))
    ]
    if steering.operand >= len(free):
        return None if steering.spread or steering.planted else {}
    name, changes = free[steering.operand], dict[str, Any]()
    # A cap brings values back to a size that can be judged.
    peak = math.inf if steering.scaled_to == "cap" else getattr(domains[name], "peak", math.inf)
    if steering.spread or steering.planted:
        changes["values"] = {name: steering.family or "gaussian"}
    elif steering.family:
        changes["values"] = {**dealt.values, name: steering.family}
    if steering.spread:
        if steering.spread * _PEAK_PER_SPREAD > peak:
            return None
        changes["spread"] = {name: steering.spread}
    if steering.planted:
        if not (planted := [value for value in steering.planted if abs(value) <= peak]):
            return None
        changes["planted"] = {name: planted}
    return changes
