"""Integer arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Callable

from gpuemu_device.llvm import integers
from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.arithmetic.forms import (
    Family,
    Form,
    Operation,
    by_element,
    is_signed,
    llvm_type,
    require,
    split,
    uniform,
)
from gpuemu_ptx.syntax.model import BITS

_TYPES = ("u16", "u32", "u64", "s16", "s32", "s64")
_PAIRS = ("u16x2", "s16x2")
_WORDS = ("u32", "s32")


def _add(form: Form) -> Operation:
    type, subtracts = form.choice(_TYPES + _PAIRS), form.name.startswith("sub")
    if carrying := _carrying(form, type, 2, lambda a, b: (a, ~b if subtracts else b), subtracts):
        return carrying
    if type == "s32" and form.has("sat"):
        return uniform(type, 2, lambda a, b: a.intrinsic("ssub.sat" if subtracts else "sadd.sat", b))
    return uniform(type, 2, by_element(type, operator.sub if subtracts else operator.add))


def _carrying(
    form: Form, type: str, arity: int, terms: Callable[..., tuple[Val, Val]], subtracts: bool = False
) -> Operation | None:
    """The form that reads or writes the carry flag, if this is one.

    The hardware subtracts by adding the complement, so the flag is then set where there is no borrow.
    """
    reads, writes = form.name.endswith("c"), form.has("cc")
    if not reads and not writes:
        return None
    require(type not in _PAIRS and BITS[type] >= 32)

    def compute(*values: Val) -> Val | tuple[Val, Val]:
        a, b = terms(*values[:arity])
        partial = a + b
        total = partial + (values[arity].to(a.type) if reads else int(subtracts))
        return (total, partial.below(a) | total.below(partial)) if writes else total

    return Operation((type,) * arity, (type,), compute, reads, writes)


def _product(form: Form, type: str) -> tuple[Callable[[Val, Val], Val], str]:
    """The part of the product that the form asks for, and its type."""
    part, signed = form.choice(("lo", "hi", "wide")), is_signed(type)
    if form.name.endswith("24"):
        require(type in _WORDS and part != "wide")
        shift = 16 if part == "hi" else 0
        return lambda a, b: (_low_24(a, signed) * _low_24(b, signed) >> shift).to("i32"), type
    if part == "lo":
        return operator.mul, type
    if part == "hi":
        return lambda a, b: integers.multiply_high(a, b, signed), type
    require(BITS[type] < 64)
    wide = f"{type[0]}{2 * BITS[type]}"
    return lambda a, b: a.to(llvm_type(wide), signed) * b.to(llvm_type(wide), signed), wide


def _low_24(value: Val, signed: bool) -> Val:
    return (value << 8).binary("ashr" if signed else "lshr", "", 8).to("i64", signed)


def _multiply(form: Form) -> Operation:
    type = form.choice(_TYPES)
    product, result = _product(form, type)
    return Operation((type, type), (result,), product)


def _multiply_add(form: Form) -> Operation:
    type = form.choice(_TYPES)
    saturates = type == "s32" and "hi" in form.left and form.has("sat")
    product, result = _product(form, type)
    if saturates:
        require(form.name != "madc")
        return uniform(type, 3, lambda a, b, c: product(a, b).intrinsic("sadd.sat", c))
    if carrying := _carrying(form, type, 3, lambda a, b, c: (product(a, b), c)):
        require(result == type)
        return carrying
    return Operation((type, type, result), (result,), lambda a, b, c: product(a, b) + c)


def extreme(a: Val, b: Val, name: str, signed: bool) -> Val:
    """`name` is "min" or "max"."""
    return a.intrinsic(("s" if signed else "u") + name, b)


def _sum_of_difference(form: Form) -> Operation:
    type = form.choice(_TYPES)
    signed = is_signed(type)
    return uniform(type, 3, lambda a, b, c: extreme(a, b, "max", signed) - extreme(a, b, "min", signed) + c)


def _divide(form: Form) -> Operation:
    type = form.choice(_TYPES)
    function = integers.divide if form.name == "div" else integers.remainder
    return uniform(type, 2, lambda a, b: b.eq(0).select(-1, function(a, b, is_signed(type))))


def _change_sign(form: Form) -> Operation:
    return uniform(form.choice(("s16", "s32", "s64")), 1, abs if form.name == "abs" else operator.neg)


def _extreme(form: Form) -> Operation:
    type = form.choice(_TYPES + _PAIRS)
    rectifies = type in ("s32", "s16x2") and form.has("relu")

    def compute(a: Val, b: Val) -> Val:
        chosen = extreme(a, b, form.name, is_signed(type))
        return chosen.intrinsic("smax", 0) if rectifies else chosen

    return uniform(type, 2, by_element(type, compute))


def _dot(form: Form) -> Operation:
    left, right = form.choice(_WORDS), form.choice(_WORDS)
    count = 4 if form.name == "dp4a" else 2
    first = 2 if count == 2 and form.choice(("lo", "hi")) == "hi" else 0
    result = "u32" if left == right == "u32" else "s32"

    def compute(a: Val, b: Val, total: Val) -> Val:
        for x, y in zip(split(a, count), split(b, 4)[first : first + count], strict=True):
            total += x.to("i32", is_signed(left)) * y.to("i32", is_signed(right))
        return total

    return Operation((left, right, result), (result,), compute)


FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("add", "sub", "addc", "subc"), _add),
    **dict.fromkeys(("mul", "mul24"), _multiply),
    **dict.fromkeys(("mad", "mad24", "madc"), _multiply_add),
    **dict.fromkeys(("div", "rem"), _divide),
    **dict.fromkeys(("abs", "neg"), _change_sign),
    **dict.fromkeys(("min", "max"), _extreme),
    **dict.fromkeys(("dp4a", "dp2a"), _dot),
    "sad": _sum_of_difference,
}
