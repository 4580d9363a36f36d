"""Running a problem that is too large to hold: the rows at the ends of its batch, or only its launches."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.candidates.requests import Request, Spread
from gpuemu_core.candidates.scenes import Script
from gpuemu_core.infer.families import Sizes, with_arrays
from gpuemu_core.infer.sizing import Limit, Size, Sizing
from gpuemu_core.plugin.device import Sample

_SMALL_OP = 2**20
_ENOUGH = 2**14  # elements of the output at each end
_PROBES = 6
_DRY_SECONDS, _SECONDS = 0.1, 1.0  # for each launch


@dataclass(frozen=True)
class Rows:
    """Row i of each result follows from slice i of some inputs, and from no other."""

    size: Size
    axes: dict[str, int]  # of those inputs


class TrueSize:
    def __init__(self, script: Script, sizing: Sizing, small: Sizes) -> None:
        self._script, self._sizing, self._own = script, sizing, sizing.own
        self._small = small
        is_stateful = bool(script.habits.updates) and script.modes[0]
        self._rows = None if is_stateful else next(self._separable(small), None)

    def kept_within(self, limit: Limit) -> int | None:
        """How many rows at each end can be judged within the limit."""
        if self._rows is None or not self._own.outputs:
            return None
        own, length = self._own, self._rows.size.own
        kept = min(length // 2, max(1, _ENOUGH * length // own.peak))
        share, whole = 2 * kept / length, sum(self._unsliced())
        # An input that is not sliced counts as a weight, and may be the largest array.
        peak = max(map(math.prod, own.outputs or ())) if own.peak in self._unsliced() else own.peak
        is_within = peak * share <= limit.peak and own.steps * share <= limit.steps
        can_draw = self._fewer_rows(kept) or sum(map(math.prod, own.inputs)) <= limit.weights
        return kept if kept and is_within and own.weights + whole <= limit.weights and can_draw else None

    def arguments(self, kept: int, seed: int) -> Sequence[Any]:
        """The ends of its inputs. With no rows kept: zeros, of which the large ones are left empty."""
        script, own = self._script, self._own
        if not kept or self._rows is None:
            shapes = [(0,) * len(shape) if math.prod(shape) > _SMALL_OP else shape for shape in own.inputs]
            blanks = list(map(np.zeros, shapes, map(dtypes.to_numpy, own.dtypes)))
            return list(with_arrays(script.family.template(script.family.sizes), blanks))
        if sizes := self._fewer_rows(kept):
            return script.family.arguments(sizes, seed)
        given = script.family.arguments(script.family.sizes, seed)
        return list(
            with_arrays(given, list(self._ends(script.inputs(given), self._rows.axes, kept).values()))
        )

    def spread(self, request: Request, kept: int) -> Request:
        own, shapes = self._own, dict(zip(self._script.names, self._own.inputs, strict=True))
        if kept and self._rows:
            largest = max([_SMALL_OP, *map(math.prod, own.state), *self._unsliced()])
            axes, sample = self._rows.axes, Sample(self._rows.size.own, kept, largest, _SECONDS)
        else:
            axes = {name: 0 for name, shape in shapes.items() if math.prod(shape) > _SMALL_OP}
            sample = Sample(next((shape[0] for shape in own.inputs if shape), 1), 0, _SMALL_OP, _DRY_SECONDS)
        needed = () if kept else [name for name in axes if self._counts_everywhere(name)]
        return replace(request, spread=Spread(sample, shapes, axes, own.outputs or (), needed), updated=())

    def _counts_everywhere(self, name: str) -> bool:
        """Whether a NaN reaches the reference's results from each of some places in this input."""
        script, count = self._script, len(self._own.outputs or ())
        inputs = script.inputs(script.family.arguments(self._small, 0))
        if not dtypes.is_differentiable(inputs[name].dtype):
            return False
        for place in np.random.default_rng(0).integers(inputs[name].size, size=_PROBES):
            spoilt = inputs[name].copy()
            spoilt.flat[place], results = np.nan, []
            with contextlib.suppress(Exception):  # The reference checks its values.
                results = script.results(self._small, {**inputs, name: spoilt})[:count]
            if not any(np.isnan(each).any() for each in results):
                return False
        return True

    def _unsliced(self) -> list[int]:
        named = zip(self._script.names, self._own.inputs, strict=True)
        return [math.prod(shape) for name, shape in named if self._rows and name not in self._rows.axes]

    def _fewer_rows(self, kept: int) -> Sizes | None:
        """Sizes at which the problem draws just those rows, if nothing else changes with them."""
        assert self._rows is not None
        if not self._script.family.draws_inputs:
            return None
        sizes = self._rows.size.at(self._script.family.sizes, 2 * kept)
        axes, outline = self._rows.axes, self._script.family.outline(sizes)
        wanted = tuple(
            tuple(2 * kept if axes.get(name) == axis else size for axis, size in enumerate(shape))
            for name, shape in zip(self._script.names, self._own.inputs, strict=True)
        )
        return sizes if outline and outline.inputs == wanted and not self._rows.size.in_constructor else None

    def _separable(self, small: Sizes) -> Iterator[Rows]:
        script, outputs = self._script, self._own.outputs or ((),)
        if not all(outputs) or len({shape[0] for shape in outputs}) > 1:
            return
        for size in self._sizing.sizes:
            if size.own != outputs[0][0] or not size.axes:
                continue
            sizes = self._sizing.near(small, size, max(small[size.name], 5))
            if not script.family.runs(sizes):
                continue
            inputs = script.inputs(script.family.arguments(sizes, 0))
            length, whole = sizes[size.name], script.results(sizes, inputs)[: len(outputs)]
            leading = {name: 0 for name, values in inputs.items() if values.shape[:1] == (length,)}
            singles = [
                {name: axis}
                for name, x in inputs.items()
                for axis in (0, 1)
                if x.shape[axis : axis + 1] == (length,)
            ]
            for axes in (leading, *singles) if all(each.shape[0] == length for each in whole) else ():
                with contextlib.suppress(Exception):  # The reference does not take such slices.
                    ends = script.results(sizes, self._ends(inputs, axes, 1))
                    pairs = zip(ends, whole, strict=False)
                    if axes and all(
                        a.shape == b[[0, -1]].shape and np.allclose(a, b[[0, -1]], 1e-9, 0) for a, b in pairs
                    ):
                        yield Rows(size, axes)

    @staticmethod
    def _ends(inputs: dict[str, np.ndarray], axes: dict[str, int], kept: int) -> dict[str, np.ndarray]:
        places = [*range(kept), *range(-kept, 0)]
        return {name: x.take(places, axes[name]) if name in axes else x for name, x in inputs.items()}
