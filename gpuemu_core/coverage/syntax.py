"""Small questions about Python's syntax tree."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any

Function = ast.FunctionDef | ast.Lambda
Span = tuple[tuple[int, int], tuple[int, int]]  # from a line and column to another

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def span_of(*nodes: Any) -> Span:
    return (nodes[0].lineno, nodes[0].col_offset), (nodes[-1].end_lineno, nodes[-1].end_col_offset)


def contains(outer: Span, inner: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def own_nodes(node: ast.AST, *, comprehensions: bool = True) -> Iterator[ast.AST]:
    """In the order of the source, without what nested functions and classes hold."""
    yield node
    if not isinstance(node, _SCOPES) and (comprehensions or not isinstance(node, COMPREHENSIONS)):
        for child in ast.iter_child_nodes(node):
            yield from own_nodes(child, comprehensions=comprehensions)


def header_of(node: ast.stmt) -> Sequence[ast.AST]:
    """The parts of a statement that are in none of its blocks. The first of them runs first."""
    match node:
        case ast.If(test=test) | ast.While(test=test):
            return [test]
        case ast.For(iter=source, target=target):
            return [source, target]
        case ast.With(items=items):
            return [part for each in items for part in (each.context_expr, each.optional_vars) if part]
        case ast.Match(subject=subject, cases=cases):
            return [subject, *(each.pattern for each in cases)]
    return [] if hasattr(node, "body") else [node]


def blocks_of(node: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(node, _SCOPES):
        return []
    parts = [each.body for each in (*getattr(node, "cases", ()), *getattr(node, "handlers", ()))]
    body, other, final = (getattr(node, name, []) for name in ("body", "orelse", "finalbody"))
    return [block for block in (body, *parts, other, final) if block]


def is_test(node: ast.AST) -> bool:
    match node:
        case ast.Compare() | ast.BoolOp() | ast.UnaryOp(op=ast.Not()):
            return True
        case ast.BinOp(left=left, op=ast.BitAnd() | ast.BitOr(), right=right):
            return is_test(left) and is_test(right)
    return False


def is_about_types(test: ast.expr) -> bool:
    """Such as `bias is not None and isinstance(x, Tensor)`, which no size or value can turn."""
    match test:
        case ast.BoolOp(values=parts):
            return all(map(is_about_types, parts))
        case ast.UnaryOp(op=ast.Not(), operand=inner):
            return is_about_types(inner)
        case ast.Compare(left=ast.Name() | ast.Attribute(), ops=[ast.Is() | ast.IsNot()]):
            return True
    return isinstance(test, ast.Call) and last_name(test.func) in ("isinstance", "hasattr", "callable")


def only_raises(block: Sequence[ast.stmt]) -> bool:
    match block:
        case [*_, ast.Raise()] | [*_, ast.Assert(test=ast.Constant(value=False | 0))]:
            return True
        case [*_, ast.Expr(ast.Call(func=function, args=[ast.Constant(value=False), *_]))]:
            return last_name(function) == "static_assert"
        case [*_, ast.If(body=body, orelse=other)]:
            return only_raises(body) and only_raises(other)
    return False


def last_name(node: ast.expr) -> str:
    """`cdiv` for `triton.cdiv`."""
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        return (owner := dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None
