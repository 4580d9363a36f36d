"""One run of a function: the formulas of its variables, and the conditions of its statements.

The function is either running, and a scope follows it, or is only read, as a Triton kernel is.
"""

from __future__ import annotations

import ast
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpuemu_core.coverage import implied, objects
from gpuemu_core.coverage.evaluation import Evaluator
from gpuemu_core.coverage.findings import Findings
from gpuemu_core.coverage.objects import MISSING, Form, Items, Known, Value
from gpuemu_core.coverage.outline import Outline, Statement
from gpuemu_core.coverage.syntax import dotted
from gpuemu_core.coverage.terms import Term
from gpuemu_core.model.coverage import Constant

MOST_TRIPS = 32  # of a loop over a table, whose tests are then read once for each entry
_SELVES = ("self", "cls", "ctx")


class Scope(Evaluator):
    def __init__(self, outline: Outline, namespace: Mapping[str, Any], findings: Findings) -> None:
        self.outline, self.namespace, self.findings = outline, namespace, findings
        self.bound: dict[str, Value] = {}
        self.origins: dict[str, int] = {}  # the line that last set each variable
        self._shadows: dict[str, Value] = {}  # the variables of a comprehension
        findings.functions.setdefault(outline, namespace)

    def variable(self, name: str) -> Value:
        if name in self._shadows:
            return self._shadows[name]
        if name in self.outline.memory.names:
            return None
        if name in self.outline.locals:
            return self.local(name)
        return objects.wrapped(self.namespace.get(name, MISSING), f"0@{name}", True)

    def attribute(self, node: ast.Attribute) -> Value:
        remembered = self.outline.memory.names
        return None if remembered and dotted(node) in remembered else super().attribute(node)

    def local(self, name: str) -> Value:
        return self.bound.get(name)

    def label(self, name: str) -> str:
        return f"{self.origins.get(name, self.outline.function.lineno)}@{name}"

    def result_of(self, call: ast.Call) -> Value:
        return None

    def compared(self, node: ast.Compare, sides: Sequence[Value], test: Term | None) -> None:
        if test is not None and test.is_sure:
            self.findings.expressed.update((node, node.left))
        elif any(map(_holds_floats, sides)):
            self.findings.expressed.add(node)
            for side in sides:
                if isinstance(side, Term) and not side.leaves and implied.is_threshold(side.value):
                    self.findings.constants[Constant(self.outline.file, node.lineno, side.value, "value")] = (
                        None
                    )

    def note_conditions(self, statement: Statement) -> None:
        file, findings = self.outline.file, self.findings
        for test in statement.tests:
            findings.condition(file, test.lineno, self.test(test))
        for use in statement.uses:
            for each in implied.tests_of(use, self):
                findings.expressed.add(use)
                findings.condition(file, use.lineno, each)
        for generators, inner in statement.comprehensions:
            self._expand(generators, inner)
        if isinstance(node := statement.node, ast.Match) and statement.header:
            for case in node.cases:
                findings.condition(file, case.pattern.lineno, self.case_test(node, case))

    def case_test(self, match: ast.Match, case: ast.match_case) -> Term | None:
        outer = self._shadows
        self._shadows = dict(outer)
        try:
            test = implied.case_test(case, self.value(match.subject), self, self._shadows)
        finally:
            self._shadows = outer
        if test is not None:
            self.findings.expressed.add(case)
        return test

    def assigned(self, statement: Statement) -> dict[str, Value]:
        """What the variables that it sets will be. Nothing has changed yet."""
        values: dict[str, Value] = dict.fromkeys(statement.stores)
        match statement.node if values else None:
            case ast.Assign(targets=targets, value=source):
                value = self.value(source)
                for target in targets:
                    unpack(target, value, values)
            case ast.AnnAssign(target=target, value=ast.expr() as source):
                unpack(target, self.value(source), values)
            case ast.AugAssign(target=target, op=op, value=source):
                unpack(target, self.value(ast.BinOp(target, op, source)), values)
        return values

    def passed(
        self, call: ast.Call, parameters: Sequence[str], read: Callable[[ast.expr], Value]
    ) -> dict[str, Value]:
        """The arguments of a call, by the callee's names for them."""
        named = {each.arg: read(each.value) for each in call.keywords if each.arg}
        skips = bool(parameters) and parameters[0] in _SELVES
        if skips and call.args and getattr(call.args[0], "id", None) == parameters[0]:
            skips = False
        for name, argument in zip(parameters[skips:], call.args, strict=False):
            if isinstance(argument, ast.Starred):
                break
            named[name] = read(argument)
        return named

    def _expand(self, generators: Sequence[ast.comprehension], inner: Statement) -> None:
        if not generators:
            return self.note_conditions(inner)
        first, outer = generators[0], self._shadows
        items = objects.items_of(self.value(first.iter)) or [None]
        for each in items[: MOST_TRIPS if len(generators) == 1 else 4]:
            self._shadows = outer | dict.fromkeys(inner.stores if not outer else (), None)
            unpack(first.target, each, self._shadows)
            self._expand(generators[1:], inner)
        self._shadows = outer


def unpack(target: ast.expr, value: Value, into: dict[str, Value]) -> None:
    if isinstance(target, ast.Name):
        into[target.id] = value
    elif isinstance(target, ast.Tuple | ast.List):
        parts, items = target.elts, list(objects.items_of(value) or ())
        star = next((at for at, each in enumerate(parts) if isinstance(each, ast.Starred)), None)
        if star is not None and len(items) >= len(parts) - 1:
            after = range(star + 1 - len(parts), 0)
            # They count from the end, so that their names do not change with the rank.
            last = [objects.item(value, objects.wrapped(at, "", True)) for at in after]
            items = [*items[:star], Items(tuple(items[star : len(items) - len(last)])), *last]
        for at, part in enumerate(parts):
            unpack(
                getattr(part, "value", part) if at == star else part,
                items[at] if len(items) == len(parts) else None,
                into,
            )


def parameters_of(code: types.CodeType) -> Sequence[str]:
    return code.co_varnames[: code.co_argcount]


def _holds_floats(value: Value) -> bool:
    return (
        isinstance(value, Known) and type(value.value) is Form and "float" in (value.value.dtype or "float")
    )
