"""Facts about lines, and the suspects that they add up to."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from gpuemu_core.causes.source import line_at
from gpuemu_core.model.explanation import Line, Suspect
from gpuemu_core.model.trace import Place

_LESSER_CLUES = 0.05  # what each further clue adds of its weight
_MOST_CLUES = 3
_WORTH_SAYING = 0.6


@dataclass(frozen=True)
class Clue:
    """`weight` only orders suspects. Near 1, the fact is wrong in itself; near 0, the line merely took part."""

    place: Place
    weight: float
    reason: str


def ranked(clues: Iterable[Clue]) -> list[Suspect]:
    """Each line with its best reasons, the likeliest first."""
    by_line: dict[Line, list[Clue]] = defaultdict(list)
    lines = functools.cache(line_at)
    for clue in sorted((clue for clue in clues if clue.place.file), key=lambda clue: -clue.weight):
        found = by_line[lines(clue.place)]
        if len(found) < _MOST_CLUES and all(clue.reason != other.reason for other in found):
            found.append(clue)

    def weight(line: Line) -> float:
        best, *others = by_line[line]
        return best.weight + _LESSER_CLUES * sum(each.weight for each in others)

    def reasons(line: Line) -> list[str]:
        best, *others = by_line[line]
        more = [each.reason for each in others[:1] if each.weight >= _WORTH_SAYING]
        return [best.reason, *(each for each in more if each.split()[:3] != best.reason.split()[:3])]

    return [Suspect(line, reasons(line)) for line in sorted(by_line, key=weight, reverse=True)]
