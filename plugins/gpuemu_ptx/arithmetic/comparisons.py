"""Comparing, and choosing by the result."""

from __future__ import annotations

from collections.abc import Callable

from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.arithmetic.bitwise import LOGIC
from gpuemu_ptx.arithmetic.forms import Family, Form, Operation, is_signed, join, llvm_type, require, split
from gpuemu_ptx.arithmetic.reals import F16, F32, FLOAT_TYPES, HALF_TYPES, format_of
from gpuemu_ptx.syntax.model import BITS

_INTEGERS = frozenset(f"{kind}{bits}" for kind in "bus" for bits in (16, 32, 64))
_SELECTABLE = _INTEGERS | {"f32", "f64"}
_ORDERS = ("lt", "le", "gt", "ge")
# PTX's name for each test, and LLVM's.
_EQUALITY = {"eq": "eq", "ne": "ne"}
SIGNED_TESTS = _EQUALITY | {name: f"s{name}" for name in _ORDERS}
_UNSIGNED_TESTS = {
    **_EQUALITY,
    **{name: f"u{name}" for name in _ORDERS},
    "lo": "ult",
    "ls": "ule",
    "hi": "ugt",
    "hs": "uge",
}
_FLOAT_TESTS = {
    **{name: f"o{name}" for name in SIGNED_TESTS},
    **{f"{name}u": f"u{name}" for name in SIGNED_TESTS},
    "num": "ord",
    "nan": "uno",
}


def _test(form: Form, type: str) -> Callable[[Val, Val], list[Val]]:
    """The outcome for each element."""
    if type not in FLOAT_TYPES:
        tests = _EQUALITY if type[0] == "b" else SIGNED_TESTS if is_signed(type) else _UNSIGNED_TESTS
        opcode = f"icmp {tests[form.choice(tests)]}"
        return lambda a, b: [a.binary(opcode, "", b)]
    format, opcode = format_of(type), f"fcmp {_FLOAT_TESTS[form.choice(_FLOAT_TESTS)]}"
    flushes, count = format in (F16, F32) and form.has("ftz"), BITS[type] // format.bits
    return lambda a, b: [
        format.value(x, flushes).binary("", opcode, format.value(y, flushes))
        for x, y in zip(split(a, count), split(b, count), strict=True)
    ]


def _combination(form: Form, type: str) -> tuple[tuple[str, ...], Callable[..., Val]]:
    """The sources, and how an outcome is combined with the predicate that may be the last of them."""
    name = form.choice(LOGIC, "")
    return ((type, type, "pred"), LOGIC[name]) if name else ((type, type), lambda outcome: outcome)


def _set_predicate(form: Form) -> Operation:
    type = form.choice(_INTEGERS | FLOAT_TYPES)
    test, (sources, combine) = _test(form, type), _combination(form, type)

    def compute(a: Val, b: Val, *other: Val) -> tuple[Val, ...]:
        outcomes = test(a, b)
        first, second = outcomes if len(outcomes) == 2 else (outcomes[0], ~outcomes[0])
        return combine(first, *other), combine(second, *other)

    return Operation(sources, ("pred", "pred"), compute)


def _set(form: Form) -> Operation:
    result = form.choice({"u16", "s16", "u32", "s32", "f32", *HALF_TYPES})
    type = form.choice(_INTEGERS | FLOAT_TYPES)
    require(BITS[result] == 32 and result != "f32" if type.endswith("x2") else not result.endswith("x2"))
    test, (sources, combine) = _test(form, type), _combination(form, type)
    element = "i16" if type.endswith("x2") else llvm_type(result)
    true = format_of(result).one if result in FLOAT_TYPES else -1

    def compute(a: Val, b: Val, *other: Val) -> Val:
        return join([combine(each, *other).select(a.fn.constant(element, true), 0) for each in test(a, b)])

    return Operation(sources, (result,), compute)


def _select(form: Form) -> Operation:
    type = form.choice(_SELECTABLE)
    return Operation((type, type, "pred"), (type,), lambda a, b, test: test.select(a, b))


def _select_by_sign(form: Form) -> Operation:
    type, tested = form.choice(_SELECTABLE), form.choice(("s32", "f32"))
    flushes = tested == "f32" and form.has("ftz")

    def compute(a: Val, b: Val, c: Val) -> Val:
        return ((F32.value(c, flushes) if tested == "f32" else c) >= 0).select(a, b)

    return Operation((type, type, tested), (type,), compute)


FAMILIES: dict[str, Family] = {"setp": _set_predicate, "set": _set, "selp": _select, "slct": _select_by_sign}
