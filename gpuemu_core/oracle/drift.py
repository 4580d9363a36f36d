"""An error of scale, which can hide within every element's budget: rounding errors average out, and it does not."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.rng import Rng
from gpuemu_core.model.verdict import Verdict, failed
from gpuemu_core.oracle.budget import ROUNDS, Budget
from gpuemu_core.oracle.precision import Precision
from gpuemu_core.oracle.problem import Problem

_STEP = 2.0**-20
_FEWEST, _MOST = 32, 2**16  # elements
# Roundings that may all lean one way, as those of a constant and of a row's sum do.
_LEANING = 3
# Tensor cores may cut both operands short, and not round them: each of up to 16 products in a row loses 0.72 units.
_LEANING_IN_TF32 = 12
# A term that is lost in the rounding of a sum is wholly wrong, and rightly so. Only larger ones count.
_STANDS_OUT = 8
_EXPLAINED = 0.75
_NARROW_MISS = 2  # times the budget: a larger error is one that a fit must explain


@dataclass(frozen=True)
class _Fit:
    """How much of an output's error is that of scaling it, or one of the inputs."""

    output: int
    scaled: int | None  # the input
    places: np.ndarray
    slope: np.ndarray  # how the output moves with that scale
    error: np.ndarray
    amount: float
    explained: float  # the share of the squared error


def with_drift(
    verdict: Verdict, problem: Problem, outputs: Sequence[np.ndarray], precision: Precision
) -> Verdict:
    """Fails a pass in a coarse format whose errors lean too far. Says of a failure which scale explains it."""
    is_coarse = precision.unit > dtypes.FLOAT32_UNIT
    if not (verdict.kind == "mismatch" or (verdict.ok and is_coarse)):
        return verdict
    with np.errstate(all="ignore"):
        fits = sorted(_fits(problem, outputs), key=functools.partial(_rank, problem))
        for fit in fits:
            is_cause = problem.names[fit.output] == verdict.output and fit.explained > _EXPLAINED
            if is_cause:
                return _described(verdict, fit, problem)
            # Five standard errors, were the rest of the error noise.
            is_suspect = fit.explained * fit.places.size > 25 and abs(fit.amount) > 2 * precision.unit
            is_suspect = is_suspect and (verdict.score or 0) < _NARROW_MISS
            if is_coarse and is_suspect and (found := _beyond_rounding(fit, problem, outputs, precision)):
                if verdict.ok:
                    name, count = problem.names[fit.output], outputs[fit.output].size
                    message = f"{count} of {count} elements lean one way"
                    verdict = failed("mismatch", message, output=name, total=count, judged=count)
                return _described(verdict, found, problem)
    return verdict


def _rank(problem: Problem, fit: _Fit) -> tuple[float, float]:
    """Before a norm, one term too large is the other too small. The smaller term is the layer's."""
    size = 0.0 if fit.scaled is None else float(np.abs(problem.wide[fit.scaled]).mean())
    return -float(f"{fit.explained:.3g}"), size


def _described(verdict: Verdict, fit: _Fit, problem: Problem) -> Verdict:
    how = f"{abs(fit.amount):.2g}" if abs(fit.amount) < 1e-3 else f"{abs(fit.amount):.1%}"
    how += " too large" if fit.amount > 0 else " too small"
    if fit.amount <= -0.999:
        how = "left out" if fit.amount > -1.001 else "of the wrong sign"
    if fit.scaled is None or fit.scaled >= len(problem.input_names):
        return verdict.noting(drift=f"as if the result were {how}", scaled=problem.names[fit.output])
    name = problem.input_names[fit.scaled]
    return verdict.noting(drift=f"as if {name} were {how}", scaled=name)


