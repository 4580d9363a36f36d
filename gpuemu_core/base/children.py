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
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

from gpuemu_core.base.audience import Audience, report_to, tell
from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.pauses import running_time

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


class Note(Protocol):
    def __call__(self, note: Any, descriptors: Sequence[int] = (), /) -> None: ...


Handle = Callable[[Any, Note], Any]  # gets a request, and a function with which to send notes meanwhile


def channel() -> tuple[list[int], list[int]]:
    """For requests and for replies: the ends of the process that asks, and those of the one that answers."""
    theirs, ours = os.pipe()
    heard, told = socket.socketpair()  # A pipe could not carry descriptors.
    return [ours, heard.detach()], [theirs, told.detach()]


def _blocking(descriptor: int) -> socket.socket:
    opened = socket.socket(fileno=descriptor)
    opened.settimeout(None)  # whatever default the user's code has set
    return opened


class Link:
    """The asking end of a `channel`.

    `heartbeat` is called a few times a second during a wait, and raises to abandon it.
    """

    pid: int
    _audience: Audience | None = None

    def __init__(self, ends: Sequence[int], heartbeat: Callable[[], None]) -> None:
        self._requests, self._replies = ends[0], _blocking(ends[1])
        self._heartbeat, self._unread = heartbeat, b""
        self.handed: list[int] = []  # descriptors that came with notes

    def status(self, wait: float = 0.0) -> int | None:
        raise NotImplementedError

    def ask(self, request: Any, on_note: Callable[[Any], float] = lambda note: math.inf) -> Any:
        """Raises `Ended` if no reply comes. After each note, the next message is due in `on_note(note)` seconds."""
        with contextlib.suppress(BrokenPipeError), open(self._requests, "wb", closefd=False) as pipe:
            pipe.write(json.dumps(request).encode() + b"\n")
        message = self._receive(math.inf)
        while "note" in message:
            message = self._receive(running_time() + on_note(message["note"]))
        if "refused" in message:
            raise UsageError(message["refused"])
        if "error" in message:
            raise RuntimeError(f"gpuemu's worker failed:\n{message['error']}")
        return message["result"]

    def ask_patiently(self, request: Any) -> Any:
        """For a quick request whose reply must be read, since others will follow it."""
        heartbeat, self._heartbeat = self._heartbeat, lambda: None
        try:
            return self.ask(request)
        finally:
            self._heartbeat = heartbeat

    def close(self) -> None:
        os.close(self._requests)
        self._replies.close()

    def _receive(self, deadline: float) -> Any:
        while "event" in (message := self._next_message(deadline)):
            (self._audience.hear if self._audience else tell)(*message["event"])
        return message

    def _next_message(self, deadline: float) -> Any:
        waiting = select.poll()
        waiting.register(self._replies, select.POLLIN)
        while b"\n" not in self._unread:
            if waiting.poll(1000 * min(HEARTBEAT, max(0.0, deadline - running_time()))):
                chunk, descriptors, *_ = socket.recv_fds(self._replies, 1 << 16, 2)
                if not chunk:
                    raise Ended(self.status(_EXIT_SECONDS))
                self._unread += chunk
                self.handed += descriptors
            elif self.status() is not None and not waiting.poll(0):
                # Something that it forked holds the pipe.
                raise Ended(self.status())
            elif running_time() >= deadline:
                raise Ended(None)
            else:
                self._heartbeat()
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)


class Server(Child, Link):
    """A module of ours that calls `serve`. What it prints goes to standard error, being no output of ours."""

    def __init__(
        self,
        module: str,
        heartbeat: Callable[[], None] = lambda: None,
        env: Mapping[str, str] | None = None,
        audience: Audience | None = None,
    ) -> None:
        ours, theirs = channel()
        Link.__init__(self, ours, heartbeat)
        command = [sys.executable, "-P", "-m", module, *map(str, theirs)]
        self._audience, stdin = audience, None if audience else subprocess.DEVNULL
        Child.__init__(self, command, stdin=stdin, stdout=_STDERR, pass_fds=theirs, env=env)
        for descriptor in theirs:
            os.close(descriptor)

    def close(self) -> None:
        Child.close(self)
        Link.close(self)


def end_with_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        # Native code that hangs would otherwise outlive a killed parent.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def serve(handle: Handle) -> None:
    """A `Server`'s own side."""
    end_with_parent()
    ends = [int(number) for number in sys.argv[1:]]
    del sys.argv[1:]  # The user's module may parse arguments as it is imported.
    answer(handle, ends)


def answer(handle: Handle, ends: Sequence[int]) -> None:
    for descriptor in ends:
        os.set_inheritable(descriptor, False)
    with open(ends[0]) as requests, _blocking(ends[1]) as replies:

        def send(message: Mapping[str, Any]) -> None:
            replies.sendall(json.dumps(message).encode() + b"\n")

        def note(content: Any, descriptors: Sequence[int] = ()) -> None:
            if descriptors:
                socket.send_fds(replies, [b" "], descriptors)
            send({"note": content})

        report_to(lambda event: send({"event": event}))
        for line in requests:
            try:
                reply = {"result": handle(json.loads(line), note)}
            except UsageError as error:
                reply = {"refused": str(error)}
            except Exception:  # noqa: BLE001 - handed to the parent, which raises it
                reply = {"error": traceback.format_exc()}
            sys.stdout.flush()
            send(reply)
