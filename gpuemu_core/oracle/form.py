"""Checking the shapes and dtypes of outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuemu_core.base.dtypes import is_float
from gpuemu_core.base.errors import BrokenReference
from gpuemu_core.model.binding import case_dtypes
from gpuemu_core.model.op import Op
from gpuemu_core.model.signature import CASE_DTYPE, Param, leading_rank
from gpuemu_core.model.verdict import Verdict, failed
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.oracle.references import forward_problem
from gpuemu_core.plugin.adapter import Adapter, Arithmetic


def wrong_dtype(
    op: Op, inputs: Mapping[str, Any], outputs: Sequence[np.ndarray], adapter: Adapter
) -> Verdict | None:
    follow_inputs = case_dtypes(op, inputs)
    for index, (param, output) in enumerate(zip(op.outputs, outputs, strict=False)):
        if CASE_DTYPE in param.dtypes and not follow_inputs:
            continue  # Nothing says what the case's dtype is.
        allowed = [
            name for given in param.dtypes for name in (follow_inputs if given == CASE_DTYPE else [given])
        ]
        if output.dtype.name not in allowed:
            # An undeclared dtype can be the reference's to say: indices from floats, or a mean of integers.
            undeclared = param.dtypes == (CASE_DTYPE,) and op.reference is not None
            if undeclared and not (is_float(output.dtype) and is_float(allowed[0])):
                returned = forward_problem(op, inputs, adapter).results[index].dtype
                if output.dtype == returned or _category(output.dtype) == _category(returned) != _category(
                    allowed[0]
                ):
                    continue
            if undeclared and is_float32_statistic(op, inputs, index, output, adapter):
                continue
            message = (
                f"{param.name} has dtype {output.dtype.name}, expected {' or '.join(dict.fromkeys(allowed))}"
            )
            if undeclared and not op.builtin:
                message += f"; if that is meant, put ': {output.dtype.name}' after its shape in the signature"
            return failed("dtype", message, output=param.name)
    return None


def is_float32_statistic(
    op: Op, inputs: Mapping[str, Any], index: int, output: np.ndarray, adapter: Adapter
) -> bool:
    """A single loss, or scales and the like that the reference, as written, returns in float32 too.

    An output shaped like an input is no statistic: references often leave out its last cast.
    """

    def shape(param: Param) -> list[str]:
        return [axis.text for axis in param.axes(1)]

    given = [shape(param) for param in op.inputs if param.is_array and CASE_DTYPE in param.dtypes]
    if op.builtin or output.dtype != np.float32 or shape(op.outputs[index]) in given:
        return False
    if not shape(op.outputs[index]):
        return True
    problem = forward_problem(op, inputs, adapter)
    try:
        return bool(problem.function(problem.inputs, Arithmetic(widened=False))[index].dtype == np.float32)
    except BrokenReference:
        return False


def wrong_shape(
    op: Op, sizes: Mapping[str, int], outputs: Sequence[np.ndarray], problem: Problem | None
) -> Verdict | None:
    for index, (param, output) in enumerate(zip(op.outputs, outputs, strict=False)):
        # A built-in's shape can depend on a convention such as its axis, so its reference has the last word.
        axes = param.axes(leading_rank(sizes))
        declared = [int(axis(sizes)) if axis.names <= sizes.keys() else None for axis in axes]
        wanted = list(problem.expected[index].shape) if problem else declared
        if problem and not op.builtin and not _fits(wanted, declared):
            raise BrokenReference(
                f"the reference of {op.name} is at fault, not the kernel: it returned shape {wanted} "
                f"for {param.name}, where {op.signature} gives {declared}"
            )
        if not _fits(output.shape, wanted):
            return failed(
                "shape", f"{param.name} has shape {list(output.shape)}, expected {wanted}", output=param.name
            )
    return None


def _category(dtype: str | np.dtype[Any]) -> str:
    return "float" if is_float(dtype) else "bool" if dtype == "bool" else "integer"


def _fits(shape: Sequence[int | None], pattern: Sequence[int | None]) -> bool:
    return len(shape) == len(pattern) and all(
        want in (None, got) for got, want in zip(shape, pattern, strict=True)
    )
