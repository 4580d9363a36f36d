"""What is known of a value in a kernel without running it. None stands for a value of which nothing is."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from gpuemu_device.coverage.sums import Sum, calculate

_OPPOSITES = {"<": ">=", ">=": "<", ">": "<=", "<=": ">", "==": "!=", "!=": "=="}
_MOST_STEPS, _MOST_PARTS, _LONGEST_REAL = 6, 8, 80


@dataclass(frozen=True)
class Real:
    """A float that holds for a whole launch."""

    text: str


@dataclass(frozen=True)
class Element:
    """What was loaded, or computed from that, after steps that can be undone.

    A step is a key of `_UNDOING`, and a number or the name of an argument.
    """

    steps: tuple[tuple[str, float | str], ...] = ()

    def origins(self, result: float, arguments: Mapping[str, float]) -> list[float]:
        """What gives this result. A step with an argument that is not given is passed over."""
        found = [result]
        for operation, operand in reversed(self.steps):
            number = arguments.get(operand) if isinstance(operand, str) else operand
            if number is not None:
                try:
                    found = [earlier for each in found for earlier in _UNDOING[operation](each, number)]
                except (ArithmeticError, ValueError):
                    return []
        return [each for each in dict.fromkeys(found) if math.isfinite(each)]


@dataclass(frozen=True)
class Comparison:
    operation: str
    left: Term
    right: Term


@dataclass(frozen=True)
class Junction:
    operation: str  # "and" or "or"
    parts: tuple[Comparison | Junction | None, ...]


Test = Comparison | Junction
Term = Sum | float | Real | Element | Test | None

# Given a result and the step's operand. In "from" and "into", the element is the right operand.
_UNDOING: dict[str, Callable[[float, float], tuple[float, ...]]] = {
    "+": lambda result, number: (result - number,),
    "-": lambda result, number: (result + number,),
    "from": lambda result, number: (number - result,),
    "*": lambda result, number: (result / number,),
    "/": lambda result, number: (result * number,),
    "into": lambda result, number: (number / result,),
    "abs": lambda result, _: (result, -result),
    "square": lambda result, _: (math.sqrt(result), -math.sqrt(result)),
    "sqrt": lambda result, _: (result * result,),
    "exp": lambda result, _: (math.log(result),),
    "exp2": lambda result, _: (math.log2(result),),
    "log": lambda result, _: (math.exp(result),),
    "log2": lambda result, _: (2.0**result,),
}


def number_in(term: Term) -> float | str | None:
    """Its value if it is a constant, or its name if it is an argument."""
    if isinstance(term, Sum):
        if not term.parts:
            return term.constant
        return term.atom.text if term.atom and term.atom.text.isidentifier() else None
    if isinstance(term, Real):
        return term.text if term.text.isidentifier() else None
    return term if isinstance(term, float) else None


def spelt(term: Term) -> str | None:
    """If it holds for a whole launch."""
    if isinstance(term, Sum):
        return None if term.varies else str(term)
    if isinstance(term, float):
        return repr(term) if math.isfinite(term) else None
    return term.text if isinstance(term, Real) else None


def combined(operation: str, a: Term, b: Term, *, is_float: bool = False) -> Term:
    if isinstance(a, Element) or isinstance(b, Element):
        return _on_element(operation, a, b)
    if not is_float:
        return calculate(operation, a, b) if isinstance(a, Sum) and isinstance(b, Sum) else None
    left, right = spelt(a), spelt(b)
    if left is None or right is None or len(left + right) > _LONGEST_REAL:
        return None
    if operation in ("min", "max"):
        return Real(f"{operation}({left}, {right})")
    left, right = (f"({text})" if " " in text else text for text in (left, right))
    return Real(f"{left} {operation} {right}")


def applied(function: str, term: Term) -> Term:
    """A function of one operand."""
    if not isinstance(term, Element):
        return None
    return _after(term, function, 0) if function in _UNDOING else Element()


def either(*terms: Term) -> Term:
    """Of a choice between these. A constant that stands in for elements changes nothing."""
    if all(term == terms[0] for term in terms):
        return terms[0]
    elements = {term for term in terms if isinstance(term, Element)}
    return None if not elements else elements.pop() if len(elements) == 1 else Element()


def joined(operation: str, *terms: Term) -> Test | None:
    parts: list[Test | None] = []
    for term in terms:
        is_alike = isinstance(term, Junction) and term.operation == operation
        parts += term.parts if isinstance(term, Junction) and is_alike else [as_test(term)]
    test = Junction(operation, tuple(parts))
    return test if 0 < sum(1 for _ in comparisons(test)) <= _MOST_PARTS else None


def as_test(term: Term) -> Test | None:
    return term if isinstance(term, Test) else None


def negated(term: Term) -> Test | None:
    if isinstance(term, Comparison):
        return Comparison(_OPPOSITES[term.operation], term.left, term.right)
    if isinstance(term, Junction):
        return Junction("or" if term.operation == "and" else "and", tuple(map(negated, term.parts)))
    return None


def comparisons(term: Term) -> Iterator[Comparison]:
    if isinstance(term, Comparison):
        yield term
    elif isinstance(term, Junction):
        for part in term.parts:
            yield from comparisons(part)


def _on_element(operation: str, a: Term, b: Term) -> Element:
    if operation in ("min", "max"):
        return a if isinstance(a, Element) and not isinstance(b, Element) else _or_any(either(a, b))
    if operation == "*" and a is b and isinstance(a, Element):
        return _after(a, "square", 0)
    if not isinstance(a, Element):
        a, b, operation = b, a, {"-": "from", "/": "into"}.get(operation, operation)
    number = number_in(b)
    assert isinstance(a, Element)
    return Element() if number is None or operation not in _UNDOING else _after(a, operation, number)


def _or_any(term: Term) -> Element:
    return term if isinstance(term, Element) else Element()


def _after(element: Element, operation: str, operand: float | str) -> Element:
    return Element((*element.steps, (operation, operand)) if len(element.steps) < _MOST_STEPS else ())
