"""The source text at a place. A Python statement of several lines counts as one."""

from __future__ import annotations

import ast
import functools
import linecache
import math
import re
from collections.abc import Iterator

from gpuemu_core.model.explanation import Line
from gpuemu_core.model.trace import Place

_ASSIGNED = re.compile(r"([A-Za-z_]\w*)(?:\[[^=;]*\])?\s*(?:[-+*/|&^]|<<|>>)?(?:=(?!=)|\bin\b)")
_UNPACKS = re.compile(r"\w+\s*,[\w\s,]*=")
_BRACKETED = re.compile(r"\([^()]*(\(([^()]*)\)[^()]*)*\)")
_IF = re.compile(r"\s*(\} else )?if\b")
_LOOP = re.compile(r"\s*(for|while)\b")


def text_of(file: str) -> str:
    return "".join(linecache.getlines(file))


def line_at(place: Place) -> Line:
    first, last = _statements(text_of(place.file)).get(place.line, (place.line, place.line))
    parts = [linecache.getline(place.file, number).strip() for number in range(first, last + 1)]
    text = (
        " ".join(parts).replace("( ", "(").replace(", )", ")").replace(" )", ")")
        if last > first
        else parts[0]
    )
    return Line(place.file, first, text, last)


def assigned_in(text: str) -> str:
    """The first variable that a statement sets, if any. Of `a, b = ...` nothing says which is meant."""
    if _UNPACKS.match(text):
        return ""
    return str(next(iter(_ASSIGNED.findall(_BRACKETED.sub("", text))), ""))


def loop_around(place: Place) -> Place | None:
    """A compiler leaves no step on the line of a loop that it has unrolled."""
    return _around(place, _LOOP)


def if_around(place: Place) -> Place | None:
    """Nor on that of a test whose outcome it knows."""
    return _around(place, _IF)


def _around(place: Place, opening: re.Pattern[str]) -> Place | None:
    """Going by indentation."""
    depth = math.inf
    for above, text in _upwards(place):
        if (
            text.strip(" {\t\n")
            and (indent := len(text) - len(text.lstrip())) < depth
            and text[indent] != "#"
        ):
            if opening.match(text):
                return above
            depth = indent
    return None


def first_set_to(value: float, place: Place) -> Place | None:
    """Where the variable that `place` sets starts out as this literal. A compiler moves that to another line."""
    name = assigned_in(line_at(place).text)
    setting = re.compile(rf"\w\s+{name}\s*=\s*(-?\d+\.?\d*(?:e[-+]?\d+)?)?")
    for above, text in _upwards(place) if name else ():
        if found := setting.search(text):
            return above if found[1] and math.isclose(float(found[1]), value, rel_tol=1e-6) else None
    return None


def _upwards(place: Place) -> Iterator[tuple[Place, str]]:
    for number in range(place.line, 0, -1):
        yield Place(place.file, number), linecache.getline(place.file, number)


@functools.lru_cache(16)
def _statements(text: str) -> dict[int, tuple[int, int]]:
    """By each line of one that has several, its first and last. C++ has none, nor has C++ in a string."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return {}
    spans: dict[int, tuple[int, int]] = {}
    for node in ast.walk(tree):
        head = getattr(node, "test", None) or getattr(node, "iter", None) or node
        is_simple = isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr | ast.Return)
        if isinstance(node, ast.If | ast.While | ast.For) or (is_simple and not _has_long_string(node)):
            span = node.lineno, head.end_lineno or node.lineno  # type: ignore[attr-defined,union-attr]
            spans |= dict.fromkeys(range(span[0], span[1] + 1), span)
    return spans


def _has_long_string(node: ast.AST) -> bool:
    strings = (each for each in ast.walk(node) if isinstance(each, ast.Constant | ast.JoinedStr))
    return any(each.end_lineno != each.lineno for each in strings)
