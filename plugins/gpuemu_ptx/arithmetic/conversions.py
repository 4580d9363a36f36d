"""`cvt`."""

from __future__ import annotations

from collections.abc import Callable

from gpuemu_device.llvm import floats
from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.arithmetic import exact
from gpuemu_ptx.arithmetic.forms import (
    Family,
    Form,
    Operation,
    is_signed,
    join,
    llvm_type,
    require,
    split,
)
from gpuemu_ptx.arithmetic.reals import (
    BF16,
    F16,
    F32,
    F64,
    FLOAT_TYPES,
    ROUNDINGS,
    Exact,
    Finish,
    format_of,
)
from gpuemu_ptx.syntax.model import BITS

_INTEGERS = frozenset(f"{kind}{bits}" for kind in "us" for bits in (8, 16, 32, 64))
_SCALARS = _INTEGERS | {"f16", "bf16", "f32", "f64"}
FP8_PAIRS = {"e4m3x2": "f8E4M3FN", "e5m2x2": "f8E5M2"}
TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def _convert(form: Form) -> Operation:
    if form.has("pack"):
        return _pack(form)
    target = form.choice({*_INTEGERS, *FLOAT_TYPES, *FP8_PAIRS, "tf32"})
    if target in FP8_PAIRS:
        return _to_fp8(form, target)
    if target == "f16x2" and (packed := form.choice(FP8_PAIRS, "")):
        return _from_fp8(form, packed)
    source = form.choice(_SCALARS)
    if target.endswith("x2"):
        require(source == "f32")
        narrow = _between_floats(form, target, source)
        return Operation((source, source), (target,), lambda high, low: join([narrow(low), narrow(high)]))
    if target == "tf32":
        convert = _to_tf32
    elif target in _INTEGERS:
        convert = _between_integers if source in _INTEGERS else _to_integer
    else:
        convert = _from_integer if source in _INTEGERS else _between_floats
    return Operation((source,), (target,), convert(form, target, source))


