"""The cases in this folder's programs, and what compute-sanitizer said of each on a GPU."""

import re
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).parent
RECORD = FOLDER / "compute_sanitizer.txt"
TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")

_CASE = re.compile(r"^namespace (\w+) \{$.*?^(FAULT|HANG|CORRECT)\(\1\)$", re.MULTILINE | re.DOTALL)
_MARK = re.compile(r"// finds (\w+)(?: of (\w+))?$", re.MULTILINE)


@dataclass(frozen=True)
class Case:
    source: Path
    name: str
    variant: str  # "fault" or "correct"
    kind: str = ""
    variable: str = ""
    lines: tuple[int, ...] = ()  # a finding names one of them
    may_hang: bool = False
    flags: str = ""

    def __str__(self):
        return f"{self.name}-{self.variant}{self.flags}"


def cases():
    for source in sorted(FOLDER.glob("*.cu")):
        text = source.read_text()
        for match in _CASE.finditer(text):
            name, macro = match.groups()
            if macro != "CORRECT":
                marks = list(_MARK.finditer(text, *match.span()))
                ((kind, variable),) = {mark.groups("") for mark in marks}
                lines = tuple(text.count("\n", 0, mark.start()) + 1 for mark in marks)
                yield Case(source, name, "fault", kind, variable, lines, macro == "HANG")
            yield Case(source, name, "correct")


def recorded():
    """For each case that ran on the GPU: how it ended by itself, and the tools that flagged it."""
    rows = [line.split() for line in RECORD.read_text().splitlines() if not line.startswith("#")]
    return {case: (alone, tools) for case, alone, *tools in rows}
