"""From what a kernel compares, divides and narrows, to the conditions and constants that a campaign aims at."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpuemu_core.sdk.kernels import Condition, Constant, Coverage
from gpuemu_device.coverage.reach import Reach, bound_in
from gpuemu_device.coverage.sums import Index, Sum, calculate
from gpuemu_device.coverage.terms import (
    Comparison,
    Element,
    Term,
    Test,
    as_test,
    comparisons,
    joined,
    negated,
    number_in,
)

Place = tuple[str, int]

_LOG = logging.getLogger(__name__)
_LONGEST_CONDITION = 200  # as model/expressions.py reads them
_LARGEST_SIZE = 1 << 31
_MOST_CONDITIONS = 128  # of one kernel
_NAME = re.compile(r"(?<![\w.])(?!(?:and|or)\b)[^\W\d]\w*\b(?!\()")
_HUGE = re.compile(r"(?<![\w.])\d{12}")
# The first whole numbers that each format may fail to hold. An integer's sign is not in the code.
LIMITS = {"i8": (1 << 7, 1 << 8), "i16": (1 << 15, 1 << 16), "f16": (2049,), "bf16": (257,)}


@dataclass(frozen=True, eq=False)
class Clues:
    """Of one kernel, for any launch."""

    conditions: tuple[tuple[Place, str, tuple[str, ...]], ...] = ()  # each with the names in its text
    constants: tuple[Constant, ...] = ()
    thresholds: tuple[tuple[Place, Element, float | str], ...] = ()  # those that depend on an argument

    def given(self, arguments: Mapping[str, int | float]) -> Coverage:
        conditions = tuple(
            Condition(*place, text, {name: arguments[name] for name in names})
            for place, text, names in self.conditions
            if all(name in arguments and math.isfinite(arguments[name]) for name in names)
        )
        constants = list(self.constants)
        if self.thresholds:
            # A number of few digits was chosen by someone. Any other follows the case, and each case would add one.
            chosen = {name: each for name, each in arguments.items() if _is_round(each)}
            for place, element, threshold in self.thresholds:
                if (number := chosen.get(threshold) if isinstance(threshold, str) else threshold) is not None:
                    constants += _values(place, element, number, chosen)
        return Coverage((), conditions, tuple(constants))


class Survey:
    """An engine tells it of each step of a kernel that matters, and then takes the `clues`."""

    def __init__(self) -> None:
        self._tests: list[tuple[Place, Test, Sequence[Test | None]]] = []
        self._divisions: list[tuple[Place, Sum, Sum]] = []
        self._conditions: dict[str, Place] = {}
        self._constants: dict[Constant, None] = {}
        self._thresholds: dict[tuple[Place, Element, float | str], None] = {}

    def tests(self, place: Place, term: Term, guards: Sequence[Test | None] = ()) -> None:
        """`guards` hold wherever the test is made."""
        if test := as_test(term):
            self._tests.append((place, test, guards))

    def clamps(self, place: Place, value: Term, limit: Term) -> None:
        self.tests(place, Comparison("<", value, limit))

    def divides(self, place: Place, dividend: Term, divisor: Term) -> None:
        if not isinstance(divisor, Sum) or divisor.varies:
            return
        if isinstance(dividend, Sum):
            self._divisions.append((place, dividend, divisor))
        elif not divisor.parts:
            self._size(place, divisor.constant, is_divisor=True)

    def takes_apart(self, place: Place, result: Term) -> None:
        """Of a step that may divide, as a shift or a bit mask does."""
        for atom, _ in result.parts if isinstance(result, Sum) else ():
            if atom.operation in ("//", "%", "cdiv"):
                self.divides(place, *atom.operands)

    def narrows(self, place: Place, whole: Term, format: str) -> None:
        """A whole number is cast to this format."""
        for limit in LIMITS.get(format, ()):
            if isinstance(whole, Element):
                self._threshold(place, whole, limit)
            elif whole is None or (isinstance(whole, Sum) and whole.parts):
                self._size(place, limit)
                self.tests(place, Comparison(">=", whole, Sum(limit)))

    def holds(self, constants: Iterable[Constant]) -> None:
        """Those of code that is known only as text."""
        self._constants |= dict.fromkeys(constants)

    def clues(self) -> Clues:
        reach = Reach(each for _, test, _ in self._tests for each in comparisons(test))
        seen: set[Comparison] = set()
        for place, test, guards in self._tests:
            sides = (test, negated(test)) if any(map(_varies, comparisons(test))) else (test,)
            said = [self._condition(place, reach.needs(side)) for side in sides]
            if any(map(reach.needs, guards)):
                for side in (test, negated(test)):
                    if reach.needs(side):
                        self._condition(place, reach.needs(joined("and", *guards, side)))
            for each in comparisons(test):
                if each not in seen:
                    seen.add(each)
                    self._comparison(place, each, reach, " ".join(said))
        for place, dividend, divisor in self._divisions:
            largest = reach.largest(dividend)
            if largest is None and not divisor.parts:
                self._size(place, divisor.constant, is_divisor=True)
            elif not dividend.varies:
                self._multiple(place, dividend, divisor)
            elif largest and not divisor.parts and not any(atom.operation for atom, _ in largest.parts):
                self._multiple(
                    place, largest + 1, divisor
                )  # the last group of programs or trips may be short
        conditions = [
            (place, text, names)
            for text, place in self._conditions.items()
            if (names := tuple(dict.fromkeys(_NAME.findall(text))))
        ]
        return Clues(tuple(conditions[:_MOST_CONDITIONS]), tuple(self._constants), tuple(self._thresholds))

    def _comparison(self, place: Place, test: Comparison, reach: Reach, said: str) -> None:
        sides = [reach.needs(each) for each in (test, negated(test))]
        for text in sides if _varies(test) else sides[:1]:
            if text and text not in said:
                self._condition(place, text)
        if bound := bound_in(test):
            self._tiles(place, *bound, reach)
        for value, other in ((test.left, test.right), (test.right, test.left)):
            number = number_in(other)
            if isinstance(value, Element) and number is not None:
                # An argument that elements must stay below is a size, which the case chose.
                if not (isinstance(other, Sum) and other.parts) or test.operation in ("==", "!="):
                    self._threshold(place, value, number)
            elif isinstance(number, int | float) and not any(sides) and _is_beyond(value, number, reach):
                self._size(place, math.ceil(number) - (value.constant if isinstance(value, Sum) else 0))
            if isinstance(value, Sum) and not isinstance(other, Sum):
                for tile in _steps(value):
                    self.divides(place, None, tile)

    def _tiles(self, place: Place, indices: Sum, end: Sum, reach: Reach) -> None:
        if not end.parts:
            return
        for tile in _steps(indices):
            self._multiple(place, end, tile)
        for atom, factor in indices.parts:
            if isinstance(atom, Index) and atom.step and atom.first and indices.atom:
                # The test of a loop. Each of these gives it one more trip.
                first = reach.smallest(atom.first) or Sum()
                for trips in (1, 2) if atom.step != Sum(1) and not atom.step.varies else ():
                    self._condition(
                        place, reach.needs(Comparison(">", end - first, atom.step * trips * factor))
                    )

    def _multiple(self, place: Place, value: Sum, divisor: Sum) -> None:
        if not divisor.parts and divisor.constant > 1:
            value = Sum(value.constant % divisor.constant, value.parts)
        elif len((value + divisor).parts) < len(value.parts):  # the test was of the next trip
            value += divisor
        if value.parts and (rest := calculate("%", value, divisor)) and rest.parts:
            self._condition(place, f"{rest} == 0")

    def _condition(self, place: Place, text: str | None) -> str:
        if text is None or len(text) > _LONGEST_CONDITION or _HUGE.search(text):
            return ""
        self._conditions.setdefault(text, place)
        return text

    def _size(self, place: Place, number: int, *, is_divisor: bool = False) -> None:
        if 1 < number < _LARGEST_SIZE - 1:
            self._constants[Constant(*place, number, "divisor" if is_divisor else "size")] = None

    def _threshold(self, place: Place, element: Element, number: float | str) -> None:
        if isinstance(number, str) or any(isinstance(operand, str) for _, operand in element.steps):
            self._thresholds[place, element, number] = None
        else:
            self._constants |= dict.fromkeys(_values(place, element, number, {}))


def surveyed(read: Callable[[Survey], None]) -> Clues:
    """Code that `read` did not foresee has no clues. The kernel is not at fault, and must not be told."""
    survey = Survey()
    try:
        read(survey)
        return survey.clues()
    except Exception:  # noqa: BLE001 - see above
        _LOG.info("a kernel's conditions could not be read", exc_info=True)
        return Clues()


def _varies(test: Comparison) -> bool:
    return any(isinstance(side, Sum) and side.varies for side in (test.left, test.right))


def _is_beyond(value: Term, number: float, reach: Reach) -> bool:
    """Whether a larger case may be what takes an index or a count to this number."""
    if not (math.isfinite(number) and number == int(number)):
        return False
    if not isinstance(value, Sum):
        return value is None and isinstance(number, int)
    largest = reach.largest(value)
    return value.varies and (largest is None or bool(largest.parts) or largest.constant < number - 1)


def _steps(indices: Sum) -> Iterator[Sum]:
    """How many elements they take at once."""
    for atom, factor in indices.parts:
        if not isinstance(atom, Index):
            continue
        if atom.role == "lane" and atom.end and atom.first:
            yield (atom.end - atom.first) * abs(factor)
        elif not (atom.step and atom.step.varies):
            yield (atom.step or Sum(1)) * abs(factor)


def _values(place: Place, element: Element, number: float, arguments: Mapping[str, float]) -> list[Constant]:
    origins = element.origins(number, arguments)
    if isinstance(number, int):
        return [Constant(*place, round(each), "value") for each in origins if abs(each) < 1 << 63]
    return [Constant(*place, each + 0.0, "value") for each in origins]


def _is_round(number: float) -> bool:
    return math.isfinite(number) and math.isclose(float(f"{number:.3g}"), number, rel_tol=1e-7)
