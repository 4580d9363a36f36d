"""Which statements of a running function are worth reading. Most only move tensors about."""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuemu_core.coverage.evaluation import NUMERIC_CALLS
from gpuemu_core.coverage.findings import Findings
from gpuemu_core.coverage.outline import Outline, Statement
from gpuemu_core.coverage.ownership import memoised_source
from gpuemu_core.coverage.reading import Caller
from gpuemu_core.coverage.syntax import dotted, last_name


class Plan(NamedTuple):
    calls: Mapping[Statement, list[ast.Call]]  # for each statement to read, the calls that may be memoised
    handed_on: Mapping[Outline, Mapping[str, Any]]  # functions that it passes to others


class _Namespace:
    """Lets a function's globals be part of a cache's key."""

    def __init__(self, names: Mapping[str, Any]) -> None:
        self.names = names

    def __hash__(self) -> int:
        return id(self.names)

    def __eq__(self, other: Any) -> bool:
        return self.names is other.names


def plan_of(outline: Outline, namespace: Mapping[str, Any]) -> Plan:
    return _plan(outline, _Namespace(namespace))


@functools.lru_cache(4096)
def _plan(outline: Outline, namespace: _Namespace) -> Plan:
    scope = Caller(outline, namespace.names, Findings())

    def may_be_memoised(call: ast.Call) -> bool:
        root, _, rest = (dotted(call.func) or "").partition(".")
        if root in outline.locals:
            return not rest or root == "self"
        return bool(root and memoised_source(scope.callee(call)))

    planned = {}
    for statement in outline.statements.values():
        for call in statement.calls:
            scope.meet_functions(call)
        calls = list(filter(may_be_memoised, statement.calls))
        has_tests = statement.tests or statement.uses or statement.comprehensions
        is_special = statement.is_muted or isinstance(statement.node, ast.For | ast.Match)
        if calls or has_tests or is_special or may_be_a_number(getattr(statement.node, "value", None)):
            planned[statement] = calls
    return Plan(planned, scope.findings.functions)


def may_be_a_number(node: ast.expr | None) -> bool:
    """Or hold some. The result of one of the kernel's own functions is learnt by following that."""
    match node:
        case None | ast.Lambda() | ast.JoinedStr():
            return False
        case ast.Call(func=function):
            return last_name(function) in NUMERIC_CALLS
    return True
