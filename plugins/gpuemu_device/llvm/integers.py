"""Integer operations that C leaves undefined, as PTX defines them. None of them can trap."""

from __future__ import annotations

from gpuemu_device.llvm.builder import BITS, Val


def divide(a: Val, b: Val, signed: bool) -> Val:
    """Rounds toward zero."""
    special = b.eq(0) | b.eq(-1) if signed else b.eq(0)
    divisor = special.select(1, b)
    if a.lanes and BITS[a.type] <= 32:  # processors have no vector division, and a double is exact here
        ratio = a.to("double", signed) / divisor.to("double", signed)
        quotient = ratio.cast("fptosi" if signed else "fptoui", a.type)
    else:
        quotient = a / divisor if signed else a // divisor
    return b.eq(0).select(_by_zero(a), special.select(-a, quotient))


def remainder(a: Val, b: Val, signed: bool) -> Val:
    return b.eq(0).select(_by_zero(a), a - divide(a, b, signed) * b)


def _by_zero(a: Val) -> Val:
    """PTX leaves it unspecified. The hardware gives all ones, and takes a 32-bit path when it can."""
    return a.below(1 << 32).select(a.like(0xFFFFFFFF), -1) if a.type == "i64" else a.like(-1)


def shift(a: Val, amount: Val, opcode: str) -> Val:
    """An amount past the width shifts everything out."""
    last = BITS[a.type] - 1
    shifted = a.binary(opcode, "", amount.intrinsic("umin", last))
    return shifted if opcode == "ashr" else amount.below(last + 1).select(shifted, 0)


def multiply_high(a: Val, b: Val, signed: bool) -> Val:
    wide, extend = f"i{2 * BITS[a.type]}", "sext" if signed else "zext"
    return (a.cast(extend, wide) * b.cast(extend, wide) >> BITS[a.type]).to(a.type)
