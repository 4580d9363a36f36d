"""Having a saved call made in a process of its own, which a wrong kernel may take down."""

from __future__ import annotations

import base64
import math
from dataclasses import dataclass, replace
from typing import Any

from gpuemu_core.base.children import Ended, Server
from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.workers import LONGEST_COMPILE
from gpuemu_core.fuzz.shrinking import MAX_ATTEMPTS, Shrunk
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.verdict import failed
from gpuemu_core.store.failures import Record


@dataclass(frozen=True)
class Rerun:
    header: Header
    case: CaseResult
    note: str
    reran: bool = True
    has_changed: bool = False  # Its code is no longer what it was.


def rerun(record: Record, device: str | None) -> Rerun:
    return _rerun(_ask(record, device, None))


def shrink_saved_call(record: Record, device: str | None) -> tuple[Header, Shrunk | CaseResult]:
    """The call's result, if it no longer fails."""
    reply = _ask(record, device, MAX_ATTEMPTS)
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


def _ask(record: Record, device: str | None, attempts: int | None) -> dict[str, Any]:
    state = {"is_calling": False, "attempt": 0}

    def on_note(note: dict[str, Any]) -> float:
        state.update(note)
        return LONGEST_COMPILE if state["is_calling"] else math.inf

    try:
        with Server("gpuemu_core.rerun.worker") as worker:
            return dict(
                worker.ask({"path": str(record.path), "device": device, "attempts": attempts}, on_note)
            )
    except Ended as ended:
        if state["attempt"]:  # The search is the same each time, so it can be stopped one step short.
            return _ask(record, device, state["attempt"] - 1)
        if not state["is_calling"]:
            raise UsageError(f"the worker {ended} outside the kernel, perhaps in the reference") from None
        verdict = failed("timeout" if ended.status is None else "crash", f"its process {ended}")
    case = replace(record.case, verdict=verdict)
    return {"header": record.header.to_json(), "case": case.to_json(), "note": "Still fails, differently"}
