"""Running a plugin's gate in a process of its own, since it may import and call the project's kernels."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from gpuemu_core.base.errors import UsageError, one_line
from gpuemu_core.ci.lanes import HEARTBEAT
from gpuemu_core.ci.model import Entry
from gpuemu_core.ci.plan import gates
from gpuemu_core.plugin.ci import GateFinding
from gpuemu_core.project.targets import portable

_STDERR = 2


def run_gate(entry: Entry, heartbeat: Callable[[], None]) -> Entry:
    with tempfile.TemporaryFile() as reply:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, entry.id, str(reply.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=_STDERR,
            pass_fds=(reply.fileno(),),
            start_new_session=True,
        )
        try:
            while process.poll() is None:
                heartbeat()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(HEARTBEAT)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        reply.seek(0)
        try:
            result = json.load(reply)
        except ValueError:
            raise UsageError(f"its process ended with status {process.returncode} and no result") from None
    findings = [
        GateFinding(**{**each, "file": each["file"] and portable(Path(each["file"]))})
        for each in result["findings"]
    ]
    return dataclasses.replace(entry, status=result["status"], message=result["summary"], findings=findings)


def _main(name: str, reply: int) -> None:
    del sys.argv[1:]
    try:
        result = dataclasses.asdict(next(gate for gate in gates(Path.cwd()) if gate.name == name).run())
        if result["status"] not in ("pass", "fail", "inconclusive"):
            raise UsageError(f"it returned the unknown status {result['status']!r}")
    except Exception as error:  # noqa: BLE001 - reported as a gate that could not run, which is never a pass
        summary = str(error) if isinstance(error, UsageError) else one_line(error)
        result = {"status": "error", "summary": summary, "findings": []}
    with open(reply, "w") as file:
        json.dump(result, file, default=str)


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]))
