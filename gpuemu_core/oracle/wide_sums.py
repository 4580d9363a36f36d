"""Sums and products of half inputs that come back in the float32 in which they were accumulated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuemu_core.base.rng import Rng
from gpuemu_core.model.binding import case_dtypes
from gpuemu_core.model.op import Op
from gpuemu_core.model.signature import CASE_DTYPE, Param
from gpuemu_core.oracle.form import is_float32_statistic
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.oracle.references import forward_problem
from gpuemu_core.oracle.rule import rule
from gpuemu_core.plugin.adapter import Adapter

_HALVES = ("float16", "bfloat16")


@rule("A sum or product of half inputs may come back in float32, and need only be as right as one in half.")
def wide_sum(op: Op, inputs: Mapping[str, Any], outputs: Sequence[np.ndarray], adapter: Adapter) -> list[int]:
    """The outputs that do. Any other result in float32 has most likely missed its last cast."""
    wide = [
        index
        for index, (param, output) in enumerate(zip(op.outputs, outputs, strict=False))
        if output.dtype == np.float32 and param.dtypes == (CASE_DTYPE,) and param.name not in op.written
    ]
    if not wide or op.reference is None or not (given := case_dtypes(op, inputs)) or set(given) - {*_HALVES}:
        return []
    problem = forward_problem(op, inputs, adapter)
    return [
        index
        for index in wide
        if not is_float32_statistic(op, inputs, index, outputs[index], adapter) and _sums(op, problem, index)
    ]


def _sums(op: Op, problem: Problem, index: int) -> bool:
    def shape(param: Param) -> list[str]:
        return [axis.text for axis in param.axes(1)]

    def names(param: Param) -> set[str]:
        return {name for axis in param.axes(1) for name in axis.names}

    rng = Rng(0, "sums")
    # Near ±1, so that a running product stays in range.
    point = problem.map_floats(lambda x: np.copysign(0.5 + rng.uniform(x.shape), rng.gaussian(x.shape)))
    if not problem.floats or not (results := problem.probe(point)):
        return False
    result, widest = results[index], max(problem.floats, key=lambda at: point[at].size)
    if result.size != point[widest].size and np.isin(result, point[widest]).all():
        return False  # It selects, as a maximum or a gather does.
    given, own = [param for param in op.arrays if CASE_DTYPE in param.dtypes], op.outputs[index]
    if any(names(param) - names(own) for param in given) and (
        shape(own) not in map(shape, given) or not problem.curved
    ):
        return True  # It folds an axis away.
    if result.shape != point[widest].shape or not result.size:
        return False
    if 1 in result.shape and (np.allclose(result, point[widest]) or not result.any()):
        return True  # a scan of one term
    spreads = []
    for end in (0, -1):
        bumped = point[widest].copy()
        bumped.flat[end] += 1
        others = problem.probe([bumped if at == widest else x for at, x in enumerate(point)]) or results
        spreads.append(bool(np.delete(~np.isclose(others[index], result, 2.0**-40, 0, True), end).any()))
    # A scan carries each term one way only. What is linear may carry it both ways.
    return spreads[0] != spreads[1] or (not problem.curved and (all(spreads) or result.shape[-1] == 1))
