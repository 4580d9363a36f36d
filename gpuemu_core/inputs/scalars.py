"""The values that a scalar argument takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gpuemu_core.base.rng import Rng
from gpuemu_core.model.domains import Between, OneOf
from gpuemu_core.model.op import MAX_DEFAULT_SIZE, Op

DEFAULTS = {
    "float": OneOf((0.1, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0)),
    "int": OneOf((1, 2, 3, 4, 5, 8)),
    "bool": OneOf((False, True)),
}
_NEAR = (1.0, 0.9375, 1.0625, 0.5, 2.0)
# A built-in's floats are samples of what models use. Others may lie so far below and above them.
_BELOW, _ABOVE = 2.0**-10, 4.0
_RANDOM = 8


def scalar_choices(op: Op, name: str, numbers: Sequence[float], rng: Rng) -> list[Any]:
    """What a steered case may give it: the values that are dealt, and those near `numbers` that the op allows."""
    param = next(param for param in op.inputs if param.name == name)
    kind, domain = str(param.scalar_type), op.domains.get(name)
    choices: list[Any] = [param.default] * param.optional
    if param.optional and (domain is None or name in op.pinned):
        return choices
    low, high = math.inf, -math.inf
    match domain:
        case None:
            choices += DEFAULTS[kind].options
            low, high = _BELOW, MAX_DEFAULT_SIZE if kind == "int" else 1 / _BELOW
        case OneOf(options=options):
            choices += options
            if op.builtin and kind == "float":
                most = max(options)
                low, high = min(filter(None, options)) * _BELOW, 1.0 if most <= 1 else most * _ABOVE
        case Between():
            low, high = domain.low, domain.high
            choices += [bound for bound in (low, high) if math.isfinite(bound) and kind == "float"]
            if math.isfinite(high - low) and kind == "float":
                choices += [rng.between(low, high) for _ in range(_RANDOM)]
    signed = [sign * number for number in numbers for sign in (1, -1)]
    if kind == "float":
        choices += [
            value for number in signed for factor in _NEAR if low <= (value := number * factor) <= high
        ]
    elif kind == "int":
        whole = (
            int(number) * factor + step for number in signed for factor in (1, 2, 3) for step in (-1, 0, 1)
        )
        choices += [value for value in whole if low <= value <= high]
    return [float(each) if kind == "float" and each is not None else each for each in choices]
