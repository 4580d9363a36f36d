"""A jaxpr as the core's `Program`."""

from __future__ import annotations

import collections
import functools
import math
import re
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.kernels import Arithmetic, Form, Unchecked
from gpuemu_core.sdk.live import Deferred, Keep, Part, Program, Value, identifiers, loaded, steps
from gpuemu_jax.interpreter.machine import equations_in
from gpuemu_jax.precision import narrowest_in
from gpuemu_jax.twin.documents import document_of
from gpuemu_jax.twin.flat import Flat, Step, as_plain, from_plain, source_line
from gpuemu_jax.twin.weights import TwinMachine

_NOT_UNIQUE = frozenset(
    [
        "approx_top_k",
        "eig",
        "eigh",
        "empty",
        "empty2",
        "geqrf",
        "qr",
        "random_gamma",
        "rng_bit_generator",
        "schur",
        "svd",
    ]
)
# An argument with more float arrays than this is a model's state.
_FEW = 3


class JaxProgram(Program):
    framework = "jax"

    def __init__(
        self, flat: Flat, own: Sequence[Step], inputs: Mapping[int, str], outputs: Sequence[tuple[int, str]]
    ) -> None:
        """`inputs` and `outputs` name values of `flat`."""
        super().__init__()
        self.flat, self.sources, self.made = flat, list(inputs), [value for value, _ in outputs]
        self.inputs, self.outputs = list(inputs.values()), [name for _, name in outputs]
        self.kept: Sequence[int] = range(len(outputs))  # where the outputs stand among the call's results
        needed = set(steps.on_demand(own, self.made))
        self.steps = [step for step in own if step in needed]
        self._signed = [(value, 1) for value in self.made]
        if any("transpose(" in step.scope for step in self.steps):
            self._find_updates()
        wanted = [value for value, _ in self._signed]
        orders = [self.steps, steps.on_demand(self.steps, wanted)]
        self._order = min(orders, key=lambda order: steps.peak(order, self._size))
        self._dead = steps.last_uses(self._order)

    @classmethod
    def of(cls, program: Any) -> JaxProgram:
        """Raises Unchecked for a jaxpr that cannot be judged."""
        flat, names = Flat(program), program.jaxpr.debug_info
        if any(isinstance(value, jax.core.Tracer) for value in flat.consts.values()):
            raise Unchecked("cannot run alone")
        if not all(
            isinstance(flat.avals[each], jax.core.ShapedArray) for each in (*flat.arguments, *flat.consts)
        ):
            raise Unchecked("takes a mutable array")
        computed = {value for step in flat.steps for value in step.outputs}
        kept = [
            at
            for at, value in enumerate(flat.results)
            if value in computed
            and getattr(flat.avals[value], "dtype", jax.dtypes.float0) != jax.dtypes.float0
        ]
        needed = steps.on_demand(flat.steps, [flat.results[at] for at in kept])
        _refuse_open_answers(needed)
        given = _paths(names.arg_names, len(flat.arguments), "input")
        paths = dict(zip(flat.arguments, given, strict=True)) | {
            each: f"constant{n}" for n, each in enumerate(flat.consts)
        }
        read = {value for step in needed for value in step.inputs}
        paths = {value: path for value, path in paths.items() if value in read}
        results = [
            re.sub("^result", "output", path)
            for path in _paths(names.result_paths, len(flat.results), "output")
        ]
        outputs = identifiers((results[at] for at in kept), _name)
        inputs = dict(zip(paths, identifiers(map(_name, paths.values())), strict=True))
        made = cls(
            flat,
            flat.steps,
            inputs,
            [(flat.results[at], name) for at, name in zip(kept, outputs, strict=True)],
        )
        made.kept, made.weights = kept, _weights(flat, paths)
        made.precision = narrowest_in(program, jax.default_backend())
        for value, const in flat.consts.items():
            if isinstance(const, np.ndarray) and const.size <= 2**20:
                flat.consts[value] = const.copy()  # XLA keeps these values, whatever is then written to them.
        return made

    def _find_updates(self) -> None:
        makers = {step.outputs[0]: step for step in self.steps if step.name in ("add", "sub")}
        places, updates = {value: at for at, value in enumerate(self.sources)}, {}
        for at, value in enumerate(self.made):
            step, aval = makers.get(value), self.flat.avals[value]
            if not step or step.inputs[0] not in places or step.inputs[1] in self.flat.literals:
                continue
            if _is_float(aval) and all(self.flat.avals[each].shape == aval.shape for each in step.inputs):
                updates[at] = places[step.inputs[0]]
                self._signed[at] = step.inputs[1], 1 if step.name == "add" else -1
        self.updates = updates

    def _size(self, value: int) -> int:
        return math.prod(getattr(self.flat.avals[value], "shape", ()))

    def arrays(self, arguments: Sequence[Any]) -> list[Any]:
        """The inputs, from the flat arguments of a call."""
        given = (
            self.flat.consts[value] if value in self.flat.consts else arguments[value]
            for value in self.sources
        )
        return [
            as_plain(array, self.flat.avals[value]) for array, value in zip(given, self.sources, strict=True)
        ]

    def results(self, result: Any) -> Sequence[Any]:
        leaves = jax.tree.leaves(result)
        return [
            as_plain(leaves[at], self.flat.avals[value])
            for at, value in zip(self.kept, self.made, strict=True)
        ]

    def lend(self, array: Any) -> Callable[[], Any]:
        if isinstance(array, np.ndarray):
            return lambda: array
        found = weakref.ref(array)
        return lambda: None if (alive := found()) is None or alive.is_deleted() else alive

    def peak(self, shapes: Sequence[Sequence[int]]) -> int:
        return self._peak

    @functools.cached_property
    def _peak(self) -> int:
        inner = (variable.aval for equation in _inner_equations(self.steps) for variable in equation.outvars)
        largest = max((math.prod(getattr(aval, "shape", ())) for aval in inner), default=0)
        return steps.peak(self._order, self._size) + 2 * largest

    def run(self, inputs: Sequence[Value], arithmetic: Arithmetic, keep: Keep) -> list[np.ndarray]:
        machine, avals = TwinMachine(arithmetic), self.flat.avals
        places = collections.defaultdict(list)
        for at, (value, _) in enumerate(self._signed):
            places[value].append(at)
        results: dict[int, np.ndarray] = {}

        def note(value: int, array: Any) -> None:
            values[value] = machine.hold(array, avals[value])
            for at in places.get(value, ()):
                found = as_plain(machine.whole(values[value], avals[value]), avals[value], widened=True)
                results[at] = keep(at, np.asarray(found if self._signed[at][1] > 0 else -found))

        values: dict[int, Any] = {}
        with jax.default_device(jax.devices("cpu")[0]):
            for value, array in zip(self.sources, inputs, strict=True):
                note(value, from_plain(array, avals[value]))
            for step, dead in zip(self._order, self._dead, strict=True):
                operands = [
                    values[each] if each in values else machine.hold(self.flat.literals[each], avals[each])
                    for each in step.inputs
                ]
                for value, array in zip(step.outputs, machine.apply(step.equation, operands), strict=True):
                    note(value, array)
                for value in dead:
                    values.pop(value, None)
        return [results[at] for at in range(len(self.made))]

    def compiled(self, inputs: Sequence[Any], wanted: Sequence[int]) -> list[np.ndarray]:
        """These values, as XLA computes them from the same steps."""
        avals = self.flat.avals

        def steps_again(*arrays: Any) -> list[Any]:
            given = {
                value: from_plain(x, avals[value]) for value, x in zip(self.sources, arrays, strict=True)
            }
            values = self.flat.traced(self.steps, given)
            return [as_plain(values[value], avals[value]) for value in wanted]

        is_wide = any(
            getattr(aval, "dtype", None) in (np.float64, np.int64, np.uint64, np.complex128) for aval in avals
        )
        with jax.enable_x64(is_wide), jax.transfer_guard("allow"):
            return list(map(np.asarray, jax.jit(steps_again)(*inputs)))

    def document(self, forms: Sequence[Form]) -> tuple[dict[str, Any], Sequence[Form]]:
        return {**document_of(self.flat, self.steps, self.sources, self.made), "names": list(self.inputs)}, ()

    def parts(self, inputs: Sequence[Value], most_elements: int) -> Iterator[Part]:
        names = dict(zip(self.sources, self.inputs, strict=True))
        matrices = {self.sources[at] for at in self.weights if self.flat.avals[self.sources[at]].ndim > 1}
        runs = list(steps.runs(self.steps, set(self.made), matrices))
        shown = [value for run in runs for value in run.outputs]
        if len(runs) < 2 or sum(map(self._size, shown)) > most_elements:
            return
        found = self.compiled([x.lent() if isinstance(x, Deferred) else x for x in inputs], shown)
        values = dict(zip((*self.sources, *shown), (*inputs, *found), strict=True))
        for run in runs:
            taken = {value: f"x{value}" for value in run.inputs if value in values}
            part = JaxProgram(
                self.flat, run.steps, taken, [(value, f"output{value}") for value in run.outputs]
            )
            part.precision = self.precision
            part.weights = {at for at, value in enumerate(taken) if value in names}
            read = [
                names[value]
                for value in taken
                if value in names and self.sources.index(value) in self.weights
            ]
            label = steps.label(run.scope, read, source_line(run.steps))
            yield Part(
                label, part, [values[each] for each in taken], [loaded(values[each]) for each in run.outputs]
            )


