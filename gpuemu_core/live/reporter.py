"""Telling what became of one kernel's checks: in its counts, the log and the store."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpuemu_core.base.errors import BrokenReference, UsageError, one_line
from gpuemu_core.live import config, records
from gpuemu_core.live.checks import QUEUE_FULL, Check, Finding, Misfit
from gpuemu_core.live.contracts import Request, definition_of, name_of
from gpuemu_core.live.log import LOG
from gpuemu_core.live.log_lines import CALLED, REPLAY
from gpuemu_core.live.observer import Observer
from gpuemu_core.live.op_calls import OpContract
from gpuemu_core.live.privacy import described, places, without_values
from gpuemu_core.live.reference_calls import ReferenceContract
from gpuemu_core.live.sampler import Sampler
from gpuemu_core.live.saved.calls import Saving, completed
from gpuemu_core.live.saved.remembering import Remembered
from gpuemu_core.live.seen_shapes import SEEN
from gpuemu_core.live.tallies import tally_for
from gpuemu_core.live.worker import Cancelled
from gpuemu_core.model.registration import registration_of
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.plugin.hooks import hook
from gpuemu_core.plugin.live import Mode, Unchecked
from gpuemu_core.plugin.saving import Unsaved

_CALLS: weakref.WeakKeyDictionary[Check, Remembered] = weakref.WeakKeyDictionary()


class Reporter:
    def __init__(self, kernel: Any, request: Request) -> None:
        self.request, self.config = request, config.current()
        self.public: Any = kernel  # what the decorator returned
        self.mode: Mode = self.config.mode or request.mode
        self.name, self.module = request.name or name_of(kernel), str(getattr(kernel, "__module__", ""))
        self.tally = tally_for(self.name, self.module, definition_of(kernel))
        rate = request.sample_rate if self.config.sample_rate is None else self.config.sample_rate
        self.sampler = Sampler(rate, self.config.time_budget)
        self.explain: Callable[[Finding, Check], Verdict] | None = None  # adds to a failure
        # For a check of its own kind: the failed call as data. It may raise Unsaved.
        self.saving: Callable[[Finding, Check], Saving] | None = None
        self.signatures: dict[str, None] = {}  # of the calls that were judged without an op
        self.last_bytes = 0
        self.left_to_others: set[str] = set()  # reasons to skip a call that another site judges in its name

    def report(self, finding: Finding, check: Check, *, is_private: bool) -> tuple[Verdict, list[str]]:
        """Stores a failure. Returns it as it may be kept and logged, and the lines that follow its message."""
        shown = without_values(finding.verdict, check.forms) if is_private else finding.verdict
        notes = [*shown.diagnosis, CALLED + records.describe_call(check.forms, check.scalars)]
        notes += filter(None, [shown.details.get("operation")])
        notes += [f"it would pass as {other}" for other in filter(None, [shown.details.get("passes_as")])]
        return replace(shown, comparison=None), notes + self._store(finding, check)

    def note_shapes(self, finding: Finding, check: Check) -> None:
        try:
            if self.config.shapes:
                SEEN.note(self.name, lambda: self._target, finding.op, check)
        except Exception as error:  # noqa: BLE001 - the verdict stands
            self.tally.log_once(logging.INFO, "shapes", f"shapes cannot be recorded: {described(error)}")

    def skip_reason(self, error: BaseException) -> str:
        """Logs it too."""
        if isinstance(error, Cancelled):
            return "exiting"
        if isinstance(error, Unchecked):
            detail = f": {error.detail}" if isinstance(error, Misfit) else ""
            level = logging.WARNING if detail or str(error) == QUEUE_FULL else logging.INFO
            self.tally.log_once(level, str(error), f"calls of {self.name} go unchecked: {error}{detail}")
            return str(error)
        is_reference = isinstance(error, BrokenReference)
        reason = "reference failed" if is_reference else "error in gpuemu"
        text = f"{self.name} could not be checked: " * (not is_reference) + described(error)
        self.tally.log_once(logging.WARNING, reason, text, error)
        return reason

    def remember(
        self,
        check: Check,
        kernel: Any,
        contract: OpContract | ReferenceContract,
        arguments: tuple[Sequence[Any], Mapping[str, Any]],
        observer: Observer,
    ) -> None:
        if self.saving is None:
            with contextlib.suppress(Exception):  # The check stands, and its log line says what is lost.
                _CALLS[check] = Remembered(kernel, contract, arguments, observer, self.config.snapshots)

    @property
    def _target(self) -> str | None:
        return self.request.target or records.spell_kernel(self.public, self.module, self.name)

    def _saved(self, finding: Finding, check: Check) -> Saving | str | None:
        """Or why the call cannot be made again; or None if the kernel's name is enough for that."""
        has_op = self.request.op_target or (self.request.op_target is None and registration_of(self.public))
        is_a_target = bool(self._target and has_op and not self.request.sources)
        is_a_target = is_a_target and records.is_flat(self.public, finding, check)
        try:
            if self.saving is None and check not in _CALLS:
                raise Unsaved("its arguments could not be kept")
            saving = (
                self.saving(finding, check) if self.saving else _CALLS.pop(check).save(finding, self.request)
            )
            return completed(saving, finding, is_a_target)
        except (Unsaved, Unchecked) as refusal:
            reason = str(refusal)
        except Exception as error:  # noqa: BLE001 - the failure is still stored
            reason = f"saving it raised {described(error)}"
            LOG.debug("gpuemu: where that came from:\n%s", places(error))
        return None if is_a_target else reason

    def _store(self, finding: Finding, check: Check) -> list[str]:
        stored, identity = self.tally.records, records.identity_of(finding, check.forms, check.scalars)
        if identity in stored:
            return stored[identity]
        if len(stored) >= records.MOST_PER_KERNEL:
            earlier = next((notes for notes in stored.values() if notes and REPLAY in notes[0]), [])
            return ["only its first failures are stored", *earlier]
        stored[identity] = []
        try:
            path, note = records.store_failure(
                finding,
                check.forms,
                check.scalars,
                name=self.name,
                target=self._target,
                op_target=self.request.op_target,
                snapshot_bytes=self.config.snapshots,
                saving=self._saved(finding, check),
            )
        except Exception as error:  # noqa: BLE001 - the failure itself is still reported
            text = one_line(error) if isinstance(error, OSError | UsageError) else described(error)
            self.tally.log_once(logging.WARNING, "store", f"failures cannot be stored: {text}", error)
            return []
        try:
            hook().gpuemu_live_failure(path=path)
        except Exception as error:  # noqa: BLE001 - likewise
            self.tally.log_once(
                logging.WARNING, "hook", f"a plugin could not take a failure: {one_line(error)}"
            )
        stored[identity].append(note)
        return stored[identity]
