"""NVIDIA's libdevice. Transcendental functions are correctly rounded, so within its stated error."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from gpuemu_device.llvm import floats, integers
from gpuemu_device.llvm.builder import BITS, Val
from gpuemu_triton.engine.lowering import special_functions
from gpuemu_triton.engine.lowering.arithmetic import intrinsic, libm, rsqrt
from gpuemu_triton.engine.lowering.context import Lowering, Rule
from gpuemu_triton.engine.lowering.tiles import Tensor
from gpuemu_triton.engine.native import steps
from gpuemu_triton.engine.native.compute import Formula
from gpuemu_triton.ir.model import Op

_LIBM = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "erf", "erfc"),
    *("exp", "exp10", "expm1", "fdim", "fmod", "hypot", "j0", "j1", "jn", "ldexp", "lgamma", "log", "log10"),
    *("log1p", "log2", "logb", "pow", "remainder", "scalbn", "sin", "sinh", "tan", "tanh", "tgamma"),
    *("y0", "y1", "yn"),
)
_DIRECTIONS = {"rn": "rint", "rz": "trunc", "rd": "floor", "ru": "ceil"}
_INTEGERS = {"int": ("i32", True), "uint": ("i32", False), "ll": ("i64", True), "ull": ("i64", False)}


def _wide(function: Callable[..., Val]) -> Formula:
    """Computed in float64, and rounded once by the register that takes it."""
    return Formula(lambda *values: function(*(v.to("double", signed=True) for v in values)))


def _norm(*values: Val) -> Val:
    return reduce(lambda a, b: floats.libm("hypot", a, b), values)


def _sinpi(x: Val) -> Val:
    nearest = x.intrinsic("rint")
    sine = floats.libm("sin", (x - nearest) * math.pi)
    return (nearest * 0.5).intrinsic("rint").eq(nearest * 0.5).select(sine, -sine)


def _cospi(x: Val) -> Val:
    return _sinpi(x.like(0.5) - abs(x - (x * 0.5).intrinsic("rint") * 2))


def _to_integer(x: Val, direction: str, type: str, signed: bool) -> Val:
    return floats.to_integer(x.intrinsic(direction), type, signed)


def _ilogb(x: Val) -> Val:
    return x.is_nan().select(-(2**31), floats.to_integer(floats.libm("logb", x), "i32", True))


def _nextafter(x: Val, goal: Val, flushes: bool) -> Val:
    bits = x.bits()
    moved = (x < goal).eq(x > 0).select(bits + 1, bits - 1).bits(x.type)
    smallest = (
        bits.like(1 << 23 if flushes and x.type == "float" else 1).bits(x.type).intrinsic("copysign", goal)
    )
    result = x.eq(goal).select(goal, x.eq(0).select(smallest, moved))
    return (x.is_nan() | goal.is_nan()).select(math.nan, result)


def _byte_perm(low: Val, high: Val, selector: Val) -> Val:
    pool = high.to("i64") << 32 | low.to("i64")
    chosen = ((pool >> ((selector >> 4 * k & 7) * 8).to("i64") & 0xFF) << 8 * k for k in range(4))
    return reduce(operator.or_, chosen).to("i32")


def _average(a: Val, b: Val, signed: bool, bias: int) -> Val:
    return (a.to("i64", signed) + b.to("i64", signed) + bias >> 1).to("i32")


def _multiply_24(a: Val, b: Val, shift: str) -> Val:
    return (a << 8).binary(shift, "", 8) * (b << 8).binary(shift, "", 8)


def _distance(a: Val, b: Val, total: Val, sign: str) -> Val:
    return a.intrinsic(f"{sign}max", b) - a.intrinsic(f"{sign}min", b) + total


def _both(*names: str, formula: Formula) -> dict[str, Formula]:
    return dict.fromkeys(names, formula)


_reciprocal = Formula(lambda x: x.like(1) / x)
_FORMULAS: dict[str, Formula] = {
    **{name: libm(name) for name in _LIBM},
    **{
        name: intrinsic(name)
        for name in ("ceil", "copysign", "fabs", "floor", "fma", "rint", "round", "sqrt", "trunc")
    },
    **{f"fast_{name}": libm(name) for name in ("cos", "exp10", "log", "log10", "log2", "sin", "tan", "tanh")},
    **_both("abs", "llabs", formula=Formula(abs)),
    **_both("rsqrt", "frsqrt_rn", formula=_wide(rsqrt)),
    **_both("norm3d", "norm4d", formula=_wide(_norm)),
    **_both("rhypot", "rnorm3d", "rnorm4d", formula=_wide(lambda *xs: _reciprocal(_norm(*xs)))),
    **_both("isnan", "isnand", formula=Formula(Val.is_nan)),
    **_both("isinf", "isinfd", formula=Formula(lambda x: abs(x).eq(math.inf))),
    **_both("finite", "isfinited", formula=Formula(lambda x: abs(x) < math.inf)),
    **_both("signbit", "signbitd", formula=Formula(floats.sign_bit)),
    **_both("brev", "brevll", formula=intrinsic("bitreverse")),
    **_both("popc", "popcll", formula=intrinsic("ctpop")),
    **_both("clz", "clzll", formula=Formula(Val.count_zeros, ("ctlz",))),
    **_both("ffs", "ffsll", formula=Formula(lambda x: x.eq(0).select(0, x.count_zeros("cttz") + 1))),
    **_both("mulhi", "mul64hi", formula=Formula(integers.multiply_high, (True,))),
    **_both("umulhi", "umul64hi", formula=Formula(integers.multiply_high, (False,))),
    **_both("float_as_int", "float_as_uint", formula=Formula(lambda x: x.to("float").bits())),
    **_both("int_as_float", "uint_as_float", formula=Formula(Val.bits, ("float",))),
    **_both("fma_rn", "fmaf_rn", formula=intrinsic("fma")),
    **_both("frcp_rn", "drcp_rn", formula=_reciprocal),
    **_both("fsqrt_rn", "dsqrt_rn", formula=intrinsic("sqrt")),
    **{
        f"{kind}{name}_rn": Formula(getattr(operator, name))
        for kind in "fd"
        for name in ("add", "sub", "mul")
    },
    **_both("fdiv_rn", "ddiv_rn", formula=Formula(operator.truediv)),
    **{
        f"{source}2{name}_{mode}": Formula(_to_integer, (direction, *integer))
        for source in ("float", "double")
        for name, integer in _INTEGERS.items()
        for mode, direction in _DIRECTIONS.items()
    },
    **{
        f"{name}2{target}_rn": Formula(Val.to, (target, signed))
        for name, (_, signed) in _INTEGERS.items()
        for target in ("float", "double")
    },
    "double2float_rn": Formula(Val.to, ("double",)),
    "double_as_longlong": Formula(Val.bits),
    "longlong_as_double": Formula(Val.bits, ("double",)),
    "double2hiint": Formula(lambda x: x.bits() >> 32),
    "double2loint": Formula(Val.bits),
    "hiloint2double": Formula(lambda high, low: (high.to("i64") << 32 | low.to("i64")).bits("double")),
    "exp2": Formula(floats.exp2),
    "fast_exp": Formula(floats.exp),
    "fast_pow": Formula(lambda x, y: floats.exp2(y * floats.libm("log2", x))),
    "fast_fdivide": Formula(floats.divide_fast),
    "nearbyint": intrinsic("rint"),
    "llrint": Formula(_to_integer, ("rint", "i64", True)),
    "llround": Formula(_to_integer, ("round", "i64", True)),
    "powi": _wide(lambda x, n: floats.libm("pow", x, n)),
    "rcbrt": _wide(lambda x: _reciprocal(floats.libm("cbrt", x))),
    "normcdf": _wide(lambda x: floats.libm("erfc", x * -math.sqrt(0.5)) * 0.5),
    "sinpi": _wide(_sinpi),
    "cospi": _wide(_cospi),
    "saturate": Formula(lambda x: (x > 0).select((x < 1).select(x, 1), 0)),
    "ilogb": Formula(_ilogb),
    "nextafter": Formula(_nextafter, (True,)),
    "byte_perm": Formula(_byte_perm),
    **{
        f"{sign}{name}": Formula(_average, (not sign, bias))
        for sign in ("", "u")
        for bias, name in enumerate(("hadd", "rhadd"))
    },
    "mul24": Formula(_multiply_24, ("ashr",)),
    "umul24": Formula(_multiply_24, ("lshr",)),
    "sad": Formula(_distance, ("s",)),
    "usad": Formula(_distance, ("u",)),
}
# These take no notice of flush-to-zero.
_KEEP_SUBNORMALS = re.compile(r"log(2|10|b)?|exp(10)?|erfinv|rhypot|copysign|\w+_as_\w+")
_DIRECTED = re.compile(
    r"(?:[fd](add|sub|mul|div|rcp|sqrt)|(fma)f?|(u?int|u?ll|double)2(?:float|double))_r([zdu])"
)


def _sized(*values: Any) -> Val:
    """Bring an integer result to its register's width."""
    *elements, formula, lane = values
    result: Val = formula(*elements)
    return result if result.is_float or BITS[result.type] == BITS[lane] else result.to(lane)


