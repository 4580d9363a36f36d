"""Floating point as NVIDIA GPUs do it. Registers hold every narrow format as an exact float32."""

from __future__ import annotations

import math

from gpuemu_device.formats import FLOATS
from gpuemu_device.llvm.builder import BITS, Val
from gpuemu_device.llvm.jit import c_function, converts_halves

_E4M3_SCALE = 256.0  # e4m3's bits, read as float16, are smaller by 2^(15 - 7)
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**52, 0x4338 << 48  # a sum with this has the nearest integer in its low bits
_LOG_2_TAIL = 2.3190468138462996e-17  # what math.log(2) leaves of the true value


def decode(raw: Val, format: str) -> Val:
    """A float from its bits in memory."""
    if format in ("f32", "f64"):
        return raw.bits("float" if format == "f32" else "double")
    if format == "bf16":
        return (raw.to("i32") << 16).bits("float")
    if format == "f8E4M3FN":
        wide = raw.to("i16")
        value = decode((wide & 0x80) << 8 | (wide & 0x7F) << 7, "f16") * _E4M3_SCALE
        return (raw & 0x7F).eq(0x7F).select(value.like(math.nan).intrinsic("copysign", value), value)
    half = raw if format == "f16" else raw.to("i16") << 8
    # Converting would quieten a NaN, and a kernel that only copies must keep every bit.
    value, wide = _from_half(half), half.to("i32", signed=True)
    return value.is_nan().select((wide << 13 | 0x7F800000).bits("float"), value)


def encode(value: Val, format: str) -> Val:
    """The bits of a float that the format holds exactly."""
    if format in ("f32", "f64"):
        return value.bits()
    if format == "bf16":
        return (value.bits() >> 16).to("i16")
    if format == "f8E4M3FN":
        half = encode(value * (1 / _E4M3_SCALE), "f16")
        return (half >> 8 & 0x80 | value.is_nan().select(0x7F, half >> 7 & 0x7F)).to("i8")
    bits = value.bits()
    payload = bits >> 13 & 0x3FF
    nan = bits >> 16 & 0xFC00 | payload.eq(0).select(0x3FF, payload)
    half = value.is_nan().select(nan.to("i16"), _to_half(value))
    return half if format == "f16" else (half >> 8).to("i8")


def _from_half(raw: Val) -> Val:
    if converts_halves():
        return raw.bits("half").to("float")
    wide = raw.to("i32", signed=True) << 13
    value = (wide & 0x8FFFE000).bits("float") * 2.0**112
    return (raw & 0x7C00).eq(0x7C00).select((wide | 0x7F800000).bits("float"), value)


def _to_half(value: Val) -> Val:
    if converts_halves():
        return value.to("half").bits()
    size = ((abs(value) * 2.0**-112).bits() >> 13).intrinsic("umin", 0x7C00)
    return (value.bits() >> 16 & 0x8000 | size).to("i16")


def round_to(value: Val, format: str) -> Val:
    """Round to nearest even. fp8 saturates, infinities included."""
    if format in ("f32", "f64"):
        return value.to("float" if format == "f32" else "double")
    value = _float_rounded_to_odd(value)
    if format == "f16" and converts_halves():
        return value.to("half").to("float")
    bits = value.bits()
    if format == "bf16":
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
        return value.is_nan().select(0x7FFF0000, nearest).bits("float")
    limits = FLOATS[format]
    overflow = limits.largest if limits.bits == 8 else 2.0**16
    size = (abs(value) > overflow).select(overflow, abs(value))
    # Adding a large power of two pushes the bits that the format lacks out of the significand.
    binade = (size.bits() & 0x7F800000).intrinsic("umax", (limits.min_exponent + 127) << 23).bits("float")
    large = binade * 2.0 ** (23 - limits.mantissa)
    nearest = size + large - large
    return (nearest > limits.largest).select(math.inf, nearest).intrinsic("copysign", value)


def round_toward_zero(value: Val, format: str) -> Val:
    nearest = round_to(value, format)
    too_large = abs(nearest).to(value.type) > abs(value)
    result = too_large.select(decode(encode(nearest, format) - 1, format), nearest)
    return abs(value).eq(math.inf).select(value.to(result.type), result) if format == "f8E5M2" else result


def _float_rounded_to_odd(value: Val) -> Val:
    """A float32 from which a second rounding gives what one rounding of the double would."""
    if value.type == "float":
        return value
    short = round_toward_zero(value, "f32")
    return (short.bits() | (abs(short).to("double") < abs(value)).to("i32")).bits("float")


def to_integer(value: Val, type: str, signed: bool) -> Val:
    """Truncates and saturates, to 16 bits at least. NaN gives 0, or the top bit if either side has 64."""
    if BITS[type] < 16:
        return to_integer(value, "i16", signed).to(type)
    result = value.fn.constant(type, 0).splat(value.lanes)
    name = f"llvm.{'fptosi' if signed else 'fptoui'}.sat.{result.suffix}.{value.suffix}"
    result = value.fn.declared(name, type, value.lanes, [value])
    if type == "i64" or value.type == "double":
        return value.is_nan().select(1 << (BITS[type] - 1), result)
    return result


