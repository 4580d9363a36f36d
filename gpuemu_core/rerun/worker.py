"""The process in which a saved call is made again. asking.py starts it."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpuemu_core.adapters import adapter_for
from gpuemu_core.base.children import serve
from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.showing import KERNEL, attend, own_turn, quietly
from gpuemu_core.base.workers import settle_in
from gpuemu_core.model import saved as data
from gpuemu_core.model.cases import CaseResult
from gpuemu_core.model.options import DEFAULT_ARCH, Options
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.rerun.cutting import graph_of
from gpuemu_core.rerun.running import Runner
from gpuemu_core.rerun.search import Search
from gpuemu_core.rerun.shrinking import Draft, Shrinker
from gpuemu_core.rerun.writing import render_test
from gpuemu_core.store.failures import Record, read_record


def handle(request: Mapping[str, Any], note: Callable[[Any], None]) -> dict[str, Any]:
    """Its notes say whether the kernel is running, on what, and how many attempts at shrinking have begun."""
    attend(request.get("wish"))
    with quietly():
        return _answer(request, note)


def _answer(request: Mapping[str, Any], note: Callable[[Any], None]) -> dict[str, Any]:
    record = read_record(Path(request["path"]))
    saved = data.parse(record.call or "", record.path)
    adapter = adapter_for(saved.framework)
    # Failures from a GPU should replay on a laptop too.
    usual = "auto" if record.header.device == "cuda" else record.header.device
    device = adapter.choose_device(Options.parse({"device": request["device"] or usual}).device)
    if device == "emulated" and saved.framework != "torch":
        raise UsageError(f"only torch has an emulated device, and this call is of {saved.framework}")

    @contextlib.contextmanager
    def watch() -> Iterator[None]:
        note({"is_calling": True})
        try:
            with own_turn(KERNEL):
                yield
        finally:
            note({"is_calling": False})

    runner = Runner(device, watch)
    search = Search(runner, record, saved, lambda *call: note({"tried": call}))
    if "shown" in request:
        search.show(*request["shown"])
        return {}
    outcome = search.outcome()
    if outcome.failure is not None:
        note({"failed": (saved.ways.index(outcome.failure.way), outcome.failure.draw)})
    place = DEFAULT_ARCH if device == "emulated" else adapter.describe_device(device)
    header = replace(record.header, device=device, device_name=place)
    # A snapshot's shapes are those of the rows that were judged.
    whole = {each.name: each.shape for each in saved.inputs if each.name in record.case.shapes}
    case = replace(_case(record, outcome.verdict), shapes={**record.case.shapes, **whole})
    reply = {
        "header": header.to_json(),
        "case": case.to_json(),
        "note": f"{outcome.note} ({header.kernel}, {header.place})",
        "reran": outcome.reran,
        "has_changed": outcome.has_changed,
    }
    if request["attempts"] is None or outcome.failure is None:
        return reply
    shrinker = Shrinker(runner, saved, outcome.failure, request["attempts"], lambda n: note({"attempt": n}))
    draft = shrinker.shrink()
    source, beside = render_test(record, draft, device)
    before, after = graph_of(outcome.failure.way.kernel), graph_of(draft.way.kernel)
    sizes = f", from {len(before.nodes)} operations to {len(after.nodes)}" if before and after else ""
    return reply | {
        "case": _shrunk(record, draft).to_json(),
        "note": f", running {draft.way.what}{sizes}",
        "attempts": shrinker.attempts,
        "source": source,
        "beside": beside and base64.b64encode(beside).decode(),
    }


def _case(record: Record, verdict: Verdict) -> CaseResult:
    return replace(record.case, status=verdict.status, verdict=replace(verdict, comparison=None))


def _shrunk(record: Record, draft: Draft) -> CaseResult:
    shapes = {each.name: each.shape for each in draft.saved.inputs}
    return replace(_case(record, draft.finding.verdict), shapes=shapes, sizes={}, scalars={}, layouts={})


if __name__ == "__main__":
    settle_in()
    serve(handle)
