"""Requests as JSON Lines, read one at a time."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.files import os_errors
from gpuemu_core.base.settings import parse_value
from gpuemu_core.candidates.batch.entries import Entry, bad_input, prepare
from gpuemu_core.candidates.batch.sources import CANDIDATE, PROBLEM, read_source, source_from_text
from gpuemu_core.candidates.tasks import Settings, Source

MAX_LINE_BYTES = 16 << 20


def open_requests(name: str) -> BinaryIO:
    with os_errors(f"cannot read {name}"):
        # Not sys.stdin.buffer: Python aborts on its way out if a thread is still waiting on that.
        return open(sys.stdin.fileno(), "rb", closefd=False) if name == "-" else open(name, "rb")


def read_requests(stream: BinaryIO, settings: Settings) -> Iterator[Entry]:
    """Closes the stream."""
    index = 0
    with stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES + 1), b""), 1):
            rest = line
            while len(rest) > MAX_LINE_BYTES and not rest.endswith(b"\n"):
                rest = stream.readline(MAX_LINE_BYTES + 1)
            if line.removeprefix(b"\xef\xbb\xbf").strip():
                yield _entry(index, number, line, settings)
                index += 1
    if not index:
        raise UsageError("--jsonl was given no requests")


def _entry(index: int, number: int, line: bytes, settings: Settings) -> Entry:
    labels: dict[str, Any] = {"id": None, "line": number, "candidate": None, "problem": None}
    try:
        request = _decoded(line)
        labels["id"] = request.get("id")
        labels["problem"], problem = _reader(request, "problem", PROBLEM)
        labels["candidate"], candidate = _reader(request, "candidate", CANDIDATE)
    except UsageError as error:
        return Entry(index, labels, bad_input(f"line {number}: {error}"))
    return Entry(index, labels, prepare(problem, candidate, settings))


def _decoded(line: bytes) -> dict[str, Any]:
    if len(line.removesuffix(b"\n")) > MAX_LINE_BYTES:
        raise UsageError(f"it is longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
    try:
        if b"\0" in line:
            raise UnicodeError
        request = json.loads(line.decode("utf-8-sig"))
    except UnicodeError:
        raise UsageError("it is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        why = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise UsageError(f"it is not JSON ({why}); write one object on each line") from None
    if not isinstance(request, dict):
        raise UsageError("it is not a JSON object; write one on each line")
    try:
        json.dumps([request.get("id")], allow_nan=False)
    except (ValueError, RecursionError):
        raise UsageError("its id cannot be written back as JSON; use text or a finite number") from None
    return request


def _reader(request: Mapping[str, Any], role: str, wanted: Sequence[str]) -> tuple[str, Callable[[], Source]]:
    """Its name in the answer, and a function that reads it."""
    path, text = (parse_value(request.get(key), str | None, key) for key in (role, f"{role}_source"))
    if (path is None) == (text is None):
        raise UsageError(f'give either "{role}", a path, or "{role}_source", its text')
    if path is None:
        return f"{role}.py", functools.partial(source_from_text, f"{role}.py", text, wanted)
    if "\n" in path:
        raise UsageError(f'"{role}" is a path; give text as "{role}_source"')
    # Reading a pipe could stop the loop for ever.
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise UsageError(f"the {role} {path[:300]!r} is not a file that can be read")
    return path, functools.partial(read_source, Path(path), wanted=wanted)
