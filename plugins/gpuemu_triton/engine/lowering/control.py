"""Loops, branches and calls. Programs run one at a time, so these are ordinary jumps."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gpuemu_device.llvm.builder import Val
from gpuemu_triton.engine.lowering import emit
from gpuemu_triton.engine.lowering.assembler import Label
from gpuemu_triton.engine.lowering.context import Lowering, Rule
from gpuemu_triton.engine.lowering.coverage import count_while, mark_for, mark_lanes
from gpuemu_triton.engine.lowering.tiles import Tensor, Tile
from gpuemu_triton.engine.native import steps
from gpuemu_triton.engine.native.compute import Formula
from gpuemu_triton.ir.flow import acquires
from gpuemu_triton.ir.model import Block, Op, Value


def _jump_unless(lowering: Lowering, condition: Tensor, target: Label) -> None:
    lowering.require_defined(condition, "decides a branch")
    lowering.asm.emit(steps.jump_unless(), target, condition.data)


def loop_back(lowering: Lowering, head: Label, work_before: int) -> None:
    asm = lowering.asm
    asm.emit(steps.spend(), asm.work - work_before + 16)
    asm.emit(steps.jump(), head)
    asm.loops.append((head.position, len(asm.instructions)))


@contextmanager
def counting(
    lowering: Lowering, start: Tile, stop: Tile, step: Tile, unsigned: bool = False
) -> Iterator[Tile]:
    asm = lowering.asm
    counter = emit.copy(asm, start)
    head, end, work = asm.place(), Label(), asm.work
    test = Formula(Val.below if unsigned else operator.lt)
    asm.emit(steps.jump_unless(), end, emit.apply(asm, test, [counter, stop], "i1"))
    yield counter
    emit.apply(asm, Formula(operator.add), [counter, step], counter.lane, register=counter.register)
    loop_back(lowering, head, work)
    asm.place(end)


def _for(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    start, stop, step, *initial = lowering.operands(op)
    for bound in (start, stop, step):
        lowering.require_defined(bound, "bounds a loop")
    mark_for(lowering, op)
    carried = lowering.variables(op.results)
    lowering.assign(carried, initial)
    with counting(
        lowering, start.data, stop.data, step.data, bool(op.attributes.get("unsignedCmp"))
    ) as counter:
        lowering.assign(carried, lowering.run_block(op.body(), [Tensor(counter), *carried]))
    return carried


def _while(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    asm, carried = lowering.asm, lowering.variables(op.operands)
    lowering.assign(carried, lowering.operands(op))
    count_trip, mark_trips = count_while(lowering, op)
    head, end, work = asm.place(), Label(), asm.work
    condition, *results = lowering.run_block(op.body(), carried)
    _jump_unless(lowering, condition, end)
    count_trip()
    lowering.assign(carried, lowering.run_block(op.body(1), results))
    if any(acquires(inner) or inner.name == "tt.call" for inner in op.walk()):
        asm.emit(steps.spin())
    loop_back(lowering, head, work)
    asm.place(end)
    mark_trips()
    return results


def _if(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    asm, (condition,) = lowering.asm, lowering.operands(op)
    results, otherwise, end = lowering.variables(op.results), Label(), Label()
    mark_lanes(lowering, op, "branch", condition.data)
    _jump_unless(lowering, condition, otherwise)
    lowering.assign(results, lowering.run_block(op.body(), []))
    if op.regions[1]:
        asm.emit(steps.jump(), end)
    asm.place(otherwise)
    if op.regions[1]:
        lowering.assign(results, lowering.run_block(op.body(1), []))
    asm.place(end)
    return results


def _in_order(lowering: Lowering, entry: Block) -> list[Block]:
    """The reachable blocks, each before its successors."""
    order: list[Block] = []

    def visit(block: Block, path: tuple[Block, ...]) -> None:
        if block in path:
            raise lowering.refuse("a loop made of plain branches")
        if block not in order:
            for successor in block.ops[-1].successors:
                visit(successor, (*path, block))
            order.append(block)

    visit(entry, ())
    return order[::-1]


def _edges(end: Op) -> list[tuple[Block, Sequence[Value]]]:
    passed = end.segments()[1:] if end.name == "cf.cond_br" else [end.operands] * len(end.successors)
    return list(zip(end.successors, passed, strict=True))


def run_function(
    lowering: Lowering, function: Op, arguments: Sequence[Tensor], results: Sequence[Tensor]
) -> None:
    """Lower an op's region in place; a return fills `results` and jumps past its end."""
    asm, blocks = lowering.asm, _in_order(lowering, function.body())
    labels, leave = {block: Label() for block in blocks}, Label()
    parameters = {block: lowering.variables(block.arguments) for block in blocks[1:]}

    def go(targets: Sequence[Tensor], values: Sequence[Value], label: Label) -> None:
        lowering.assign(targets, [lowering.values[value] for value in values])
        asm.emit(steps.jump(), label)

    for block in blocks:
        asm.place(labels[block])
        lowering.run_block(block, parameters.get(block, arguments))
        asm.op = end = block.ops[-1]
        if end.name.endswith(".return"):
            go(results, end.operands, leave)
            continue
        if end.name not in ("cf.br", "cf.cond_br"):
            raise lowering.refuse(f"the op {end.name}")
        otherwise = Label()
        if end.name == "cf.cond_br":
            mark_lanes(lowering, end, "branch", lowering.values[end.operands[0]].data)
            _jump_unless(lowering, lowering.values[end.operands[0]], otherwise)
        for side, (successor, values) in enumerate(_edges(end)):
            if side:
                asm.place(otherwise)
            go(parameters[successor], values, labels[successor])
    asm.place(leave)


def _call(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    callee = lowering.program.flow.functions[op.attributes["callee"]]
    results = lowering.variables(op.results)
    run_function(lowering, callee, lowering.operands(op), results)
    return results


def _nothing(_: Lowering, __: Op) -> Sequence[Tensor]:
    return []


RULES: dict[str, Rule] = {
    "scf.for": _for,
    "scf.while": _while,
    "scf.if": _if,
    "tt.call": _call,
    # A program's lanes never run apart here.
    **dict.fromkeys(("gpu.barrier", "ttg.barrier", "ttg.local_barrier"), _nothing),
    # Launches never overlap.
    **dict.fromkeys(("tt.grid_dependency_wait", "tt.grid_dependency_launch_dependents"), _nothing),
}
