"""Judging an output that somebody else computed."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuemu_core.adapters import adapter_for, owner_of, to_host
from gpuemu_core.model.calling import collect_outputs, name_inputs
from gpuemu_core.model.observation import DeviceRecord, Observation
from gpuemu_core.model.op import Op, PerDtype
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.ops import resolve_op
from gpuemu_core.oracle.budget import long_sum
from gpuemu_core.oracle.judge import judge, tolerance_for
from gpuemu_core.oracle.precision import output_only
from gpuemu_core.oracle.values import judge_values
from gpuemu_core.plugin.adapter import Adapter
from gpuemu_core.run.tolerances import calibrated, with_tolerances

_CONFIRMING_ROUNDS = 4
_UNSEEN = {
    output_only.name: (
        "only the output was seen, and it passes only with a budget widened for half-precision steps, which can "
        "hide a truncating cast or a wrong constant; give precision float32 if the kernel computes in that"
    ),
    long_sum.name: (
        "only the output was seen, and it passes only with a budget widened for a long serial sum, which can "
        "hide a dropped term that a float64 replay would show"
    ),
}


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
    return judge_output(op, values, Observation(observed), adapter)


def judge_output(op: Op, inputs: Mapping[str, Any], seen: Observation, adapter: Adapter) -> Verdict:
    """The judge's verdict. If it passes only because the kernel could not be seen, it says so."""
    verdict = judge(op, inputs, seen, adapter)
    if not (verdict.ok and _UNSEEN.keys() & verdict.rules):
        return verdict
    # The judge stops probing once a case fits, so a few more probes may show that the room was not needed.
    tight = replace(tolerance_for(op, inputs), quick=_CONFIRMING_ROUNDS, sums_drift=False)
    as_if_seen = judge_values(op, inputs, replace(seen, device=DeviceRecord(narrowings=())), adapter, tight)
    if as_if_seen.ok:
        return replace(verdict, rules=as_if_seen.rules)
    note = next(note for name, note in _UNSEEN.items() if name in verdict.rules)
    return replace(verdict, message=note).warning(note)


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
