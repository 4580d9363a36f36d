"""What each register holds, in terms of a kernel's parameters, its indices and what it loads."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gpuemu_device.coverage import terms
from gpuemu_device.coverage.sums import Sum, index, named
from gpuemu_device.coverage.terms import Comparison, Element, Real, Term
from gpuemu_ptx.analysis.flow import Flow, address_of, results_of
from gpuemu_ptx.syntax.model import BITS, Float, Instruction, Integer, Operand, Register, Special, Symbol

# Gives the name of what is at an offset in a parameter, when it is read as a type. None for a pointer.
Namer = Callable[[str, int, str], str | None]

_DEEPEST = 48  # steps back from a test
_FLOATS = ("f16", "bf16", "f32", "f64")
_OPERATIONS = {"add": "+", "sub": "-", "mul": "*", "div": "//", "rem": "%", "shl": "<<", "shr": ">>"}
_OPERATIONS |= {"and": "&", "or": "|", "xor": "^", "min": "min", "max": "max"}
_FUNCTIONS = {"abs": "abs", "sqrt": "sqrt", "ex2": "exp2", "lg2": "log2"}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_RELATIONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_LEAST_MAGIC = 1 << 12


class Scaled(NamedTuple):
    """A step on the way to a quotient. Compilers divide by a constant with a wide product and shifts."""

    dividend: Term
    factor: Fraction

    @property
    def divisor(self) -> int | None:
        number = round(1 / self.factor) if self.factor > 0 else 0
        return number if number > 1 and abs(self.factor * number - 1) * max(number, 256) < 1 else None


def type_of(instruction: Instruction) -> str:
    """Of its last operand."""
    return next((each for each in reversed(instruction.modifiers) if each in BITS), "b32")


def is_float(instruction: Instruction) -> bool:
    return type_of(instruction).removesuffix("x2") in _FLOATS


class Symbolic:
    def __init__(self, flow: Flow, name: Namer) -> None:
        self._flow, self._name = flow, name
        self._known: dict[str, Term | Scaled] = {}
        self._depth = 0

    def term(self, operand: Operand | None, type: str = "s64") -> Term:
        found = self.held(operand, type)
        if not isinstance(found, Scaled):
            return found
        if found.factor.denominator == 1:
            return terms.combined("*", found.dividend, Sum(found.factor.numerator))
        return terms.combined("//", found.dividend, Sum(found.divisor)) if found.divisor else None

    def sources(self, instruction: Instruction) -> list[Term]:
        return [self.term(each, type_of(instruction)) for each in instruction.operands[1:]]

    def held(self, operand: Operand | None, type: str = "s64") -> Term | Scaled:
        if isinstance(operand, Float):
            return _real(operand.bits, f"f{operand.width}")
        if isinstance(operand, Integer):
            half = 1 << BITS[type] - 1
            return (
                _real(operand.value, type)
                if type in _FLOATS
                else Sum((operand.value + half) % (2 * half) - half)
            )
        if isinstance(operand, Special):
            return _special(operand.name)
        if not isinstance(operand, Register):
            return None
        if operand.name not in self._known:
            self._known[operand.name] = None  # which ends a cycle
            if self._depth < _DEEPEST:
                self._depth += 1
                self._known[operand.name] = self._register(operand)
                self._depth -= 1
        found = self._known[operand.name]
        if found is None and type in _FLOATS:
            return Element()
        return terms.negated(found) if operand.negated and not isinstance(found, Scaled) else found

    def _register(self, register: Register) -> Term | Scaled:
        setters = self._flow.definitions.get(register.name, [])
        if len(setters) == 1:
            return self._result(setters[0], register)
        steps = {each: self._step(each, register.name) for each in setters}
        others = [self._result(each, register) for each, step in steps.items() if step is None]
        first = terms.either(*(None if isinstance(each, Scaled) else each for each in others or [None]))
        step = next(filter(None, steps.values()), None)
        if step is None or isinstance(first, Element):
            return first
        if step.parts or step.constant > 0:
            return index(register.name, "loop", first if isinstance(first, Sum) else None, None, step)
        return terms.combined("-", first, index(register.name, "loop", Sum(), None, step * -1))

    def _step(self, setter: Instruction | None, name: str) -> Sum | None:
        """What an instruction adds to the register's earlier value, if that is all that it does."""
        total = Sum()
        for _ in range(_DEEPEST):
            if setter is None or setter.name not in ("mov", "add") or is_float(setter):
                return None
            first, *rest = setter.operands[1:]
            if rest and isinstance(rest[0], Register) and not self._comes_from(first, name):
                first, rest = rest[0], [first]
            added = self.term(rest[0], type_of(setter)) if rest else Sum()
            if not isinstance(first, Register) or not isinstance(added, Sum) or added.varies:
                return None
            total += added
            if first.name == name:
                return total if total != Sum() else None
            setter = self._flow.only_definition(first.name)
        return None

    def _comes_from(self, operand: Operand, name: str, depth: int = 4) -> bool:
        if not isinstance(operand, Register) or operand.name == name:
            return isinstance(operand, Register)
        setter = self._flow.only_definition(operand.name)
        earlier = setter.operands[1:] if setter and setter.name in ("mov", "add") and depth else ()
        return any(self._comes_from(each, name, depth - 1) for each in earlier)

    def _result(self, step: Instruction, register: Register) -> Term | Scaled:
        name, type, operands = step.name, type_of(step), step.operands[1:]
        if name in ("ld", "ldu", "atom"):
            return self._loaded(step, register)
        if name == "setp":
            test = self._compared(step)
            return terms.negated(test) if results_of(step)[0].name != register.name else test
        if type == "pred" and name in ("and", "or", "not"):
            parts = self.sources(step)
            return terms.negated(parts[0]) if name == "not" else terms.joined(name, *parts)
        if len(results_of(step)) > 1:  # a shuffle, or a vector that is taken apart
            return terms.either(self.term(operands[0]), None)
        if name in ("mov", "cvt"):
            found = self.held(operands[0], type)
            to_integer = name == "cvt" and is_float(step) and step.modifiers[-2] not in _FLOATS
            return None if to_integer and not isinstance(found, Element) else found
        if not is_float(step) and (scaled := self._scaled(step)) is not None:
            return scaled
        return self._computed(step)

    def _computed(self, step: Instruction) -> Term:
        name, is_real, parts = step.name, is_float(step), self.sources(step)
        if "hi" in step.modifiers:
            return None
        if name in ("mad", "fma"):
            product = terms.combined("*", parts[0], parts[1], is_float=is_real)
            return terms.combined("+", product, parts[2], is_float=is_real)
        if name in ("neg", "not"):
            opposite = terms.combined("*", parts[0], -1.0 if is_real else Sum(-1), is_float=is_real)
            return terms.combined("-", opposite, Sum(1)) if name == "not" else opposite
        if name in _FUNCTIONS:
            return terms.applied(_FUNCTIONS[name], parts[0])
        if name in _OPERATIONS:
            operation = "/" if name == "div" and is_real else _OPERATIONS[name]
            if name == "or" and any(isinstance(each, Sum) and each.varies for each in parts):
                operation = "+"  # as compilers write a sum that cannot carry
            if name == "and" and isinstance(mask := parts[1], Sum) and not mask.parts:
                if mask.constant <= -(1 << 32):  # whether a division needs all of its 64 bits
                    return None
                parts[1] = _plain_mask(mask.constant, BITS[type_of(step)])
            return terms.combined(operation, parts[0], parts[1], is_float=is_real)
        return terms.either(*parts[:2], None) if name in ("selp", "shfl") else None

    def _scaled(self, step: Instruction) -> Scaled | Sum | None:
        name, type, operands = step.name, type_of(step), step.operands[1:]
        bits, number = BITS[type], operands[1] if len(operands) > 1 else None
        if name == "shr" and isinstance(number, Integer):
            if number.value == bits - 1:
                return Sum()  # the sign of a size
            if isinstance(whole := self.held(operands[0], type), Scaled):
                return Scaled(whole.dividend, whole.factor / (1 << number.value % 128))
        elif name in ("mul", "mad") and not {"hi", "wide"}.isdisjoint(step.modifiers):
            magic = self.term(number, type)
            if isinstance(magic, Sum) and not magic.parts and abs(magic.constant) >= _LEAST_MAGIC:
                factor = Fraction(magic.constant % (1 << bits) if type[0] == "u" else magic.constant)
                scaled = Scaled(self.term(operands[0], type), factor / (1 << bits * ("hi" in step.modifiers)))
                return scaled if name == "mul" else _added(scaled, self.held(operands[2], type), 1)
        elif name in ("add", "sub"):
            left, right = (self.held(each, type) for each in operands[:2])
            return _added(left, right, 1 if name == "add" else -1)
        return None

    def _loaded(self, load: Instruction, register: Register) -> Term:
        address = address_of(load)
        if not any(word.startswith("param") for word in load.modifiers):
            return Element()
        if not (address and isinstance(address.base, Symbol)):
            return None
        type, uses = type_of(load), self._flow.uses.get(register.name, ())
        if type[0] == "b" and any(type_of(each) in ("f32", "f64") for each in uses):
            type = f"f{BITS[type]}"
        position = [each.name for each in results_of(load)].index(register.name)
        name = self._name(address.base.name, address.offset + position * BITS[type] // 8, type)
        return None if name is None else Real(name) if type in _FLOATS else named(name)

    def _compared(self, step: Instruction) -> Term:
        relation, type = _RELATIONS.get(step.modifiers[0].removesuffix("u")), type_of(step)
        if relation is None:
            return None
        left, right, *other = self.sources(step)
        test: Term = Comparison(relation, left, right)
        # One unsigned comparison of `x - low` stands for both ends of a range.
        first = step.operands[1]
        setter = self._flow.only_definition(first.name) if isinstance(first, Register) else None
        offset = setter.operands[-1] if setter and setter.name == "add" else None
        if type[0] == "u" and relation[0] in "<>" and isinstance(offset, Integer) and offset.value < 0:
            is_inside = relation[0] == "<"
            low = Comparison(">=" if is_inside else "<", left, Sum())
            test = terms.joined("and" if is_inside else "or", low, test)
        connective = next((each for each in step.modifiers if each in ("and", "or", "xor")), None)
        return (
            test
            if not other
            else None
            if connective == "xor"
            else terms.joined(str(connective), test, *other)
        )


def _added(left: Term | Scaled, right: Term | Scaled, sign: int) -> Scaled | None:
    known = next((each for each in (left, right) if isinstance(each, Scaled)), None)
    if known is None:
        return None
    factors = []
    for each in (left, right):
        dividend, factor = each if isinstance(each, Scaled) else (each, Fraction(1))
        if dividend != known.dividend and dividend != Sum():
            return None
        factors.append(factor if dividend == known.dividend else Fraction(0))
    return Scaled(known.dividend, factors[0] + sign * factors[1])


def _plain_mask(mask: int, bits: int) -> Sum:
    """A size has no sign bit, so a mask may have it either way."""
    low = mask & (1 << bits - 1) - 1
    return Sum(low - (1 << bits - 1) if low >> bits - 2 and low & 1 == 0 else low)


def _special(name: str) -> Sum | None:
    kind, _, axis = name.removeprefix("%").partition(".")
    if axis not in ("x", "y", "z") or kind not in ("tid", "ntid", "ctaid", "nctaid"):
        return None
    is_thread = kind in ("tid", "ntid")
    size = named(f"{'block' if is_thread else 'grid'}{'xyz'.index(axis)}")
    return size if kind[0] == "n" else index(name, "lane" if is_thread else "program", Sum(), size)


def _real(bits: int, type: str) -> float:
    """With the fewest digits that give these bits, as the source probably has it."""
    if type == "bf16":
        bits, type = bits << 16, "f32"
    size = BITS[type] // 8
    return float(str(np.array(bits % (1 << 8 * size), f"u{size}").view(f"f{size}")[()]))
