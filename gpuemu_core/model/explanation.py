"""What `gpuemu explain` found: data first, text last."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.verdict import Comparison


@dataclass(frozen=True)
class Line:
    file: str
    line: int
    text: str = ""  # empty if the file cannot be read
    last: int = 0  # of a statement that goes on over more lines

    def __str__(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}" + f"-{self.last}" * (self.last > self.line)


@dataclass(frozen=True)
class Event:
    """Something that one program or thread did: the store of the worst element, or an access that faulted."""

    what: str  # "stored output[0, 3]"
    line: Line
    kernel: str
    who: str  # "program (1, 0, 0)"; empty for the framework's work


@dataclass(frozen=True)
class Link:
    """One line of the chain, with all its trips folded."""

    line: Line
    kernel: str
    role: str  # "value", "address" or "condition": how it bears on the element
    variable: str  # may be empty
    value: str  # "1.25", or "-3.1 to 2.2 in 64 lanes"
    trips: int = 1


@dataclass(frozen=True)
class Suspect:
    line: Line
    reasons: Sequence[str]


@dataclass(frozen=True)
class Causes:
    """What the traced runs show."""

    events: Sequence[Event] = ()
    suspects: Sequence[Suspect] = ()  # the likeliest first
    chain: Sequence[Link] = ()  # in the order in which they ran
    unknown: Sequence[str] = ()  # what could not be found out, and why
    tile: Sequence[int] = ()  # along each axis of the result, what one store covers


@dataclass(frozen=True)
class Traced:
    """What the process that ran a shrunk case has to say of it."""

    causes: Causes
    axes: Sequence[str] = ()  # of the failing result
    arrays: bytes = b""  # its comparison, as the store encodes one
    sources: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Inquiry:
    """A failure as it is today, shrunk and traced."""

    header: Header
    found: CaseResult
    shrunk: CaseResult
    passes: Sequence[str]  # what sets apart each case next to it that passes
    traced: Traced


@dataclass(frozen=True)
class Picture:
    title: str  # "as found", "shrunk"
    comparison: Comparison
    axes: Sequence[str] = ()  # their names, if known
    tile: Sequence[int] = ()  # empty if it is not known


@dataclass(frozen=True)
class Explanation:
    header: Header
    found: CaseResult
    shrunk: CaseResult | None = None  # None if the kernel was not run, or the case cannot be changed
    nearest_pass: str | None = None  # "N=64 in place of N=65"
    causes: Causes = Causes()
    pictures: Sequence[Picture] = ()
    sources: Mapping[str, str] = field(default_factory=dict)  # the text of each file that `causes` names
