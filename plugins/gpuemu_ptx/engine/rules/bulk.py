"""Bulk copies, the tensor maps that some of them follow, and st.async."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gpuemu_device.llvm import builder
from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.engine import tensor_maps
from gpuemu_ptx.engine.bits import derived
from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.engine.emitter import put_at
from gpuemu_ptx.engine.image import vector_length
from gpuemu_ptx.engine.layout import Element, Space, Status, Trait, Update
from gpuemu_ptx.engine.operands import BadOperand, members
from gpuemu_ptx.engine.rules.forms import (
    ORDERS,
    SCOPES,
    SHARED,
    VECTORS,
    Rule,
    allow,
    chosen,
    defined_number,
    type_of,
)
from gpuemu_ptx.syntax.model import Address, Group, Instruction, Integer, Operand, Register, Symbol

MBARRIER_BYTES = 8
_CHUNK = 16
_SIGNALS, _MULTICAST = "mbarrier::complete_tx::bytes", "multicast::cluster"
_RANKS = {f"{rank}d": rank for rank in range(1, tensor_maps.MAX_RANK + 1)}
_UPDATES = {name.lower(): each for name, each in Update.__members__.items()}
_WORDS = SHARED | {"async", "bulk", "global", "reduce", "bulk_group", "noftz", _SIGNALS, _MULTICAST}


def _access(context: Context, instruction: Instruction, space: Space, traits: Trait, at: Operand) -> Val:
    """`at` may be a tensor, whose allocation only the runtime can tell."""
    if isinstance(at, Address):
        return context.access(instruction, space, _CHUNK, traits | Trait.ASYNC, at)
    return context.site(instruction, traits=traits | Trait.ASYNC, space=space, size=_CHUNK)


def _tensor(context: Context, instruction: Instruction, operand: Operand) -> tuple[Val, Val]:
    """The addresses of its map and of a `Corner`. It makes the site that reads the map."""
    if not isinstance(operand, Group):
        raise BadOperand
    base, corner = operand.members
    if not isinstance(base, Register | Symbol) or len(members(corner)) != _RANKS[chosen(instruction, _RANKS)]:
        raise BadOperand
    indices = [Integer(len(members(corner))), *members(corner)]
    memory = context.fn.stack(4 * len(indices))
    for at, index in enumerate(indices):
        number = context.checked(context.read(index, "s32"), instruction, Status.UNDEFINED_ADDRESS)
        put_at(memory, 4 * at, number)
    address = context.address(instruction, Address(base), Space.GENERIC)
    context.access(instruction, Space.GENERIC, _CHUNK, operand=Address(base))
    return address, memory.cast("ptrtoint", "i64")


def _load(context: Context, instruction: Instruction, spaces: Sequence[str]) -> None:
    target, source, *rest = instruction.operands
    is_tensor, space = "tensor" in instruction.modifiers, context.space_named(spaces[1])
    size = 0 if is_tensor else defined_number(context, instruction, rest.pop(0))
    mbarrier, place = (context.in_cluster(instruction, each, spaces[0]) for each in (rest[0], target))
    mask: builder.Operand = 0
    if _MULTICAST in instruction.modifiers:
        mask = context.checked(context.read(rest[1], "b16"), instruction)
    if is_tensor:
        name, arguments = "tensor_load", [*_tensor(context, instruction, source), place]
    else:
        name, arguments = (
            "bulk_load",
            [place, context.address(instruction, source, space), context.fn.word(size)],
        )
    site = _access(context, instruction, Space.SHARED, Trait.WRITES, target)
    _access(context, instruction, space, Trait.NONE, source)
    context.access(instruction, Space.SHARED, MBARRIER_BYTES)
    context.call(name, site, *arguments, mbarrier, mask)


def _store(context: Context, instruction: Instruction) -> None:
    target, source, *rest = instruction.operands
    update = _UPDATES[chosen(instruction, _UPDATES)] if "reduce" in instruction.modifiers else 0
    place = context.address(instruction, source, Space.SHARED)
    arguments: list[builder.Operand]
    if "tensor" in instruction.modifiers:
        name, arguments = "tensor_store", [*_tensor(context, instruction, target), place, update]
    else:
        type = type_of(instruction).upper().replace("B32", "U32").replace("B64", "U64") if update else "U8"
        if type not in Element.__members__:
            raise BadOperand
        address = context.address(instruction, target, Space.GLOBAL)
        size = defined_number(context, instruction, rest[0])
        name, arguments = "bulk_store", [address, place, size, update, Element[type]]
    site = _access(context, instruction, Space.SHARED, Trait.NONE, source)
    _access(context, instruction, Space.GLOBAL, Trait.WRITES | (Trait.STRONG if update else 0), target)
    context.call(name, site, *arguments)


def copy(context: Context, instruction: Instruction) -> None:
    modifiers = instruction.modifiers
    if "prefetch" in modifiers:
        return
    if "commit_group" in modifiers:
        context.call("commit_bulk")
        return
    if "wait_group" in modifiers:
        left = defined_number(context, instruction, instruction.operands[0])
        context.call("await_bulk", context.site(instruction), left, "read" in modifiers)
        return
    allow(instruction, _WORDS, _UPDATES, _RANKS, {"tensor", "tile"})
    spaces = [each for each in modifiers if each in SHARED or each == "global"]
    if spaces[0] == "global" and "bulk_group" in modifiers:
        _store(context, instruction)
    elif _SIGNALS in modifiers and "reduce" not in modifiers:
        _load(context, instruction, spaces)
    else:
        raise BadOperand


def send(context: Context, instruction: Instruction) -> None:
    """st.async."""
    allow(instruction, SHARED, VECTORS, {"async", "weak", "cluster", _SIGNALS})
    target, source, signalled = instruction.operands
    parts = [context.read(each, type_of(instruction)) for each in members(source)]
    if len(parts) != vector_length(instruction):
        raise BadOperand
    size = builder.size_of(parts[0].value.type) * len(parts)
    place, mbarrier = (context.in_cluster(instruction, each) for each in (target, signalled))
    site = context.access(instruction, Space.SHARED, size, Trait.WRITES | Trait.ASYNC)
    context.access(instruction, Space.SHARED, MBARRIER_BYTES)
    context.hand_over(parts)
    context.call("send", site, place, size, mbarrier)


def _replace_field(context: Context, instruction: Instruction) -> None:
    allow(instruction, SHARED, tensor_maps.FIELDS, {"replace", "tile", "global", "b1024"})
    name = chosen(instruction, tensor_maps.FIELDS)
    (offset, type, count), space = tensor_maps.FIELDS[name], context.space_of(instruction)
    target, *axis, value = instruction.operands
    index = axis[0] if axis else Integer(0)
    if not (isinstance(index, Integer) and 0 <= index.value < count and isinstance(target, Address)):
        raise BadOperand
    bits = context.read(value, type)
    bits = derived(bits.value - 1, bits) if name == "global_dim" else bits
    field = replace(target, offset=target.offset + offset + index.value * builder.size_of(bits.value.type))
    context.store(instruction, space, context.address(instruction, field, space), bits)


def _publish_map(context: Context, instruction: Instruction) -> None:
    """Each lane copies a word."""
    known = {"cp_fenceproxy", "global", "tensormap::generic", "sync", "aligned"}
    allow(instruction, SHARED, SCOPES, ORDERS, known)
    target, source, _ = instruction.operands
    offset = context.special("%laneid", "i64") * 4
    context.meet(instruction)
    word = context.load(
        instruction, Space.SHARED, context.address(instruction, source, Space.SHARED) + offset, 4
    )
    context.store(
        instruction, Space.GLOBAL, context.address(instruction, target, Space.GLOBAL) + offset, word
    )
    context.meet(instruction)


def _tensor_map(context: Context, instruction: Instruction) -> None:
    (_replace_field if "replace" in instruction.modifiers else _publish_map)(context, instruction)


RULES: dict[str, Rule] = {"tensormap": _tensor_map}
