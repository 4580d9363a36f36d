"""Handing another program's outputs to the judge, and storing what fails."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.exchange.arrays import UNNAMED, as_meant, exactly
from gpuemu_core.exchange.check import judge_output
from gpuemu_core.exchange.external_op import ExternalOp
from gpuemu_core.exchange.tasks import Task, arrays_of
from gpuemu_core.model.binding import case_dtypes
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.observation import Observation
from gpuemu_core.model.op import Op
from gpuemu_core.model.results import Result
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.model.signature import CASE_DTYPE, LEADING, is_of_type, leading_rank
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.store import failures
from gpuemu_core.store.failures import Record, Store

ORIGIN = "check"
_TOO_FEW_TO_TELL = 16


@dataclass(frozen=True, repr=False)
class Checked(Result):
    """A program that died half way has not passed, however well its first cases went."""

    missing: int = 0

    @property
    def needed(self) -> int:
        return max(super().needed, self.passed + self.missing)

    def to_json(self, *, every_case: bool = False) -> dict[str, Any]:
        return {**super().to_json(every_case=every_case), "missing": self.missing}


@dataclass(frozen=True)
class Judged:
    case: CaseResult
    recipe: Mapping[str, Any]
    arrays: Mapping[str, np.ndarray]  # as the store names them


def ordered_outputs(op: Op, arrays: Mapping[str, np.ndarray], source: object) -> list[np.ndarray]:
    """By name, with or without `output.` in front. The only output of an op may have any name."""
    named = {name.removeprefix(failures.OUTPUT): values for name, values in arrays.items()}
    names = [param.name for param in op.outputs]
    inputs = {param.name for param in op.inputs} - op.written
    if len(names) == len(named) == 1 and not named.keys() & inputs:
        return list(named.values())
    for name in names:
        if name not in named:
            held = ", ".join(repr(other[:40]) for other in sorted(named)[:8] if other != UNNAMED)
            raise UsageError(f"{source} has no output {name!r}" + f"; it holds {held}" * bool(held))
    return [named[name] for name in names]


def complete_inputs(op: Op, arrays: Mapping[str, np.ndarray], scalars: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument in order, with defaults for what is left out."""
    for what, given, is_array in (("input array", arrays, True), ("scalar", scalars, False)):
        valid = [param.name for param in op.inputs if param.is_array == is_array]
        for name in sorted(given.keys() - set(valid)):
            raise unknown(what, name, valid)
    values = {**scalars, **arrays}
    for param in op.inputs:
        if param.name not in values and not param.optional:
            raise UsageError(f"{op.name} needs its input {param.name!r}: {op.signature}")
        value = values.setdefault(param.name, param.default)
        if param.scalar_type == "float" and value in ("inf", "-inf", "nan"):  # as JSON holds them
            values[param.name] = float(value)
        elif not param.is_array and value is not None and not is_of_type(value, param.scalar_type):
            raise UsageError(f"{param.name} of {op.name} must be of type {param.scalar_type}, not {value!r}")
    return {param.name: values[param.name] for param in op.inputs}


def judge_task(
    external: ExternalOp, task: Task, inputs: Mapping[str, Any], outputs: Sequence[np.ndarray]
) -> Judged:
    follow = case_dtypes(external.op, inputs) or [task.dtype]
    meant = [
        as_meant(values, [n for d in param.dtypes for n in (follow if d == CASE_DTYPE else [d])], param.name)
        for param, values in zip(external.op.outputs, outputs, strict=True)
    ]
    return judge_observed(external, task, inputs, Observation(meant))


def judge_observed(external: ExternalOp, task: Task, inputs: Mapping[str, Any], seen: Observation) -> Judged:
    op = external.op
    verdict = judge_output(op, inputs, seen, external.adapter)
    if seen.outputs and verdict.status == "fail" and "passes_as" not in verdict.details:
        verdict = _with_dtype_hint(external, inputs, seen.outputs, verdict)
    arrays = {
        **{failures.INPUT + name: values for name, values in arrays_of(inputs).items()},
        **{failures.OUTPUT + param.name: each for param, each in zip(op.outputs, seen.outputs, strict=False)},
        **failures.comparison_arrays(verdict.comparison),
    }
    sizes = {**task.sizes, **({} if leading_rank(task.sizes) else {LEADING: []})}
    recipe = {"sizes": sizes, "dtype": task.dtype, "seed": format_seed(task.seed)}
    return Judged(case_result(op, task, verdict), recipe, arrays)


def case_result(op: Op, task: Task, verdict: Verdict) -> CaseResult:
    usual = {param.name: param.default for param in op.inputs if param.optional}
    return CaseResult(
        seed=task.seed,
        status="rejected" if verdict.refused else verdict.status,
        verdict=replace(verdict, comparison=None),
        dtype=task.dtype,
        shapes={name: slot.shape or () for name, slot in task.inputs.items()},
        sizes=task.sizes,
        scalars={name: v for name, v in task.scalars.items() if name not in usual or v != usual[name]},
        values=task.values,
    )


def keep(store: Store, header: Header, judged: Judged) -> CaseResult:
    """Store the case if it failed, or warn that it cannot be."""
    case = judged.case
    if case.status != "fail":
        return case
    try:
        others = set(store.paths(case.seed)) - {store.path_for(header, case.seed)}
        which = f" --kernel {shlex.quote(header.kernel)}" if others else ""
        kept = replace(case, replay=f"gpuemu reproduce {format_seed(case.seed)}{which}")
        path = store.save(Record(header, kept, judged.recipe, origin=ORIGIN), judged.arrays)
    except OSError as error:
        warning = f"failures could not be stored in {store.folder}: {error.strerror}"
        return replace(case, verdict=case.verdict.warning(warning))
    return replace(kept, stored=str(path))


def _with_dtype_hint(
    external: ExternalOp, inputs: Mapping[str, Any], outputs: Sequence[np.ndarray], verdict: Verdict
) -> Verdict:
    """A right kernel's files look wrong if they are wider than the dtype that it ran in."""
    floats = [a for a in (*arrays_of(inputs).values(), *outputs) if dtypes.is_float(a.dtype)]
    for name in ("bfloat16", "float16") if sum(a.size for a in floats) > _TOO_FEW_TO_TELL else ():
        if not external.options.dtypes and all(
            np.unique(a).size > 2 and exactly(a, dtypes.to_numpy(name)) is not None for a in floats
        ):
            return verdict.warning(
                f"every value fits in {name}; if the kernel ran in that, pass --dtype {name}"
            )
    return verdict
