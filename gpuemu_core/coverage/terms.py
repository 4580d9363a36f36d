"""A number of the running code, together with the formula that gives it."""

from __future__ import annotations

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gpuemu_core.model.expressions import MAX_CONDITION_LENGTH

Number = int | float

# A leaf is spelt `line@name`, after the line that gave it its value, until its condition is complete.
_LEAF = re.compile(r"\d+@(\w+)")
_LARGEST = 1 << 62
_LARGEST_LEAF = 1 << 40  # Beyond this lie addresses, hashes and clocks.
_LARGEST_EXPONENT = 62

_INFIX: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "cdiv": lambda a, b: -(-a // b),
    "abs": abs,
    "pow2": lambda n: 1 << (n - 1).bit_length() if n > 0 else 0,
    "bit_length": lambda n: n.bit_length(),
    "ceil": math.ceil,
    "floor": math.floor,
    "sqrt": math.sqrt,
    "log2": math.log2,
    "gcd": math.gcd,
}


class Term(NamedTuple):
    value: Number
    text: str
    leaves: Mapping[str, Number]
    is_test: bool = False
    is_sure: bool = True  # False if a part was dropped that could change its value


def constant(value: Number) -> Term | None:
    if (isinstance(value, int) and abs(value) > _LARGEST) or value != value:
        return None
    is_test = isinstance(value, bool)
    return Term(value, f"({int(value) if is_test else value!r})".replace("inf", "1e999"), {}, is_test)


def leaf(label: str, value: Number) -> Term | None:
    if not (abs(value) < _LARGEST_LEAF if isinstance(value, int) else math.isfinite(value)):
        return None
    return Term(value, label, {label: int(value) if isinstance(value, bool) else value})


def flag(label: str, value: bool) -> Term:
    return Term(value, f"({label} != 0)", {label: int(value)}, True)


def infix(symbol: str, left: Term | None, right: Term | None) -> Term | None:
    if left is None or right is None or (symbol in ("**", "<<") and abs(right.value) > _LARGEST_EXPONENT):
        return None
    if left.is_test and right.is_test and symbol in "&|":
        return joined("and" if symbol == "&" else "or", [left, right])
    return _applied(_INFIX[symbol], f"({left.text} {symbol} {right.text})", (left, right))


def called(name: str, *arguments: Term) -> Term | None:
    return _applied(_FUNCTIONS[name], f"{name}({', '.join(each.text for each in arguments)})", arguments)


def negative(term: Term) -> Term | None:
    return _applied(operator.neg, f"(-{term.text})", (term,))


def negation(test: Term | None) -> Term | None:
    if test is None:
        return None
    is_negated = test.text.startswith("(not ")
    return test._replace(value=not test.value, text=test.text[5:-1] if is_negated else f"(not {test.text})")


def as_test(term: Term) -> Term | None:
    return term if term.is_test else infix("!=", term, ZERO)


def divides(dividend: Term, divisor: Term) -> Term | None:
    if not (isinstance(dividend.value, int) and isinstance(divisor.value, int)):
        return None
    return infix("==", infix("%", dividend, divisor), ZERO)


def joined(word: str, parts: Sequence[Term | None]) -> Term | None:
    """Tests joined by `and` or `or`. Those that are unknown are dropped."""
    deciding = word == "or"
    known = [part for part in parts if part is not None]
    if not known:
        return None
    if any(not part.leaves and part.is_sure and part.value == deciding for part in known):
        return constant(deciding)
    decided = [part for part in known if part.value == deciding]
    is_sure = any(part.is_sure for part in decided) or (
        len(known) == len(parts) and all(part.is_sure for part in known)
    )
    kept = [part for part in known if part.leaves] or known[:1]
    return Term(
        deciding if decided else not deciding,
        f"({f' {word} '.join(part.text for part in kept)})" if kept[1:] else kept[0].text,
        {label: value for part in kept for label, value in part.leaves.items()},
        True,
        is_sure,
    )


def substituted(term: Term, formulas: Mapping[str, Term]) -> Term:
    """With some of its leaves, by their labels, replaced by the formulas that gave them."""
    leaves: dict[str, Number] = {}
    for label, value in term.leaves.items():
        leaves.update(formulas[label].leaves if label in formulas else {label: value})
    text = term.text
    for label in term.leaves:
        if label in formulas and formulas[label].is_test:
            text = text.replace(f"({label} != 0)", label)
    text = _LEAF.sub(lambda found: formulas[found[0]].text if found[0] in formulas else found[0], text)
    return term._replace(text=text, leaves=leaves)


def spelt(test: Term) -> tuple[str, dict[str, Number]] | None:
    """As a `Condition` has it: its text, and the values of the names in that."""
    if (found := _spelling(test.text)) is None:
        return None
    return found[0], {name: test.leaves[label] for label, name in found[1].items()}


def _applied(function: Callable[..., Any], text: str, parts: Sequence[Term]) -> Term | None:
    leaves: dict[str, Number] = {}
    for part in parts:
        if not part.is_sure:
            return None
        leaves.update(part.leaves)
    try:
        value = function(*[part.value for part in parts])
    except (ArithmeticError, TypeError, ValueError, AttributeError):
        return None
    if isinstance(value, complex) or len(text) > MAX_CONDITION_LENGTH:
        return None
    return Term(value, text, leaves, isinstance(value, bool)) if leaves else constant(value)


@functools.lru_cache(4096)
def _spelling(text: str) -> tuple[str, dict[str, str]] | None:
    names: dict[str, str] = {}

    def name(found: re.Match[str]) -> str:
        if found[0] not in names:
            wanted = found[1]
            while wanted in names.values() or wanted in _FUNCTIONS:
                wanted += "_"
            names[found[0]] = wanted
        return names[found[0]]

    try:
        plain = ast.unparse(ast.parse(_LEAF.sub(name, text), mode="eval"))
    except (SyntaxError, RecursionError, MemoryError):  # Its brackets are too deep.
        return None
    return (plain, names) if len(plain) <= MAX_CONDITION_LENGTH else None


ZERO = Term(0, "(0)", {})
