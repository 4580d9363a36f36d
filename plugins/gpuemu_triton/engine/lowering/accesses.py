"""Loads, stores, atomics, and pointers made from integers."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from gpuemu_device.llvm import floats
from gpuemu_device.llvm.builder import Val
from gpuemu_device.sanitizer.layout import LANES, MISLED, UNDEFINED, WRAPPED, Access
from gpuemu_triton.engine.lowering import emit
from gpuemu_triton.engine.lowering.arithmetic import intrinsic
from gpuemu_triton.engine.lowering.assembler import Label
from gpuemu_triton.engine.lowering.context import UNDEFINED_UNION, Lowering, Rule
from gpuemu_triton.engine.lowering.control import loop_back
from gpuemu_triton.engine.lowering.coverage import mark_lanes
from gpuemu_triton.engine.lowering.descriptors import with_tail
from gpuemu_triton.engine.lowering.reductions import fold
from gpuemu_triton.engine.lowering.tiles import Tensor, Tile
from gpuemu_triton.engine.native import memory, runs, steps
from gpuemu_triton.engine.native.compute import Formula
from gpuemu_triton.engine.native.memory import Element
from gpuemu_triton.ir.addresses import is_confined
from gpuemu_triton.ir.descriptors import is_tma_store
from gpuemu_triton.ir.flow import LOADS, acquires, closure, mask_of
from gpuemu_triton.ir.model import Op, Value
from gpuemu_triton.ir.program import Program


def _exchange(_: Val, value: Val) -> Val:
    return value


def _add_flushing(old: Val, value: Val) -> Val:
    return floats.flush(floats.flush(old) + floats.flush(value))


_POLL_NANOSECONDS = 500  # about one trip to global memory
_FADD, _EXCHANGE = 5, 10
_UPDATES = {
    1: Formula(operator.and_),
    2: Formula(operator.or_),
    3: Formula(operator.xor),
    4: Formula(operator.add),
    _FADD: Formula(operator.add),
    **{code: intrinsic(name) for code, name in enumerate(("smax", "smin", "umax", "umin"), start=6)},
    _EXCHANGE: Formula(_exchange),
}


def _active_taint(taint: Val, mask: Val, kinds: int) -> Val:
    return mask.select(taint & kinds, 0)


def _kept_taint(loaded: Val, mask: Val, mask_taint: Val, other_taint: Val) -> Val:
    return mask.select(loaded, other_taint) | mask_taint


def _element(lowering: Lowering, op: Op) -> Element:
    type = op.operands[0].type.pointee
    return Element("i64" if type.is_pointer else type.element, lowering.lane(type))


def _optional(lowering: Lowering, values: Sequence[Value], lane: str, default: int) -> Tensor:
    return lowering.values[values[0]] if values else Tensor(lowering.asm.constant(lane, default))


def _mask(lowering: Lowering, op: Op) -> Tensor:
    given = mask_of(op)
    mask = _optional(lowering, [given] if given else [], "i1", 1)
    if given and not (given.producer and given.producer.name == "arith.constant"):
        mark_lanes(lowering, op, "mask", mask.data)
    return with_tail(lowering, op, mask) if is_tma_store(op) else mask


def _operands(
    lowering: Lowering, op: Op, mask: Tensor, streams: Sequence[Tile]
) -> tuple[str, tuple[bool, ...], list[int | Tile]]:
    """The offsets' type, which operands vary along a row, and the words of the instruction so far."""
    asm, pointer, step = lowering.asm, lowering.values[op.operands[0]], op.operands[0].producer
    if step and step.name == "tt.addptr":
        bases, offsets = (tensor.data for tensor in lowering.operands(step))
    else:
        bases, offsets = pointer.data, asm.constant("i32", 0)
    if pointer.taint:
        faults = WRAPPED | UNDEFINED & ~_tolerated(lowering, op)
        taints = lowering.on_taints(Formula(_active_taint, (faults,)), [pointer.taint, mask.data])
        _check_address(lowering, op, taints, bases, offsets)
    if op.name not in LOADS:
        lowering.require_defined(mask, "masks a store")
    tiles = [tile.broadcast(pointer.shape) for tile in (bases, offsets, mask.data, *streams)]
    rows, columns, operands = emit.as_rows(asm, tiles, min_columns=LANES)
    words: list[int | Tile] = [len(lowering.sites), rows * columns, columns.bit_length() - 1]
    lowering.sites.append(op)
    asm.work += 4 * rows * columns
    varying = tuple(step == 1 for *_, step in operands)
    return offsets.lane, varying, words + [word for operand in operands for word in operand]


def _tolerated(lowering: Lowering, op: Op) -> int:
    """The taints of an address that leave a load safe, and only make what it gives undefined.

    A clamped index is safe whatever it was. A misled lane gets its neighbour's memory.
    """
    if op.name != "tt.load":
        return 0
    return UNDEFINED if is_confined(lowering.program.flow, op) else MISLED * bool(lowering.program.hints.ops)


def _check_address(lowering: Lowering, op: Op, taints: Tile, bases: Tile, offsets: Tile) -> None:
    size = op.operands[0].type.pointee.itemsize

    def handler(call: Any) -> None:
        call.tainted_address(
            call.array(taints), call.array(bases) + call.array(offsets).astype("int64") * size
        )

    with lowering.asm.only(tracking=True):
        lowering.call_if_any(taints, handler, [bases, offsets])


def _dense_taint(lowering: Lowering, op: Op, tensors: Sequence[Tensor]) -> Tile:
    """A taint as a stream. It is laid out here, so that the fast code never copies it."""
    shape, taints = op.operands[0].type.shape, [tensor.taint for tensor in tensors if tensor.taint]
    if not taints:
        return lowering.asm.constant("i8", 0)
    with lowering.asm.only(tracking=True):
        return emit.dense(lowering.asm, lowering.on_taints(UNDEFINED_UNION, taints).broadcast(shape))


