"""The error that a correct kernel may make, per element, found by probing the reference.

    B = u_out·|r| + δ·(|r| + Z) + max(N, M) + u_sum·(2^9·F + 8·P) + t

docs/oracle.md explains each term. Every probe can only raise B, so a case passes as soon as it fits.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.rng import Rng
from gpuemu_core.oracle.precision import Precision, coarsest
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.oracle.rule import rule
from gpuemu_core.plugin.adapter import Arithmetic

ROUNDS = 32
# Exponents of the far probe's step, ordered so that the first few already span the range.
_FAR_SCALES = (1, 11, 6, 16, 3, 13, 8, 5, 15, 2, 10, 7, 14, 4, 12, 9)
_UNDERFLOW = 2.0**-60
_FLOAT32_NORMAL = 2.0**-126
_MOST_DEEP_TERMS = 2**14  # M has the rest
_REACH = 8
# At 1, the largest of 32 draws falls short of two real roundings on about one element in 100,000.
_JITTER = 1.5
_PLATEAU_ROUNDS, _PLATEAU_STEPS, _HIGHEST_PLATEAU = (1, 2, 3), 8, 1024
NUDGE = 2.0**-40
FAINT_STEP = 2.0**-34  # breaks an exact tie, and does nothing else
_NOISE_POOL = 2**19 + 21
_SUBNORMAL_STEPS = 3  # Each of several float16 steps may lose half of one.
_HEAD_START = 8  # draws of N in a row, while each settles half of what is left
# A probe may run in float32 if it moves the inputs 2^13 times as far as that rounds them, and nothing can overflow.
_COARSE_DELTA, _FLOAT32_SAFE = 2.0**-11, 2.0**12


def clip(values: np.ndarray, dtype: str) -> np.ndarray:
    """Floats in float64, with whatever is beyond the dtype at its largest finite value."""
    if not dtypes.is_float(dtype):
        return values
    limit = dtypes.largest(dtype)
    return np.asarray(np.clip(values.astype(np.float64, copy=False), -limit, limit))


def relative_error(precision: Precision, unit: float, summed: int = 0) -> float:
    """δ"""
    return 2 * unit + precision.summing * (32 + summed * precision.drift)


def least_error(dtype: str) -> float:
    """t"""
    return max(dtypes.smallest(dtype), _UNDERFLOW)


@rule("A reference that escaped widening is only as good as the dtype that it returned.")
def narrow_reference(problem: Problem) -> float:
    return coarsest([result.dtype for result in problem.results])


@rule("The errors of a long serial sum may all lean one way.")
def long_sum(problem: Problem) -> int:
    """n, the terms that one result can have: the longest axis, or all that a reduction folds into it."""
    if problem.skipped or problem.is_elementwise:
        return 0  # A sample's rows are too long for a worst case to leave any check. M has each sum's error.
    longest = max((size for array in problem.inputs for size in array.shape), default=1)
    largest = max((array.size for array in problem.inputs), default=1)
    terms = max(longest, largest // max(1, min(expected.size for expected in problem.expected)))
    return min(terms, _MOST_DEEP_TERMS) if problem.is_deep else terms


@rule("Cancellation, large logits and jumps magnify a rounding error in the inputs.")
def input_rounding(budget: Budget, number: int) -> list[np.ndarray]:
    """N"""
    return budget.distances(budget.cheaply(budget.shaken(budget.delta)))


@rule("Where the reference is flat, as a saturated softmax is, its steps need not be.")
def far_slope(budget: Budget, number: int) -> list[np.ndarray]:
    """F"""
    step = 2.0 ** -_FAR_SCALES[number % len(_FAR_SCALES)]
    distances = budget.distances(budget.cheaply(budget.shaken(step)))
    return [np.minimum(d, cap) / step for d, cap in zip(distances, budget.caps, strict=False)]


@rule("A formula such as exp(x) − 1 cancels at the size of its results on ordinary inputs.")
def ordinary_size(budget: Budget, number: int) -> list[np.ndarray]:
    """Z"""
    problem = budget.problem
    if not problem.curved:
        return []
    inputs = list(problem.wide)
    for index in problem.curved:
        noise = budget.noise(inputs[index].shape)
        inputs[index] = noise if number % 2 else np.asarray(np.abs(noise))
    # A pole near a random point must not count, but a large factor such as a weight must.
    cap = math.prod(problem.magnitudes[index] for index in problem.floats if index not in problem.curved)
    return [
        np.where(np.isfinite(r), np.minimum(np.abs(r), cap), 0) for r in problem.probe(budget.cheaply(inputs))
    ]


@rule("A soft cap cancels at the level at which it saturates, and a loss at that of its logits.")
def plateau(budget: Budget, number: int) -> list[np.ndarray]:
    """P: c·tanh(x/c) is often c·(2·sigmoid(2x/c) − 1), and a loss logsumexp(x) less some of x."""
    problem = budget.problem
    if number not in _PLATEAU_ROUNDS or not problem.curved:
        return []
    noise = {index: budget.noise(problem.wide[index].shape) for index in problem.curved}
    high, higher = (
        problem.probe([scale * noise[i] if i in noise else x for i, x in enumerate(problem.wide)])
        for scale in (2.0**16, 2.0**24)
    )
    levels = [
        np.where(np.abs(one - other) < np.abs(one) / 64, np.abs(one), 0)
        for one, other in zip(high, higher, strict=False)
    ]
    # Z covers levels up to 1. Far above that, a level is a guard against overflow.
    levels = [np.where((level > 1) & (level <= _HIGHEST_PLATEAU), level, 0) for level in levels]
    widest = max(noise, key=lambda index: noise[index].size)
    logits = 0 if problem.gradient_of else min(problem.magnitudes[widest], _HIGHEST_PLATEAU)

    def extent(array: np.ndarray) -> int:
        """A sample's long rows are cut short, which does not make them a loss."""
        return array.squeeze().ndim if problem.skipped else array.size

    return [np.maximum(level, logits * (extent(level) < extent(noise[widest]))) for level in levels]


