"""The judge. Every source of cases ends here, and adds no rule of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import BrokenReference, Undefined
from gpuemu_core.model.binding import bind_sizes, case_dtypes
from gpuemu_core.model.observation import Observation
from gpuemu_core.model.op import Op
from gpuemu_core.model.verdict import Verdict, failed, inconclusive
from gpuemu_core.oracle.agreement import Emulation, agreement
from gpuemu_core.oracle.caveats import Caveats, Judged, reviewed
from gpuemu_core.oracle.compare import Tolerance
from gpuemu_core.oracle.conduct import left_undone, misconduct, recorded
from gpuemu_core.oracle.form import wrong_dtype
from gpuemu_core.oracle.values import judge_values
from gpuemu_core.oracle.wide_sums import wide_sum
from gpuemu_core.plugin.adapter import Adapter

VALUE_KINDS = ("mismatch", "non_finite", "gradient")
# A result shows its smallest failure, and the diagnosis of so few elements costs little.
_SMALL = 2**14
_NO_CAVEATS = Caveats()


def judge(
    op: Op,
    inputs: Mapping[str, Any],
    observation: Observation,
    adapter: Adapter,
    tolerance: Tolerance | None = None,
    *,
    check_dtypes: bool = True,
    caveats: Caveats = _NO_CAVEATS,
) -> Verdict:
    """`inputs` are the arguments before the call, by name. `adapter` runs the reference."""
    if (verdict := recorded(observation)) is not None:
        return verdict.warning(*op.notes, *observation.device.warnings)

    def results(op: Op, seen: Observation, check_dtypes: bool = False) -> Verdict:
        is_brief = caveats.is_brief and sum(output.size for output in seen.outputs) > _SMALL
        allowed = tolerance or tolerance_for(op, inputs)
        allowed = replace(allowed, is_live=caveats.is_live, is_brief=is_brief, gauges=caveats.gauges)
        return _results(op, inputs, seen, adapter, allowed, check_dtypes, caveats.emulation)

    def on_other_inputs(others: Mapping[str, Any]) -> Verdict:
        allowed = replace(tolerance or tolerance_for(op, inputs), gauges=caveats.gauges)
        return _results(op, others, observation, adapter, allowed, False)

    if (verdict := misconduct(op, observation)) is None:
        verdict = results(op, observation, check_dtypes)
    verdict = reviewed(Judged(op, inputs, observation, adapter, caveats, verdict, results, on_other_inputs))
    if verdict.ok and (undone := left_undone(observation)) is not None:
        verdict = undone
    if verdict.ok:
        verdict = _with_narrow_sums(verdict, observation)
    elif verdict.kind in (*VALUE_KINDS, "shape", "invariant"):
        verdict = _with_convention(op, inputs, observation, adapter, verdict)
    return verdict.warning(*op.notes, *observation.device.warnings)


def tolerance_for(op: Op, inputs: Mapping[str, Any]) -> Tolerance:
    dtype = next(iter(case_dtypes(op, inputs)), op.dtypes[0])
    return Tolerance(op.atol.get(dtype), op.rtol.get(dtype), *op.scales.get(dtype, ()))


def _results(
    op: Op,
    inputs: Mapping[str, Any],
    observation: Observation,
    adapter: Adapter,
    tolerance: Tolerance,
    check_dtypes: bool,
    emulation: Emulation | None = None,
) -> Verdict:
    bind_sizes(op, inputs)  # Inputs that do not fit are the caller's fault, and come first.
    if len(observation.outputs) < len(op.outputs):
        return failed("shape", f"the kernel returned {len(observation.outputs)} of {len(op.outputs)} outputs")
    try:
        if emulation is not None:
            return agreement(
                [param.name for param in op.outputs], list(inputs.values()), observation, emulation
            )
        wide = wide_sum.apply(op, inputs, observation.outputs, adapter) if check_dtypes else []
        declared = _as_declared(op, inputs, observation, wide)
        if check_dtypes and (verdict := wrong_dtype(op, inputs, declared.outputs, adapter)) is not None:
            return verdict
        verdict = judge_values(op, inputs, declared, adapter, tolerance)
        if not wide or verdict.status == "fail":
            return verdict
        half = declared.outputs[wide[0]].dtype.name
        if any(
            (np.nan_to_num(np.abs(observation.outputs[at]), posinf=0) > dtypes.largest(half)).any()
            for at in wide
        ):
            # Beyond its range, half would take any value for right.
            whole = replace(observation, gradients={})
            beyond = judge_values(
                op.changed(precision=op.precision or half), inputs, whole, adapter, tolerance
            )
            verdict = beyond if beyond.kind == "mismatch" else verdict
        return verdict if verdict.status == "fail" else verdict.needing(wide_sum.name)
    except Undefined as reason:
        return inconclusive(str(reason))
    except BrokenReference:
        if not (empty := [name for name, x in inputs.items() if isinstance(x, np.ndarray) and not x.size]):
            raise
        return inconclusive(f"{empty[0]} is empty, and the reference has no answer for that")


def _as_declared(op: Op, inputs: Mapping[str, Any], seen: Observation, wide: Sequence[int]) -> Observation:
    """With these outputs cast to the case's dtype."""
    if not wide:
        return seen
    half = dtypes.to_numpy(case_dtypes(op, inputs)[0])
    with np.errstate(all="ignore"):
        return replace(
            seen, outputs=[x.astype(half) if at in wide else x for at, x in enumerate(seen.outputs)]
        )


def _with_narrow_sums(verdict: Verdict, observation: Observation) -> Verdict:
    """A sum in half precision that is within budget here may not be at another size."""
    steps = [step for step in observation.device.narrowings or () if step.role == "accumulator"]
    places = list(dict.fromkeys(f"{PurePath(step.file).name}:{step.line}" for step in steps))
    if not places:
        return verdict
    return verdict.warning(f"the kernel sums in less than float32 at {', '.join(places)}").noting(
        narrow_sums=places
    )


def _with_convention(
    op: Op, inputs: Mapping[str, Any], observation: Observation, adapter: Adapter, verdict: Verdict
) -> Verdict:
    """Name another library's convention if the output is right under it."""
    for alternative in op.builtin.alternatives if op.builtin else ():
        if not alternative.keys() <= op.omitted:
            continue  # The kernel was told which convention to follow.
        other, quick = (
            op.with_conventions(alternative),
            replace(tolerance_for(op, inputs), quick=1, is_brief=True),
        )
        with contextlib.suppress(BrokenReference):
            if _results(other, {**inputs, **alternative}, observation, adapter, quick, check_dtypes=False).ok:
                return verdict.noting(passes_as=other.spelling)
    return verdict
