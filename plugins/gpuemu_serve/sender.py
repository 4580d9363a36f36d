"""Sending live failures to the server that GPUEMU_SERVER names, from a thread of their own."""

from __future__ import annotations

import collections
import encodings.idna  # noqa: F401 - or the first connection imports it, and a fork could catch that half done
import http.client
import os
import ssl
import threading
from pathlib import Path
from urllib.parse import urlsplit

from gpuemu_core.sdk.basics import LOG, UsageError, one_line
from gpuemu_core.sdk.campaigns import failures
from gpuemu_core.sdk.live import at_end
from gpuemu_serve.config import SERVER, Destination, destination

_MOST_WAITING = 1024
_TIMEOUT = 10.0
_EXIT_SECONDS = 2.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 60.0
# These are about one record. Anything else is about the server, and may pass.
_FINAL = (400, 413)


def post(to: Destination, content: bytes) -> tuple[int, str]:
    """Follows no redirect and uses no proxy, so the token and the record go only where they were told to."""
    parts = urlsplit(to.url)
    connection = (
        # Programs often turn off the checks of the default context, to download a model.
        http.client.HTTPSConnection(parts.netloc, timeout=_TIMEOUT, context=ssl.create_default_context())
        if parts.scheme == "https"
        else http.client.HTTPConnection(parts.netloc, timeout=_TIMEOUT)
    )
    headers = {"Content-Type": "application/octet-stream"}
    headers |= {"Authorization": f"Bearer {to.token}"} if to.token else {}
    try:
        connection.request("POST", f"{parts.path}/v1/failures", content, headers)
        reply = connection.getresponse()
        return reply.status, reply.read(1000).decode(errors="replace").strip()
    finally:
        connection.close()


class Sender:
    """Holds paths only. A record stays in the local store whatever becomes of it here."""

    def __init__(self, to: Destination) -> None:
        self._to = to
        self._waiting: collections.deque[Path] = collections.deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._stopping = False
        self._said: set[str] = set()

    def add(self, path: Path) -> None:
        with self._changed:
            if len(self._waiting) >= _MOST_WAITING:
                self._say(
                    "full", f"over {_MOST_WAITING} failures are waiting; the rest stay in {path.parent}"
                )
                return
            self._waiting.append(path)
            if self._thread is not None:
                return
            self._thread = thread = threading.Thread(target=self._work, name="gpuemu-sender", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # No thread can start once the interpreter is exiting: one try, here.
            self._stopping = True
            self._work()

    def finish(self, seconds: float = _EXIT_SECONDS) -> bool:
        """One last try, for a bounded time. Whether everything was delivered."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._thread is None, seconds)
            if self._waiting:
                self._say("exit", f"{len(self._waiting)} failures stay unsent in {self._waiting[0].parent}")
            return not self._waiting

    def _work(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            was_stopping = self._stopping
            settled = self._deliver(self._waiting[0])
            with self._changed:
                if settled:
                    self._waiting.popleft()
                else:
                    # One record that the server cannot take must not hold up the rest.
                    self._waiting.rotate(-1)
                    self._changed.wait_for(lambda: self._stopping, pause)
                pause = _FIRST_PAUSE if settled else min(2 * pause, _LONGEST_PAUSE)
                if not self._waiting or (was_stopping and not settled):
                    self._thread = None
                    self._changed.notify_all()
                    return

    def _deliver(self, path: Path) -> bool:
        """Whether there is no point in trying again."""
        try:
            content = failures.without_call(path)
        except (OSError, UsageError) as error:
            self._say("unreadable", f"{path} was not sent: {getattr(error, 'strerror', error)}")
            return True
        try:
            status, text = post(self._to, content)
        except (OSError, http.client.HTTPException, ValueError) as error:
            self._say("unreachable", f"it cannot be reached, and will be tried again: {one_line(error)}")
            return False
        if status in (200, 201):
            self._said.discard("unreachable")
            return True
        outcome = f"{path} stays unsent" if status in _FINAL else "it will be tried again"
        self._say(str(status), f"it answered {status} {text!r}; {outcome}")
        return status in _FINAL

    def _say(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            LOG.warning("%s=%s: %s", SERVER, self._to.url, message)


_senders: dict[tuple[int, Destination], Sender] = {}


def send_later(path: Path) -> None:
    """By process, since a forked worker inherits no thread."""
    key = (os.getpid(), destination())
    if key not in _senders:
        _senders[key] = Sender(key[1])
        at_end(_finish, is_late=True)  # The checks in the queue may still find failures.
    _senders[key].add(path)


def _finish() -> None:
    for (process, _), sender in list(_senders.items()):
        if process == os.getpid():
            sender.finish()
