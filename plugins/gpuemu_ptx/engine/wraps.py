"""Finding 32-bit offsets that wrap. Only an allocation of 2 GiB or more can have one that should not."""

from __future__ import annotations

import operator
from collections.abc import Callable

from gpuemu_device.llvm.builder import Val, Variable
from gpuemu_ptx.analysis.flow import address_of, registers_in, results_of, sources_of
from gpuemu_ptx.analysis.graphs import closure
from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.engine.layout import Space, Status
from gpuemu_ptx.syntax.model import BITS, Instruction, Operand, Register

LARGE_BYTES = 1 << 31
_PLAUSIBLE = 1 << 38  # elements; a larger product is a hash, not an offset
_STEPS: dict[tuple[str, ...], Callable[..., Val]] = {
    ("mov",): lambda a: a,
    ("add",): operator.add,
    ("sub",): operator.sub,
    ("mul", "lo"): operator.mul,
    ("mad", "lo"): lambda a, b, c: a * b + c,
    ("shl",): lambda a, b: a << (b & 31),
}
_KEEPS_OFFSET = frozenset({"mov", "cvta", "add", "sub", "mul", "mad", "shl", "cvt", "selp"})


class Wraps:
    """Repeats 32-bit integer arithmetic in 64 bits, and compares the two where one becomes part of an address."""

    def __init__(self, context: Context) -> None:
        self._context, flow = context, context.flow
        self._twins: dict[str, Variable] = {}
        accesses = (
            each for each in flow.instructions if context.space_of(each) in (Space.GLOBAL, Space.GENERIC)
        )

        def setting(registers: list[Register]) -> list[Instruction]:
            wide = (each for each in registers if BITS[each.type] == 64)
            return [
                step
                for each in wide
                for step in flow.definitions.get(each.name, ())
                if step.name in _KEEPS_OFFSET
            ]

        bases = setting(list(registers_in(address_of(each) for each in accesses)))
        self._addressing = set(closure(bases, lambda each: setting(sources_of(each))))

    def before(self, instruction: Instruction) -> Val | None:
        """Checks what it widens, and returns the twin of its result if that differs from the result."""
        modifiers, sources = instruction.modifiers, instruction.operands[1:]
        if not modifiers or modifiers[-1] not in ("s32", "u32", "b32"):
            return None
        if instruction in self._addressing:
            for source in registers_in(sources[:2]):
                if BITS[source.type] == 32:
                    self._check(instruction, source, signed=modifiers[-1] == "s32")
        step = _STEPS.get((instruction.name, *modifiers[:-1]))
        return step(*map(self._twin, sources)) if step else None

    def after(self, instruction: Instruction, twin: Val | None) -> None:
        results = results_of(instruction)
        for register in (each for each in results if BITS[each.type] == 32):
            self._slot(register).set(twin if twin and len(results) == 1 else self._extended(register))

    def _check(self, instruction: Instruction, source: Register, *, signed: bool) -> None:
        meant, used = self._twin(source), self._context.read(source, "b32").value.to("i64", signed)
        self._context.require(meant.eq(used) | ~meant.below(_PLAUSIBLE), instruction, Status.WRAPPED, meant)

    def _twin(self, operand: Operand) -> Val:
        is_followed = (
            isinstance(operand, Register)
            and BITS[operand.type] == 32
            and operand.name in self._context.flow.definitions
        )
        return (
            self._slot(operand).get()
            if is_followed and isinstance(operand, Register)
            else self._extended(operand)
        )

    def _extended(self, operand: Operand) -> Val:
        return self._context.read(operand, "b32").value.to("i64", signed=True)

    def _slot(self, register: Register) -> Variable:
        if register.name not in self._twins:
            self._twins[register.name] = self._context.registers.variable(self._context.fn.word(0))
        return self._twins[register.name]
