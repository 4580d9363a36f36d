"""wgmma, each form described for native/warpgroups.cpp."""

from __future__ import annotations

import struct

from gpuemu_ptx.analysis.flow import results_of
from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.engine.layout import Meeting, Space, Trait
from gpuemu_ptx.engine.matrices.layouts import WIDTHS
from gpuemu_ptx.engine.matrices.products import accumulators_of, format_number, shape_in
from gpuemu_ptx.engine.operands import BadOperand, members
from gpuemu_ptx.engine.rules.forms import allow, chosen, defined_number
from gpuemu_ptx.syntax.model import BITS, Group, Instruction, Integer, Operand

_ROWS, _DEPTH_BITS, _CHUNK = 64, 256, 16
_FAMILIES = ({"f16"}, {"bf16"}, {"tf32"}, {"e4m3", "e5m2"}, {"s8", "u8"})


def _literals(operands: list[Operand]) -> list[int]:
    if not all(isinstance(each, Integer) for each in operands):
        raise BadOperand
    return [each.value for each in operands if isinstance(each, Integer)]


def _described(instruction: Instruction) -> bytes:
    """A `WarpgroupProduct`."""
    shape, types = shape_in(instruction.modifiers), [each for each in instruction.modifiers if each in WIDTHS]
    allow(instruction, types, {"mma_async", "sp", "sync", "aligned", "satfinite", "m{}n{}k{}".format(*shape)})
    d, a, b = types
    sums, first, _, *rest = instruction.operands
    is_sparse = "sp" in instruction.modifiers
    (selector,), rest = (_literals(rest[1:2]), rest[3:]) if is_sparse else ([0], rest[1:])
    in_registers = isinstance(first, Group)
    scale_a, scale_b, *transposes = _literals(rest) or (1, 1)
    transposes_a, transposes_b = [0, 0, *transposes][-2:]
    registers = results_of(instruction)
    is_known = (
        any({a, b} <= each for each in _FAMILIES)
        and d in accumulators_of(a)
        and shape == (_ROWS, shape.n, (_DEPTH_BITS << is_sparse) // WIDTHS[a])
        and selector in ((0,) if WIDTHS[a] == 8 else (0, 1))
        and shape.n in range(8, 257, 8)
        and len(members(sums)) == len(registers) == shape.n * WIDTHS[d] // 64
        and all(BITS[each.type] == 32 for each in registers)
        and len(members(first)) == (4 if in_registers else 1)
        and len(transposes) == (2 - in_registers if WIDTHS[a] == 16 else 0)
    )
    if not is_known:
        raise BadOperand
    negates, saturates = (scale_a < 0) != (scale_b < 0), "satfinite" in instruction.modifiers
    sizes, flags = (shape.n, WIDTHS[a] // 8), (in_registers, transposes_a, transposes_b, negates, saturates)
    return struct.pack("12H", *map(format_number, types), *sizes, *flags, is_sparse, selector)


def _multiply(context: Context, instruction: Instruction) -> None:
    product = context.constant_bytes(_described(instruction))
    _, first, second, *rest = instruction.operands
    metadata, adds = (rest[0], rest[2]) if "sp" in instruction.modifiers else (Integer(0), rest[0])
    positions = defined_number(context, instruction, metadata)
    descriptors = [
        0 if isinstance(each, Group) else context.checked(context.read(each, "b64"), instruction)
        for each in (first, second)
    ]
    is_added = context.checked(context.read(adds, "pred"), instruction)
    element = WIDTHS[[each for each in instruction.modifiers if each in WIDTHS][-1]] // 8
    site = context.site(instruction, traits=Trait.ASYNC, space=Space.SHARED, size=_CHUNK, element=element)
    with context.accumulators.adding(results_of(instruction), len(context.unit.sites) - 1) as sums:
        if isinstance(first, Group):
            context.hand_over([context.read(each, "b32") for each in first.members])
        context.call("warpgroup_product", site, product, sums, *descriptors, is_added, positions)


def wgmma(context: Context, instruction: Instruction) -> None:
    """ptxas adds a fence wherever one is missing."""
    kind = chosen(instruction, ("mma_async", "fence", "commit_group", "wait_group"))
    if kind == "mma_async":
        _multiply(context, instruction)
    elif kind == "commit_group":
        context.call("commit_products")
    elif kind == "wait_group":
        left = defined_number(context, instruction, instruction.operands[0])
        context.call("await_products", context.site(instruction, kind=Meeting.SYNC), left)
