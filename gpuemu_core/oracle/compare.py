"""Comparing outputs with a problem's reference, under a budget."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import Kind
from gpuemu_core.model.verdict import Comparison, Element, Verdict, failed, inconclusive
from gpuemu_core.oracle.budget import ROUNDS, Budget
from gpuemu_core.oracle.doubts import Measured, doubt
from gpuemu_core.oracle.precision import Precision
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.oracle.ties import tie_breaks

# After the first rounds, this many elements this far over budget fail without the remaining ones.
_FIRST_ROUNDS, _GROSS, _GROSS_ELEMENTS = 2, 64, 8
_MEASURING_ROUNDS = 8
_NEAR = 2
# How much worse than the reference's own code, at the same precision, a kernel may be.
_NATIVE_MARGIN = 4


@dataclass(frozen=True)
class Tolerance:
    """Overrides of the budget. With `atol` or `rtol`, the rule is `atol + rtol·|r|` and nothing is probed."""

    atol: float | None = None
    rtol: float | None = None
    scale: float = 1.0  # multiplies the budget that the oracle works out
    replay_scale: float = 1.0  # the same for the kernel's float64 replay
    # Any finite error passes, and `details` gives its size after a fixed number of probes.
    measuring: bool = False
    quick: bool = False  # one round of probes: enough to confirm a pass, never on its own to accuse

    @property
    def is_explicit(self) -> bool:
        return self.atol is not None or self.rtol is not None


def compare(
    problem: Problem,
    outputs: Sequence[np.ndarray],
    precision: Precision,
    tolerance: Tolerance | None = None,
    output_dtypes: Sequence[str] | None = None,
) -> Verdict:
    """`outputs` must have the reference's shapes. `output_dtypes` is for outputs that are held wider."""
    with np.errstate(all="ignore"):
        names = list(output_dtypes or [output.dtype.name for output in outputs])
        return _Judgement(problem, outputs, names, precision, tolerance or Tolerance()).verdict()


def scores_of(comparison: Comparison) -> np.ndarray:
    """Each element's error as a multiple of its budget. Above 1 is wrong."""
    with np.errstate(all="ignore"):
        actual = comparison.actual
        if dtypes.is_float(actual.dtype):
            actual = np.clip(
                dtypes.widen(actual), -dtypes.largest(actual.dtype), dtypes.largest(actual.dtype)
            )
        return _scores(_error(actual, comparison.expected, np.isfinite(comparison.budget)), comparison.budget)


def rejudge(comparison: Comparison) -> Verdict:
    """The verdict that a stored comparison gives, with no reference at hand."""
    scores = scores_of(comparison)
    if scores.max(initial=0) > 1:
        return _failure(comparison, scores)
    return inconclusive("the stored output shows no error beyond its budget")


