"""Values to try: those that the code compares elements with, and those at which `exp` overflows."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from gpuemu_core.fuzz.guidance.history import History, Line
from gpuemu_core.fuzz.guidance.variables import IS
from gpuemu_core.model.coverage import OUTCOMES, Constant, Site
from gpuemu_core.model.steps import Steering

# exp overflows past 11.1 in float16 and past 88.7 in float32, or at so many times a cap that divides its input.
_EXP_SPREADS = (12.0, 64.0, 8192.0)
# Numbers outside these are guards and stand-ins for infinity, which no input is meant to meet.
_LEAST, _MOST = 1e-4, 2.0**24
_MOST_SPREAD = 2.0**15
_DEALT_RANGE = (2.0**-6, 16.0)
_DEALT_OFTEN = frozenset({0.0, 0.5, 1.0, 2.0, 3.0})
_NEAR = (1.0, 1 + 2.0**-20, 1 - 2.0**-20, 1 + 2.0**-7, 1 - 2.0**-7, 1.0625, 0.9375, 1.5)
_TOGETHER, _MOST_POSITIONS, _FURTHEST_POSITION = 6, 6, 2**16
_OTHER_OPERANDS = 2
_WIDE_RANGE = ("float32", "bfloat16")


@dataclass(frozen=True)
class ValueTarget:
    steering: Steering
    cases: frozenset[int] | None = None  # that came to its line
    is_optional: bool = False

    @property
    def need(self) -> Hashable:
        """What it needs of the op. If that is lacking, it is for all that need the same."""
        steering = self.steering
        if steering.scaled_to or steering.position:
            return steering.scaled_to or "positions"
        return "operand", steering.operand or steering


def value_targets(history: History) -> Iterator[ValueTarget]:
    dtypes = history.taken().dtypes
    # The square of a large float16 overflows, in right kernels too.
    roomy = [name for name in _WIDE_RANGE if name in dtypes] or list(dtypes)
    for spread, dtype in zip(_EXP_SPREADS, (dtypes[-1], roomy[-1], roomy[0]), strict=True):
        scaling = Steering("where exp overflows", wishes=(_of(dtype),), spread=spread)
        yield ValueTarget(scaling, is_optional=True)
    for dtype in (roomy[0], dtypes[-1]):
        yield ValueTarget(Steering("rows of zeros", wishes=(_of(dtype),), planted=(0.0,)), is_optional=True)
    for dtype, family in zip(itertools.cycle(roomy), ("gaussian", "uniform", "positive")):
        scaling = Steering("where exp overflows", wishes=(_of(dtype),), family=family)
        yield from (ValueTarget(replace(scaling, scaled_to=kind)) for kind in ("cap", "slope"))
    yield from _positions(history, dtypes)
    by_line: dict[Line, list[float]] = defaultdict(list)
    cases: dict[Line, set[int]] = defaultdict(set)
    for constant, seen in history.constants.items():
        if constant.role == "value" and _LEAST <= abs(constant.value) <= _MOST:
            by_line[constant.file, constant.line].append(float(constant.value))
            cases[constant.file, constant.line].update(seen)
    for line, numbers in by_line.items():
        reason, came = f"{PurePath(line[0]).name}:{line[1]}", frozenset(cases[line])
        for start in range(0, len(numbers) * (not set(map(abs, numbers)) <= _DEALT_OFTEN), _TOGETHER):
            planting = Steering(
                reason, family="gaussian", planted=_around(numbers[start : start + _TOGETHER])
            )
            yield from (ValueTarget(replace(planting, wishes=(_of(dtype),)), came) for dtype in dtypes)
            for operand in range(1, _OTHER_OPERANDS + 1):
                yield ValueTarget(replace(planting, wishes=(_of(roomy[0]),), operand=operand), came)
        is_one_sided = _is_one_sided(history, line)
        far = [
            each for each in numbers if is_one_sided or not _DEALT_RANGE[0] <= abs(each) <= _DEALT_RANGE[1]
        ]
        for spread, family in _spreads(far):
            scaling = Steering(reason, wishes=(_of(roomy[0]),), family=family, spread=spread)
            yield ValueTarget(scaling, came, is_optional=not is_one_sided)


def _of(dtype: str) -> str:
    return f"{IS}{dtype} == 1"


def _positions(history: History, dtypes: Sequence[str]) -> Iterator[ValueTarget]:
    """The code may test a length or an index that it loaded, or a count of the tiles in one."""
    whole = {
        each: cases for each, cases in history.constants.items() if each.value > 3 and each.value % 1 == 0
    }
    divisors = sorted({int(each.value) for each in whole if each.role == "divisor"})[:_TOGETHER]
    found: dict[tuple[int, frozenset[int]], Constant] = {}
    for constant, cases in sorted(whole.items(), key=lambda each: len(each[1]))[:_MOST_POSITIONS]:
        factors = [1, 2, *divisors] if constant.role == "divisor" else [1]
        for factor in factors:
            found.setdefault((int(constant.value) * factor, frozenset(cases)), constant)
    for (position, came), constant in sorted(found.items(), key=lambda each: each[0][0]):
        reason = f"{PurePath(constant.file).name}:{constant.line}"
        for dtype in dtypes if position <= _FURTHEST_POSITION else ():
            yield ValueTarget(Steering(reason, wishes=(_of(dtype),), position=position), came)


def _around(numbers: Sequence[float]) -> tuple[float, ...]:
    """Each number, its neighbours, and what lies between one and the next."""
    ordered = sorted(set(numbers))
    between = [
        low + (high - low) * share for low, high in itertools.pairwise(ordered) for share in (0.25, 0.5, 0.75)
    ]
    near = [number * factor for number in ordered for factor in (*_NEAR, -1.0, -1.0625)]
    whole = [number + step for number in ordered if number.is_integer() for step in (-1, 1)]
    return tuple(dict.fromkeys([*near, *between, *whole]))


def _spreads(numbers: Sequence[float]) -> Iterator[tuple[float, str]]:
    """What the code compares may be a maximum, a mean, a square or a sum of the elements."""
    for number in numbers[:_TOGETHER]:
        size, sign = abs(number), "positive" if number > 0 else "negative"
        for spread in (2 * size, size / 2, 2 * math.sqrt(size), math.sqrt(size) / 2):
            yield from ((spread, family) for family in ("gaussian", sign) if spread <= _MOST_SPREAD)


def _is_one_sided(history: History, line: Line) -> bool:
    """Whether a test on that line has always gone the same way."""
    sites = [Site(*line, kind, number) for kind in ("select", "branch") for number in range(_TOGETHER)]
    return any(
        (site, None) in history.outcomes
        and any((site, each) not in history.outcomes for each in OUTCOMES[site.kind])
        for site in sites
    )
