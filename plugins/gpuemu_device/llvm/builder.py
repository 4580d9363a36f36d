"""Writes LLVM IR from Python expressions. Addresses are plain i64, and scalars broadcast to vectors."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "i128": 128, "half": 16, "float": 32, "double": 64}
_FLOAT_NAMES = {"half": "f16", "float": "f32", "double": "f64"}


def size_of(type: str) -> int:
    return (BITS[type] + 7) // 8


def _spell(type: str, lanes: int) -> str:
    return f"<{lanes} x {type}>" if lanes else type


def _literal(type: str, number: float) -> str:
    if type not in _FLOAT_NAMES:
        half = 1 << (BITS[type] - 1)
        return str((int(number) + half) % (2 * half) - half)
    if type == "float":
        number = struct.unpack("f", struct.pack("f", number))[0]
    return "0x" + struct.pack(">d", number).hex()


def _operator(integer: str, floating: str) -> Callable[[Val, Operand], Val]:
    return lambda left, right: left.binary(integer, floating, right)


@dataclass(frozen=True, eq=False)
class Val:
    """A scalar (`lanes` is 0) or a vector. Comparisons are signed, `>>` is logical, `//` is unsigned."""

    fn: Function
    type: str
    lanes: int
    name: str

    def __str__(self) -> str:
        return f"{_spell(self.type, self.lanes)} {self.name}"

    @property
    def is_float(self) -> bool:
        return self.type in _FLOAT_NAMES

    @property
    def suffix(self) -> str:
        """The type as the names of intrinsics spell it."""
        return (f"v{self.lanes}" if self.lanes else "") + _FLOAT_NAMES.get(self.type, self.type)

    def like(self, other: Operand) -> Val:
        return other if isinstance(other, Val) else self.fn.constant(self.type, other)

    def splat(self, lanes: int) -> Val:
        if self.lanes or not lanes:
            return self
        one = self.fn.emit(self.type, 1, f"insertelement <1 x {self.type}> poison, {self}, i32 0")
        return one.shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: Val | None = None) -> Val:
        text = f"shufflevector {self}, {other or self}, {self.fn.vector('i32', order)}"
        return self.fn.emit(self.type, len(order), text)

    def binary(self, integer: str, floating: str, other: Operand) -> Val:
        left, right = _widen(self, self.like(other))
        opcode = floating if self.is_float else integer
        type = "i1" if "cmp" in opcode else self.type
        return self.fn.emit(type, left.lanes, f"{opcode} {left}, {right.name}")

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("sdiv", "fdiv")
    __floordiv__ = _operator("udiv", "")
    __mod__ = _operator("urem", "frem")
    __and__ = _operator("and", "")
    __or__ = _operator("or", "")
    __xor__ = _operator("xor", "")
    __lshift__ = _operator("shl", "")
    __rshift__ = _operator("lshr", "")
    __lt__ = _operator("icmp slt", "fcmp olt")
    __le__ = _operator("icmp sle", "fcmp ole")
    __gt__ = _operator("icmp sgt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "fcmp oge")

    def eq(self, other: Operand) -> Val:
        return self.binary("icmp eq", "fcmp oeq", other)

    def ne(self, other: Operand) -> Val:
        return self.binary("icmp ne", "fcmp une", other)

    def below(self, other: Operand) -> Val:
        return self.binary("icmp ult", "", other)

    def __neg__(self) -> Val:
        return self.fn.emit(self.type, self.lanes, f"fneg {self}") if self.is_float else self.like(0) - self

    def __invert__(self) -> Val:
        return self ^ -1

    def __abs__(self) -> Val:
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def is_nan(self) -> Val:
        return self.ne(self)

    def select(self, chosen: Operand, otherwise: Operand) -> Val:
        model = next((x for x in (chosen, otherwise) if isinstance(x, Val)), self.fn.constant("i64", 0))
        test, yes, no = _widen(self, model.like(chosen), model.like(otherwise))
        return self.fn.emit(yes.type, yes.lanes, f"select {test}, {yes}, {no}")

    def cast(self, opcode: str, type: str) -> Val:
        return self.fn.emit(type, self.lanes, f"{opcode} {self} to {_spell(type, self.lanes)}")

    def to(self, type: str, signed: bool = False) -> Val:
        """Convert between integers, between floats, or from an integer to a float."""
        if type == self.type:
            return self
        wider = BITS[type] > BITS[self.type]
        if self.is_float:
            return self.cast("fpext" if wider else "fptrunc", type)
        if type in _FLOAT_NAMES:
            return self.cast("sitofp" if signed else "uitofp", type)
        return self.cast(("sext" if signed else "zext") if wider else "trunc", type)

    def bits(self, type: str | None = None) -> Val:
        """The same bits as another type; by default as an integer."""
        return self.cast("bitcast", type or f"i{BITS[self.type]}")

    def intrinsic(self, name: str, *others: Operand) -> Val:
        values = _widen(self, *map(self.like, others))
        return self.fn.declared(f"llvm.{name}.{values[0].suffix}", self.type, values[0].lanes, values)

    def count_zeros(self, name: str) -> Val:
        """`cttz` or `ctlz`."""
        arguments = [self, self.fn.constant("i1", 0)]
        return self.fn.declared(f"llvm.{name}.{self.suffix}", self.type, self.lanes, arguments)

    def bitmask(self) -> Val:
        """A vector of booleans as the low bits of an i64."""
        type = f"i{self.lanes}"
        return self.fn.emit(type, 0, f"bitcast {self} to {type}").cast("zext", "i64")

    def any(self) -> Val:
        return self.bitmask().ne(0) if self.lanes else self

    def lane(self, index: Operand) -> Val:
        return self.fn.emit(self.type, 0, f"extractelement {self}, {self.fn.word(index)}")

    def with_lane(self, index: Val, value: Val) -> Val:
        return self.fn.emit(self.type, self.lanes, f"insertelement {self}, {value}, {index}")

    # The rest treat the value as an address.

    def load(self, type: str, lanes: int = 0) -> Val:
        if type == "i1":
            return self.load("i8", lanes).ne(0)
        return self.fn.emit(
            type, lanes, f"load {_spell(type, lanes)}, {self.cast('inttoptr', 'ptr')}, align 1"
        )

    def store(self, value: Val) -> None:
        value = value.to("i8") if value.type == "i1" else value
        self.fn.lines.append(f"store {value}, {self.cast('inttoptr', 'ptr')}, align 1")

    def load_where(self, mask: Val, type: str) -> Val:
        """Consecutive elements from a scalar address, or a gather from a vector; zero where masked."""
        zeros = self.fn.constant(type, 0).splat(mask.lanes)
        name = f"gather.{zeros.suffix}.v{self.lanes}p0" if self.lanes else f"load.{zeros.suffix}.p0"
        arguments = [self.cast("inttoptr", "ptr"), self.fn.constant("i32", 1), mask, zeros]
        return self.fn.declared(f"llvm.masked.{name}", type, mask.lanes, arguments)

    def store_where(self, mask: Val, value: Val) -> None:
        name = f"scatter.{value.suffix}.v{self.lanes}p0" if self.lanes else f"store.{value.suffix}.p0"
        arguments = [value, self.cast("inttoptr", "ptr"), self.fn.constant("i32", 1), mask]
        self.fn.declared(f"llvm.masked.{name}", "void", 0, arguments)

    def prefetch(self) -> None:
        """Ask for the line in the second-level cache. It cannot fault."""
        hints = [self.fn.constant("i32", hint) for hint in (0, 2, 1)]
        self.fn.declared("llvm.prefetch.p0", "void", 0, [self.cast("inttoptr", "ptr"), *hints])

    def __getitem__(self, field: int) -> Val:
        return (self + 8 * field).load("i64")

    def __setitem__(self, field: int, value: Operand) -> None:
        (self + 8 * field).store(self.fn.word(value))


Operand = Val | float


def _widen(*values: Val) -> list[Val]:
    lanes = max(value.lanes for value in values)
    return [value.splat(lanes) for value in values]


@dataclass(frozen=True)
class Variable:
    model: Val
    slot: str

    def get(self) -> Val:
        model = self.model
        return model.fn.emit(
            model.type, model.lanes, f"load {_spell(model.type, model.lanes)}, ptr {self.slot}"
        )

    def set(self, value: Operand) -> None:
        self.model.fn.lines.append(f"store {self.model.like(value).splat(self.model.lanes)}, ptr {self.slot}")


class Function:
    """A function that takes and returns i64s."""

    def __init__(self, arity: int) -> None:
        self.arguments = [Val(self, "i64", 0, f"%a{index}") for index in range(arity)]
        self.lines: list[str] = []
        self._slots: list[str] = []
        self.declarations: set[str] = set()
        self._names = self._stack_bytes = 0

    def text(self, name: str) -> str:
        return "\n".join([*sorted(self.declarations), self.definition(name)])

    def definition(self, name: str, linkage: str = "") -> str:
        head = f"define {linkage} i64 @{name}({', '.join(map(str, self.arguments))}) nounwind {{"
        return "\n".join([head, *self._slots, *self.lines, "unreachable", "}"])

    @property
    def frame_bytes(self) -> int:
        """More than scalar code can need, even if each value is spilt to a place of its own."""
        return self._stack_bytes + 32 * self._names + 1024

    def emit(self, type: str, lanes: int, text: str) -> Val:
        name = f"%{self.new_name()}"
        self.lines.append(text if type == "void" else f"{name} = {text}")
        return Val(self, type, lanes, name)

    def constant(self, type: str, number: float) -> Val:
        return Val(self, type, 0, _literal(type, number))

    def word(self, value: Operand) -> Val:
        return value.to("i64") if isinstance(value, Val) else self.constant("i64", value)

    def vector(self, type: str, numbers: Sequence[float]) -> Val:
        items = ", ".join(f"{type} {_literal(type, number)}" for number in numbers)
        return Val(self, type, len(numbers), f"<{items}>")

    def declared(self, name: str, type: str, lanes: int, arguments: Sequence[Val]) -> Val:
        types = ", ".join(_spell(value.type, value.lanes) for value in arguments)
        self.declarations.add(f"declare {_spell(type, lanes)} @{name}({types})")
        return self.emit(type, lanes, f"call {_spell(type, lanes)} @{name}({', '.join(map(str, arguments))})")

    def call(self, address: Val, *arguments: Val) -> Val:
        target = address.cast("inttoptr", "ptr")
        return self.emit("i64", 0, f"call i64 {target.name}({', '.join(map(str, arguments))})")

    def variable(self, initial: Operand) -> Variable:
        model = initial if isinstance(initial, Val) else self.word(initial)
        variable = Variable(model, f"%{self.new_name()}")
        self._slots.append(f"{variable.slot} = alloca {_spell(model.type, model.lanes)}")
        variable.set(model)
        return variable

    def stack(self, size: int) -> Val:
        """A `ptr` to bytes in this function's frame."""
        name = f"%{self.new_name()}"
        self._slots.append(f"{name} = alloca [{size} x i8], align 16")
        self._stack_bytes += size
        return Val(self, "ptr", 0, name)

    def give(self, value: Operand) -> None:
        self.lines += [f"ret {self.word(value)}", f"{self.new_name()}:"]

    @contextmanager
    def block(self) -> Iterator[Callable[[], None]]:
        """Yields a function that leaves the block."""
        end = self.new_name()
        yield lambda: self.jump(end, self.new_name())
        self.jump(end, end)

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        body, end = self.new_name(), self.new_name()
        self.lines += [f"br {condition}, label %{body}, label %{end}", f"{body}:"]
        yield
        self.jump(end, end)

    @contextmanager
    def repeat(self, condition: Callable[[], Val]) -> Iterator[None]:
        head = self.new_name()
        self.jump(head, head)
        with self.when(condition()):
            yield
            self.jump(head, self.new_name())

    @contextmanager
    def loop(self, stop: Operand, step: Operand = 1) -> Iterator[Val]:
        counter = self.variable(0)
        with self.repeat(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)

    def jump(self, target: str, following: str) -> None:
        self.lines += [f"br label %{target}", f"{following}:"]

    def new_name(self) -> str:
        self._names += 1
        return f"v{self._names}"
