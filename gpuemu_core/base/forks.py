"""A copy of a warm process, which starts in milliseconds, under limits on time and memory."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from gpuemu_core.base.children import Ended, end_with_parent
from gpuemu_core.base.pauses import running_time

_POLL = 0.02
_EXIT_SECONDS = 1.0  # for a process that has closed its pipe


class Fork:
    """`main` gets its end of a pipe for bytes. The copy leads a group, which `close` ends."""

    def __init__(self, main: Callable[[Connection], None]) -> None:
        self._pipe, theirs = Pipe()
        self.peak = 0  # bytes
        self._status: int | None = None
        sys.stdout.flush()
        self._pid = os.fork()
        if not self._pid:
            try:
                os.setsid()
                end_with_parent()
                self._pipe.close()
                main(theirs)
                os._exit(0)
            except BaseException:  # noqa: BLE001 - nothing may return into the parent's code
                traceback.print_exc()
            finally:
                os._exit(1)
        theirs.close()

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # `receive` says how it ended.
            self._pipe.send_bytes(message)

    def receive(self, seconds: float, memory: int) -> bytes:
        """Raises `Ended` if no message comes in time, and MemoryError once it has held too many bytes."""
        deadline = running_time() + seconds
        while True:
            # Asked first, so that a message which was sent just before the end still counts.
            has_ended = self._has_ended()
            is_ready = self._pipe.poll(_POLL)
            if self._measured() > memory:
                raise MemoryError(f"it took more than {memory / 2**30:.3g} GB of memory")
            if is_ready:
                with contextlib.suppress(EOFError, OSError):
                    return self._pipe.recv_bytes()
                deadline = min(deadline, running_time() + _EXIT_SECONDS)
                time.sleep(_POLL)
            if has_ended or running_time() > deadline:
                raise Ended(self._status)

    def close(self) -> None:
        for kill in (os.killpg, os.kill) if self._status is None else (os.killpg,):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(self._pid, signal.SIGKILL)
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        self._pipe.close()

    def _has_ended(self) -> bool:
        if self._status is None and (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status is not None

    def _measured(self) -> int:
        with contextlib.suppress(OSError):
            if found := re.search(rb"VmHWM:\s*(\d+)", Path(f"/proc/{self._pid}/status").read_bytes()):
                self.peak = max(self.peak, int(found[1]) << 10)
        return self.peak
