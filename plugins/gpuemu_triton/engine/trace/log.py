"""The steps of one launch, taken down as its programs run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuemu_core.sdk.traces import Access, Accesses, Index, Instruction, Memory, Work
from gpuemu_device.sanitizer.layout import ADDRESS_MASK
from gpuemu_device.sanitizer.regions import Entry, Regions
from gpuemu_triton.engine.trace.instructions import describe, dtype_of, place_of
from gpuemu_triton.engine.trace.steps import TileStep
from gpuemu_triton.ir.flow import LOADS
from gpuemu_triton.ir.model import Block, Op, Value
from gpuemu_triton.ir.program import Program

# What a step costs beside its values. Most of that is time, which the room thereby limits too.
_STEP_BYTES, _STORE_BYTES = 2048, 512
_FOLLOWED_SHARE = 0.7  # of the room; the rest is kept for stores


@dataclass
class _Running:
    """A program that is being followed."""

    number: Index
    steps: dict[Value, TileStep] = field(default_factory=dict)  # the latest of each
    guards: list[TileStep | None] = field(default_factory=lambda: [None])  # one for each open region
    passed: Sequence[TileStep] = ()  # to the next block, or out of a region
    unfinished: TileStep | None = None  # a load


class TileLog:
    def __init__(self, work: Work, program: Program, regions: Regions) -> None:
        self._work, self._flow, self._names, self._regions = work, program.flow, program.slot_names, regions
        self._running: dict[Index, _Running] = {}
        self._steps: list[TileStep] = []
        self._used = 0
        self._instructions: dict[tuple[Op, Value], Instruction] = {}
        self._accesses: dict[Memory, list[TileStep]] = defaultdict(list)
        self._detours: list[tuple[TileStep, Sequence[Op]]] = []

    def accesses(self, memory: Memory) -> Accesses:
        return Accesses.of(self._accesses.get(memory, ()))

    def step(self, time: int) -> TileStep:
        return self._steps[Work.parts_of(time)[1]]

    def last_steps(self, program: Index, thread: Index | None) -> Iterator[TileStep]:
        own = (step for step in reversed(self._steps) if step.program == program)
        return (step for step in own if step.access or step.instruction.action == "branch")

    def detours(self, memory: Memory) -> Iterator[TileStep]:
        slots = {entry.slot for entry in self._regions.entries if entry.view.buffer is memory}
        for branch, stores in self._detours:
            if any(self._flow.roots[store] & slots for store in stores):
                yield branch

    def follows(self, program: Index) -> bool:
        return program in self._running and self._used < _FOLLOWED_SHARE * self._work.room

    def begin(self, program: Index, arguments: Callable[[], Sequence[np.ndarray]]) -> None:
        if self._work.focus is not None and program not in self._work.focus:
            return
        running = self._running[program] = _Running(program)
        entry, place = self._flow.entry, place_of(self._flow.entry)
        for value, name, held in zip(entry.body().arguments, self._names, arguments(), strict=True):
            instruction = Instruction(place, "argument", name, dtype_of(value.type), name)
            running.steps[value] = self._add(running, instruction, (), (), self._kept(value, held))

    def computed(self, program: Index, op: Op, results: Sequence[np.ndarray]) -> None:
        running = self._running[program]
        for position, (value, held) in enumerate(zip(op.results, results, strict=True)):
            if (step := running.unfinished) is None:
                step = self._of_op(running, op, value)
                step.result = position
            if step.values is None:
                step.values = self._kept(value, held)
            running.steps[value], running.unfinished = step, None

    def accessing(
        self, program: Index, op: Op, entry: Entry | None, arrays: Sequence[np.ndarray], is_followed: bool
    ) -> None:
        """Before it runs, since it may fault. `arrays` are its pointers, its mask, and what it stores."""
        self._work.is_cut |= self._used > self._work.room
        if self._work.is_cut:
            return
        running = self._running[program] if is_followed else _Running(program)
        value = op.result if op.name in LOADS else op.operands[2 if op.name == "tt.atomic_cas" else 1]
        if is_followed:
            step = self._of_op(running, op, value)
            running.unfinished = step if op.results else None
        else:
            step = self._add(running, self._described(op, value), value.type.shape, (), None)
            step.op, step.is_followed = op, False
            self._used += _STORE_BYTES - _STEP_BYTES
        pointers, mask, *stored = arrays
        step.values = self._kept(value, stored[0]) if stored else None
        if entry is not None:
            buffer, size = entry.view.buffer, op.operands[0].type.pointee.itemsize
            offsets = pointers.ravel() - (self._regions.start_of(entry) & ~ADDRESS_MASK) - buffer.address
            active = np.broadcast_to(mask, pointers.shape).ravel() != 0
            step.access = Access(buffer, offsets, active, size, entry.view.traced(entry.name))
            self._accesses[buffer].append(step)
            self._used += offsets.nbytes

    def opening(self, program: Index, op: Op) -> None:
        """Of an op that runs blocks."""
        running = self._running[program]
        bounds = {"scf.for": 3, "scf.if": 1}.get(op.name, 0)
        running.guards.append(running.guards[-1])
        running.passed = [running.steps[value] for value in op.operands[bounds:]]
        if bounds:
            self._branch(running, op, op.operands[:bounds])

    def entering(self, program: Index, block: Block, counter: np.ndarray | None = None) -> None:
        running, op = self._running[program], block.parent
        assert op is not None
        if counter is not None:
            instruction = self._described(op, block.arguments[0])
            start = running.steps[op.operands[0]]
            running.passed = [
                self._add(running, instruction, (), [start], counter.flatten()),
                *running.passed,
            ]
        running.steps.update(zip(block.arguments, running.passed, strict=False))

    def leaving(self, program: Index, end: Op) -> None:
        running, passed = self._running[program], end.operands
        if end.name in ("scf.condition", "cf.cond_br"):
            branch = self._branch(running, end, end.operands[:1])
            passed = end.segments()[1 if branch.at(np.zeros(1, int)) else 2] if end.successors else passed[1:]
        running.passed = [running.steps[value] for value in passed]

    def closed(self, program: Index, op: Op) -> None:
        """What a branch or a loop leaves also depends on which way it went."""
        running = self._running[program]
        for value, passed in zip(op.results, running.passed, strict=False):
            instruction = self._described(op, value)
            running.steps[value] = self._add(running, instruction, passed.shape, [passed], passed.values)
        running.guards.pop()

    def _branch(self, running: _Running, op: Op, conditions: Sequence[Value]) -> TileStep:
        operands = [running.steps[value] for value in conditions]
        is_loop = op.name in ("scf.for", "scf.condition")
        # Each trip of a `while` depends on its own test, which is enough of a chain.
        running.guards[-1] = running.guards[-2] if op.name == "scf.condition" else running.guards[-1]
        instruction = Instruction(place_of(op), "branch", "loop" if is_loop else "if", "bool")
        values = None if op.name == "scf.for" else operands[0].values
        branch = running.guards[-1] = self._add(running, instruction, (), operands, values)
        if stores := [
            each for each in _gone_round(op, values is not None and bool(values[0])) if self._stores(each)
        ]:
            self._detours.append((branch, stores))
        return branch

    def _stores(self, op: Op) -> bool:
        return op in self._flow.roots and op.name not in LOADS

    def _described(self, op: Op, value: Value) -> Instruction:
        if (op, value) not in self._instructions:
            self._instructions[op, value] = describe(self._flow, op, value)
        return self._instructions[op, value]

    def _of_op(self, running: _Running, op: Op, value: Value) -> TileStep:
        operands = [running.steps[each] for each in op.operands]
        step = self._add(running, self._described(op, value), value.type.shape, operands, None)
        step.op = op
        return step

    def _add(
        self,
        running: _Running,
        instruction: Instruction,
        shape: Index,
        operands: Sequence[TileStep],
        values: np.ndarray | None,
    ) -> TileStep:
        time = self._work.time(len(self._steps))
        step = TileStep(instruction, self._work, time, running.number, shape, operands, running.guards[-1])
        step.values = values
        self._steps.append(step)
        self._used += _STEP_BYTES
        return step

    def _kept(self, value: Value, held: np.ndarray) -> np.ndarray:
        """A pointer is kept as the elements from its tensor's start, which are the same in every run."""
        kept: Any = held.flatten()
        if value.type.is_pointer and (entry := self._regions.entry_of(int(kept[0]))):
            kept = (kept - self._regions.start_of(entry)) // entry.view.itemsize
        self._used += kept.nbytes
        return np.asarray(kept)


def _gone_round(op: Op, holds: bool) -> Iterable[Op]:
    """The ops that a branch left out by going this way, or that a loop runs no more once it ends."""
    if op.name == "scf.for":
        return op.walk()
    if op.name == "scf.condition":
        return () if holds or op.block.parent is None else op.block.parent.walk()
    if op.name == "scf.if":
        return _inside(op.regions[holds])
    return _inside(_reachable(op.successors[holds]) - _reachable(op.successors[not holds]))


def _inside(blocks: Iterable[Block]) -> Iterator[Op]:
    return (inner for block in blocks for op in block.ops for inner in op.walk())


def _reachable(block: Block) -> set[Block]:
    return {block}.union(*map(_reachable, block.ops[-1].successors))
