"""The error that a correct kernel may make, per element, found by probing the reference.

    B = u_out·|r| + δ·(|r| + Z) + max(N, M) + u_sum·(2^9·F + 8·P) + t

docs/oracle.md explains each term. Every probe can only raise B, so a case passes as soon as it fits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.rng import Rng
from gpuemu_core.oracle.precision import Precision
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.plugin.adapter import Arithmetic

ROUNDS = 32
# Exponents of the far probe's step, ordered so that the first few already span the range.
_FAR_SCALES = (1, 11, 6, 16, 3, 13, 8, 5, 15, 2, 10, 7, 14, 4, 12, 9)
_UNDERFLOW = 2.0**-60
_FLOAT32_NORMAL = 2.0**-126
_REACH = 8
# At 1, the largest of 32 draws falls short of two real roundings on about one element in 100,000.
_JITTER = 1.5
_PLATEAU_ROUNDS, _PLATEAU_STEPS, _HIGHEST_PLATEAU = (1, 2, 3), 8, 1024
_NUDGE = 2.0**-40
_NOISE_POOL = 2**19 + 21


class Budget:
    """`values[i]` is output i's budget so far. `grow()` raises it, one evaluation of f at a time."""

    def __init__(self, problem: Problem, output_dtypes: Sequence[str], precision: Precision) -> None:
        self._problem, self._precision = problem, precision
        self._rng = Rng(0, "oracle")
        self._is_float = [dtypes.is_float(name) for name in output_dtypes]
        self._limits = [dtypes.largest(n) if dtypes.is_float(n) else math.inf for n in output_dtypes]
        self.expected = [self.clip(index, values) for index, values in enumerate(problem.expected)]
        # A reference that escaped widening is only as good as the dtype that it returned.
        returned = [dtypes.unit(r.dtype) for r in problem.results if dtypes.is_differentiable(r.dtype)]
        self._unit = max([precision.unit, *returned])
        summed = _longest_sum(problem) if not precision.replay or max(returned, default=0) > 2**-53 else 0
        if summed and problem.is_elementwise:
            summed = 0
        self._delta = 2 * self._unit + precision.summing * (32 + summed * precision.drift)
        self._base = [self._rounding(name, r) for name, r in zip(output_dtypes, self.expected, strict=True)]
        self._terms = {term: [np.zeros(()) for _ in self._base] for term in "NFZP"}
        self.values = self._base

    def clip(self, index: int, values: np.ndarray) -> np.ndarray:
        """Overflow is legitimate, so infinity and the largest finite value count as equal."""
        if not self._is_float[index]:
            return values
        return np.asarray(
            np.clip(values.astype(np.float64, copy=False), -self._limits[index], self._limits[index])
        )

    def grow(self, rounds: range) -> Iterator[None]:
        """Yields before the first probe and after each one."""
        yield
        probes = [self._near, self._far, self._typical, self._plateau]
        moving = probes if self._problem.floats and any(self._is_float) else []
        for number in rounds:
            for probe in (*moving, self._jittered):
                if probe(number):
                    self.values = [self._total(index) for index in range(len(self._base))]
                    yield

    def reach(self) -> list[np.ndarray]:
        """How far f moves well beyond rounding distance. Opposite steps, so one crosses any jump nearby."""
        found = [np.zeros(()) for _ in self.expected]
        for index, distance in enumerate(self._distances(self._problem.wide, self.jitter(_REACH))):
            found[index] = distance
        for _ in range(2):
            for inputs in self._both_ways(_REACH * self._delta):
                for index, distance in enumerate(self._distances(inputs)):
                    found[index] = np.fmax(found[index], distance)
        return found

    def amplification(self, index: int) -> float:
        """How many times over an output as a whole magnifies rounding error, as probed so far."""
        finite = np.isfinite(self.expected[index])
        moved = np.broadcast_to(self._terms["N"][index], finite.shape).sum(where=finite)
        return float(moved / (self._delta * np.abs(self.expected[index]).sum(where=finite) + _UNDERFLOW))

    def residues(self) -> list[np.ndarray]:
        """Where f was zero at every probe, what a kernel may leave when its own terms cancel.

        A divergence over one class is such a place. So is the gradient of a recurrence's first gate, which
        kernels take as a running sum of x·dx.
        """
        problem, found = self._problem, []
        products = [problem.wide[at] * r for at, r in zip(problem.gradient_of, self.expected, strict=False)]
        flowing = math.sqrt(sum(np.square(each).sum(where=np.isfinite(each)) for each in products))
        for index, expected in enumerate(self.expected):
            zero = (expected == 0) & (self._terms["F"][index] == 0) & (self._terms["Z"][index] == 0)
            level = max(flowing, math.prod(problem.magnitudes.values()) if zero.all() else 0)
            # Whatever is left must be small beside the output's other elements, or it is a leak.
            others = np.abs(expected[(expected != 0) & np.isfinite(expected)])
            left = min(self._delta * level, others.mean() / 4 if others.size else math.inf)
            found.append(np.asarray(zero * self._is_float[index] * left))
        return found

    def is_wide(self) -> bool:
        """Whether the probes moved some output by a good part of its size."""
        return any(self.amplification(index) * self._delta > 1 / 64 for index in range(len(self.expected)))

    def kinks(self) -> list[np.ndarray]:
        """Gradient elements at a tie or a corner of f, where any subgradient is right."""
        problem = self._problem
        found = [np.zeros(expected.shape, bool) for expected in self.expected]
        # A shake may leave a tie's winner in place, but then its mirror image cannot.
        for inputs in self._both_ways(2.0**-34) if problem.gradient_of else ():
            for index, jump in enumerate(self._distances(inputs)):
                expected, point = self.expected[index], problem.wide[problem.gradient_of[index]]
                jumped = jump > 2.0**-12 * (np.abs(expected) + np.nanmean(np.abs(expected)) + _NUDGE)
                found[index] |= np.isin(point, point[jumped])
        return found

    def _rounding(self, dtype: str, expected: np.ndarray) -> np.ndarray:
        if not dtypes.is_float(dtype):
            return np.zeros(expected.shape)
        output_unit = dtypes.unit(dtype) if self._precision.rounds_output else 0.0
        return np.asarray(
            (output_unit + self._delta) * np.abs(expected) + max(dtypes.smallest(dtype), _UNDERFLOW)
        )

    def _total(self, index: int) -> np.ndarray:
        near, far, typical, plateau = (self._terms[term][index] for term in "NFZP")
        # F is for flat points. Where N found a slope, all of it would hide a one-pass variance.
        far = np.maximum(far - near * (16 / self._delta), far / 8)
        steps = self._precision.summing * (2**9 * far + _PLATEAU_STEPS * plateau)
        return np.asarray(self._base[index] + near + (steps + self._delta * typical))

    def _raise(self, term: str, amounts: Sequence[np.ndarray], *, integers_too: bool = False) -> bool:
        for index, amount in enumerate(amounts):
            if self._is_float[index] or integers_too:
                self._terms[term][index] = np.fmax(self._terms[term][index], amount)
        return bool(amounts)

    def _near(self, number: int) -> bool:
        """N: what moving the inputs by rounding error does."""
        return self._raise("N", self._distances(self._shaken(self._delta)))

    def _far(self, number: int) -> bool:
        """F: the slope a little way off, for points where f is flat but its intermediates are not."""
        step = 2.0 ** -_FAR_SCALES[number % len(_FAR_SCALES)]
        distances = self._distances(self._shaken(step))
        return self._raise(
            "F", [np.minimum(d, cap) / step for d, cap in zip(distances, self._caps, strict=False)]
        )

    @functools.cached_property
    def _caps(self) -> list[float]:
        """Moves beyond the size of the inputs, or of the output itself, say nothing about rounding."""
        sizes = (float(np.abs(r).max(initial=1, where=np.isfinite(r))) for r in self.expected)
        return [min(max(self._problem.magnitudes.values()), 2 * size) for size in sizes]

    def _typical(self, number: int) -> bool:
        """Z: the size of f's results on ordinary inputs, for cancellations such as exp(x) − 1."""
        problem = self._problem
        curved = [index for index in problem.floats if not self._is_affine(index)]
        if not curved:
            return False
        inputs = list(problem.wide)
        for index in curved:
            noise = self._noise(inputs[index].shape)
            inputs[index] = noise if number % 2 else np.asarray(np.abs(noise))
        # A pole near a random point must not count, but a large factor such as a weight must.
        cap = math.prod(problem.magnitudes[index] for index in problem.floats if index not in curved)
        sizes = [np.where(np.isfinite(r), np.minimum(np.abs(r), cap), 0) for r in problem.probe(inputs)]
        return self._raise("Z", sizes)

    def _plateau(self, number: int) -> bool:
        """P: the level at which f saturates. c·tanh(x/c) is often c·(2·sigmoid(2x/c) − 1), which cancels."""
        problem = self._problem
        if number not in _PLATEAU_ROUNDS or all(map(self._is_affine, problem.floats)):
            return False
        noise = {i: self._noise(problem.wide[i].shape) for i in problem.floats if not self._is_affine(i)}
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
        # A loss is often logsumexp(x) less some of x, which cancels at the level of x.
        widest = max(noise, key=lambda index: noise[index].size)
        logits = min(problem.magnitudes[widest], _HIGHEST_PLATEAU)
        reduced = [level.size < noise[widest].size and not problem.gradient_of for level in levels]
        return self._raise(
            "P", [np.maximum(level, logits * is_) for level, is_ in zip(levels, reduced, strict=True)]
        )

    def _jittered(self, number: int) -> bool:
        """M: what rounding each of the reference's own steps does. It alone can excuse an integer."""
        return self._raise("N", self._distances(self._problem.wide, self.jitter()), integers_too=True)

    def jitter(self, times: float = 1.0) -> Arithmetic:
        """Arithmetic in which every step errs as much as the kernel's may."""
        unit = self._unit if all(self._is_float) or self._precision.known else self._precision.summing
        scale = times * (_JITTER * unit + 8 * self._precision.summing)
        in_float16 = unit == dtypes.unit("float16") and any(
            x.dtype == np.float16 for x in self._problem.inputs
        )
        underflow = dtypes.smallest("float16") if in_float16 else _FLOAT32_NORMAL
        return Arithmetic(jitter=lambda shape: 1 + scale * self._noise(shape), underflow=underflow)

    def _distances(
        self, inputs: Sequence[np.ndarray], arithmetic: Arithmetic | None = None
    ) -> list[np.ndarray]:
        results = self._problem.probe(inputs, arithmetic)
        # A probe that overflowed or left f's domain says nothing about this point.
        return [
            np.where(np.isfinite(result), np.abs(self.clip(index, result) - self.expected[index]), 0)
            for index, result in enumerate(results)
        ]

    def _shaken(self, scale: float) -> list[np.ndarray]:
        def shake(values: np.ndarray) -> np.ndarray:
            noise = self._noise(values.shape)
            moved = values * (1 + scale * noise)
            if self._problem.gradient_of:
                # Scaling leaves a zero on its corner; the gradient must be seen from both sides.
                moved = np.where(values == 0, _NUDGE * noise, moved)
            return np.where(np.isinf(values), values, moved) if scale > 0.1 else moved

        return self._problem.map_floats(shake)

    def _both_ways(self, scale: float) -> tuple[list[np.ndarray], list[np.ndarray]]:
        there = self._shaken(scale)
        pairs = zip(self._problem.wide, there, strict=True)
        return there, [x if moved is x else np.where(np.isfinite(x), 2 * x - moved, x) for x, moved in pairs]

    def _noise(self, shape: tuple[int, ...]) -> np.ndarray:
        count, pool = math.prod(shape), _noise_pool()
        start = self._rng.below(_NOISE_POOL)
        drawn = (
            pool[start : start + count]
            if count <= _NOISE_POOL
            else np.resize(pool[start : start + _NOISE_POOL], count)
        )
        return drawn.reshape(shape)

    def _is_affine(self, index: int) -> bool:
        problem = self._problem
        if index not in problem.affine:
            rng = Rng(0, "affine")
            others = problem.map_floats(lambda values: rng.gaussian(values.shape))
            along = [
                problem.probe([*others[:index], others[index] * k, *others[index + 1 :]]) for k in (0, 1, 2)
            ]
            problem.affine[index] = all(along) and all(
                bool(np.all(np.abs(zero + two - 2 * one) <= 1e-9 * (1 + np.abs(two))))
                for zero, one, two in zip(*along, strict=True)
            )
        return problem.affine[index]


def _longest_sum(problem: Problem) -> int:
    """How many terms one result can have: the longest axis, or all that a reduction folds into it."""
    longest = max((size for array in problem.inputs for size in array.shape), default=1)
    largest = max((array.size for array in problem.inputs), default=1)
    return max(longest, largest // max(1, min(expected.size for expected in problem.expected)))


@functools.cache
def _noise_pool() -> np.ndarray:
    """Slices of one array are far cheaper than fresh noise. Doubled, so that any slice is contiguous."""
    pool = np.tile(Rng(0, "noise").gaussian((_NOISE_POOL,)), 2)
    pool.flags.writeable = False
    return pool
