"""Literals and constant expressions, which follow C's rules on 64 bits."""

from __future__ import annotations

import operator
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from gpuemu_ptx.syntax.model import Float, Integer, Malformed
from gpuemu_ptx.syntax.tokens import Tokens

_INTEGER = re.compile(r"(?:0[xX]([\da-fA-F]{1,64})|0[bB]([01]{1,64})|(0[0-7]{0,64})|([1-9]\d{0,63}))(U?)")
_EXACT_FLOAT = re.compile(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}")
_DECIMAL = re.compile(r"(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?")
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %")
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}
_TESTS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
    "&&": lambda a, b: a and b,
    "||": lambda a, b: a or b,
}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_BITWISE: dict[str, Callable[[int, int], int]] = {"&": operator.and_, "|": operator.or_, "^": operator.xor}


class _Whole(NamedTuple):
    value: int
    unsigned: bool


_Value = _Whole | Float


def constant(tokens: Tokens) -> Integer | Float:
    value = _conditional(tokens)
    return value if isinstance(value, Float) else Integer(value.value)


def integer(tokens: Tokens) -> int:
    return _as_whole(_conditional(tokens)).value


def count(tokens: Tokens) -> int:
    """One literal, where a `>` or a directive may follow."""
    return _as_whole(_literal(tokens)).value


def number_of(literal: Float) -> float:
    raw = literal.bits.to_bytes(literal.width // 8, "little")
    return float(struct.unpack("<f" if literal.width == 32 else "<d", raw)[0])


def _conditional(tokens: Tokens) -> _Value:
    value = _binary(tokens, 0)
    if not tokens.skip("?"):
        return value
    chosen = tokens.nested(lambda: _conditional(tokens))
    tokens.expect(":")
    otherwise = tokens.nested(lambda: _conditional(tokens))
    return chosen if _as_whole(value).value else otherwise


def _binary(tokens: Tokens, lowest: int) -> _Value:
    value = _unary(tokens)
    while (level := _PRECEDENCE.get(tokens.next, -1)) >= lowest:
        sign = tokens.take()
        right = tokens.nested(lambda: _binary(tokens, level + 1))
        try:
            if isinstance(value, Float) or isinstance(right, Float):
                value = _on_floats(sign, _as_double(value), _as_double(right))
            else:
                value = _on_integers(sign, value, right)
        except ZeroDivisionError:
            raise Malformed("a constant is divided by zero") from None
    return value


def _unary(tokens: Tokens) -> _Value:
    if tokens.next not in ("-", "+", "!", "~", "("):
        return _literal(tokens)
    sign = tokens.take()
    if sign == "(":
        if tokens.next not in (".s64", ".u64"):
            value = tokens.nested(lambda: _conditional(tokens))
            tokens.expect(")")
            return value
        sign = tokens.take()
        tokens.expect(")")
    value = tokens.nested(lambda: _unary(tokens))
    if sign == "+":
        return value
    if sign == "-" and isinstance(value, Float):
        return Float(value.bits ^ 1 << value.width - 1, value.width)
    number, unsigned = _as_whole(value)
    if sign == "-":
        return _wrapped(-number, unsigned)
    if sign == "!":
        return _Whole(int(not number), False)
    return _wrapped(~number, True) if sign == "~" else _wrapped(number, sign == ".u64")


def _literal(tokens: Tokens) -> _Value:
    word = tokens.next
    value: _Value
    if found := _INTEGER.fullmatch(word):
        digits, base = next((found[i], base) for i, base in enumerate((16, 2, 8, 10), 1) if found[i])
        number = int(digits, base)
        if number >> 64:
            raise Malformed(f"{word} does not fit in 64 bits")
        value = _Whole(number, bool(found[5] or number >> 63))
    elif _EXACT_FLOAT.fullmatch(word):
        value = Float(int(word[2:], 16), 4 * (len(word) - 2))
    elif _DECIMAL.fullmatch(word) and not word.isdigit():
        value = _double(float(word))
    elif word == "WARP_SZ":
        value = _Whole(32, False)
    else:
        raise tokens.unexpected("a number")
    tokens.take()
    return value


def _on_integers(sign: str, left: _Whole, right: _Whole) -> _Whole:
    if sign in ("<<", ">>"):
        by = min(right.value % 2**32, 64)
        return _wrapped(left.value << by if sign == "<<" else left.value >> by, left.unsigned)
    unsigned = left.unsigned or right.unsigned
    a, b = (_wrapped(side.value, unsigned or sign == "%").value for side in (left, right))
    if sign in _TESTS:
        return _Whole(int(bool(_TESTS[sign](a, b))), False)
    if sign == "/":
        return _wrapped(abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1), unsigned)
    return _wrapped(a % b if sign == "%" else (_ARITHMETIC | _BITWISE)[sign](a, b), unsigned)


def _on_floats(sign: str, a: float, b: float) -> _Value:
    if sign in _TESTS:
        return _Whole(int(bool(_TESTS[sign](a, b))), False)
    if sign != "/" and sign not in _ARITHMETIC:
        raise Malformed(f"{sign} needs integers")
    return _double(a / b if sign == "/" else _ARITHMETIC[sign](a, b))


def _wrapped(number: int, unsigned: bool) -> _Whole:
    return _Whole(number % 2**64 if unsigned else (number + 2**63) % 2**64 - 2**63, unsigned)


def _as_whole(value: _Value) -> _Whole:
    if isinstance(value, Float):
        raise Malformed("expected an integer, not a float")
    return value


def _as_double(value: _Value) -> float:
    return number_of(value) if isinstance(value, Float) else float(value.value)


def _double(number: float) -> Float:
    return Float(int.from_bytes(struct.pack("<d", number), "little"), 64)
