"""An explanation for the terminal, and as JSON."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import msgspec

from gpuemu_core.base.terminal import aligned
from gpuemu_core.model.cases import CaseResult
from gpuemu_core.model.explanation import Explanation, Line, Link
from gpuemu_core.model.results import JSON_FORMAT
from gpuemu_core.pictures.terminal import drawn

_SUSPECTS, _LINKS = 3, 24
_WIDEST_SOURCE = 56
_INDENT = "  "


def described(explanation: Explanation) -> str:
    causes, shrunk, found = explanation.causes, explanation.shrunk, explanation.found
    parts: list[Sequence[str]] = [[str(replace(found, replay=None))]]
    parts += [drawn(picture) for picture in explanation.pictures[:1]]
    if shrunk is not None:
        verb = "Shrunk to" if _elements(shrunk) <= _elements(found) else "Traced on"
        is_same = (shrunk.arguments, shrunk.message) == (found.arguments, found.message)
        lines = [] if is_same else [f"{verb} {shrunk.arguments}", f"{_INDENT}{shrunk.kind}: {shrunk.message}"]
        passing = explanation.nearest_pass
        parts.append(
            [*lines, f"It passes with {passing}" if passing else "No case next to it was seen to pass"]
        )
    parts.append(
        [line for event in causes.events for line in _event(event.what, event.line, event.kernel, event.who)]
    )
    parts.append(list(_suspects(explanation)))
    parts.append(list(_chain(causes.chain)))
    parts.append([f"Not known: {text}" for text in causes.unknown])
    return "\n\n".join("\n".join(part) for part in parts if part)


def to_json(explanation: Explanation) -> dict[str, Any]:
    shrunk = explanation.shrunk
    return {
        "format": JSON_FORMAT,
        **explanation.header.to_json(),
        **explanation.found.to_json(),
        "shrunk": shrunk and shrunk.to_json(),
        "nearest_pass": explanation.nearest_pass,
        **msgspec.to_builtins(explanation.causes),
    }


def _elements(case: CaseResult) -> int:
    return sum(map(math.prod, case.shapes.values()))


def _source(line: Line) -> str:
    return line.text if len(line.text) <= _WIDEST_SOURCE else f"{line.text[: _WIDEST_SOURCE - 3]}..."


def _event(what: str, line: Line, kernel: str, who: str) -> list[str]:
    return [
        f"{', '.join(filter(None, [kernel, who]))} {what} at {line}",
        *[_INDENT + line.text] * bool(line.text),
    ]


def _suspects(explanation: Explanation) -> Iterator[str]:
    for number, suspect in enumerate(explanation.causes.suspects[:_SUSPECTS], 1):
        yield from ["Suspects"] * (number == 1)
        yield f"{_INDENT}{number}. {suspect.line}  {suspect.line.text}".rstrip()
        yield from (f"{_INDENT}   {reason}" for reason in suspect.reasons)


def _chain(chain: Sequence[Link]) -> Iterator[str]:
    """The values if there are any; addresses and conditions matter to a stray access, and are in the page."""
    values = [link for link in chain if link.role == "value"]
    links = chain if len(chain) <= _LINKS or len(values) < 2 else values
    shown = links[-_LINKS:]
    for (kernel, file), group in itertools.groupby(shown, lambda link: (link.kernel, link.line.file)):
        yield f"Chain in {kernel}, {PurePath(file).name}"
        rows = [(f"{_INDENT}{link.line.line}", _source(link.line), _value(link)) for link in group]
        yield from aligned(rows, to_right=[0])
    if len(shown) < len(chain):
        yield f"{len(chain) - len(shown)} more lines are in the page that --html writes"


def _value(link: Link) -> str:
    trips = f" (last of {link.trips:,} trips)" * (link.trips > 1)
    return " = ".join(filter(None, [link.variable, link.value])) + trips
