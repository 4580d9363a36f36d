"""Whole numbers in a kernel, as sums over its arguments and indices.

They are taken to be sizes, which are not negative and never wrap. A wrong guess only wastes a case.
"""

from __future__ import annotations

import keyword
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

_LONGEST_ATOM = 120  # characters; a hash of an index would otherwise double in size at each step
_CALLED = ("min", "max", "cdiv")
_FOLDS: dict[str, Callable[[int, int], int]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Atom:
    """An argument, or what an operation that is not linear gives. Its text tells it from all others."""

    text: str
    varies: bool = field(default=False, compare=False)  # within a launch
    operation: str = field(default="", compare=False)
    operands: tuple[Sum, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Index(Atom):
    role: Literal["lane", "program", "loop"] = field(default="loop", compare=False)
    first: Sum | None = field(default=None, compare=False)
    end: Sum | None = field(default=None, compare=False)  # it stays below this
    step: Sum | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Sum:
    constant: int = 0
    parts: tuple[tuple[Atom, int], ...] = ()  # each with its factor, in the order of their texts

    @classmethod
    def of(cls, parts: Iterable[tuple[Atom, int]], constant: int = 0) -> Sum:
        factors: dict[Atom, int] = {}
        for atom, factor in parts:
            factors[atom] = factors.get(atom, 0) + factor
        kept = (part for part in factors.items() if part[1])
        return cls(constant, tuple(sorted(kept, key=lambda part: part[0].text)))

    def __add__(self, other: Sum | int) -> Sum:
        if isinstance(other, int):
            return Sum(self.constant + other, self.parts)
        return Sum.of((*self.parts, *other.parts), self.constant + other.constant)

    def __sub__(self, other: Sum | int) -> Sum:
        return self + other * -1

    def __mul__(self, number: int) -> Sum:
        parts = tuple((atom, factor * number) for atom, factor in self.parts if number)
        return Sum(self.constant * number, parts)

    @cached_property
    def varies(self) -> bool:
        return any(atom.varies for atom, _ in self.parts)

    @property
    def fixed(self) -> Sum:
        """Without what varies within a launch."""
        return Sum(self.constant, tuple(part for part in self.parts if not part[0].varies))

    @property
    def atom(self) -> Atom | None:
        """The one that it is, if it is no more than that."""
        return self.parts[0][0] if len(self.parts) == 1 == self.parts[0][1] and not self.constant else None

    def __str__(self) -> str:
        pieces = []
        for atom, factor in sorted(self.parts, key=lambda part: part[1] < 0):
            text = atom.text if abs(factor) == 1 else f"{_bracketed(atom)} * {abs(factor)}"
            pieces.append(f"{'-' if factor < 0 else '+'} {text}")
        if self.constant or not pieces:
            number = f"{'-' if self.constant < 0 else '+'} {abs(self.constant)}"
            pieces.insert(len(pieces) if pieces and pieces[0][0] == "+" else 0, number)
        text = " ".join(pieces)
        return text[2:] if text[0] == "+" else f"-{text[2:]}"


def identifier(name: str) -> str:
    """An argument's name, as a condition can spell it."""
    name = re.sub(r"\W+", "_", name.removesuffix("]"))
    is_taken = keyword.iskeyword(name) or re.fullmatch(r"(grid|block)[012]|min|max|cdiv|abs|pow2", name)
    return f"{name}_" if is_taken else name


def named(name: str) -> Sum:
    return Sum(0, ((Atom(name), 1),))


def index(
    label: str,
    role: Literal["lane", "program", "loop"],
    first: Sum | None,
    end: Sum | None,
    step: Sum | None = None,
) -> Sum:
    return Sum(0, ((Index(f"<{label}>", True, role=role, first=first, end=end, step=step), 1),))


def calculate(operation: str, a: Sum, b: Sum) -> Sum | None:
    """`operation` is spelt as in Python. None if the result cannot be followed."""
    if operation in ("+", "-"):
        return _with_remainders(a + b if operation == "+" else a - b)
    if operation in ("*", "&", "|", "^", "min", "max") and not a.parts:
        a, b = b, a
    if b.parts:
        return _applied(operation, a, b)
    number = b.constant
    if operation in ("<<", ">>"):
        return (
            calculate("*" if operation == "<<" else "//", a, Sum(1 << number)) if 0 <= number < 64 else None
        )
    if operation == "*":
        return a * number
    if operation in ("//", "%") and number <= 1:
        return None if number < 1 else a if operation == "//" else Sum()
    if not a.parts:
        return Sum(_FOLDS[operation](a.constant, number))
    if operation == "&" and number >= 0 and not number & (number + 1):
        return calculate("%", a, Sum(number + 1))
    if operation == "&" and number < 0 and not ~number & -number:
        rest = calculate("%", a, Sum(-number))
        return rest and a - rest
    return _applied(operation, a, b)


def _applied(operation: str, a: Sum, b: Sum) -> Sum | None:
    if operation == "//" and (rounded := a - b + 1).parts and _has_all_of(a, b - 1):
        operation, a = "cdiv", rounded
    if operation in _CALLED:
        text = f"{operation}({a}, {b})"
    else:
        text = f"{_operand(a)} {operation} {_operand(b)}"
        text = (
            text if operation in ("*", "//", "%") else f"({text})"
        )  # the others bind more loosely than a sum
    if len(text) > _LONGEST_ATOM:
        return None
    return Sum(0, ((Atom(text, a.varies or b.varies, operation, (a, b)), 1),))


def _has_all_of(whole: Sum, part: Sum) -> bool:
    return whole.constant == part.constant and set(part.parts) <= set(whole.parts)


def _with_remainders(total: Sum) -> Sum:
    """Compilers write `n % 96` as `n - n // 96 * 96`."""
    for atom, factor in total.parts:
        if atom.operation == "//" and not (divisor := atom.operands[1]).parts and factor == -divisor.constant:
            dividend = atom.operands[0]
            if set(dividend.parts) <= set(total.parts) and (rest := _applied("%", dividend, divisor)):
                return total - Sum(0, ((atom, factor),)) - dividend + rest
    return total


def _bracketed(atom: Atom) -> str:
    return f"({atom.text})" if atom.operation in ("*", "//", "%") else atom.text


def _operand(value: Sum) -> str:
    if value.atom:
        return _bracketed(value.atom)
    return f"({value})" if value.parts or value.constant < 0 else str(value)
