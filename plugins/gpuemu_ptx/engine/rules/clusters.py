"""The barrier of a cluster, and the addresses of its other blocks' shared memory."""

from __future__ import annotations

from gpuemu_ptx.engine.bits import derived
from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.engine.layout import Meeting
from gpuemu_ptx.engine.rules.forms import ORDERS, SHARED, Rule, allow, chosen, type_of
from gpuemu_ptx.syntax.model import Instruction


def barrier(context: Context, instruction: Instruction) -> None:
    """A relaxed arrival orders as much as any other."""
    allow(instruction, ORDERS, {"cluster", "arrive", "wait", "aligned"})
    kind = chosen(instruction, ("arrive", "wait"))
    context.call(f"cluster_{kind}", context.site(instruction, kind=Meeting.SYNC))


def _map_address(context: Context, instruction: Instruction) -> None:
    allow(instruction, SHARED)
    target, source, block = instruction.operands
    address, shift = context.read(source, type_of(instruction)), context.unit.image.rank_shift
    rank = context.read(block, "u32").to(address.value.type)
    moved = address.value & ~(2**32 - (1 << shift)) | (rank.value << shift & 2**32 - 1)
    context.write(target, derived(moved, address, rank.shifted(shift)))


def _rank_of_address(context: Context, instruction: Instruction) -> None:
    allow(instruction, SHARED)
    target, source = instruction.operands
    address = context.read(source, type_of(instruction)).to("i32")
    context.write(target, address.shifted(-context.unit.image.rank_shift))


RULES: dict[str, Rule] = {"mapa": _map_address, "getctarank": _rank_of_address}
