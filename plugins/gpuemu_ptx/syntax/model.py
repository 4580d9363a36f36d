"""A PTX module as values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

# The bits of each type that a declaration or an instruction can name.
BITS: Mapping[str, int] = {
    "pred": 1,
    **{f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("e4m3", "e5m2"), 8),
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), 16),
    **dict.fromkeys(("f32", "tf32", "f16x2", "bf16x2", "s16x2", "u16x2"), 32),
    "f64": 64,
    "b128": 128,
}


class Malformed(ValueError):
    """The text is not PTX. The message has the line."""


class Place(NamedTuple):
    file: str
    line: int


@dataclass(frozen=True, slots=True)
class Register:
    """One that the function declares. A name that inner scopes declare again is made unique."""

    name: str
    type: str
    negated: bool = False  # !p
    selector: str = ""  # "b0" in %r1.b0, as video instructions write it


@dataclass(frozen=True, slots=True)
class Special:
    name: str  # "%tid.x"


@dataclass(frozen=True, slots=True)
class Integer:
    value: int


@dataclass(frozen=True, slots=True)
class Float:
    """`0f…` has 32 bits. `0d…` and decimals have 64."""

    bits: int
    width: int


@dataclass(frozen=True, slots=True)
class Symbol:
    """A variable, parameter, function or label. Names from inner scopes are made unique."""

    name: str
    offset: int = 0
    generic: bool = False  # generic(name), in an initialiser


@dataclass(frozen=True, slots=True)
class Address:
    base: Register | Symbol | None
    offset: int = 0


@dataclass(frozen=True, slots=True)
class Group:
    """{a, b}, (a, b), a|b, or a texture's [a, {b, c}]. A vector register is the group of its elements."""

    members: tuple[Operand, ...]
    bracket: str  # "{", "(", "|" or "["


@dataclass(frozen=True, slots=True)
class Sink:
    """The operand `_`."""


Operand = Register | Special | Integer | Float | Symbol | Address | Group | Sink


@dataclass(frozen=True, slots=True, eq=False)
class Instruction:
    opcode: str  # "ld.shared::cta.v2.f32"
    name: str  # "ld"
    modifiers: tuple[str, ...]  # ("shared::cta", "v2", "f32")
    operands: tuple[Operand, ...]
    guard: Register | None
    line: int  # of the PTX
    places: tuple[Place, ...]  # of the source, innermost inlined call first; none without .loc


@dataclass(frozen=True, slots=True)
class AddressByte:
    """`0xFF00(name)` in an initialiser: one byte of an address."""

    symbol: Symbol
    index: int


@dataclass(frozen=True, slots=True)
class Variable:
    name: str
    space: str  # "global", "const", "shared", "local", "param", "reg" (a function's parameter), "tex"
    type: str
    size: int  # in bytes; 0 for `name[]` without an initialiser
    alignment: int
    linkage: str = ""  # "extern", "visible", "weak" or "common"
    managed: bool = False
    initial: tuple[Integer | Float | Symbol | AddressByte, ...] = ()  # by element; the rest are zero


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    is_kernel: bool
    parameters: tuple[Variable, ...]
    results: tuple[Variable, ...]
    body: tuple[Instruction, ...] | None  # None if it is only declared
    labels: Mapping[str, int]  # the index in `body` that each stands before
    branch_targets: Mapping[str, tuple[str, ...]]  # the lists of labels for brx.idx
    variables: Mapping[str, Variable]  # all but registers and its own parameters, from every scope
    directives: Mapping[str, tuple[int, ...]]  # {"maxntid": (256, 1, 1), "noreturn": ()}
    line: int
    place: Place | None  # its first .loc


@dataclass(frozen=True, eq=False)
class Module:
    version: tuple[int, int]
    target: str  # "sm_90a"
    functions: Mapping[str, Function]  # a definition replaces its declaration; aliases are included
    variables: Mapping[str, Variable]
    digest: str  # of the text
    debug: bool = False  # built with -G
