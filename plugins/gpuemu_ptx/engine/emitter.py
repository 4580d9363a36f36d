"""One function's LLVM code as it is written, and its calls to the native runtime."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_device.llvm import builder
from gpuemu_device.llvm.builder import Val
from gpuemu_device.llvm.jit import c_function
from gpuemu_ptx.engine import layout, runtime
from gpuemu_ptx.engine.bits import Bits
from gpuemu_ptx.engine.layout import Status
from gpuemu_ptx.engine.registers import Registers
from gpuemu_ptx.engine.sites import SiteInfo
from gpuemu_ptx.engine.unit import Unit
from gpuemu_ptx.syntax.model import Function, Instruction, Place
from gpuemu_ptx.syntax.names import short_name, uses_unset_values_by_design

BRANCH_WEIGHTS = '!0 = !{!"branch_weights", i32 4000, i32 1}'
TICK = "the thread's tick"  # a key of `Registers.recent`
MAX_SITES = 1 << layout.SITE_BITS


def field(record: Val, kind: Any, name: str) -> Val:
    """The address of a word of one of the records in `layout`."""
    return record + int(getattr(kind, name).offset)


def inside(pointer: Val, offset: int) -> Val:
    return pointer.fn.emit("ptr", 0, f"getelementptr i8, {pointer}, i64 {offset}")


def get_at(pointer: Val, offset: int, type: str) -> Val:
    """Through a `ptr`, so that LLVM can keep a frame's memory in registers."""
    return pointer.fn.emit(type, 0, f"load {type}, {inside(pointer, offset)}, align 1")


def put_at(pointer: Val, offset: int, value: Val) -> None:
    pointer.fn.lines.append(f"store {value}, {inside(pointer, offset)}, align 1")


class Emitter:
    """The function takes its thread, and the area that holds a call's arguments."""

    def __init__(self, unit: Unit, function: Function) -> None:
        self.unit, self.function, self.flow = unit, function, unit.image.flows[function]
        self._called_from = unit.image.called_from.get(function)
        self.fn = builder.Function(2)
        self.registers = Registers(self.fn, self.flow, trusted=uses_unset_values_by_design(function.name))
        self.thread = self.fn.arguments[0]
        self.launch = self.of_thread("launch").load("i64")
        self.shared = self.of_thread("shared").load("i64")
        self._sites = self.of_launch("sites").load("i64")

    def of_thread(self, name: str) -> Val:
        return field(self.thread, layout.Thread, name)

    def of_launch(self, name: str) -> Val:
        return field(self.launch, layout.Launch, name)

    def place_of(self, instruction: Instruction) -> Place:
        return SiteInfo(instruction, self.function, 0, called_from=self._called_from).place

    def refuse(self, instruction: Instruction, what: str = "") -> NoReturn:
        file, line = self.place_of(instruction)
        kernel = short_name(self.unit.image.kernel.name)
        raise Unsupported(
            f"{kernel} at {file}:{line} uses {what or instruction.opcode}, which the emulator cannot run"
        )

    def site(self, instruction: Instruction, **known: Any) -> Val:
        """A new one. `known` are fields of SiteInfo."""
        sites = self.unit.sites
        if len(sites) == MAX_SITES - 1:
            self.refuse(instruction, f"more than {MAX_SITES - 1} accesses and branches")
        node = self.unit.first_nodes[self.function] + self.flow.block_of[instruction]
        sites.append(SiteInfo(instruction, self.function, node, called_from=self._called_from, **known))
        return self.site_numbered(len(sites) - 1)

    def site_numbered(self, number: int) -> Val:
        return self._sites + number * ctypes.sizeof(layout.Site)

    def call(self, name: str, *arguments: builder.Operand) -> Val:
        """A function of the runtime, whose first argument is the thread."""
        if not name.startswith(("load_", "store_", "report")):  # plain accesses do not synchronise
            self.registers.recent.pop(TICK, None)
        self.unit.called.add(name)
        words = [self.thread, *map(self.fn.word, arguments)]
        return self.fn.declared(self.native(f"gpuemu_{name}"), "i64", 0, words)

    def native(self, name: str) -> str:
        return c_function(name, runtime.library())

    def constant_bytes(self, content: bytes) -> Val:
        """Their address."""
        name = self.unit.constants.setdefault(content, f"@constant{len(self.unit.constants)}")
        return Val(self.fn, "ptr", 0, name).cast("ptrtoint", "i64")

    def branch(self, test: Val, yes: str, no: str, *, likely: bool = False) -> None:
        self.fn.lines.append(f"br {test}, label %{yes}, label %{no}" + ", !prof !0" * likely)

    def begin(self, label: str) -> None:
        self.fn.lines.append(f"{label}:")

    @contextmanager
    def unless(self, usual: Val, *, returns: bool = True) -> Iterator[None]:
        rare, end = self.fn.new_name(), self.fn.new_name()
        self.branch(usual, end, rare, likely=True)
        self.begin(rare)
        yield
        self.fn.lines.append(f"br label %{end}" if returns else "unreachable")
        self.begin(end)

    def require(
        self, usual: Val, instruction: Instruction, status: Status, detail: builder.Operand = 0
    ) -> None:
        with self.unless(usual, returns=False):
            self.call("report", self.site(instruction), status, detail)

    def checked(self, bits: Bits, instruction: Instruction, status: Status = Status.UNDEFINED_BRANCH) -> Val:
        """A value that decides what the thread does next, and so must be defined."""
        key = ("checked", bits.undefined.name)
        if not bits.is_defined and key not in self.registers.recent:
            self.require(bits.undefined.eq(0), instruction, status)
            self.registers.recent[key] = True
        return bits.value

    def burn_fuel(self, instruction: Instruction) -> None:
        """Wherever code may go on for ever."""
        gauge = self.of_launch("fuel")
        left = gauge.load("i64") - 1
        gauge.store(left)
        with self.unless(left >= 0):
            self.call("refuel", self.site(instruction))

    def hand_over(self, parts: Sequence[Bits]) -> None:
        """The operand of the next call, as it would lie in memory."""
        for at, part in enumerate(parts):
            offset = at * builder.size_of(part.value.type)
            (self.of_thread("value") + offset).store(part.value)
            (self.of_thread("undefined") + offset).store(part.undefined)

    def take_back(self, type: str, count: int = 1) -> list[Bits]:
        """The result of the last call."""
        offsets = [at * builder.size_of(type) for at in range(count)]
        return [
            Bits(*((self.of_thread(name) + at).load(type) for name in ("value", "undefined")))
            for at in offsets
        ]

    def copy(self, target: Val, source: Val, size: int) -> None:
        arguments = [target, source, self.fn.word(size), self.fn.constant("i1", 0)]
        self.fn.declared("llvm.memcpy.p0.p0.i64", "void", 0, arguments)
