"""CUDA's math library and intrinsics, and plain C++, as nvcc compiles them.

A function has a bound only if it uses an approximate instruction. The bound is then the error that CUDA's
programming guide states for it.
"""

from tests.ptx.conformance.harness import Bound
from tests.ptx.conformance.scalar.kernels import DEBUG, FAST_MATH, HOPPER, TURING, expressions, kernel, spell

# Each function's operands, and its error in ulps as float32 and as float64; None where it is exact.
_WIDE, _UNIT, _POSITIVE = (-20, 20), (-1, 1), (0, 50)
_FUNCTIONS = {
    "exp": ([(-110, 90)], 2, None),
    "exp2": ([(-155, 130)], 2, None),
    "exp10": ([(-46, 40)], 2, None),
    "expm1": ([_WIDE], 1, None),
    "log": ([_POSITIVE], None, 1),
    "log2": ([_POSITIVE], None, 1),
    "log10": ([_POSITIVE], None, 1),
    "log1p": ([(-1, 3)], None, 1),
    "pow": ([_POSITIVE, _WIDE], 4, None),
    "sin": ([_WIDE], None, None),
    "cos": ([_WIDE], None, None),
    "tan": ([_WIDE], 4, 2),
    "sinpi": ([_WIDE], None, None),
    "asin": ([_UNIT], 2, 2),
    "acos": ([_UNIT], 2, 2),
    "atan": ([_WIDE], 2, 2),
    "atan2": ([_WIDE, _WIDE], None, None),
    "sinh": ([_WIDE], 3, None),
    "cosh": ([_WIDE], 2, 1),
    "tanh": ([(-5, 5)], 2, 1),
    "asinh": ([_WIDE], 3, 3),
    "erf": ([(-4, 4)], 2, 2),
    "erfc": ([(-4, 10)], 4, 5),
    "erfinv": ([_UNIT], 2, 5),
    "normcdf": ([(-10, 5)], 5, 5),
    "lgamma": ([_POSITIVE], 6, 4),
    "tgamma": ([(0, 30)], 5, 10),
    "cbrt": ([_WIDE], 1, 1),
    "rsqrt": ([_POSITIVE], 2, 1),
    "hypot": ([_WIDE, _WIDE], None, 2),
}


def _math():
    for name, (ranges, *errors) in _FUNCTIONS.items():
        for type, suffix, ulps in zip(("f32", "f64"), ("f", ""), errors, strict=True):
            steps = expressions(f"{name}{suffix}({', '.join('ab'[: len(ranges)])})")
            if ulps is None:  # these also get the huge arguments, which take other paths
                yield kernel(name + suffix, [type] * len(ranges), steps)
            else:
                kinds = [(type, *each) for each in ranges]
                yield kernel(name + suffix, kinds, steps, bound=Bound(ulps), out_type=type)
    for type, f in (("f32", "f"), ("f64", "")):
        whole = spell(f"{{floor,ceil,trunc,rint,round,lround,llrint,logb,ilogb}}{f}(a)")
        yield kernel(f"whole_{type}", [type], expressions(*whole))
        pairs = [f"{name}{f}(a, b)" for name in ("fmod", "remainder", "nextafter", "fdim")]
        yield kernel(f"remainders_{type}", [type, type], expressions(*pairs))
        parts = (
            f"ldexp{f}(a, (s32)b)",
            f"[=] {{ int e; return frexp{f}(a, &e) + e; }}()",
            "isnan(a) + 2 * isinf(a)",
        )
        yield kernel(f"parts_{type}", [type, "offset"], expressions(*parts))
    rounded = spell("__{fadd,fmul,fdiv}_{rd,ru}(a; b)")
    yield kernel(
        "directed", "f32 f32", expressions(*(each.replace(";", ",") for each in rounded), "__frsqrt_rn(a)")
    )
    fast = expressions("1 / (1 + expf(-a))", "sqrtf(b) / b", "tanhf(a)", "logf(b) + 10")
    kinds = [("f32", -4, 4), ("f32", 0.5, 50)]
    yield kernel("fast_math", kinds, fast, bound=Bound(relative=2**-11), out_type="f32", unit=FAST_MATH)


def _calls(pattern, arguments):
    return [f"{name}({arguments})" for name in spell(pattern)]


