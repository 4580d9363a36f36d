"""Running a reference under other tie-breaks, where its sorts and top-ks leave the order of equal values open."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuemu_core.base.rng import Rng
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.plugin.adapter import Arithmetic

Row = tuple[int | slice, ...]  # an index with one slice


class TieBreaks:
    def __init__(self, problem: Problem, underflow: float) -> None:
        self.problem, self.rng, self._underflow = problem, Rng(0, "ties"), underflow
        self.sorts: set[tuple[int, int]] = set()  # the length of each, and how many it keeps
        self.usual = self.in_order(np.arange(0))
        self.sorts = self.sorts if self.usual else set()
        self.longest = max((length for length, _ in self.sorts), default=0)

    def at_random(self, inputs: Sequence[np.ndarray], arithmetic: Arithmetic) -> list[np.ndarray]:
        shuffle = (lambda length, _: self.permutation(length)) if self.sorts else None
        return self.problem.probe(inputs, replace(arithmetic, shuffle=shuffle, underflow=self._underflow))

    def in_order(self, order: np.ndarray, inputs: Sequence[np.ndarray] = ()) -> list[np.ndarray]:
        """Sorts as long as `order` read their axis in it."""

        def shuffle(length: int, kept: int) -> np.ndarray:
            self.sorts.add((length, kept))
            return order if length == len(order) else np.arange(length)

        arithmetic = Arithmetic(shuffle=shuffle, underflow=self._underflow)
        return self.problem.probe(inputs or self.problem.wide, arithmetic)

    def permutation(self, length: int) -> np.ndarray:
        return np.argsort(self.rng.uniform((length,)), kind="stable")

    def picks(self, index: int) -> Iterator[Picks]:
        """The ways in which an output may show which elements a sort picked."""
        usual, wide = self.usual[index], self.problem.wide
        for length, back in sorted({(n, back) for n, _ in self.sorts for back in range(usual.ndim)}):
            axis, places = usual.ndim - 1 - back, np.arange(length).reshape(-1, *[1] * back)
            shape = (*usual.shape[:axis], length, *usual.shape[axis + 1 :])
            if np.isin(usual, places).all():
                yield Picks(self, index, axis, np.broadcast_to(places, shape), usual.astype(np.int64))
            for number in (n for n, given in enumerate(wide) if given.shape in (shape, places.shape)):
                # With an input's values replaced by their places, a gather from it shows where it read.
                table, numbered = np.broadcast_to(wide[number], shape), list(wide)
                numbered[number] = np.broadcast_to(places, wide[number].shape).astype(table.dtype)
                if (found := self.in_order(np.arange(0), numbered)) and np.isin(found[index], places).all():
                    picked = found[index].astype(np.int64)
                    if np.array_equal(np.take_along_axis(table, picked, axis), usual, equal_nan=True):
                        yield Picks(self, index, axis, table, picked, is_certain=True)
            if usual.shape == shape:
                yield Picks(self, index, axis)


@dataclass(frozen=True)
class Picks:
    """An output whose rows hold what a sort picked from `table`; without one, a value at each picked place.

    Exchanging tied elements leaves a sort's keys as they were, so it picks the one where it picked the other.
    That finds the tie-break behind a row in one run, however many elements tie.
    """

    ties: TieBreaks
    index: int
    axis: int
    table: np.ndarray | None = None
    usual: np.ndarray | None = None  # the places in `table` that the reference picks
    is_certain: bool = False  # it was seen to read the table; otherwise its values only look so

    def row_of(self, element: Sequence[Any]) -> Row:
        return (*element[: self.axis], slice(None), *element[self.axis + 1 :])

    def rerun(self, row: Row, values: np.ndarray, slack: np.ndarray) -> list[np.ndarray]:
        """The reference's results under a tie-break that would give this row, if any does."""
        usual = self.ties.usual[self.index][row]
        moved = np.flatnonzero(~(np.abs(values - usual) <= slack))
        if self.table is None or self.usual is None:
            old, new = (moved[np.argsort(each[moved], kind="stable")] for each in (usual, values))
            order = np.arange(len(values))
        else:
            order, old = np.arange(len(self.table[row])), self.usual[row][moved]
            free = np.setdiff1d(order, np.delete(self.usual[row], moved))
            free = free[self.ties.permutation(len(free))]
            new = free[_places(self.table[row][free], values[moved], slack[moved])]
        if not len(new) == len(old) == len(set(old)):
            return []
        order[old], order[np.setdiff1d(new, old)] = new, np.setdiff1d(old, new)
        return self.ties.in_order(order)

    def is_unambiguous(self, row: Row, values: np.ndarray, slack: np.ndarray) -> bool:
        """Whether each value can have come from one place at most."""
        return self.table is not None and bool(np.all(count_near(self.table[row], values, slack) <= 1))


def count_near(pool: np.ndarray, values: np.ndarray, slack: np.ndarray) -> np.ndarray:
    ranked = np.sort(pool, axis=None)
    return np.asarray(
        np.searchsorted(ranked, values + slack, "right") - np.searchsorted(ranked, values - slack)
    )


def _places(table: np.ndarray, values: np.ndarray, slack: np.ndarray) -> np.ndarray:
    """A place of its own in the table for each value, leaving out those that have none."""
    order = np.argsort(table, kind="stable")
    places = np.searchsorted(table[order], np.where(np.isin(values, table), values, values - slack))
    rising, steps = np.argsort(places, kind="stable"), np.arange(len(places))
    places[rising] = np.maximum.accumulate(places[rising] - steps) + steps  # Equal values take neighbours.
    return order[places[places < len(table)]]
