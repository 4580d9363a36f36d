"""The numbers that a function compares with, divides by and looks up, whether or not it came to them."""

from __future__ import annotations

import ast
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpuemu_core.coverage import implied, objects
from gpuemu_core.coverage.findings import Findings
from gpuemu_core.coverage.objects import Value
from gpuemu_core.coverage.outline import Outline
from gpuemu_core.coverage.scope import Scope
from gpuemu_core.coverage.syntax import last_name, own_nodes
from gpuemu_core.coverage.terms import Number, Term
from gpuemu_core.model.coverage import Constant

# These hold elements to the numbers that they are given.
_CLAMPS = frozenset(
    {"clamp", "clip", "clamp_min", "clamp_max", "clip_by_value", "minimum", "maximum", "fmin", "fmax"}
    | {"hardtanh", "threshold", "softplus", "gt", "ge", "lt", "le"}
    | {"greater", "greater_equal", "less", "less_equal"}
)
# A comparison inside one of these, or of its result, is of elements.
_ELEMENTWISE = frozenset({"where", "masked_fill", "select", "any", "all"})
_REDUCTIONS = frozenset({"abs", "max", "min", "amax", "amin", "sum", "mean", "norm", "item", "std", "var"})
_MOST_PER_NODE = 64

_found: weakref.WeakKeyDictionary[Outline, Mapping[ast.AST, Sequence[Constant]]] = weakref.WeakKeyDictionary()


def remaining(findings: Findings) -> Iterator[Constant]:
    """Those that are in no condition of this call."""
    for outline, namespace in findings.functions.items():
        if outline not in _found:
            _found[outline] = _constants(outline, namespace)
        for node, constants in _found[outline].items():
            if node not in findings.expressed:
                yield from constants


def _constants(outline: Outline, namespace: Mapping[str, Any]) -> dict[ast.AST, list[Constant]]:
    scope, found = Scope(outline, namespace, Findings()), {}
    arguments = outline.function.args
    for parameter, default in zip(reversed(arguments.args), reversed(arguments.defaults), strict=False):
        scope.bound[parameter.arg] = scope.value(default)
    for statement in outline.statements.values():
        nested = [statement.node] if isinstance(statement.node, ast.FunctionDef) else []
        nodes = [each for part in (*statement.header, *nested) for each in ast.walk(part)]
        nodes += getattr(statement.node, "cases", ())
        on_elements = {
            inner
            for each in nodes
            if isinstance(each, ast.Call) and _name(each) in _ELEMENTWISE
            for inner in own_nodes(each)
        }
        for node in nodes:
            place: Any = node.pattern if isinstance(node, ast.match_case) else node
            numbers = list(dict.fromkeys(_numbers(node, scope, node in on_elements)))[:_MOST_PER_NODE]
            if numbers:
                found[node] = [Constant(outline.file, place.lineno, *each) for each in numbers]
        scope.bound |= scope.assigned(statement)
    return found


def _numbers(node: ast.AST, scope: Scope, on_elements: bool) -> Iterator[tuple[Number, Any]]:
    def within(*parts: ast.expr) -> list[Number]:
        return [number for part in parts for number in _flattened(scope.value(part))]

    sizes: list[Number] = []
    values: list[Number] = []
    if division := implied.division_in(node):
        yield from ((each, "divisor") for each in within(division[1]) if isinstance(each, int) and each > 1)
    elif lookup := implied.lookup_in(node):
        sizes = within(lookup[0]) if objects.is_mapping(scope.value(lookup[0])) else []
    elif isinstance(node, ast.Compare):
        sides = [node.left, *node.comparators]
        numbers = within(*sides)
        of_elements = any(isinstance(each, ast.Call) and _name(each) in _REDUCTIONS for each in sides)
        values = [each for each in numbers if isinstance(each, float) or on_elements or of_elements]
        sizes = [] if of_elements else numbers  # `where` chooses by positions as well.
    elif isinstance(node, ast.match_case):
        sizes = within(*(each.value for each in ast.walk(node.pattern) if isinstance(each, ast.MatchValue)))
    elif isinstance(node, ast.Call) and _name(node) in _CLAMPS:
        values = within(*node.args, *(each.value for each in node.keywords))
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and _name(node) in ("min", "max"):
        sizes = within(*node.args)
        values = [each for each in sizes if isinstance(each, float)]
    yield from ((each, "size") for each in sizes if isinstance(each, int) and each > 1)
    yield from ((each, "value") for each in values if implied.is_threshold(each))


def _flattened(value: Value, depth: int = 3) -> Iterator[Number]:
    if isinstance(value, Term):
        yield from [value.value] if not value.leaves else []
    elif depth and objects.is_table(value):
        for each in objects.items_of(value) or ():
            yield from _flattened(each, depth - 1)


def _name(call: ast.Call) -> str:
    return last_name(call.func).rstrip("_")
