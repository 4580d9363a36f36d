"""Logging branches and guards, which of them each step runs under, and the values that they leave as they were."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.analysis.flow import results_of
from gpuemu_ptx.analysis.graphs import closure
from gpuemu_ptx.engine.image import Image
from gpuemu_ptx.engine.tracing.control import Control, Way
from gpuemu_ptx.engine.tracing.notes import CONDITION, SAME_BITS, Kind
from gpuemu_ptx.engine.tracing.recorder import Recorder, Use
from gpuemu_ptx.syntax.model import BITS, Function, Instruction, Register


def _latest(rows: Iterable[Val]) -> Val:
    return functools.reduce(lambda one, other: one.below(other).select(other, one), rows)


class Branches:
    """Make it at the start of a function."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._context = recorder, recorder.context
        self._control, zero = Control(self._context.flow), self._context.fn.word(0)
        # Of each branch when it last ran.
        self._rows = {block: self._context.registers.variable(zero) for block in self._control.branches}
        self._ways = {block: self._context.registers.variable(zero) for block in self._control.branches}
        self._callers = self._governor = recorder.word("governor").load("i64")
        self._guard = zero
        flow, copies = (
            self._context.flow,
            {way: self._control.copies_on(*way) for way in self._control.ways()},
        )
        self._copying = {way for way in copies if copies[way]}
        for (branch, _), arm in copies.items():
            # With no line of its own, it has that of the code above it.
            if arm and arm[0].places == flow.body[flow.position[arm[0]] - 1].places:
                recorder.placed_at |= dict.fromkeys(arm, flow.blocks[branch][-1])

    def enter(self, block: int) -> None:
        governors = (self._rows[each].get() for each in self._control.governors.get(block, ()))
        self._governor = _latest([self._callers, *governors])
        self.resume()

        @functools.cache
        def row_if_taken(way: Way) -> Val:
            return self._ways[way[0]].get().eq(way[1]).select(self._rows[way[0]].get(), 0)

        for register, ways in self._control.kept_at(block).items():
            for branch in sorted({branch for branch, _ in ways}, reverse=True):  # the inner ones first
                own = [way for way in ways if way[0] == branch]
                copying = [row_if_taken(way) for way in own if way in self._copying]
                jump, zero = self._context.flow.blocks[branch][-1], self._context.fn.word(0)
                self._keep(jump, register, _latest(map(row_if_taken, own)), _latest([zero, *copying]))

    def resume(self) -> None:
        """A guard or a call has changed the governor."""
        self._recorder.word("governor").store(self._governor)

    def branch(self, jump: Instruction) -> None:
        """Before it is taken, or found to be undefined."""
        context, recorder, block = self._context, self._recorder, self._context.flow.block_of[jump]
        way, uses, last = context.fn.word(0), [], 1
        if jump.name == "brx":
            way, last = context.read(jump.operands[0], "u32").value.to("i64"), len(context.flow.targets(jump))
            uses.append(Use(jump.operands[0], "u32", CONDITION))
        if jump.guard:
            way = context.read(jump.guard, "pred").value.select(way, last)
            uses.append(Use(jump.guard, "pred", CONDITION))
        word = "switch" if jump.name == "brx" else "loop" if self._control.ends_a_loop(block) else "if"
        skipped = functools.partial(_skipped, context.unit.image, context.function, self._control, block)
        bits = 32 if jump.name == "brx" else 1
        note = recorder.describe(jump, "branch", word, bits, None, kind=Kind.BRANCH, skipped=skipped)
        self._rows[block].set(recorder.log(note, way, uses))
        self._ways[block].set(way)

    def open_guard(self, instruction: Instruction) -> None:
        assert instruction.guard is not None
        note = self._recorder.describe(instruction, "branch", "if", 1, None, kind=Kind.GUARD)
        self._guard = self._recorder.log(note, 0, [Use(instruction.guard, "pred", CONDITION)])
        self._recorder.word("governor").store(self._guard)

    def close_guard(self, instruction: Instruction) -> None:
        self.resume()
        for register in results_of(instruction):
            self._keep(instruction, register, self._guard)

    def _keep(self, origin: Instruction, register: Register, branch: Val, copying: Val | int = 0) -> None:
        recorder, row = self._recorder, self._recorder.row_of(register)
        sources = [SAME_BITS, CONDITION._replace(slot=1)]
        bits, type = BITS[register.type], recorder.meaning(register)
        number = recorder.number(recorder.describe(origin, "select", "kept", bits, type, sources=sources))
        value = self._context.registers.get(register).value
        row.set(recorder.call("trace_kept", number, value, row.get(), branch, copying))


def _skipped(image: Image, function: Function, control: Control, block: int, way: int) -> set[Instruction]:
    """With all that the calls among them would have run."""
    found = set(control.skipped(block, way))
    callees = closure((callee for call, callee in image.calls[function] if call in found), image.callees)
    return found.union(*(each.body or () for each in callees))