def remainder(a: Val, b: Val) -> Val:
    """LLVM's remainder for PTX, which is not C's once the quotient is large."""
    return abs(b).eq(math.inf).select(a, (-(a / b).intrinsic("trunc")).intrinsic("fma", b, a))


def e5m2_to_bfloat16(value: Val) -> Val:
    """Triton shifts the bits and rescales, so infinity and NaN come out as 65536 and above."""
    bits = value.bits()
    return (abs(value) < math.inf).select(bits, bits & 0x80600000 | 0x47800000).bits("float")


def flush(value: Val) -> Val:
    """Subnormal float32 becomes zero. A float64 stands for an exact run, and is left alone."""
    if value.type != "float":
        return value
    return (abs(value) < 2.0**-126).select(value.like(0).intrinsic("copysign", value), value)


def extreme(a: Val, b: Val, largest: bool, propagate_nan: bool) -> Val:
    """Maximum or minimum, with -0 below +0."""
    tied = (a.bits() & b.bits() if largest else a.bits() | b.bits()).bits(a.type)
    chosen = a.eq(b).select(tied, (a > b if largest else a < b).select(a, b))
    return (a if propagate_nan else b).is_nan().select(a, chosen)


def exp2(value: Val) -> Val:
    if value.type == "double":
        clamped, shifted = _near_integer(value, 1.0)
        return _scaled_exp((clamped - (shifted - _ROUNDER)) * math.log(2), shifted)
    zero = value < -151
    clamped = (value > 129).select(129, zero.select(0, value))
    shifted = clamped + 1.5 * 2**23  # its low bits are now the nearest integer
    fraction = clamped - (shifted - 1.5 * 2**23)
    power = fraction.like(math.log(2) ** 7 / math.factorial(7))
    for order in range(6, -1, -1):  # Taylor's series: the remainder is below 2^-27
        power = power.intrinsic("fma", fraction, math.log(2) ** order / math.factorial(order))
    # Scale in two halves, so that neither factor leaves the normal range.
    biased = shifted.bits() - (0x4B400000 - 2 * 127)
    first = biased >> 1
    return zero.select(0, power * (first << 23).bits("float") * ((biased - first) << 23).bits("float"))


def exp(value: Val) -> Val:
    """Triton's float32 exp is exp2 of a rounded product, so its error grows with the argument."""
    if value.type != "double":
        return exp2(value * math.log2(math.e))
    clamped, shifted = _near_integer(value, math.log2(math.e))
    whole = shifted - _ROUNDER
    rest = whole.intrinsic("fma", -_LOG_2_TAIL, whole.intrinsic("fma", -math.log(2), clamped))
    return _scaled_exp(rest, shifted)


def _near_integer(value: Val, scale: float) -> tuple[Val, Val]:
    """The double, held to where its power is surely 0 or infinite; and _ROUNDER plus its scaled value."""
    low, high = -1080 / scale, 1025 / scale
    clamped = (value > high).select(high, (value < low).select(low, value))
    return clamped, clamped.intrinsic("fma", scale, _ROUNDER)


def _scaled_exp(rest: Val, shifted: Val) -> Val:
    """exp(rest) times 2 to the integer in `shifted`, within an ulp. libm would take a call for each lane."""
    power = rest.like(1 / math.factorial(13))
    for order in range(12, -1, -1):  # Taylor's series: the remainder is below 2^-57
        power = power.intrinsic("fma", rest, 1 / math.factorial(order))
    biased = shifted.bits() - (_ROUNDER_BITS - 2 * 1023)
    first = biased >> 1
    return power * (first << 52).bits("double") * ((biased - first) << 52).bits("double")


def divide_fast(a: Val, b: Val) -> Val:
    """div.approx multiplies by the reciprocal, which is flushed to zero for a divisor above 2^126."""
    return a / b if a.type == "double" else (abs(b) > 2.0**126).select(a * flush(a.like(1) / b), a / b)


def libm(name: str, *arguments: Val) -> Val:
    """The C library's double-precision function, lane by lane, rounded to the arguments' precision."""
    model = next(value for value in arguments if value.is_float)
    fn, lanes = model.fn, max(value.lanes for value in arguments)
    symbol = c_function(name)
    wide = [value.to("double") if value.is_float else value for value in arguments]
    if not lanes:
        return fn.declared(symbol, "double", 0, wide).to(model.type)
    results = fn.variable(fn.constant("double", 0).splat(lanes))
    with fn.loop(lanes) as lane:
        result = fn.declared(symbol, "double", 0, [x.lane(lane) if x.lanes else x for x in wide])
        results.set(results.get().with_lane(lane, result))
    return results.get().to(model.type)


def sign_bit(value: Val) -> Val:
    return value.bits() >> (BITS[value.type] - 1)
