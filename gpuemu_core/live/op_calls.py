"""Checking a live call against an op."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuemu_core.adapters import adapter_for
from gpuemu_core.base.errors import UsageError
from gpuemu_core.infer.calls import BUFFERS
from gpuemu_core.live import checks, frameworks
from gpuemu_core.live.checks import Entry, Finding, Misfit, form_of, is_array
from gpuemu_core.live.observer import Observer
from gpuemu_core.live.pages import Paging, find_paging
from gpuemu_core.live.rows import Axis, Rows
from gpuemu_core.live.state_changes import StateWatch
from gpuemu_core.model.binding import bind_sizes
from gpuemu_core.model.calling import collect_outputs, fit
from gpuemu_core.model.observation import Effects, Observation
from gpuemu_core.model.op import MAX_RANK, Op
from gpuemu_core.model.signature import LEADING, Param, is_of_type, leading_names, leading_rank
from gpuemu_core.oracle.caveats import Caveats
from gpuemu_core.oracle.judge import judge
from gpuemu_core.oracle.references import forward_problem
from gpuemu_core.plugin.adapter import Adapter
from gpuemu_core.plugin.live import Fetch, Selection
from gpuemu_core.run.calls import changed_elements

_Parameter = inspect.Parameter
# What layers call the inputs that they keep for themselves.
_ATTRIBUTES = {"w": ("weight", "gamma", "scale", "g"), "b": ("bias", "beta"), "weight": ("w",)}
# An op's `cost` counts scores or products, which are cheaper to hold than elements that are judged.
_COST_PER_ELEMENT = 8


class OpContract:
    def __init__(self, op: Op, entry: Entry, name: str) -> None:
        self.op, self.entry, self.name = op, entry, name
        self.dependent: set[str] = set()

    def fitted(self, kept: Sequence[str] = ()) -> Op:
        """`kept` are inputs that come from the receiver. Raises UsageError if the kernel does not fit."""
        parameters = list(self.entry.signature.parameters.values())
        extra = [_Parameter(name, _Parameter.KEYWORD_ONLY, default=None) for name in kept]

        def stand_in() -> None: ...

        ordered = sorted([*parameters, *extra], key=lambda parameter: parameter.kind)
        vars(stand_in)["__signature__"], stand_in.__name__ = inspect.Signature(ordered), self.name
        return fit(self.op, stand_in)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Op, dict[str, Any], list[str]]:
        """The op as it was called, its inputs by name, and the arguments that it knows nothing of."""
        receiver, bound = self.entry.bind(args, kwargs)
        op, kept = self._with_receiver(receiver)
        names = [p.name for p in bound.signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"argument {position + 1}" for position in range(len(names), len(bound.args))]
        given = dict(zip(names, bound.args, strict=True)) | bound.kwargs | kept
        positions, values = iter(names), {}
        for param in op.inputs:
            if param.name in op.omitted or param.name in op.keywords:
                source = op.keywords.get(param.name)
            else:
                source = next(positions, None)
            source = source or next((s for s in op.names_for(param) if s in bound.kwargs), None)
            if source in given and _suits(param, given[source]):
                values[param.name] = given.pop(source)
            elif param.optional:
                values[param.name] = param.default
            else:
                raise Misfit(f"nothing that it was given can be {param.name} in {op.signature}")
        unexplained = self.entry.unexplained({n: v for n, v in given.items() if n not in kept})
        return op, values, unexplained + _unusable(op, receiver)

    def _with_receiver(self, receiver: Any) -> tuple[Op, dict[str, Any]]:
        kept = {}
        for param in self.op.inputs if receiver is not None else ():
            spellings = attribute_names(self.op, param)
            if param.name not in self.op.pinned and not self.entry.signature.parameters.keys() & spellings:
                found = (_attribute(receiver, spelling, None) for spelling in spellings)
                if (value := next((v for v in found if _is_kept(param, v)), None)) is not None:
                    kept[param.name] = value
        try:
            # An argument wins over an attribute.
            missing = self.fitted().omitted
        except UsageError:
            missing = frozenset(kept)
        kept = {name: value for name, value in kept.items() if name in missing}
        try:
            return self.fitted(list(kept)), kept
        except UsageError as error:
            raise Misfit(str(error)) from None


class OpCheck:
    def __init__(
        self, contract: OpContract, args: Sequence[Any], kwargs: Mapping[str, Any], observer: Observer
    ) -> None:
        op, values, self._unexplained = contract.bind(args, kwargs)
        self._op, self._observer = op, observer
        self._framework = observer.framework or checks.framework_of(values.values()).framework
        receiver, bound = contract.entry.bind(args, kwargs)
        named = {**bound.arguments, **kwargs}
        self._buffer = next((named[name] for name in BUFFERS if is_array(named.get(name))), None)
        params = {param.name: param for param in op.inputs}
        arrays = {n: v for n, v in values.items() if is_array(v) or (params[n].is_array and v is not None)}
        self.forms = {name: form_of(array) for name, array in arrays.items() if params[name].is_array}
        self._values = {
            n: v.item() if isinstance(v, np.generic) else v for n, v in values.items() if n not in arrays
        }
        # A numpy scalar may well be an element of some array.
        self.scalars = {
            name: value
            for name, value in self._values.items()
            if not (params[name].is_array or name in op.omitted or isinstance(values[name], np.generic))
        }
        try:
            sizes = bind_sizes(op, dict.fromkeys(values) | self._values | self.forms)
        except UsageError as error:
            raise Misfit(str(error)) from None
        shapes = {name: form.shape for name, form in self.forms.items()}
        paging = find_paging(op, shapes, sizes)
        self._rows = rows_of(op, sizes, self._values.get("axis", -1), shapes, contract.dependent, paging)
        self._selections = {name: self._rows.of_input(name) for name in arrays}
        observer.begin([array for name, array in arrays.items() if name not in op.out])
        if paging is not None:
            self._keep_named_pages(paging, arrays.pop(paging.index))
        self._inputs = observer.copy_inputs(
            {n: (a, self._selections[n]) for n, a in arrays.items() if n not in op.out}
        )
        self._written = {name: arrays[name] for name in op.written if name in arrays}
        targets = [*self._written.values(), self._buffer]
        settings = {**getattr(receiver, "__dict__", {}), **named}
        self._read = _only_read(arrays, targets, settings) if observer.is_direct else {}
        self._state = StateWatch([] if op.builtin else [op.reference], observer.copier, is_twin=False)
        self._after: Mapping[str, Fetch] = {}
        self._aliased: list[tuple[str, str]] = []

    def _keep_named_pages(self, paging: Paging, indices: Any) -> None:
        # The one place where a sampled call waits for the device.
        fetch = self._observer.copier.copy({"": (indices, self._selections[paging.index])})[""]
        pages, self._values[paging.index] = paging.compact(fetch())
        self._selections |= {name: {**self._selections[name], 0: pages} for name in paging.arrays}

    def finish(self, result: Any, current: Callable[[Any], Any]) -> None:
        op = self._op
        if result is None and self._buffer is not None and not op.written:
            result = current(self._buffer)
        written = dict.fromkeys(op.written) | {name: current(array) for name, array in self._written.items()}
        outputs: dict[str, tuple[Any, Selection]] = {}
        for param, value in zip(
            op.outputs, collect_outputs(op, result, written, in_place=True), strict=False
        ):
            if param.name in op.written:
                outputs[param.name] = value, self._selections.get(param.name, {})
            else:
                value = checks.with_number_dtype(value, self.forms)
                outputs[param.name] = value, self._rows.of_output(param.name, form_of(value).shape)
                self._aliased += [
                    (param.name, n) for n, x in self._read.items() if _memory(x) == _memory(value)
                ]
        if self._framework == "numpy":
            self._framework = checks.framework_of(value for value, _ in outputs.values()).framework
        read = {name: (array, self._selections[name]) for name, array in self._read.items()}
        self._after = self._observer.copy_results(outputs, read)
        self._written, self._read, self._buffer = {}, {}, None

    def judge(self) -> Finding:
        return self._judge() if self._observer.is_stopped else self._state.judged(self._judge)

    def _judge(self) -> Finding:
        op, adapter, observer = self._op, adapter_for(self._framework), self._observer
        after = {name: fetch() for name, fetch in self._after.items()}
        before = {name: fetch() for name, fetch in self._inputs.items()}
        outputs = {param.name: after.pop(param.name) for param in op.outputs if param.name in after}
        known = (
            self._values | before | {name: np.zeros_like(outputs[name]) for name in op.out & outputs.keys()}
        )
        values = {
            p.name: known[p.name].item() if p.name in before and not p.is_array else known.get(p.name)
            for p in op.inputs
        }
        if observer.is_stopped:
            verdict = judge(op, values, Observation(device=observer.record), adapter)
            return Finding(verdict, op, self._framework, values)
        if op.reference is not None:
            live = frameworks.NUMPY if op.builtin else frameworks.adapter_named(self._framework)
            op = op.changed(reference=live.guarded(checks.cancellable(op.reference)))
        effects = Effects(changed=changed_elements(before, after), aliased=self._aliased)
        seen = replace(observer.observation(op, list(outputs), outputs), effects=effects)
        caveats = Caveats(observer.on_gpu(self.forms), self._unexplained, is_live=True)
        # Autocast chooses the output's dtype.
        check_dtypes = observer.precision in (None, "tf32")
        verdict = self._rows.judged(
            lambda: judge(op, values, seen, adapter, check_dtypes=check_dtypes, caveats=caveats),
            functools.partial(expected, op, adapter),
            values,
        )
        return Finding(verdict, self._op, self._framework, values, outputs)


def rows_of(
    op: Op,
    sizes: Mapping[str, int],
    along: Any,
    shapes: Mapping[str, Sequence[int]],
    dependent: set[str],
    paging: Paging | None = None,
) -> Rows:
    axes = _axes(op, sizes, along, shapes, paging)
    return Rows(axes, lambda shorter: _work(op, {**sizes, **shorter}, shapes, paging), dependent)


def expected(op: Op, adapter: Adapter, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    if op.reference is None:
        raise UsageError("invariants alone cannot show that rows are independent")
    problem = forward_problem(op, inputs, adapter)
    return dict(zip(problem.names, problem.expected, strict=False))


def _memory(value: Any) -> Hashable | None:
    adapter = frameworks.owner(type(value))
    return adapter and adapter.memory_of(value)


def _only_read(arrays: Mapping[str, Any], targets: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs that could be written to, though the caller has not asked for that."""
    if named.get("inplace") is True or named.get("in_place") is True:
        return {}
    taken = {None, *map(_memory, targets)}
    return {name: array for name, array in arrays.items() if _memory(array) not in taken}


