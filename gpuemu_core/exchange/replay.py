"""Judging again a failure that came from files or over HTTP."""

from __future__ import annotations

from dataclasses import replace

from gpuemu_core.base.errors import UsageError
from gpuemu_core.exchange import dumps, judging
from gpuemu_core.exchange.external_op import prepare
from gpuemu_core.model.cases import CaseResult
from gpuemu_core.model.options import Options
from gpuemu_core.model.verdict import inconclusive
from gpuemu_core.ops import resolve_op
from gpuemu_core.oracle.compare import rejudge
from gpuemu_core.project.targets import load_op
from gpuemu_core.store import failures
from gpuemu_core.store.failures import Record

_RERUN = "to test a fix, run the program and `gpuemu check` again"


def judge_again(record: Record, op: str | None = None) -> tuple[CaseResult, bool, str]:
    """The case, that no kernel was run, and a note. Only `op`, which the user typed, may be imported."""
    if record.case.kind == "crash":
        return record.case, False, f"The program left no output to judge; {_RERUN}"
    snapshot = failures.read_snapshot(record)
    if op is None and not record.header.op_target:
        comparison = failures.stored_comparison(record, snapshot)
        stored = record.case.verdict
        verdict = inconclusive(f"it failed with {stored.kind}: {stored.message}")
        verdict = rejudge(comparison) if comparison else verdict
        note = f"Compared with the stored reference values; name the op with --op to run it again; {_RERUN}"
        return replace(record.case, status=verdict.status, verdict=verdict), False, note
    chosen = load_op(op) if op else resolve_op(record.header.op_target)
    external = prepare(chosen, Options.parse(record.header.options))
    given = failures.with_prefix(snapshot, failures.INPUT)
    if not given:
        raise UsageError(f"{record.path} holds no inputs")
    inputs = judging.complete_inputs(external.op, given, record.case.scalars)
    outputs = judging.ordered_outputs(
        external.op, failures.with_prefix(snapshot, failures.OUTPUT), record.path
    )
    verdict = dumps.judge_dump(external, inputs, outputs).case.verdict
    note = f"The stored output of {record.header.kernel} was judged again; {_RERUN}"
    return replace(record.case, status=verdict.status, verdict=verdict), False, note
