"""Of which project a run is, and when it was made."""

from __future__ import annotations

import datetime
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpuemu_core.base.files import read_toml
from gpuemu_core.base.versions import base_versions
from gpuemu_core.ci.model import Entry, Run


def finished(root: Path, started: float, entries: Sequence[Entry], **more: Any) -> Run:
    """`started` is by the monotonic clock."""
    return Run(
        _project_name(root),
        entries,
        commit=_commit(root),
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        seconds=round(time.monotonic() - started, 3),
        versions=base_versions(),
        **more,
    )


def _project_name(root: Path) -> str:
    path = root / "pyproject.toml"
    project = read_toml(path).get("project") if path.is_file() else None
    return str(project.get("name", root.name)) if isinstance(project, dict) else root.name


def _commit(root: Path) -> str:
    command = ["git", "describe", "--always", "--abbrev=40", "--exclude=*", "--dirty=, with changes"]
    try:
        found = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return found.stdout.strip()
