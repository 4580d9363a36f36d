"""Carrying out the statements of inline PTX. Anything not known here is refused by name."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuemu_device.llvm import floats
from gpuemu_device.llvm.builder import BITS, Val
from gpuemu_ptx.arithmetic.reals import FLOAT_TYPES
from gpuemu_ptx.arithmetic.table import operation_of
from gpuemu_ptx.syntax.model import BITS as PTX_BITS
from gpuemu_ptx.syntax.model import Group, Malformed, Operand, Register
from gpuemu_ptx.syntax.parser import parse_statements
from gpuemu_triton.engine.ptx.conversions import convert
from gpuemu_triton.engine.ptx.registers import Contents, Refused, Registers, integer, layout_of

# These order, delay or hint, and one program at a time needs none of that.
_WITHOUT_EFFECT = ("griddepcontrol.", "fence.", "membar.", "bar.sync.", "prefetch.", "nanosleep.")
_MODIFIERS = frozenset({"approx", "ftz", "rn", "full", "NaN"})
_TESTS: dict[str, Callable[..., Val]] = {
    "eq": Val.eq,
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
}

_FLOAT: dict[str, Callable[..., Val]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **dict.fromkeys(
        ("fma", "mad"), lambda a, b, c: a.to("double").intrinsic("fma", b.to("double"), c.to("double"))
    ),
    **{name: lambda x, name=name: floats.libm(name, x) for name in ("tanh", "sin", "cos")},
    "copysign": lambda sign, size: size.intrinsic("copysign", sign),
    "div": operator.truediv,
    "ex2": floats.exp2,
    "lg2": lambda x: floats.libm("log2", x),
    "rcp": lambda x: x.like(1) / x,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: x.like(1) / x.intrinsic("sqrt"),
}


class Statement(NamedTuple):
    """Equal snippets share their machine code, so this compares by value, as an Instruction does not."""

    opcode: str
    operands: tuple[Operand, ...]
    guard: Register | None


def statements_of(text: str) -> tuple[Statement, ...]:
    """Those that do something."""
    try:
        instructions = parse_statements(text)
    except Malformed as problem:
        raise Refused(f"what is not PTX ({problem})") from None
    return tuple(
        Statement(each.opcode, each.operands, each.guard)
        for each in instructions
        if not f"{each.opcode}.".startswith(_WITHOUT_EFFECT)
    )


def execute(registers: Registers, statement: Statement) -> None:
    opcode, operands, guard = statement
    only_if = None
    if guard:
        holds = registers.read(Register(guard.name, guard.type), "pred")
        only_if = ~holds if guard.negated else holds
    try:
        target, *sources = operands
        if opcode.startswith("mov."):
            results = _move(registers, opcode[4:], len(_members(target)), *sources)
        else:
            results = [_compute(registers, opcode, sources)]
        for member, result in zip(_members(target), results, strict=True):
            registers.write(member, result, only_if)
    except (TypeError, ValueError, KeyError):  # the wrong number or kind of parts
        raise Refused(f"{opcode} with these operands") from None


def _members(operand: Operand) -> Sequence[Operand]:
    return operand.members if isinstance(operand, Group) and operand.bracket == "{" else [operand]


def _move(registers: Registers, type: str, targets: int, source: Operand) -> list[Contents]:
    """Copies a register, packs several into one, or unpacks one into several."""
    members, element = _members(source), layout_of(type)[0]
    if targets == len(members) == 1:
        return [registers.contents(members[0], element)]
    piece = f"i{BITS[element] // max(targets, len(members))}"
    if targets > 1:
        whole = registers.contents(source, element)
        if len(whole.parts) == targets and whole.element in ("f16", "bf16"):
            return [Contents(whole.element, (part,)) for part in whole.parts]
        return [integer(part) for part in registers.elements(source, piece, targets)]
    kinds = {registers.contents(member, piece).element for member in members}
    piece = kinds.pop() if piece == "i16" and kinds in ({"f16"}, {"bf16"}) else piece
    return [Contents(piece, tuple(registers.elements(member, piece, 1)[0] for member in members))]


def _compute(registers: Registers, opcode: str, sources: Sequence[Operand]) -> Contents:
    name, *modifiers, type = opcode.split(".")
    if name == "cvt":
        return convert(registers, opcode, sources)
    if name != "selp" and FLOAT_TYPES.isdisjoint([*modifiers, type]):
        return _on_integers(registers, opcode, sources)
    element, count = layout_of(type)
    if name == "selp":
        chosen, otherwise, test = sources
        values = (registers.read(source, type) for source in (chosen, otherwise))
        return Contents(element, (registers.read(test, "pred").select(*values),))
    function = _float_function(name, modifiers)
    if function is None or (name == "setp" and count > 1):
        raise Refused(opcode)
    flushes = "ftz" in modifiers and type == "f32"
    parts = []
    for operands in zip(*(registers.elements(source, element, count) for source in sources), strict=True):
        result = function(*(floats.flush(value) if flushes else value for value in operands))
        if not result.is_float:
            return integer(result)
        result = result if registers.exact else floats.round_to(result, element)
        parts.append(floats.flush(result) if flushes else result)
    if not parts:
        raise Refused(opcode)
    return Contents(element, tuple(parts))


def _on_integers(registers: Registers, opcode: str, sources: Sequence[Operand]) -> Contents:
    operation = operation_of(opcode, 1 + len(sources))
    if operation is None or operation.reads_carry or operation.writes_carry:
        raise Refused(opcode)
    types = (type if type == "pred" else f"b{PTX_BITS[type]}" for type in operation.sources)
    result = operation.compute(*map(registers.read, sources, types))
    return integer(result[0] if isinstance(result, tuple) else result)


def _float_function(name: str, listed: Sequence[str]) -> Callable[..., Val] | None:
    if name == "setp":
        return _TESTS.get(listed[0]) if listed and set(listed[1:]) <= {"ftz"} else None
    modifiers = set(listed)
    largest, keeps_nan = name == "max", "NaN" in modifiers
    if name in ("max", "min") and modifiers - _MODIFIERS == {"xorsign", "abs"}:
        return lambda a, b: floats.extreme(abs(a), abs(b), largest, keeps_nan).intrinsic(
            "copysign", (a.bits() ^ b.bits()).bits(a.type)
        )
    if not modifiers <= _MODIFIERS:
        return None
    if name in ("max", "min"):
        return lambda a, b: floats.extreme(a, b, largest, keeps_nan)
    return floats.divide_fast if name == "div" and "approx" in modifiers else _FLOAT.get(name)
