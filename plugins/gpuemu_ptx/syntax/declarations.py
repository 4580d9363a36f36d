"""Variables, registers and parameters, with their initialisers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gpuemu_ptx.syntax import constants
from gpuemu_ptx.syntax.model import BITS, AddressByte, Float, Integer, Malformed, Symbol, Variable
from gpuemu_ptx.syntax.tokens import MAX_DEPTH, Tokens, is_name

LINKAGES = (".extern", ".visible", ".weak", ".common")
# Short rows of an initialiser are filled with zeros, and `name<n>` declares n variables: both cost memory.
MAX_IMPLIED = 4096

_SPACES = (".reg", ".global", ".const", ".shared", ".local", ".param", ".tex")
_OPAQUE = ("texref", "samplerref", "surfref")
_ZERO = Integer(0)
_BYTES = {str(value): Integer(value) for value in range(256)}
_MASKS = {0xFF << 8 * index: index for index in range(8)}

_Element = Integer | Float | Symbol | AddressByte


class Declared(NamedTuple):
    variable: Variable
    lanes: int  # 4 for .v4
    copies: int | None  # 20 in %r<20>

    def variables(self) -> list[Variable]:
        if self.copies is None:
            return [self.variable]
        if self.copies > MAX_IMPLIED:
            raise Malformed(
                f"{self.variable.name}<{self.copies}> is over the limit of {MAX_IMPLIED} variables"
            )
        return [replace(self.variable, name=f"{self.variable.name}{index}") for index in range(self.copies)]


class _Kind(NamedTuple):
    space: str
    type: str
    lanes: int
    alignment: int
    linkage: str
    managed: bool


def declaration(text: str, rename: Callable[[str], str] = str) -> list[Declared]:
    """A statement without its semicolon. `rename` gives the unique name of one in an initialiser."""
    tokens = Tokens(text)
    kind = _kind(tokens)
    declared = tokens.listed(lambda: _declarator(tokens, kind, rename), "")
    if not declared:
        raise tokens.unexpected("a name")
    return declared


def parameters(tokens: Tokens) -> list[Declared]:
    """A list in parentheses, if one is next."""
    return tokens.listed(lambda: _declarator(tokens, _kind(tokens), str), ")") if tokens.skip("(") else []


def attributes(tokens: Tokens) -> list[str]:
    """The words inside the parentheses after `.attribute`."""
    tokens.expect("(")
    words, depth = [], 1
    while depth:
        words.append(tokens.take())
        depth += {"(": 1, ")": -1}.get(words[-1], 0)
    return words


def _kind(tokens: Tokens) -> _Kind:
    space, type, linkage, lanes, alignment = "", "", "", 1, 0
    managed = points = False
    while tokens.next.startswith("."):
        word = tokens.take()
        if word == ".align":
            stated = constants.count(tokens)
            if stated.bit_count() != 1:
                raise Malformed(f"the alignment {stated} is not a power of two")
            alignment = alignment if points else stated  # after .ptr it is the target's
        elif word in LINKAGES:
            linkage = word[1:]
        elif word.partition("::")[0] in _SPACES and (points or not space):
            space = space or word[1:].partition("::")[0]
        elif word in (".v2", ".v4", ".v8"):
            lanes = int(word[2])
        elif word == ".ptr":
            points = True
        elif word == ".attribute":
            managed = ".managed" in attributes(tokens) or managed
        elif not type and (word[1:] in BITS or word[1:] in _OPAQUE):
            type = word[1:]
        else:
            raise Malformed(f"{word[:40]} does not belong in a declaration")
    if not space or not type:
        raise tokens.unexpected("a type" if space else "a state space")
    return _Kind(
        "tex" if type in _OPAQUE and space == "global" else space, type, lanes, alignment, linkage, managed
    )


def _declarator(tokens: Tokens, kind: _Kind, rename: Callable[[str], str]) -> Declared:
    name, copies, shape = tokens.name(), None, []
    if tokens.skip("<"):
        copies = constants.count(tokens)
        tokens.expect(">")
    while tokens.skip("["):
        shape.append(0 if tokens.next == "]" else constants.integer(tokens))
        tokens.expect("]")
    if len(shape) > MAX_DEPTH or min(shape, default=0) < 0 or 0 in shape[1:]:
        raise Malformed(f"{name} has impossible dimensions")
    shape += [kind.lanes] * (kind.lanes > 1)
    initial: list[_Element] = []
    if tokens.skip("="):
        if kind.type in _OPAQUE:
            while tokens.take() != "}":  # a sampler's settings
                pass
        else:
            _initialise(tokens, shape, rename, initial)
    elements = math.prod(shape)
    if initial and not elements:
        row = math.prod(shape[1:])
        elements = -(-len(initial) // row) * row
    if len(initial) > elements:
        raise Malformed(f"{name} has {elements} elements and {len(initial)} initial values")
    size = -(-BITS.get(kind.type, 64) // 8)
    alignment = kind.alignment or size * kind.lanes
    variable = Variable(
        name, kind.space, kind.type, size * elements, alignment, kind.linkage, kind.managed, tuple(initial)
    )
    return Declared(variable, kind.lanes, copies)


def _initialise(
    tokens: Tokens, shape: list[int], rename: Callable[[str], str], values: list[_Element]
) -> None:
    if not tokens.skip("{"):
        values.append(_element(tokens, rename))
        return
    start, row = len(values), math.prod(shape[1:])
    while tokens.next != "}":
        if tokens.next in _BYTES and tokens.after_next == ",":  # nearly all of a large table
            values.append(_BYTES[tokens.take()])
        else:
            if tokens.next == "{":
                missing = (start - len(values)) % row
                if missing > MAX_IMPLIED:
                    raise Malformed(f"a row of an initialiser leaves out more than {MAX_IMPLIED} values")
                values.extend([_ZERO] * missing)
            tokens.nested(lambda: _initialise(tokens, shape[1:], rename, values))
        if not tokens.skip(","):
            break
    tokens.expect("}")


def _element(tokens: Tokens, rename: Callable[[str], str]) -> _Element:
    if tokens.next[:1] == "0" and tokens.after_next == "(":
        index = _MASKS.get(constants.count(tokens))
        tokens.expect("(")
        whole = tokens.nested(lambda: _element(tokens, rename))
        tokens.expect(")")
        if index is None or not isinstance(whole, Symbol | Integer):
            raise Malformed("a mask must pick one byte of an address or an integer")
        return (
            AddressByte(whole, index)
            if isinstance(whole, Symbol)
            else Integer(whole.value >> 8 * index & 255)
        )
    if not is_name(tokens.next) or tokens.next == "WARP_SZ":
        return constants.constant(tokens)
    name = tokens.take()
    generic = name == "generic" and tokens.skip("(")
    if generic:
        name = tokens.name()
        tokens.expect(")")
    return Symbol(rename(name), constants.integer(tokens) if tokens.next in ("+", "-") else 0, generic)
