"""Logging loads, stores, atomics and copies."""

from __future__ import annotations

from typing import Any

from gpuemu_core.sdk.traces import Action
from gpuemu_device.llvm import builder
from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.analysis.flow import address_of, registers_in, results_of
from gpuemu_ptx.engine.context import WINDOWS
from gpuemu_ptx.engine.image import element_type, vector_length
from gpuemu_ptx.engine.layout import SHARED_SLOT_SHIFT, WINDOW_SHIFT, Mark, Space
from gpuemu_ptx.engine.operands import BadOperand, members
from gpuemu_ptx.engine.rules.memory import UPDATES
from gpuemu_ptx.engine.tracing.areas import Areas
from gpuemu_ptx.engine.tracing.meanings import element_of, is_float
from gpuemu_ptx.engine.tracing.notes import ADDRESS, SAME_BITS, Kind, Note
from gpuemu_ptx.engine.tracing.recorder import Recorder, Use
from gpuemu_ptx.engine.tracing.values import Made
from gpuemu_ptx.syntax.model import BITS, Address, Instruction, Integer, Operand, Register, Symbol
from gpuemu_ptx.syntax.names import parameter_names

ACCESSES = ("ld", "ldu", "st", "atom", "red")
MADE = Mark.LOCATED | Mark.ACTIVE
WORD_BITS = 32


