"""Somewhere to judge one candidate after another, none of which can touch the next."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable
from typing import Any

import msgspec

from gpuemu_core.base.audience import Audience
from gpuemu_core.base.children import Ended, Server
from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.showing import IMPORT, KERNEL, REFERENCE
from gpuemu_core.candidates.tasks import Report, Task
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.explanation import Inquiry, Traced
from gpuemu_core.store.failures import Record, Store


class Bench:
    """Use it from one thread, which must outlive it. `heartbeat` raises to abandon a wait."""

    def __init__(
        self, store: Store, heartbeat: Callable[[], None] = lambda: None, audience: Audience | None = None
    ) -> None:
        self._store, self._heartbeat, self._audience = store, heartbeat, audience
        self._process: Server | None = None
        self._cleanup, self._scratch = contextlib.ExitStack(), ""

    def __enter__(self) -> Bench:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def judge(self, task: Task) -> Report:
        """Raises UsageError if the problem is at fault, or an extra is missing."""
        return msgspec.convert(self._ask(task, None), Report)

    def replay(self, task: Task, record: Record) -> tuple[Header, CaseResult]:
        reply = self._ask(task, str(record.path))
        if "case" not in reply:
            raise UsageError(f"{task.candidate.name} is now {reply['verdict']}: {reply['reason']}")
        return Header.from_json(reply["header"]), CaseResult.from_json(reply["case"])

    def inquire(self, task: Task, record: Record) -> Inquiry | None:
        """None if the stored case does not fail, or cannot be traced."""
        reply = self._ask(task, str(record.path), explain=True)
        if "traced" not in reply:
            return None
        found, shrunk = map(CaseResult.from_json, reply["cases"])
        traced = msgspec.convert(reply["traced"], Traced)
        return Inquiry(Header.from_json(reply["header"]), found, shrunk, reply["passing"], traced)

    def close(self) -> None:
        self._cleanup.close()
        self._process = None

    def _ask(self, task: Task, replay: str | None, *, explain: bool = False) -> Any:
        if self._process is None:
            scratch = tempfile.TemporaryDirectory(prefix="gpuemu-judge-", ignore_cleanup_errors=True)
            self._scratch = self._cleanup.enter_context(scratch)
            self._process = self._cleanup.enter_context(
                Server("gpuemu_core.candidates.worker", self._heartbeat, audience=self._audience)
            )
        try:
            return self._process.ask(
                {
                    "task": msgspec.to_builtins(task),
                    "store": str(self._store.root),
                    "replay": replay,
                    "explain": explain,
                    "scratch": self._scratch,
                    "wish": self._audience and self._audience.wish(IMPORT, KERNEL, REFERENCE),
                }
            )
        except UsageError:
            raise
        except BaseException as error:
            self.close()
            if not isinstance(error, Ended):
                raise
            return msgspec.to_builtins(
                Report(verdict="unjudged", cause="error", reason=f"gpuemu's worker {error}")
            )
