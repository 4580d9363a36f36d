"""A kernel's `breakpoint()` in TTIR: a print, whose prefix says what its operands are."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from gpuemu_triton.ir.model import Op
from gpuemu_triton.ir.program import Program

PREFIX = "gpuemu.stop "


class Variable(msgspec.Struct, frozen=True):
    """A tensor, a tuple, or else a constant."""

    operand: int | None = None
    items: list[Variable] | None = None
    constant: Any = None


class Stop(msgspec.Struct, frozen=True):
    # A mark only says that the kernel has a breakpoint. A step stands before each of the other statements.
    kind: Literal["mark", "breakpoint", "step"]
    function: str = ""
    variables: dict[str, Variable] = {}

    @property
    def prefix(self) -> str:
        return PREFIX + msgspec.msgpack.encode(self).hex()


def stop_at(op: Op) -> Stop | None:
    if op.name != "tt.print" or not (prefix := op.attributes["prefix"]).startswith(PREFIX):
        return None
    return msgspec.msgpack.decode(bytes.fromhex(prefix.removeprefix(PREFIX)), type=Stop)


def first_stop(program: Program) -> Op | None:
    return next(filter(stop_at, program.flow.ops), None) if PREFIX in program.ttir else None
