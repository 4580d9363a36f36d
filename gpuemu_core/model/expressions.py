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
MAX_CONDITION_LENGTH = 20_000  # A table of tuned shapes is one condition.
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


def _whole(function: Callable[..., Any]) -> Callable[..., Any]:
    """Floats stand in for operands that numpy would refuse or wrap. What is out of range comes out large."""
    return lambda *parts: np.clip(np.nan_to_num(function(*parts)), -(2.0**62), 2.0**62).astype(np.int64)


def _integers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *parts: function(*(np.asarray(part).astype(np.int64) for part in parts))


def _bit_length(number: Any) -> Any:
    return np.frexp(np.abs(number) * 1.0)[1].astype(np.int64)


def _power(base: Any, exponent: Any) -> Any:
    result = np.float_power(base, exponent)
    is_whole = np.result_type(base, exponent).kind != "f" and np.all(np.asarray(exponent) >= 0)
    return _whole(np.rint)(result) if is_whole else result


def _counted(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """To numpy, the sum of two truths is a truth."""
    return lambda a, b: function(a * 1, b * 1)


@dataclass(frozen=True)
class _Grammar:
    operators: Mapping[type, Callable[..., Any]]
    functions: Mapping[tuple[str, int], Callable[..., Any]]  # by name and number of arguments
    takes: Callable[[object], bool]  # as a constant


_CONSTRAINTS = _Grammar(
    _OPERATORS,
    {(name, 2): function for name, function in _FUNCTIONS.items()},
    lambda number: isinstance(number, int) and number <= _MAX_CONSTANT,
)
# As Python means them.
_CONDITIONS = _Grammar(
    _OPERATORS
    | {
        ast.Add: _counted(operator.add),
        ast.Sub: _counted(operator.sub),
        ast.Div: np.true_divide,
        ast.Pow: _power,
        ast.LShift: _integers(np.left_shift),
        ast.RShift: _integers(np.right_shift),
        ast.BitAnd: _integers(np.bitwise_and),
        ast.BitOr: _integers(np.bitwise_or),
        ast.BitXor: _integers(np.bitwise_xor),
        ast.Not: np.logical_not,
        ast.USub: lambda number: -1 * number,
    },
    {
        **_CONSTRAINTS.functions,
        ("gcd", 2): _integers(np.gcd),
        ("abs", 1): np.abs,
        ("sqrt", 1): np.sqrt,
        ("log2", 1): np.log2,
        ("ceil", 1): _whole(np.ceil),
        ("floor", 1): _whole(np.floor),
        ("bit_length", 1): _bit_length,
        ("pow2", 1): lambda n: np.where(n > 0, np.left_shift(1, _bit_length(n - 1)), 0),  # next_power_of_2
    },
    lambda number: isinstance(number, float) or (isinstance(number, int) and number < 1 << 63),
)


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
        return Expression(
            ast.unparse(tree), evaluator=_compile(tree, names, _CONSTRAINTS), names=frozenset(names)
        )
    except (SyntaxError, ValueError, KeyError):
        raise UsageError(
            f"cannot read {source!r}: use names, whole numbers, + - * // %, comparisons, and, or, min, max, cdiv"
        ) from None


@functools.lru_cache(4096)
def parse_condition(text: str) -> Expression:
    """For the text of a `Condition`, or any part of it. There `/` is true division, and numbers may be floats."""
    if len(text) > MAX_CONDITION_LENGTH:
        raise UsageError(f"condition {text[:30]!r}... is longer than {MAX_CONDITION_LENGTH} characters")
    names: set[str] = set()
    try:
        tree = ast.parse(text.strip(), mode="eval").body
        return Expression(
            ast.unparse(tree), evaluator=_compile(tree, names, _CONDITIONS), names=frozenset(names)
        )
    except (SyntaxError, ValueError, KeyError, RecursionError):
        raise UsageError(f"cannot read the condition {text[:200]!r}") from None


def _compile(node: ast.expr, names: set[str], grammar: _Grammar) -> Evaluator:
    def apply(function: Callable[..., Any], parts: list[Evaluator]) -> Evaluator:
        return lambda sizes: function(*[part(sizes) for part in parts])

    def combine(function: Callable[[Any, Any], Any], parts: list[Evaluator]) -> Evaluator:
        return lambda sizes: functools.reduce(function, [part(sizes) for part in parts])

    def each(*nodes: ast.expr) -> list[Evaluator]:
        return [_compile(child, names, grammar) for child in nodes]

    match node:
        case ast.Name(id=name):
            names.add(name)
            return operator.itemgetter(name)
        case ast.Constant(value=number) if grammar.takes(number):
            return lambda sizes: number
        case ast.BinOp(left=left, op=op, right=right):
            return combine(grammar.operators[type(op)], each(left, right))
        case ast.BoolOp(op=connective, values=values):
            return combine(grammar.operators[type(connective)], each(*values))
        case ast.Compare(left=left, ops=ops, comparators=rest):
            sides = each(left, *rest)
            pairs = [combine(grammar.operators[type(op)], sides[i : i + 2]) for i, op in enumerate(ops)]
            return combine(np.logical_and, pairs)
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
            return apply(grammar.functions[name, len(arguments)], each(*arguments))
        case ast.UnaryOp(op=sign, operand=operand):
            return apply(grammar.operators[type(sign)], each(operand))
    raise ValueError(node)