def _load(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    element = _element(lowering, op)
    others = op.operands[2:] if op.name == "tt.load" else []
    mask, other = _mask(lowering, op), _optional(lowering, others, element.lane, 0)
    offset_type, varying, words = _operands(lowering, op, mask, [other.data])
    result = lowering.new(element.lane, op.result.type.shape)
    outputs = [result.data, lowering.taint(result)]
    lowering.asm.emit(
        runs.load(element, offset_type, varying, acquires(op)), *words, *outputs, writes=outputs, effect=True
    )
    pointer = lowering.values[op.operands[0]]
    if pointer.taint and _tolerated(lowering, op):
        steered = lowering.on_taints(Formula(_active_taint, (UNDEFINED,)), [pointer.taint, mask.data])
        result = Tensor(result.data, lowering.on_taints(UNDEFINED_UNION, [outputs[1], steered]))
    if mask.taint or other.taint:
        tiles = [lowering.taint(result), mask.data, lowering.taint(mask), lowering.taint(other)]
        return [Tensor(result.data, lowering.on_taints(Formula(_kept_taint), tiles))]
    return [result]


def _store(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    value, mask = lowering.values[op.operands[1]], _mask(lowering, op)
    offset_type, varying, words = _operands(
        lowering, op, mask, [value.data, _dense_taint(lowering, op, [value])]
    )
    lowering.asm.emit(runs.store(_element(lowering, op), offset_type, varying[:4]), *words)
    return []


def _atomic(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    element, type = _element(lowering, op), op.operands[1].type
    code = _EXCHANGE if op.name == "tt.atomic_store" else op.attributes.get("atomic_rmw_op")
    if op.name == "tt.atomic_cas":
        (_, expected, value), update = lowering.operands(op), None
    elif code in _UPDATES:
        value = expected = lowering.values[op.operands[1]]
        formula = Formula(_add_flushing) if code == _FADD and element.format == "f32" else _UPDATES[code]
        update = Formula(formula.function, formula.parameters, lowering.rounding(type))
    else:
        raise lowering.refuse(f"the atomic operation number {code}")
    streams = [value.data, expected.data, _dense_taint(lowering, op, [value, expected])]
    offset_type, _, words = _operands(lowering, op, _mask(lowering, op), streams)
    result = lowering.new(element.lane, type.shape)
    outputs = [result.data, lowering.taint(result)]
    kind = Access.ACQUIRING_ATOMIC if acquires(op) else Access.ATOMIC
    releases = any(acquires(other) for other in lowering.program.flow.ops)
    routine = memory.atomic(element, offset_type, update, code == _EXCHANGE)
    lowering.asm.emit(routine, *words, kind, releases, *outputs, writes=outputs, effect=True)
    if acquires(op):
        lowering.asm.emit(steps.give_way())
    return [result] if op.results else []


def _poll(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    asm, (_, expected, *timeout) = lowering.asm, lowering.operands(op)
    seen = emit.copy(asm, asm.constant("i1", 0, op.result.type.shape))
    remaining = emit.copy(asm, timeout[0].data if timeout else asm.constant("i64", 1))
    head, end, work = asm.place(), Label(), asm.work
    equal = lowering.apply(Formula(Val.eq), [*_load(lowering, op), expected], "i1")
    lowering.require_defined(equal, "ends a wait")
    emit.copy(asm, emit.apply(asm, Formula(operator.or_), [seen, equal.data], "i1"), seen)
    if timeout:
        cost = asm.constant("i64", _POLL_NANOSECONDS)
        emit.apply(asm, Formula(operator.sub), [remaining, cost], "i64", register=remaining.register)
    everywhere = fold(asm, Formula(operator.and_), emit.reshape(asm, seen, (seen.count,)), 0)
    asm.emit(
        steps.jump_unless(), end, emit.apply(asm, Formula(_keeps_polling), [everywhere, remaining], "i1")
    )
    asm.emit(steps.spin())
    loop_back(lowering, head, work)
    asm.place(end)
    return [Tensor(seen)]


def _keeps_polling(done: Val, remaining: Val) -> Val:
    return ~done & (remaining > 0)


def _pointed_to(program: Program, op: Op) -> str | None:
    """A name for the tensor behind a raw address: `*table`, after the argument that the address came from."""
    flow = program.flow

    def earlier(value: Value) -> Sequence[Value]:
        step = value.producer
        follows = step and step.name in ("arith.addi", "tt.load", "tt.addptr", "tt.bitcast", "tt.int_to_ptr")
        return step.operands[:1] if step and follows else flow.sources[value]

    sources = closure(op.operands, earlier)
    arguments = zip(flow.entry.body().arguments, program.slot_names, strict=True)
    return next((f"*{name}" for value, name in arguments if value in sources), None)


def _int_to_ptr(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    (addresses,), pointee = lowering.operands(op), op.result.type.pointee
    pointers, name = emit.copy(lowering.asm, addresses.data), _pointed_to(lowering.program, op)
    lowering.asm.emit(
        steps.call(), reads=[pointers], handler=lambda call: call.tag(call.array(pointers), pointee, name)
    )
    return [Tensor(pointers, addresses.taint)]


RULES: dict[str, Rule] = {
    "tt.load": _load,
    "tt.atomic_load": _load,
    "tt.atomic_poll": _poll,
    "tt.atomic_store": _atomic,
    "tt.store": _store,
    "tt.atomic_rmw": _atomic,
    "tt.atomic_cas": _atomic,
    "tt.int_to_ptr": _int_to_ptr,
}
