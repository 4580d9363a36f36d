"""The gradients that flow through one live call: which of them are judged, and their copies."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.infer.excerpts import Part, parts_of
from gpuemu_core.live.checks import MOST_ELEMENTS, TOO_LARGE, Copier, elements, form_of, is_array
from gpuemu_core.model.observation import Observation
from gpuemu_core.model.op import Op
from gpuemu_core.plugin.live import Fetch, Selection, Unchecked

Selected = Mapping[str, tuple[Any, Selection]]

OWN = "own"  # how the names of arrays begin that the reference itself holds
NO_GRADIENT = "the reference has no gradient"
# The oracle varies each input whose gradient it judges, so a module's weights take turns. Of those beyond
# _LARGE elements, one is judged at a time, on _EXCERPT of them.
_MOST_AT_ONCE, _LARGE, _EXCERPT, _LARGEST = 12, 2**20, 2**18, 2**26


class NothingFlows(Exception):
    """No input of the call takes a gradient."""


class Flow:
    def __init__(
        self, copier: Copier, takes_gradient: Callable[[Any], bool], turns: Mapping[str, int]
    ) -> None:
        """`turns` says how often each input's gradient has been judged."""
        self._copier, self._takes_gradient, self._turns = copier, takes_gradient, turns
        # The program's own arrays, until `let_go`.
        self.inputs: dict[str, Any] = {}
        self.results: dict[str, Any] = {}
        self.wanted: list[str] = []
        self.left_out: list[str] = []  # until their turn
        self.beyond_reach: list[str] = []  # They sum over rows, of which only some are copied, or are huge.
        self.excerpts: dict[str, Part] = {}
        self._tied: dict[str, list[str]] = {}
        self._rows: dict[str, Selection] = {}
        self._result_rows: dict[str, Selection] = {}
        self._upstream: dict[str, list[tuple[int, Fetch]]] = collections.defaultdict(list)
        self._shares: dict[str, list[tuple[int, Fetch]]] = collections.defaultdict(list)

    def note_inputs(self, inputs: Selected, weights: Collection[str] = ()) -> None:
        names: dict[int, list[str]] = collections.defaultdict(list)
        for name, (array, _) in inputs.items():
            if is_array(array) and self._takes_gradient(array):
                names[id(array)].append(name)
        if not names:
            raise NothingFlows
        self._tied = {first: others for first, *others in names.values()}
        cut = {tuple(rows) for _, selection in inputs.values() for rows in selection.values()}
        for name in sorted(self._tied, key=lambda name: (name in weights, self._turns.get(name, 0))):
            array, selection = inputs[name]
            shape, each = form_of(array).shape, [inputs[other][1] for other in self._tied[name]]
            is_large = name in weights and elements(shape) > _LARGE
            has_all_rows = set(map(tuple, selection.values())) == cut and all(x == selection for x in each)
            if not has_all_rows or elements(shape, selection) > _LARGEST:
                self.beyond_reach.append(name)
            elif len(self.wanted) >= _MOST_AT_ONCE or (is_large and self.excerpts):
                self.left_out.append(name)
            else:
                self.excerpts |= parts_of({name: shape}, _EXCERPT) if is_large else {}
                self._rows[name] = self.excerpts[name].selection if is_large else selection
                self.inputs[name] = array
                self.wanted.append(name)
        others = (
            elements(form_of(x).shape, rows) for name, (x, rows) in inputs.items() if name not in weights
        )
        if not self.wanted or sum(others) > MOST_ELEMENTS:
            raise Unchecked(TOO_LARGE)

    def note_results(self, results: Selected) -> None:
        self.results = {name: value for name, (value, _) in results.items() if is_array(value)}
        self._result_rows = {name: rows for name, (_, rows) in results.items()}

    def let_go(self) -> None:
        self.inputs, self.results = {}, {}
        self._takes_gradient = bool

    def add_upstream(self, name: str, gradient: Any, sign: int = 1) -> None:
        """A share of the gradient of a result."""
        self._upstream[name].append(
            (sign, self._copier.copy({name: (gradient, self._result_rows[name])})[name])
        )

    def add_gradient(self, name: str, gradient: Any) -> None:
        """A share of the gradient that this call gives an input."""
        self._shares[name].append((1, self._copier.copy({name: (gradient, self._rows[name])})[name]))

    def drop(self, name: str) -> None:
        self.wanted = [each for each in self.wanted if each != name]

    def differentiated(self) -> dict[str, Part | None]:
        """A reference that is a module may have weights of its own, which the kernel never sees."""
        self.wanted = [name for name in self.wanted if name in self._shares or not name.startswith(f"{OWN}_")]
        return {name: self.excerpts.get(name) for name in self.wanted}

    def added_to(self, seen: Observation, op: Op, names: Sequence[str]) -> Observation:
        """`names` are the results that stand for the op's outputs."""
        flowing = {name: _total(shares) for name, shares in self._upstream.items()}
        upstream: list[np.ndarray | None] = []
        for name, param, output in zip(names, op.outputs, seen.outputs, strict=False):
            is_differentiable = dtypes.is_differentiable(output.dtype) and param.name not in op.no_grad
            # A built-in's gradient takes one for each of its outputs.
            unused = np.zeros_like(output) if op.builtin else None
            upstream.append(flowing.pop(name, unused) if is_differentiable else None)
        if any(gradient.any() for gradient in flowing.values()):
            raise Unchecked("a result that the reference does not differentiate has a gradient")
        able = {param.name for param in op.inputs if param.is_array} - op.no_grad - op.out
        self.wanted = [name for name in self.wanted if able >= {name, *self._tied[name]}]
        if not self.wanted or all(gradient is None for gradient in upstream):
            raise Unchecked(NO_GRADIENT)
        gradients = {
            name: _total(self._shares[name]) if name in self._shares else None for name in self.wanted
        }
        return replace(seen, upstream=upstream, gradients=gradients, tied=self._tied)


def _total(shares: Sequence[tuple[int, Fetch]]) -> np.ndarray:
    parts = [(sign, fetch()) for sign, fetch in shares]
    if len(parts) == 1:
        return parts[0][1]
    coarsest = max((part.dtype.name for _, part in parts), key=dtypes.unit)
    with np.errstate(invalid="ignore"):
        return dtypes.round_to(np.asarray(sum(sign * dtypes.widen(part) for sign, part in parts)), coarsest)
