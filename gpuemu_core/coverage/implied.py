"""The tests that code makes without writing them out: by dividing, looking up, taking a minimum or matching."""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Iterator

from gpuemu_core.coverage import objects, terms
from gpuemu_core.coverage.evaluation import Evaluator, equality, membership
from gpuemu_core.coverage.objects import Value
from gpuemu_core.coverage.outline import CEILING_DIVISIONS
from gpuemu_core.coverage.syntax import last_name
from gpuemu_core.coverage.terms import Term, constant, infix, joined


def division_in(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """What is divided, and by what. A range's steps divide its length."""
    match node:
        case ast.BinOp(left=left, op=ast.FloorDiv() | ast.Mod(), right=right):
            return _before_rounding_up(left, right), right
        case ast.Call(func=function, args=[left, right]) if last_name(function) in {
            *CEILING_DIVISIONS,
            "divmod",
        }:
            return left, right
        case ast.Call(func=function, args=[ast.BinOp(left, ast.Div(), right)]) if (
            last_name(function) == "ceil"
        ):
            return left, right
        case ast.Call(func=function, args=[start, stop, step]) if last_name(function).endswith("range"):
            return stop if getattr(start, "value", None) == 0 else ast.BinOp(stop, ast.Sub(), start), step
    return None


def lookup_in(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """The table, and the key."""
    match node:
        case ast.Subscript(value=table, slice=key):
            return table, key
        case ast.Call(func=ast.Attribute(value=table, attr="get"), args=[key, *_]):
            return table, key
    return None


def is_threshold(value: float) -> bool:
    """Every campaign has values on both sides of zero, and none beyond infinity."""
    return value != 0 and math.isfinite(value) and not isinstance(value, bool)


def tests_of(node: ast.expr, scope: Evaluator) -> Iterator[Term]:
    found: list[Term | None] = []
    if division := division_in(node):
        if (dividend := scope.number(division[0])) and (divisor := scope.number(division[1])):
            found = [
                terms.divides(dividend, divisor) if divisor.leaves or divisor.value != 1 else constant(True)
            ]
    elif lookup := lookup_in(node):
        if objects.is_mapping(table := scope.value(lookup[0])):
            found = [membership(scope.value(lookup[1]), table)]
    elif isinstance(node, ast.Call) and last_name(node.func) in ("min", "max") and 1 < len(node.args) <= 4:
        found = [infix("<", *pair) for pair in itertools.combinations(map(scope.number, node.args), 2)]
    return filter(None, found)


def case_test(
    case: ast.match_case, subject: Value, scope: Evaluator, captured: dict[str, Value]
) -> Term | None:
    def matches(pattern: ast.pattern, value: Value) -> Term | None:
        match pattern:
            case ast.MatchValue(value=wanted):
                return equality(value, scope.value(wanted))
            case ast.MatchSingleton(value=wanted):
                return equality(value, objects.wrapped(wanted, "0@literal", True))
            case ast.MatchOr(patterns=patterns):
                return joined("or", [matches(each, value) for each in patterns])
            case ast.MatchAs(pattern=inner, name=name):
                captured[name or "_"] = value
                return matches(inner, value) if inner else constant(True)
            case ast.MatchSequence(patterns=patterns) if (items := objects.items_of(value)) is not None:
                star = next((at for at, each in enumerate(patterns) if isinstance(each, ast.MatchStar)), None)
                count, least = objects.length(value), len(patterns) - (star is not None)
                assert count is None or isinstance(count, Term)
                parts = [infix("==" if star is None else ">=", count, constant(least))]
                for at, each in enumerate(patterns if len(items) >= least else ()):
                    if at != star:
                        index = at if star is None or at < star else at - len(patterns)
                        parts.append(matches(each, objects.item(value, constant(index))))
                return joined("and", parts)
        return None

    test = matches(case.pattern, subject)
    return joined("and", [test, scope.test(case.guard)]) if case.guard else test


def _before_rounding_up(dividend: ast.expr, divisor: ast.expr) -> ast.expr:
    """`n` for `(n + block - 1) // block` and `-n // block`: it is n that leaves a remainder or none."""
    match dividend:
        case ast.BinOp(ast.BinOp(size, ast.Add(), step), ast.Sub(), ast.Constant(1)) | ast.BinOp(
            size, ast.Add(), ast.BinOp(step, ast.Sub(), ast.Constant(1))
        ) if ast.dump(step) == ast.dump(divisor):
            return size
        case ast.BinOp(size, ast.Add(), ast.Constant(int(less))) if getattr(divisor, "value", 0) == less + 1:
            return size
        case ast.UnaryOp(ast.USub(), size):
            return size
    return dividend
