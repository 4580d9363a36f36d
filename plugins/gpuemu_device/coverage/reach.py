"""What a launch's arguments and grid must be for a test in its kernel to hold in some lane, program or trip."""

from __future__ import annotations

import math
from collections.abc import Iterable

from gpuemu_device.coverage.sums import Atom, Index, Sum, calculate
from gpuemu_device.coverage.terms import Comparison, Junction, Test, spelt

_MIRRORED = {"<": ">", ">": "<", "<=": ">=", ">=": "<=", "==": "==", "!=": "!="}


def shortfall(test: Comparison) -> Sum | None:
    """For an inequality of whole numbers: what is below 0 just when it holds."""
    if not (isinstance(test.left, Sum) and isinstance(test.right, Sum)) or test.operation in ("==", "!="):
        return None
    gap = test.left - test.right
    return (gap if "<" in test.operation else gap * -1) - int("=" in test.operation)


def bound_in(test: Comparison) -> tuple[Sum, Sum] | None:
    """For one such as `offsets < n`, or its opposite: the indices, and what they are kept below."""
    gap = shortfall(test)
    for side in (gap, gap * -1 - 1) if gap and gap.varies else ():
        indices = side - side.fixed
        if all(factor > 0 for _, factor in indices.parts):
            return indices, side.fixed * -1
    return None


class Reach:
    def __init__(self, tests: Iterable[Comparison]) -> None:
        """A kernel's own tests say how far its indices matter: with `offsets < n`, as far as `n`."""
        bounds = [
            bound
            for bound in filter(None, map(bound_in, tests))
            if any(factor > 0 for _, factor in bound[1].parts)
            and any(_is_open(atom) for atom, _ in bound[0].parts)
        ]
        # The widest first, and then the plainest: `n` before `n - 3000`.
        self._bounds = sorted(
            dict.fromkeys(bounds),
            key=lambda each: (-len(each[0].parts), len(each[1].parts), abs(each[1].constant)),
        )

    def needs(self, test: Test | None) -> str | None:
        """A condition without which the test holds nowhere. None if none is known."""
        if isinstance(test, Junction):
            parts = list(dict.fromkeys(map(self.needs, test.parts)))
            if test.operation == "or" and None in parts:
                return None
            known = [
                f"({part})" if " or " in part and test.operation == "and" else part for part in parts if part
            ]
            return f" {test.operation} ".join(known) or None
        if test is None:
            return None
        if not (isinstance(test.left, Sum) and isinstance(test.right, Sum)):
            left, right = spelt(test.left), spelt(test.right)
            return left and right and f"{left} {test.operation} {right}"
        gap = test.left - test.right
        if not gap.varies:
            return _relation(gap, test.operation)
        if test.operation == "==":
            return " and ".join(filter(None, map(self._may_be_negative, (gap - 1, gap * -1 - 1)))) or None
        below = shortfall(test)
        return self._may_be_negative(below) if below else None

    def largest(self, value: Sum) -> Sum | None:
        total = Sum()
        for indices, end in self._bounds:
            factors = dict(value.parts)
            (atom, factor), *_ = indices.parts
            times = factors.get(atom, 0) // factor
            if times > 0 and all(factors.get(atom) == factor * times for atom, factor in indices.parts):
                value, total = value - indices * times, total + (end - 1) * times
        for atom, factor in value.parts:
            if atom.varies:
                extreme = self._extreme(atom, factor > 0)
                if extreme is None:
                    return None
                total += extreme * factor
        return total + value.fixed

    def smallest(self, value: Sum) -> Sum | None:
        opposite = self.largest(value * -1)
        return opposite and opposite * -1

    def _extreme(self, atom: Atom, is_largest: bool) -> Sum | None:
        same, other = (self.largest, self.smallest) if is_largest else (self.smallest, self.largest)
        if isinstance(atom, Index):
            edge = (atom.end and atom.end - 1) if is_largest else atom.first
            return edge and same(edge)
        operation, (a, b) = atom.operation, atom.operands
        if operation in ("%", "&"):
            if not is_largest:
                return Sum()
            most = same(b - 1 if operation == "%" else b)
            if most is None or most.parts:
                return most
            reached = same(a)
            return reached and calculate("min", reached, most)
        if operation == "cdiv":
            operation, a = "//", a + b - 1
        if operation not in ("*", "//", "min", "max"):
            return None
        left, right = same(a), other(b) if operation == "//" else same(b)
        if left == Sum() and operation in ("*", "//"):
            return left
        return left and right and calculate(operation, left, right)

    def _may_be_negative(self, value: Sum) -> str | None:
        least = self.smallest(value)
        return _at_least_one(least * -1) if least else None


def _is_open(atom: Atom) -> bool:
    """Whether only a test keeps it in range."""
    return isinstance(atom, Index) and (atom.role == "lane" or atom.end is None)


def _is_plain(atom: Atom, *, is_alone: bool) -> bool:
    """The bounds of parts that depend on each other, as in `min(n, end) - start`, add up to no real limit."""
    if atom.operation not in ("", "*") and not is_alone:
        return False
    return all(_is_plain(inner, is_alone=False) for operand in atom.operands for inner, _ in operand.parts)


def _at_least_one(value: Sum) -> str | None:
    """None if all sizes agree on that, or if it is not worth a case."""
    if len(value.parts) == 1 and value.parts[0][1] > 0:
        ((atom, factor),) = value.parts
        least = -((value.constant - 1) // factor)
        if atom.operation in ("//", "min") and not atom.operands[1].parts:
            inner, number = atom.operands[0], atom.operands[1].constant
            if atom.operation == "//":
                return _at_least_one(inner - least * number + 1)
            return _at_least_one(inner - least + 1) if number >= least else None
    if not all(_is_plain(atom, is_alone=len(value.parts) == 1) for atom, _ in value.parts):
        return None
    factors = [factor for _, factor in value.parts]
    at_ones = value.constant + sum(factors)
    if all(factor > 0 if at_ones > 0 else factor < 0 for factor in factors):
        return None
    return _relation(value, ">")


def _relation(gap: Sum, operation: str) -> str | None:
    """`gap` compared with 0, as a person would write it."""
    if not gap.parts:
        return None
    if all(factor < 0 for _, factor in gap.parts):
        gap, operation = gap * -1, _MIRRORED[operation]
    common, limit = math.gcd(*(factor for _, factor in gap.parts)), -gap.constant
    if operation in ("==", "!=") and limit % common:
        return None
    limit = -(-limit // common) if operation in ("<", ">=") else limit // common
    if (operation, limit) == (">", -1):
        operation, limit = ">=", 0
    left = Sum(0, tuple((atom, factor // common) for atom, factor in gap.parts if factor > 0))
    right = Sum(limit, tuple((atom, -factor // common) for atom, factor in gap.parts if factor < 0))
    return f"{left} {operation} {right}"
