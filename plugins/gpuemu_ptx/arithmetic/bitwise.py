"""Logic, shifts, and the instructions that count, find and rearrange bits."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce

from gpuemu_device.llvm import integers
from gpuemu_device.llvm.builder import BITS, Val
from gpuemu_ptx.arithmetic.forms import Family, Form, Operation, is_signed, join, uniform

_UNTYPED = ("b16", "b32", "b64")
_NUMBERS = ("u32", "u64", "s32", "s64")
LOGIC: dict[str, Callable[[Val, Val], Val]] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
# prmt's modes, as the selectors that each value of c's two lowest bits stands for.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _logic(form: Form) -> Operation:
    return uniform(form.choice((*_UNTYPED, "pred")), 2, LOGIC[form.name])


def _truth_table(form: Form) -> Operation:
    type, combine = form.choice(("b32",)), form.choice(("and", "or"), "")

    def look_up(a: Val, b: Val, c: Val, table: Val) -> Val:
        def row(index: int) -> Val:
            x, y, z = (value if index & bit else ~value for value, bit in ((a, 4), (b, 2), (c, 1)))
            return x & y & z & -(table >> index & 1)

        return reduce(operator.or_, map(row, range(8)))

    def with_predicate(a: Val, b: Val, c: Val, table: Val, other: Val) -> tuple[Val, Val]:
        result = look_up(a, b, c, table)
        return result, LOGIC[combine](result.ne(0), other)

    if combine:
        return Operation((type,) * 4 + ("pred",), (type, "pred"), with_predicate)
    return uniform(type, 4, look_up)


def _shifted(value: Val, amount: Val, opcode: str) -> Val:
    """By a 32-bit amount, whatever the value's width."""
    if BITS[value.type] < 32:
        amount = amount.intrinsic("umin", BITS[value.type])
    return integers.shift(value, amount.to(value.type), opcode)


def _shift(form: Form) -> Operation:
    type = form.choice(_UNTYPED if form.name == "shl" else (*_UNTYPED, *_NUMBERS, "u16", "s16"))
    opcode = "shl" if form.name == "shl" else "ashr" if is_signed(type) else "lshr"
    return Operation((type, "u32"), (type,), lambda a, amount: _shifted(a, amount, opcode))


def limiter(form: Form) -> Callable[[Val], Val]:
    """How the form brings a count of bits into range."""
    wraps = form.choice(("wrap", "clamp")) == "wrap"
    return lambda count: count & 31 if wraps else count.intrinsic("umin", 32)


def _funnel(form: Form) -> Operation:
    type, left, limit = form.choice(("b32",)), form.choice(("l", "r")) == "l", limiter(form)

    def compute(low: Val, high: Val, amount: Val) -> Val:
        count, both = limit(amount).to("i64"), join([low, high])
        return (both << count >> 32 if left else both >> count).to("i32")

    return Operation((type, type, "u32"), (type,), compute)


def _permute(form: Form) -> Operation:
    type, mode = form.choice(("b32",)), form.choice(_PERMUTATIONS, "")

    def compute(a: Val, b: Val, selectors: Val) -> Val:
        source = join([a, b])
        if mode:
            packed = sum(row << 16 * index for index, row in enumerate(_PERMUTATIONS[mode]))
            selectors = (source.like(packed) >> ((selectors & 3) << 4).to("i64")).to("i32")

        def byte(nibble: Val) -> Val:
            """Three bits pick one of the eight bytes; the fourth spreads that byte's sign."""
            picked = (source >> ((nibble & 7) << 3).to("i64")).to("i8")
            return (nibble & 8).ne(0).select(picked.binary("ashr", "", 7), picked)

        return join([byte(selectors >> 4 * index) for index in range(4)])

    return uniform(type, 3, compute)


def _low_bits(model: Val, count: Val) -> Val:
    return _shifted(model.like(1), count, "shl") - 1


def _field(value: Val, length: Val, signed: bool) -> Val:
    """The lowest bits, extended."""
    kept = _low_bits(value, length)
    if not signed:
        return value & kept
    return (value & kept & ~(kept >> 1)).ne(0).select(value | ~kept, value & kept)


