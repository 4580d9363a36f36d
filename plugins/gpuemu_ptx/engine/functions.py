"""One PTX function to LLVM IR: its control flow, and a rule for each other instruction."""

from __future__ import annotations

from gpuemu_device.llvm import builder
from gpuemu_ptx.analysis.flow import JUMPS
from gpuemu_ptx.engine.choices import Choices
from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.engine.coverage import KernelCoverage
from gpuemu_ptx.engine.layout import Status
from gpuemu_ptx.engine.marks import Marks
from gpuemu_ptx.engine.matrices import rules as matrices
from gpuemu_ptx.engine.operands import BadOperand
from gpuemu_ptx.engine.rules import bulk, calls, clusters, copies, meetings, memory, values
from gpuemu_ptx.engine.rules.forms import Rule
from gpuemu_ptx.engine.tracing.tracer import Notebook, Tracer
from gpuemu_ptx.engine.unit import Unit
from gpuemu_ptx.engine.wraps import Wraps
from gpuemu_ptx.syntax.model import Function, Instruction

RULES: dict[str, Rule] = {
    **values.RULES,
    **memory.RULES,
    **copies.RULES,
    **meetings.RULES,
    **calls.RULES,
    **matrices.RULES,
    **bulk.RULES,
    **clusters.RULES,
}
_ACTING = JUMPS | (RULES.keys() - values.RULES.keys())


def lower(
    unit: Unit, function: Function, coverage: KernelCoverage | None, notebook: Notebook | None
) -> builder.Function:
    tracer = Tracer(unit, function, notebook) if notebook else None
    context = tracer or Context(unit, function)
    fn, flow = context.fn, context.flow
    wraps = Wraps(context) if unit.follows_wraps else None
    choices = Choices(context, _ACTING)
    marks = Marks(context, coverage) if coverage and coverage.numbers else None
    calls.receive_arguments(context)
    if tracer:
        tracer.arrive()
    fn.lines.append("br label %block0")
    for block in flow.order:
        context.begin(f"block{block}")
        context.registers.recent = {}
        choices.join(block)
        if tracer:
            tracer.enter(block)
        for instruction in flow.blocks[block]:
            try:
                if marks:
                    marks.before(instruction)
                if tracer:
                    tracer.approach(instruction)
                if instruction.name in ("bra", "brx"):
                    _jump(context, block, instruction, choices.test_of(instruction), marks)
                else:
                    _guarded(context, instruction, wraps)
                if tracer:
                    tracer.leave(instruction)
            except BadOperand as error:
                context.refuse(instruction, *error.args)
            except (ValueError, IndexError):  # the wrong number of operands
                context.refuse(instruction, f"this form of {instruction.opcode}")
        if not flow.blocks[block]:
            calls.give_results(context)
        elif block + 1 in flow.successors[block]:
            _go(context, block, block + 1, marks)
        fn.lines.append("unreachable")
    context.begin("unused")
    fn.lines[:0] = context.registers.initialisers
    return fn


def _guarded(context: Context, instruction: Instruction, wraps: Wraps | None) -> None:
    if instruction.guard is None:
        _carry_out(context, instruction, wraps)
        return
    test = context.checked(context.read(instruction.guard, "pred"), instruction)
    registers = context.registers
    before = registers.recent.copy()
    with context.fn.when(test):
        _carry_out(context, instruction, wraps)
    registers.recent = {key: known for key, known in before.items() if registers.recent.get(key) is known}


def _carry_out(context: Context, instruction: Instruction, wraps: Wraps | None) -> None:
    context.accumulators.check_reads(instruction)
    twin = wraps.before(instruction) if wraps else None
    RULES.get(instruction.name, values.compute)(context, instruction)
    if wraps:
        wraps.after(instruction, twin)
    if isinstance(context, Tracer):
        context.complete(instruction)


def _jump(context: Context, block: int, jump: Instruction, test: builder.Val, marks: Marks | None) -> None:
    """Leaves the code that follows to run when the guard is false."""
    fn = context.fn
    targets = context.flow.targets(jump)
    index = context.checked(context.read(jump.operands[0], "u32"), jump) if jump.name == "brx" else None
    for number, target in enumerate(targets):
        with fn.when(test if index is None else test & index.eq(number)):
            _go(context, block, target, marks)
    if index is not None:
        context.require(~test, jump, Status.WILD_JUMP, index)


def _go(context: Context, block: int, target: int, marks: Marks | None) -> None:
    if marks:
        marks.on_edge(block, target)
    if context.flow.goes_back(block, target):
        last = context.flow.blocks[block][-1]
        context.burn_fuel(last)
        context.unit.may_spin |= context.signals.may_spin
        if target in context.signals.waiting_loops:
            context.call("wait", context.site(last))
    context.fn.jump(f"block{target}", context.fn.new_name())
