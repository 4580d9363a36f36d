"""The cases that a campaign has run, as a table: what each was, and what it reached."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuemu_core.fuzz.guidance.fitting import fit
from gpuemu_core.fuzz.guidance.variables import (
    DENSE,
    RANK,
    ROWS,
    holds,
    layout_of,
    names_in,
    parsed,
    variables,
)
from gpuemu_core.model.cases import CaseResult
from gpuemu_core.model.coverage import Constant, Coverage, Site
from gpuemu_core.model.layouts import EVERYDAY
from gpuemu_core.model.op import MAX_DEFAULT_SIZE
from gpuemu_core.model.signature import LEADING
from gpuemu_core.model.steps import Steering

# Past the first many cases, only steered ones and those that reach something new are kept.
_KEPT_ANYWAY, _MOST_KEPT = 200, 1000
_ENOUGH_DENSE = 4

Line = tuple[str, int]
Outcome = tuple[Site, str | None]  # None: it came to the site at all


@dataclass(frozen=True)
class Row:
    variables: Mapping[str, Any]
    dtype: str
    layout: str
    family: str  # of its values
    elements: int  # of its first input
    is_judged: bool
    is_refused: bool
    steering: Steering | None


@dataclass(frozen=True)
class Taken:
    """What the kernel has not always refused."""

    dtypes: tuple[str, ...]
    ranks: tuple[int, ...]
    layouts: tuple[str, ...]


class History:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.dims: list[str] = []  # last axes first, and the leading ones as one
        self.outcomes: dict[Outcome, list[int]] = defaultdict(list)
        self.constants: dict[Constant, list[int]] = defaultdict(list)
        self.lines: dict[Line, set[int]] = defaultdict(set)  # the cases that made a test there
        self.conditions: dict[tuple[Line, str], dict[int, Mapping[str, int | float]]] = defaultdict(dict)
        # By file and name, across conditions. A number that had two values in one case is NaN there.
        self.named: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
        self.columns: dict[str, np.ndarray] = {}
        self._truths: dict[str, np.ndarray | None] = {}
        self._formulas: dict[Hashable, str | None] = {}

    def add(self, case: CaseResult, steering: Steering | None) -> None:
        coverage, at = case.coverage or Coverage(), len(self.rows)
        reached: list[Outcome] = [
            (visit.site, outcome)
            for visit in coverage.visits
            if visit.outcomes
            for outcome in (None, *sorted(visit.outcomes))
        ]
        is_new = steering is not None or any(outcome not in self.outcomes for outcome in reached)
        if at >= (_MOST_KEPT if is_new else _KEPT_ANYWAY):
            return
        if case.status != "rejected" or not self.dims:
            self._note_dims(case)
        layout = layout_of(case.layouts, case.shapes)
        self.rows.append(
            Row(
                variables(case.sizes, case.scalars, case.dtype, layout),
                case.dtype,
                layout,
                next((family for family in case.values.values() if family != "gaussian"), "gaussian"),
                math.prod(next(iter(case.shapes.values()), ())),
                case.is_judged,
                case.status == "rejected",
                steering,
            )
        )
        for outcome in reached:
            self.outcomes[outcome].append(at)
        for constant in coverage.constants:
            self.constants[constant].append(at)
        for each in coverage.conditions:
            self.lines[each.file, each.line].add(at)
            self.conditions[(each.file, each.line), each.text][at] = each.values
            for name, value in each.values.items():
                seen = self.named[each.file, name]
                seen[at] = value if seen.get(at, value) == value else math.nan

    def tabulate(self) -> None:
        """Makes the methods below see every case added so far."""
        names = dict.fromkeys(name for row in self.rows for name in row.variables)
        self.columns = {
            name: _column([row.variables.get(name, math.nan) for row in self.rows]) for name in names
        }
        self.judged = np.array([row.is_judged for row in self.rows])
        self.refused = np.array([row.is_refused for row in self.rows])
        self.dealt = np.array([row.steering is None for row in self.rows])
        self._usual = {
            name
            for name in self.dims
            if self.columns[name].min() >= 1 and self.columns[name].max() <= MAX_DEFAULT_SIZE
        }
        self._usual -= {ROWS}
        self._truths.clear()

    def among(self, cases: Iterable[int]) -> np.ndarray:
        chosen = np.zeros(len(self.judged), bool)
        chosen[[at for at in cases if at < len(chosen)]] = True
        return chosen

    def where(self, goals: Sequence[str]) -> np.ndarray:
        """The cases that meet them all."""
        met = np.ones(len(self.judged), bool)
        for goal in goals:
            if goal not in self._truths:
                self._truths[goal] = holds(goal, self.columns)
            met &= False if (truth := self._truths[goal]) is None else truth
        return met

    def may_hold(self, goals: Sequence[str]) -> bool:
        """False if those that are about one size alone leave it no value."""
        left: dict[str, int] = {}
        for goal in goals:
            name, *others = sorted(names_in([goal])) or [""]
            if name in self._usual and not others:
                left[name] = left.get(name, -1) & _sizes_meeting(goal, name)
        return all(left.values())

    def taken(self) -> Taken:
        rows = [row for row in self.rows if not row.is_refused] or self.rows
        return Taken(
            tuple(sorted({row.dtype for row in rows})),
            tuple(sorted({row.variables[RANK] for row in rows})),
            tuple(name for name in EVERYDAY if any(row.layout == name for row in rows)),
        )

    def formula(self, key: Hashable, values: Mapping[int, float]) -> tuple[str, bool] | None:
        """What gives a number, from its value in some cases, and whether only for contiguous inputs, as a stride."""
        for dense_only in (False, True):
            cases = [at for at in values if not dense_only or self.columns[DENSE][at]]
            if dense_only and len(cases) < _ENOUGH_DENSE:
                break
            known = self._formulas.get((key, dense_only), "")
            if known is None:  # More cases cannot make a formula fit.
                continue
            seen = _column([values[at] for at in cases])
            table = {name: column[cases] for name, column in self.columns.items()}
            expression = parsed(known) if known else None
            if expression is None or not np.allclose(expression(table), seen, rtol=1e-6, atol=0):
                tiles = [int(c.value) for c in self.constants if c.role == "divisor" and c.value > 1]
                known = fit(seen, table, self.dims, tiles) if np.isfinite(seen).all() else None
                # Two values may fit nothing yet, where three will.
                is_settled = known is not None or len(np.unique(seen)) > 2
                self._formulas[key, dense_only] = known if is_settled else ""
            if known:
                return known, dense_only
        return None

    def _note_dims(self, case: CaseResult) -> None:
        names = [ROWS if name.startswith(LEADING) else name for name in reversed(list(case.sizes))]
        self.dims = sorted(dict.fromkeys([*self.dims, *names]), key=lambda name: name == ROWS)


@functools.lru_cache(1024)
def _sizes_meeting(goal: str, name: str) -> int:
    """A bit for each."""
    truth = holds(goal, {name: np.arange(1, MAX_DEFAULT_SIZE + 1)})
    return -1 if truth is None else int.from_bytes(np.packbits(truth).tobytes())


def _column(values: Sequence[Any]) -> np.ndarray:
    is_whole = all(isinstance(value, int) and abs(value) < 2**63 for value in values)
    return np.array(values, np.int64 if is_whole else np.float64)
