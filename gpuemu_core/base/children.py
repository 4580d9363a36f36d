"""The one way to isolate work in a process: a group of its own, an end with its parent, and how it died."""

from __future__ import annotations

import contextlib
import ctypes
import json
import math
import os
import resource
import select
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Self

from gpuemu_core.base.errors import UsageError

HEARTBEAT = 0.2
_EXIT_SECONDS = 10.0  # for a process that has closed its pipe
_PR_SET_PDEATHSIG = 1
_STDERR = 2


class Ended(Exception):
    """A child gave no reply. `status` is as Popen gives it, or None if the child ran past its deadline."""

    def __init__(self, status: int | None) -> None:
        super().__init__("ran past its deadline" if status is None else ending(status))
        self.status = status


def ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


class Child:
    """A command in a group of its own, so that closing it also ends whatever it started."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self.process = subprocess.Popen(command, start_new_session=True, **options)
        self.pid = self.process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def status(self, wait: float = 0.0) -> int | None:
        try:
            return self.process.wait(wait)
        except subprocess.TimeoutExpired:
            return None

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()


class Server(Child):
    """A module of ours that calls `serve`. What it prints goes to standard error, being no output of ours.

    `heartbeat` is called a few times a second during a wait, and raises to abandon it.
    """

    def __init__(self, module: str, heartbeat: Callable[[], None] = lambda: None) -> None:
        theirs_in, self._requests = os.pipe()
        self._replies, theirs_out = os.pipe()
        self._heartbeat, self._unread = heartbeat, b""
        theirs = (theirs_in, theirs_out)
        command = [sys.executable, "-P", "-m", module, *map(str, theirs)]
        super().__init__(command, stdin=subprocess.DEVNULL, stdout=_STDERR, pass_fds=theirs)
        os.close(theirs_in)
        os.close(theirs_out)

    def ask(self, request: Any, on_note: Callable[[Any], float] = lambda note: math.inf) -> Any:
        """Raises `Ended` if no reply comes. After each note, the next message is due in `on_note(note)` seconds."""
        with contextlib.suppress(BrokenPipeError), open(self._requests, "wb", closefd=False) as pipe:
            pipe.write(json.dumps(request).encode() + b"\n")
        message = self._receive(math.inf)
        while "note" in message:
            message = self._receive(time.monotonic() + on_note(message["note"]))
        if "refused" in message:
            raise UsageError(message["refused"])
        if "error" in message:
            raise RuntimeError(f"gpuemu's worker failed:\n{message['error']}")
        return message["result"]

    def close(self) -> None:
        super().close()
        os.close(self._requests)
        os.close(self._replies)

    def _receive(self, deadline: float) -> Any:
        waiting = select.poll()
        waiting.register(self._replies, select.POLLIN)
        while b"\n" not in self._unread:
            if waiting.poll(1000 * min(HEARTBEAT, max(0.0, deadline - time.monotonic()))):
                if not (chunk := os.read(self._replies, 1 << 16)):
                    raise Ended(self.status(_EXIT_SECONDS))
                self._unread += chunk
            elif self.status() is not None and not waiting.poll(0):
                # Something that it forked holds the pipe.
                raise Ended(self.status())
            elif time.monotonic() >= deadline:
                raise Ended(None)
            else:
                self._heartbeat()
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)


def end_with_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        # Native code that hangs would otherwise outlive a killed parent.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def serve(handle: Callable[[Any, Callable[[Any], None]], Any]) -> None:
    """A `Server`'s own side. `handle` gets each request, and a function with which to send notes meanwhile."""
    end_with_parent()
    descriptors = [int(number) for number in sys.argv[1:]]
    del sys.argv[1:]  # The user's module may parse arguments as it is imported.
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    with open(descriptors[0]) as requests, open(descriptors[1], "w", buffering=1) as replies:

        def send(**message: Any) -> None:
            replies.write(json.dumps(message) + "\n")

        for line in requests:
            try:
                reply = {"result": handle(json.loads(line), lambda note: send(note=note))}
            except UsageError as error:
                reply = {"refused": str(error)}
            except Exception:  # noqa: BLE001 - handed to the parent, which raises it
                reply = {"error": traceback.format_exc()}
            sys.stdout.flush()
            send(**reply)
