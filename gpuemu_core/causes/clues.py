"""Facts about lines, and the suspects that they add up to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from gpuemu_core.model.trace import Place

_LESSER_CLUES = 0.05  # what each further clue adds of its weight
_MOST_REASONS = 2


@dataclass(frozen=True)
class Clue:
    """`weight` only orders suspects. Near 1, the fact is wrong in itself; near 0, the line merely took part."""

    place: Place
    weight: float
    reason: str


def ranked(clues: Iterable[Clue]) -> list[tuple[Place, list[str]]]:
    """Each line with its best reasons, the likeliest first."""
    by_line: dict[Place, list[Clue]] = defaultdict(list)
    for clue in sorted(clues, key=lambda clue: -clue.weight):
        if clue.place.file and all(clue.reason != other.reason for other in by_line[clue.place]):
            by_line[clue.place].append(clue)

    def weight(place: Place) -> float:
        best, *others = by_line[place][:3]
        return best.weight + _LESSER_CLUES * sum(each.weight for each in others)

    def reasons(found: list[Clue]) -> list[str]:
        return [clue.reason for clue in found[:_MOST_REASONS] if 2 * clue.weight > found[0].weight]

    return [(place, reasons(by_line[place])) for place in sorted(by_line, key=weight, reverse=True)]
