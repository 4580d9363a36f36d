"""Reading and writing an instruction's operands."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.engine.bits import Bits, defined, joined, split
from gpuemu_ptx.engine.emitter import Emitter, inside
from gpuemu_ptx.engine.frames import call_area, frame_of, packed, signature
from gpuemu_ptx.engine.linking import bits_of
from gpuemu_ptx.engine.registers import integer_type
from gpuemu_ptx.engine.spans import Span
from gpuemu_ptx.engine.specials import SPECIALS
from gpuemu_ptx.engine.unit import Unit
from gpuemu_ptx.syntax.model import (
    BITS,
    Float,
    Function,
    Group,
    Integer,
    Operand,
    Register,
    Sink,
    Special,
    Symbol,
    Variable,
)
from gpuemu_ptx.syntax.names import short_name


class BadOperand(Exception):
    """The compiler refuses the instruction. The argument, if any, says what it used."""


def members(operand: Operand) -> Sequence[Operand]:
    return operand.members if isinstance(operand, Group) else (operand,)


class Operands(Emitter):
    def __init__(self, unit: Unit, function: Function) -> None:
        super().__init__(unit, function)
        self.frame = frame_of(self.flow)
        self.kernel_parameters = packed(function.parameters)[0] if function.is_kernel else {}
        self.parameter_block = self.of_launch("parameters").load("i64")
        # Of each parameter of a call, made or received: its bytes, and their undefined bits.
        self.passed: dict[str, tuple[Val, Val]] = {}
        for variable in function.variables.values():
            if variable.space == "param":
                self.passed[variable.name] = self.fn.stack(variable.size), self.fn.stack(variable.size)
        if not function.is_kernel:
            area, (offsets, size) = (
                self.fn.arguments[1].cast("inttoptr", "ptr"),
                call_area(signature(function)),
            )
            for variable, offset in zip((*function.results, *function.parameters), offsets, strict=True):
                self.passed[variable.name] = inside(area, offset), inside(area, size + offset)
        adds_locals = self.frame.starts or any(each.name == "alloca" for each in self.flow.instructions)
        self.callers_locals = self.call("count_locals") if adds_locals and not function.is_kernel else None
        if self.frame.starts:
            self._local = self.fn.stack(2 * self.frame.size)
            starts = struct.pack(f"{len(self.frame.starts) + 1}Q", *self.frame.starts, self.frame.size)
            self._first_array = self.call(
                "add_locals",
                self._local.cast("ptrtoint", "i64"),
                self.constant_bytes(starts),
                len(self.frame.starts),
            )

    def local_copy(self, name: str) -> tuple[Val, Val]:
        """The bytes and undefined bits of a variable in the frame."""
        offset = self.frame.offsets[name]
        return inside(self._local, offset), inside(self._local, self.frame.size + offset)

    def read(self, operand: Operand, type: str) -> Bits:
        """As an integer with the bits of a PTX type."""
        wanted = integer_type(type)
        if isinstance(operand, Register):
            bits = self.registers.get(operand)
            return Bits(~bits.value, bits.undefined) if operand.negated else bits.to(wanted)
        if isinstance(operand, (Integer, Float)):
            return defined(self.fn.constant(wanted, bits_of(operand, type)))
        if isinstance(operand, Special):
            return defined(self.special(operand.name, wanted))
        if isinstance(operand, Symbol):
            return defined(self.address_of(operand).to(wanted))
        if isinstance(operand, Group) and operand.bracket == "{":
            return joined(
                [self.read(each, f"b{BITS[type] // len(operand.members)}") for each in operand.members]
            )
        raise BadOperand

    def write(self, operand: Operand, bits: Bits, *, signed: bool = False) -> None:
        if isinstance(operand, Register):
            self.registers.set(operand, bits.to(integer_type(operand.type), signed))
        elif isinstance(operand, Group) and operand.bracket == "{":
            for member, part in zip(operand.members, split(bits, len(operand.members)), strict=True):
                self.write(member, part)
        elif not isinstance(operand, Sink):
            raise BadOperand

    def write_each(self, operand: Operand, results: Sequence[Bits], *, signed: bool = False) -> None:
        """To a vector, or to `a|b`, where b may be left out."""
        if len(members(operand)) > len(results):
            raise BadOperand
        for member, result in zip(members(operand), results, strict=False):
            self.write(member, result, signed=signed)

    def special(self, name: str, type: str = "i32") -> Val:
        if name not in SPECIALS:
            raise BadOperand(name)
        return SPECIALS[name](self).to(type)

    def own_rank(self) -> Val:
        """Where a shared address has it."""
        return self.special("%cluster_ctarank", "i64") << self.unit.image.rank_shift

    def variable(self, name: str) -> Variable | None:
        return self.unit.image.variable(self.function, name)

    def start_of(self, span: Span) -> Val:
        """From a table, since machine code is kept for other processes."""
        number = self.unit.variables.setdefault(span, len(self.unit.variables))
        return self.of_launch("variables").load("i64")[number]

    def address_of(self, symbol: Symbol) -> Val:
        """In its own state space."""
        image, variable = self.unit.image, self.variable(symbol.name)
        if symbol.name in self.frame.offsets:
            return self._first_array + (
                self.frame.displacement(self.frame.offsets[symbol.name]) + symbol.offset
            )
        if symbol.name in self.kernel_parameters:
            return self.parameter_block + (self.kernel_parameters[symbol.name] + symbol.offset)
        if variable and variable.space == "shared":
            address = self.fn.word(image.shared_start(variable) + symbol.offset)
            return address + self.own_rank() if image.uses_clusters else address
        if variable and variable.space in ("global", "const"):
            return self.start_of(image.linked.span(variable)) + symbol.offset
        function = image.linked.function(image.linked.module_of[self.function], symbol.name)
        if function is None or function.is_kernel:
            raise BadOperand(
                "a launch from the device" if function else f"the address of {short_name(symbol.name)}"
            )
        return self.fn.word(image.linked.address_of(function))
