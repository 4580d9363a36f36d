"""Collects instructions, drops the unused ones, gives registers their places, and encodes the code.

There are two streams over one frame. The fast one leaves out everything about taints; a launch moves
to the tracking one, in the middle of a program, when it first meets unwritten memory or an int32 wrap.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuemu_device.llvm.builder import size_of
from gpuemu_device.llvm.jit import Routine
from gpuemu_device.sanitizer.layout import LANES, Frame
from gpuemu_triton.engine.lowering.tiles import Register, Shape, Tile, dense_strides, lane_dtype
from gpuemu_triton.ir.model import Op

ALIGNMENT = 64
Handler = Callable[[Any], None]  # takes the running launch's `Call`


@dataclass(eq=False)
class Label:
    position: int = -1


@dataclass(eq=False)
class Instruction:
    routine: Routine
    words: Sequence[int | Tile | Label]
    op: Op
    tracking: bool | None  # the stream that it belongs to; None for both
    writes: Sequence[Tile]
    effect: bool  # it has to run even if nothing reads what it writes
    handler: Handler | None
    reads: Sequence[Tile]  # by the handler
    position: int

    def registers(self) -> list[Register]:
        return [tile.register for tile in (*self.words, *self.reads, *self.writes) if isinstance(tile, Tile)]


@dataclass(frozen=True)
class Code:
    words: np.ndarray
    instructions: list[Instruction]
    addresses: list[int]

    def index_at(self, address: int) -> int:
        return bisect.bisect_left(self.addresses, address)

    def address_of(self, position: int) -> int:
        return self.addresses[bisect.bisect_left(self.instructions, position, key=lambda i: i.position)]


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass
class Assembler:
    op: Op  # the op being lowered
    tracking: bool | None = None
    work: int = 0  # roughly, the elements that the instructions so far compute
    instructions: list[Instruction] = field(default_factory=list)
    loops: list[tuple[int, int]] = field(default_factory=list)
    # The start of every frame: its header, the arguments and the constants.
    template: bytearray = field(default_factory=lambda: bytearray(_aligned(8 * len(Frame) + 8 * LANES)))
    taint_start: int = 0
    frame_size: int = 0
    _constants: dict[bytes, Register] = field(default_factory=dict)
    _streams: dict[bool, Code] = field(default_factory=dict)

    @contextmanager
    def only(self, *, tracking: bool) -> Iterator[None]:
        before, self.tracking = self.tracking, tracking
        yield
        self.tracking = before

    def new(self, lane: str, shape: Shape) -> Tile:
        tile = Tile(Register(0, bool(self.tracking)), lane, shape, dense_strides(shape))
        tile.register.size = _aligned((tile.count + LANES) * size_of(lane))
        self.work += LANES + tile.count
        return tile

    def header(self, word: Frame) -> Tile:
        return Tile(Register(0, address=8 * word), "i32", (), ())

    def argument(self, lane: str) -> Tile:
        return Tile(self._reserve(bytes(8)), lane, (), ())

    def constant(self, lane: str, values: Any, shape: Shape | None = None) -> Tile:
        array = np.asarray(values).astype(lane_dtype(lane))
        content = array.tobytes()
        if content not in self._constants:
            self._constants[content] = self._reserve(content)
        tile = Tile(self._constants[content], lane, array.shape, dense_strides(array.shape))
        return tile if shape is None else tile.broadcast(shape)

    def emit(
        self,
        routine: Routine,
        *words: int | Tile | Label,
        writes: Sequence[Tile] = (),
        effect: bool = False,
        handler: Handler | None = None,
        reads: Sequence[Tile] = (),
    ) -> None:
        position, effect = len(self.instructions), effect or not writes
        self.instructions.append(
            Instruction(routine, words, self.op, self.tracking, writes, effect, handler, reads, position)
        )

    def place(self, label: Label | None = None) -> Label:
        label = label or Label()
        label.position = len(self.instructions)
        return label

    def finish(self) -> None:
        self.template += bytes(8 * LANES)
        self.instructions = _needed(self.instructions)
        spans = _spans(self.instructions, self.loops)
        self.taint_start = _allocate(
            {r: s for r, s in spans.items() if not r.holds_taint}, len(self.template)
        )
        self.frame_size = _allocate({r: s for r, s in spans.items() if r.holds_taint}, self.taint_start)

    def code(self, tracking: bool) -> Code:
        if tracking not in self._streams:
            self._streams.setdefault(tracking, self._encode(tracking))
        return self._streams[tracking]

    def _encode(self, tracking: bool) -> Code:
        chosen = [step for step in self.instructions if step.tracking in (None, tracking)]
        words = np.empty(sum(1 + len(step.words) for step in chosen), np.int64)
        starts = np.cumsum([0, *(1 + len(step.words) for step in chosen)]) * 8 + words.ctypes.data
        code, encoded = Code(words, chosen, starts.tolist()), []
        for step, address in zip(chosen, code.addresses, strict=False):
            encoded.append(step.routine.address())
            for word in step.words:
                if isinstance(word, Label):
                    encoded.append(code.address_of(word.position) - address)
                else:
                    encoded.append(word.address if isinstance(word, Tile) else word)
        words[:] = encoded
        return code

    def _reserve(self, content: bytes) -> Register:
        register = Register(len(content), address=len(self.template))
        self.template += content.ljust(_aligned(len(content)), b"\0")
        return register


def _needed(instructions: list[Instruction]) -> list[Instruction]:
    writers: dict[Register, list[Instruction]] = defaultdict(list)
    for step in instructions:
        for tile in step.writes:
            writers[tile.register].append(step)
    pending = [step for step in instructions if step.effect]
    needed = set(pending)
    while pending:
        for register in pending.pop().registers():
            fresh = [step for step in writers.pop(register, ()) if step not in needed]
            needed.update(fresh)
            pending += fresh
    return [step for step in instructions if step in needed]


def _spans(instructions: list[Instruction], loops: list[tuple[int, int]]) -> dict[Register, list[int]]:
    """The first and last position at which each register matters. Inner loops come first."""
    spans: dict[Register, list[int]] = {}
    for step in instructions:
        for register in step.registers():
            if register.address < 0:
                spans.setdefault(register, [step.position, 0])[1] = step.position
    for start, end in loops:
        for span in spans.values():
            if span[0] < start <= span[1] < end:
                span[1] = end
    return spans


def _allocate(spans: dict[Register, list[int]], top: int) -> int:
    """Reuse the most recently freed place of the same size, which is still in the cache."""
    free: dict[int, list[int]] = defaultdict(list)
    events = [(span[end], end, register) for register, span in spans.items() for end in (0, 1)]
    for _, ends, register in sorted(events, key=lambda event: event[:2]):
        if ends:
            free[register.size].append(register.address)
        elif free[register.size]:
            register.address = free[register.size].pop()
        else:
            register.address, top = top, top + register.size
    return top
