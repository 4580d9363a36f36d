"""The process in which the command line runs kernels. isolation.py starts it and sends the requests."""

from __future__ import annotations

import contextlib
import gc
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpuemu_core.base.children import Handle, Note, serve
from gpuemu_core.base.copies import obstacle_to_forking, serve_copies, use_one_thread
from gpuemu_core.base.lingering import many_calls
from gpuemu_core.base.showing import attend
from gpuemu_core.base.workers import COMPILER_POLL, LONGEST_COMPILE, is_compiling, settle_in, uncollected
from gpuemu_core.fuzz import explaining, shrinking
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.model.options import Job
from gpuemu_core.model.pace import Patience
from gpuemu_core.model.steps import Step
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.store.failures import Store

ACTIONS = {**shrinking.ACTIONS, explaining.ACTION: explaining.trace_draft}


class _Handler:
    _note: Callable[[int], None]  # tells the parent how many timeouts the running call gets, or 0 as it ends

    def __init__(self) -> None:
        self._campaign: Campaign | None = None
        self._calls = contextlib.ExitStack()
        self._calling_since: float | None = None

    def started(self, campaign: Campaign | None = None) -> Handle:
        """In a new process. A forked one has its parent's campaign, but not its thread."""
        self._lock = threading.Lock()
        if campaign is not None:
            self._campaign, campaign.subject = campaign, replace(campaign.subject, watch=self._watch)
            self._calls.enter_context(many_calls())
        threading.Thread(target=self._excuse_compiling, daemon=True).start()
        return self.handle

    def handle(self, request: Mapping[str, Any], note: Note) -> Any:
        self._note = note
        if request["do"] == "can_fork":
            return obstacle_to_forking() is None
        if request["do"] in ("copy", "wait"):
            assert self._campaign is not None
            self._campaign.warm()
            return serve_copies(request, note, self.started)
        attend(request.get("wish"))
        action, argument = request["do"], request["argument"]
        ended = request["ended"] and Verdict.from_json(request["ended"])
        if action == "open":
            self._calls.close()
            self._campaign = None
            job, store = Job.from_json(argument), Store(Path(request["store"]))
            with uncollected():
                self._campaign = Campaign.load(
                    job, store=store, watch=self._watch, call_first=request["call_first"], first_ended=ended
                )
            self._calls.enter_context(many_calls())
            gc.freeze()  # What has been imported stays, and need not be searched for cycles again and again.
            return self._campaign.header.to_json()
        assert self._campaign is not None
        self._campaign.patience = Patience(**request["patience"])
        self._campaign.store.holding = Path(holding) if (holding := request.get("holding")) else None
        if action in ACTIONS:
            return ACTIONS[action](self._campaign, argument, ended)
        if action == "run":
            return self._campaign.run(Step.from_json(argument), ended).to_json()
        # run_seed or replay
        return getattr(self._campaign, action)(argument, ended).to_json()

    @contextlib.contextmanager
    def _watch(self) -> Iterator[None]:
        self._set_calling(time.monotonic())
        try:
            yield
        finally:
            self._set_calling(None)

    @property
    def _slowness(self) -> int:
        return self._campaign.slowness if self._campaign else 1

    def _set_calling(self, since: float | None) -> None:
        with self._lock:
            self._calling_since = since
            self._note(0 if since is None else self._slowness)

    def _excuse_compiling(self) -> None:
        """Restarts the parent's clock while the kernel waits for a compiler, which is slow but no hang."""
        while True:
            time.sleep(COMPILER_POLL)
            with self._lock:
                since = self._calling_since
                if since is not None and time.monotonic() - since < LONGEST_COMPILE and is_compiling():
                    self._note(self._slowness)


def handler_for(campaign: Campaign) -> Handle:
    """In a copy of the process that made the campaign."""
    settle_in()
    use_one_thread()
    return _Handler().started(campaign)


def main() -> None:
    settle_in()
    serve(_Handler().started())


if __name__ == "__main__":
    main()
