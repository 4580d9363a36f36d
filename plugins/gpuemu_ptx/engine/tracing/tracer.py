"""A function's code with its steps logged."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from gpuemu_device.llvm import builder
from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.analysis.flow import JUMPS, sources_of
from gpuemu_ptx.engine.bits import Bits
from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.engine.image import Image
from gpuemu_ptx.engine.layout import Space, Status, Trait
from gpuemu_ptx.engine.tracing.accesses import ACCESSES, Accesses
from gpuemu_ptx.engine.tracing.areas import Areas
from gpuemu_ptx.engine.tracing.branches import Branches
from gpuemu_ptx.engine.tracing.calls import Calls
from gpuemu_ptx.engine.tracing.control import is_branch
from gpuemu_ptx.engine.tracing.meanings import Meanings
from gpuemu_ptx.engine.tracing.notes import ADDRESS, Note
from gpuemu_ptx.engine.tracing.recorder import Recorder, Use
from gpuemu_ptx.engine.tracing.values import Made, Values
from gpuemu_ptx.engine.tracing.warps import MEETINGS, Warps
from gpuemu_ptx.engine.unit import Unit
from gpuemu_ptx.syntax.model import Address, Function, Instruction


class Notebook:
    """What the functions of one traced kernel share."""

    def __init__(self, image: Image) -> None:
        self.meanings = Meanings(image)
        self.notes: list[Note] = []


class Tracer(Context):
    """For each instruction, call `approach`; `complete` if its guard lets it run; and then `leave`."""

    def __init__(self, unit: Unit, function: Function, notebook: Notebook) -> None:
        super().__init__(unit, function)
        self._recorder = recorder = Recorder(self, notebook.meanings, notebook.notes)
        areas = Areas(self)
        self._branches, self._values, self._accesses = (
            Branches(recorder),
            Values(recorder),
            Accesses(recorder, areas),
        )
        self._warps, self._calls = Warps(recorder, self._accesses), Calls(recorder, self._accesses, areas)

    def arrive(self) -> None:
        """Once the function has its arguments."""
        self._calls.receive_arguments()

    def enter(self, block: int) -> None:
        self._branches.enter(block)

    def approach(self, instruction: Instruction) -> None:
        name, guard = instruction.name, instruction.guard
        if is_branch(instruction):
            self._branches.branch(instruction)
        elif guard:
            self._branches.open_guard(instruction)
        if name in ACCESSES:
            self._accesses.begin(
                instruction, self.read(guard, "pred").value if guard else self.fn.constant("i1", 1)
            )
        elif name in MEETINGS:
            self._warps.begin(instruction)
        elif name == "cp" and any(isinstance(each, Address) for each in instruction.operands):
            self._accesses.begin_copy(instruction)
        elif name in ("bar", "barrier"):
            self._recorder.log(
                self._recorder.describe(instruction, "branch", "barrier", 1, None, has_value=False), 0
            )
        elif name == "call":
            self._calls.give_arguments(instruction)
        elif name == "ret":
            self._calls.give_results(instruction)

    def complete(self, instruction: Instruction) -> None:
        for register, row in self._results(instruction):
            self._recorder.row_of(register).set(row)

    def leave(self, instruction: Instruction) -> None:
        if instruction.guard and instruction.name not in JUMPS:
            self._branches.close_guard(instruction)

    def _results(self, instruction: Instruction) -> Made:
        if instruction.name in ACCESSES:
            return self._accesses.end(instruction)
        if instruction.name in MEETINGS:
            return self._warps.end(instruction)
        if instruction.name == "call":
            self._branches.resume()
            return self._calls.receive_results(instruction)
        return self._values.log(instruction)

    def require(
        self, usual: Val, instruction: Instruction, status: Status, detail: builder.Operand = 0
    ) -> None:
        if status is Status.WRAPPED:  # which is found before there is an access to log
            with self.unless(usual):
                offsets = [Use(each, source=ADDRESS) for each in sources_of(instruction)]
                self._recorder.merged(instruction, offsets)
        super().require(usual, instruction, status, detail)

    # Other instructions than ACCESSES work out their own addresses, between meetings of the warp.

    def load_each(
        self,
        instruction: Instruction,
        space: Space,
        address: Val,
        type: str,
        count: int,
        traits: Trait = Trait.NONE,
    ) -> list[Bits]:
        run = functools.partial(super().load_each, instruction, space, address, type, count, traits)
        if instruction.name in ACCESSES:
            return run()
        return self._warps.loading(instruction, space, address, builder.size_of(type) * count, run)

    def store_each(
        self,
        instruction: Instruction,
        space: Space,
        address: Val,
        parts: Sequence[Bits],
        traits: Trait = Trait.NONE,
    ) -> None:
        run = functools.partial(super().store_each, instruction, space, address, parts, traits)
        if instruction.name in ACCESSES:
            return run()
        return self._warps.storing(instruction, space, address, parts, run)
