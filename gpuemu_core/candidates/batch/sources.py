"""The one reader of problems and candidates."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.files import read_text
from gpuemu_core.candidates.batch.fences import unfenced
from gpuemu_core.candidates.names import names_in
from gpuemu_core.candidates.tasks import Source

MAX_SOURCE_BYTES = 4 << 20
CANDIDATE = ("ModelNew",)
PROBLEM = ("Model", "get_inputs", "get_init_inputs")
_REQUIRED = PROBLEM[:2]
_ORDER = "the problem comes first, then the candidates"


def read_source(path: Path, name: str | None = None, wanted: Sequence[str] | None = None) -> Source:
    name = name or os.fsencode(path.name).decode(errors="replace")
    source = source_from_text(name, read_text(path, MAX_SOURCE_BYTES), wanted)
    return msgspec.structs.replace(source, path=str(path.absolute()))


def source_from_text(name: str, text: str, wanted: Sequence[str] | None = None) -> Source:
    """`wanted` is CANDIDATE or PROBLEM, and chooses among a Markdown file's blocks. By default the text tells."""
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise UsageError(f"{name} is not Unicode text (character {error.start})") from None
    if size > MAX_SOURCE_BYTES:
        raise UsageError(f"{name} is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return Source(name, unfenced(text, wanted or (CANDIDATE if CANDIDATE[0] in text else PROBLEM)))


def is_candidate(source: Source) -> bool:
    return CANDIDATE[0] in names_in(source.text).defined


def check_problem(problem: Source, candidate: Source | None) -> None:
    """Raises what can be said against a problem without running it."""
    names = names_in(problem.text)
    has_candidate = CANDIDATE[0] in names.defined
    # A candidate often carries a copy of its problem, so only the second file can show a swap.
    if has_candidate and candidate:
        second = names_in(candidate.text).defined
        if CANDIDATE[0] not in second and second.issuperset(_REQUIRED):
            found = f"{problem.name} defines ModelNew and {candidate.name} does not"
            raise UsageError(f"the arguments are swapped: {found}; {_ORDER}")
    if names.error:
        raise UsageError(f"the problem {problem.name} is not valid Python: {names.error}")
    missing = [name for name in _REQUIRED if name not in names.defined]
    if missing and not names.is_open:
        hint = f"; it defines ModelNew, but {_ORDER}" * has_candidate
        raise UsageError(f"the problem {problem.name} does not define {' or '.join(missing)}{hint}")
