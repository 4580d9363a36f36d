"""Integer expressions over dimension names, such as `2*H` or `Hq % Hkv == 0`. Parsed, never evaluated as code."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuemu_core.base.errors import UsageError

MAX_LENGTH = 200
_MAX_CONSTANT = 1 << 40

# Sizes are ints, or one of them an array of candidates: the solver tries them all at once.
Evaluator = Callable[[Mapping[str, Any]], Any]

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: np.floor_divide,
    ast.Div: np.floor_divide,
    ast.Mod: np.mod,
    ast.BitAnd: operator.and_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
}
_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "min": np.minimum,
    "max": np.maximum,
    "cdiv": lambda a, b: -np.floor_divide(-a, b),
}


@dataclass(frozen=True)
class Expression:
    text: str
    names: frozenset[str] = field(compare=False)
    evaluator: Evaluator = field(compare=False, repr=False)

    def __call__(self, sizes: Mapping[str, Any]) -> Any:
        if self.text in sizes:
            return sizes[self.text]
        with np.errstate(all="ignore"):
            return self.evaluator(sizes)

    @property
    def is_name(self) -> bool:
        return self.text in self.names


def variable(name: str) -> Expression:
    return Expression(name, frozenset([name]), operator.itemgetter(name))


def parse_expression(text: object) -> Expression:
    if not isinstance(text, str | int):
        raise UsageError(f"expected an expression as text, such as 'H % 2 == 0', not {type(text).__name__}")
    source = " ".join(str(text).split())
    if len(source) > MAX_LENGTH:
        raise UsageError(f"expression {source[:30]!r}... is longer than {MAX_LENGTH} characters")
    names: set[str] = set()
    try:
        tree = ast.parse(source, mode="eval").body
        return Expression(ast.unparse(tree), evaluator=_compile(tree, names), names=frozenset(names))
    except (SyntaxError, ValueError, KeyError):
        raise UsageError(
            f"cannot read {source!r}: use names, whole numbers, + - * // %, comparisons, and, or, min, max, cdiv"
        ) from None


def _compile(node: ast.expr, names: set[str]) -> Evaluator:
    def combine(function: Callable[[Any, Any], Any], parts: list[Evaluator]) -> Evaluator:
        return lambda sizes: functools.reduce(function, [part(sizes) for part in parts])

    def each(*nodes: ast.expr) -> list[Evaluator]:
        return [_compile(child, names) for child in nodes]

    match node:
        case ast.Name(id=name):
            names.add(name)
            return operator.itemgetter(name)
        case ast.Constant(value=int(number)) if number <= _MAX_CONSTANT:
            return lambda sizes: number
        case ast.BinOp(left=left, op=op, right=right):
            return combine(_OPERATORS[type(op)], each(left, right))
        case ast.BoolOp(op=connective, values=values):
            return combine(_OPERATORS[type(connective)], each(*values))
        case ast.Compare(left=left, ops=ops, comparators=rest):
            sides = each(left, *rest)
            pairs = [combine(_OPERATORS[type(op)], sides[i : i + 2]) for i, op in enumerate(ops)]
            return combine(np.logical_and, pairs)
        case ast.Call(func=ast.Name(id=name), args=[first, second], keywords=[]):
            return combine(_FUNCTIONS[name], each(first, second))
    raise ValueError(node)
