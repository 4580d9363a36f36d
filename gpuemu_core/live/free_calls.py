"""Checking a live call against a plain function: `reference=`, or the eager twin of compiled code."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuemu_core.adapters import adapter_for
from gpuemu_core.live import checks, frameworks, trees
from gpuemu_core.live.checks import MOST_ELEMENTS, TOO_LARGE, Copier, Entry, Finding, Retry, elements
from gpuemu_core.live.free_judging import Observed, Reference, judge_observed
from gpuemu_core.live.references import Passing
from gpuemu_core.live.rows import Axis, Rows
from gpuemu_core.live.surroundings import Surroundings
from gpuemu_core.model.op import Op
from gpuemu_core.plugin.live import Fetch, Function, LiveAdapter, Selection, Unchecked

# Weights beyond the first figure are not copied during the call. The second is what a judge can hold.
_COPIED_WEIGHTS, _MOST_WEIGHTS = 2**22, 2**27
_SMALL_WEIGHT = 2**14


@dataclass(frozen=True, eq=False)
class FreeContract:
    reference: Function
    entry: Entry
    name: str
    adjust: Callable[[Op], Op]  # applies the decorator's tolerances
    passing: Passing | None = None  # None for a twin, which takes exactly what the kernel does
    twin_of: LiveAdapter | None = None
    dependent: set[str] = field(default_factory=set)


class FreeCheck:
    def __init__(
        self,
        contract: FreeContract,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        copier: Copier,
        precision: str | None,
        framework: str | None = None,
        bound_twin: Function | None = None,
    ) -> None:
        self._contract, self._copier, self._precision = contract, copier, precision
        self._read_arguments(args, kwargs, bound_twin)
        leaves = dict(
            zip(_identifiers(leaf.path for leaf in self._tree.leaves), self._tree.leaves, strict=True)
        )
        shared = list(self._tree.shared)
        self._tree.let_go()
        arrays = {name: leaf.array for name, leaf in leaves.items()}
        self.forms = {name: leaf.adapter.form(leaf.array) for name, leaf in leaves.items()}
        self._live = contract.twin_of or checks.framework_of(arrays.values())
        self._live = frameworks.adapter_named(framework) if framework else self._live
        self._weights = {name for name, leaf in leaves.items() if leaf.adapter.is_weight(leaf.array)}
        self.forms = dict(sorted(self.forms.items(), key=lambda item: item[0] in self._weights))
        mixes_numpy = framework is None and self._live is not frameworks.NUMPY and self._is_strided()
        self._plain = {n for n, leaf in leaves.items() if mixes_numpy and leaf.adapter is frameworks.NUMPY}
        self._unused = {name for name, leaf in leaves.items() if leaf.index >= self._used}
        memories = [leaf.adapter.memory_of(leaf.array) for leaf in leaves.values()]
        self._shared = {n for n, at in zip(leaves, memories, strict=True) if at and memories.count(at) > 1}
        for leaf in leaves.values():
            leaf.array = None

        sizes = {name: elements(form.shape) for name, form in self.forms.items()}
        if (weight := sum(sizes[name] for name in self._weights)) > _MOST_WEIGHTS:
            raise Unchecked(TOO_LARGE)
        shapes = {name: form.shape for name, form in self.forms.items() if name not in self._weights}
        axes = [] if contract.twin_of else list(_axes(shapes, contract.dependent))
        self._rows = Rows(axes, lambda shorter: _work(shapes, axes, shorter), contract.dependent)
        later = {n for n in self._weights if weight > _COPIED_WEIGHTS and sizes[n] > _SMALL_WEIGHT}
        wanted = {n: (a, _ends(a.shape) if n in later else self._rows.of_input(n)) for n, a in arrays.items()}
        self._before = copier.copy(wanted)
        self._before |= {n: _borrowed(arrays[n], leaves[n].adapter, self._before[n]) for n in later}
        # A call that comes through `submit` wrote to nothing.
        can_write = framework is None and self._is_strided()
        self._writable = (
            {name: array for name, array in arrays.items() if name not in later} if can_write else {}
        )
        self._surroundings = Surroundings(
            [] if self._is_bound else [*shared, self._call[1]], copier, is_twin=bool(contract.twin_of)
        )
        self._run: Function = functools.partial(_run, *self._call, list(self._before))
        if contract.twin_of:
            self._run = contract.twin_of.as_called(self._run, arrays)
            self._shared -= getattr(self._run, "sharing", set())
            self._run = self._surroundings.watching(self._run)
        self._after: Mapping[str, Fetch] = {}
        self._returned: Mapping[str, Fetch] = {}

    def _read_arguments(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], bound_twin: Function | None
    ) -> None:
        contract = self._contract
        receiver, bound = contract.entry.bind(args, kwargs)
        reference, dropped = bound_twin or contract.reference, {}
        if contract.twin_of and bound_twin is None:
            reference = contract.twin_of.bind_reference(reference, args, kwargs)
        is_bound = self._is_bound = reference is not contract.reference
        if is_bound:
            self._precision = getattr(reference, "precision", self._precision)
        if contract.passing is not None:
            args, kwargs = contract.passing.arguments(bound)
            args = [receiver] * contract.passing.receiver + args
            dropped = contract.passing.dropped(bound)
        self._tree = tree = trees.Tree(
            objects=not is_bound, functions=bool(contract.twin_of) and not is_bound
        )
        if contract.twin_of and not is_bound:
            tree.adopt(reference)
        # Parameters go first, so that their arrays are named after them.
        for name, value in bound.arguments.items():
            if name not in dropped:
                tree.add(value, name)
        # A user's own callable object is theirs to keep state in, unless it is a module with weights.
        is_copied = not is_bound and (
            contract.twin_of or hasattr(getattr(reference, "__self__", reference), "forward")
        )
        self._call = (
            tree.add([list(args), dict(kwargs)], "self"),
            tree.add(reference, "own") if is_copied else reference,
        )
        self._used = len(tree.leaves)
        for name, value in dropped.items():
            if checks.is_array(value):
                tree.add(value, name)
        self._unexplained = contract.entry.unexplained(dropped)
        self.scalars = {name: value for name, value in _numbers(bound.arguments) if name not in dropped}
        self._order = list(bound.arguments)

    def _is_strided(self) -> bool:
        return adapter_for(self._live.framework).strided

    def finish(self, result: Any, current: Callable[[Any], Any]) -> None:
        self._surroundings.after_the_kernel()
        found = list(trees.results(result))
        self._numbers = {path for path, value in found if not checks.is_array(value)}
        returned: dict[str, tuple[Any, Selection]] = {}
        for path, value in found:
            value = checks.with_number_dtype(value, self.forms)
            returned[path] = value, self._rows.of_output(path, checks.form_of(value).shape)
        if sum(elements(checks.form_of(v).shape, rows) for v, rows in returned.values()) > MOST_ELEMENTS:
            raise Unchecked(TOO_LARGE)
        if self._live is frameworks.NUMPY:
            self._live = checks.framework_of(value for _, value in found)
        self._returned = self._copier.copy(returned)
        now = {name: current(array) for name, array in self._writable.items()}
        if any(checks.form_of(array).shape != self.forms[name].shape for name, array in now.items()):
            raise Unchecked("an input was resized")
        self._after = self._copier.copy({name: (now[name], self._rows.of_input(name)) for name in now})
        self._writable = {}

    def judge(self) -> Finding:
        return self._surroundings.judged(self._judge)

    def _judge(self) -> Finding:
        before = {name: fetch() for name, fetch in self._before.items()}
        after = {name: fetch() for name, fetch in self._after.items()}
        contract, guarded = self._contract, self._live.guarded(checks.cancellable(self._run))
        reference = Reference(guarded, adapter_for(self._live.framework), contract.name, self._plain)
        observed = Observed(
            before,
            after,
            {name: fetch() for name, fetch in self._returned.items()},
            self.forms,
            self.scalars,
            self._order,
            constant=self._weights | self._unused,
            shared=self._shared,
            precision=self._precision,
            unexplained=self._unexplained,
            numbers=self._numbers,
        )
        return judge_observed(
            reference, observed, self._rows, contract.adjust, is_twin=bool(contract.twin_of)
        )


def _run(arguments: Any, callee: Any, names: Sequence[str], arrays: Mapping[str, Any]) -> Any:
    made: dict[int, Any] = {}
    values = [arrays[name] for name in names]
    args, kwargs = trees.build(arguments, values, made)
    return trees.build(callee, values, made)(*args, **kwargs)


def identifier(path: str) -> str:
    """An input's name, which no output has."""
    name = re.sub(r"\W", "_", path, flags=re.ASCII)
    return name if name.isidentifier() and not name.startswith("output") else f"_{name}"