@rule("Each of the reference's own steps may round, which can move even an integer.")
def step_rounding(budget: Budget, number: int) -> list[np.ndarray]:
    """M"""
    return budget.distances(budget.problem.wide, budget.jitter())


PROBES = (input_rounding, far_slope, ordinary_size, plateau, step_rounding)


class Budget:
    """`values[i]` is output i's budget so far. `grow()` raises it, one evaluation of f at a time."""

    def __init__(self, problem: Problem, output_dtypes: Sequence[str], precision: Precision) -> None:
        self.problem, self._dtypes, self._precision = problem, output_dtypes, precision
        self._rng = Rng(0, "oracle")
        self._is_float = [dtypes.is_float(name) for name in output_dtypes]
        self.in_range = [
            is_float and top < dtypes.largest(name) / 2
            for is_float, top, name in zip(self._is_float, problem.tops, output_dtypes, strict=True)
        ]
        self.expected = [
            np.asarray(r, np.float64) if fits else clip(r, name)
            for r, fits, name in zip(problem.expected, self.in_range, output_dtypes, strict=True)
        ]
        returned = narrow_reference.apply(problem)
        self._units = {**precision.allowed_by, narrow_reference.name: returned}
        self._unit = max(precision.unit, returned)
        self._summed = long_sum.apply(problem) if not precision.replay or returned > 2**-53 else 0
        self.delta = self._delta(self._unit, self._summed)
        self.sum_error = self.delta - self._delta(self._unit, 0)
        self.faint = min(FAINT_STEP / self.delta, 1 / 16)  # as a share of rounding error
        self._base = [self._rounding(i, r, self.delta) for i, r in enumerate(self.expected)]
        # For each output, the most that each probe has found.
        self.terms = [{probe.name: np.zeros(()) for probe in PROBES} for _ in self._base]
        self.values = self._base
        self.widened = 1.0  # by a calibration, which holds beside a jump too
        self._draws = dict.fromkeys((probe.name for probe in PROBES), 0)

    def grow(self, rounds: range, unfit: Callable[[], int] | None = None) -> Iterator[None]:
        """Yields before the first probe and after each one. `unfit` counts the elements that need more."""
        yield
        for_floats = (input_rounding, step_rounding) if self._precision.only_sums else PROBES
        probes = for_floats if self.problem.floats and any(self._is_float) else (step_rounding,)
        for number, probe in itertools.product(rounds, probes):
            # The cheapest probe, and the one most often needed, makes its later draws early while they help.
            runs_ahead = unfit is not None and probe is input_rounding
            while (draws := self._draws[probe.name]) <= number or (runs_ahead and draws < _HEAD_START):
                before = unfit() if unfit and runs_ahead else 0
                self._draws[probe.name] += 1
                if amounts := probe.apply(self, draws):
                    self._take(probe.name, amounts)
                    yield
                runs_ahead = runs_ahead and unfit is not None and 2 * unfit() < before

    def _take(self, name: str, amounts: Sequence[np.ndarray]) -> None:
        for terms, amount, is_float in zip(self.terms, amounts, self._is_float, strict=True):
            if is_float or name == step_rounding.name:
                terms[name] = np.fmax(terms[name], amount)
        self.values = [
            self._total(base, terms, self.delta) for base, terms in zip(self._base, self.terms, strict=True)
        ]

    def cheaply(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """A probe's inputs, in float32 where that saves time and changes nothing that matters."""
        problem = self.problem
        if not problem.is_costly or self.delta < _COARSE_DELTA or problem.has_extremes:
            return inputs
        if max(problem.magnitudes.values()) > _FLOAT32_SAFE:
            return inputs
        return [x.astype(np.float32) if x.dtype == np.float64 else x for x in inputs]

    def needed(self, index: int, error: np.ndarray) -> Iterator[str]:
        """The rules without which an output's errors would not fit, by the probes so far and no others."""
        plain = self._precision.summing
        hard = error > self._rounding(index, self.expected[index], self._delta(plain, 0))
        if not hard.any():
            return
        error, expected = np.minimum(error[hard], self.values[index][hard]), self.expected[index][hard]
        probed = {name: term[hard] if term.ndim else term for name, term in self.terms[index].items()}

        def fits(unit: float = self._unit, summed: int = self._summed, without: str = "") -> bool:
            delta = self._delta(unit, summed)
            shares = {without: 0.0}
            if self._is_float[index]:  # What a small rounding error does is in proportion to it.
                moves = self._step_error(unit) / self._step_error(self._unit)
                shares = {input_rounding.name: delta / self.delta, step_rounding.name: moves, **shares}
            terms = {name: term * shares.get(name, 1) for name, term in probed.items()}
            return bool(np.all(error <= self._total(self._rounding(index, expected, delta), terms, delta)))

        yield from (name for name, term in probed.items() if term.any() and not fits(without=name))
        if self._summed and not fits(summed=0):
            yield long_sum.name
        if self._unit > plain and not fits(plain):
            enough = min((unit for unit in self._units.values() if fits(unit)), default=self._unit)
            yield from (name for name, unit in self._units.items() if unit == enough)

    def near(self, index: int) -> np.ndarray:
        """The part of an output's budget that rounding errors earned, jumps included."""
        return _near(self.terms[index])

    def without_jumps(self, index: int, values: np.ndarray) -> np.ndarray:
        """How far a right result may be from `values`, were they the side of a jump that the kernel took."""
        if not self._is_float[index]:
            return np.zeros(values.shape)
        sizes, terms = np.abs(self.expected[index]), self.terms[index]
        # A sum may cancel. The inputs bound its terms, where a mask's −1e9 would not.
        typical = min(np.nansum(sizes) / max(sizes.size, 1), math.prod(self.problem.magnitudes.values()))
        delta = self._delta(self._unit, 2 * math.isqrt(self._summed))  # a sum's usual error, not its worst
        base = self._rounding(index, values, delta) + 4 * delta * typical
        jumping = dict.fromkeys((input_rounding.name, step_rounding.name, far_slope.name), np.zeros(()))
        return np.asarray(self.widened * self._total(base, {**terms, **jumping}, delta))

    def disturbed(self, times: float) -> tuple[list[np.ndarray], Arithmetic]:
        """Inputs and steps that err this many times as much as the kernel's may."""
        inputs = self.shaken(times * self.delta) if any(self._is_float) else self.problem.wide
        return inputs, self.jitter(times)

    def reach(self) -> list[np.ndarray]:
        """How far f moves well beyond rounding distance. Opposite steps, so one crosses any jump nearby."""
        found = [np.zeros(()) for _ in self.expected]
        for index, distance in enumerate(self.distances(self.problem.wide, self.jitter(_REACH))):
            found[index] = distance
        for _ in range(2):
            for inputs in self.both_ways(_REACH * self.delta):
                for index, distance in enumerate(self.distances(inputs)):
                    found[index] = np.fmax(found[index], distance)
        return found

    def amplification(self, index: int) -> float:
        """How many times over an output as a whole magnifies rounding error, as probed so far."""
        if not (near := self.near(index)).any():
            return 0.0
        finite = np.isfinite(self.expected[index])
        moved = np.broadcast_to(near, finite.shape).sum(where=finite)
        return float(moved / (self.delta * np.abs(self.expected[index]).sum(where=finite) + _UNDERFLOW))

    def is_wide(self) -> bool:
        """Whether the probes moved some output by a good part of its size."""
        return any(self.amplification(index) * self.delta > 1 / 64 for index in range(len(self.expected)))

    @functools.cached_property
    def caps(self) -> list[float]:
        """Moves beyond the size of the inputs, or of the output itself, say nothing about rounding."""
        sizes = (float(np.abs(r).max(initial=1, where=np.isfinite(r))) for r in self.expected)
        return [min(max(self.problem.magnitudes.values()), 2 * size) for size in sizes]

    def _delta(self, unit: float, summed: int) -> float:
        return relative_error(self._precision, unit, summed)

    def _step_error(self, unit: float) -> float:
        return _JITTER * unit + 8 * self._precision.summing

    def _rounding(self, index: int, expected: np.ndarray, delta: float) -> np.ndarray:
        if not self._is_float[index]:
            return np.zeros(expected.shape)
        dtype = self._dtypes[index]
        output_unit = dtypes.unit(dtype) if self._precision.rounds_output else 0.0
        is_whole = expected is self.expected[index] and self.in_range[index]
        found = np.asarray(
            (output_unit + delta) * (self.problem.sizes[index] if is_whole else np.abs(expected))
        )
        takes_half_steps = dtype == "float16" and delta > 2 * dtypes.unit(dtype)
        found += least_error(dtype) * (_SUBNORMAL_STEPS if takes_half_steps else 1)
        return found if self.in_range[index] else np.asarray(np.fmax(found, 0))  # A NaN earns nothing.

    def _total(self, base: np.ndarray, terms: Mapping[str, np.ndarray], delta: float) -> np.ndarray:
        near, far = _near(terms), terms[far_slope.name]
        # F is for flat points. Where N found a slope, all of it would hide a one-pass variance.
        far = np.maximum(far - near * (16 / delta), far / 8) if far.any() else far
        steps = self._precision.summing * (2**9 * far + _PLATEAU_STEPS * terms[plateau.name])
        total, rest = np.asarray(base + near), steps + delta * terms[ordinary_size.name]
        if rest.ndim or rest:
            total += rest
        return total

    def jitter(self, times: float = 1.0) -> Arithmetic:
        """Arithmetic in which every step errs as much as the kernel's may."""
        unit = self._unit if all(self._is_float) or self._precision.known else self._precision.summing
        scale = times * self._step_error(unit)
        in_float16 = unit == dtypes.unit("float16") and any(
            x.dtype == np.float16 for x in self.problem.inputs
        )
        underflow = dtypes.smallest("float16") if in_float16 else _FLOAT32_NORMAL

        def factors(shape: tuple[int, ...]) -> np.ndarray:
            scaled = np.asarray(scale * self.noise(shape))
            scaled += 1
            return scaled

        is_deep = self.problem.is_deep and not self._precision.replay
        summing = times * self._precision.summing * is_deep
        return Arithmetic(jitter=factors, summing=summing, underflow=underflow)

    def distances(
        self, inputs: Sequence[np.ndarray], arithmetic: Arithmetic | None = None
    ) -> list[np.ndarray]:
        results = self.problem.probe(inputs, arithmetic)
        # A probe that overflowed or left f's domain says nothing about this point.
        return [
            found
            if (found := self.plain_distance(index, result)) is not None
            else np.where(
                np.isfinite(result), np.abs(clip(result, self._dtypes[index]) - self.expected[index]), 0
            )
            for index, result in enumerate(results)
        ]

    def plain_distance(self, index: int, values: np.ndarray) -> np.ndarray | None:
        """|values − r|, in few sweeps. None unless both are well within the output's range."""
        if not self.in_range[index]:
            return None
        found = np.asarray(dtypes.widen(values) - self.expected[index])
        np.abs(found, out=found)
        return found if found.max(initial=0) < dtypes.largest(self._dtypes[index]) / 2 else None

    def shaken(self, scale: float) -> list[np.ndarray]:
        def shake(values: np.ndarray) -> np.ndarray:
            noise = self.noise(values.shape)
            moved = np.asarray(scale * noise)
            moved += 1
            moved *= values
            if self.problem.gradient_of:
                # Scaling leaves a zero on its corner; the gradient must be seen from both sides.
                moved = np.where(values == 0, NUDGE * noise, moved)
            return np.where(np.isinf(values), values, moved) if scale > 0.1 else moved

        return self.problem.map_floats(shake)

    def both_ways(self, scale: float) -> tuple[list[np.ndarray], list[np.ndarray]]:
        there = self.shaken(scale)
        pairs = zip(self.problem.wide, there, strict=True)
        return there, [x if moved is x else np.where(np.isfinite(x), 2 * x - moved, x) for x, moved in pairs]

    def noise(self, shape: tuple[int, ...]) -> np.ndarray:
        count, pool = math.prod(shape), _noise_pool()
        start = self._rng.below(_NOISE_POOL)
        drawn = (
            pool[start : start + count]
            if count <= _NOISE_POOL
            else np.resize(pool[start : start + _NOISE_POOL], count)
        )
        return drawn.reshape(shape)


def _near(terms: Mapping[str, np.ndarray]) -> np.ndarray:
    inputs, steps = terms[input_rounding.name], terms[step_rounding.name]
    return np.asarray(np.fmax(inputs, steps)) if steps.ndim or steps else inputs


@functools.cache
def _noise_pool() -> np.ndarray:
    """Slices of one array are far cheaper than fresh noise. Doubled, so that any slice is contiguous."""
    pool = np.tile(Rng(0, "noise").gaussian((_NOISE_POOL,)), 2)
    pool.flags.writeable = False
    return pool
