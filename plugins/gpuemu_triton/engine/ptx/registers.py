"""One thread's registers. A float stays a float until it is used as bits, so exact runs keep float64."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from gpuemu_device.formats import FLOATS
from gpuemu_device.llvm import floats
from gpuemu_device.llvm.builder import BITS, Function, Val
from gpuemu_ptx.syntax.constants import number_of
from gpuemu_ptx.syntax.model import Float, Integer, Operand, Register, Sink, Special, Symbol
from gpuemu_triton.ir.model import Type


class Refused(Exception):
    """Names what cannot be emulated."""


@dataclass(frozen=True)
class Contents:
    """Elements of one IR type, lowest first."""

    element: str
    parts: tuple[Val, ...]

    def bits(self) -> Val:
        raw = [self._raw(part) for part in self.parts]
        width = BITS[raw[0].type]
        whole = f"i{width * len(raw)}"
        if whole not in BITS:
            raise Refused(f"a register of {len(raw)} × {self.element}")
        return reduce(operator.or_, (part.to(whole) << width * index for index, part in enumerate(raw)))

    def _raw(self, part: Val) -> Val:
        if self.element not in FLOATS:
            return part
        if part.type == "double":
            part = floats.round_to(part, self.element)
        return floats.encode(part, self.element)


def integer(value: Val) -> Contents:
    return Contents(value.type, (value,))


def layout_of(type: str) -> tuple[str, int]:
    """The IR type of a PTX type's elements, and how many it packs."""
    if type == "pred":
        return "i1", 1
    if re.fullmatch(r"[bsu](8|16|32|64)", type):
        return f"i{type[1:]}", 1
    if not re.fullmatch(r"b?f16(x2)?|f32|f64", type):
        raise Refused(f"the type {type}")
    return type.removesuffix("x2"), 2 if type.endswith("x2") else 1


class Registers:
    def __init__(self, fn: Function, exact: bool) -> None:
        self.fn, self.exact = fn, exact
        self.held: dict[str, Contents] = {}

    def float_lane(self, element: str) -> str:
        return "double" if self.exact or element == "f64" else "float"

    def read(self, operand: Operand, type: str) -> Val:
        (value,) = self.elements(operand, *layout_of(type))
        return value

    def elements(self, operand: Operand, element: str, count: int) -> Sequence[Val]:
        """An operand's lowest `count` elements."""
        contents = self.contents(operand, element)
        if contents.element == element and len(contents.parts) >= count:
            return contents.parts[:count]
        width = Type(element).bits
        whole = contents.bits().to("i64" if width * count > 32 else "i32")
        raw = [(whole >> width * index).to(f"i{width}") for index in range(count)]
        if element not in FLOATS:
            return raw
        return [floats.decode(part, element).to(self.float_lane(element)) for part in raw]

    def contents(self, operand: Operand, element: str) -> Contents:
        """A register, or a literal where an `element` is wanted."""
        if not isinstance(operand, Integer | Float):
            name = _name(operand)
            if name not in self.held:
                raise Refused(f"the operand {name.partition('#')[0]}")
            return self.held[name]
        number = operand.value if isinstance(operand, Integer) else number_of(operand)
        if isinstance(number, int) and element not in ("f32", "f64"):
            return integer(self.fn.constant("i64", number))
        format = "f64" if Type(element).bits == 64 else "f32"
        return Contents(format, (self.fn.constant(self.float_lane(format), number),))

    def write(self, operand: Operand, new: Contents, only_if: Val | None) -> None:
        name = _name(operand)
        if only_if is not None and name in self.held:
            old = self.held[name]
            if (old.element, len(old.parts)) != (new.element, len(new.parts)):
                old, new = (integer(each.bits().to("i64")) for each in (old, new))
            new = Contents(new.element, tuple(map(only_if.select, new.parts, old.parts)))
        self.held[name] = new


def _name(operand: Operand) -> str:
    """Triton's `$0` is declared nowhere, so it is read as a symbol."""
    match operand:
        case Register(name, _, False, "") | Symbol(name, 0) | Special(name):
            return name
        case Sink():
            return "_"
    raise Refused("an operand that is neither a plain register nor a number")
