"""Shrinking a saved call that fails: a part of its graph, smaller sizes, simpler values."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from gpuemu_core.adapters import adapter_for
from gpuemu_core.base import dtypes
from gpuemu_core.live.checks import Finding
from gpuemu_core.live.saved.savers import saver_for
from gpuemu_core.live.saved.values import generated
from gpuemu_core.model import saved as data
from gpuemu_core.model.layouts import dense_strides
from gpuemu_core.model.registration import suspended
from gpuemu_core.model.saved import Array, Call, Input, Saved, Way
from gpuemu_core.rerun import cutting
from gpuemu_core.rerun.running import Runner, Unusable, Values
from gpuemu_core.rerun.search import Tried, is_same_fault

_MOST_COMPILATIONS = 48  # at some seconds each
# Where faults begin: either side of a vector, a warp or a block.
_EDGES = (1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 512, 513, 1024, 1025, 4096, 4097)
_SMALLEST_CONSTANT = 5  # A smaller integer in a graph is as likely to be an axis as a size.
_MOST_SIMPLIFIED = 12


@dataclass(frozen=True)
class Draft:
    saved: Saved  # with one way
    values: Values
    finding: Finding

    @property
    def way(self) -> Way:
        return self.saved.ways[0]


class Shrinker:
    def __init__(
        self, runner: Runner, saved: Saved, failure: Tried, most: int, on_attempt: Callable[[int], None]
    ) -> None:
        self._runner, self._most, self._on_attempt = runner, most, on_attempt
        self.best = _tidied(replace(saved, ways=[failure.way]), failure.values, failure.finding)
        self.attempts = self._compilations = 0

    def shrink(self) -> Draft:
        self._cut_graph()
        # Nothing says how a launch's grid and arguments follow from its arrays.
        if not isinstance(self.best.way.kernel.function, data.Launch):
            self._accept(replace(self.best.saved, inputs=[_dense(each) for each in self.best.saved.inputs]))
            sizes = {size for each in self.best.saved.inputs for size in each.shape if size > 1}
            for size in sorted(sizes, reverse=True):
                self._shrink_size(size)
        self._simplify_values()
        return self.best

    def _accept(
        self, saved: Saved, values: Values | None = None, agrees: Callable[[Finding], bool] = bool
    ) -> bool:
        if (found := self._fails(saved, values)) is None or not agrees(found.finding):
            return False
        self.best = found
        return True

    def _fails(self, saved: Saved, values: Values | None = None) -> Draft | None:
        is_new = saved != self.best.saved
        if not is_new and values is None:
            return self.best
        self._compilations += is_new and saved.is_twin and not saved.ways[0].is_recording
        if self.attempts >= self._most or (is_new and self._compilations > _MOST_COMPILATIONS):
            return None
        self.attempts += 1
        self._on_attempt(self.attempts)
        draft = _tidied(saved, self.best.values if values is None else values, self.best.finding)
        try:
            if not self._runner.accepts(draft.saved, draft.way, draft.values):
                return None
            finding = self._runner.run(draft.saved, draft.way, draft.values)
        except (Unusable, ValueError):
            return None
        is_wrong = finding.verdict.status == "fail"
        is_same = is_same_fault(finding.verdict.kind, self.best.finding.verdict.kind)
        return Draft(draft.saved, draft.values, finding) if is_wrong and is_same else None

    def _cut_graph(self) -> None:
        """The shortest beginning that fails, then the shortest end of that."""
        whole = self.best
        labels = list(self._labelled(whole)[0])
        if not labels:
            return
        graph = cutting.graph_of(whole.way.reference or whole.way.kernel)
        assert graph is not None

        def beginning(count: int) -> Saved:
            return _cut(whole.saved, {}, cutting.live_at(graph, labels, count) or labels[count - 1 : count])

        count = 1 + _first(len(labels), lambda at: self._accept(beginning(at + 1), whole.values))
        if count <= len(labels):
            self._accept(_cut(whole.saved, {}, labels[count - 1 : count]), whole.values)
        whole = self.best
        exact, own = self._labelled(whole)
        results = cutting.results_of(whole.way.kernel)
        labels = [label for label in exact if label not in results]

        def ending(count: int) -> bool:
            """A recording's own values are the inputs, so that nothing that it did before counts."""
            made = {label: own[label] for label in labels[:count]}
            inputs = [Input(f"_{label}"[:200], x.shape, x.dtype.name) for label, x in made.items()]
            places = {label: Array(len(whole.values) + at) for at, label in enumerate(made)}
            saved = replace(whole.saved, inputs=[*whole.saved.inputs, *inputs])
            return self._accept(_cut(saved, places, None), [*whole.values, *made.values()])

        _first(len(labels), lambda at: not ending(at + 1))

    def _labelled(self, draft: Draft) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The values of the nodes at which both graphs can be cut: the reference's, and the kernel's."""
        way, saved = draft.way, draft.saved
        calls = [way.reference, way.kernel] if way.reference else [way.kernel]
        graphs = [graph for call in calls if (graph := cutting.graph_of(call)) is not None]
        # Two graphs write in different steps, so their parts would differ without a fault.
        if len(graphs) < len(calls) or (way.reference and any(n.writes for g in graphs for n in g.nodes)):
            return {}, {}
        found = [
            self._values_of(saved, graph, call, draft.values)
            for graph, call in zip(graphs, calls, strict=True)
        ]
        forms = [{label: (x.shape, x.dtype) for label, x in each.items()} for each in found]
        shared = [label for label, form in forms[0].items() if forms[-1].get(label) == form]
        return {label: found[0][label] for label in shared}, found[-1]

    def _values_of(self, saved: Saved, graph: data.Graph, call: Any, values: Values) -> dict[str, np.ndarray]:
        saver, adapter = saver_for(graph.framework), adapter_for(saved.framework)
        try:
            with suspended(), self._runner.arrays(saved, values) as arrays:
                function, args, _ = self._runner.builder.call(Call(graph, call.args), arrays)
                with saver.running(saved.mode, self._runner.device):
                    found = saver.labelled_values(function, args)
                names = [
                    label for label, x in found.items() if str(x.dtype).rpartition(".")[2] in dtypes.NAMES
                ]
                return {label: adapter.to_numpy(found[label]) for label in names}
        except Exception:  # noqa: BLE001 - the graph then stays whole
            return {}

    def _shrink_size(self, size: int) -> None:
        whole = self.best
        smaller = [edge for edge in _EDGES if edge < size]

        def fails_at(new: int) -> bool:
            saved = _resized(whole.saved, size, new)
            values = [
                _corner(x, given, size, new) for x, given in zip(whole.values, saved.inputs, strict=True)
            ]
            return self._accept(saved, values, lambda found: _is_alike(whole, found))

        # Most faults need no size at all. For the rest, a search by halves costs few compilations.
        if not any(map(fails_at, smaller[:2])):
            _first(len(smaller) - 2, lambda at: fails_at(smaller[at + 2]))

    def _simplify_values(self) -> None:
        for at, given in list(enumerate(self.best.saved.inputs))[:_MOST_SIMPLIFIED]:
            now = self.best.values[at]
            if dtypes.is_float(given.dtype):
                plain = replace(given, name="x", is_weight=False)
                simpler = [generated(plain, family, "", 1, 0) for family in ("zeros", "ones", "counting")]
                simpler.append(dtypes.round_to(np.rint(dtypes.widen(now)), given.dtype))
            else:
                simpler = [np.zeros_like(now)]
            for values in simpler:
                changed = [*self.best.values[:at], values, *self.best.values[at + 1 :]]
                if np.array_equal(values, now) or self._accept(self.best.saved, changed):
                    break


def _first(count: int, holds: Callable[[int], bool]) -> int:
    return bisect.bisect_left(range(max(count, 0)), True, key=holds)


def _cut(saved: Saved, inputs: Mapping[str, Array], outputs: Sequence[str] | None) -> Saved:
    way = saved.ways[0]
    reference = cutting.cut(way.reference, inputs, outputs) if isinstance(way.reference, Call) else None
    return replace(
        saved, ways=[replace(way, kernel=cutting.cut(way.kernel, inputs, outputs), reference=reference)]
    )


def _tidied(saved: Saved, values: Values, finding: Finding) -> Draft:
    """Without the inputs that nothing uses."""
    used = sorted({array.index for array in data.find(Array, saved.ways)})
    if len(used) == len(saved.inputs):
        return Draft(saved, values, finding)
    numbers = {at: Array(number) for number, at in enumerate(used)}
    ways = data.rewritten(saved.ways, lambda x: numbers[x.index] if isinstance(x, Array) else NotImplemented)
    return Draft(
        replace(saved, inputs=[saved.inputs[at] for at in used], ways=ways),
        [values[at] for at in used],
        finding,
    )


def _dense(given: Input) -> Input:
    return given if given.strides in (None, dense_strides(given.shape)) else replace(given, strides=None)


def _resized(saved: Saved, old: int, new: int) -> Saved:
    def resized(given: Input) -> Input:
        shape = tuple(new if size == old else size for size in given.shape)
        if given.strides is None or shape == given.shape:
            return replace(given, shape=shape)
        # The axes keep their order.
        order = sorted(range(len(shape)), key=lambda axis: (-given.strides[axis], axis))  # type: ignore[index]
        strides = dict(zip(order, dense_strides(tuple(shape[axis] for axis in order)), strict=True))
        return replace(given, shape=shape, strides=tuple(strides[axis] for axis in range(len(shape))))

    # A trace spells out the products of neighbouring axes, where it flattens them.
    sizes: dict[Any, Any] = {old: new}
    for given in saved.inputs:
        for start, stop in itertools.combinations(range(len(given.shape) + 1), 2):
            if old in (run := given.shape[start:stop]):
                sizes.setdefault(math.prod(run), math.prod(resized(given).shape[start:stop]))
    sizes = {a: b for a, b in sizes.items() if a == old or all(a not in x.shape for x in saved.inputs)}

    def changed(value: Any) -> Any:
        if isinstance(value, Array | data.Use | data.Missing | data.Program | data.View):
            return value
        if isinstance(value, data.Graph | data.Compiled):
            inner = "nodes" if isinstance(value, data.Graph) else "function"
            return replace(value, **{inner: data.rewritten(getattr(value, inner), changed)})
        if (
            isinstance(value, data.Items)
            and len(value.items) > 1
            and all(type(x) is int for x in value.items)
        ):
            is_an_order = sorted(value.items) == list(range(len(value.items)))  # type: ignore[type-var]
            return value if is_an_order else replace(value, items=[sizes.get(x, x) for x in value.items])
        return new if type(value) is int and value == old >= _SMALLEST_CONSTANT else NotImplemented

    return replace(saved, inputs=list(map(resized, saved.inputs)), ways=data.rewritten(saved.ways, changed))


def _first_part(shape: Sequence[int]) -> Any:
    return (*map(slice, shape), ...)


def _corner(values: np.ndarray, given: Input, old: int, new: int) -> np.ndarray:
    corner = np.array(values[_first_part(given.shape)])
    is_an_index = np.issubdtype(corner.dtype, np.integer) and corner.size and new <= corner.max() < old
    return corner % new if is_an_index else corner


def _is_alike(before: Draft, finding: Finding) -> bool:
    """A trace has sizes folded into its numbers, so at another size it could be wrong in a new way."""
    if not (before.way.is_recording or cutting.graph_of(before.way.reference)):
        return True
    old, new = before.finding.verdict.comparison, finding.verdict.comparison
    if old is None or new is None or old.name != new.name or old.actual.ndim != new.actual.ndim:
        return old is None and new is None
    corner = _first_part(new.actual.shape)
    if old.actual[corner].shape != new.actual.shape or not math.prod(new.actual.shape):
        return False
    pairs = [
        (dtypes.widen(a[corner]), dtypes.widen(b))
        for a, b in ((old.actual, new.actual), (old.expected, new.expected))
    ]
    with np.errstate(invalid="ignore"):
        return not any(
            (np.abs(a.astype(float) - b) > old.budget[corner] + new.budget).any() for a, b in pairs
        )
