"""Replaying a stored failure."""

from __future__ import annotations

import contextlib
import difflib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpuemu_core.base.audience import Audience
from gpuemu_core.base.errors import EXIT_FAULT, EXIT_PASSED, EXIT_UNJUDGED, UsageError
from gpuemu_core.base.showing import KERNEL, REFERENCE, quietly
from gpuemu_core.candidates.tasks import ORIGIN as JUDGED
from gpuemu_core.exchange.replay import judge_again
from gpuemu_core.fuzz.first_call import ON_FIRST_CALL, first_turn
from gpuemu_core.fuzz.isolation import Worker
from gpuemu_core.model.cases import EXTERNAL, CaseResult, Header
from gpuemu_core.model.options import Job, Options
from gpuemu_core.model.results import JSON_FORMAT
from gpuemu_core.model.saved import Saved, parse
from gpuemu_core.model.seeds import format_seed, parse_seed
from gpuemu_core.model.verdict import inconclusive
from gpuemu_core.ops import find_op
from gpuemu_core.oracle.compare import rejudge
from gpuemu_core.plugin.ci import Lane
from gpuemu_core.rerun.asking import rerun
from gpuemu_core.run.subject import NO_OP
from gpuemu_core.store.failures import (
    INPUT,
    SUFFIX,
    Record,
    Store,
    read_record,
    read_snapshot,
    stored_comparison,
    with_prefix,
)

_LIVE_RECORDS = 8


@dataclass(frozen=True)
class Replay:
    header: Header
    case: CaseResult
    reran: bool  # False if the stored output was judged instead
    note: str

    @property
    def exit_status(self) -> int:
        return {"pass": EXIT_PASSED, "fail": EXIT_FAULT}.get(self.case.status, EXIT_UNJUDGED)

    def __str__(self) -> str:
        return f"{replace(self.case, replay=None)}\n{self.note}"

    def to_json(self) -> dict[str, Any]:
        outcome = {"ok": self.case.status == "pass", "reran": self.reran, "note": self.note}
        return {"format": JSON_FORMAT, **self.header.to_json(), **self.case.to_json(), **outcome}


def find_records(store: Store, given: str, kernel: str | None = None) -> list[Record]:
    """The failures with this seed, newest first, or the one in this file. Empty only if `kernel` is given."""
    if given.endswith(SUFFIX):
        return [read_record(Path(given))]
    seed = parse_seed(given)
    listing = store.listing(seed)
    own = [
        record for record in listing.records if kernel in (None, record.header.kernel, record.header.target)
    ]
    if own or (kernel and not listing.damaged):
        return own or listing.records
    for problem in listing.damaged.values():
        raise UsageError(problem)
    stored = [path.name.partition("-")[0] for path in store.paths()]
    near = difflib.get_close_matches(format_seed(seed), stored, n=1, cutoff=0.75)
    near = near or [each for each in stored if each.startswith(f"0x{seed:x}")]
    advice = f"did you mean {near[0]}?" if near else "`gpuemu failures` lists them; --kernel runs any seed"
    raise UsageError(f"no failure with seed {format_seed(seed)} in {store.folder}; {advice}")


def job_for(
    record: Record, kernel: str | None = None, op: str | None = None, device: str | None = None
) -> Job:
    """Raises UsageError if the record does not say how to load its kernel and op."""
    header = record.header
    if record.origin == JUDGED:
        raise UsageError(
            f"{header.kernel} was judged as a candidate; only `gpuemu reproduce` runs that case again"
        )
    target = header.target if kernel in (None, header.kernel) else kernel
    if target is None:
        raise UsageError(f"{header.kernel} is not at the top level of a file; name it with --kernel")
    if op is None and header.op_target == "":
        raise UsageError(f"its op {header.op!r} is not at the top level of a file; name it with --op")
    # Failures from a GPU should replay on a laptop too.
    usual = "auto" if header.device in ("cuda", EXTERNAL) else header.device
    framework = None if header.framework == EXTERNAL else header.framework
    options = Options.parse({**header.options, "framework": framework, "device": device or usual})
    return Job(target, op or header.op_target, options)


