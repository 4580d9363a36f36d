"""Loads, stores, atomics and fences."""

from __future__ import annotations

from dataclasses import replace

from gpuemu_device.llvm.builder import Val, size_of
from gpuemu_ptx.analysis.flow import results_of
from gpuemu_ptx.analysis.relaxations import value_kept_by
from gpuemu_ptx.arithmetic.table import operation
from gpuemu_ptx.engine.bits import Bits, apply, defined, derived, smeared
from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.engine.emitter import get_at, put_at
from gpuemu_ptx.engine.image import vector_length
from gpuemu_ptx.engine.layout import SHARED_WINDOW, WINDOW_SHIFT, Space, Trait
from gpuemu_ptx.engine.operands import BadOperand, members
from gpuemu_ptx.engine.registers import integer_type
from gpuemu_ptx.engine.rules import bulk
from gpuemu_ptx.engine.rules.forms import (
    ORDERS,
    SCOPES,
    SPACES,
    VECTORS,
    Rule,
    allow,
    chosen,
    scope_of,
    type_of,
)
from gpuemu_ptx.syntax.model import Address, Instruction, Operand, Sink, Symbol

_CACHING = frozenset({"weak", "volatile", "mmio", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt"})
_NARROWED = frozenset({"mbarrier_init", "sync_restrict::shared::cta", "sync_restrict::shared::cluster"})
UPDATES = frozenset({"add", "and", "or", "xor", "min", "max", "inc", "dec", "exch", "cas"})


def _traits(context: Context, instruction: Instruction) -> Trait:
    signals = context.signals
    if instruction not in signals.strong or context.space_of(instruction) is Space.LOCAL:
        return Trait.NONE
    traits = Trait.STRONG | scope_of(context, instruction)
    if not {"release", "acq_rel"}.isdisjoint(instruction.modifiers):
        traits |= Trait.RELEASES
    is_used = any(each.name in context.flow.uses for each in results_of(instruction))
    if "acquire" in instruction.modifiers or (is_used and instruction not in signals.guesses):
        traits |= Trait.OBSERVES
    return traits


def _passed(context: Context, address: Operand, size: int) -> tuple[Val, Val, int] | None:
    """For a parameter of a call: its bytes, their undefined bits, and the offset in both."""
    if not (isinstance(address, Address) and isinstance(address.base, Symbol)):
        return None
    name = address.base.name
    if name not in context.passed or name in context.frame.offsets:
        return None
    variable = context.variable(name)
    if variable is None or not 0 <= address.offset <= variable.size - size:
        raise BadOperand
    return *context.passed[name], address.offset


def _kernel_parameter(context: Context, address: Operand, size: int) -> Val | None:
    if not (isinstance(address, Address) and isinstance(address.base, Symbol)):
        return None
    variable = context.variable(address.base.name) if address.base.name in context.kernel_parameters else None
    is_inside = variable is not None and 0 <= address.offset <= variable.size - size
    return context.address_of(address.base) + address.offset if is_inside else None


def _load(context: Context, instruction: Instruction) -> None:
    allow(instruction, SPACES, SCOPES, ORDERS, VECTORS, _CACHING)
    target, source, *_ = instruction.operands
    type, count = integer_type(type_of(instruction)), vector_length(instruction)
    offsets, size = [at * size_of(type) for at in range(count)], count * size_of(type)
    if passed := _passed(context, source, size):
        *pointers, start = passed
        parts = [Bits(*(get_at(each, start + at, type) for each in pointers)) for at in offsets]
    elif parameter := _kernel_parameter(context, source, size):
        parts = [defined((parameter + at).load(type)) for at in offsets]
    else:
        space = context.space_of(instruction)
        address = context.address(instruction, source, space)
        parts = context.load_each(instruction, space, address, type, count, _traits(context, instruction))
    if count == 1:
        context.write(
            members(target)[0] if len(members(target)) == 1 else target,
            parts[0],
            signed=type_of(instruction).startswith("s"),
        )
    else:
        context.write_each(target, parts, signed=type_of(instruction).startswith("s"))


def _elements(context: Context, instruction: Instruction, operand: Operand) -> list[Bits]:
    count, type = vector_length(instruction), type_of(instruction)
    if count > 1 and len(members(operand)) != count:
        raise BadOperand
    return [context.read(each, type) for each in (members(operand) if count > 1 else [operand])]


def _store(context: Context, instruction: Instruction) -> None:
    if "async" in instruction.modifiers:
        bulk.send(context, instruction)
        return
    allow(instruction, SPACES, SCOPES, ORDERS, VECTORS, _CACHING)
    target, source, *_ = instruction.operands
    parts = _elements(context, instruction, source)
    width = size_of(parts[0].value.type)
    if passed := _passed(context, target, width * len(parts)):
        *pointers, start = passed
        for at, part in enumerate(parts):
            for pointer, bits in zip(pointers, part, strict=True):
                put_at(pointer, start + at * width, bits)
        return
    space = context.space_of(instruction)
    address, traits = context.address(instruction, target, space), _traits(context, instruction)
    old = value_kept_by(context.flow, instruction, context.signals.strong) if space is Space.GLOBAL else None
    if old is None:
        context.store_each(instruction, space, address, parts, traits)
        return
    before = context.read(old, type_of(instruction))
    with context.fn.when(((parts[0].value ^ before.value) | parts[0].undefined | before.undefined).ne(0)):
        context.store_each(instruction, space, address, parts, traits)


def _atomic(context: Context, instruction: Instruction) -> None:
    allow(instruction, SPACES, SCOPES, ORDERS, VECTORS, UPDATES, {"noftz"})
    target, location, *rest = (
        instruction.operands if instruction.name == "atom" else (Sink(), *instruction.operands)
    )
    kind, space = chosen(instruction, UPDATES), context.space_of(instruction)
    operands = [_elements(context, instruction, each) for each in rest[: 1 + (kind == "cas")]]
    type, count = operands[0][0].value.type, len(operands[0])
    size, address = size_of(type) * count, context.address(instruction, location, space)
    site = context.access(instruction, space, size, _traits(context, instruction) | Trait.WRITES)
    context.call(f"peek{size}", site, address)
    before = context.take_back(type, count)
    is_shared = (address >> WINDOW_SHIFT).eq(SHARED_WINDOW >> WINDOW_SHIFT) | (space is Space.SHARED)
    context.hand_over(
        [_updated(instruction, kind, is_shared, *each) for each in zip(before, *operands, strict=True)]
    )
    context.call(f"update{size}", site, address)
    context.write_each(target, before)


def _updated(
    instruction: Instruction, kind: str, is_shared: Val, old: Bits, given: Bits, swapped: Bits | None = None
) -> Bits:
    if kind == "exch":
        return given
    if swapped is not None:
        matches = old.value.eq(given.value)
        result = Bits(
            matches.select(swapped.value, old.value), matches.select(swapped.undefined, old.undefined)
        )
        return derived(result.value, result, smeared(result.value, old, given))
    if kind == "inc":
        return smeared(old.value.below(given.value).select(old.value + 1, 0), old, given)
    if kind == "dec":
        wraps = old.value.eq(0) | given.value.below(old.value)
        return smeared(wraps.select(given.value, old.value - 1), old, given)
    plain = _arithmetic(instruction, kind, (type_of(instruction),), old, given)
    if type_of(instruction) != "f32":
        return plain
    # Only the float32 adder in front of global memory flushes subnormals.
    flushed = _arithmetic(instruction, kind, ("ftz", "f32"), old, given)
    return Bits(is_shared.select(plain.value, flushed.value), plain.undefined)


def _arithmetic(instruction: Instruction, name: str, modifiers: tuple[str, ...], *sources: Bits) -> Bits:
    step = replace(instruction, name=name, modifiers=modifiers, operands=(Sink(),) * 3)
    found = operation(step)
    if found is None:
        raise BadOperand
    return apply(step, found, sources)[0]


def _fence(context: Context, instruction: Instruction) -> None:
    if "proxy" in instruction.modifiers:  # only what is written to shared memory is checked for one
        if any(each.startswith("async") for each in instruction.modifiers):
            context.call("fence_proxy")
        return
    allow(instruction, SCOPES, ORDERS, _NARROWED, {"sc", "gl"})
    if "acquire" not in instruction.modifiers:
        context.call("fence", context.site(instruction, traits=scope_of(context, instruction)))


RULES: dict[str, Rule] = {
    "ld": _load,
    "ldu": _load,
    "st": _store,
    "atom": _atomic,
    "red": _atomic,
    "fence": _fence,
    "membar": _fence,
}