def _inner_equations(own: Sequence[Step]) -> Iterator[Any]:
    for step in own:
        for body in core.jaxprs_in_params(step.equation.params):
            yield from equations_in(body)


def _refuse_open_answers(own: Sequence[Step]) -> None:
    equations = [*(step.equation for step in own), *_inner_equations(own)]
    if loose := _NOT_UNIQUE.intersection(equation.primitive.name for equation in equations):
        raise Unchecked(f"{min(loose)} has more than one right answer")
    keys = (equation.invars[0].aval for equation in equations if equation.primitive.name == "random_bits")
    if jax.default_backend() != "cpu" and any("rbg" in str(aval.dtype) for aval in keys):
        raise Unchecked("an rbg key draws other numbers on each kind of device")


def _is_float(aval: Any) -> bool:
    return isinstance(aval.dtype, np.dtype) and dtypes.is_float(aval.dtype)


def _paths(known: Any, count: int, stem: str) -> list[str]:
    """A jaxpr that a transformation made may have lost its names."""
    known = known if isinstance(known, Collection) and len(known) == count else [""] * count
    return [path or f"{stem}{at}" for at, path in enumerate(known)]


def _name(path: str) -> str:
    return re.sub(r"\W+", "_", path).rstrip("_")


def _weights(flat: Flat, paths: Mapping[int, str]) -> set[int]:
    """A number by itself counts too: varying it would show the oracle little."""
    owners = {value: re.sub(r"^((kw)?args\[.*?\]|\w*).*", r"\1", path) for value, path in paths.items()}
    floats = collections.Counter(owner for value, owner in owners.items() if _is_float(flat.avals[value]))
    return {
        at
        for at, (value, owner) in enumerate(owners.items())
        if value in flat.consts or floats[owner] > _FEW or not flat.avals[value].shape
    }
