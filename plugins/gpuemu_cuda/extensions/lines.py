"""Gives the C++ of `load_inline` the lines that it has in the user's own files.

The strings arrive joined, and perhaps formatted or dedented, so they are found again line by line.
"""

from __future__ import annotations

import linecache
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

_OPENING = re.compile(r""".*?[=(,\[+]\s*[rRfF]{0,2}(\"\"\"|''')|^\s*[rRfF]{0,2}(\"\"\"|''')""")
_CLOSING = re.compile(r"""(\"\"\"|''').*""")
_LEAST_EVIDENCE = 12  # characters; a lone `}` could be anywhere
_LONGEST_GAP = 8  # lines that were formatted, between two that were not
_MOST_CANDIDATES = 64

_Place = tuple[str, int]


def line_directive(file: str | Path, line: int) -> str:
    quoted = re.sub(r'["\\]', r"\\\g<0>", str(file)).replace("\n", " ")
    return f'#line {line} "{quoted}"\n'


def located(text: str, generated: Path, files: Sequence[str]) -> str:
    """The text with `#line` directives. What is in none of the files keeps its line in `generated`."""
    lines = text.split("\n")
    places = _places([_essence(line) for line in lines], files)
    result, expected, can_interrupt = [], None, True
    raw_end = None
    for index, line in enumerate(lines):
        place = places.get(index, (str(generated), index + 1))
        if place != expected and can_interrupt and (line.strip() or expected is None):
            result.append(line_directive(*place))
            expected = place
        result.append(f"{line}\n")
        assert expected is not None
        expected = (expected[0], expected[1] + 1)
        if raw := re.search(r'\bR"([^\s()\\]*)\(', line):
            raw_end = f'){raw[1]}"'
        raw_end = None if raw_end is None or raw_end in line else raw_end
        can_interrupt = raw_end is None and not line.rstrip().endswith("\\")
    return "".join(result)


def _essence(line: str) -> str:
    """What is the same in a Python string's source and in its value."""
    return re.sub(r"([{}])\1+", r"\1", re.sub(r"[\s\\]", "", line))


def _spellings(line: str) -> set[str]:
    """A line of Python may begin a string, end one, or hold a whole one."""
    inside = _CLOSING.sub("", _OPENING.sub("", line, count=1))
    short = [found[2].removesuffix(r"\n") for found in re.finditer(r"""(["'])(.+?)\1""", line)]
    return set(map(_essence, (line, inside, _CLOSING.sub("", line), *short)))


def _places(wanted: Sequence[str], files: Sequence[str]) -> dict[int, _Place]:
    known: dict[_Place, set[str]] = {}
    where: dict[str, list[_Place]] = defaultdict(list)
    for file in files:
        linecache.checkcache(file)
        for number, line in enumerate(linecache.getlines(file), 1):
            known[file, number] = _spellings(line)
            for spelling in known[file, number]:
                where[spelling].append((file, number))

    def run_from(index: int, place: _Place) -> tuple[int, int]:
        """How many characters agree from here on, and over how many lines."""
        evidence = length = 0
        for step in range(len(wanted) - index):
            if step - length > _LONGEST_GAP:
                break
            text = wanted[index + step]
            # After a gap, an empty line or a brace proves nothing.
            if text in known.get((place[0], place[1] + step), ()) and (step == length or len(text) > 3):
                evidence, length = evidence + len(text), step + 1
        return evidence, length

    places: dict[int, _Place] = {}
    index = 0
    while index < len(wanted):
        candidates = where.get(wanted[index], [])[:_MOST_CANDIDATES] if wanted[index] else []
        runs = ((run_from(index, place), place) for place in candidates)
        (evidence, length), (file, first) = max(runs, key=lambda run: run[0][0], default=((0, 1), ("", 0)))
        if evidence < _LEAST_EVIDENCE:
            index += 1
            continue
        places |= {index + step: (file, first + step) for step in range(length)}
        index += length
    return places
