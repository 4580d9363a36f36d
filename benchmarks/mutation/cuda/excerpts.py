"""Finding a function in C++ source, and the bounds of an expression in it."""

import re
from dataclasses import dataclass
from pathlib import Path

from gpuemu_core.base.errors import UsageError

_NOT_CODE = re.compile(r"//.*|/\*[\s\S]*?\*/|^[ \t]*#.*", re.MULTILINE)
_DEPTH = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


@dataclass(frozen=True)
class Excerpt:
    path: Path
    line: int
    text: str


def code_of(text: str) -> str:
    """The text with blanks for comments and directives, so that every position stays."""
    return _NOT_CODE.sub(lambda found: re.sub(r".", " ", found[0]), text)


def closing(code: str, opening: int) -> int:
    """The position of the bracket that closes the one at `opening`."""
    depth = 0
    for at in range(opening, len(code)):
        depth += _DEPTH.get(code[at], 0)
        if depth == 0:
            return at
    raise ValueError(f"nothing closes {code[opening : opening + 40]!r}")


def arguments(code: str, opening: int) -> list[tuple[int, int]]:
    """Where each argument or parameter starts and ends."""
    spans, start, depth, end = [], opening + 1, 0, closing(code, opening)
    for at in range(start, end):
        depth += _DEPTH.get(code[at], 0)
        if code[at] == "," and depth == 0:
            spans.append((start, at))
            start = at + 1
    return [*spans, (start, end)]


def operands(code: str, start: int, end: int) -> tuple[int, int]:
    """Where the comparison whose operator is `code[start:end]` starts and ends."""

    def reach(at: int, step: int) -> int:
        depth = 0
        while True:
            depth += step * _DEPTH.get(code[at], 0)
            is_scope = "::" in code[at - 1 : at + 2]
            if depth < 0 or (depth == 0 and code[at] in "&|?:;,=" and not is_scope):
                return at
            at += step

    first = reach(start - 1, -1) + 1
    lead = re.match(r"\s*(return\s+)?", code[first:])
    assert lead is not None
    return first + lead.end(), reach(end, 1)


def excerpt(path: Path, name: str) -> Excerpt:
    """The first definition of a function or struct, with its template line."""
    text = path.read_text(encoding="utf-8")
    code = code_of(text)
    found = re.search(rf"(struct {name}|(?<=[\w>*&])\s+{name}\([^;{{]*\))\s*\{{", code)
    if found is None:
        raise UsageError(f"{path} does not define {name}")
    start = max(code.rfind(mark, 0, found.start()) for mark in ";{}") + 1
    start = len(code) - len(code[start:].lstrip())
    end = closing(code, found.end() - 1) + 1
    return Excerpt(path, text.count("\n", 0, start) + 1, text[start : end + code.startswith(";", end)])
