"""What an unfinished run has done so far, for `--resume`. One file for each kernel."""

from __future__ import annotations

import contextlib
import hashlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpuemu_core.base.files import write_atomically
from gpuemu_core.base.settings import read_json
from gpuemu_core.base.text import LOG
from gpuemu_core.ci.checking import Progress
from gpuemu_core.ci.model import MAX_FILE_BYTES, Entry
from gpuemu_core.ci.plan import Task, digest

FORMAT = 3
_CHANGED = "the sources, options or installed packages have changed"
_OTHER_RELEASE = "the unfinished run is from another release of gpuemu, whose verdicts may differ"


class Journal:
    """Anything that is stale, damaged or from another release is done again. `refusal` then says why."""

    def __init__(self, store: Path, shard: tuple[int, int], identity: Mapping[str, str]) -> None:
        self._folder = store / "ci" / f"{shard[0]}-of-{shard[1]}"
        # Importing setuptools, as building a torch extension does, puts its own copies of packages on the path.
        folders = (Path(entry) for entry in sys.path if Path(entry).name != "_vendor")
        installed = sorted(each.name for folder in folders for each in folder.glob("*.dist-info"))
        self._identity = digest([FORMAT, identity, sys.version, sorted(set(installed))])
        self._has_warned = False
        self.refusal = ""

    def read(self, task: Task) -> Entry | Progress | None:
        try:
            data = read_json(self._path(task), MAX_FILE_BYTES)
            if data["identity"] != self._identity:
                self.refusal = _CHANGED if data["format"] == FORMAT else _OTHER_RELEASE
                return None
            if "progress" in data:
                return Progress.from_json(data["progress"])
            entry = Entry.from_json(data["entry"])
            has_new_failures = {stored.path for stored in task.stored} - set(data["stored"])
        except (ValueError, KeyError, TypeError, AttributeError):
            return None
        return None if has_new_failures and not entry.failures else entry

    def keep_entry(self, task: Task, entry: Entry) -> None:
        self._write(task, entry=entry.to_json(), stored=[stored.path for stored in task.stored])

    def keep_progress(self, task: Task, progress: Progress) -> None:
        self._write(task, progress=progress.to_json())

    def clear(self) -> None:
        with contextlib.suppress(OSError):
            for path in self._folder.iterdir():
                path.unlink()
            self._folder.rmdir()

    def _path(self, task: Task) -> Path:
        return self._folder / f"{hashlib.sha256(ascii(task.entry.id).encode()).hexdigest()[:20]}.json"

    def _write(self, task: Task, **data: Any) -> None:
        try:
            write_atomically(
                self._path(task), json.dumps({"format": FORMAT, "identity": self._identity, **data})
            )
        except OSError as error:
            if not self._has_warned:
                message = "this run cannot be resumed: writing to %s failed: %s"
                LOG.warning(message, self._folder, error.strerror)
            self._has_warned = True