def _identifiers(paths: Iterable[str]) -> list[str]:
    names: dict[str, None] = {}
    for name in map(identifier, paths):
        names[f"{name}_{len(names)}" if name in names else name] = None
    return list(names)


def _numbers(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Text may be a user's data, so is never kept."""
    for name, value in arguments.items():
        if isinstance(value, np.bool_ | np.number):
            yield name, value.item()
        elif type(value) in (int, float, bool):
            yield name, value
        elif name in ("args", "kwargs") and isinstance(value, tuple | dict):
            parts = (
                value if isinstance(value, dict) else {f"args_{at}": part for at, part in enumerate(value)}
            )
            yield from _numbers({key: part for key, part in parts.items() if key not in ("args", "kwargs")})


def _axes(shapes: Mapping[str, tuple[int, ...]], dependent: set[str]) -> Iterator[Axis]:
    """Guesses at which inputs share an axis of the first large one, from the likeliest down."""
    largest = max(map(elements, shapes.values()), default=0)
    lead = next((name for name, shape in shapes.items() if 4 * elements(shape) >= largest), None)
    shape = shapes[lead] if lead else ()
    for at, size in enumerate(shape[:-1] or shape):
        alike = [name for name, other in shapes.items() if other[: at + 1] == shape[: at + 1]]
        for names in ([name for name in alike if len(shapes[name]) == len(shape)], alike, [str(lead)]):
            if (label := f"axis {at} of {', '.join(names)}") not in dependent:
                yield Axis(label, size, dict.fromkeys(names, at), lambda _, at=at: at)  # type: ignore[misc]
                break


def _work(shapes: Mapping[str, tuple[int, ...]], axes: Sequence[Axis], shorter: Mapping[str, int]) -> int:
    return sum(
        elements(
            shape,
            {a.inputs[name]: range(shorter[a.name]) for a in axes if a.name in shorter and name in a.inputs},
        )
        for name, shape in shapes.items()
    )


def _ends(shape: Sequence[int]) -> Selection:
    return {0: sorted({0, shape[0] // 2, shape[0] - 1})}


def _borrowed(array: Any, adapter: LiveAdapter, sample: Fetch) -> Fetch:
    """A weight is copied when its turn comes. A few rows from the time of the call show if it has changed."""

    def fetch() -> np.ndarray:
        then = sample()
        now = adapter.snapshot(array, {})()
        if not checks.same_bits(now[_ends(now.shape)[0]], then):
            raise Retry("weights changed")
        return now

    return fetch
