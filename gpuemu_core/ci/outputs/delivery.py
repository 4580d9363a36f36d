"""Sending a run wherever it was asked to go."""

from __future__ import annotations

import contextlib
import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from gpuemu_core.base.errors import UsageError, missing_extra
from gpuemu_core.base.files import os_errors, project_root, write_atomically
from gpuemu_core.base.terminal import emit
from gpuemu_core.ci.model import KIND, Run
from gpuemu_core.ci.outputs import github, junit, text
from gpuemu_core.plugin.hooks import hook

# How a file of each sort begins. Any other file is the user's, and is not replaced.
_OURS = {
    "--output": re.compile(f'"kind": *"{KIND}"'.encode()),
    "--junit": re.compile(rb'<testsuites name="gpuemu"'),
    "--report": re.compile(rb'<meta name="generator" content="gpuemu'),
}


class Files:
    """Made before the run, so that a bad path or key costs no hour of checking."""

    def __init__(
        self, report: Path | None, key: Path | None, output: Path | None = None, xml: Path | None = None
    ) -> None:
        self._files: dict[Path, Callable[[Run], bytes]] = {}
        if key and not report:
            raise UsageError("--sign signs the report, so it needs --report FILE")
        if output:
            self._add(
                "--output", output, lambda run: json.dumps(run.to_json(), allow_nan=False).encode() + b"\n"
            )
        if xml:
            self._add("--junit", xml, junit.render)
        if report:
            reporter = hook().gpuemu_ci_reporter(key=key)
            if reporter is None:
                raise missing_extra("the report plugin", "report")
            self._add("--report", report, lambda run: bytes(reporter(run.to_json())))

    @contextlib.contextmanager
    def written(self, run: Run) -> Iterator[None]:
        """A file that cannot be written keeps the result neither from the others nor from what the block prints."""
        problems = []
        for path, render in self._files.items():
            try:
                write_atomically(path, render(run))
            except OSError as error:
                problems.append(f"cannot write {path}: {error.strerror}")
        yield
        if problems:
            raise UsageError("; ".join(problems))

    def _add(self, option: str, given: Path, render: Callable[[Run], bytes]) -> None:
        with os_errors(f"{option}: cannot write {given}"):
            path = given.resolve()
            if path in self._files:
                raise UsageError(f"{given} is named for two outputs")
            if path.exists() and not _is_replaceable(path, _OURS[option]):
                raise UsageError(f"{option}: {given} exists, and is not an earlier output; name another file")
            folder = next(folder for folder in path.parents if folder.exists())
        try:
            tempfile.TemporaryFile(dir=folder).close()  # Permissions alone do not tell, least of all to root.
        except OSError:
            raise UsageError(f"{option}: cannot write {given}: {folder} is not a writable folder") from None
        self._files[path] = render


def deliver(run: Run, files: Files, as_json: bool) -> None:
    with files.written(run):
        emit("" if as_json else text.render(run), run.to_json() if as_json else {}, as_json)
        github.publish(run, project_root(), sys.stderr if as_json else sys.stdout)


def _is_replaceable(path: Path, ours: re.Pattern[bytes]) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1024)
    return not start or ours.search(start) is not None
