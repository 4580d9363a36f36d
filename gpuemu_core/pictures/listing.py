"""The source that an explanation names, with its marks, and the lines that do not matter folded."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuemu_core.model.explanation import Causes, Event, Line, Link

_CONTEXT = 3  # lines around each marked one
_LEAST_FOLD = 4
_MOST_FOLDED = 2000  # lines of one file; a longer file's folds are left out


@dataclass
class Row:
    number: int
    text: str
    rank: int | None = None  # among the suspects
    start: Row | None = None  # where the marked statement that this line goes on with begins
    links: list[Link] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)


@dataclass(frozen=True)
class Passage:
    first: int
    last: int
    rows: Sequence[Row]  # empty if they are left out
    is_folded: bool


@dataclass(frozen=True)
class Listing:
    file: str
    number: int  # names the file in an anchor
    passages: Sequence[Passage]


def listings(causes: Causes, sources: Mapping[str, str]) -> dict[str, Listing]:
    """By file, the likeliest suspect's first."""
    marked: dict[str, dict[int, Row]] = defaultdict(dict)

    def row(line: Line) -> Row:
        rows = marked[line.file]
        first = rows.setdefault(line.line, Row(line.line, line.text))
        for number in range(line.line + 1, line.last + 1) if line.file in sources else ():
            rows.setdefault(number, Row(number, "")).start = first
        return first

    for rank, suspect in enumerate(causes.suspects, 1):
        row(suspect.line).rank = row(suspect.line).rank or rank
    for event in causes.events:
        row(event.line).events.append(event)
    for link in causes.chain:
        row(link.line).links.append(link)
    return {
        file: Listing(file, number, _passages(rows, sources.get(file, "")))
        for number, (file, rows) in enumerate(marked.items())
    }


def _passages(marked: Mapping[int, Row], source: str) -> list[Passage]:
    # A compiler counts only line feeds, where `splitlines` would break at other characters too.
    texts = source.removesuffix("\n").split("\n") if source else []
    rows = {number: Row(number, text.removesuffix("\r")) for number, text in enumerate(texts, 1)}
    for number, row in marked.items():
        row.text = rows[number].text if number in rows else row.text
        rows[number] = row
    near = {number + offset for number in marked for offset in range(-_CONTEXT, _CONTEXT + 1)}
    passages = []
    for is_near, numbers in itertools.groupby(sorted(rows), near.__contains__):
        own = [rows[number] for number in numbers]
        is_folded = not is_near and len(own) >= _LEAST_FOLD
        is_kept = not is_folded or len(texts) <= _MOST_FOLDED
        passages.append(Passage(own[0].number, own[-1].number, own if is_kept else (), is_folded))
    return passages