def _fits(problem: Problem, outputs: Sequence[np.ndarray]) -> Iterator[_Fit]:
    moved: dict[int, list[np.ndarray]] = {}
    for index, (output, expected) in enumerate(zip(outputs, problem.expected, strict=False)):
        if not dtypes.is_differentiable(output.dtype) or output.size < _FEWEST:
            continue
        places = np.arange(output.size)
        if output.size > _MOST:
            places = np.unique(Rng(0, "drift").integers(0, output.size - 1, (_MOST,)))
        right, actual = _at(expected, places), _at(output, places)
        usable = (np.abs(right) < dtypes.largest(output.dtype.name) / 2) & np.isfinite(actual)
        places, right, error = places[usable], right[usable], (actual - right)[usable]
        if places.size < _FEWEST or not error.any():
            continue
        slopes: dict[int | None, np.ndarray] = {None: right}
        # The terms of a sum, such as a residual and a layer's result.
        sizes = [problem.inputs[at].size for at in problem.floats]
        terms = [at for at in problem.floats if [*sizes, output.size].count(problem.inputs[at].size) > 1]
        for at in terms if len(sizes) > 1 else ():
            if at not in moved:
                moved[at] = problem.probe(
                    [x * (1 + _STEP) if i == at else x for i, x in enumerate(problem.wide)]
                )
            slope = (_at(moved[at][index], places) - right) / _STEP if moved[at] else right
            if not np.allclose(slope, right, rtol=1e-3):
                slopes[at] = slope
        size = np.abs(right) + np.median(np.abs(right)) + dtypes.smallest(output.dtype.name)
        for scaled, slope in slopes.items():
            amount = _amount(error, slope, size)
            explained = amount**2 * np.square(slope / size).sum() / np.square(error / size).sum()
            if math.isfinite(explained):
                yield _Fit(index, scaled, places, slope, error, amount, float(explained))


def _beyond_rounding(
    fit: _Fit, problem: Problem, outputs: Sequence[np.ndarray], precision: Precision
) -> _Fit | None:
    """Simulated rounding shows how far the errors may lean: a value that many elements share moves them all."""
    right, dtype = _at(problem.expected[fit.output], fit.places), outputs[fit.output].dtype.name
    if np.count_nonzero(np.abs(fit.slope) > _STANDS_OUT * precision.unit * np.abs(right)) < _FEWEST:
        return None
    budget = Budget(problem, [output.dtype.name for output in outputs], precision)
    runs = (problem.probe(budget.shaken(precision.unit), budget.jitter()) for _ in range(ROUNDS))
    simulated = np.array([_at(run[fit.output], fit.places) - right for run in runs if run])
    if len(simulated) < ROUNDS:
        return None
    noise = np.sqrt(np.square(simulated).mean(0)) + precision.unit * np.abs(right) + dtypes.smallest(dtype)
    kept = np.flatnonzero(np.abs(fit.slope) > _STANDS_OUT * noise)
    kept = kept[np.unique(right[kept], return_index=True)[1]]  # Equal values round alike.
    if kept.size < _FEWEST:
        return None

    def amount_of(error: np.ndarray) -> float:
        return _amount(error[kept], fit.slope[kept], noise[kept])

    leaning = _LEANING_IN_TF32 if precision.unit == dtypes.TF32_UNIT else _LEANING
    limits = [leaning * precision.unit, 1.5 * math.sqrt(np.mean([amount_of(e) ** 2 for e in simulated]))]
    if own := problem.at_working_precision(in_float32=False):
        written = _at(own[fit.output], fit.places) - right
        if np.abs(written).mean() < 4 * np.abs(fit.error).mean():  # or the kernel is nothing like it
            limits.append(3 * abs(amount_of(written)))
    amount, typical = amount_of(fit.error), float(np.median(fit.error[kept] / fit.slope[kept]))
    is_wrong = amount * typical > 0 and min(abs(amount), abs(typical)) > np.nanmax(limits)
    return replace(fit, amount=amount) if is_wrong else None


def _amount(error: np.ndarray, slope: np.ndarray, noise: np.ndarray) -> float:
    """By least squares."""
    weighted = slope / noise
    return float((weighted * error / noise).sum() / np.square(weighted).sum())


def _at(array: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.asarray(array.reshape(-1)[places], np.float64)
