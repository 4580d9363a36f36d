"""The operands of one instruction."""

from __future__ import annotations

import functools
import re
from dataclasses import replace

from gpuemu_ptx.syntax import constants
from gpuemu_ptx.syntax.model import Address, Group, Malformed, Operand, Register, Special, Symbol
from gpuemu_ptx.syntax.scopes import Scope
from gpuemu_ptx.syntax.tokens import NAME, Tokens, is_name

_PLAIN_NAME = re.compile(rf"(?!WARP_SZ){NAME}", re.ASCII)


def operands_of(text: str, scope: Scope, is_call: bool) -> tuple[Operand, ...]:
    """Parentheses hold a list in a call, and a constant elsewhere."""
    if "{" in text or "(" in text or ("[" in text and _comma_in_brackets(text)):
        tokens = Tokens(text)
        return tuple(tokens.listed(lambda: (_argument if is_call else _operand)(tokens, scope), ""))
    if not text or text.isspace():
        return ()
    known = scope.operands
    return tuple([known.get(piece) or _learn(piece, scope) for piece in map(str.strip, text.split(","))])


def guard_of(text: str, negated: bool, scope: Scope) -> Register:
    meaning = scope.operands.get(text) or _learn(text, scope)
    if not isinstance(meaning, Register):
        return Register(text, "pred", negated)
    return Register(meaning.name, meaning.type, True) if negated else meaning


def _comma_in_brackets(text: str) -> bool:
    return any("," in piece.partition("]")[0] for piece in text.split("[")[1:])


def _learn(text: str, scope: Scope) -> Operand:
    if _PLAIN_NAME.fullmatch(text):
        operand = scope.meaning(text)
    elif text[:1].isdigit() and len(text) < 24:
        operand = _number(text)
    else:
        tokens = Tokens(text)
        operand = _operand(tokens, scope)
        tokens.finish()
    scope.operands[text] = operand
    return operand


@functools.lru_cache(maxsize=4096)
def _number(text: str) -> Operand:
    tokens = Tokens(text)
    value = constants.constant(tokens)
    tokens.finish()
    return value


def _argument(tokens: Tokens, scope: Scope) -> Operand:
    if tokens.skip("("):
        return Group(tuple(tokens.listed(lambda: _operand(tokens, scope), ")")), "(")
    return _operand(tokens, scope)


def _operand(tokens: Tokens, scope: Scope) -> Operand:
    first = _single(tokens, scope)
    return Group((first, _single(tokens, scope)), "|") if tokens.skip("|") else first


def _names_something(word: str) -> bool:
    return is_name(word) and word != "WARP_SZ"


def _single(tokens: Tokens, scope: Scope) -> Operand:
    if _names_something(tokens.next):
        return _named(tokens, scope)
    if tokens.skip("["):
        return _address(tokens, scope)
    if tokens.skip("{"):
        return Group(tuple(tokens.listed(lambda: _operand(tokens, scope), "}")), "{")
    following = tokens.after_next
    if tokens.next in ("!", "-") and _names_something(following):
        tokens.take()
        meaning = scope.meaning(tokens.take())
        return replace(
            meaning if isinstance(meaning, Register) else Register(following, "pred"), negated=True
        )
    return constants.constant(tokens)


def _named(tokens: Tokens, scope: Scope) -> Operand:
    word = tokens.take()
    meaning = scope.operands.get(word) or scope.operands.setdefault(word, scope.meaning(word))
    if tokens.skip("["):  # an array's element
        return Group((meaning, *tokens.listed(lambda: _operand(tokens, scope), "]")), "[")
    if tokens.next not in ("+", "-"):
        return meaning
    offset = constants.integer(tokens)
    return Symbol(meaning.name, offset) if isinstance(meaning, Symbol) else _at(meaning, offset)


def _address(tokens: Tokens, scope: Scope) -> Operand:
    if not _names_something(tokens.next):
        address = Address(None, constants.integer(tokens))
    else:
        base = scope.meaning(tokens.take())
        if tokens.skip(","):
            return Group((base, *tokens.listed(lambda: _operand(tokens, scope), "]")), "[")
        address = _at(base, constants.integer(tokens) if tokens.next in ("+", "-") else 0)
    tokens.expect("]")
    tokens.skip(".unified")
    return address


def _at(base: Operand, offset: int) -> Address:
    if isinstance(base, Special):
        return Address(Symbol(base.name), offset)
    if not isinstance(base, Register | Symbol):
        raise Malformed("an address must start at a register or a variable")
    return Address(base, offset)
