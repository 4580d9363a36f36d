"""Judging a few rows of a big call.

Whether rows are independent is never assumed. A pass on some rows needs no proof of it, and anything else
stands only once the reference has shown that it treats those rows alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuemu_core.base.errors import BrokenReference, Undefined, UsageError
from gpuemu_core.infer.excerpts import agree, pick
from gpuemu_core.live.checks import MOST_ELEMENTS, TOO_LARGE, Retry, elements
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.plugin.live import Selection, Unchecked

# Elements up to which a call is judged whole: if its rows are known to be independent, and if they may not be.
_WHOLE, _WHOLE_IF_UNSURE = 2**20, 2**22
_TARGET = 2**18
GRADIENT = "grad of "  # and the input: what the oracle calls that

# From inputs by name to the reference's outputs by name.
Evaluate = Callable[[Mapping[str, Any]], Mapping[str, np.ndarray]]


@dataclass(frozen=True, eq=False)
class Axis:
    name: str
    size: int
    inputs: Mapping[str, int]  # where it lies in each input that has it
    output: Callable[[str], int]  # where it lies in an output
    is_batch: bool = False
    is_last: bool = False  # of the first input, which most ops work along


class Rows:
    """The rows that one call keeps. `dependent` names axes found not to be rows, and is added to."""

    def __init__(
        self,
        axes: Iterable[Axis],
        work: Callable[[Mapping[str, int]], float],
        dependent: set[str],
        most: int = MOST_ELEMENTS,
    ) -> None:
        """`work` gives the call's size in elements if some axes were shorter."""
        self._dependent = dependent
        usable = [axis for axis in axes if axis.name not in dependent]
        sizes: dict[str, int] = {}
        batches, inner = [a for a in usable if a.is_batch], [a for a in usable if not a.is_last]
        for whole, pool in ((_WHOLE, batches), (_WHOLE_IF_UNSURE, inner), (_WHOLE_IF_UNSURE, usable)):
            if work(sizes) > whole:
                _shorten(sizes, pool, work)
        if work(sizes) > most:
            raise Unchecked(TOO_LARGE)
        self.kept = {axis: pick(axis.size, sizes[axis.name]) for axis in usable if axis.name in sizes}

    def of_input(self, name: str) -> Selection:
        return {axis.inputs[name]: rows for axis, rows in self.kept.items() if name in axis.inputs}

    def of_output(self, name: str, shape: Sequence[int]) -> Selection:
        for axis in self.kept:
            if tuple(shape[axis.output(name) :][:1]) != (axis.size,):
                raise self._give_up(axis)
        return {axis.output(name): rows for axis, rows in self.kept.items()}

    def judged(self, judge: Callable[[], Verdict], evaluate: Evaluate, inputs: Mapping[str, Any]) -> Verdict:
        try:
            verdict = judge()
        except UsageError:
            self._confirm(evaluate, inputs)
            raise
        # A side effect, or an element that was never written, owes nothing to the reference.
        if not verdict.ok and verdict.kind not in ("input_mutated", "alias", "unwritten"):
            self._confirm(evaluate, inputs)
        return in_whole(verdict, self._of_judged)

    def _of_judged(self, name: str) -> Selection:
        if name.startswith(GRADIENT):
            return self.of_input(name.removeprefix(GRADIENT))
        return {axis.output(name): rows for axis, rows in self.kept.items()}

    def _confirm(self, evaluate: Evaluate, inputs: Mapping[str, Any]) -> None:
        for axis in reversed(self.kept):
            try:
                whole = evaluate(inputs)
                # Both ends: a mask may count positions from either.
                if all(_agrees(axis, part, whole, evaluate, inputs) for part in (slice(1, None), slice(-1))):
                    continue
            except (BrokenReference, Undefined, UsageError, IndexError):
                pass
            raise self._give_up(axis)

    def _give_up(self, axis: Axis) -> Retry:
        self._dependent.add(axis.name)
        return Retry("rows depend on each other")


def in_whole(verdict: Verdict, rows: Callable[[str], Selection | None]) -> Verdict:
    """Positions as the caller knows them. `rows` gives those that were judged of an output."""
    if verdict.status != "fail" or verdict.worst is None or verdict.output is None:
        return verdict
    if not (kept := rows(verdict.output)):
        return verdict
    index = tuple(kept[axis][at] if axis in kept else at for axis, at in enumerate(verdict.worst.index))
    message = verdict.message.replace(str(list(verdict.worst.index)), str(list(index)), 1)
    message = message if verdict.details.get("sampled") else f"in the sampled rows, {message}"
    moved = replace(verdict, worst=replace(verdict.worst, index=index), where=None, message=message)
    return moved.noting(sampled=True)


def guessed_rows(
    shapes: Mapping[str, tuple[int, ...]],
    dependent: set[str],
    *,
    whole: bool = False,
    most: int = MOST_ELEMENTS,
) -> Rows:
    """For a call that has no op."""
    axes = [] if whole else list(_axes(shapes, dependent))
    return Rows(axes, lambda shorter: _work(shapes, axes, shorter), dependent, most)


def _axes(shapes: Mapping[str, tuple[int, ...]], dependent: set[str]) -> Iterator[Axis]:
    """Guesses at which inputs share an axis of the first large one, from the likeliest down."""
    largest = max(map(elements, shapes.values()), default=0)
    lead = next((name for name, shape in shapes.items() if 4 * elements(shape) >= largest), None)
    shape = shapes[lead] if lead else ()
    for at, size in enumerate(shape[:-1] or shape):
        alike = [name for name, other in shapes.items() if other[: at + 1] == shape[: at + 1]]
        for names in ([name for name in alike if len(shapes[name]) == len(shape)], alike, [str(lead)]):
            if (label := f"axis {at} of {', '.join(names)}") not in dependent:
                yield Axis(label, size, dict.fromkeys(names, at), lambda _, at=at: at)  # type: ignore[misc]
                break


def _work(shapes: Mapping[str, tuple[int, ...]], axes: Sequence[Axis], shorter: Mapping[str, int]) -> int:
    return sum(
        elements(
            shape,
            {a.inputs[name]: range(shorter[a.name]) for a in axes if a.name in shorter and name in a.inputs},
        )
        for name, shape in shapes.items()
    )


def _shorten(sizes: dict[str, int], axes: Sequence[Axis], work: Callable[[Mapping[str, int]], float]) -> None:
    while work(sizes) > _TARGET:
        halved = [{a.name: max(2, size // 2)} for a in axes if (size := sizes.get(a.name, a.size)) > 2]
        best = min(halved, key=lambda change: work(sizes | change), default=None)
        if best is None or work(sizes | best) > 0.99 * work(sizes):
            return
        sizes |= best


def _agrees(
    axis: Axis, part: slice, whole: Mapping[str, np.ndarray], evaluate: Evaluate, inputs: Mapping[str, Any]
) -> bool:
    def cut(array: np.ndarray, position: int) -> np.ndarray:
        return array[(slice(None),) * position + (part,)]

    fewer = evaluate({**inputs, **{name: cut(inputs[name], at) for name, at in axis.inputs.items()}})
    return all(agree(fewer[name], cut(values, axis.output(name))) for name, values in whole.items())
