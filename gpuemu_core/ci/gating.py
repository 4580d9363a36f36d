"""Running a plugin's gate in a process of its own, since it may import and call the project's kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from gpuemu_core.base.children import Ended, Server, serve
from gpuemu_core.base.errors import UsageError, one_line
from gpuemu_core.base.settings import parse
from gpuemu_core.ci.model import Entry
from gpuemu_core.ci.plan import Task, gates
from gpuemu_core.ci.summary import excused
from gpuemu_core.plugin.ci import GateResult
from gpuemu_core.project.targets import portable


def run_gate(task: Task, heartbeat: Callable[[], None]) -> Entry:
    """A gate that raises or dies is one that could not run, which is never a pass."""
    try:
        with Server(__name__, heartbeat) as server:
            result = parse(GateResult, server.ask(task.entry.id), "its result")
    except (Ended, UsageError, RuntimeError) as error:
        message = f"its process {error}" if isinstance(error, Ended) else str(error)
        return replace(task.entry, status="error", message=message)
    findings = [replace(each, file=each.file and portable(Path(each.file))) for each in result.findings]
    entry = replace(task.entry, status=result.status, message=result.summary, findings=findings)
    return excused(entry, task.known, result.unchecked)


def _run(name: str, note: object) -> Any:
    try:
        result = next(gate for gate in gates(Path.cwd()) if gate.name == name).run()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(one_line(error)) from error
    return msgspec.to_builtins(result, enc_hook=str)


if __name__ == "__main__":
    serve(_run)
