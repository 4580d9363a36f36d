"""The reference of a `tf.function` that names none: the graph that it was compiled from, run op by op."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.util import nest

from gpuemu_core.sdk.basics import Undefined, dtypes
from gpuemu_core.sdk.kernels import Arithmetic, Form, Unchecked
from gpuemu_core.sdk.live import Deferred, Keep, Part, Program, Value, identifiers, loaded, steps
from gpuemu_tf import documents, graphs
from gpuemu_tf.adapter import matmul_precision
from gpuemu_tf.arrays import from_numpy, to_numpy
from gpuemu_tf.operations import (
    Cell,
    as_complex,
    as_real,
    copy_of,
    operations_in,
    private_variable,
    read,
    variable_spec,
    widen,
)

_NOT_UNIQUE = frozenset(
    ["ApproxTopK", "Eig", "Empty", "Qr", "SelfAdjointEigV2", "Svd", "XlaSelfAdjointEig", "XlaSvd"]
)
_PRODUCTS = re.compile("MatMul|Einsum|Conv|XlaDot")
_ATTRIBUTE = "_gpuemu_programs"


class GraphProgram(Program):
    """Its outputs are what the graph returns, and then the variables that it writes to."""

    framework = "tf"

    def __init__(self, plan: graphs.Plan, tensors: Mapping[int, Any], written: Sequence[int] = ()) -> None:
        """`tensors` gives the graph's tensor for each of the plan's inputs. `written` are places among those."""
        super().__init__()
        self.plan, self.tensors, self.written = plan, tensors, written
        self.variables = {
            at: spec for at, value in enumerate(plan.inputs) if (spec := variable_spec(tensors[value]))
        }
        self.sources: Sequence[int] = range(len(plan.inputs))  # where the inputs stand among the call's
        self.kept: Sequence[int] = range(len(plan.outputs))  # and the outputs among its results

    @classmethod
    def of(cls, concrete: Any, *, in_xla: bool = False) -> GraphProgram:
        """Raises Unchecked for a graph that cannot be judged."""
        programs = vars(concrete).setdefault(_ATTRIBUTE, {})
        if (known := programs.get(in_xla)) is None:
            try:
                known = cls._made(concrete, in_xla or is_for_xla(concrete))
            except (Unchecked, Undefined) as reason:
                known = str(reason)
            programs[in_xla] = known
        if isinstance(known, str):
            raise Unchecked(known)
        return known  # type: ignore[no-any-return]

    @classmethod
    def _made(cls, concrete: Any, in_xla: bool) -> GraphProgram:
        graph, origin = concrete.graph, graphs.Origin(is_twin=True, in_xla=in_xla)
        if loose := _NOT_UNIQUE.intersection(op.type for op in operations_in(graph)):
            raise Unchecked(f"{min(loose)} has more than one right answer")
        paths = list(_paths_in(concrete.structured_outputs))
        kept = [at for at in range(len(paths)) if _is_numeric(graph.outputs[at].dtype)]
        whole = graphs.plan_of(graph, origin, [graph.outputs[at] for at in kept])
        used = {*whole.outputs, *(value for step in whole.steps for value in step.inputs)}
        sources = [at for at, value in enumerate(whole.inputs) if value in used]
        plan = replace(whole, inputs=[whole.inputs[at] for at in sources])
        tensors = {whole.inputs[at]: graph.inputs[at] for at in sources}
        if not all(_is_numeric((variable_spec(tensor) or tensor).dtype) for tensor in tensors.values()):
            raise Unchecked("unsupported dtype")
        only_read = set(auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph))
        written = [
            at
            for at, source in enumerate(sources)
            if graph.inputs[source].dtype == tf.resource and source not in only_read
        ]
        program = cls(plan, tensors, written if any(graphs.writes(step.op) for step in plan.steps) else ())
        program.sources, program.kept, program.unjudged = sources, kept, origin.custom_ops
        names = _input_names(concrete)
        program.inputs = identifiers(names[at] for at in sources)
        results = [*(paths[at] for at in kept), *(f"new_{program.inputs[at]}" for at in program.written)]
        program.outputs = identifiers(results, lambda path: re.sub(r"\W", "_", path))
        given = len(graph.inputs) - len(concrete.captured_inputs)
        program.weights = {
            at for at, source in enumerate(sources) if source >= given or at in program.variables
        }
        program.precision = _precision(graph)
        if any("gradient_tape" in step.scope for step in plan.steps):
            places = enumerate(program.written, len(kept))
            program.updates = {place: at for place, at in places if program.variables[at].dtype.is_floating}
        return program

    def variables_now(self, flat: Sequence[Any]) -> dict[int, Any]:
        """`flat` holds a call's tensors, and then those that the graph captured."""
        return {at: read(flat[self.sources[at]], spec.dtype) for at, spec in self.variables.items()}

    def arrays(self, flat: Sequence[Any], variables: Mapping[int, Any]) -> list[Any]:
        return [as_real(variables.get(at, flat[source])) for at, source in enumerate(self.sources)]

    def made_by(self, flat: Sequence[Any], returned: Sequence[Any] | Mapping[int, Any]) -> list[Any]:
        """The outputs, just after the call."""
        after = (read(flat[self.sources[at]], self.variables[at].dtype) for at in self.written)
        return list(map(as_real, [*(returned[at] for at in self.kept), *after]))

    def lend(self, array: Any) -> Callable[[], Any]:
        return lambda: array  # It shares the variable's memory.

    def peak(self, shapes: Sequence[Sequence[int]]) -> int:
        specs = (self.variables.get(at) or self.tensors[value] for at, value in enumerate(self.plan.inputs))
        pairs = (
            pair
            for spec, shape in zip(specs, shapes, strict=True)
            for pair in zip(_dims(spec), shape, strict=False)
        )
        # Where the graph leaves lengths open, they are taken for those of the call: the batch, then the others.
        lengths = list(dict.fromkeys(length for known, length in pairs if known is None)) or [1]
        sizes = {}
        for step in self.plan.steps:
            for value, tensor in zip(step.outputs, step.op.outputs, strict=True):
                dims = [] if step.op.type == "ReadVariableOp" else _dims(tensor)
                guessed = (lengths[min(at, len(lengths) - 1)] for at in range(dims.count(None)))
                sizes[value] = math.prod(filter(None, dims)) * math.prod(guessed)
        return steps.peak(self.plan.steps, sizes.__getitem__)

    def run(self, inputs: Sequence[Value], arithmetic: Arithmetic, keep: Keep) -> list[np.ndarray]:
        machine = graphs.Machine(arithmetic)
        machine.is_twin = True
        with context.eager_mode(), tf.device("CPU:0"):
            values = [
                self._tensor(at, x) if self._is_complex(at) or not isinstance(x, Deferred) else x
                for at, x in enumerate(inputs)
            ]
            values = [x if isinstance(x, Deferred) else widen(x) for x in values]
            starts = {at: machine.whole(values[at]) for at in self.written}
            given: list[Any] = [
                Cell(starts.get(at, x)) if at in self.variables else x for at, x in enumerate(values)
            ]
            results = machine.run(self.plan, given)
            for place, at in enumerate(self.written, len(results)):
                end = machine.whole(given[at].value)
                results.append(end - starts[at] if place in self.updates else end)
            return [keep(at, to_numpy(as_real(machine.whole(x)))) for at, x in enumerate(results)]

    def compiled(
        self, inputs: Sequence[Value], wanted: Sequence[int], *, with_variables: bool = False
    ) -> list[np.ndarray]:
        """These values, as TensorFlow computes them from the same steps, on variables of their own."""
        given = [self._tensor(at, x) for at, x in enumerate(inputs)]
        own = {at: private_variable(given[at]) for at in self.variables}

        def steps_again(*tensors: Any) -> list[Any]:
            graph, rest = tf.compat.v1.get_default_graph(), iter(tensors)
            arguments = [
                graph.capture(own[at].handle) if at in own else next(rest) for at in range(len(given))
            ]
            values = dict(zip(self.plan.inputs, arguments, strict=True))
            for step in self.plan.steps:
                values.update(
                    zip(step.outputs, copy_of(step.op, [values[each] for each in step.inputs]), strict=True)
                )
            return [values[value] for value in wanted]

        function = tf.function(
            steps_again, jit_compile=any(step.in_xla for step in self.plan.steps), autograph=False
        )
        found = function(*(x for at, x in enumerate(given) if at not in own))
        after = [own[at].read_value() for at in self.written] if with_variables else []
        return [to_numpy(as_real(x)) for x in (*found, *after)]

    def document(self, forms: Sequence[Form]) -> tuple[dict[str, Any], Sequence[Form]]:
        return documents.document_of(self.plan, self.inputs, list(map(self._is_complex, range(len(forms)))))

    def is_saved_as_weight(self, place: int) -> bool:
        return place in self.variables

    def parts(self, inputs: Sequence[Value], most_elements: int) -> Iterator[Part]:
        plan, names = self.plan, dict(zip(self.plan.inputs, self.inputs, strict=True))
        tensors = {
            **self.tensors,
            **{v: t for step in plan.steps for v, t in zip(step.outputs, step.op.outputs, strict=True)},
        }
        # Each part reads its own variables and makes its own constants, so neither passes between parts.
        sources = {
            step.outputs[0]: step for step in plan.steps if step.op.type in ("Const", "ReadVariableOp")
        }
        others = [step for step in plan.steps if step.op.type not in ("Const", "ReadVariableOp")]
        matrices = {
            value for value, step in sources.items() if step.inputs and len(_dims(tensors[value])) > 1
        }
        runs = list(steps.runs(others, set(plan.outputs), matrices))
        shown = [value for run in runs for value in run.outputs if _is_numeric(tensors[value].dtype)]
        if len(runs) < 2 or self.peak([x.shape for x in inputs]) > most_elements:
            return
        values = dict(zip((*plan.inputs, *shown), (*inputs, *self.compiled(inputs, shown)), strict=True))
        changed: set[int] = set()
        for run in runs:
            own = [*(sources[value] for value in run.inputs if value in sources), *run.steps]
            taken = [
                *(v for step in own[: -len(run.steps)] for v in step.inputs),
                *(v for v in run.inputs if v not in sources),
            ]
            taken, made = list(dict.fromkeys(taken)), [value for value in run.outputs if value in values]
            if made and all(value in values and value not in changed for value in taken):
                part = GraphProgram(graphs.Plan(taken, made, own), {value: tensors[value] for value in taken})
                part.inputs, part.outputs = (
                    [f"x{value}" for value in taken],
                    [f"output{value}" for value in made],
                )
                part.precision, part.weights = self.precision, set(part.variables)
                label = steps.label(
                    run.scope, [names[taken[at]] for at in part.variables if taken[at] in names]
                )
                yield Part(
                    label or f"at {run.steps[-1].op.name}",
                    part,
                    [values[v] for v in taken],
                    [loaded(values[v]) for v in made],
                )
            changed.update(
                value
                for step in run.steps
                if graphs.writes(step.op)
                for value in step.inputs
                if tensors[value].dtype == tf.resource
            )

    def _is_complex(self, at: int) -> bool:
        return bool((self.variables.get(at) or self.tensors[self.plan.inputs[at]]).dtype.is_complex)

    def _tensor(self, at: int, value: Value) -> Any:
        lent = value.lent() if isinstance(value, Deferred) else None
        tensor = from_numpy(loaded(value)) if lent is None else lent
        return as_complex(tensor) if self._is_complex(at) else tensor


