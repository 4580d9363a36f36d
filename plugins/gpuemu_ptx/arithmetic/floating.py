"""Floating-point arithmetic, on single values and on pairs of halves."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from gpuemu_device.llvm import floats
from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.arithmetic import approximations, exact, shortcuts
from gpuemu_ptx.arithmetic.forms import Family, Form, Operation, by_element, require, uniform
from gpuemu_ptx.arithmetic.reals import (
    BF16,
    F16,
    F32,
    F64,
    FLOAT_TYPES,
    ROUNDINGS,
    Exact,
    Finish,
    Format,
    format_of,
)


class _Basic(NamedTuple):
    arity: int
    nearest: Callable[..., Val]
    exact: Callable[..., Exact]


_FUSED = _Basic(3, lambda a, b, c: a.intrinsic("fma", b, c), exact.multiply_add)
_BASIC = {
    "add": _Basic(2, operator.add, exact.add),
    "sub": _Basic(2, operator.sub, lambda a, b: exact.add(a, -b)),
    "mul": _Basic(2, operator.mul, exact.multiply),
    "fma": _FUSED,
    "mad": _FUSED,
    "div": _Basic(2, operator.truediv, exact.divide),
    "rcp": _Basic(1, lambda a: a.like(1) / a, lambda a: exact.divide(a.like(1), a)),
    "sqrt": _Basic(1, lambda a: a.intrinsic("sqrt"), exact.square_root),
}
_SUMS = ("add", "sub", "fma", "mad")
# Modifiers that the hardware's fma has and PTX cannot spell.
NEGATED_PRODUCT, NEGATED_ADDEND = "-product", "-addend"


def _flushes(form: Form, format: Format) -> bool:
    return format in (F16, F32) and form.has("ftz")


def _on_values(
    type: str, arity: int, function: Callable[..., Exact], finish: Finish, is_product: bool = False
) -> Operation:
    """`is_product`: the first operand is a factor, and the third, if there is one, is added."""

    def compute(*raw: Val) -> Val:
        values = [finish.format.value(each, finish.flushes) for each in raw]
        if is_product and finish.flushes and finish.format is F32 and finish.rounding == "rn":
            doubled = (value if index == 1 else value + value for index, value in enumerate(values))
            return finish(function(*values), function(*doubled))
        return finish(function(*values))

    return uniform(type, arity, by_element(type, compute))


def _unless_doubtful(
    shortcut: shortcuts.Shortcut, general: Operation, nans: Finish | None = None
) -> Operation:
    """`nans` is for a shortcut that does not doubt a NaN."""

    def compute(*raw: Val) -> Val:
        value, is_doubtful = shortcut(*(each.bits("float") for each in raw))
        value = shortcuts.rarely(is_doubtful, value, lambda: cast(Val, general.compute(*raw)).bits("float"))
        return nans.settled(value.bits(), value.is_nan()) if nans else value.bits()

    return replace(general, compute=compute)


def _negative(value: Val) -> Val:
    return value.is_nan().select(value, -value) if value.type == "double" else -value


def _basic(form: Form) -> Operation:
    if "approx" in form.left or "full" in form.left:
        return _approximation(form)
    type, basic, name = form.choice(FLOAT_TYPES), _BASIC[form.name], form.name
    format, is_ring = format_of(type), name in (*_SUMS, "mul")
    require(is_ring or format.bits > 16)
    default = "rn" if name in ("add", "sub", "mul") else None
    rounding = form.choice(ROUNDINGS if format.bits > 16 else ("rn",), default)
    clamps = ["sat"] * (is_ring and format in (F16, F32)) + ["relu"] * (name == "fma" and format.bits == 16)
    finish = Finish(format, rounding, _flushes(form, format), form.choice(clamps, ""), any_nan=form.any_nan)
    negated = [index for index, sign in ((0, NEGATED_PRODUCT), (2, NEGATED_ADDEND)) if form.has(sign)]

    def signed(given: Sequence[Val]) -> list[Val]:
        return [_negative(each) if index in negated else each for index, each in enumerate(given)]

    def nearest(*given: Val) -> Val:
        return basic.nearest(*signed(given))

    def function(*given: Val) -> Exact:
        # Rounding a sum or a product to float32 first does not change which half is nearest.
        if rounding == "rn" and (format.bits > 16 or basic is not _FUSED):
            return Exact(nearest(*given))
        values = signed(given)

        if rounding == "rm" and name in _SUMS:  # terms that cancel give -0, as the mirror image gives +0
            mirrored, error = basic.exact(-values[0], *values[1:-1], -values[-1])
            value = mirrored.is_nan().select(nearest(*given), -mirrored) if format is F64 else -mirrored
            return Exact(value, error and -error)
        return basic.exact(*values)

    general = _on_values(type, basic.arity, function, finish, name in ("mul", "fma", "mad", "div"))
    if format is not F32 or finish.clamp or finish.flushes == (rounding != "rn"):
        return general
    if finish.flushes:
        return _unless_doubtful(shortcuts.flushing(nearest), general, finish)
    if basic is _FUSED and not negated:
        return _unless_doubtful(partial(shortcuts.directed_fma, rounding=rounding), general)
    return _unless_doubtful(shortcuts.directed(nearest, rounding), general)


def _approximation(form: Form) -> Operation:
    type, name = form.choice(FLOAT_TYPES), form.name
    format = format_of(type)
    if name == "div":
        require(format is F32)
        divide = floats.divide_fast if form.choice(("approx", "full")) == "approx" else operator.truediv
        finish = Finish(F32, flushes=form.has("ftz"), any_nan=form.any_nan)
        general = _on_values(type, 2, lambda a, b: Exact(divide(a, b)), finish, is_product=True)
        return _unless_doubtful(shortcuts.flushing(divide), general, finish) if finish.flushes else general
    require(form.has("approx") and name in approximations.FUNCTIONS)
    function, flushes = approximations.FUNCTIONS[name], name != "tanh" and form.has("ftz")
    if format is F64:
        require(name == "rsqrt" or (name == "rcp" and flushes))
        if flushes:
            return uniform(type, 1, lambda a: _on_upper_word(function, a))
    elif format is not F32:
        require(name == "tanh" or (name == "ex2" and flushes == (format is BF16)))
    finish = Finish(format, flushes=flushes, any_nan=form.any_nan)
    general = _on_values(type, 1, lambda a: Exact(function(a)), finish)
    return _unless_doubtful(shortcuts.exp2, general) if (name, type) == ("ex2", "f32") else general


def _on_upper_word(function: Callable[[Val], Val], raw: Val) -> Val:
    """The seeds of float64 division and square root ignore the lower word, and leave it zero."""
    upper = -(1 << 32)
    result = function(F64.value(raw & upper, flushes=True))
    return result.is_nan().select(F64.magnitude, F64.flush(result.bits())) & upper


def _unless_nan(format: Format, result: Val, is_nan: Val, operand: Val) -> Val:
    return is_nan.select(F64.quiet(operand), result) if format is F64 else format.settle_nan(result, is_nan)


def _change_sign(form: Form) -> Operation:
    type = form.choice(FLOAT_TYPES)
    format = format_of(type)
    flushes = _flushes(form, format)

    def compute(raw: Val) -> Val:
        raw = format.flush(raw) if flushes else raw
        if format is F32:
            value = abs(raw.bits("float")) if form.name == "abs" else -raw.bits("float")
            return value.bits() if form.any_nan else format.settle_nan(value.bits(), value.is_nan())
        changed = raw & format.magnitude if form.name == "abs" else raw ^ format.sign
        return _unless_nan(format, changed, format.is_nan(raw), raw)

    return uniform(type, 1, by_element(type, compute))


def _extreme(form: Form) -> Operation:
    type = form.choice(FLOAT_TYPES)
    format = format_of(type)
    flushes, keeps_nan = _flushes(form, format), format is not F64 and form.has("NaN")
    of_sizes = format is not F64 and form.has("xorsign")
    require(of_sizes == form.has("abs"))

    def rank(raw: Val) -> Val:
        """An integer that sorts as the float does, with -0 below +0."""
        return raw ^ raw.binary("ashr", "", format.bits - 1) >> 1

    def compute(*raw: Val) -> Val:
        a, b = (format.flush(each) if flushes else each for each in raw)
        sign = (a ^ b) & format.sign
        if of_sizes:
            a, b = a & format.magnitude, b & format.magnitude
        a_is_nan, b_is_nan = format.is_nan(a), format.is_nan(b)
        a_wins = rank(a) > rank(b) if form.name == "max" else rank(a) < rank(b)
        chosen = (~a_is_nan & (a_wins | b_is_nan)).select(a, b)
        is_nan = a_is_nan | b_is_nan if keeps_nan else a_is_nan & b_is_nan
        return _unless_nan(format, chosen | sign if of_sizes else chosen, is_nan, b)

    general = uniform(type, 2, by_element(type, compute))
    if format is not F32 or of_sizes:
        return general
    return _unless_doubtful(shortcuts.extreme(form.name == "max", flushes), general)


def _copy_sign(form: Form) -> Operation:
    type = form.choice(("f32", "f64"))
    format = format_of(type)
    return uniform(type, 2, lambda sign, size: sign & format.sign | size & format.magnitude)


def _classify(form: Form) -> Operation:
    type = form.choice(("f32", "f64"))
    infinity, normal = format_of(type).infinity, format_of(type).smallest_normal
    tests: dict[str, Callable[[Val], Val]] = {
        "finite": lambda size: size < infinity,
        "infinite": lambda size: size.eq(infinity),
        "number": lambda size: size <= infinity,
        "notanumber": lambda size: size > infinity,
        "normal": lambda size: size.eq(0) | (size >= normal) & (size < infinity),
        "subnormal": lambda size: size.ne(0) & (size < normal),
    }
    test = tests[form.choice(tests)]
    return Operation((type,), ("pred",), lambda raw: test(raw & format_of(type).magnitude))


FAMILIES: dict[str, Family] = {
    **dict.fromkeys(approximations.FUNCTIONS, _approximation),
    **dict.fromkeys(_BASIC, _basic),
    **dict.fromkeys(("abs", "neg"), _change_sign),
    **dict.fromkeys(("min", "max"), _extreme),
    "copysign": _copy_sign,
    "testp": _classify,
}
