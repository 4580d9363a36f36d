"""What each step does to a number: it passes it on, rounds it, or computes with it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set

from gpuemu_ptx.analysis.graphs import closure
from gpuemu_ptx.analysis.precision.memory import Memory
from gpuemu_ptx.analysis.precision.steps import Program, Step, leaves
from gpuemu_ptx.syntax.model import BITS, Address, Float, Group, Instruction, Integer, Register, Sink

# The bits of the significand, and the name that the oracle knows.
NARROW = {
    "f16": (11, "float16"),
    "bf16": (8, "bfloat16"),
    "tf32": (11, "tf32"),
    "e4m3": (4, "float8_e4m3fn"),
    "e5m2": (3, "float8_e5m2"),
}
_SIGNIFICANDS = {"f64": 53, "f32": 24, **{format: bits for format, (bits, _) in NARROW.items()}}
# Each result is one of the operands, give or take its sign.
_CHOICES = frozenset({"", "mov", "selp", "slct", "neg", "abs", "min", "max", "copysign", "shfl", "movmatrix"})
_TESTS = frozenset({"setp", "set", "testp"})
_ARITHMETIC = frozenset({"add", "sub", "mul", "fma", "mad", "ex2", "tanh"})
_NARROW_OPCODE = re.compile(r"\.(?:b?f|[bu])16|tf32|e4m3|e5m2|^tanh|^prmt")
_MASKS = {0xFFFF0000: "bf16", 0xFFFFE000: "tf32"}


def may_round(instruction: Instruction) -> bool:
    """A quick look, which spares most float32 kernels the rest."""
    if instruction.name in ("shr", "and"):
        numbers = (each.value % 2**32 for each in instruction.operands if isinstance(each, Integer))
        return any(number in (_MASKS if instruction.name == "and" else (16,)) for number in numbers)
    return _NARROW_OPCODE.search(instruction.opcode) is not None


def types_of(step: Step) -> list[str]:
    """Those that its opcode names, without the `x2`."""
    bare = (each.removesuffix("x2") for each in step.modifiers)
    return [each for each in bare if each in BITS]


def float_type(step: Step) -> str:
    return next((each for each in types_of(step) if each in _SIGNIFICANDS), "")


def is_product_of_matrices(step: Step) -> bool:
    return (
        step.name == "mma"
        or "mma_async" in step.modifiers
        or (step.name == "wmma" and "mma" in step.modifiers)
    )


def literal_of(step: Step, index: int) -> Integer | Float | None:
    """An operand's value, if it is a literal or a copy of one."""
    operand, sources = step.operands[index], step.inputs[index]
    if len(sources) == 1 and sources[0].name == "mov" and sources[0].operands:
        operand = sources[0].operands[0]
    return operand if isinstance(operand, Integer | Float) else None