def is_for_xla(concrete: Any) -> bool:
    return bool(getattr(concrete._attrs.get("_XlaMustCompile"), "b", False))


def tensors_in(result: Any) -> list[Any]:
    parts = tf.nest.flatten(result, expand_composites=True)
    return [tf.convert_to_tensor(part) for part in parts if isinstance(part, tf.Tensor | np.ndarray)]


def _paths_in(result: Any) -> Iterator[str]:
    for path, part in nest.flatten_with_tuple_paths(result, expand_composites=True):
        if isinstance(part, tf.Tensor):
            yield "_".join(["output", *map(str, path)])


def _input_names(concrete: Any) -> list[str]:
    names = [tensor.op.name for tensor in concrete.graph.inputs]
    variables = {
        id(variable.handle): variable.name.removesuffix(":0") for variable in concrete.graph.variables
    }
    start = len(names) - len(concrete.captured_inputs)
    own = (variables.get(id(handle)) for handle in concrete.captured_inputs)
    return names[:start] + [name or f"constant{at}" for at, name in enumerate(own)]


def _is_numeric(dtype: Any) -> bool:
    return bool(dtype.name in dtypes.NAMES or dtype.is_complex)


def _dims(tensor: Any) -> list[int | None]:
    return list(tensor.shape) if tensor.shape.rank is not None else []


def _precision(graph: Any) -> str | None:
    """The narrowest format that the graph computes in."""
    used = {tensor.dtype.name for op in operations_in(graph) for tensor in op.outputs}
    formats = used.intersection(dtypes.DEFAULTS)
    if tf.config.get_visible_devices("GPU") and any(_PRODUCTS.search(op.type) for op in operations_in(graph)):
        formats.add(matmul_precision("cuda") or "float32")
    return max(formats, key=dtypes.unit, default=None)
