"""Made-up values for a call that a compiler is tracing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.rng import Rng
from gpuemu_core.inputs.case import Case
from gpuemu_core.live import checks, trees
from gpuemu_core.live.checks import MOST_ELEMENTS, TOO_LARGE, Misfit, elements
from gpuemu_core.live.op_calls import OpContract
from gpuemu_core.live.reference_calls import ReferenceContract
from gpuemu_core.model.binding import bind_sizes
from gpuemu_core.model.signature import CASE_DTYPE, LEADING, leading_rank
from gpuemu_core.plugin.live import Form, Unchecked

# A large array repeats this many values. It is prime, so that no two nearby rows are alike.
_BLOCK = 262_147


def generate(
    contract: OpContract | ReferenceContract, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[np.ndarray]:
    """Seeded values for each array or tracer among the arguments, inside the op's domains."""
    arrays = trees.arrays_in([args, kwargs])
    forms = list(map(checks.form_of, arrays))
    is_large = sum(elements(form.shape) for form in forms) > MOST_ELEMENTS
    if is_large and not all(dtypes.is_float(form.dtype) for form in forms):
        raise Unchecked(TOO_LARGE)
    drawn = _from_domains(contract, args, kwargs) if isinstance(contract, OpContract) and not is_large else {}
    return [
        dtypes.round_to(drawn[id(array)], form.dtype) if id(array) in drawn else ordinary(form, position)
        for position, (array, form) in enumerate(zip(arrays, forms, strict=True))
    ]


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


def ordinary(form: Form, position: int) -> np.ndarray:
    """Integers of unknown meaning are 0 or 1, which suits an index, a mask and a length alike."""
    rng, block = Rng(0, "live", position), (min(elements(form.shape), _BLOCK),)
    values = rng.gaussian(block) if dtypes.is_float(form.dtype) else rng.integers(0, 1, block)
    return np.resize(dtypes.round_to(values, form.dtype), form.shape)
