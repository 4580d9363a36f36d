"""One run of one op on a tile, and which lanes of its operands each of its lanes came from."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gpuemu_core.sdk.traces import MOST_INPUT_LANES, NONE, Index, Input, Instruction, Role, Step, Work
from gpuemu_triton.ir.flow import ACCESSES, LOADS, mask_of
from gpuemu_triton.ir.model import Op


class TileStep(Step):
    """Without an op, its lanes are those of its operands, which have its shape or none."""

    def __init__(
        self,
        instruction: Instruction,
        work: Work,
        time: int,
        program: Index,
        shape: Index,
        operands: Sequence[TileStep] = (),
        guard: TileStep | None = None,
        op: Op | None = None,
        result: int = 0,
    ) -> None:
        self.instruction, self.work, self.time, self.program = instruction, work, time, program
        self.shape, self.operands, self.guard, self.op, self.result = shape, operands, guard, op, result

    def inputs(self, lanes: np.ndarray) -> Iterator[Input]:
        name = self.op.name if self.op else ""
        yield from (_accessed if name in ACCESSES else _RULES.get(name, _alike))(self, lanes)
        if self.guard is not None:
            yield Input(self.guard, "condition", np.zeros((len(lanes), 1), np.int64))

    def numbered(self) -> np.ndarray:
        return np.arange(math.prod(self.shape)).reshape(self.shape)

    def at(self, lanes: np.ndarray) -> np.ndarray:
        assert self.values is not None
        return np.asarray(self.values[lanes if self.shape else np.zeros_like(lanes)])


def _same(step: TileStep, lanes: np.ndarray, role: Role, where: np.ndarray | bool = True) -> Input:
    return Input(step, role, np.where(where, lanes if step.shape else np.zeros_like(lanes), NONE)[:, None])


def _alike(step: TileStep, lanes: np.ndarray) -> Iterator[Input]:
    role: Role = "condition" if step.instruction.action == "branch" else "value"
    for operand in step.operands:
        yield _same(operand, lanes, role) if operand.shape in ((), step.shape) else _all(operand, lanes)


def _all(operand: TileStep, lanes: np.ndarray) -> Input:
    every = operand.numbered().ravel()
    return Input(operand, "value", np.broadcast_to(every, (len(lanes), every.size)))


def _accessed(step: TileStep, lanes: np.ndarray) -> Iterator[Input]:
    assert step.op is not None
    if not step.is_followed:
        return
    active = step.access.active[lanes] if step.access else np.ones(len(lanes), bool)
    for position, (value, operand) in enumerate(zip(step.op.operands, step.operands, strict=True)):
        if position == 0:
            yield _same(operand, lanes, "address", active)
        elif value is mask_of(step.op) and operand.instruction.dtype == "bool":
            yield _same(operand, lanes, "condition")
        else:
            yield _same(operand, lanes, "value", ~active if step.op.name in LOADS else active)


def _selected(step: TileStep, lanes: np.ndarray) -> Iterator[Input]:
    condition, first, second = step.operands
    holds = condition.at(lanes) != 0
    yield _same(first, lanes, "value", holds)
    yield _same(second, lanes, "value", ~holds)
    yield _same(condition, lanes, "condition")


def _logical(step: TileStep, lanes: np.ndarray) -> Iterator[Input]:
    """Of a mask's two halves, only one that agrees with the result has decided it."""
    for operand in step.operands:
        agrees = step.instruction.dtype != "bool" or operand.at(lanes) == step.at(lanes)
        yield _same(operand, lanes, "value", agrees)


def _moved(move: Callable[[TileStep, Op, list[np.ndarray]], np.ndarray]) -> Rule:
    """`move` does to the numbers of the operands' lanes what the op does to their values."""

    def rule(step: TileStep, lanes: np.ndarray) -> Iterator[Input]:
        assert step.op is not None
        for operand in step.operands:
            numbers = [
                each.numbered() if each is operand else np.full(each.shape, NONE) for each in step.operands
            ]
            yield Input(operand, "value", move(step, step.op, numbers).ravel()[lanes, None])

    return rule


def _gathered(step: TileStep, lanes: np.ndarray) -> Iterator[Input]:
    assert step.op is not None and step.operands[1].values is not None
    source, axis = step.operands[0], step.op.attributes["axis"]
    indices = step.operands[1].values.reshape(step.shape) % source.shape[axis]
    yield Input(source, "value", np.take_along_axis(source.numbered(), indices, axis).ravel()[lanes, None])
    yield _same(step.operands[1], lanes, "address")


def _along(operand: TileStep, axis: int) -> np.ndarray:
    """Its lanes, with that axis last."""
    return np.moveaxis(operand.numbered(), axis, -1)


def _reduced(step: TileStep, lanes: np.ndarray) -> Iterator[Input]:
    assert step.op is not None
    for operand in step.operands:
        rows = _along(operand, step.op.attributes["axis"])
        yield Input(operand, "value", rows.reshape(-1, rows.shape[-1])[lanes])


def _scanned(step: TileStep, lanes: np.ndarray) -> Iterator[Input]:
    assert step.op is not None
    if len(lanes) * step.shape[step.op.attributes["axis"]] > MOST_INPUT_LANES:
        yield from (_all(operand, lanes) for operand in step.operands)
        return
    axis, index = step.op.attributes["axis"], list(np.unravel_index(lanes, step.shape))
    own, positions = index.pop(axis)[:, None], np.arange(step.shape[axis])
    is_before = positions >= own if step.op.attributes["reverse"] else positions <= own
    for operand in step.operands:
        yield Input(operand, "value", np.where(is_before, _along(operand, axis)[tuple(index)], NONE))


def _multiplied(step: TileStep, lanes: np.ndarray) -> Iterator[Input]:
    left, right, addend = step.operands
    *batch, row, column = np.unravel_index(lanes, step.shape)
    yield Input(left, "value", left.numbered()[(*batch, row)])
    yield Input(right, "value", _along(right, -2)[(*batch, column)])
    yield _same(addend, lanes, "value")


Rule = Callable[[TileStep, np.ndarray], Iterator[Input]]
_RULES: dict[str, Rule] = {
    "arith.select": _selected,
    **dict.fromkeys(("arith.andi", "arith.ori"), _logical),
    **dict.fromkeys(("tt.reshape", "tt.expand_dims", "tt.unsplat"), _moved(lambda _, __, parts: parts[0])),
    "tt.broadcast": _moved(lambda step, _, parts: np.broadcast_to(parts[0], step.shape)),
    "tt.trans": _moved(lambda _, op, parts: parts[0].transpose(op.attributes["order"])),
    "tt.split": _moved(lambda step, _, parts: parts[0][..., step.result]),
    "tt.join": _moved(lambda _, __, parts: np.stack(parts, -1)),
    "tt.cat": _moved(lambda _, __, parts: np.stack(parts)),
    "tt.gather": _gathered,
    "tt.reduce": _reduced,
    "tt.scan": _scanned,
    "tt.dot": _multiplied,
}
