"""A jaxpr as JSON, and a jitted function from that. It holds no array, and can name only what computes."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from gpuemu_core.sdk.basics import UsageError
from gpuemu_core.sdk.saving import Unsaved
from gpuemu_jax.interpreter import machine
from gpuemu_jax.twin.flat import Flat, Step, as_plain, from_plain, is_key

Document = dict[str, Any]

# They say where an array lies, which means nothing in another process.
_PLACING = ("device_put", "pvary", "reshard", "sharding_constraint")
_WITHOUT_RULES = frozenset(
    [
        *(
            "cholesky",
            "fft",
            "lu",
            "nextafter",
            "triangular_solve",
            "reduce",
            "reduce_window",
            "threefry2x32",
        ),
        *("random_bits", "random_fold_in", "random_seed", "random_split", "random_unwrap", "random_wrap"),
        *("select_and_gather_add", "select_and_scatter_add", "clz", "population_count", "digamma", "igamma"),
    ]
)


def document_of(flat: Flat, steps: Sequence[Step], inputs: Sequence[int], outputs: Sequence[int]) -> Document:
    numbers = {
        value: at for at, value in enumerate([*inputs, *(value for step in steps for value in step.outputs)])
    }

    def operand(value: int) -> Any:
        if value in numbers:
            return numbers[value]
        if value not in flat.literals or is_key(flat.avals[value]):
            raise Unsaved("a loop or a branch in it holds an array of its own")
        dtype = flat.avals[value].dtype
        return {"number": repr(np.asarray(flat.literals[value], dtype).item()), "dtype": dtype.name}

    return {
        "inputs": [_type(flat.avals[value]) for value in inputs],
        "steps": [
            {**_step(step), "of": list(map(operand, step.inputs)), "scope": step.scope} for step in steps
        ],
        "outputs": list(map(operand, outputs)),
    }


def restored(document: Document) -> Any:
    """It takes and gives keys as their words, and complex numbers as pairs."""
    names, avals = document["names"], list(map(_aval, document["inputs"]))

    def saved_steps(*arrays: Any) -> list[Any]:
        results = _run(document, *map(from_plain, arrays, avals))
        return [as_plain(result, jax.typeof(result)) for result in results]

    kind = inspect.Parameter.POSITIONAL_ONLY
    vars(saved_steps)["__signature__"] = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return jax.jit(saved_steps)


def _type(aval: Any) -> Document:
    if not isinstance(aval, jax.core.ShapedArray) or aval.dtype == jax.dtypes.float0:
        raise Unsaved("it passes something other than arrays into a loop or a branch")
    return {
        "shape": list(aval.shape),
        **({"key": aval.dtype._impl.name} if is_key(aval) else {"dtype": aval.dtype.name}),
    }


def _aval(given: Document) -> Any:
    dtype = jax.random.key_dtype(given["key"]) if "key" in given else jax.numpy.dtype(given["dtype"])
    return jax.ShapeDtypeStruct(tuple(given["shape"]), dtype)


def _body(program: Any) -> Document:
    flat = Flat(program if hasattr(program, "in_avals") else core.ClosedJaxpr(program, ()))
    return document_of(flat, flat.steps, flat.arguments, flat.results)


def _step(step: Step) -> Document:
    params = step.equation.params
    if step.name in _PLACING:
        return {"op": "same"}
    if step.name in machine.CALLS:
        return {
            "op": "call",
            "name": str(params.get("name", "")),
            "body": _body(machine.body_of(step.equation)),
        }
    if step.name == "scan":
        fixed, carried = machine.scan_counts(params, step.inputs)
        settings = {name: int(params[name]) for name in ("length", "reverse", "unroll")}
        return {"op": "scan", "fixed": fixed, "carried": carried, **settings, "body": _body(params["jaxpr"])}
    if step.name not in _primitives():
        raise Unsaved(f"it has a {step.name}, which cannot be stored")
    return {"op": step.name, "params": {name: _encoded(value) for name, value in params.items()}}


def _encoded(value: Any) -> Any:
    kind = type(value)
    if value is None or isinstance(value, jax.sharding.Sharding):
        return None
    if isinstance(value, enum.Enum) and getattr(jax.lax, kind.__name__, None) is kind:
        return {"enum": kind.__name__, "name": value.name}
    if isinstance(value, bool | int | str | np.integer | np.bool_):
        return value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float | np.floating):
        return {"number": repr(float(value)), "dtype": None}
    if isinstance(value, np.dtype):
        return {"type": value.name}
    if kind.__name__ == "PRNGImpl":
        return {"key": value.name}
    if isinstance(value, tuple | list):
        items = list(map(_encoded, value))
        return (
            {"tuple": kind.__name__, "items": items}
            if getattr(jax.lax, kind.__name__, None) is kind
            else items
        )
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        return {"body": _body(value), "is_closed": isinstance(value, core.ClosedJaxpr)}
    if isinstance(value, core.Primitive) and value.name in _primitives():
        return {"step": value.name}
    raise Unsaved(f"one of its steps has a {kind.__name__}, which cannot be stored")


def _decoded(value: Any) -> Any:
    match value:
        case list():
            return tuple(map(_decoded, value))
        case {"enum": str(kind), "name": str(name)} if isinstance(
            found := getattr(jax.lax, kind), enum.EnumType
        ):
            return found[name]
        case {"tuple": str(kind), "items": list(items)} if issubclass(found := getattr(jax.lax, kind), tuple):
            return found(*map(_decoded, items))
        case {"number": str(text), "dtype": dtype}:
            number = {"True": True, "False": False}.get(text)
            number = number if number is not None else _number(text)
            return number if dtype is None else np.asarray(number, jax.numpy.dtype(dtype))[()]
        case {"type": str(name)}:
            return jax.numpy.dtype(name)
        case {"step": str(name)} if name in _primitives():
            return _primitives()[name]
        case {"key": str(name)}:
            return jax.random.key_dtype(name)._impl
        case {"body": dict(body), "is_closed": is_closed}:
            closed = jax.make_jaxpr(functools.partial(_run, body))(*map(_aval, body["inputs"]))
            return closed if is_closed else closed.jaxpr
        case dict():
            raise UsageError("a saved step has a parameter of an unknown kind")
    return value


def _number(text: str) -> Any:
    return complex(text) if "j" in text else int(text) if text.lstrip("-").isdigit() else float(text)


def _run(document: Document, *arguments: Any) -> list[Any]:
    values = list(arguments)

    def read(operands: Sequence[Any]) -> list[Any]:
        return [values[each] if isinstance(each, int) else _decoded(each) for each in operands]

    for step in document["steps"]:
        with jax.named_scope(step["scope"]) if step["scope"] else contextlib.nullcontext():
            values += _applied(step, read(step["of"]))
    return read(document["outputs"])


def _applied(step: Document, operands: list[Any]) -> Sequence[Any]:
    if step["op"] == "same":
        return operands
    if step["op"] == "call":

        def call(*given: Any) -> list[Any]:
            return _run(step["body"], *given)

        call.__name__ = call.__qualname__ = step["name"]  # A draw of random numbers is known by it.
        return jax.jit(call)(*operands)  # type: ignore[no-any-return]
    if step["op"] == "scan":
        fixed, carried = step["fixed"], step["carried"]

        def trip(carry: list[Any], rows: list[Any]) -> Any:
            results = _run(step["body"], *operands[:fixed], *carry, *rows)
            return results[:carried], results[carried:]

        start, stacked = operands[fixed : fixed + carried], operands[fixed + carried :]
        end, rows = jax.lax.scan(trip, start, stacked, step["length"], bool(step["reverse"]), step["unroll"])
        return [*end, *rows]
    if (primitive := _primitives().get(step["op"])) is None:
        raise UsageError(f"{step['op']} is not a step that a record may have")
    found = primitive.bind(*operands, **{name: _decoded(value) for name, value in step["params"].items()})
    return found if primitive.multiple_results else [found]


@functools.cache
def _primitives() -> Mapping[str, Any]:
    modules = (
        module
        for name, module in list(sys.modules.items())
        if name.startswith("jax._src.") and "pallas" not in name
    )
    found = (
        value
        for module in modules
        for value in list(vars(module).values())
        if isinstance(value, core.Primitive)
    )
    return {
        each.name: each
        for each in found
        if (machine.runs_in_numpy(each.name) or each.name in _WITHOUT_RULES)
        and each.name not in (*machine.CALLS, "custom_linear_solve")
        and not each.name.startswith("debug")
    }
