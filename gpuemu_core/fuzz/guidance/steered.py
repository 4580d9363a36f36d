"""Making the case that a `Steering` asks for."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from gpuemu_core.base import dtypes
from gpuemu_core.base.rng import Rng, derive
from gpuemu_core.fuzz.guidance.solving import solved
from gpuemu_core.inputs.adjustments import position_limits
from gpuemu_core.inputs.case import UPSTREAM, Case
from gpuemu_core.inputs.scalars import scalar_choices
from gpuemu_core.model.domains import Between, Logits
from gpuemu_core.model.signature import LEADING, leading_rank
from gpuemu_core.model.steps import Steering

# The largest of the values drawn is about so many times their root mean square.
_PEAK_PER_SPREAD = 4
_BESIDE, _SEVERAL = (0, 0, -1, 1, -3), 4
_PAST_EXP = 128.0  # exp2 overflows there, and exp before
_CAPS, _SLOPES = (1.5, 2.0**17), (2.0**-6, 0.25)


def steered(dealt: Case, steering: Steering, number: int) -> Case | None:
    """None if the op has no such case. Its seed is below those of any mapping, so only its record makes it again."""
    positions = {}
    if (position := steering.position) is not None:
        limits = {
            p.name: limit for p in dealt.op.arrays if (limit := position_limits(dealt.op.domains.get(p.name)))
        }
        if not limits:
            return None
        name = Rng(dealt.seed, "positions").choice(list(limits))
        axes = [axis.text for p in dealt.op.arrays if p.name == name for axis in p.dims or ()]
        wishes = (*steering.wishes, *(f"{axis} >= {_SEVERAL}" for axis in axes[-1:]))
        steering = replace(
            steering, goals=(*steering.goals, f"{limits[name][1]} >= {position}"), wishes=wishes
        )
        positions = {"planted": {name: [position + step for step in _BESIDE]}}
    if steering.scaled_to:
        if (scaled := _scaled(dealt, steering)) is None:
            return None
        steering = scaled
    choice = solved(dealt, steering)
    if choice is None:
        return None
    op, seed = dealt.op, derive(dealt.seed, "steered", number) >> 2
    layouts = dict(dealt.layouts)
    if choice.is_dense or "huge_stride" in layouts.values():
        # A stride past 2^31 elements is dealt only with sizes that suit it.
        plain = "contiguous" if "contiguous" in op.layouts else next(iter(op.layouts))
        layouts = {
            name: each if name == UPSTREAM and each != "huge_stride" else plain
            for name, each in layouts.items()
        }
    if not choice.is_dense and set(layouts.values()) <= {"contiguous"}:
        others = [name for name in op.layouts if name not in ("contiguous", "huge_stride", "broadcast")]
        layouts = dict.fromkeys(dealt.shapes, Rng(seed, "layout").choice(others)) if others else layouts
    values = positions or _values(dealt, steering, choice.dtype)
    if values is None:
        return None
    sizes = dict(choice.sizes) if leading_rank(choice.sizes) else {**choice.sizes, LEADING: []}
    return dealt.changed(
        sizes=sizes, dtype=choice.dtype, layouts=layouts, seed=seed, inputs=choice.scalars, **values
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
