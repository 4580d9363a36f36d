"""Holds a kernel to its hints and assumptions.

A lane that the compiler would get wrong is tainted as MISLED. It is a finding unless the kernel discards it.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from gpuemu_device.llvm.builder import Val
from gpuemu_device.sanitizer.layout import ADDRESS_MASK, MISLED, UNDEFINED
from gpuemu_triton.engine.lowering import emit
from gpuemu_triton.engine.lowering.context import Lowering, Rule
from gpuemu_triton.engine.lowering.tiles import Tensor, Tile
from gpuemu_triton.engine.native.compute import Formula
from gpuemu_triton.ir.beliefs import unit_of
from gpuemu_triton.ir.flow import ACCESSES, LOADS, mask_of
from gpuemu_triton.ir.hints import Runs, describe, positive_stride
from gpuemu_triton.ir.model import Op


def checked(rule: Rule) -> Rule:
    """The rule, for a kernel that has hints."""

    def checking(lowering: Lowering, op: Op) -> Sequence[Tensor]:
        results = _access(lowering, op, rule) if op.name in ACCESSES else rule(lowering, op)
        for runs in lowering.program.hints.equal(op):
            results = [_taint_strays(lowering, results[0], runs, 0, "gives {} neighbouring lanes one value")]
        return results

    return checking


def _access(lowering: Lowering, op: Op, rule: Rule) -> Sequence[Tensor]:
    hints, address, given = lowering.program.hints, op.operands[0], mask_of(op)
    pointers = checked = lowering.values[address]
    mask = lowering.values[given] if given else Tensor(lowering.asm.constant("i1", 1, pointers.shape))
    for hinted, divisor in hints.multiples(op):
        _require_multiple(lowering, hinted, divisor, mask)
    vectors = hints.vectors(op)
    if vectors:
        _require_aligned(lowering, pointers, mask, vectors, unit_of(address))
    if runs := hints.consecutive(op) or vectors:
        checked = _taint_strays(
            lowering, pointers, runs, unit_of(address), "takes {} addresses to be consecutive"
        )
    for value in op.operands[1:] if op.name not in LOADS else ():
        if value is not given:
            _require_not_misled(lowering, lowering.values[value], mask)
    lowering.values[address] = checked
    results = rule(lowering, op)
    lowering.values[address] = pointers
    return results


def _first(tile: Tile) -> Tile:
    return tile.laid_out((), ())


def _is_no_multiple(value: Val, active: Val, divisor: int) -> Val:
    return (value & (divisor - 1)).ne(0) & active


def _require_multiple(lowering: Lowering, hinted: Op, divisor: int, mask: Tensor) -> None:
    value, is_pointer = lowering.values[hinted.result].view(_first), hinted.result.type.is_pointer
    false = emit.apply(lowering.asm, Formula(_is_no_multiple, (divisor,)), [value.data, mask.data], "i1")

    def handler(call: Any) -> None:
        if (call.array(false) & call.is_defined(value) & call.is_defined(mask)).any():
            number = int(call.array(value.data))
            found = f"the address {number & ADDRESS_MASK:#x}" if is_pointer else number
            raise call.hint_fault(
                f"{describe(hinted)} is false: {found} is no multiple of {divisor}, and is used as an address"
            )

    lowering.call_if_any(false, handler, [*value.tiles, *mask.tiles])


def _require_aligned(lowering: Lowering, pointers: Tensor, mask: Tensor, runs: Runs, unit: int) -> None:
    count, size = pointers.shape[runs.axis] // runs.length, runs.length * unit
    heads, active = (
        tensor.view(partial(Tile.slice, axis=runs.axis, start=0, count=count, step=runs.length))
        for tensor in (pointers, mask)
    )
    false = emit.apply(lowering.asm, Formula(_is_no_multiple, (size,)), [heads.data, active.data], "i1")

    def handler(call: Any) -> None:
        if (lanes := call.array(false) & call.is_defined(heads) & call.is_defined(active)).any():
            raise call.hint_fault(
                f"which is a misaligned address for the {size} bytes that the compiler takes at once: "
                f"{runs.blamed()} is false",
                int(call.array(heads.data)[lanes.astype(bool)][0]),
            )

    lowering.call_if_any(false, handler, [*heads.tiles, *active.tiles])


def _strays(value: Val, head: Val, distance: Val) -> Val:
    return value.bits().ne(head.bits()) if value.is_float else value.ne(head + distance.to(head.type))


def _unless_negative(flag: Val, number: Val) -> Val:
    return flag & (number >= 0)


def _misled(stray: Val, taint: Val, head_taint: Val) -> Val:
    """Garbage proves nothing against a hint."""
    return stray.select((head_taint & UNDEFINED).eq(0).select(taint.like(MISLED), head_taint), 0) | taint


def _taint_strays(lowering: Lowering, tensor: Tensor, runs: Runs, step: int, deed: str) -> Tensor:
    """Taint the lanes that are not `step` further than the one before them in their run."""
    asm, shape = lowering.asm, tensor.shape
    heads = lowering.move(tensor, lambda tile: emit.heads(asm, tile, runs.axis, runs.length))
    places = np.arange(shape[runs.axis]).reshape(-1, *[1] * (len(shape) - 1 - runs.axis)) % runs.length
    distances = asm.constant("i32", places * step, shape)
    strays = emit.apply(asm, Formula(_strays), [tensor.data, heads.data, distances], "i1")

    if asm.op.name == "arith.divsi":  # negative numbers round the other way, which is not the hint's doing
        strays = emit.apply(asm, Formula(_unless_negative), [strays, lowering.operands(asm.op)[0].data], "i1")

    def text() -> str:
        return f"{runs.blamed()} is false, so the compiler {deed.format(runs.length)}"

    lowering.call_if_any(strays, lambda call: call.misleads(text))
    taint = lowering.on_taints(Formula(_misled), [strays, lowering.taint(tensor), lowering.taint(heads)])
    return Tensor(tensor.data, taint)


def _stored_and_misled(taint: Val, active: Val) -> Val:
    return (active & (taint & UNDEFINED).eq(MISLED)).select(taint, 0)


def _require_not_misled(lowering: Lowering, value: Tensor, mask: Tensor) -> None:
    if value.taint:
        taint = lowering.on_taints(Formula(_stored_and_misled), [value.taint, mask.data])
        lowering.require_defined(Tensor(value.data, taint), "is stored")


def _assume(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    (condition,), stride = lowering.operands(op), positive_stride(lowering.program.flow, op)
    strides = [lowering.values[stride].data] if stride else []

    def handler(call: Any) -> None:
        if strides and call.array(strides[0]) == 0:
            call.warn("tl.assume is false for a stride of 0, which does no harm as this kernel uses it")
        elif call.is_defined(condition):
            raise call.hint_fault("tl.assume is false, so the compiler may do anything")

    false = emit.apply(lowering.asm, Formula(operator.invert), [condition.data], "i1")
    lowering.call_if_any(false, handler, [*condition.tiles, *strides])
    return []


RULES: dict[str, Rule] = {"llvm.intr.assume": _assume}
