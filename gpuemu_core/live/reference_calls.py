"""Checking a live call against a plain function: `reference=`, or the eager twin of compiled code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuemu_core.adapters import adapter_for
from gpuemu_core.base import dtypes
from gpuemu_core.infer.calls import Call, Reference, infer_call
from gpuemu_core.infer.excerpts import Part, parts_of
from gpuemu_core.infer.signatures import example, identifiers
from gpuemu_core.live import checks, frameworks, masks, trees, weights
from gpuemu_core.live.checks import MOST_ELEMENTS, Copier, Entry, Finding, Retry, elements
from gpuemu_core.live.flows import OWN
from gpuemu_core.live.observer import Observer, judge_stopped
from gpuemu_core.live.passing import Passing
from gpuemu_core.live.rows import GRADIENT, guessed_rows, in_whole
from gpuemu_core.live.state_changes import StateWatch
from gpuemu_core.model.op import Lineage, Op
from gpuemu_core.model.verdict import Verdict, inconclusive
from gpuemu_core.oracle.caveats import Caveats
from gpuemu_core.oracle.judge import judge
from gpuemu_core.plugin.live import Fetch, Form, Function, LiveAdapter, Loan, Unchecked

# Elements of the inputs, and of the results, that are copied. Of larger results, some rows are.
_MOST_INPUTS, _MOST_RESULTS = 2**26, 2**25


@dataclass(frozen=True, eq=False)
class ReferenceContract:
    reference: Function
    entry: Entry
    name: str
    adjust: Callable[[Op], Op]  # applies the decorator's tolerances
    passing: Passing | None = None  # None for a twin, which takes exactly what the kernel does
    twin_of: LiveAdapter | None = None
    # Axes that were found not to be rows, and `weights.CHANGED` once that has cost a check.
    dependent: set[str] = field(default_factory=set)
    # For a reference that reads nothing but its arrays, as a graph does: what the oracle learns of it is kept.
    lineage: Lineage | None = None
    lends: bool = False  # its weights however few they are: it is one of many in a model


class ReferenceCheck:
    def __init__(
        self,
        contract: ReferenceContract,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        observer: Observer,
        bound_twin: Function | None = None,
    ) -> None:
        self._contract, self._observer = contract, observer
        copier, framework = observer.copier, observer.framework
        self._read_arguments(args, kwargs, bound_twin)
        leaves = dict(
            zip(identifiers(leaf.path for leaf in self._tree.leaves), self._tree.leaves, strict=True)
        )
        shared = list(self._tree.shared)
        self._tree.let_go()
        arrays = {name: leaf.array for name, leaf in leaves.items()}
        self.forms = {name: leaf.adapter.form(leaf.array) for name, leaf in leaves.items()}
        self._live = contract.twin_of or checks.framework_of(arrays.values())
        self._live = frameworks.adapter_named(framework) if framework else self._live
        self.weights = {name for name, leaf in leaves.items() if leaf.adapter.is_weight(leaf.array)}
        self.forms = dict(sorted(self.forms.items(), key=lambda item: item[0] in self.weights))
        mixes_numpy = framework is None and self._live is not frameworks.NUMPY and self._is_strided()
        self._plain = {n for n, leaf in leaves.items() if mixes_numpy and leaf.adapter is frameworks.NUMPY}
        self._unused = {name for name, leaf in leaves.items() if leaf.index >= self._used}
        memories = [leaf.adapter.memory_of(leaf.array) for leaf in leaves.values()]
        self._shared = {n for n, at in zip(leaves, memories, strict=True) if at and memories.count(at) > 1}
        for leaf in leaves.values():
            leaf.array = None

        shapes = {name: form.shape for name, form in self.forms.items() if name not in self.weights}
        self._rows = guessed_rows(
            shapes,
            contract.dependent,
            whole=bool(contract.twin_of),
            most=MOST_ELEMENTS if observer.flow else _MOST_INPUTS,
        )
        observer.looks_on &= not contract.twin_of  # Its source shows what it may do.
        observer.begin(list(arrays.values()))
        if observer.flow is not None:
            observer.flow.note_inputs(
                {n: (a, self._rows.of_input(n)) for n, a in arrays.items()}, self.weights
            )
        is_its_own = contract.twin_of or framework or self._rows.kept
        self._draws = None if is_its_own else self._live.draws(list(arrays.values()))
        names, large = (
            list(arrays),
            weights.large_ones({name: self.forms[name] for name in self.weights}, always=contract.lends),
        )
        lent = {name: arrays.pop(name) for name in names if name in large}
        self._lent = weights.Weights(lent, self._live, copier, trained=weights.CHANGED in contract.dependent)
        self._before = copier.copy({name: (a, self._rows.of_input(name)) for name, a in arrays.items()})
        # A call that comes through `submit` wrote to nothing.
        can_write = framework is None and self._is_strided()
        self._writable = arrays if can_write else {}
        self._state = StateWatch(
            [] if self._is_bound else [*shared, self._call[1]], copier, is_twin=bool(contract.twin_of)
        )
        self._run: Function = functools.partial(_run, *self._call, names)
        self._run = self._draws.given(self._run) if self._draws else self._run
        self.can_wait = self._lent.are_copies and not self._state.watches_arrays
        if contract.twin_of:
            self._run = contract.twin_of.as_called(self._run, arrays)
            self._shared -= getattr(self._run, "sharing", set())
            self._run = self._state.watching(self._run)
        self._results: Mapping[str, Fetch] = {}
        self._taken: Mapping[str, Part] = {}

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
            self._observer.precision = getattr(reference, "precision", self._observer.precision)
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
            tree.add(reference, OWN) if is_copied else reference,
        )
        self._used = len(tree.leaves)
        for name, value in dropped.items():
            if checks.is_array(value):
                tree.add(value, name)
        self._unexplained = contract.entry.unexplained(dropped)
        self.scalars = {name: value for name, value in _numbers(bound.arguments) if name not in dropped}
        self._order = list(bound.arguments)

    @property
    def mode(self) -> str | None:
        return self._observer.precision

    def _is_strided(self) -> bool:
        return adapter_for(self._live.framework).strided

    def finish(self, result: Any, current: Callable[[Any], Any]) -> None:
        self._state.after_the_kernel()
        found = list(trees.results(result))
        self._numbers = {path for path, value in found if not checks.is_array(value)}
        values = {path: checks.with_number_dtype(value, self.forms) for path, value in found}
        self._result_forms = {path: checks.form_of(value) for path, value in values.items()}
        if self._live is frameworks.NUMPY:
            self._live = checks.framework_of(value for _, value in found)
        now = {name: current(array) for name, array in self._writable.items()}
        if any(checks.form_of(array).shape != self.forms[name].shape for name, array in now.items()):
            raise Unchecked("an input was resized")
        rows = {name: self._rows.of_output(name, form.shape) for name, form in self._result_forms.items()}
        if not self._rows.kept and not self._observer.flow:
            self._taken = _affordable(self._result_forms, self._observer.copier)
            rows |= {name: part.selection for name, part in self._taken.items()}
        self._results = self._observer.copy_results(
            {name: (values[name], rows[name]) for name in rows},
            {name: (array, self._rows.of_input(name)) for name, array in now.items()},
            MOST_ELEMENTS if self._observer.flow else _MOST_RESULTS,
        )
        self._writable = {}

    def judge(self) -> Finding:
        if self._observer.is_stopped:
            return Finding(judge_stopped(self._observer.record), framework=self._live.framework)
        try:
            with self._lent.borrowed() as loans:
                return self._state.judged(functools.partial(self._judge, loans))
        except Retry as lost:
            if str(lost) == weights.CHANGED:
                self._contract.dependent.add(weights.CHANGED)
            raise

    def _judge(self, loans: Mapping[str, Loan]) -> Finding:
        contract, observer, is_twin = self._contract, self._observer, bool(self._contract.twin_of)
        before = {name: fetch() for name, fetch in self._before.items()}
        results = {name: fetch() for name, fetch in self._results.items()}
        differentiated = observer.flow.differentiated() if observer.flow else {}
        before |= {name: np.asarray(loans[name]) for name in differentiated if name in loans}
        loans = {name: loan for name, loan in loans.items() if name not in before}
        if len(before) == len(self._plain) and (before or not is_twin) and not loans:
            raise Unchecked("no arrays")
        call = Call(
            before,
            after={name: values for name, values in results.items() if name in before},
            returned={name: values for name, values in results.items() if name not in before},
            constant=self.weights | self._unused,
            shared=self._shared,
            lent=loans,
            taken=self._taken,
            differentiated=differentiated,
            is_of_a_model=bool(loans or contract.lineage),
        )
        guarded, shaken = self._live.guarded(checks.cancellable(self._run)), call.shaken

        def function(arrays: Mapping[str, Any]) -> dict[str, Any]:
            borrowed = {name: loan.borrow(shaken=name in shaken) for name, loan in loans.items()}
            return dict(trees.results(guarded({**arrays, **borrowed})))

        reference = Reference(
            function,
            adapter_for(self._live.framework),
            contract.name,
            self._plain,
            is_twin,
        )
        finding = Finding(inconclusive(""), framework=self._live.framework, inputs={**before, **loans})

        def verdict() -> Verdict:
            nonlocal finding
            # First, so that any cache which the code fills gets what the program would have put there.
            eager = reference.as_written(before) if is_twin and hasattr(guarded, "is_strict") else {}
            is_strict = bool(eager) and vars(guarded)["is_strict"] and observer.precision in (None, "tf32")
            promised = {n: x.dtype.name for n, x in eager.items() if is_strict and n not in self._numbers}
            del eager
            found = infer_call(reference, call, promised)
            outputs = {name: results[source] for name, source in found.sources.items()}
            formats = [x.dtype.name for x in (*before.values(), *outputs.values())]
            formats += [loan.dtype.name for loan in loans.values()]
            if not checks.multiplies(guarded)():
                observer.rule_out_products(is_certain=is_twin)
            precision = _narrowest(formats, observer.precision, getattr(guarded, "precision", None))
            op = contract.adjust(found.op.changed(precision=precision if is_twin else None))
            op = op.changed(lineage=contract.lineage or op.lineage)
            text = self._signature(found.sources)
            finding = replace(finding, op=op.changed(signature=text, reference=None), outputs=outputs)
            finding = finding if self._rows.kept else replace(finding, example=text)
            # What a twin never writes is never judged.
            sources = list(found.sources.values())
            seen = observer.observation(op, sources, results, whole=not is_twin, parts=found.parts)
            on_gpu, doubt = not is_twin and observer.on_gpu(self.forms), checks.doubt_of(guarded)
            caveats = Caveats(
                on_gpu, self._unexplained, doubt, is_inferred=True, keeps_nans=is_strict, is_live=True
            )
            caveats = replace(caveats, multiplies=checks.multiplies(guarded))
            judged = judge(op, found.inputs, seen, found.adapter, caveats=caveats)
            draws = self._draws if judged.status == "fail" else None
            if draws and not masks.are_the_kernels(draws, outputs, lambda: reference.run(before)[0]):
                raise Unchecked("random")
            for parts in (found.parts, self._taken):
                kept = {name: parts[at].selection for name, at in found.sources.items() if at in parts}
                judged = in_whole(judged, kept.get)
            return in_whole(
                judged, {GRADIENT + n: part.selection for n, part in differentiated.items() if part}.get
            )

        judged = self._rows.judged(verdict, lambda inputs: reference.run(inputs)[0], before)
        return replace(finding, verdict=judged)

    def _signature(self, sources: Mapping[str, str]) -> str:
        """With the call's real shapes, and the kernel's parameters first."""
        given = {**self.forms, **self.scalars}
        inputs = {name: given[name] for name in (*self._order, *given) if name in given}
        forms = {**self.forms, **self._result_forms}
        return example(inputs, {name: forms[source] for name, source in sources.items()}).text


def _affordable(results: Mapping[str, Form], copier: Copier) -> dict[str, Part]:
    """The rows to copy of results that are too large, or that the queue has no room for."""
    width = max((dtypes.to_numpy(form.dtype).itemsize for form in results.values()), default=1)
    most = int(min(_MOST_RESULTS, max(MOST_ELEMENTS, (copier.limit - 2 * copier.held) / (2 * width))))
    shapes = {name: form.shape for name, form in results.items()}
    return parts_of(shapes, MOST_ELEMENTS // 4) if sum(map(elements, shapes.values())) > most else {}


def _narrowest(names: Sequence[str], *asked: str | None) -> str | None:
    """Compiled code may round every step to any dtype that its source uses."""
    narrowest = max(
        [*filter(dtypes.is_differentiable, names), *filter(None, asked), "float32"], key=dtypes.unit
    )
    return None if narrowest == "float32" else narrowest


def _run(arguments: Any, callee: Any, names: Sequence[str], arrays: Mapping[str, Any]) -> Any:
    made: dict[int, Any] = {}
    values = [arrays[name] for name in names]
    args, kwargs = trees.build(arguments, values, made)
    return trees.build(callee, values, made)(*args, **kwargs)


def _numbers(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Text may be a user's data, and a numpy scalar an element of some array, so neither is kept."""
    for name, value in arguments.items():
        if type(value) in (int, float, bool):
            yield name, value
        elif name in ("args", "kwargs") and isinstance(value, tuple | dict):
            parts = (
                value if isinstance(value, dict) else {f"args_{at}": part for at, part in enumerate(value)}
            )
            yield from _numbers({key: part for key, part in parts.items() if key not in ("args", "kwargs")})
