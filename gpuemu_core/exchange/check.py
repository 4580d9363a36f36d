"""Judging an output that somebody else computed."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuemu_core.adapters import adapter_for, owner_of, to_host
from gpuemu_core.model.calling import collect_outputs, name_inputs
from gpuemu_core.model.observation import Observation
from gpuemu_core.model.op import Op, PerDtype
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.ops import resolve_op
from gpuemu_core.oracle.judge import judge
from gpuemu_core.run.tolerances import calibrated, with_tolerances


def check(
    op: Op | str,
    inputs: Any,
    output: Any,
    *,
    atol: PerDtype = None,
    rtol: PerDtype = None,
    precision: object = None,
    framework: str | None = None,
    calibration: str | os.PathLike[str] | None = None,
) -> Verdict:
    """Judge `output` as the result of `op` on `inputs`, given in call order or by name.

    `precision` says how the kernel computes inside, such as "float32" or "tf32".
    """
    op = with_tolerances(resolve_op(op), atol=atol, rtol=rtol, precision=precision)
    op = op if calibration is None else calibrated(op, calibration)
    named = name_inputs(op, inputs)
    outputs = [
        part for part in collect_outputs(op, output, dict.fromkeys(named), in_place=False) if part is not None
    ]
    owners = [owner for value in (*named.values(), *outputs) if (owner := owner_of(value))]
    adapter = adapter_for(framework) if framework else owners[0] if owners else adapter_for("numpy")
    observed = [to_host(part, "the output") for part in outputs]
    values = host_inputs(op, named)
    for param, result in zip(op.outputs, observed, strict=False):
        if param.name in op.out and values[param.name] is None:
            values[param.name] = np.zeros_like(result)
    return judge(op, values, Observation(observed), adapter)


def host_inputs(op: Op, named: Mapping[str, Any]) -> dict[str, Any]:
    """Arrays as private numpy copies, scalars as Python's."""
    values = dict(named)
    for param in op.inputs:
        value = named[param.name]
        if param.is_array and value is not None:
            values[param.name] = to_host(value, f"input {param.name!r}")
        elif hasattr(value, "item"):
            values[param.name] = value.item()
    return values
