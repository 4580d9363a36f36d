"""Seeing the buffers of Inductor's code as it runs.

The kernels stay as they are. The Python that launches them gets a line before each buffer is let go, which hands
it to the thread's tap, if there is one. That line needs nothing of gpuemu's, so cached code runs without it.
"""

from __future__ import annotations

import ast
import contextlib
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

_TAP = "gpuemu_tap"
_LOOK_UP = f"{_TAP} = getattr(__import__('threading').current_thread(), {_TAP!r}, None)"
# A custom operator may call another compiled graph, whose nodes have the same names.
_OWN_ONLY = f"if {_TAP} and {_TAP}.graph != {{!r}}: {_TAP} = None"
_TAPPED = re.compile(rf"if {_TAP}: {_TAP}\('([^']+)'")
_LAUNCHERS = re.compile(r"call|partition_\d+")
_FILLS_NOTHING = re.compile(r"empty_strided.*|reinterpret_tensor|alloc_from_pool|assert_.*")


class Tap(Protocol):
    graph: str  # the digest of the one whose buffers it wants

    def __call__(self, name: str, tensor: Any) -> None: ...


def current() -> Any:
    return getattr(threading.current_thread(), _TAP, None)


@contextlib.contextmanager
def tapping(tap: Tap | None) -> Iterator[None]:
    before = current()
    setattr(threading.current_thread(), _TAP, tap)
    try:
        yield
    finally:
        setattr(threading.current_thread(), _TAP, before)


def names_in(code: str) -> set[str]:
    return set(_TAPPED.findall(code))


def with_taps(code: str, graph: str, names: Mapping[str, Sequence[str]]) -> str:
    """`names` says what the tap is to call each buffer."""
    added: dict[int, list[str]] = {}

    def add(statement: ast.stmt, line: str) -> None:
        added.setdefault(statement.lineno - 1, []).append(line)

    for function in ast.walk(ast.parse(code)):
        if not isinstance(function, ast.FunctionDef) or not _LAUNCHERS.fullmatch(function.name):
            continue
        add(function.body[0], _LOOK_UP)
        add(function.body[0], _OWN_ONLY.format(graph))
        # A buffer that one kernel both makes and overwrites is renamed before it holds anything.
        filled: set[str] = set()
        statements = list(_statements(function.body))
        overdue = _pooled_by_end(statements)
        for at, statement in enumerate(statements):
            mentioned = _names(statement)
            # A branch or a loop may let go of a buffer too, and what it makes may not be there afterwards.
            if isinstance(statement, ast.Delete | ast.If | ast.While | ast.For):
                deletes = (each for each in ast.walk(statement) if isinstance(each, ast.Delete))
                going = sorted(filled.intersection(name for each in deletes for name in _names(each)))
            elif isinstance(statement, ast.Return):
                going = sorted({*filled, *mentioned})
            else:
                going = []
                filled.update(mentioned if _may_fill(statement) else ())
            going += sorted(filled.intersection(overdue.get(at, ())).difference(going))
            filled.difference_update(going)
            for buffer in going:
                for name in names.get(buffer, ()):
                    add(statement, f"if {_TAP}: {_TAP}({name!r}, {buffer})")
    lines = code.split("\n")
    for at in sorted(added, reverse=True):
        indent = lines[at][: len(lines[at]) - len(lines[at].lstrip())]
        lines[at:at] = [indent + line for line in added[at]]
    return "\n".join(lines)


def _pooled_by_end(statements: Sequence[ast.stmt]) -> Mapping[int, Sequence[str]]:
    """With `memory_planning`, a buffer keeps its name after its place in the pool has gone to another."""
    ends: dict[str, int] = {}
    for at, statement in enumerate(statements):
        names = [] if isinstance(statement, ast.Delete) else _names(statement)
        ends |= {name: at + 1 for name in names if name in ends}
        if isinstance(statement, ast.Assign) and "alloc_from_pool" in names:
            ends[names[0]] = at + 1
    by_end: dict[int, list[str]] = {}
    for name, end in ends.items():
        by_end.setdefault(end, []).append(name)
    return by_end


def _names(statement: ast.stmt) -> list[str]:
    return [each.id for each in ast.walk(statement) if isinstance(each, ast.Name)]


def _statements(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        yield from _statements(statement.body) if isinstance(statement, ast.With) else [statement]


def _may_fill(statement: ast.stmt) -> bool:
    value = getattr(statement, "value", None)
    is_plain_call = isinstance(value, ast.Call) and isinstance(value.func, ast.Name)
    return not (isinstance(value, ast.Name) or (is_plain_call and _FILLS_NOTHING.fullmatch(value.func.id)))  # type: ignore[union-attr]
