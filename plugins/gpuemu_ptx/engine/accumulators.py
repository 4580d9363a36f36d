"""The registers that wgmma adds to. They live in memory, so that a chain of products needs no code to move them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from gpuemu_device.llvm.builder import Val, Variable
from gpuemu_ptx.analysis.flow import results_of, sources_of
from gpuemu_ptx.engine.bits import Bits
from gpuemu_ptx.engine.emitter import Emitter, get_at, inside, put_at
from gpuemu_ptx.syntax.model import Instruction, Register
from gpuemu_ptx.syntax.names import uses_unset_values_by_design

_BYTES = 4
# Compilers copy an accumulator that is in flight wherever paths join, and ptxas removes the copies.
_ONLY_COPY = frozenset({"mov", "selp", "wgmma"})


@dataclass(frozen=True, eq=False)
class _Home:
    registers: tuple[Register, ...]
    memory: Val  # their values, and then their undefined bits
    group: Variable  # how many groups of products must have been awaited before they are read
    site: Variable  # the number of the last product's


class Accumulators:
    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        self._homes: dict[str, _Home] = {}
        for product in (each for each in emitter.flow.instructions if each.name == "wgmma"):
            registers = tuple(results_of(product))
            names = {each.name for each in registers}
            if registers and len(names) == len(registers) and names.isdisjoint(self._homes):
                self._settle(registers)
        # With -G every variable is stored at once, and ptxas waits for each product.
        self._checks = bool(self._homes) and not emitter.unit.image.linked.module_of[emitter.function].debug

    @contextmanager
    def adding(self, registers: Sequence[Register], site: int) -> Iterator[Val]:
        """Yields their address."""
        emitter, home, count = self._emitter, self._homes.get(registers[0].name), len(registers)
        if home and home.registers == tuple(registers):
            yield home.memory.cast("ptrtoint", "i64")
            home.group.set(emitter.of_thread("product_groups").load("i64") + 1)
            home.site.set(site)
            for key in (home, *(each.name for each in registers)):
                emitter.registers.recent.pop(key, None)
            return
        memory = emitter.fn.stack(2 * _BYTES * count)
        for at, register in enumerate(registers):
            for slot, part in zip((at, count + at), emitter.registers.get(register), strict=True):
                put_at(memory, _BYTES * slot, part)
        yield memory.cast("ptrtoint", "i64")
        for at, register in enumerate(registers):
            emitter.registers.set(
                register, Bits(*(get_at(memory, _BYTES * slot, "i32") for slot in (at, count + at)))
            )

    def check_reads(self, instruction: Instruction) -> None:
        spills = instruction.name == "st" and instruction.modifiers[0] in ("local", "param")
        if not self._checks or instruction.name in _ONLY_COPY or spills:
            return
        emitter = self._emitter
        for home in filter(None, (self._homes.get(each.name) for each in sources_of(instruction))):
            if home not in emitter.registers.recent:
                groups = home.group.get()
                with emitter.unless(emitter.of_thread("awaited_groups").load("i64") >= groups):
                    emitter.call("read_early", emitter.site(instruction), home.site.get(), groups)
                emitter.registers.recent[home] = True

    def _settle(self, registers: tuple[Register, ...]) -> None:
        fn, size = self._emitter.fn, _BYTES * len(registers)
        memory, trusted = fn.stack(2 * size), uses_unset_values_by_design(self._emitter.function.name)
        for start, byte in ((0, 0), (size, 0 if trusted else -1)):
            arguments = [inside(memory, start), fn.constant("i8", byte), fn.word(size), fn.constant("i1", 0)]
            fn.declared("llvm.memset.p0.i64", "void", 0, arguments)
        home = _Home(registers, memory, fn.variable(0), fn.variable(0))
        for at, register in enumerate(registers):
            self._homes[register.name] = home
            self._emitter.registers.keep_at(
                register, inside(memory, _BYTES * at), inside(memory, size + _BYTES * at)
            )
