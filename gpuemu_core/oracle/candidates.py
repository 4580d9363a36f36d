"""At a tie or a jump, the reference has several right values, and the values between them are not right.

The reference is run again and again, with ties broken at random and with rounding errors. An element is
explained once a run gives its value, and refuted once it is clear that none would.
"""

from __future__ import annotations

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.oracle.budget import clip
from gpuemu_core.oracle.evidence import Evidence, Masks
from gpuemu_core.oracle.ties import Picks, Row, count_near
from gpuemu_core.plugin.adapter import Arithmetic

# Every other run rounds nothing, so a tie of two stays unseen in the first runs once in 2^32.
_FIRST_RUNS, _MORE_RUNS, _MOST_RUNS = 64, 256, 2048
_WORK = 2**25  # elements, over the runs that a long sort earns beyond _MORE_RUNS
_SETTLING_RUNS = 16  # after these, an element that no tie has moved is taken for untied
# If each value came up this often in 128 runs, another as likely stays unseen once in a million.
_OFTEN = 8
_FOLLOWED = 256  # elements whose every value is kept
_ROWS, _MISSES = 256, 8  # tie-breaks to trace
_SLOPE_RUNS = 6
# A cast that is out of range may give anything, which an adapter shows by giving either end.
_INTEGER_RANGES = {(float(np.iinfo(n).min), float(np.iinfo(n).max)) for n in dtypes.NAMES if "int" in n}
_CLEAR_GAP = 2.0**-12  # well above what the far probe allows
_IMPLAUSIBLE = 2**10  # times the largest input or candidate


class Slots:
    """The elements of one output. An `open` one holds a value that no run has given yet."""

    def __init__(self, seen: Evidence, index: int, doubtful: np.ndarray) -> None:
        self.index, self.dtype, self.expected = index, seen.dtypes[index], seen.budget.expected[index]
        self.is_float = dtypes.is_float(self.dtype)
        self.is_finite = np.isfinite(seen.outputs[index])
        self.actual = np.asarray(clip(seen.outputs[index], self.dtype), np.float64)
        self.slack = seen.budget.without_jumps(index, np.where(self.is_finite, self.actual, 0))
        self.open = np.array(doubtful)
        self.explained, self.refuted, self.rounded = (np.zeros(self.open.shape, bool) for _ in range(3))
        self.changes = np.zeros(self.open.shape, np.int64)  # by the runs that round nothing
        self.low = self.high = np.asarray(self.expected, np.float64)
        # A selection that masks by value picks one of two equal elements twice.
        self.twice = self.open & (bool(seen.ties.sorts) and _repeats(self.actual))
        self.may_repeat = False
        self.follow()

    @property
    def tied(self) -> np.ndarray:
        return np.asarray((self.changes > 0) | (self.rounded & (not self.is_float)))

    @property
    def has_rare_ties(self) -> bool:
        """Then an element that no run has changed may be tied too, as in a mask of the top one of thousands."""
        return bool(((self.changes > 0) & (self.changes < _OFTEN)).any())

    def follow(self) -> None:
        self._followed = np.flatnonzero(self.open)[:_FOLLOWED]
        self._exact_values: list[np.ndarray] = []
        self._rounded_values: list[np.ndarray] = []

    def see(self, result: np.ndarray, least: np.ndarray, *, exact: bool) -> None:
        """Take in one run's result. A change of no more than `least` is none."""
        result = clip(result, self.dtype)
        differs = np.abs(result - self.expected) > least
        self.changes += differs & exact
        self.rounded |= differs & (not exact)
        self.low, self.high = np.fmin(self.low, result), np.fmax(self.high, result)
        (self._exact_values if exact else self._rounded_values).append(result.ravel()[self._followed])
        if exact and self.twice.any() and (repeats := _repeats(result)).any():
            self.twice, self.may_repeat = self.twice & ~repeats.any(-1, keepdims=True), True
        self.explain(self.holds(result) & (differs | np.isnan(result) & np.isnan(self.actual)))

    def holds(self, result: np.ndarray) -> np.ndarray:
        close = np.abs(clip(result, self.dtype) - self.actual) <= self.slack
        return np.asarray(close | np.isnan(result) & np.isnan(self.actual))

    def is_between(self) -> np.ndarray:
        return np.asarray((self.low - self.slack <= self.actual) & (self.actual <= self.high + self.slack))

    def explain(self, mask: np.ndarray) -> None:
        self.explained |= self.open & mask
        self.open &= ~mask

    def refute(self, mask: np.ndarray) -> None:
        self.refuted |= mask
        self.explained &= ~mask
        self.open &= ~mask

    def exhausted(self) -> np.ndarray:
        """The open elements that took only a few values, each of them often."""
        found = np.zeros(self.open.shape, bool)
        if self.has_rare_ties:
            return found
        histories = (np.transpose(values) for values in (self._exact_values, self._rounded_values))
        for at, exact, rounded in zip(self._followed, *histories, strict=False):
            actual, is_tied = self.actual.flat[at], self.changes.flat[at] > 0
            values = np.sort(np.append(exact if is_tied else rounded, self.expected.flat[at]))
            gap = np.abs(values - actual).min()
            width = 2.0**-20 * np.abs(values).max() if is_tied else gap / 16
            groups = np.split(values, np.flatnonzero(np.diff(values) > width) + 1)
            found.flat[at] = (
                all(len(group) >= _OFTEN and np.ptp(group) <= width for group in groups)
                and gap > self.is_float * _CLEAR_GAP * abs(actual)
                and (values[0], values[-1]) not in _INTEGER_RANGES
                and count_near(values, rounded, gap / 2).all()
                # Rounding can make two sides of a comparison equal, as no run does: a sign is then 0.
                and (is_tied or not np.isin([actual - 1, actual + 1], values).all())
            )
        return np.asarray(found & self.open)


