"""Reading a function with the values of its arguments, where it does not run as Python.

That is so of a Triton kernel, and of a function behind a cache or a compiler.
"""

from __future__ import annotations

import ast
import contextlib
import types
from collections.abc import Mapping, Sequence
from typing import Any, Self

from gpuemu_core.coverage import objects
from gpuemu_core.coverage.findings import Findings
from gpuemu_core.coverage.objects import Known, Value
from gpuemu_core.coverage.outline import Outline, Statement, outline_of
from gpuemu_core.coverage.ownership import is_own, memoised_source, triton_source
from gpuemu_core.coverage.scope import MOST_TRIPS, Scope, parameters_of, unpack
from gpuemu_core.coverage.syntax import only_raises
from gpuemu_core.coverage.terms import Term
from gpuemu_core.model.coverage import OUTCOMES

_MOST_DEPTH = 4
_MOST_STATEMENTS = 2000  # that one reading goes through, with its callees
_LONGEST_HELPER = 24  # statements, of a function that is read only for its result


class Caller(Scope):
    """A scope that can read the functions which it calls."""

    depth = 0

    def result_of(self, call: ast.Call) -> Value:
        function = self.callee(call)
        function = triton_source(function) or memoised_source(function) or function
        outline = outline_of(function.__code__) if is_own(function) else None
        if outline is None or len(outline.statements) > _LONGEST_HELPER or self.depth >= _MOST_DEPTH:
            return None
        arguments = self.passed(call, parameters_of(outline.code), self.value)
        reader = Reader(outline, function.__globals__, Findings(), self)
        reader.is_for_result = True
        return reader.given(function, arguments, _spreads(call)).read()

    def callee(self, call: ast.Call) -> Any:
        found = self.value(call.func) if isinstance(call.func, ast.Name | ast.Attribute) else None
        return found.value if isinstance(found, Known) else None

    def read_call(self, call: ast.Call, function: types.FunctionType) -> None:
        if self.depth < _MOST_DEPTH and (outline := outline_of(function.__code__)):
            arguments = self.passed(call, parameters_of(outline.code), self.value)
            reader = Reader(outline, function.__globals__, self.findings, self)
            reader.given(function, arguments, _spreads(call)).read()

    def meet_functions(self, call: ast.Call) -> None:
        """One that is handed on, as to `pallas_call` or `scan`, gives its constants at least."""
        for argument in call.args[:3]:
            found = self.value(argument) if isinstance(argument, ast.Name) else None
            if (
                isinstance(found, Known)
                and is_own(found.value)
                and (outline := outline_of(found.value.__code__))
            ):
                self.findings.functions.setdefault(outline, found.value.__globals__)


class Reader(Caller):
    def __init__(
        self, outline: Outline, namespace: Mapping[str, Any], findings: Findings, caller: Caller | None = None
    ) -> None:
        super().__init__(outline, namespace, findings)
        self.is_for_result = False
        self.depth = caller.depth + 1 if caller else 0
        self._budget: list[int] = caller._budget if isinstance(caller, Reader) else [_MOST_STATEMENTS]
        self._results: list[Value] = []

    def given(
        self, function: types.FunctionType, arguments: Mapping[str, Value], spreads: bool = False
    ) -> Self:
        """With `spreads`, the call has `*args` or `**kwargs`, so no parameter is sure to have its default."""
        for name, cell in zip(self.outline.code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                self.bound[name] = objects.wrapped(cell.cell_contents, self.label(name))
        self.bound |= ({} if spreads else _defaults(function)) | dict(arguments)
        return self

    def read(self, block: Sequence[ast.stmt] | None = None) -> Value:
        """What it returns, if that is sure."""
        self._block(block or self.outline.body)
        return self._results[0] if len(self._results) == 1 else None

    def _block(self, block: Sequence[ast.stmt]) -> bool:
        """Whether its end is reached."""
        return all(self._statement(self.outline.statements[node]) for node in block)

    def _statement(self, statement: Statement) -> bool:
        self._budget[0] -= 1
        if self._budget[0] < 0:
            self._results += [None, None]
            return False
        if not self.is_for_result:
            self.findings.statements.add(statement)
            self.note_conditions(statement)
            self._follow_calls(statement)
            for choice in statement.choices:
                self._decide(choice, self.test(choice.test))
        match node := statement.node:
            case ast.Return(value=result):
                self._results.append(self.value(result) if result and self.is_for_result else None)
                return False
            case ast.Raise():
                return False
            case ast.If(test=test, body=body, orelse=other):
                taken = self._decide(node, self.test(test))
                if taken is None and (only_raises(body) or only_raises(other)):
                    taken = only_raises(other)
                return self._either(node) if taken is None else self._block(body if taken else other)
            case ast.Match(cases=cases):
                for case in cases:
                    if (taken := self._decide(case, self.case_test(node, case))) is not False:
                        self.bound |= dict.fromkeys(statement.stores)
                        return self._block(case.body) if taken else self._either(node)
                return True
            case ast.With(body=body):
                self.bound |= dict.fromkeys(statement.stores)
                return self._block(body)
            case ast.For(target=target, iter=source) if objects.is_table(table := self.value(source)):
                return self._either(node, target, (objects.items_of(table) or [None])[:MOST_TRIPS])
        if statement.blocks:
            return self._either(node)
        self.bound |= self.assigned(statement)
        return True

    def _either(
        self, node: ast.stmt, target: ast.expr | None = None, items: Sequence[Value] = (None,)
    ) -> bool:
        """Reads blocks that may or may not run. What they set is unknown afterwards, and within a loop."""
        statement = self.outline.statements[node]
        unknown: dict[str, Value] = dict.fromkeys(statement.all_stores)
        before = self.bound | unknown if isinstance(node, ast.For | ast.While) else self.bound
        for each in items:
            for block in statement.blocks:
                self.bound = dict(before)
                if target is not None:
                    unpack(target, each, self.bound)
                self._block(block)
        self.bound = before | unknown
        return True

    def _decide(self, node: ast.AST, test: Term | None) -> bool | None:
        if test is None:
            return None
        if (branch := self.outline.branches.get(node)) and not self.is_for_result:
            if test.is_sure:
                self.findings.visit(branch.site, ["true" if test.value else "false"], branch.excused)
            else:
                self.findings.visit(branch.site, [], OUTCOMES["branch"])
        return bool(test.value) if test.is_sure else None

    def _follow_calls(self, statement: Statement) -> None:
        for call in statement.calls:
            function = self.callee(call)
            function = triton_source(function) or memoised_source(function) or function
            if is_own(function):
                self.read_call(call, function)
            else:
                self.meet_functions(call)


def _defaults(function: types.FunctionType) -> dict[str, Value]:
    names = reversed(parameters_of(function.__code__))
    given = dict(zip(names, reversed(function.__defaults__ or ()), strict=False)) | (
        function.__kwdefaults__ or {}
    )
    return {name: objects.wrapped(value, f"0@{name}", True) for name, value in given.items()}


def _spreads(call: ast.Call) -> bool:
    return any(isinstance(each, ast.Starred) for each in call.args) or any(
        not each.arg for each in call.keywords
    )
