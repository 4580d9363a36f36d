"""Products and sums without a rounding modifier, which ptxas may fuse."""

from tests.ptx.conformance.scalar.kernels import DEBUG, HOPPER, assembly, expressions, kernel, width

_PRODUCT = "mul.T t, %1, %2; "
_LOOP = (
    ".reg .pred p; .reg .b32 n; mov.b32 n, %%nctaid.y; L: {}; sub.u32 n, n, 1; setp.ne.u32 p, n, 0; @p bra L"
)
# A kernel has one each, because ptxas would merge their products.
_PATTERNS = {
    "sum": _PRODUCT + "add.T %0, %3, t",
    "minuend": _PRODUCT + "sub.T %0, t, %3",
    "subtrahend": _PRODUCT + "sub.T %0, %3, t",
    "moved_and_negated": _PRODUCT + "mov.B u, t; neg.T t, u; add.T %0, t, %3",
    "two_products": _PRODUCT + "mul.T u, %3, %4; sub.T %0, u, t",
    "two_sums": _PRODUCT + "add.T u, t, %3; add.T t, t, %4; xor.B %0, u, t",
    "other_use": _PRODUCT + "add.T u, t, %3; xor.B %0, u, t",
    "rounded_sum": _PRODUCT + "add.rn.T %0, t, %3",
    "rounded_product": "mul.rn.T t, %1, %2; add.T %0, t, %3",
    "flushed_sum": _PRODUCT + "add.ftz.T %0, t, %3",
    "both_flushed": "mul.ftz.T t, %1, %2; add.ftz.sat.T %0, t, %3",
    "sum_in_a_loop": _PRODUCT + "mov.B u, %3; " + _LOOP.format("add.T u, t, u") + "; mov.B %0, u",
}


def _pattern(name, type, text, unit=HOPPER):
    text = f".reg .B t, u; {text}".replace(".T", f".{type}").replace(".B", f".b{width(type)}")
    return kernel(f"fusing_{name}_{type}", [type] * 4, [assembly(text, *[type] * 5)], unit=unit)


CASES = [
    *(_pattern(name, type, text) for name, text in _PATTERNS.items() for type in ("f32", "f16x2")),
    *(
        _pattern(name, type, _PATTERNS[name])
        for name in ("minuend", "subtrahend")
        for type in ("f64", "bf16")
    ),
    _pattern("debug", "f16", _PATTERNS["sum"], DEBUG),
    *(
        kernel(
            f"fusing_operators_{type}",
            [type] * 4,
            expressions("a * b + c", "a * c - b * d", "(a - d) * d + b"),
        )
        for type in ("f16", "bf16x2", "f32")
    ),
]