class Search:
    """Elements that are `within_budget` may also take the values that slightly other inputs give."""

    def __init__(self, seen: Evidence, doubtful: Masks, *, within_budget: bool) -> None:
        self._problem, self._budget, self._ties = seen.problem, seen.budget, seen.ties
        self._within_budget = within_budget
        self._outputs = [Slots(seen, index, mask) for index, mask in enumerate(doubtful)]

    def run(self) -> list[Slots]:
        copied = self._copied()
        for number in range(_FIRST_RUNS):
            if self._within_budget and self._is_settled():
                return self._outputs
            self._run_once(exact=number % 2 == 0)
            # What looks like a jump may be a steep slope, unless a tie or a selection makes it.
            for slots, is_copied in zip(self._outputs, copied, strict=True):
                if self._within_budget and slots.is_float and number >= _SETTLING_RUNS:
                    slots.explain(slots.is_between() & ~slots.tied & ~is_copied)
        for slots in self._outputs:
            for picks in self._ties.picks(slots.index) if (slots.open | slots.twice).any() else ():
                self._trace(slots, picks)
        for slots in self._outputs:
            self._narrow_down(slots)
        size = sum(array.size for array in (*self._problem.inputs, *self._problem.expected))
        for number in range(max(_MORE_RUNS, min(_MOST_RUNS, 32 * self._ties.longest, _WORK // size))):
            if self._is_settled():
                return self._outputs
            self._run_once(exact=number % 2 == 0)
        for slots in self._outputs:
            slots.refute(slots.exhausted())
        return self._outputs

    def _is_settled(self) -> bool:
        refuted = any(slots.refuted.any() for slots in self._outputs)
        return refuted or not any((slots.open | slots.twice).any() for slots in self._outputs)

    def _run_once(self, *, exact: bool) -> None:
        if self._within_budget:
            results = self._ties.at_random(*self._budget.disturbed(self._budget.faint if exact else 2))
        else:
            results = self._ties.at_random(
                self._problem.wide, Arithmetic() if exact else self._budget.jitter()
            )
        for slots, result in zip(self._outputs, results, strict=False):
            undisturbed = exact and not self._within_budget
            slots.see(result, 2.0**-40 * np.abs(slots.expected) if undisturbed else slots.slack, exact=exact)
            if self._problem.gradient_of:  # Any mixture of gradients is a subgradient.
                slots.explain(slots.is_between() & (slots.tied | self._within_budget))

    def _copied(self) -> list[np.ndarray]:
        """The floats that the reference copies from its inputs. One that no input holds is refuted."""
        problem, applies = self._problem, self._within_budget and not self._problem.gradient_of
        found = [slots.open & (slots.is_float and applies) for slots in self._outputs]
        for _ in range(_OFTEN):
            if not any(mask.any() for mask in found):
                return found
            inputs, rounding = self._budget.disturbed(2)
            pool = np.concatenate([[], *(inputs[index].ravel() for index in problem.floats)])
            results = self._ties.at_random(inputs, rounding) or [np.zeros(())] * len(found)
            found = [mask & np.isin(r, pool[pool != 0]) for mask, r in zip(found, results, strict=True)]
        pool = np.concatenate([[0], *(problem.wide[index].ravel() for index in problem.floats)])
        for slots, mask in zip(self._outputs, found, strict=True):
            slots.refute(mask & (count_near(clip(pool, slots.dtype), slots.actual, slots.slack) == 0))
        return found

    def _trace(self, slots: Slots, picks: Picks) -> None:
        """Decide whole rows by the tie-break that they suggest: there may be too many to meet by chance."""
        pending, misses = slots.open | slots.twice, 0
        for _ in range(_ROWS):
            if not pending.any() or misses == _MISSES or slots.refuted.any():
                return
            row = picks.row_of(np.unravel_index(np.argmax(pending), pending.shape))
            values, slack = slots.actual[row], slots.slack[row]
            results = picks.rerun(row, values, slack)
            given = np.asarray(
                bool(results) and slots.holds(results[slots.index]).all(picks.axis, keepdims=True)
            )
            if results and given[row].all():
                pending, slots.twice = pending & ~given, slots.twice & ~given
                slots.explain(given)
                for other, result in zip(self._outputs, results, strict=True):
                    other.explain(other.holds(result) & (np.abs(result - other.expected) > other.slack))
            elif not picks.is_unambiguous(row, values, slack):
                misses += 1
            else:
                here = np.zeros_like(pending)
                here[row] = True
                if self._is_traceable(slots, picks, row):
                    slots.refute(here & (slots.open | slots.twice))
                pending, misses = pending & ~here, misses + 1

    def _is_traceable(self, slots: Slots, picks: Picks, row: Row) -> bool:
        """Whether tracing finds the tie-break behind right answers in this row, rounded ones too."""
        if (slots.rounded & slots.explained & (slots.changes == 0))[row].any():
            return False
        is_shown = picks.is_certain
        for _ in range(_OFTEN):
            right = self._ties.at_random(self._problem.wide, self._budget.jitter())
            traced = right and picks.rerun(row, right[slots.index][row], slots.slack[row])
            if not traced or not np.array_equal(traced[slots.index][row], right[slots.index][row]):
                return False
            is_shown |= not np.array_equal(right[slots.index][row], self._ties.usual[slots.index][row])
        return is_shown

    def _narrow_down(self, slots: Slots) -> None:
        """Refute what no number of runs would explain, and leave what is not tied to the budget."""
        longest, ends = self._ties.longest, np.nan_to_num([slots.low, slots.high])
        top = max([np.abs(ends).max(initial=1), *self._problem.magnitudes.values()])
        may_overflow = slots.is_float and top >= dtypes.largest(slots.dtype)
        impossible = (np.abs(slots.actual) > _IMPLAUSIBLE * top) | ~(slots.is_finite | may_overflow)
        if not slots.is_float and np.all((ends >= 0) & (ends < longest)):
            impossible |= (slots.actual < 0) | (slots.actual >= longest)
        slots.refute(slots.open & impossible)
        if not (slots.is_float or slots.may_repeat) and any(
            slots.actual.shape[-1:] == (kept,) for _, kept in self._ties.sorts
        ):
            slots.refute(slots.twice)
        slots.twice = np.zeros_like(slots.open)
        if not self._within_budget and not slots.has_rare_ties:
            slots.open &= slots.tied
        if not self._ties.sorts and (slots.changes == 1).any():
            slots.explain(slots.open)  # More runs could not exhaust so many ties, so its budget stands.
        slots.follow()


def at_jumps(seen: Evidence) -> list[np.ndarray]:
    """The elements that fit their budget only because a probe crossed a jump."""
    budget, found = seen.budget, []
    for index, error in enumerate(seen.errors):
        near = budget.near(index)
        smooth = budget.without_jumps(index, budget.expected[index]) if near.any() else np.inf
        found.append(np.asarray((error > smooth) & (2 * near >= budget.values[index])))
    floats = [index for index, dtype in enumerate(seen.dtypes) if dtypes.is_float(dtype)]
    for _ in range(_SLOPE_RUNS):
        if not any(found[index].any() for index in floats):
            break
        # On a slope, a faint disturbance moves a result in proportion. At a jump, wholly or not at all.
        distances = budget.distances(*budget.disturbed(budget.faint))
        for index in floats if distances else ():
            error, moved = seen.errors[index], distances[index]
            found[index] &= (16 * moved > error) | (8 * moved < error * budget.faint)
    return found


def _repeats(rows: np.ndarray) -> np.ndarray:
    """The elements that have an equal in their row."""
    if not rows.ndim:
        return np.zeros((), bool)
    order = np.argsort(rows, axis=-1)
    ordered = np.take_along_axis(rows, order, -1)
    equal = ordered[..., 1:] == ordered[..., :-1]
    repeated, found = np.zeros(rows.shape, bool), np.empty(rows.shape, bool)
    repeated[..., 1:] |= equal
    repeated[..., :-1] |= equal
    np.put_along_axis(found, order, repeated, -1)
    return found
