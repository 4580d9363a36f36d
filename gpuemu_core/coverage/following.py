"""Following one frame of the kernel's code as it runs."""

from __future__ import annotations

import ast
import ctypes
import itertools
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from gpuemu_core.coverage import objects
from gpuemu_core.coverage.findings import Findings
from gpuemu_core.coverage.objects import MISSING, Entry, Items, Known, Value
from gpuemu_core.coverage.outline import Outline, Statement
from gpuemu_core.coverage.ownership import is_own, memoised_source
from gpuemu_core.coverage.paths import layout_of
from gpuemu_core.coverage.reading import Caller
from gpuemu_core.coverage.scope import MOST_TRIPS, Scope
from gpuemu_core.coverage.syntax import last_name
from gpuemu_core.coverage.terms import Term

_FEW_TRIPS = 3  # for which the tests in any other loop are read
_SEES_LOCALS = frozenset({"locals", "vars", "eval", "exec"})
# Whatever a class or module is called by.
_ENTRIES = ("forward", "__init__", "__call__", "call")


class Follower(Caller):
    def __init__(self, outline: Outline, frame: FrameType, findings: Findings) -> None:
        super().__init__(outline, frame.f_globals, findings)
        self.layout = layout_of(outline)
        self.path: list[int] = []
        self.statement: Statement | None = None
        self._variables: Mapping[str, Any] = {}  # only while a statement is read
        self._pending: dict[str, Value] = {}  # what the running statement sets
        self._line = 0
        self._turns: dict[Statement, int] = {}
        self._entries: set[str] = set()  # variables of loops over tables
        self._counters: set[str] = set()  # Those of other loops hold for no whole call.
        # Reading its variables would change the dict that `locals()` gave it.
        self._may_look = _SEES_LOCALS.isdisjoint(outline.code.co_names)

    def enter(self, statement: Statement, frame: FrameType) -> None:
        """It is about to run."""
        self._settle()
        turns = self._turns[statement] = self._turns.get(statement, 0) + 1
        self._pending, self._line = dict.fromkeys(statement.stores), statement.node.lineno
        if turns > (MOST_TRIPS if self._entries else _FEW_TRIPS) or not self._may_look:
            return
        self._variables = _locals_of(frame)
        try:
            self._read(statement)
        finally:
            self._variables = {}

    def arguments(self, frame: FrameType, callee: str | None, parameters: Sequence[str]) -> dict[str, Value]:
        """Of the call that the frame is making, if that is to `callee`. None stands for a launch."""
        place = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        call = self.outline.calls.get((place[1], place[3]))
        if call is None or not self._may_look:
            return {}
        if callee is None:
            is_that_call = isinstance(call.func, ast.Subscript)
        else:
            is_that_call = last_name(call.func) == callee or callee in _ENTRIES
        self._variables = _locals_of(frame)
        try:
            return self.passed(call, parameters) if is_that_call else {}
        finally:
            self._variables = {}

    def local(self, name: str) -> Value:
        held = self._variables.get(name, MISSING)
        if (formula := self.bound.get(name)) is not None and agrees(formula, held):
            return formula
        value = objects.wrapped(held, self.label(name), name in self._entries)
        return None if name in self._counters and isinstance(value, Term) else value

    def _read(self, statement: Statement) -> None:
        for call in statement.calls:
            function = self.callee(call)
            if source := memoised_source(function) or (statement.is_muted and is_own(function) and function):
                self.read_call(call, source)
            else:
                self.meet_functions(call)
        if statement.is_muted:
            return
        self.note_conditions(statement)
        self._pending = {name: lasting(value) for name, value in self.assigned(statement).items()}
        if isinstance(node := statement.node, ast.For) and _is_over_a_table(node.iter, self):
            self._entries.update(statement.stores)
            return
        self._entries.difference_update(statement.stores)
        if isinstance(node, ast.For) or statement.in_loop:
            self._counters.update(statement.stores)
        else:
            self._counters.difference_update(statement.stores)

    def _settle(self) -> None:
        self.bound |= self._pending
        self.origins |= dict.fromkeys(self._pending, self._line)


def agrees(formula: Value, held: Any) -> bool:
    """Whether a variable holds what its formula says. Code that was not followed may have changed it."""
    if isinstance(formula, Term):
        kind = type(held)
        if kind is int or kind is float or kind is bool:
            return bool(held == formula.value) or (kind is bool and not formula.is_sure)
        return False
    if isinstance(formula, Entry):
        return (held is not None) == formula.is_there.value
    if isinstance(formula, Known):
        return formula.value is held
    if not isinstance(formula, Items) or type(held) not in (tuple, list, set, dict):
        return False
    return len(held) == len(formula.items) and (
        not formula.is_sequence or all(map(agrees, formula.items, held))
    )


def lasting(value: Value) -> Value:
    """What may be kept of it. Keeping an object of the call would delay the freeing of its memory."""
    if isinstance(value, Items):
        return value._replace(items=tuple(map(lasting, value.items)))
    return None if isinstance(value, Known) and not value.is_fixed else value


def _is_over_a_table(source: ast.expr, scope: Scope) -> bool:
    match source:
        case ast.Call(func=ast.Attribute(value=table, attr="items" | "keys" | "values")):
            return _is_over_a_table(table, scope)
        case ast.Call(func=ast.Name(id="sorted" | "reversed" | "enumerate"), args=[table]):
            return _is_over_a_table(table, scope)
    return _is_constant(scope.value(source))


def _is_constant(value: Value) -> bool:
    if isinstance(value, Items):
        return all(map(_is_constant, value.items))
    return not value.leaves if isinstance(value, Term) else isinstance(value, Known) and value.is_fixed


def _locals_of(frame: FrameType) -> Mapping[str, Any]:
    """Before Python 3.13 a frame keeps the dict that it gives out, and so keeps alive what the code drops."""
    shared = frame.f_locals
    if type(shared) is not dict:
        return shared
    copy = shared.copy()
    if sys.version_info < (3, 12):
        _write_back(frame, 0)  # Tracing would otherwise do that later, from the emptied dict.
    shared.clear()
    return copy


if sys.version_info < (3, 12):
    _write_back = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)(
        ("PyFrame_LocalsToFast", ctypes.pythonapi)
    )
