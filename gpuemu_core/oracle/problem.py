"""A function and a point at which to judge it. It knows nothing of schemas or frameworks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import BrokenReference, Undefined
from gpuemu_core.base.rng import Rng
from gpuemu_core.base.showing import REFERENCE, own_turn
from gpuemu_core.plugin.adapter import Arithmetic

_HUGE, _TINY = 2.0**40, 2.0**-60
_SHRINK = 2.0**-10
_FEW = 32  # elements: so few can look independent by chance
_ELEMENTWISE = -1  # its key in `affine`, beside the inputs' numbers
_FEW = 64  # elements


@dataclass(frozen=True, eq=False)
class Problem:
    # Never writes to its arguments. Raises BrokenReference if the reference does.
    function: Callable[[Sequence[np.ndarray], Arithmetic], Sequence[np.ndarray]]
    inputs: Sequence[np.ndarray]  # in their own dtypes
    names: Sequence[str]  # of the outputs
    # Whether f is affine in each input. Shared between problems where that cannot differ, and between live calls.
    affine: dict[int, bool] = field(default_factory=dict)
    # For gradients: the input that each output is the gradient of.
    gradient_of: Sequence[int] = ()
    # The dtype in which to try f at working precision, if not the inputs' own.
    native_dtype: str | None = None
    is_smooth: bool = False
    # Inputs that no probe moves: a module's weights, which at random would make it another function.
    held: Collection[int] = ()
    is_deep: bool = False  # It may be many layers, whose sums and products its inputs do not show.
    # For each output, the elements that the kernel was not given the time to compute.
    skipped: Sequence[np.ndarray] = ()
    input_names: Sequence[str] = ()
    is_builtin: bool = False  # and so never random
    is_costly: bool = False  # Its work far exceeds its inputs' size, and it can run in float32.
    forward: Callable[[], Problem] | None = None  # for gradients: the function that they are of

    @functools.cached_property
    def wide(self) -> list[np.ndarray]:
        return [dtypes.widen(array) for array in self.inputs]

    @functools.cached_property
    def floats(self) -> list[int]:
        every = [index for index, array in enumerate(self.inputs) if dtypes.is_float(array.dtype)]
        return [index for index in every if index not in self.held] or every

    @functools.cached_property
    def results(self) -> list[np.ndarray]:
        """f(x), in whatever dtypes the reference returned."""
        with own_turn(REFERENCE):
            return [np.asarray(result) for result in self.function(self.wide, Arithmetic())]

    @functools.cached_property
    def expected(self) -> list[np.ndarray]:
        return [dtypes.widen(result) for result in self.results]

    @functools.cached_property
    def sizes(self) -> list[np.ndarray]:
        return [np.asarray(np.abs(expected, dtype=np.float64)) for expected in self.expected]

    @functools.cached_property
    def tops(self) -> list[float]:
        """The largest size in each result: NaN if it holds one."""
        return [float(size.max(initial=0)) for size in self.sizes]

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.tops))

    @functools.cached_property
    def _input_ranges(self) -> dict[int, tuple[float, bool]]:
        return {index: _range_of(self.wide[index]) for index in self.floats}

    @property
    def has_extremes(self) -> bool:
        return any(is_extreme for _, is_extreme in self._input_ranges.values())

    @functools.cached_property
    def magnitudes(self) -> dict[int, float]:
        """The largest ordinary value of each float input, and at least 1."""
        return {index: top for index, (top, _) in self._input_ranges.items()}

    @functools.cached_property
    def moved_by_clamping(self) -> list[np.ndarray]:
        """Elements that depend on how a kernel treats extreme inputs. Empty if there is no such input."""
        if not self.has_extremes:
            return []
        masks = [~np.isfinite(expected) for expected in self.expected]
        for variant in (_tamed, _saturated):
            others = self.probe(self.map_floats(variant))
            for position, expected in enumerate(self.expected):
                gap = np.abs(others[position] - expected.astype(np.float64)) if others else np.inf
                masks[position] = masks[position] | ~(gap <= 2.0**-30 * np.abs(expected) + 2.0**-50)
        return masks

    @functools.cached_property
    def overflowed(self) -> list[np.ndarray]:
        """Infinite results that are finite on smaller inputs. A mask or a log(0) is infinite at any scale."""
        if (
            self.is_finite
            or self.moved_by_clamping
            or not any(np.isinf(expected).any() for expected in self.expected)
        ):
            return []
        smaller = self.probe(self.map_floats(lambda values: values * _SHRINK))
        return [np.isinf(r) & np.isfinite(result) for r, result in zip(self.expected, smaller, strict=False)]

    @property
    def is_elementwise(self) -> bool:
        """Whether new values at half of the places leave the results at the other half as they were."""
        shape, arrays = self.expected[0].shape, (*self.inputs, *self.expected)
        if self.expected[0].size <= _FEW or any(
            a.shape != shape or not dtypes.is_float(a.dtype) for a in arrays
        ):
            return False
        if _ELEMENTWISE not in self.affine:
            rng = Rng(0, "elementwise")
            kept = rng.uniform(shape) < 0.5
            first = [4 * rng.gaussian(shape) for _ in self.inputs]
            before, after = map(self.probe, (first, [np.where(kept, x, rng.gaussian(shape)) for x in first]))
            self.affine[_ELEMENTWISE] = bool(before and after) and all(
                np.isfinite(one[kept]).any() and np.array_equal(one[kept], other[kept], equal_nan=True)
                for one, other in zip(before, after, strict=True)
            )
        return self.affine[_ELEMENTWISE]

    @functools.cached_property
    def curved(self) -> list[int]:
        """The float inputs in which f is not affine."""
        rng, unknown = Rng(0, "affine"), set(self.floats) - self.affine.keys()
        point = self.map_floats(lambda values: rng.gaussian(values.shape)) if unknown else []
        # A few elements may all lie on the straight side of a function such as ELU.
        is_small = any(self.wide[index].size < _FEW for index in unknown)
        points = [point, *[[-x if at in self.floats else x for at, x in enumerate(point)]] * is_small]
        is_affine = dict.fromkeys(unknown, True)
        for others in points if unknown else ():
            middle = self.probe(others)
            for index in unknown:
                ends = [
                    self.probe([*others[:index], others[index] * k, *others[index + 1 :]]) for k in (0, 2)
                ]
                along = [ends[0], middle, ends[1]]
                is_affine[index] &= all(along) and all(
                    bool(np.all(np.abs(zero + two - 2 * one) <= 1e-9 * (1 + np.abs(two))))
                    for zero, one, two in zip(*along, strict=True)
                )
        self.affine.update(is_affine)
        return [index for index in self.floats if not self.affine[index]]

    @functools.cached_property
    def is_random(self) -> bool:
        """Its probes would then take the randomness for rounding error. Two draws may agree by chance."""
        if self.is_builtin:
            return False
        again = (pair for _ in range(4) for pair in zip(self.probe(self.wide), self.expected, strict=False))
        return not all(np.allclose(one, other, 2.0**-12, 2.0**-30, equal_nan=True) for one, other in again)

    def map_floats(self, change: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
        return [np.asarray(change(x)) if index in self.floats else x for index, x in enumerate(self.wide)]

    def probe(self, inputs: Sequence[np.ndarray], arithmetic: Arithmetic | None = None) -> list[np.ndarray]:
        """f in float64 at another point; empty where f is not defined there or changes shape."""
        try:
            results = self.function(inputs, arithmetic or Arithmetic())
        except (BrokenReference, Undefined):
            return []
        if [np.shape(result) for result in results] != [expected.shape for expected in self.expected]:
            return []
        return [np.asarray(result).astype(np.float64, copy=False) for result in results]

    def rounds_as_written(self, *, counts_result: bool) -> bool:
        """Whether the reference's own code takes half steps and returns float32; or, if that counts, returns half."""
        try:
            results = [] if self.native_dtype else self.function(self.inputs, Arithmetic(widened=False))
        except (BrokenReference, Undefined):
            return False
        if counts_result and any(dtypes.is_differentiable(own.dtype) and own.itemsize < 4 for own in results):
            return True
        pairs = zip(results, self.at_working_precision(in_float32=True) if results else (), strict=False)
        return any(
            own.dtype == np.float32 and not np.array_equal(own, wide, equal_nan=True) for own, wide in pairs
        )

    def at_working_precision(self, *, in_float32: bool) -> list[np.ndarray]:
        """f as a plain implementation would compute it; empty if it cannot run so."""
        wanted = "float32" if in_float32 else self.native_dtype
        inputs = [
            x.astype(dtypes.to_numpy(wanted)) if wanted and dtypes.is_float(x.dtype) and x.itemsize < 8 else x
            for x in self.inputs
        ]
        return self.probe(inputs, Arithmetic(widened=False))


def _range_of(values: np.ndarray) -> tuple[float, bool]:
    """The largest ordinary size, and whether any value is extreme."""
    size = np.abs(values)
    if not (top := float(size.max(initial=1))) <= _HUGE:
        return float(size.max(initial=1, where=size <= _HUGE)), True
    return top, bool(size.min(initial=1) < _TINY and ((size < _TINY) & (size > 0)).any())


def _tamed(values: np.ndarray) -> np.ndarray:
    clamped = np.clip(np.where(np.isnan(values), _HUGE, values), -_HUGE, _HUGE)
    return np.where(np.abs(clamped) < _TINY, 0.0, clamped)


def _saturated(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), -np.inf, np.where(np.abs(values) > _HUGE, values * np.inf, values))
