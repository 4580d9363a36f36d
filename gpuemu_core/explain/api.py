"""Explaining a stored failure, whichever source it came from."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

from gpuemu_core.base.errors import UsageError
from gpuemu_core.candidates.tasks import ORIGIN as JUDGED
from gpuemu_core.fuzz.explaining import inquire
from gpuemu_core.fuzz.isolation import Worker
from gpuemu_core.model.cases import EXTERNAL
from gpuemu_core.model.explanation import Causes, Explanation, Inquiry, Picture
from gpuemu_core.reproduce import Replay, open_record, reproduce, saved_call
from gpuemu_core.store import tensors
from gpuemu_core.store.failures import Record, read_record, read_snapshot, stored_comparison

_UNKNOWN = "which line stored it, from what, and the nearest case that passes"


def explain(worker: Worker, record: Record, kernel: str | None, op: str | None) -> Explanation | Replay:
    """The replay, if the case no longer fails."""
    if (inquiry := _inquiry(worker, record, kernel, op)) is not None:
        return _explanation(record, inquiry)
    replay = reproduce(worker, record, kernel, op)
    if replay.case.status != "fail":
        return replay
    if replay.reran and replay.case.stored and Path(replay.case.stored) != record.path:
        # A live failure keeps no values, and the replay has stored some that fail.
        record = read_record(Path(replay.case.stored))
        if (inquiry := _inquiry(worker, record, kernel, op)) is not None:
            return _explanation(record, inquiry)
    why = replay.note
    if replay.reran:
        why = f"it fails on {replay.header.place}, but in no call that gpuemu can trace"
    causes = Causes(unknown=[f"{_UNKNOWN}. {why[0].upper()}{why[1:]}"])
    comparison = stored_comparison(record, read_snapshot(record))
    is_of_picture = comparison is not None and replay.case.verdict.worst == record.case.verdict.worst
    pictures = [Picture("as found" if is_of_picture else "as stored", comparison)] if comparison else []
    return Explanation(replay.header, replace(replay.case, replay=None), causes=causes, pictures=pictures)


def _inquiry(worker: Worker, record: Record, kernel: str | None, op: str | None) -> Inquiry | None:
    """None if the kernel cannot be run here, or does not fail. `reproduce` has the words for those."""
    assert record.path is not None
    header, saved = record.header, saved_call(record, kernel, op)
    is_its_own = kernel in (None, header.kernel, header.target)
    with contextlib.suppress(UsageError):
        if record.origin == JUDGED:
            from gpuemu_core.candidates.replay import inquire_again  # Every command imports this module.

            return inquire_again(record, None if is_its_own else kernel)
        if (header.device != EXTERNAL or not is_its_own) and (saved is None or saved.has_campaign):
            # Only an emulated kernel can be traced, so a GPU's failure is tried there even beside a GPU.
            device = "emulated" if (header.device, header.framework) == ("cuda", "torch") else None
            return inquire(worker.ask, open_record(worker, record, kernel, op, device), record.path)
    return None


def _explanation(record: Record, inquiry: Inquiry) -> Explanation:
    traced, pictures, causes = inquiry.traced, [], inquiry.traced.causes
    was, now = record.case.verdict, inquiry.found.verdict
    is_as_stored = (was.output, repr(was.worst), was.wrong) == (now.output, repr(now.worst), now.wrong)
    moved = record.header.device != inquiry.header.device
    if (stored := stored_comparison(record, read_snapshot(record))) and (is_as_stored or moved):
        title = f"as found on {record.header.place}" if moved else "as found"
        is_alike = was.output == now.output and stored.actual.ndim == len(traced.axes)
        pictures.append(
            Picture(title, stored, traced.axes, causes.tile) if is_alike else Picture(title, stored)
        )
    is_shrunk = inquiry.shrunk.arguments != inquiry.found.arguments
    if traced.arrays and (is_shrunk or moved or not pictures):
        shrunk = stored_comparison(
            replace(record, case=inquiry.shrunk), tensors.decode(traced.arrays, "the worker")
        )
        pictures += (
            [Picture("shrunk" if is_shrunk else "today", shrunk, traced.axes, causes.tile)] if shrunk else []
        )
    if moved:
        doubt = f"whether {record.header.place} went wrong in this way: these steps were not run there"
        causes = replace(causes, unknown=[*causes.unknown, doubt])
    return Explanation(
        inquiry.header,
        inquiry.found,
        inquiry.shrunk,
        ", or with ".join(inquiry.passes) or None,
        causes,
        pictures,
        traced.sources,
    )