def attribute_names(op: Op, param: Param) -> tuple[str, ...]:
    return *op.names_for(param), *_ATTRIBUTES.get(param.name, ())


def _suits(param: Param, value: Any) -> bool:
    if value is None:
        return param.optional and param.default is None
    if isinstance(value, np.generic):
        value = value.item()
    if param.is_array:
        return is_array(value) or (not param.dims and isinstance(value, int | float))
    if is_array(value):
        return math.prod(value.shape) == 1
    return is_of_type(value, param.scalar_type) or (param.scalar_type == "bool" and isinstance(value, int))


def _unusable(op: Op, receiver: Any) -> list[str]:
    """Attributes that stand for an input the op then goes without: a weight of another rank, or `eps=None`."""
    return [
        f"self.{name}"
        for param in op.inputs
        if receiver is not None and param.name in op.omitted and param.name not in op.pinned
        for name in attribute_names(op, param)
        if is_array(value := _attribute(receiver, name, "absent"))
        or (value is None and param.default is not None)
    ]


def _attribute(receiver: Any, name: str, default: Any) -> Any:
    held = (adapter.weight_of(receiver, name) for adapter in frameworks.adapters())
    found = next((array for array in held if array is not None), None)
    return getattr(receiver, name, default) if found is None else found


def _is_kept(param: Param, value: Any) -> bool:
    if param.name == "axis":  # `self.dim` is as often a layer's width.
        return type(value) is int and abs(value) <= MAX_RANK + 1
    if param.is_array:
        return is_array(value) and not param.leading and len(value.shape) == len(param.dims or ())
    return is_of_type(value, param.scalar_type)