def _name(symbol: str) -> str:
    """The symbol as the tables spell it: without its prefix, and without the f that marks float32."""
    name = symbol.removeprefix("__nv_") if symbol.startswith("__nv_") else ""
    return name if name in _FORMULAS else name.removesuffix("f")


def is_known(symbol: str) -> bool:
    name = _name(symbol)
    return name in _FORMULAS or name in special_functions.FUNCTIONS or _DIRECTED.fullmatch(name) is not None


def _call(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    symbol = op.attributes["symbol"]
    if not is_known(symbol):
        raise lowering.refuse(f"the external function {symbol}")
    name, operands = _name(symbol), lowering.operands(op)
    keeps = _KEEP_SUBNORMALS.fullmatch(name) or name == (
        "pow" if lowering.program.triton >= (3, 9) else "fdim"
    )
    if keeps or not lowering.program.flushes:
        return [_computed(lowering, op, name, operands)]
    return [_flushed(lowering, _computed(lowering, op, name, [_flushed(lowering, x) for x in operands]))]


def _flushed(lowering: Lowering, tensor: Tensor) -> Tensor:
    """Triton builds libdevice with flush-to-zero, unless `enable_reflect_ftz` is off."""
    return lowering.apply(Formula(floats.flush), [tensor], "float") if tensor.data.lane == "float" else tensor


def _computed(lowering: Lowering, op: Op, name: str, operands: Sequence[Tensor]) -> Tensor:
    lane = lowering.lane(op.result.type)
    if name == "nextafter" and not lowering.program.flushes:
        return lowering.apply(Formula(_nextafter, (False,)), operands, lane)
    if name in _FORMULAS:
        return lowering.apply(Formula(_sized, (_FORMULAS[name], lane)), operands, lane)
    if found := _DIRECTED.fullmatch(name):
        modulus = 1 << op.operands[0].type.bits if name.startswith("u") else None
        function = special_functions.directed(
            found[1] or found[2] or "convert", found[4], lane == "double", modulus
        )
        return _in_python(lowering, op, function, operands)
    return _in_python(lowering, op, special_functions.FUNCTIONS[name], operands)


def _in_python(
    lowering: Lowering, op: Op, function: Callable[..., float], operands: Sequence[Tensor]
) -> Tensor:
    tiles = [operand.data for operand in operands]
    result = lowering.asm.new(lowering.lane(op.result.type), max((tile.shape for tile in tiles), key=len))

    def handler(call: Any) -> None:
        with np.errstate(all="ignore"):
            call.array(result)[...] = np.frompyfunc(function, len(tiles), 1)(*map(call.array, tiles))

    lowering.asm.emit(steps.call(), reads=tiles, writes=[result], handler=handler)
    return Tensor(result, lowering.joint_taint(operands))


RULES: dict[str, Rule] = {"tt.extern_elementwise": _call}
