"""Forms of a function that are equal on paper, and round where the reference does not.

Each rule gives what every output may be off by, beyond its budget, or nothing if the function has no such form.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.oracle.evidence import Evidence
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.oracle.rule import rule

_DRAWS = 8
# Three transforms of a million points leave a typical error of four roundings; the worst element has five times that.
_TRANSFORM_STEPS = 32
_CURVED_GAIN = 4
# One instruction adds eight terms or more and then cuts, which costs as much as two roundings.
_LONG_SUM, _TERMS_PER_CUT = 256, 4
_MOST_ALIKE = 4  # axes of one length, each subset of which is tried


@rule("A gate such as 1 + tanh(x), in half, cancels at the size that the result has when the gate is open.")
def closed_gate(seen: Evidence) -> list[np.ndarray]:
    problem = seen.problem
    if not seen.precision.in_half or not problem.curved or _logits(_forward(problem)) is not None:
        return []
    opened = problem.probe([-x if at in problem.curved else x for at, x in enumerate(problem.wide)])
    found = []
    for level, size in zip(opened, problem.sizes, strict=False):
        level = np.fmin(np.abs(level), math.prod(problem.magnitudes.values()))
        for at in problem.curved if problem.gradient_of else ():
            if problem.wide[at].shape == size.shape:  # The gate's slope cancels too, and x multiplies it.
                level = level * np.maximum(1, np.abs(problem.wide[at]))
        # A gate that is closed further than its rounding error comes out as zero, and no worse.
        found.append(np.clip(seen.precision.unit * np.nan_to_num(level - size), 0, 4 * size))
    return found


@rule("A probability taken as exp(x − logsumexp), in half, is only as good as half holds that logarithm.")
def log_domain(seen: Evidence) -> list[np.ndarray]:
    problem, forward, unit = seen.problem, _forward(seen.problem), seen.precision.unit
    if not seen.precision.in_half or (logits := _logits(forward)) is None:
        return []
    logs = np.log(forward.expected[0])
    # The logsumexp rounds, at worst to the largest logit. So do a logarithm, a difference and a change of base.
    exponent = np.minimum(unit * np.abs(logits - logs), -logs) - 3 * unit * logs
    share = np.expm1(np.where(np.isfinite(exponent), exponent, 0))
    if forward is problem:
        return [share * problem.sizes[0]]
    # The gradient is p·dy − p·Σ p·dy. In that sum, dy may as well take the error of p.
    direct = forward.expected[0] * problem.wide[-1]
    found = [
        share * (np.abs(direct) + 2 * np.abs(direct - r)) if r.shape == share.shape else np.zeros(())
        for r in problem.expected
    ]
    for _ in range(_DRAWS):
        upstream = problem.wide[-1] * (1 + share * seen.budget.noise(share.shape))
        moves = seen.budget.distances([*problem.wide[:-1], upstream])
        found = list(map(np.fmax, found, moves or found))
    return found


def _forward(problem: Problem) -> Problem:
    return problem.forward() if problem.forward else problem


def _logits(problem: Problem) -> np.ndarray | None:
    """The input of which the one result is the exponential, but for a factor: no shift of it changes anything."""
    if len(problem.expected) > 1 or not dtypes.is_float(problem.expected[0].dtype):
        return None
    result = problem.expected[0]
    if (result < 0).any() or (result > 1).any():
        return None
    for at in (at for at in problem.floats if problem.wide[at].shape == result.shape):
        shifted = problem.probe([x + 1 if index == at else x for index, x in enumerate(problem.wide)])
        if shifted and np.allclose(shifted[0], result, 2.0**-20, 0, equal_nan=True):
            return problem.wide[at]
    return None


@rule("A convolution or other linear map may go through a transform, whose error follows the largest row.")
def through_transform(seen: Evidence) -> list[np.ndarray]:
    problem = seen.problem
    unit = _TRANSFORM_STEPS * seen.precision.summing
    ceiling = (
        unit * math.prod(problem.magnitudes.values()) * max(x.size for x in problem.inputs or [np.ones(1)])
    )
    if not problem.floats or any(
        (e > limit + ceiling).any() for e, limit in zip(seen.errors, seen.limits, strict=True)
    ):
        return []
    sizes = [problem.inputs[at].size for at in problem.floats]
    # An activation may follow a filter, and a gradient is linear in its upstream. Any other curved function's
    # small results are meant to be exact.
    if problem.is_elementwise or (min(sizes) == max(sizes) and not problem.gradient_of and problem.curved):
        return []
    point = problem.map_floats(lambda values: seen.budget.noise(values.shape))
    found = []
    for index, results in enumerate(problem.probe(point)):
        free = dict(_free_axes(problem, point, index, results))
        along = [axis for axis in range(results.ndim) if axis not in free]
        if not any(results.shape[axis] > 1 for axis in along):
            if not _is_product_with_one_tap(problem, point, index, results):
                found.append(np.zeros(()))
                continue
            along, free = list(range(results.ndim)), {}
        level = _typical(problem.sizes[index], along)
        # A decay grows without bound on random gates.
        most = _CURVED_GAIN * _largest(problem.sizes[index]) if problem.curved else np.inf
        apart = {each for axes in free.values() for each in axes}
        for _ in range(_DRAWS):
            spread = [
                _typical(x, [axis for axis in range(x.ndim) if (at, axis) not in apart])
                * seen.budget.noise(x.shape)
                if at in problem.floats
                else x
                for at, x in enumerate(problem.wide)
            ]
            if drawn := problem.probe(spread):
                level = np.maximum(level, np.fmin(_typical(drawn[index], along), most))
        # cuFFT takes two real rows for one complex one, so a row may err by the size of any other.
        found.append(np.broadcast_to(unit * _largest(np.asarray(level)), results.shape))
    return found


def _free_axes(
    problem: Problem, point: Sequence[np.ndarray], index: int, results: np.ndarray
) -> Iterator[tuple[int, Sequence[tuple[int, int]]]]:
    """An output's axes whose order means nothing, as a batch's does, with the inputs' axes that it follows."""
    for axis, length in enumerate(results.shape):
        if length == 1:
            continue
        # Two exchanged neighbours: a shift or a reversal would suit some convolutions too.
        order = np.r_[1, 0, 2:length]
        alike = [(at, n) for at, x in enumerate(point) for n, size in enumerate(x.shape) if size == length]
        counts = range(1, min(len(alike), _MOST_ALIKE) + 1)
        for chosen in (
            c for count in counts for c in itertools.combinations(alike[: 2 * _MOST_ALIKE], count)
        ):
            moved = list(point)
            for at, n in chosen:
                moved[at] = moved[at].take(order, n)
            if (other := problem.probe(moved)) and np.allclose(other[index], results.take(order, axis)):
                yield axis, chosen
                break


