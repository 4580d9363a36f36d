"""`--output`: answers as JSON Lines, from which `--resume` carries on."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.files import os_errors
from gpuemu_core.base.settings import require_format
from gpuemu_core.candidates.batch.entries import FORMAT, TRANSIENT, Answer, Entry
from gpuemu_core.candidates.tasks import Report

_OPENING = b'{"format": '


class Journal:
    """It holds where each earlier answer is, and reads one only when it is asked for."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._spans: dict[str, tuple[int, int]] = {}  # by a task's key, and by its key and labels together
        file.seek(0)
        offset = 0
        for number, line in enumerate(file, 1):
            if line.strip():
                self._take(line, offset, number)
            offset += len(line)

    def recall(self, entry: Entry) -> Report | None:
        span = self._spans.get(_identity(entry.key, entry.labels)) or self._spans.get(entry.key or "")
        return span and msgspec.convert(json.loads(os.pread(self._file.fileno(), *span)), Report)

    def keep(self, answer: Answer) -> None:
        if _identity(answer.key, answer.labels) not in self._spans:
            self._append(answer.to_line().encode() + b"\n")

    def _append(self, data: bytes) -> None:
        with os_errors(f"cannot write {self._path}"):
            while data:
                data = data[os.write(self._file.fileno(), data) :]
            os.fsync(self._file.fileno())

    def _take(self, line: bytes, offset: int, number: int) -> None:
        is_ended = line.endswith(b"\n")
        try:
            data = json.loads(line)
            require_format(data, f"{self._path}:{number}", FORMAT)
            report = msgspec.convert(data, Report)
        except (ValueError, RecursionError) as error:
            # A power cut can leave zeros where the last write should be.
            if not is_ended and _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)]):
                os.ftruncate(self._file.fileno(), offset)
                return
            why = (
                error if isinstance(error, UsageError) else f"line {number} is not an answer of gpuemu judge"
            )
            raise UsageError(f"cannot resume from {self._path}: {why}") from None
        if not is_ended:
            self._append(b"\n")
        if isinstance(key := data.get("key"), str) and report.cause not in TRANSIENT:
            self._spans[key] = self._spans[_identity(key, data)] = len(line), offset


@contextlib.contextmanager
def open_journal(path: Path, resume: bool) -> Iterator[Journal]:
    with os_errors(f"cannot write {path}"):
        if path.exists() and not path.is_file():
            raise UsageError(f"--output must be a file, and {path} is not")
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another gpuemu judge is writing {path}") from None
        except OSError:
            pass  # Not every shared file system has locks.
        if path.stat().st_size and not resume:
            raise UsageError(f"{path} is not empty; add --resume to carry it on, or choose another name")
        yield Journal(path, file)


def resumed(entries: Iterator[Entry], journal: Journal) -> Iterator[Entry]:
    for entry in entries:
        yield replace(entry, earlier=journal.recall(entry))


def _identity(key: str | None, labels: Mapping[str, Any]) -> str:
    return json.dumps([key, labels.get("id"), labels.get("candidate"), labels.get("problem")])