def _axes(
    op: Op, sizes: Mapping[str, int], along: Any, shapes: Mapping[str, Sequence[int]], paging: Paging | None
) -> Iterator[Axis]:
    """Dimensions that every output has once, and that nothing else is worked out from."""
    rank = leading_rank(sizes)
    params = [param for param in (*op.inputs, *op.outputs) if param.name in shapes or param in op.outputs]
    texts = {param.name: [axis.text for axis in param.axes(rank)] for param in params}
    fixed = {name for p in params for axis in p.dims or () if not axis.is_name for name in axis.names}
    fixed |= {name for domain in op.domains.values() for name in domain.dimensions}
    fixed |= {param.name for param in op.inputs} | ({paging.dimension} if paging else set())
    first = next((texts[name] for name in shapes if texts[name]), [])
    if op.builtin and first and isinstance(along, int) and along != -1:
        fixed.add(first[along % len(first)])
    for name in sorted(sizes.keys() - fixed) if first else ():
        counts = [texts[param.name].count(name) for param in op.outputs]
        if set(counts) == {1} and all(axes.count(name) < 2 for axes in texts.values()):
            places = {array: axes.index(name) for array, axes in texts.items() if name in axes}
            is_batch = name.startswith(LEADING) or (name == first[0] and len(first) > 1 and bool(op.builtin))
            inputs = {array: at for array, at in places.items() if array in shapes}
            yield Axis(name, sizes[name], inputs, places.__getitem__, is_batch, name == first[-1])


def _work(
    op: Op, sizes: Mapping[str, int], shapes: Mapping[str, Sequence[int]], paging: Paging | None
) -> float:
    params = {param.name: param for param in op.inputs}
    if paging is not None:
        named = math.prod(params[paging.index].shape(sizes))
        sizes = {**sizes, paging.dimension: min(paging.pages, named)}
    present = op.changed(inputs=tuple(params[name] for name in shapes), omitted=frozenset())
    known = op.cost is not None and op.cost.names <= sizes.keys()
    batches = math.prod(sizes[name] for name in leading_names(leading_rank(sizes)))
    cost = float(op.cost(sizes)) * batches / _COST_PER_ELEMENT if op.cost and known else 0
    return max(present.elements(sizes), cost)