def _is_product_with_one_tap(
    problem: Problem, point: Sequence[np.ndarray], index: int, results: np.ndarray
) -> bool:
    """A filter of length 1 shows no order, and is a convolution still. So is any filter over one element."""
    shapes = [problem.inputs[at].shape for at in problem.floats]
    if len(shapes) < 2 or results.shape not in shapes or not any(1 in shape for shape in shapes):
        return False
    doubled = problem.probe([2 * x if at in problem.floats else x for at, x in enumerate(point)])
    return bool(doubled) and not np.allclose(doubled[index], 2 * results)


def _largest(sizes: np.ndarray) -> float:
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def _typical(values: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """The root mean square along these axes."""
    squares = np.square(np.where(np.isfinite(values), values, 0))
    return np.asarray(np.sqrt(squares.mean(tuple(axes), keepdims=True)))


@rule(
    "Tensor cores cut each partial sum short, and the partial sums may be far larger than a result that cancels."
)
def partial_sums(seen: Evidence) -> list[np.ndarray]:
    problem = seen.problem
    lengths = [size for at in problem.floats for size in problem.wide[at].shape]
    if not seen.budget.sum_error or (longest := max(lengths, default=0)) < _LONG_SUM:
        return []
    levels: list[np.ndarray] = []
    linear = [at for at in problem.floats if at not in problem.curved]
    for at, quarters in itertools.product(linear, (1, 2, 3)):
        for axis in (axis for axis, size in enumerate(problem.wide[at].shape) if size == longest):
            begun = problem.wide[at].copy()
            np.moveaxis(begun, axis, 0)[longest * quarters // 4 :] = 0
            so_far = problem.probe([begun if index == at else x for index, x in enumerate(problem.wide)])
            sizes = [np.abs(np.where(np.isfinite(each), each, 0)) for each in so_far]
            levels = list(map(np.maximum, levels or sizes, sizes or levels))
    # cuBLAS may split a half product, and round each part to half. Code that was read is known not to.
    parts = 2 * seen.precision.unit * (seen.precision.in_half and not seen.precision.known)
    return [(seen.budget.sum_error / _TERMS_PER_CUT + parts) * level for level in levels]


OTHER_FORMS = (closed_gate, log_domain, through_transform, partial_sums)
