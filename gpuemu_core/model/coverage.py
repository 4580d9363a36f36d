"""What a call reached of a kernel's code, and the numbers that the code tests its inputs against."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

SiteKind = Literal["branch", "loop", "mask", "select", "variant"]

# What can happen at each kind of site. A variant's outcomes are its own: a specialisation or a config.
OUTCOMES: Mapping[SiteKind, tuple[str, ...]] = {
    "branch": ("true", "false"),
    "loop": ("no trip", "one trip", "two trips", "more trips", "remainder", "no remainder"),
    "mask": ("all on", "partly off", "all off"),
    "select": ("true", "false"),
    "variant": (),
}


class Site(NamedTuple):
    """The same for every specialisation of a kernel, and in every process."""

    file: str
    line: int
    kind: SiteKind
    number: int = 0  # tells apart the sites of one kind on a line


@dataclass(frozen=True)
class Visit:
    site: Site
    outcomes: frozenset[str] = frozenset()  # none if the code holds this site and never came to it
    # Outcomes whose absence says nothing: they only lead to an error, or may have happened unseen.
    excused: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Condition:
    """A test that the code made, or came near, of numbers that hold for a whole call: sizes, strides, scalars.

    A division is the test `a % b == 0`.
    """

    file: str
    line: int
    text: str  # as `parse_condition` reads it, such as "n % 128 == 0 and cdiv(m, 64) > 4"
    values: Mapping[str, int | float] = field(default_factory=dict)  # of its names, on this call


@dataclass(frozen=True)
class Constant:
    """A number in the code, where no `Condition` says what it meets."""

    file: str
    line: int
    value: int | float
    role: Literal[
        "size",  # a whole number that sizes, indices or counts are compared with, or are looked up by
        "divisor",  # they are divided by it, or stepped through by it, as by a tile
        "value",  # elements are compared with it or clamped to it
    ]


@dataclass(frozen=True)
class Coverage:
    visits: tuple[Visit, ...] = ()
    conditions: tuple[Condition, ...] = ()
    constants: tuple[Constant, ...] = ()

    @classmethod
    def merged(cls, parts: Iterable[Coverage]) -> Coverage:
        """Of several launches or calls of one case. A condition keeps the values that it had first."""
        visits: dict[Site, Visit] = {}
        conditions: dict[tuple[str, int, str], Condition] = {}
        constants: dict[Constant, None] = {}
        for part in parts:
            for visit in part.visits:
                known = visits.setdefault(visit.site, visit)
                if not (visit.outcomes <= known.outcomes and visit.excused <= known.excused):
                    visits[visit.site] = Visit(
                        visit.site, known.outcomes | visit.outcomes, known.excused | visit.excused
                    )
            for each in part.conditions:
                conditions.setdefault((each.file, each.line, each.text), each)
            constants |= dict.fromkeys(part.constants)
        return cls(tuple(visits.values()), tuple(conditions.values()), tuple(constants))