class _Judgement:
    def __init__(
        self,
        problem: Problem,
        outputs: Sequence[np.ndarray],
        output_dtypes: Sequence[str],
        precision: Precision,
        tolerance: Tolerance,
    ) -> None:
        self.problem, self.outputs, self.precision, self.tolerance = problem, outputs, precision, tolerance
        self.dtypes = output_dtypes
        self.budget = Budget(problem, output_dtypes, precision)
        self.judged = [np.array(mask) for mask in problem.judgeable]
        self.errors = self._errors(outputs)
        self.limits: Sequence[np.ndarray] = ()

    def verdict(self) -> Verdict:
        if not any(mask.any() for mask in self.judged):
            empty = not any(mask.size for mask in self.judged)
            return self._unjudged("the output is empty" if empty else "the reference is not finite anywhere")
        if self.tolerance.is_explicit:
            atol, rtol = self.tolerance.atol or 0.0, self.tolerance.rtol or 0.0
            self.limits = [
                np.asarray((atol + rtol * np.abs(expected)) * dtypes.is_float(name))
                for name, expected in zip(self.dtypes, self.budget.expected, strict=True)
            ]
            return self._passed() if self._score(self.errors) <= 1 else self._failed()
        if self.tolerance.quick:
            return self._passed() if self._fits(range(1)) else self._failed()
        if self.tolerance.measuring and (measured := self._measured()) is not None:
            return measured
        if self._fits(range(_FIRST_ROUNDS)):
            return self._passed()
        self._excuse(tie_breaks(self.problem, self.outputs, self.budget.jitter))
        if not self._gross() and (
            self._fits(range(_FIRST_ROUNDS, ROUNDS))
            or (self._near_miss() and self._fits(range(ROUNDS, 3 * ROUNDS)))
        ):
            return self._passed()
        return self._appeal()

    def _fits(self, rounds: range) -> bool:
        for _ in self.budget.grow(rounds):
            self.limits = [values * self.tolerance.scale for values in self.budget.values]
            if self._score(self.errors) <= 1:
                return True
        return False

    def _measured(self) -> Verdict | None:
        """None where an error has no size, as with a NaN or a wrong integer."""
        for _ in self.budget.grow(range(_MEASURING_ROUNDS)):
            self.limits = self.budget.values
        if self._score(self.errors) > 1:
            self._excuse(self.budget.kinks())
        if not math.isfinite(score := self._score(self.errors)):
            return None
        sizes = [
            np.where(mask, np.abs(r), 0) for mask, r in zip(self.judged, self.budget.expected, strict=True)
        ]
        error, magnitude = (max(float(each.max(initial=0)) for each in all_) for all_ in (self.errors, sizes))
        return replace(self._passed(), details={"score": score, "error": error, "magnitude": magnitude})

    def _near_miss(self) -> bool:
        """Half steps can take f far from linear, where the largest of a few probes varies a lot."""
        return self.precision.unit >= dtypes.unit("float16") and self._score(self.errors) < _NEAR

    def _gross(self) -> bool:
        def count(allowance: Sequence[np.ndarray | float]) -> int:
            triples = zip(self.errors, self.limits, allowance, strict=True)
            return sum(int((error > _GROSS * limit + 2 * more).sum()) for error, limit, more in triples)

        if not all(map(dtypes.is_float, self.dtypes)) or count([0.0] * len(self.errors)) < _GROSS_ELEMENTS:
            return False
        return count(self.budget.reach()) >= _GROSS_ELEMENTS

    def _appeal(self) -> Verdict:
        """Before failing: are the errors at kinks, or no worse than the reference's own at this precision?"""
        self._excuse(self.budget.kinks())
        self._excuse([error < left for error, left in zip(self.errors, self.budget.residues(), strict=True)])
        if self._score(self.errors) <= 1:
            return self._passed()
        measured = list(map(Measured, self.dtypes, self.outputs, self.errors, self.limits))
        if reason := doubt(self.problem, self.precision, self.budget, measured):
            return self._unjudged(reason)
        in_float32 = self.precision.known and self.precision.unit <= dtypes.FLOAT32_UNIT
        native = [] if self.precision.replay else self.problem.at_working_precision(in_float32=in_float32)
        if not native:
            return self._failed()
        rounded = [
            values.astype(dtypes.to_numpy(name)) if dtypes.is_differentiable(name) else values
            for values, name in zip(native, self.dtypes, strict=True)
        ]
        broken = [
            mask & ~np.isfinite(values) & (error > limit)
            for mask, values, error, limit in zip(
                self.judged, native, self._errors(rounded), self.limits, strict=True
            )
        ]
        self._excuse(broken)
        # An integer earns no margin: it is excused only where the reference's own code gives that very one.
        floats = [dtypes.is_float(name) for name in self.dtypes]
        self._excuse(
            [
                np.zeros((), bool) if is_float else (output == values) & (values != expected)
                for is_float, output, values, expected in zip(
                    floats, self.outputs, native, self.budget.expected, strict=True
                )
            ]
        )
        if self._score(self._only(self.errors, floats=False)) > 1:
            return self._failed()
        score = self._score(self.errors)
        native_score = self._score(self._only(self._errors(rounded), floats=True))
        if score <= 1 and not any(mask.any() for mask in broken):
            return self._passed()
        margin = 1 if in_float32 and native_score <= 1 else _NATIVE_MARGIN
        if score > max(1, margin * native_score):
            return self._failed()
        if native_score > 1 or any(mask.any() for mask in broken):
            return self._unjudged("the reference itself misses the budget at the kernel's precision")
        self.limits = [limit * score for limit in self.limits]
        return self._passed()

    def _passed(self) -> Verdict:
        if self._score(self._errors([np.zeros_like(expected) for expected in self.budget.expected])) <= 1:
            return self._unjudged("an output of all zeros would have passed too")
        if self.budget.is_wide() and self.problem.is_random:
            return self._unjudged("the reference gives other results on a second call")
        return self._counted(Verdict("pass", score=self._score(self.errors)))

    def _failed(self) -> Verdict:
        scores = [_scores(error, limit) for error, limit in zip(self.errors, self.limits, strict=True)]
        index = int(np.argmax([values.max(initial=0) > 1 for values in scores]))
        budget = np.where(self.judged[index], self.limits[index], np.inf)
        comparison = Comparison(
            self.problem.names[index], self.outputs[index], self.budget.expected[index], budget
        )
        return _failure(comparison, scores[index])

    def _unjudged(self, reason: str) -> Verdict:
        return self._counted(inconclusive(reason))

    def _counted(self, verdict: Verdict) -> Verdict:
        swallowed = any(
            (np.isnan(expected) & np.isfinite(output)).any()
            for expected, output in zip(self.problem.expected, self.outputs, strict=True)
        )
        return replace(
            verdict,
            total=sum(mask.size for mask in self.judged),
            judged=sum(int(mask.sum()) for mask in self.judged),
            warnings=("the kernel returns finite values where the reference is NaN",) * swallowed,
        )

    def _excuse(self, masks: Sequence[np.ndarray]) -> None:
        for index, mask in enumerate(masks):
            self.judged[index] = self.judged[index] & ~mask
            self.errors[index] = np.where(mask, 0.0, self.errors[index])

    def _errors(self, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        errors = []
        for index, output in enumerate(outputs):
            actual, expected = self.budget.clip(index, output), self.budget.expected[index]
            if self.dtypes[index] == "float8_e4m3fn":
                # The format has no infinity: a cast that does not saturate overflows to NaN.
                overflowed = np.isnan(actual) & (np.abs(expected) >= dtypes.largest("float8_e4m3fn"))
                actual = np.where(overflowed, expected, actual)
            errors.append(_error(actual, expected, self.judged[index]))
        return errors

    def _only(self, errors: Sequence[np.ndarray], *, floats: bool) -> list[np.ndarray]:
        pairs = zip(errors, self.dtypes, strict=True)
        return [error if dtypes.is_float(name) == floats else np.zeros(()) for error, name in pairs]

    def _score(self, errors: Sequence[np.ndarray]) -> float:
        return max(
            float(_scores(e, limit).max(initial=0)) for e, limit in zip(errors, self.limits, strict=True)
        )


def _error(actual: np.ndarray, expected: np.ndarray, judged: np.ndarray) -> np.ndarray:
    error = np.abs(actual.astype(np.float64, copy=False) - expected)
    if not dtypes.is_float(actual.dtype) and not dtypes.is_float(expected.dtype):
        error = np.maximum(error, actual != expected)  # Past 2^53, float64 cannot tell integers apart.
    return np.where(judged, np.where(np.isnan(error), np.inf, error), 0.0)


def _scores(error: np.ndarray, limit: np.ndarray) -> np.ndarray:
    return np.asarray(np.fmax(error / limit, 0.0))  # fmax turns the NaN of 0/0 into 0


def _failure(comparison: Comparison, scores: np.ndarray) -> Verdict:
    wrong = scores > 1
    actual = comparison.actual
    at = tuple(map(int, np.unravel_index(int(np.argmax(scores)), scores.shape)))
    worst = Element(at, float(actual[at]), float(comparison.expected[at]), float(comparison.budget[at]))
    count, score = int(wrong.sum()), float(scores[at])
    kind: Kind = "mismatch"
    summary = f"{count} of {wrong.size} elements wrong"
    if dtypes.is_float(actual.dtype):
        if broken := int((~np.isfinite(actual[wrong])).sum()):
            kind, summary = "non_finite", f"{summary}, {broken} of them NaN or infinite"
        elif math.isfinite(score):
            summary += f", worst {score:.3g}× its budget"
    message = f"{summary}: {comparison.name}{list(at)} is {worst.actual:.7g}, expected {worst.expected:.7g}"
    return failed(
        kind,
        message + (f" ± {worst.budget:.2g}" if worst.budget else ""),
        score=score,
        total=wrong.size,
        judged=int(np.isfinite(comparison.budget).sum()),
        wrong=count,
        output=comparison.name,
        worst=worst,
        comparison=comparison,
    )