def _in_field(count: Val, value: Val) -> Val:
    """A position or a length. The manual allows 0 to 255; beyond that, only the 32-bit forms wrap."""
    return count & 0xFF if value.type == "i32" else count


def _extract(form: Form) -> Operation:
    type = form.choice(_NUMBERS)
    signed = is_signed(type)

    def compute(a: Val, position: Val, length: Val) -> Val:
        moved = _shifted(a, _in_field(position, a), "ashr" if signed else "lshr")
        return _field(moved, _in_field(length, a), signed)

    return Operation((type, "u32", "u32"), (type,), compute)


def _insert(form: Form) -> Operation:
    type = form.choice(("b32", "b64"))

    def compute(field: Val, base: Val, position: Val, length: Val) -> Val:
        position, length = _in_field(position, base), _in_field(length, base)
        mask, moved = (_shifted(each, position, "shl") for each in (_low_bits(base, length), field))
        return base & ~mask | moved & mask

    return Operation((type, type, "u32", "u32"), (type,), compute)


def _extend(form: Form) -> Operation:
    type, limit = form.choice(("u32", "s32")), limiter(form)
    return Operation((type, "u32"), (type,), lambda a, length: _field(a, limit(length), is_signed(type)))


def _mask(form: Form) -> Operation:
    type, limit = form.choice(("b32",)), limiter(form)
    return uniform(type, 2, lambda at, length: _shifted(_low_bits(at, limit(length)), limit(at), "shl"))


def _count(form: Form) -> Operation:
    def compute(a: Val) -> Val:
        return (a.intrinsic("ctpop") if form.name == "popc" else a.count_zeros("ctlz")).to("i32")

    return Operation((form.choice(("b32", "b64")),), ("u32",), compute)


def _find_highest(form: Form) -> Operation:
    type, as_shift = form.choice(_NUMBERS), form.has("shiftamt")

    def compute(a: Val) -> Val:
        a = (a < 0).select(~a, a) if is_signed(type) else a
        zeros = a.count_zeros("ctlz").to("i32")
        return a.eq(0).select(-1, zeros if as_shift else zeros.like(BITS[a.type] - 1) - zeros)

    return Operation((type,), ("u32",), compute)


def _find_nth(mask: Val, base: Val, offset: Val) -> Val:
    """The offset-th set bit from `base`, which counts; downwards if the offset is negative."""
    down = offset < 0
    start = down.select(base.like(31) - base, base)
    candidates = down.select(mask.intrinsic("bitreverse"), mask) & ~_low_bits(mask, start)
    candidates = offset.eq(0).select(candidates & _shifted(mask.like(1), start, "shl"), candidates)
    wanted, place = abs(offset).intrinsic("umax", 1), mask.like(0)
    for step in (16, 8, 4, 2, 1):  # the highest place that has too few of them below it
        too_few = (candidates & (mask.like(1) << place + step) - 1).intrinsic("ctpop").below(wanted)
        place = too_few.select(place + step, place)
    return candidates.intrinsic("ctpop").below(wanted).select(-1, down.select(place ^ 31, place))


FAMILIES: dict[str, Family] = {
    **dict.fromkeys(LOGIC, _logic),
    **dict.fromkeys(("shl", "shr"), _shift),
    **dict.fromkeys(("popc", "clz"), _count),
    "not": lambda form: uniform(form.choice((*_UNTYPED, "pred")), 1, operator.invert),
    "cnot": lambda form: uniform(form.choice(_UNTYPED), 1, lambda a: a.eq(0).to(a.type)),
    "brev": lambda form: uniform(form.choice(("b32", "b64")), 1, lambda a: a.intrinsic("bitreverse")),
    "fns": lambda form: Operation((form.choice(("b32",)), "u32", "s32"), ("b32",), _find_nth),
    "lop3": _truth_table,
    "shf": _funnel,
    "prmt": _permute,
    "bfe": _extract,
    "bfi": _insert,
    "szext": _extend,
    "bmsk": _mask,
    "bfind": _find_highest,
}
