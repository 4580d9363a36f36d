"""Addresses for the parameters of calls, so that a value is followed through them as through local memory."""

from __future__ import annotations

from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.engine.frames import call_area
from gpuemu_ptx.engine.layout import CODE_WINDOW, WINDOW_SHIFT
from gpuemu_ptx.engine.rules.calls import operands_of
from gpuemu_ptx.syntax.model import Instruction, Operand, Symbol


class Areas:
    def __init__(self, context: Context) -> None:
        self._context, function = context, context.function
        self._own = {each.name for each in (*function.results, *function.parameters)}
        self._calls = {call: self._laid_out(call) for call, _ in context.unit.image.calls[function]}
        self._outgoing = dict(each for places in self._calls.values() for each in places)

    def holds(self, name: str) -> bool:
        return name in self._context.passed and name not in self._context.frame.offsets

    def own(self, name: str) -> Val:
        """Of one of the function's own results and parameters."""
        return _private(self._context.passed[name][0])

    def address_of(self, name: str) -> Val | None:
        """None for a parameter of one of the driver's functions."""
        if name in self._own:
            return self.own(name)
        offset = self._outgoing.get(Symbol(name))
        return None if offset is None else _private(self._context.call_area) + offset

    def of_call(self, call: Instruction) -> list[tuple[Operand, Val]]:
        """Its results and then its arguments."""
        return [
            (each, _private(self._context.call_area) + offset) for each, offset in self._calls.get(call, ())
        ]

    def _laid_out(self, call: Instruction) -> list[tuple[Operand, int]]:
        operands = [each for part in operands_of(call) for each in part]
        variables = (
            self._context.variable(each.name) if isinstance(each, Symbol) else None for each in operands
        )
        offsets, _ = call_area(each.size if each and each.space == "param" else 1 for each in variables)
        return list(zip(operands, offsets, strict=True))


def _private(pointer: Val) -> Val:
    """A place on the thread's stack, moved to a window where no memory is."""
    return pointer.cast("ptrtoint", "i64") & (1 << WINDOW_SHIFT) - 1 | CODE_WINDOW