class Roundings:
    """Where it is unsure, it finds a rounding or a use too many, which can accuse nobody."""

    def __init__(self, program: Program, memory: Memory) -> None:
        self.memory = memory
        everything = [*program.steps, *program.joins]
        self.users: defaultdict[Step, list[Step]] = defaultdict(list)
        for step in everything:
            for source in self.sources(step):
                self.users[source].append(step)
        self._everything = everything
        self._wider: dict[int, Set[Step]] = {}
        self._computed = closure(
            (step for step in program.steps if float_type(step) == "f32" and not self._copies(step)),
            lambda step: (user for user in self.users[step] if self._copies(user) or _is_bitwise(user)),
        )
        self.formats = {step: format for step in program.steps if (format := self._rounds_to(step))}

    def operand_sources(self, step: Step) -> list[Step]:
        """Addresses and the numbers of lanes are not data."""
        if not step.name:
            return step.inputs[0]
        pairs = list(zip(step.operands, step.inputs, strict=True))[: 1 if step.name == "shfl" else None]
        return [
            source for operand, sources in pairs if not isinstance(operand, Address) for source in sources
        ]

    def sources(self, step: Step) -> list[Step]:
        memory = self.memory
        loaded = memory.possible[step] if step in memory.loads else memory.certain.get(step, [])
        return [*self.operand_sources(step), *loaded]

    def passes_on(self, step: Step) -> bool:
        if step.name == "cvt" and float_type(step):
            return types_of(step)[0] in _SIGNIFICANDS and step not in self.formats and not _from_integer(step)
        return self._copies(step) or _is_bitwise(step)

    def uses(self, starts: Sequence[Step]) -> Iterator[tuple[Step, Step, bool]]:
        """Each step that reads these values or a copy, with that copy and whether it has been widened."""

        def later(state: tuple[Step, bool]) -> Iterator[tuple[Step, bool]]:
            for user in self.users[state[0]]:
                if self.passes_on(user):
                    converts = user.name == "cvt" and float_type(user)
                    yield user, types_of(user)[0] not in NARROW if converts else state[1]

        for value, widened in closure(((start, False) for start in starts), later):
            for user in self.users[value]:
                yield user, value, widened

    def narrow_arguments(self) -> Iterator[tuple[Step, str]]:
        """The host has rounded a scalar that it passes as a half."""
        by_format: defaultdict[str, list[Step]] = defaultdict(list)
        for step in self._everything:
            if step.name and (format := _reads(step)):
                by_format[format].append(step)
        for format, readers in by_format.items():
            copied = closure(
                (source for step in readers for source in self.operand_sources(step)),
                lambda step: self.sources(step) if self._copies(step) else (),
            )
            yield from ((step, format) for step in copied & self.memory.arguments)

    def _copies(self, step: Step) -> bool:
        if step.name in ("atom", "red"):
            return "cas" in step.modifiers or "exch" in step.modifiers
        memory = self.memory
        return (
            step.name in _CHOICES or step in memory.loads or step in memory.stores or step in memory.certain
        )

    def _rounds_to(self, step: Step) -> str:
        types = types_of(step)
        if step.name == "cvt" and step.operands and len(types) == 2 and types[0] in NARROW:
            bits = NARROW[types[0]][0]
            if _from_integer(step):
                literal = literal_of(step, 0)
                size = abs(literal.value) if isinstance(literal, Integer) else 2 ** BITS[types[1]]
                return types[0] if size > 2**bits else ""
            exact = _SIGNIFICANDS[types[1]] <= bits or not self._may_exceed(step, bits)
            return "" if exact else types[0]
        if is_product_of_matrices(step):
            return "f16" if types[:1] == ["f16"] else ""
        if step.name in _ARITHMETIC:
            return float_type(step) if float_type(step) in NARROW else ""
        format = _cuts_to(step)
        return format if format and not self._computed.isdisjoint(self.operand_sources(step)) else ""

    def _may_exceed(self, step: Step, bits: int) -> bool:
        """Whether an operand can have a significand of more bits."""
        if bits not in self._wider:
            self._wider[bits] = closure(
                (each for each in self._everything if self._makes_wider(each, bits)),
                lambda each: (user for user in self.users[each] if self._copies(user) and not _reads(user)),
            )
        return _has_wider_literal(step, bits) or not self._wider[bits].isdisjoint(self.operand_sources(step))

    def _makes_wider(self, step: Step, bits: int) -> bool:
        if _reads(step) and step.name in ("cvt", "mov", "shl"):
            return NARROW[_reads(step)][0] > bits
        if step.name == "and" and (format := _cuts_to(step)):
            return NARROW[format][0] > bits
        if step in self.memory.loads:
            return any(root.space == "global" for root in self.memory.loads[step].roots) or not self.sources(
                step
            )
        if step.name == "ld":
            return not self.sources(step)
        return not self._copies(step) or _has_wider_literal(step, bits)


def _from_integer(step: Step) -> bool:
    return types_of(step)[-1] not in _SIGNIFICANDS


def _is_bitwise(step: Step) -> bool:
    return not float_type(step) and step.name != "call" and step.name not in _TESTS


def _reads(step: Step) -> str:
    """The narrow format of its operands. Before sm_90 a bfloat16 is widened by putting zeros below it."""
    operands = step.operands
    if step.name == "mov" and operands and isinstance(operands[0], Group):
        return "bf16" if operands[0].members[:1] == (Integer(0),) and "b32" in step.modifiers else ""
    if step.name == "shl":
        return "bf16" if operands[1:] == (Integer(16),) and "b32" in step.modifiers else ""
    format = "".join(types_of(step)[-1:]) if step.name == "cvt" or step.name in _ARITHMETIC else ""
    return format if format in NARROW else ""


def _cuts_to(step: Step) -> str:
    """The format that dropping low bits in this way leaves of a float32."""
    if step.instruction is None or not step.operands or "32" not in step.instruction.opcode:
        return ""
    if step.name == "mov":
        target = step.instruction.operands[0]
        halves = isinstance(target, Group) and [type(each) for each in target.members]
        return "bf16" if halves in ([Register, Register], [Sink, Register]) else ""
    literal = literal_of(step, -1)
    number = literal.value % 2**32 if isinstance(literal, Integer) else None
    if step.name == "and":
        return _MASKS.get(number or 0, "")
    return "bf16" if step.name == "prmt" or (step.name == "shr" and number == 16) else ""


def _has_wider_literal(step: Step, bits: int) -> bool:
    for leaf in (
        leaf for operand in step.operands[: 1 if step.name == "shfl" else None] for leaf in leaves(operand)
    ):
        if isinstance(leaf, Integer) and step.name in ("mov", "selp", "st"):
            leaf = Float(leaf.value % 2**32, 32)
        if isinstance(leaf, Float) and leaf.bits % 2 ** ((24 if leaf.width == 32 else 53) - bits):
            return True
    return False
