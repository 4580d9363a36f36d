"""pdb at a line of a Triton kernel, with copies of one program's variables."""

from __future__ import annotations

import functools
import pdb
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from gpuemu_core.sdk.showing import chosen_debugger, served
from gpuemu_device import printing
from gpuemu_triton.engine.lowering.tiles import Tile
from gpuemu_triton.ir.stops import Stop, Variable


@dataclass(frozen=True)
class Pointer:
    argument: str
    offsets: Any  # in elements, from the argument's first

    def __repr__(self) -> str:
        return f"{self.argument} + {self.offsets!r}"


class _Debugger(pdb.Pdb):
    """No Python runs between two stops, so a command that moves on only says where to stop next."""

    launch: object = None
    followed: int | None = None  # the program that last stopped
    from_line: int | None = None  # if it is being stepped through
    firsts: dict[object, int]  # by breakpoint, the first program of the launch to reach it

    def wants(self, call: Any, stop: Stop) -> bool:
        if call.scene is not self.launch:
            self.launch, self.followed, self.from_line, self.firsts = call.scene, None, None, {}
        place = call.op.location
        if call.program == self.followed and self.from_line is not None and place.line >= self.from_line:
            return True
        is_breakpoint = stop.kind == "breakpoint" or self.get_break(place.file, place.line)
        return is_breakpoint and self.firsts.setdefault(place, call.program) == call.program

    def set_step(self) -> None:
        self.from_line = 0

    def set_next(self, frame: FrameType) -> None:
        self.from_line = 0

    def set_until(self, frame: FrameType, lineno: int | None = None) -> None:
        self.from_line = lineno or frame.f_lineno + 1

    def set_return(self, frame: FrameType) -> None:
        pass

    def set_continue(self) -> None:
        pass


@functools.cache
def _debugger() -> _Debugger:
    return served(_Debugger(nosigint=True))


def reach(call: Any, stop: Stop, tiles: list[Tile]) -> None:
    debugger = _debugger()
    if call.scene.rehearsed is not None or not printing.is_watched(call.program_id):
        return
    if not debugger.wants(call, stop):
        return

    def value(variable: Variable) -> Any:
        if variable.operand is not None:
            return _tensor(call, variable.operand, tiles[variable.operand])
        return variable.constant if variable.items is None else tuple(map(value, variable.items))

    def prompt() -> None:
        debugger.reset()
        debugger.interaction(sys._getframe(1), None)

    if call.program != debugger.followed or debugger.from_line is None:
        printing.show(call.scene.details(call.op, call.program), ["stopped\n"])
    debugger.followed, debugger.from_line = call.program, None
    # A frame that claims to be at the kernel's line. Its name keeps a debugger of the wrapper out of it.
    names = {"__name__": __name__, "np": np, "program_id": call.program_id}
    names |= {"__stop__": breakpoint if chosen_debugger() else prompt}
    code = compile("__stop__()", call.op.location.file, "exec")
    code = code.replace(co_name=stop.function, co_firstlineno=call.op.location.line)
    exec(code, names | {name: value(variable) for name, variable in stop.variables.items()})


def _tensor(call: Any, position: int, tile: Tile) -> Any:
    type, values = call.op.operands[position].type, call.array(tile).copy()
    if type.is_pointer and (entry := call.scene.regions.entry_of(int(values.max()))):
        offsets = (values - call.scene.regions.start_of(entry)) // type.pointee.itemsize
        return Pointer(entry.name, offsets if offsets.shape else int(offsets))
    if type.element == "i1":
        values = values != 0
    elif not (type.is_float or call.op.attributes["isSigned"][position]):
        values = values.view(f"u{values.itemsize}")
    return values if values.shape else values.item()