def limits(type: str) -> tuple[int, int]:
    """Of an integer type of any width."""
    count = 1 << int(type[1:])
    return (-count // 2, count // 2 - 1) if is_signed(type) else (0, count - 1)


def saturate(value: Val, source: str, target: str) -> Val:
    """Into the target's range, and still as wide as the source."""
    (low, high), (lowest, highest) = limits(target), limits(source)
    if lowest < low:
        value = value.intrinsic("smax", low)
    if highest > high:
        value = value.intrinsic("smin" if is_signed(source) else "umin", high)
    return value


def _between_integers(form: Form, target: str, source: str) -> Callable[[Val], Val]:
    saturates = form.has("sat")
    return lambda a: (saturate(a, source, target) if saturates else a).to(
        llvm_type(target), is_signed(source)
    )


def _to_integer(form: Form, target: str, source: str) -> Callable[[Val], Val]:
    rounding, flushes = form.choice(TO_WHOLE), source == "f32" and form.has("ftz")
    form.has("sat")  # it always does
    signed, wide = is_signed(target), target if BITS[target] > 8 else f"{target[0]}16"

    def compute(raw: Val) -> Val:
        value = format_of(source).value(raw, flushes)
        whole = value if rounding == "rzi" else value.intrinsic(TO_WHOLE[rounding])
        result = saturate(floats.to_integer(whole, llvm_type(wide), signed), wide, target).to(
            llvm_type(target)
        )
        return value.is_nan().select(0x80, result) if (target, source) == ("u8", "f64") else result

    return compute


def _from_integer(form: Form, target: str, source: str) -> Callable[[Val], Val]:
    format, rounding, signed = format_of(target), form.choice(ROUNDINGS), is_signed(source)
    if format is F32:
        form.has("ftz")  # no integer is subnormal
    finish = Finish(format, rounding, clamp=form.choice(("sat",), ""))
    if (
        rounding == "rn" and format is not BF16
    ):  # float32 holds every integer that float16 does not overflow on
        return lambda a: finish(Exact(a.to("double" if format is F64 else "float", signed)))
    return lambda a: finish(exact.from_integer(a, signed))


def _between_floats(form: Form, target: str, source: str) -> Callable[[Val], Val]:
    old, new = format_of(source), format_of(target)
    flushes = F32 in (old, new) and form.has("ftz")
    whole = form.choice(TO_WHOLE, "") if old is new else ""
    rounding = "rn" if old is new else form.choice(ROUNDINGS, "rn" if new.bits >= old.bits else None)
    to_half = old is F32 and new.bits == 16
    clamp = form.choice(("sat", "relu") if to_half else ("sat",), "")
    finish = Finish(new, rounding, flushes and new is F32, clamp, to_half and form.has("satfinite"))

    if new is F32 and old in (BF16, F32) and not (flushes or whole or clamp):  # a move, which keeps any NaN
        return lambda raw: old.value(raw).bits()

    def compute(raw: Val) -> Val:
        if flushes and old is F32 and new is not F16:
            raw = old.settle_nan(old.flush(raw), old.is_nan(raw))
        value = old.value(raw, flushes and old is BF16)
        result = finish(Exact(value.intrinsic(TO_WHOLE[whole]) if whole else value))
        if old is not F64 or new is F64 or clamp:
            return result
        payload = (raw >> old.mantissa - new.mantissa).to(result.type) & new.magnitude
        return value.is_nan().select(
            new.quiet(payload | (raw >> 64 - new.bits).to(result.type) & new.sign), result
        )

    return compute


def round_to_tf32(raw: Val, rounding: str) -> Val:
    """For a number, not a NaN."""
    if rounding != "rz":
        raw += 0x1000 if rounding == "rna" else (raw >> 13 & 1) + 0xFFF
    return raw & 0xFFFFE000


def _to_tf32(form: Form, target: str, source: str) -> Callable[[Val], Val]:
    require(source == "f32")
    rounding = form.choice(("rna", "rn", "rz"))
    finite = rounding == "rna" and form.has("satfinite")
    rectifies = rounding != "rna" and form.has("relu")

    def compute(raw: Val) -> Val:
        rounded, is_nan = round_to_tf32(raw, rounding), F32.is_nan(raw)
        if rounding != "rna":
            return is_nan.select(0x7FFFE000, rounded.intrinsic("smax", 0) if rectifies else rounded)
        # ptxas makes this one of integer instructions, which can turn a NaN into a number.
        rounded = is_nan.select(round_to_tf32(raw, "rz"), rounded)
        return (
            (rounded & F32.infinity).eq(F32.infinity).select(rounded - 0x2000, rounded) if finite else rounded
        )

    return compute


def _to_fp8(form: Form, target: str) -> Operation:
    source, name, rectifies = form.choice(("f32", "f16x2")), FP8_PAIRS[target], form.has("relu")
    require(form.has("rn") and form.has("satfinite"))

    def narrow(raw: Val) -> Val:
        value = format_of(source).value(raw)
        byte = floats.encode(floats.round_to(value, name), name)
        return value.is_nan().select(0x7F, byte.intrinsic("smax", 0) if rectifies else byte)

    if source == "f32":
        return Operation((source, source), (target,), lambda high, low: join([narrow(low), narrow(high)]))
    return Operation((source,), (target,), lambda pair: join([narrow(half) for half in split(pair, 2)]))


def _from_fp8(form: Form, source: str) -> Operation:
    finish = Finish(F16, form.choice(("rn",)), clamp=form.choice(("relu",), ""))

    def compute(pair: Val) -> Val:
        return join([finish(Exact(floats.decode(byte, FP8_PAIRS[source]))) for byte in split(pair, 2)])

    return Operation((source,), ("f16x2",), compute)


def _pack(form: Form) -> Operation:
    """Two saturated integers, the first above the second, below what is kept of a third operand."""
    element = form.choice([f"{kind}{bits}" for kind in "us" for bits in (2, 4, 8, 16)])
    width = int(element[1:])
    require(form.has("sat") and form.has("s32") and form.has("b32") == (width < 16))

    def compute(a: Val, b: Val, *rest: Val) -> Val:
        high, low = (saturate(each, "s32", element) & (1 << width) - 1 for each in (a, b))
        return high << width | low | (rest[0] << 2 * width if rest else 0)

    return Operation(("s32", "s32", "b32") if width < 16 else ("s32", "s32"), ("u32",), compute)


FAMILIES: dict[str, Family] = {"cvt": _convert}
