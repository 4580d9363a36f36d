"""Having a saved call made in a process of its own, which a wrong kernel may take down."""

from __future__ import annotations

import base64
import contextlib
import math
from dataclasses import dataclass, field, replace
from typing import Any

from gpuemu_core.base.audience import Audience
from gpuemu_core.base.children import Ended, Server
from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.showing import IMPORT, KERNEL, REFERENCE
from gpuemu_core.base.workers import LONGEST_COMPILE
from gpuemu_core.fuzz.shrinking import MAX_ATTEMPTS, Shrunk
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.saved import Saved, parse
from gpuemu_core.model.verdict import failed
from gpuemu_core.store.failures import Record

_MODULE = "gpuemu_core.rerun.worker"


@dataclass(frozen=True)
class Rerun:
    header: Header
    case: CaseResult
    note: str
    reran: bool = True
    has_changed: bool = False  # Its code is no longer what it was.


@dataclass
class _Progress:
    """What the worker's notes have said. A call is the number of a way and that of its values."""

    is_calling: bool = False
    attempt: int = 0
    first_tried: list[int] = field(default_factory=list)
    tried: list[int] = field(default_factory=list)
    failed: list[int] = field(default_factory=list)

    def hear(self, note: dict[str, Any]) -> float:
        vars(self).update(note)
        self.first_tried = self.first_tried or self.tried
        return LONGEST_COMPILE if self.is_calling else math.inf

    def worth_showing(self, saved: Saved) -> list[int]:
        """The call that failed or died. A recording has none of the user's code, so it lends only its values."""
        way, draw = self.failed or (self.tried if self.is_calling else self.first_tried)
        return [self.first_tried[0] if saved.ways[way].is_recording else way, draw]


def rerun(record: Record, device: str | None, audience: Audience | None = None) -> Rerun:
    progress = _Progress()
    found = _rerun(_ask(record, device, None, progress, audience))
    if audience and progress.tried and audience.wants_a_look():
        # In a new process, where nothing that the search compiled or cached stands in for the user's code.
        saved = parse(record.call or "", record.path)
        wish = audience.wish(IMPORT, KERNEL, *([] if saved.is_twin else [REFERENCE]))
        request = {"path": str(record.path), "device": device, "shown": progress.worth_showing(saved)}
        with contextlib.suppress(Ended), Server(_MODULE, audience=audience) as worker:
            worker.ask({**request, "wish": wish}, _Progress().hear)
    return found


def shrink_saved_call(record: Record, device: str | None) -> tuple[Header, Shrunk | CaseResult]:
    """The call's result, if it no longer fails."""
    reply = _ask(record, device, MAX_ATTEMPTS, _Progress())
    found = _rerun(reply)
    if "source" in reply:
        beside = reply["beside"] and base64.b64decode(reply["beside"])
        return found.header, Shrunk(found.case, reply["attempts"], reply["source"], beside, found.note)
    if found.case.status == "fail":
        raise UsageError(f"it cannot be shrunk, since {found.case.message}")
    return found.header, found.case


def _rerun(reply: dict[str, Any]) -> Rerun:
    header, case = Header.from_json(reply["header"]), CaseResult.from_json(reply["case"])
    return Rerun(header, case, reply["note"], reply.get("reran", True), reply.get("has_changed", False))


def _ask(
    record: Record,
    device: str | None,
    attempts: int | None,
    progress: _Progress,
    audience: Audience | None = None,
) -> dict[str, Any]:
    request = {"path": str(record.path), "device": device, "attempts": attempts}
    try:
        with Server(_MODULE, audience=audience) as worker:
            wish = audience and audience.wish(is_last=False)
            return dict(worker.ask({**request, "wish": wish}, progress.hear))
    except Ended as ended:
        if progress.attempt:  # The search is the same each time, so it can be stopped one step short.
            return _ask(record, device, progress.attempt - 1, _Progress())
        if not progress.is_calling:
            raise UsageError(f"the worker {ended} outside the kernel, perhaps in the reference") from None
        verdict = failed("timeout" if ended.status is None else "crash", f"its process {ended}")
    case = replace(record.case, verdict=verdict)
    return {"header": record.header.to_json(), "case": case.to_json(), "note": "Still fails, differently"}
