"""The video instructions, which work on bytes, half words or words that selectors pick from registers."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable

from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.arithmetic.bitwise import limiter
from gpuemu_ptx.arithmetic.comparisons import SIGNED_TESTS
from gpuemu_ptx.arithmetic.conversions import saturate
from gpuemu_ptx.arithmetic.forms import Family, Form, Operation, is_signed, join, require, split

_WORDS = ("u32", "s32")
_PARTS = {"b": 4, "h": 2}
# All work on operands that are extended to 64 bits.
_FUNCTIONS: dict[str, Callable[[Val, Val], Val]] = {
    "add": operator.add,
    "sub": operator.sub,
    "absdiff": lambda a, b: abs(a - b),
    "min": lambda a, b: a.intrinsic("smin", b),
    "max": lambda a, b: a.intrinsic("smax", b),
    "avrg": lambda a, b: (a + b + (a + b >= 0).to("i64")).binary("ashr", "", 1),
}


def _signature(form: Form, name: str) -> tuple[str, str, str, Callable[[Val, Val], Val]]:
    """The types of the result and of the two sources, and the function."""
    result = "u32" if name == "set" else form.choice(_WORDS)
    left, right = form.choice(_WORDS), form.choice(_WORDS)
    if name == "set":
        opcode = f"icmp {SIGNED_TESTS[form.choice(SIGNED_TESTS)]}"
        return result, left, right, lambda a, b: a.binary(opcode, "", b).to("i64")
    if name in ("shl", "shr"):
        require(right == "u32")
        limit, opcode = limiter(form), "shl" if name == "shl" else "ashr"
        return result, left, right, lambda a, b: a.binary(opcode, "", limit(b))
    return result, left, right, _FUNCTIONS[name]


def _part(word: Val, selector: str, type: str) -> Val:
    picked = split(word, _PARTS[selector[0]])[int(selector[1])] if selector else word
    return picked.to("i64", is_signed(type))


def _scalar(form: Form) -> Operation:
    """A GPU does not do what the manual says for `.min`, `.max` and most uses of `.sat`, so they are unknown."""
    result, left, right, function = _signature(form, form.name[1:])
    require(len(form.selectors) >= 3 and not any(form.selectors[3:]))
    require(all(re.fullmatch("|b[0-3]|h[01]", each) for each in form.selectors))
    into, from_a, from_b = form.selectors[:3]
    accumulates = not into and form.has("add")
    saturates = not into and not accumulates and result == left == right == "s32" and form.has("sat")

    def compute(a: Val, b: Val, *c: Val) -> Val:
        value = function(_part(a, from_a, left), _part(b, from_b, right))
        if into:
            parts = split(c[0], _PARTS[into[0]])
            parts[int(into[1])] = value.to(parts[0].type)
            return join(parts)
        word = (saturate(value, "s64", result) if saturates else value).to("i32")
        return word + c[0] if accumulates else word

    return Operation((left, right, result) if accumulates or into else (left, right), (result,), compute)


def _lanes(selector: str, count: int, default: range, limit: int) -> list[int]:
    """The indexes that a selector such as `b3210` lists, lowest lane first."""
    if not selector:
        return list(default)
    require(re.fullmatch(f"{'b' if count == 4 else 'h'}[0-{limit - 1}]{{1,{count}}}", selector))
    return [int(digit) for digit in reversed(selector[1:])]


def _packed(form: Form) -> Operation:
    result, left, right, function = _signature(form, form.name[1:-1])
    count, accumulates = int(form.name[-1]), form.has("add")
    saturates = not accumulates and not form.name.startswith("vset") and form.has("sat")
    require(len(form.selectors) == 4 and not form.selectors[3])
    written = _lanes(form.selectors[0], count, range(count), count)
    from_a = _lanes(form.selectors[1], count, range(count), 2 * count)
    from_b = _lanes(form.selectors[2], count, range(count, 2 * count), 2 * count)
    require(len(from_a) == len(from_b) == count)

    def compute(a: Val, b: Val, c: Val) -> Val:
        pool, parts = split(a, count) + split(b, count), split(c, count)
        for lane in written:
            x, y = (
                pool[from_a[lane]].to("i64", is_signed(left)),
                pool[from_b[lane]].to("i64", is_signed(right)),
            )
            value = (
                saturate(function(x, y), "s64", f"{result[0]}{32 // count}") if saturates else function(x, y)
            )
            if accumulates:
                c += value.to("i32")
            else:
                parts[lane] = value.to(parts[lane].type)
        return c if accumulates else join(parts)

    return Operation((left, right, result), (result,), compute)


FAMILIES: dict[str, Family] = {
    **{f"v{name}": _scalar for name in ("add", "sub", "absdiff", "min", "max", "set", "shl", "shr")},
    **{f"v{name}{count}": _packed for name in (*_FUNCTIONS, "set") for count in (2, 4)},
}
