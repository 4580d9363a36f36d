"""Inputs and schemas for a kernel that is known only by its calls."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import NO_SCHEMA, UsageError
from gpuemu_core.base.rng import Rng
from gpuemu_core.inputs.case import Case
from gpuemu_core.live import checks, trees
from gpuemu_core.live.checks import MOST_ELEMENTS, TOO_LARGE, Finding, Misfit, elements
from gpuemu_core.live.free_calls import FreeContract
from gpuemu_core.live.op_calls import OpContract
from gpuemu_core.model.binding import bind_sizes
from gpuemu_core.model.op import Op
from gpuemu_core.model.signature import CASE_DTYPE, LEADING, Param, Signature, leading_rank, parse_signature
from gpuemu_core.plugin.live import Form, Unchecked
from gpuemu_core.store.failures import Store

_MOST_OBSERVED = 32
# A large array repeats this many values. It is prime, so that no two nearby rows are alike.
_BLOCK = 262_147


class Observations:
    """The signatures, with literal sizes, of the calls that were judged without an op."""

    def __init__(self) -> None:
        self.signatures: dict[str, None] = {}

    def note(self, finding: Finding) -> None:
        if (
            finding.op
            and not finding.verdict.details.get("sampled")
            and len(self.signatures) < _MOST_OBSERVED
        ):
            self.signatures[finding.op.signature] = None


def infer_op(contract: FreeContract, observed: Observations) -> Op:
    """An op to fuzz, from this process's calls or else from stored live failures."""
    texts = list(observed.signatures) or [
        record.header.signature
        for record in Store().listing().records
        if record.origin == "live" and record.header.kernel == contract.name
    ]
    calls = []
    for text in texts:
        with contextlib.suppress(UsageError):
            calls.append(parse_signature(text))
    parameters = contract.entry.signature.parameters
    required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
    # Nested arguments, and state that a module keeps, cannot be written in a signature.
    calls = [call for call in calls if required <= {p.name for p in call.inputs} <= parameters.keys()]
    if not calls:
        raise UsageError(
            f"{contract.name} has {NO_SCHEMA}: give it one, as in "
            '@gpuemu.validate("x[B, H], w[H] -> [B, H]", reference=...), or call it once first'
        )
    signature, dims, dtype = _generalised([call for call in calls if _outline(call) == _outline(calls[0])])
    reference = _taking_kernel_arguments(contract, [param.name for param in calls[0].inputs])
    # A flag that was never seen to change may change what the kernel returns.
    flags = {p.name: [p.default] for p in calls[0].inputs if p.scalar_type == "bool"}
    return contract.adjust(
        Op(signature, reference, name=contract.name, dims=dims, dtypes=[dtype], domains=flags)
    )


def _taking_kernel_arguments(contract: FreeContract, names: Sequence[str]) -> Any:
    def reference(*positional: Any, **keywords: Any) -> Any:
        given = dict(zip(names, positional, strict=False)) | keywords
        bound = contract.entry.signature.bind_partial()
        bound.arguments.update(given)
        bound.apply_defaults()
        args, kwargs = contract.passing.arguments(bound) if contract.passing else (bound.args, bound.kwargs)
        return contract.reference(*args, **kwargs)

    reference.__wrapped__ = contract.reference  # type: ignore[attr-defined]
    return reference


def _outline(call: Signature) -> list[Any]:
    return [(p.name, p.is_array and len(p.dims or ()), p.dtypes) for p in (*call.inputs, *call.outputs)]


def _generalised(calls: Sequence[Signature]) -> tuple[str, dict[str, range], str]:
    """Sizes that never changed stay as they were. Those that changed together become one dimension."""
    first = calls[0]
    arrays = [param.dtypes[0] for param in first.inputs if param.is_array]
    dtype = next(filter(dtypes.is_float, arrays), arrays[0])
    names: dict[tuple[int, ...], str] = {}
    dims = {}

    def text(versions: Sequence[Param], *, is_input: bool) -> str:
        param = versions[0]
        if not param.is_array:
            return f"{param.name}: {param.scalar_type} = {param.default!r}"
        if not is_input and param in first.inputs:
            return param.name
        axes = []
        for sizes in zip(*(version.shape({}) for version in versions), strict=True):
            if len(set(sizes)) > 1 and sizes not in names:
                names[sizes] = f"N{len(names)}"
                if is_input:
                    dims[names[sizes]] = range(min(sizes) or 1, max(sizes) + 1)
            axes.append(names.get(sizes, str(sizes[0])))
        return (
            f"{param.name}[{', '.join(axes)}]: {CASE_DTYPE if param.dtypes[0] == dtype else param.dtypes[0]}"
        )

    inputs = [text(each, is_input=True) for each in zip(*(call.inputs for call in calls), strict=True)]
    outputs = [text(each, is_input=False) for each in zip(*(call.outputs for call in calls), strict=True)]
    return f"{', '.join(inputs)} -> {', '.join(outputs)}", dims, dtype


def generate(
    contract: OpContract | FreeContract, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    tree = trees.Tree(objects=False)
    template = tree.add([list(args), dict(kwargs)], "")
    forms = [leaf.adapter.form(leaf.array) for leaf in tree.leaves]
    is_large = sum(elements(form.shape) for form in forms) > MOST_ELEMENTS
    if is_large and not all(dtypes.is_float(form.dtype) for form in forms):
        raise Unchecked(TOO_LARGE)
    drawn = _from_domains(contract, args, kwargs) if isinstance(contract, OpContract) and not is_large else {}
    arrays = [
        dtypes.round_to(drawn[id(leaf.array)], form.dtype)
        if id(leaf.array) in drawn
        else _ordinary(form, leaf.index)
        for leaf, form in zip(tree.leaves, forms, strict=True)
    ]
    made_args, made_kwargs = trees.build(template, arrays)
    return made_args, made_kwargs


def _from_domains(
    contract: OpContract, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[int, np.ndarray]:
    op, values, _ = contract.bind(args, kwargs)
    forms = {name: checks.form_of(value) for name, value in values.items() if checks.is_array(value)}
    params = {param.name: param for param in op.inputs}
    fixed = {name: value for name, value in values.items() if name not in forms}
    shaped = {name: form for name, form in forms.items() if params[name].is_array}
    dtype = next((form.dtype for name, form in shaped.items() if params[name].dtypes[0] == CASE_DTYPE), None)
    try:
        sizes: dict[str, Any] = bind_sizes(op, dict.fromkeys(values) | fixed | shaped)
        sizes |= {} if leading_rank(sizes) else {LEADING: []}
        inputs = Case(op, sizes=sizes, dtype=dtype, inputs=fixed).inputs
    except UsageError as error:
        raise Misfit(str(error)) from None
    return {
        id(values[name]): dtypes.widen(np.asarray(inputs[name])).reshape(form.shape)
        for name, form in forms.items()
        if inputs[name] is not None
    }


def _ordinary(form: Form, position: int) -> np.ndarray:
    """Integers of unknown meaning are 0 or 1, which suits an index, a mask and a length alike."""
    rng, block = Rng(0, "live", position), (min(elements(form.shape), _BLOCK),)
    values = rng.gaussian(block) if dtypes.is_float(form.dtype) else rng.integers(0, 1, block)
    return np.resize(dtypes.round_to(values, form.dtype), form.shape)
