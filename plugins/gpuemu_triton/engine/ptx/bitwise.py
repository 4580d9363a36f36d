"""The integer instructions that rearrange bits, on 32-bit registers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce

from gpuemu_device.llvm import integers
from gpuemu_device.llvm.builder import Val


def _joined(low: Val, high: Val) -> Val:
    return high.to("i64") << 32 | low.to("i64")


def _permute(a: Val, b: Val, selectors: Val) -> Val:
    """Each nibble picks one of the eight bytes; its top bit spreads that byte's sign."""
    source = _joined(a, b)

    def byte(index: int) -> Val:
        nibble = selectors >> 4 * index
        picked = (source >> ((nibble & 7) << 3).to("i64")).to("i8")
        return (nibble & 8).ne(0).select(integers.shift(picked, picked.like(7), "ashr"), picked).to("i32")

    return reduce(operator.or_, (byte(index) << 8 * index for index in range(4)))


def _truth_table(a: Val, b: Val, c: Val, table: Val) -> Val:
    def row(index: int) -> Val:
        x, y, z = (value if index & bit else ~value for value, bit in ((a, 4), (b, 2), (c, 1)))
        return x & y & z & -(table >> index & 1)

    return reduce(operator.or_, map(row, range(8)))


def _funnel(low: Val, high: Val, amount: Val, *, left: bool, wraps: bool) -> Val:
    count, both = (amount & 31 if wraps else amount.intrinsic("umin", 32)).to("i64"), _joined(low, high)
    return (both << count >> 32 if left else both >> count).to("i32")


def _low_bits(count: Val) -> Val:
    return integers.shift(count.like(1), count & 0xFF, "shl") - 1


def _extract(a: Val, position: Val, length: Val, *, signed: bool) -> Val:
    moved, kept = integers.shift(a, position & 0xFF, "ashr" if signed else "lshr"), _low_bits(length)
    if not signed:
        return moved & kept
    negative = (moved & kept & ~(kept >> 1)).ne(0)
    return negative.select(moved | ~kept, moved & kept)


def _insert(field: Val, base: Val, position: Val, length: Val) -> Val:
    mask, moved = (integers.shift(value, position & 0xFF, "shl") for value in (_low_bits(length), field))
    return base & ~mask | moved & mask


INSTRUCTIONS: dict[str, Callable[..., Val]] = {
    "prmt.b32": _permute,
    "lop3.b32": _truth_table,
    **{
        f"shf.{side}.{mode}.b32": partial(_funnel, left=side == "l", wraps=mode == "wrap")
        for side in "lr"
        for mode in ("wrap", "clamp")
    },
    "bfe.u32": partial(_extract, signed=False),
    "bfe.s32": partial(_extract, signed=True),
    "bfi.b32": _insert,
    "popc.b32": lambda a: a.intrinsic("ctpop"),
    "brev.b32": lambda a: a.intrinsic("bitreverse"),
    "clz.b32": lambda a: a.count_zeros("ctlz"),
}