def _halves():
    for unit, tag in ((HOPPER, ""), (TURING, "_sm_75")):
        for type, two in (("f16", ""), ("bf16", ""), ("f16x2", "2"), ("bf16x2", "2")):
            texts = _calls(f"__h{{add,sub,mul,max,min}}{two}", "a, b")
            texts += _calls(f"__hfma{two}", "a, b, c") if unit is HOPPER or type[0] == "f" else []
            texts += _calls(f"__h{{neg,abs}}{two}", "a") + _calls(f"__h{{lt,neu}}{two}", "a, b")
            texts += _calls(f"h{two}{{floor,rint}}", "a")
            yield kernel(f"intrinsics_{type}{tag}", [type] * 3, expressions(*texts), unit=unit)
        texts = _calls("__float2{half,bfloat16}_{rn,rz,rd,ru}", "a") + _calls(
            "__floats2{half2,bfloat162}_rn", "a, b"
        )
        texts += _calls("__nv_fp8_{e4m3,e5m2}", "a") + _calls("__nv_fp8x2_{e4m3,e5m2}", "make_float2(a, b)")
        texts += [f"float(as<__nv_fp8_{each}>(A))" for each in ("e4m3", "e5m2")]
        yield kernel(f"narrowing{tag}", "f32 f32", expressions(*texts), unit=unit)
    for type in ("f16", "bf16"):
        texts = [*_calls("h{exp,log,sqrt,rsqrt,rcp}", "a"), "a / b"]
        yield kernel(
            f"functions_{type}", [type, type], expressions(*texts), bound=Bound(ulps=1), out_type=type
        )


def _integers():
    for unit, tag in ((HOPPER, ""), (TURING, "_sm_75")):
        for count, kind in ((2, "i16x2"), (4, "i8x4")):
            names = "{add,addss,addus,sub,subss,subus,avgs,avgu,haddu,absdiffs,absdiffu,sads,sadu,maxs,minu}"
            texts = _calls(f"__v{names}{count}", "a, b") + _calls(f"__v{{abs,absss,neg,negss}}{count}", "a")
            texts += _calls(f"__v{{cmp,set}}{{eq,ne,lts,geu}}{count}", "a, b")
            yield kernel(f"simd_{count}{tag}", [kind, kind], expressions(*texts), unit=unit)
    texts = _calls("__vi{max3,addmin}_{s32,s16x2}{,_relu}", "a, b, c") + _calls("__vimin3_u16x2", "a, b, c")
    yield kernel("dynamic_programming", "i32 i32 i32", expressions(*texts))
    texts = _calls("__{hadd,rhadd,uhadd,mulhi,umul24}", "a, b") + _calls("__{ffs,clz,brev}", "a")
    texts += _calls("__{byte_perm,funnelshift_l,funnelshift_rc,usad}", "a, b, c")
    yield kernel("integer_intrinsics", "i32 i32 i32", expressions(*texts))
    x, y = "((u128)a << 64 | b)", "((u128)(c >> (d & 63)) << 64 | d | 1)"
    wide = [f"{x} {sign} {y}" for sign in "+-*/%"] + [f"(s128){x} / (s128){y}", f"(s128){x} >> (c & 127)"]
    texts = [f"[](u128 v) {{ return u64(v >> 64) * 3 + u64(v); }}({each})" for each in wide]
    yield kernel("int128", "i64 i64 i64 i64", expressions(*texts, f"(double){x}", f"(float)(s128){x}"))
    for unit, tag in ((HOPPER, ""), (DEBUG, "_debug")):
        texts = (
            "a / 7",
            "(s32)a % 10",
            "(s64)A / 1000003",
            "(char)a * (short)b",
            "a << (b & 31) | a >> (-b & 31)",
        )
        yield kernel(f"plain_integers{tag}", "i32 i32", expressions(*texts, "a < b ? a - b : ~b"), unit=unit)
        texts = (
            "a / b",
            "sqrtf(a)",
            "(int)a",
            "(unsigned char)fminf(fabsf(a), 255)",
            "sinf(a)",
            "(float)(s64)bits(a)",
        )
        yield kernel(f"plain_floats{tag}", "f32 f32", expressions(*texts), unit=unit)


CASES = [*_math(), *_halves(), *_integers()]
