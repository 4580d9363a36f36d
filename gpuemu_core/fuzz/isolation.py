"""Running a campaign in a worker process, so that a crash or a hang costs one case."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import Any

from gpuemu_core.base.errors import UsageError
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.options import Job, patience_after_hang
from gpuemu_core.model.verdict import Verdict, failed
from gpuemu_core.run.exceptions import breaks_the_device
from gpuemu_core.store.failures import Store

# The emulator times its own launches, with a better message; the worker's clock only backs it up.
_EMULATOR_GRACE = 10.0
_STDERR = 2


class WorkerDied(Exception):
    def __init__(self, verdict: Verdict, in_kernel: bool, from_outside: bool = False) -> None:
        super().__init__(verdict.message)
        self.verdict, self.in_kernel, self.from_outside = verdict, in_kernel, from_outside


class Worker:
    """One process at a time, started on demand. Use it from one thread; it can serve many jobs in turn."""

    survives_crashes = True
    header: Header

    def __init__(self, store: Store | None = None) -> None:
        self._store = store or Store()
        self._process: subprocess.Popen[bytes] | None = None
        self._job: Job | None = None
        self._requests = self._replies = -1
        self._unread = b""
        self._slowest, self._has_hung, self._grace = 0.0, False, _EMULATOR_GRACE
        self._call_first = True
        self._first_ended: dict[str, Any] | None = None

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def open(self, job: Job) -> Header:
        self._job, self._slowest, self._has_hung, self._first_ended = job, 0.0, False, None
        self._call_first = True
        self._grace = _EMULATOR_GRACE
        self._load()
        return self.header

    def run(self, index: int) -> CaseResult:
        return self._case("run", index)

    def run_seed(self, seed: int) -> CaseResult:
        return self._case("run_seed", seed)

    def replay(self, path: str) -> CaseResult:
        return self._case("replay", path)

    def ask(self, action: str, argument: Any) -> Any:
        """If the kernel takes the worker down, a new one records that as the case's verdict."""
        ended = None
        deaths = 0
        while True:
            if self._process is None:
                self._load()
            try:
                return self._exchange({"do": action, "argument": argument, "ended": ended})
            except WorkerDied as death:
                deaths += 1
                # A first death that may not be the kernel's doing earns the case a second run.
                if death.in_kernel and (deaths > 1 or not death.from_outside):
                    ended = death.verdict.to_json()
                elif deaths > 1:
                    raise UsageError(
                        f"the worker died outside the kernel, perhaps in the reference: {death}"
                    ) from None

    def close(self) -> None:
        if self._process is None:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        os.close(self._requests)
        os.close(self._replies)
        self._process, self._unread = None, b""

    def _case(self, action: str, argument: Any) -> CaseResult:
        result = CaseResult.from_json(self.ask(action, argument))
        if result.status == "fail":
            self._first_ended = None
        if result.kind == "crash" and breaks_the_device(result.message):
            self.close()
        return result

    def _load(self) -> None:
        assert self._job is not None
        while True:
            if self._process is None:
                self._start()
            request = {"do": "open", "argument": self._job.to_json(), "store": str(self._store.root)}
            first = {"call_first": self._call_first, "ended": self._first_ended}
            try:
                reply = self._exchange({**request, **first}, first_call=True)
            except WorkerDied as death:
                if not death.in_kernel or not self._call_first:
                    raise UsageError(f"loading {self._job.target} killed its process: {death}") from None
                self._call_first = False
                self._first_ended = None if death.from_outside else death.verdict.to_json()
            else:
                self.header = Header.from_json(reply)
                self._grace = _EMULATOR_GRACE if self.header.device == "emulated" else 0.0
                return

    def _start(self) -> None:
        theirs_in, self._requests = os.pipe()
        self._replies, theirs_out = os.pipe()
        # Its own group, so that closing it also ends whatever the kernel started. Its prints are not our output.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gpuemu_core.fuzz.worker", str(theirs_in), str(theirs_out)],
            stdin=subprocess.DEVNULL,
            stdout=_STDERR,
            pass_fds=(theirs_in, theirs_out),
            start_new_session=True,
        )
        os.close(theirs_in)
        os.close(theirs_out)

    def _exchange(self, request: Mapping[str, Any], first_call: bool = False) -> Any:
        with contextlib.suppress(BrokenPipeError), open(self._requests, "wb", closefd=False) as pipe:
            pipe.write(json.dumps(request).encode() + b"\n")
        called_at: float | None = None
        while True:
            patience = self._patience(first_call)
            line = self._read_line(None if called_at is None else called_at + patience)
            if not line:
                raise self._death(
                    hung_for=patience if line is None else None, in_kernel=called_at is not None
                )
            message = json.loads(line)
            if "calling" not in message:
                break
            if called_at is not None:
                self._slowest = max(self._slowest, time.monotonic() - called_at)
            called_at = time.monotonic() if message["calling"] else None
        if "refused" in message:
            raise UsageError(message["refused"])
        if "error" in message:
            raise RuntimeError(f"gpuemu's worker failed:\n{message['error']}")
        return message["result"]

    def _patience(self, first_call: bool) -> float:
        assert self._job is not None
        full = self._job.options.timeout + self._grace
        if not self._has_hung or first_call:
            return full
        return patience_after_hang(full, self._slowest)

    def _read_line(self, deadline: float | None) -> bytes | None:
        """Empty if the worker is gone; None if the deadline passed."""
        waiting = select.poll()
        waiting.register(self._replies, select.POLLIN)
        while b"\n" not in self._unread:
            if not waiting.poll(None if deadline is None else max(0.0, deadline - time.monotonic()) * 1000):
                return None
            chunk = os.read(self._replies, 1 << 16)
            if not chunk:
                return b""
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    def _death(self, *, hung_for: float | None, in_kernel: bool) -> WorkerDied:
        assert self._process is not None
        if hung_for is not None:
            self._has_hung = True
            self.close()
            return WorkerDied(
                failed("timeout", f"the kernel did not return within {hung_for:.3g} s"), in_kernel
            )
        status = self._process.wait()
        self.close()
        how = (
            f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        )
        # No kernel sends these to itself: somebody stopped the worker, or the system ran out of memory.
        from_outside = -status in (signal.SIGKILL, signal.SIGTERM)
        return WorkerDied(failed("crash", f"the process {how}"), in_kernel, from_outside)
