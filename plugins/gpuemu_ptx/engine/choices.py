"""A branch that only chooses values passes an undefined test on to them, as `selp` does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from gpuemu_device.llvm.builder import Val, Variable
from gpuemu_ptx.analysis.branches import Choice, choice_at
from gpuemu_ptx.engine.bits import Bits, derived
from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.syntax.model import Instruction


class Choices:
    def __init__(self, context: Context, acting: Collection[str]) -> None:
        """`acting` are the names of the instructions that do more than set registers."""
        self._context, self._acting = context, acting
        self._open: dict[int, list[tuple[Choice, Variable]]] = defaultdict(list)

    def test_of(self, jump: Instruction) -> Val:
        context = self._context
        if jump.guard is None:
            return context.fn.constant("i1", 1)
        test, block = context.read(jump.guard, "pred"), context.flow.block_of[jump]
        choice = None if test.is_defined else choice_at(context.flow, block, self._only_computes)
        if choice is None:
            return context.checked(test, jump)
        doubt = context.registers.variable(context.fn.constant("i1", 0))
        doubt.set(test.undefined)
        self._open[choice.join].append((choice, doubt))
        return test.value

    def join(self, block: int) -> None:
        registers = self._context.registers
        for choice, doubt in self._open.pop(block, ()):
            undefined = doubt.get()
            doubt.set(0)
            for register in choice.registers:
                bits = registers.get(register)
                registers.set(register, derived(bits.value, bits, Bits(undefined, undefined)))

    def _only_computes(self, instruction: Instruction) -> bool:
        return instruction.name not in self._acting and "cc" not in instruction.modifiers
