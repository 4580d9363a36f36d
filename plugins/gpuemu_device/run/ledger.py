"""A file to which every process of one `gpuemu run` adds what its device saw.

Each line is written as it happens, since a process may be killed or leave by `os._exit`.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import multiprocessing.util
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from os import _exit
from pathlib import Path

from gpuemu_core.sdk.basics import EXIT_FAULT, EXIT_PASSED, EXIT_UNJUDGED, remark
from gpuemu_core.sdk.kernels import EngineRun, engines
from gpuemu_device.recording import Event

MAX_LISTED = 10


def append(path: str, event: Event, text: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # this process has outlived the run
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, json.dumps([event, text]).encode() + b"\n")
        finally:
            os.close(descriptor)


class Ledger:
    """The first process's hold on the file. A fork inherits this, and concludes nothing."""

    def __init__(self, arch: str) -> None:
        descriptor, name = tempfile.mkstemp(prefix="gpuemu-run-")
        os.close(descriptor)
        self.path, self._arch, self._pid = name, arch, os.getpid()
        self._concluded: tuple[int, int] | None = None  # the status, and the file's size then
        atexit.register(self._at_exit)  # before the script's handlers, so that it runs after them

    def conclude(self, status: int) -> int:
        """Prints what was seen. Returns the exit status of a run whose script ended with `status`."""
        if os.getpid() != self._pid:
            return status
        size, seen = 0, defaultdict(list)
        with open(self.path) as lines:
            for line in lines:
                if line.endswith("\n"):
                    event, text = json.loads(line)
                    seen[event].append(text)
                    size += len(line)
        self._concluded = status, size
        return _summarise(seen, self._arch, status)

    def has(self, event: Event) -> bool:
        begins = json.dumps([event])[:-1]
        with open(self.path) as lines:
            return any(line.startswith(begins) for line in lines)

    def exit(self, status: int) -> None:
        """In place of `os._exit`."""
        try:
            status = self.conclude(status)
            self._remove()
        finally:
            _exit(status)

    def _at_exit(self) -> None:
        """Python waits for the processes that the script never joined, and they may have more to say."""
        if self._concluded and os.getpid() == self._pid:
            multiprocessing.util._exit_function()  # type: ignore[attr-defined]
            status, size = self._concluded
            with contextlib.suppress(FileNotFoundError):
                if os.path.getsize(self.path) > size and (final := self.conclude(status)) != status:
                    self._remove()
                    _exit(final)
        self._remove()

    def _remove(self) -> None:
        if os.getpid() == self._pid:
            Path(self.path).unlink(missing_ok=True)


def _summarise(seen: Mapping[str, list[str]], arch: str, status: int) -> int:
    sys.stdout.flush()
    for event in ("warning", "not checked", "finding"):
        distinct = list(dict.fromkeys(seen[event]))
        for text in distinct[:MAX_LISTED]:
            remark(f"{event}: {text}")
        if len(distinct) > MAX_LISTED:
            remark(f"and {len(distinct) - MAX_LISTED} more")
    if runs := [EngineRun(*reversed(text.split(" ", 1))) for text in seen["engine"]]:
        remark(f"engines: {engines.described(engines.tally(runs))}")
    launches, kernels = len(seen["launch"]), len(set(seen["launch"]))
    counts = f"{_count(launches, 'launch', 'launches')} of {_count(kernels, 'kernel', 'kernels')}"
    findings = _count(len(seen["finding"]), "finding", "findings")
    remark(f"emulated {arch}: {counts if launches else 'launched no kernel'}, {findings}")
    status %= 256  # all that the system keeps
    if seen["finding"] and status in (EXIT_PASSED, EXIT_UNJUDGED):
        return EXIT_FAULT
    return status or (EXIT_UNJUDGED if seen["not checked"] else EXIT_PASSED)


def _count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"