class Accesses:
    def __init__(self, recorder: Recorder, areas: Areas) -> None:
        self._recorder, self._context, self._areas = recorder, recorder.context, areas
        self._loads: list[Val] = []  # the rows of the instruction under way, by element
        self._stores: list[tuple[Val, Val | None]] = []  # with what is stored; an atomic does not know yet

    def begin(self, instruction: Instruction, is_active: Val) -> None:
        """Before one of ACCESSES, whether or not its guard lets it run."""
        recorder, context, operand = self._recorder, self._context, address_of(instruction)
        self._loads, self._stores = [], []
        located = self._located(instruction, operand) if operand else None
        if operand is None or located is None:
            return
        (address, marks), name, type = located, instruction.name, element_type(instruction) or "b8"
        marks |= is_active.select(Mark.ACTIVE, 0)
        count, bits = vector_length(instruction), BITS[type]
        data = instruction.operands[instruction.operands.index(operand) + 1 :]
        for at in range(count):
            own = address + at * bits // 8
            if name in ("ld", "ldu") or (name == "atom" and self._is_read(instruction)):
                note = self._of_element(instruction, "load", _element(instruction.operands[0], at, count))
                self._loads.append(self.open(note, operand, own, marks))
            if name == "st":
                stored = _element(data[0], at, count)
                note, use = self._of_element(instruction, "store", stored), Use(stored, type, SAME_BITS)
                value = context.read(stored, type).value
                self._stores.append((self.open(note, operand, own, marks | Mark.WRITES, use), value))
            elif name in ("atom", "red"):
                given = [_element(each, at, count) for each in data[: 1 + ("cas" in instruction.modifiers)]]
                uses = [Use(each, type, SAME_BITS) for each in given]
                use = recorder.merged(instruction, uses) if len(uses) > 1 else uses[0]
                note = self._of_element(instruction, "atomic", given[-1])
                self._stores.append((self.open(note, operand, own, marks | Mark.WRITES, use), None))

    def end(self, instruction: Instruction) -> Made:
        """After it has run."""
        context, count = self._context, vector_length(instruction)
        for at, (row, value) in enumerate(self._stores):
            updated = (
                value or context.take_back(f"i{BITS[element_type(instruction) or 'b8']}", count)[at].value
            )
            self.close(row, updated)
        if not (self._loads or self._stores):
            return self._arguments(instruction)
        made = []
        for at, row in enumerate(self._loads):
            if isinstance(result := _element(instruction.operands[0], at, count), Register):
                self.close(row, context.registers.get(result).value)
                made.append((result, row))
        return made

    def describe(
        self, instruction: Instruction, action: Action, bits: int, type: str | None, **more: Any
    ) -> Note:
        function, image = self._context.function, self._context.unit.image
        operands = [each for each in instruction.operands if isinstance(each, Address)]
        named = (array.name for each in operands for array in self._recorder.meanings.arrays(function, each))
        variables = filter(None, map(self._context.variable, named))
        arrays = {
            image.shared_start(each) >> SHARED_SLOT_SHIFT for each in variables if each.space == "shared"
        }
        word = f"atomic {_update_of(instruction)}" if action == "atomic" else action
        return self._recorder.describe(
            instruction, action, word, bits, type, kind=Kind.ACCESS, arrays=arrays, **more
        )

    def open(
        self,
        note: Note,
        operand: Operand | None,
        address: Val,
        marks: builder.Operand,
        value: Use | None = None,
    ) -> Val:
        """Gives the row of an access that is about to be made. The address is generic."""
        recorder, base = self._recorder, operand.base if isinstance(operand, Address) else None
        rows: list[Val] = []
        origin = Use(base if isinstance(base, Register) else self._context.fn.word(0), "u64", ADDRESS)
        number = recorder.bind(note, [origin, *filter(None, [value])], rows)
        return recorder.call("trace_access", number, address, marks, *rows, *[0] * (2 - len(rows)))

    def close(self, row: Val, value: Val) -> None:
        self._recorder.call("trace_end", row, value)

    def generic(self, address: Val, space: Space) -> Val:
        if space is Space.SHARED and self._context.unit.image.uses_clusters:
            address |= self._context.own_rank()
        if space is Space.LOCAL:
            address &= (1 << WINDOW_SHIFT) - 1
        return address + WINDOWS.get(space, 0)

    def begin_copy(self, copy: Instruction) -> None:
        """The runtime logs each element, with the two notes that follow each other."""
        recorder, function = self._recorder, self._context.function
        types = [
            element_type(copy),
            *(recorder.meanings.behind(function, each) for each in copy.operands[:2]),
        ]
        type = next(filter(element_of, types), None)
        bits = min(BITS[element_of(type) or "b32"], 8 * _bytes_of(copy))
        is_update = "reduce" in copy.modifiers
        addressing = [Use(each, source=ADDRESS) for each in registers_in(copy.operands)]
        addressed = recorder.merged(copy, addressing, "address")
        assert isinstance(addressed.given, Val)
        load = self.describe(copy, "load", bits, type, sources=[ADDRESS])
        sources = [ADDRESS, SAME_BITS._replace(slot=1)]
        action: Action = "atomic" if is_update else "store"
        store = self.describe(copy, action, bits, type, sources=sources, has_value=not is_update)
        first, _ = map(recorder.number, (load, store))
        for name, word in (("offer", addressed.given), ("copy_note", first), ("copy_element", bits // 8)):
            recorder.word(name).store(self._context.fn.word(word))

    def _of_element(self, instruction: Instruction, action: Action, data: Operand) -> Note:
        recorder, given = self._recorder, element_type(instruction) or "b8"
        type = recorder.meaning(data) or recorder.meanings.behind(
            self._context.function, address_of(instruction)
        )
        if BITS[given] < WORD_BITS and not is_float(type):  # the instruction knows how it is widened
            type = given
        return self.describe(instruction, action, BITS[given], type)

    def _is_read(self, atomic: Instruction) -> bool:
        return any(each.name in self._context.flow.uses for each in results_of(atomic))

    def _located(self, instruction: Instruction, operand: Address) -> tuple[Val, Val] | None:
        """The address and its marks. None for a kernel's own parameter, and for one of the driver's functions."""
        context, base = self._context, operand.base
        if isinstance(base, Symbol) and base.name in context.kernel_parameters:
            return None
        if isinstance(base, Symbol) and self._areas.holds(base.name):
            start = self._areas.address_of(base.name)
            return None if start is None else (start + operand.offset, context.fn.word(Mark.LOCATED))
        space = context.space_of(instruction)
        address = self.generic(context.address(instruction, operand, space, checks=False), space)
        undefined = (
            context.registers.get(base).undefined if isinstance(base, Register) else context.fn.word(0)
        )
        return address, undefined.eq(0).select(Mark.LOCATED, 0)

    def _arguments(self, load: Instruction) -> Made:
        context, operand = self._context, address_of(load)
        name = operand.base.name if operand and operand.base else ""
        if operand is None or name not in context.kernel_parameters:
            return [
                (each, self._recorder.made(load, each, "compute", "call", ())) for each in results_of(load)
            ]
        position = list(context.kernel_parameters).index(name)
        word, size = parameter_names(context.function)[position], BITS[element_type(load) or "b8"] // 8
        variable, made = context.function.parameters[position], []
        is_whole = variable.size == size or (variable.type != "b8" and not operand.offset)
        for at, result in enumerate(members(load.operands[0])):
            if isinstance(result, Register):
                own = word if is_whole else f"byte {operand.offset + at * size} of {word}"
                made.append((result, self._recorder.made(load, result, "argument", own, ())))
        return made


def _element(operand: Operand, at: int, count: int) -> Operand:
    if len(members(operand)) == count:
        return members(operand)[at]
    if count > 1:
        raise BadOperand
    return operand


def _update_of(atomic: Instruction) -> str:
    return next((each for each in atomic.modifiers if each in UPDATES), "")


def _bytes_of(copy: Instruction) -> int:
    """The least that it moves at a time."""
    size = copy.operands[2] if len(copy.operands) > 2 and "bulk" not in copy.modifiers else None
    return size.value if isinstance(size, Integer) else 8