def open_record(
    worker: Worker, record: Record, kernel: str | None, op: str | None, device: str | None
) -> Header:
    """Another kernel that brings no op of its own is judged by the op of the one that failed."""
    job, header = job_for(record, kernel, op, device), record.header
    shown = [first_turn(record.case.dtype, record.case.shapes)] * _is_of_first_call(record)
    try:
        return worker.open(job, shown)
    except UsageError as error:
        builtin = find_op(header.op.partition("(")[0])
        inherited = header.op if builtin and builtin.signature == header.signature else header.target
        if NO_OP not in str(error) or inherited in (None, job.target):
            raise
        return worker.open(replace(job, op=inherited), shown)


def _is_of_first_call(record: Record) -> bool:
    return record.case.message.startswith(ON_FIRST_CALL)


def reproduce(
    worker: Worker,
    record: Record,
    kernel: str | None = None,
    op: str | None = None,
    device: str | None = None,
) -> Replay:
    if record.header.device == EXTERNAL and kernel in (None, record.header.kernel):
        with quietly():
            return Replay(record.header, *judge_again(record, op))
    arrays = read_snapshot(record)
    if record.origin == JUDGED:
        is_its_own = kernel in (record.header.kernel, record.header.target)
        return _of_candidate(record, arrays, None if is_its_own else kernel, worker.audience)
    saved = saved_call(record, kernel, op)
    if saved is not None and not saved.has_campaign:
        return _of_saved_call(record, arrays, device, worker.audience)
    replay = _of_campaign(worker, record, arrays, kernel, op, device)
    if saved is not None and (replay.case.status == "inconclusive" or not replay.reran):
        # The fault may lie in something that only the failing process had.
        other = _of_saved_call(record, arrays, device, worker.audience)
        return other if other.reran and other.case.status == "fail" else replay
    if replay.reran:
        _show_generated(worker, record, replay.case)
    return replay


def _of_campaign(
    worker: Worker,
    record: Record,
    arrays: dict[str, Any],
    kernel: str | None,
    op: str | None,
    device: str | None,
) -> Replay:
    try:
        header = open_record(worker, record, kernel, op, device)
    except UsageError as error:
        if (
            device is not None
            or op is not None
            or kernel not in (None, record.header.kernel, record.header.target)
        ):
            raise
        return _from_store(record, arrays, str(error))
    turns = (REFERENCE,) if _is_of_first_call(record) else (KERNEL, REFERENCE)
    case = worker.replay(str(record.path), turns if with_prefix(arrays, INPUT) else ())
    if case.stored is None:
        case = replace(case, stored=str(record.path), replay=record.case.replay)
    where = f"{header.kernel}, {header.place}"
    if not with_prefix(arrays, INPUT):
        advice = "the record holds no values, which GPUEMU_SNAPSHOTS would keep"
        note = f"Not reproduced on generated values ({where}); {advice}"
        if case.status == "fail":
            note = f"Reproduced on generated values, stored under this seed ({where})"
    elif case.status == "fail":
        note = f"{'Reproduced' if case.kind == record.case.kind else 'Still fails, differently'} ({where})"
    elif _is_unchanged(record, header) and header.device != record.header.device and device is None:
        return _from_store(record, arrays, f"it does not fail {header.place}, and its file is unchanged")
    elif (case := doubted(record, header, case)).status == "pass":
        caveat = "; its file is unchanged, so the fault lay elsewhere or needs earlier calls"
        note = f"This case now passes ({where}){caveat * _is_unchanged(record, header)}"
    else:
        note = f"This case is now {case.status}, so it is not known to be fixed ({where})"
    return Replay(header, doubted(record, header, case), True, note)


def _show_generated(worker: Worker, record: Record, case: CaseResult) -> None:
    """A record without values is tried on many. The audience sees those that failed, or else the first."""
    if worker.audience and worker.holding and worker.audience.wants_a_look():
        held = worker.holding / Path(str(case.stored)).name
        worker.replay(str(held if held.exists() else record.path), (KERNEL, REFERENCE))


