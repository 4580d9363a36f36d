"""An op from the shapes, dtypes and scalars of some calls."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpuemu_core.base import dtypes
from gpuemu_core.model.expressions import parse_expression
from gpuemu_core.model.op import Op
from gpuemu_core.model.signature import CASE_DTYPE, MAX_LENGTH, Param, Signature


def example(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Signature:
    """One call. Each value is a number, or anything that has a shape and a dtype."""
    return _signature(*([_param(*item) for item in side.items()] for side in (inputs, outputs)))


def infer_op(examples: Sequence[Signature], reference: Callable[..., Any], name: str) -> Op:
    """An op that generates calls like the first example, and like those others that have its ranks and dtypes.

    Sizes that never changed stay as they were. Those that changed together become one dimension.
    """
    first = examples[0]
    alike = [each for each in examples if _outline(each) == _outline(first)]
    dtype = _main_dtype(first)
    names: dict[tuple[int, ...], str] = {}
    dims = {}

    def general(versions: Sequence[Param]) -> Param:
        param, axes = versions[0], []
        for sizes in zip(*(version.shape({}) for version in versions), strict=True):
            if len(set(sizes)) > 1 and sizes not in names:
                names[sizes] = f"N{len(names)}"
                if param in first.inputs:
                    dims[names[sizes]] = range(min(sizes) or 1, max(sizes) + 1)
            axes.append(parse_expression(names.get(sizes, sizes[0])))
        kinds = (CASE_DTYPE,) if param.dtypes == (dtype,) else param.dtypes
        return replace(param, dims=tuple(axes), dtypes=kinds) if param.is_array else param

    inputs = [general(each) for each in zip(*(call.inputs for call in alike), strict=True)]
    outputs = [general(each) for each in zip(*(call.outputs for call in alike), strict=True)]
    # A flag that was never seen to change may change what the kernel returns.
    flags = {param.name: [param.default] for param in inputs if param.scalar_type == "bool"}
    text = _signature(inputs, outputs).text
    return Op(text, reference, name=name, dims=dims, dtypes=[dtype], domains=flags)


def op_for(call: Signature, reference: Callable[..., Any], name: str) -> Op:
    """An op that judges this very call. The reference takes all its inputs, and returns all its outputs."""

    def labelled(param: Param) -> Param:
        # The text is what a message calls the axis.
        axes = (replace(axis, text=f"axis {at}") for at, axis in enumerate(param.dims or ()))
        return replace(param, dims=tuple(axes))

    inputs, outputs = (tuple(map(labelled, side)) for side in (call.inputs, call.outputs))
    op = Op(Signature(call.text, inputs, outputs), reference, name=name, dtypes=[_main_dtype(call)])
    return op.changed(out=frozenset())  # An input called `out` is read too.


def identifier(path: str) -> str:
    """An input's name, which no returned value has."""
    name = _word(path)
    return name if name.isidentifier() and not name.startswith("output") else f"_{name}"


def identifiers(paths: Iterable[str], spell: Callable[[str], str] = identifier) -> list[str]:
    names: dict[str, None] = {}
    for name in map(spell, paths):
        names[f"{name}_{len(names)}" if name in names else name] = None
    return list(names)


def _word(text: str) -> str:
    return re.sub(r"\W", "_", text, flags=re.ASCII)


def _param(name: str, value: Any) -> Param:
    if not hasattr(value, "shape"):
        return Param(name, None, scalar_type=type(value).__name__, optional=True, default=value)
    return Param(name, tuple(map(parse_expression, value.shape)), dtypes=(dtypes.canonical(value.dtype),))


def _signature(inputs: Sequence[Param], outputs: Sequence[Param]) -> Signature:
    def text(param: Param, name: str) -> str:
        if not param.is_array:
            return f"{name}: {param.scalar_type} = {param.default!r}"
        return f"{name}[{', '.join(axis.text for axis in param.dims or ())}]: {param.dtypes[0]}"

    def fitting(items: list[str]) -> list[str]:
        """A model has more weights than a signature's text may name."""
        ends = itertools.accumulate(len(item) + len(", ") for item in items)
        return [item for item, end in zip(items, ends, strict=True) if end < MAX_LENGTH // 2]

    given = fitting([text(param, param.name) for param in inputs])
    named = {param.name for param in inputs[: len(given)]}
    names = identifiers((param.name for param in outputs), _word)
    made = fitting([n if n in named else text(param, n) for param, n in zip(outputs, names, strict=True)])
    # The language has no empty side.
    left, right = ", ".join(given) or "_: int = 0", ", ".join(made) or "[]"
    return Signature(f"{left} -> {right}", tuple(inputs), tuple(outputs))


def _main_dtype(call: Signature) -> str:
    arrays = [param.dtypes[0] for param in call.inputs if param.is_array]
    return next(filter(dtypes.is_float, arrays), next(iter(arrays), "float32"))


def _outline(call: Signature) -> list[Any]:
    return [(p.name, p.is_array and len(p.dims or ()), p.dtypes) for p in (*call.inputs, *call.outputs)]
