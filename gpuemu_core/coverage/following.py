"""Following one frame of the kernel's code as it runs."""

from __future__ import annotations

import ast
import ctypes
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from gpuemu_core.coverage import objects
from gpuemu_core.coverage.findings import Findings
from gpuemu_core.coverage.objects import MISSING, Entry, Items, Known, Value
from gpuemu_core.coverage.outline import Outline, Statement
from gpuemu_core.coverage.ownership import memoised_source
from gpuemu_core.coverage.paths import layout_of
from gpuemu_core.coverage.plans import may_be_a_number, plan_of
from gpuemu_core.coverage.reading import Caller, Reader
from gpuemu_core.coverage.scope import MOST_TRIPS, Scope, unpack
from gpuemu_core.coverage.syntax import dotted, last_name
from gpuemu_core.coverage.terms import Term

_FEW_TRIPS = 3  # for which the tests in any other loop are read
# Whatever a class or module is called by.
_ENTRIES = ("forward", "__init__", "__call__", "call")
_CONTEXT = "ctx"  # on which an autograd function's forward leaves numbers for its backward


class Follower(Caller):
    def __init__(self, outline: Outline, frame: FrameType, findings: Findings) -> None:
        super().__init__(outline, frame.f_globals, findings)
        self.layout = layout_of(outline)
        self._plan = plan_of(outline, frame.f_globals)
        findings.functions |= self._plan.handed_on
        self.path: list[int] = []
        self.statement: Statement | None = None
        self.is_awaited = False  # Its caller is followed, and may keep its result.
        self.result: Value = None
        self.called: tuple[ast.Call, Follower] | None = None  # by the running statement
        self._variables: Mapping[str, Any] = {}  # only while a statement is read
        self._pending: dict[str, Value] = {}  # what the running statement sets
        self._node: ast.stmt = outline.body[0]
        self._has_read_muted = False
        self._turns: dict[Statement, int] = {}
        self._tables: set[ast.stmt] = set()
        self._entries: set[str] = set()  # variables of loops over tables
        self._counters: set[str] = set()  # Those of other loops hold for no whole call.
        # Reading its variables would change the dict that `locals()` gave it.
        self._may_look = not outline.sees_locals

    @property
    def needs_steps(self) -> bool:
        """One that does not may still hand its arguments on."""
        return bool(self._plan.calls or self.outline.branches)

    def enter(self, statement: Statement, frame: FrameType) -> None:
        """It is about to run."""
        self._settle()
        turns = self._turns[statement] = self._turns.get(statement, 0) + 1
        self._pending, self._node, self.called = dict.fromkeys(statement.stores), statement.node, None
        is_due = turns <= (MOST_TRIPS if self._entries else _FEW_TRIPS) and self._may_look
        if not is_due or statement not in self._plan.calls:
            return
        self._variables = _locals_of(frame)
        try:
            self._read(statement)
        finally:
            self._variables = {}

    def call_at(self, frame: FrameType, callee: str | None) -> ast.Call | None:
        """The call that the frame is making, if that is to `callee`. None stands for a launch."""
        call = self.layout.calls.get(frame.f_lasti)
        if call is None or not self._may_look:
            return None
        if callee is None:
            return call if isinstance(call.func, ast.Subscript) else None
        return call if last_name(call.func) == callee or callee in _ENTRIES else None

    def arguments(self, frame: FrameType, call: ast.Call, parameters: Sequence[str]) -> dict[str, Value]:
        self._variables = _locals_of(frame)
        try:
            return self.passed(call, parameters, self._number_in)
        finally:
            self._variables = {}

    def _number_in(self, node: ast.expr) -> Value:
        """An array is left for the callee to read."""
        if isinstance(node, ast.Name) and node.id in self.outline.locals and not self.bound.get(node.id):
            return self.value(node) if type(self._variables.get(node.id)) in (int, float, bool) else None
        return self.value(node) if may_be_a_number(node) else None

    def result_of(self, call: ast.Call) -> Value:
        """A function that is about to be followed need not be read for what it gives a variable."""
        is_assigned = isinstance(self._node, ast.Assign) and self._node.value is call
        return None if is_assigned and not memoised_source(self.callee(call)) else super().result_of(call)

    def attribute(self, node: ast.Attribute) -> Value:
        value = super().attribute(node)
        saved = self.findings.saved.get(node.attr) if dotted(node.value) == _CONTEXT else None
        return saved if saved and isinstance(value, Term) and agrees(saved, value.value) else value

    def local(self, name: str) -> Value:
        held = self._variables.get(name, MISSING)
        if (formula := self.bound.get(name)) is not None and agrees(formula, held):
            return formula
        value = objects.wrapped(held, self.label(name), name in self._entries)
        return None if name in self._counters and isinstance(value, Term) else value

    def _read(self, statement: Statement) -> None:
        if statement.is_muted:
            return self._read_muted()
        for call in self._plan.calls[statement]:
            if source := memoised_source(self.callee(call)):
                self.read_call(call, source)
        self.note_conditions(statement)
        if statement.stores:
            self._pending = {name: lasting(value) for name, value in self.assigned(statement).items()}
        match node := statement.node:
            case ast.Return(value=ast.expr() as result) if self.is_awaited:
                self.result = lasting(self.value(result))
            case ast.Assign(targets=[ast.Attribute(value=owner, attr=name)]) if dotted(owner) == _CONTEXT:
                self.findings.saved[name] = self.number(node.value)
            case ast.For(iter=table) if _is_over_a_table(table, self):
                self._tables.add(node)

    def _read_muted(self) -> None:
        """All of it at once, since which of it will run depends on earlier calls."""
        if not self._has_read_muted:
            self._has_read_muted = True
            reader = Reader(self.outline, self.namespace, self.findings, self)
            reader.bound = {name: self.local(name) for name in self.outline.locals}
            for node in self.outline.memory.outermost:
                reader.read([node])

    def _settle(self) -> None:
        """The statement before has run."""
        if not self._pending:
            return
        is_entry = self._node in self._tables
        is_counter = isinstance(self._node, ast.For) or self.outline.statements[self._node].in_loop
        for names, holds in ((self._entries, is_entry), (self._counters, is_counter and not is_entry)):
            (names.update if holds else names.difference_update)(self._pending)
        if self.called and isinstance(node := self._node, ast.Assign) and node.value is self.called[0]:
            for target in node.targets:
                unpack(target, self.called[1].result, self._pending)
        self.bound |= self._pending
        self.origins |= dict.fromkeys(self._pending, self._node.lineno)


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
