"""Logging the parameters that a call passes with no `ld` or `st` of their own."""

from __future__ import annotations

from gpuemu_core.sdk.traces import Action
from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.engine.layout import Mark, Space
from gpuemu_ptx.engine.rules.calls import operands_of
from gpuemu_ptx.engine.tracing.accesses import MADE, WORD_BITS, Accesses
from gpuemu_ptx.engine.tracing.areas import Areas
from gpuemu_ptx.engine.tracing.notes import SAME_BITS
from gpuemu_ptx.engine.tracing.recorder import Recorder, Use
from gpuemu_ptx.engine.tracing.values import Made
from gpuemu_ptx.syntax.model import BITS, Instruction, Register, Symbol


class Calls:
    def __init__(self, recorder: Recorder, accesses: Accesses, areas: Areas) -> None:
        self._recorder, self._context, self._accesses, self._areas = (
            recorder,
            recorder.context,
            accesses,
            areas,
        )

    def receive_arguments(self) -> None:
        """Those that come in registers, and those that are copied to local memory."""
        context, recorder = self._context, self._recorder
        for variable in () if context.function.is_kernel else context.function.parameters:
            first, address = context.flow.body[0], self._areas.own(variable.name)
            if variable.space == "reg":
                register = Register(variable.name, variable.type)
                recorder.row_of(register).set(self._pass(first, "load", register, address))
            elif variable.name in context.frame.offsets:
                bits = min(WORD_BITS, 8 * variable.alignment)
                local = self._accesses.generic(context.address_of(Symbol(variable.name)), Space.LOCAL)
                load, store = (
                    self._accesses.describe(first, each, bits, None, has_value=False)
                    for each in ("load", "store")
                )
                for at in range(0, variable.size, bits // 8):
                    row = self._accesses.open(load, None, address + at, MADE)
                    self._accesses.open(
                        store, None, local + at, MADE | Mark.WRITES, Use(row, source=SAME_BITS)
                    )

    def give_results(self, leave: Instruction) -> None:
        for variable in (each for each in self._context.function.results if each.space == "reg"):
            self._pass(leave, "store", Register(variable.name, variable.type), self._areas.own(variable.name))

    def give_arguments(self, call: Instruction) -> None:
        for operand, address in self._areas.of_call(call)[len(operands_of(call)[0]) :]:
            if isinstance(operand, Register):
                self._pass(call, "store", operand, address)

    def receive_results(self, call: Instruction) -> Made:
        results = self._areas.of_call(call)[: len(operands_of(call)[0])]
        return [
            (each, self._pass(call, "load", each, at)) for each, at in results if isinstance(each, Register)
        ]

    def _pass(self, instruction: Instruction, action: Action, register: Register, address: Val) -> Val:
        note = self._accesses.describe(
            instruction, action, BITS[register.type], self._recorder.meaning(register)
        )
        stored = Use(register, register.type, SAME_BITS) if action == "store" else None
        row = self._accesses.open(note, None, address, MADE | Mark.WRITES * (action == "store"), stored)
        self._accesses.close(row, self._context.registers.get(register).value)
        return row