def saved_call(record: Record, kernel: str | None, op: str | None) -> Saved | None:
    """None if it has none, or another kernel or op is asked for."""
    is_its_own = op is None and kernel in (None, record.header.kernel, record.header.target)
    return parse(record.call, record.path) if record.call is not None and is_its_own else None


def _of_saved_call(
    record: Record, arrays: dict[str, Any], device: str | None, audience: Audience | None
) -> Replay:
    again = rerun(record, device, audience)
    if again.case.status == "inconclusive" and not again.has_changed:
        stored = _from_store(record, arrays, "")
        if stored.case.status == "fail":
            note = f"{again.note}. This is its stored output from {record.header.place}"
            return replace(stored, note=note)
    return Replay(again.header, again.case, again.reran, again.note)


def _of_candidate(
    record: Record, arrays: dict[str, Any], other: str | None, audience: Audience | None
) -> Replay:
    from gpuemu_core.candidates.replay import run_again  # Every command imports this module.

    try:
        header, case = run_again(record, other, audience)
    except UsageError as error:
        if other is not None:
            raise
        return _from_store(record, arrays, str(error))
    if case.status == "pass" and header.source_hash == record.header.source_hash:
        case = unjudged(
            case, "it passes by itself, though its file is unchanged: the fault needs earlier calls"
        )
    words = {"fail": "Reproduced" if case.kind == record.case.kind else "Still fails, differently"}
    note = {**words, "pass": "This case now passes"}.get(case.status, "It is not known to be fixed")
    return Replay(header, case, True, f"{note} ({header.kernel}, {header.place})")


def doubted(record: Record, header: Header, case: CaseResult) -> CaseResult:
    """A replay's result. With the kernel unchanged, a pass is no fix if it lacks what the failure had."""
    if case.status != "pass" or not _is_unchanged(record, header):
        return case
    if record.header.device not in (header.device, EXTERNAL):
        why = f"it failed on {record.header.place}, and passes on {header.place}"
    elif record.origin == "live" or not with_prefix(read_snapshot(record), INPUT):
        why = "it failed in a live call, and passes here"
    else:
        return case
    return unjudged(case, f"{why}, though the kernel's file is unchanged")


def unjudged(case: CaseResult, reason: str) -> CaseResult:
    return replace(case, status="inconclusive", verdict=inconclusive(reason))


def _is_unchanged(record: Record, header: Header) -> bool:
    return (header.kernel, header.source_hash) == (record.header.kernel, record.header.source_hash)


def search_live_shapes(worker: Lane, store: Store) -> list[CaseResult]:
    """Failures of the worker's open kernel at the shapes on which it was lately wrong in live code."""
    records = [
        r for r in store.listing().records if r.origin == "live" and r.header.target == worker.header.target
    ]
    found = []
    for record in records[:_LIVE_RECORDS]:
        # A record from another op or an older signature says nothing about this campaign.
        with contextlib.suppress(UsageError):
            found.append(worker.replay(str(record.path)))
    return [case for case in found if case.status == "fail"]


def _from_store(record: Record, arrays: dict[str, Any], reason: str) -> Replay:
    """A stored output can show that a failure stands. It cannot show a fix, since the kernel did not run."""
    stored = record.case.verdict
    comparison = stored_comparison(record, arrays)
    if comparison is None or (again := rejudge(comparison)).status != "fail":
        case = unjudged(record.case, f"it failed with {stored.kind}: {stored.message}")
        note = f"The kernel was not run ({reason}), and no stored output shows the failure"
        return Replay(record.header, case, False, note)
    verdict = replace(stored, score=again.score, wrong=again.wrong, worst=again.worst)
    note = f"The kernel was not run ({reason}); this is its stored output from {record.header.place}"
    return Replay(record.header, replace(record.case, verdict=verdict), False, note)
