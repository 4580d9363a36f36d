"""Registers for a matrix product. Each warp gets another kind of value, to show how sums are rounded."""

import numpy as np

from gpuemu_ptx.syntax.model import BITS

WIDTHS = {**BITS, "s4": 4, "u4": 4, "b1": 1}
SLOTS = 8  # registers of a thread for each of A, B and C
WARPS = 12
_FIELDS = {  # bits of the exponent and of the mantissa
    "f16": (5, 10),
    "bf16": (8, 7),
    "tf32": (8, 23),
    "f32": (8, 23),
    "f64": (11, 52),
    "e4m3": (4, 3),
    "e5m2": (5, 2),
}


def _floats(seeded, type, operand, count):
    exponent_bits, mantissa_bits = _FIELDS[type]
    bias, special = 2 ** (exponent_bits - 1) - 1, 2**exponent_bits - 1
    top, is_sum, is_short = special - 1, operand == "c", exponent_bits < 6

    def draw(middle, spread, zeros=0, specials=0):
        exponent = np.clip(seeded.integers(count, middle - spread, middle + spread + 1), 0, top)
        mantissa, dice = seeded.integers(count, 0, 2**mantissa_bits), seeded.integers(count, 0, 100)
        size = np.where(dice < zeros, 0, exponent << mantissa_bits | mantissa)
        not_finite = special << mantissa_bits | np.where(dice % 4, 0, 2**mantissa_bits - 1)
        size = np.where(dice >= 100 - specials, not_finite, size).astype(np.uint64)
        return size | seeded.bits(count) >> np.uint64(63) << np.uint64(exponent_bits + mantissa_bits)

    return [
        draw(bias, 1),
        draw(bias, 3),
        draw(bias, 7),
        draw(bias, bias),
        draw(1 if is_sum or is_short else bias - (bias + 6) // 2, 3),  # subnormal results
        draw(0 if is_sum or is_short else bias - (bias + 18) // 2, 4, zeros=100 if is_sum else 30),
        draw(top - 3 if operand == "b" else 0, 2),  # subnormal times large
        draw(top - 1 if is_sum else bias + bias // 2 - 1, 2),  # overflow
        draw(bias, 2, zeros=75),
        draw(bias, 4, zeros=100 if is_sum else 50),
        draw(bias, 2, zeros=12, specials=4),
        draw(bias, 0, zeros=100),
    ]


def elements(seeded, type, operand, count):
    if type in _FIELDS:
        return _floats(seeded, type, operand, count)
    if type == "s32":  # ever nearer to where it wraps
        return [seeded.integers(count, 2**31 - 2**bits, 2**31 + 2**bits) for bits in range(30, 6, -2)]
    return [seeded.integers(count, 0, 2 ** WIDTHS[type]) for _ in range(WARPS)]


def _packed(elements, width):
    fields = np.array(elements, np.uint64).reshape(WARPS * 32, -1, max(1, 32 // width))
    return np.bitwise_or.reduce(fields << (np.arange(fields.shape[2]) * width).astype(np.uint64), axis=2)


def registers(seeded, a, b, c):
    """For each thread: SLOTS registers of each operand, then a sparse product's metadata."""
    columns = [
        _packed(elements(seeded, type, operand, 32 * SLOTS * max(1, 32 // WIDTHS[type])), WIDTHS[type])
        for operand, type in zip("abc", (a, b, c), strict=True)
    ]
    positions = [4, 14] if a == "tf32" else [4, 8, 9, 12, 13, 14]
    columns.append(_packed(seeded.choice(WARPS * 32 * 8, positions), 4))
    return np.hstack(columns).astype(np.uint64 if a == "f64" else np.uint32)
