"""A function's registers as LLVM values."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from gpuemu_device.llvm import builder
from gpuemu_ptx.analysis.flow import Flow
from gpuemu_ptx.engine.bits import Bits
from gpuemu_ptx.syntax.model import BITS, Register


def integer_type(type: str) -> str:
    return f"i{BITS[type]}"


class Registers:
    """One that is set once, before all its uses, is a plain value. The rest are variables, at first undefined."""

    def __init__(self, fn: builder.Function, flow: Flow, *, trusted: bool = False) -> None:
        """`trusted` ones begin as defined zeros."""
        self._fn, self._flow, self._unset = fn, flow, 0 if trusted else -1
        self._values: dict[str, Bits] = {}
        self._slots: dict[str, tuple[builder.Variable, builder.Variable]] = {}
        self.initialisers: list[str] = []
        # What has been read or worked out since the basic block began: registers by name, and anything else.
        self.recent: dict[Hashable, Any] = {}

    def get(self, register: Register) -> Bits:
        known: Bits | None = self._values.get(register.name) or self.recent.get(register.name)
        if known is None:
            value, undefined = self._slot(register)
            known = self.recent[register.name] = Bits(value.get(), undefined.get())
        return known

    def set(self, register: Register, bits: Bits) -> None:
        if register.name not in self._slots and self._flow.only_definition(register.name):
            self._values[register.name] = bits
            return
        for slot, part in zip(self._slot(register), bits, strict=True):
            slot.set(part)
        self.recent[register.name] = bits

    def keep_at(self, register: Register, value: builder.Val, undefined: builder.Val) -> None:
        """Before its first use: the register lives at these two `ptr`s, where the runtime can reach it."""
        model = self._fn.constant(integer_type(register.type), 0)
        self._slots[register.name] = (
            builder.Variable(model, value.name),
            builder.Variable(model, undefined.name),
        )

    def variable(self, initial: builder.Val) -> builder.Variable:
        """One that has this value when the function begins."""
        variable = self._fn.variable(initial)
        self.initialisers.append(self._fn.lines.pop())
        return variable

    def _slot(self, register: Register) -> tuple[builder.Variable, builder.Variable]:
        if register.name not in self._slots:
            zero = self._fn.constant(integer_type(register.type), 0)
            self._slots[register.name] = self.variable(zero), self.variable(zero.like(self._unset))
        return self._slots[register.name]
