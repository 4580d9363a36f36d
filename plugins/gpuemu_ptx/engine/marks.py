"""The code that marks what a thread does at each site of coverage."""

from __future__ import annotations

from gpuemu_core.sdk.kernels import OUTCOMES, Site
from gpuemu_device.coverage.tally import MARKS
from gpuemu_device.llvm.builder import Operand, Val
from gpuemu_ptx.engine import layout
from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.engine.coverage import ROWS, KernelCoverage
from gpuemu_ptx.engine.emitter import field
from gpuemu_ptx.syntax.model import Instruction

_MOST_TRIPS = OUTCOMES["loop"].index("more trips")


class Marks:
    """Make it at the start of a function."""

    def __init__(self, context: Context, coverage: KernelCoverage) -> None:
        self._context, self._numbers = context, coverage.numbers
        self._decisions = coverage.decisions[context.function]
        block = field(context.of_thread("block").load("i64"), layout.Block, "number").load("i64")
        is_last = (block + 1).eq(context.of_launch("blocks").load("i64"))
        row = is_last.select(ROWS - 1, block % (ROWS - 1))
        self._row = context.of_launch("marks").load("i64") + row * (len(self._numbers) * MARKS)
        self._trips = {head: context.registers.variable(context.fn.word(0)) for head in self._decisions.loops}

    def before(self, instruction: Instruction) -> None:
        if decision := self._decisions.tests.get(instruction):
            test, recent = self._context.read(decision.test, "pred").value, self._context.registers.recent
            if (key := (decision.site, test.name)) not in recent:  # Triton repeats one for each element
                recent[key] = True
                self._set(decision.site, (test if decision.is_inverted else ~test).to("i64"))

    def on_edge(self, block: int, target: int) -> None:
        flow = self._context.flow
        if bypass := self._decisions.bypasses.get((block, target)):
            self._set(bypass[0], min(bypass[1], _MOST_TRIPS))
        for head, trips in self._trips.items():
            inside = flow.loops[head]
            if target == head:
                trips.set(trips.get() + 1 if block in inside else 1 + self._decisions.peeled.get(head, 0))
            elif block in inside and target not in inside:
                # A loop that tests at its top comes there once more than it goes round.
                ends = (flow.blocks[each][-1] for each in flow.predecessors[head] if each in inside)
                tests_first = block == head and not any(end.guard for end in ends)
                done: Val = trips.get() - int(tests_first)
                self._set(self._decisions.loops[head], done.intrinsic("umin", _MOST_TRIPS))

    def _set(self, site: Site, outcome: Operand) -> None:
        (self._row + self._numbers[site] * MARKS + outcome).store(self._context.fn.constant("i8", 1))
