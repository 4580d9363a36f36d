"""Logging the instructions that only set registers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property

from gpuemu_core.sdk.traces import Action
from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.analysis.flow import results_of, sources_of
from gpuemu_ptx.arithmetic.forms import is_signed
from gpuemu_ptx.arithmetic.table import Operation, operation
from gpuemu_ptx.engine.image import element_type, vector_length
from gpuemu_ptx.engine.linking import bits_of
from gpuemu_ptx.engine.operands import members
from gpuemu_ptx.engine.tracing.libraries import Exponential, exponential_at
from gpuemu_ptx.engine.tracing.meanings import POINTER, is_float, literal_in
from gpuemu_ptx.engine.tracing.notes import CONDITION, SAME_BITS, Kind, Source
from gpuemu_ptx.engine.tracing.recorder import Recorder, Use, overlapping
from gpuemu_ptx.engine.tracing.words import Sense, gathering, sense_of, special_named, word_of
from gpuemu_ptx.syntax.model import BITS, Instruction, Operand, Register, Special, Symbol
from gpuemu_ptx.syntax.names import short_name

Made = list[tuple[Register, Val]]  # results, and their rows
_CASTS: tuple[Action, ...] = ("move", "cast")
_DUALS = {"and": "|", "or": "&"}


class Values:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._context = recorder, recorder.context
        self._inverted: set[str] = set()  # predicates that are shown as their opposites

    @cached_property
    def _gathering(self) -> dict[Instruction, Action]:
        return gathering(self._context.flow)

    def log(self, instruction: Instruction) -> Made:
        """After it has run."""
        if instruction.name == "mov":
            return self._move(instruction)
        if instruction.name == "selp":
            return self._select(instruction)
        if (found := operation(instruction)) and isinstance(result := instruction.operands[0], Register):
            return [(result, self._compute(instruction, result, found))]
        if instruction.name == "cvta":
            return self._each(instruction, "move", "cast", [Use(instruction.operands[1], "u64", SAME_BITS)])
        uses = [Use(each) for each in sources_of(instruction) if each is not instruction.guard]
        return self._each(instruction, "compute", word_of(instruction), uses)

    def _each(self, instruction: Instruction, action: Action, word: str, uses: Sequence[Use]) -> Made:
        return [
            (each, self._recorder.made(instruction, each, action, word, uses))
            for each in results_of(instruction)
        ]

    def _move(self, move: Instruction) -> Made:
        recorder, (target, source) = self._recorder, move.operands
        if isinstance(source, Special):
            return self._each(move, *special_named(source.name), ())
        if isinstance(source, Symbol) and isinstance(target, Register):
            note = recorder.describe(move, "constant", short_name(source.name), BITS[target.type], POINTER)
            return [(target, recorder.log(note, 0))]
        if literal_in(self._context.flow, source):
            return self._each(move, "constant", "constant", ())
        bits = BITS[element_type(move) or "b32"] * vector_length(move)
        pieces = [(each, bits // len(members(source))) for each in members(source)]
        width, made = bits // len(members(target)), []
        for at, result in enumerate(members(target)):
            if isinstance(result, Register):
                uses = overlapping(pieces, at * width, (at + 1) * width, "pred" * (bits == 1))
                is_inverted = self._passes_on_inversion(result, [source])
                made.append((result, recorder.made(move, result, "move", "=", uses, is_inverted=is_inverted)))
        return made

    def _select(self, select: Instruction) -> Made:
        """Each choice has a note of its own."""
        recorder, (result, *choices, test) = self._recorder, select.operands
        if not isinstance(result, Register):
            return []
        note = recorder.describe(
            select, "select", word_of(select), BITS[result.type], recorder.meaning(result)
        )
        rows: list[Val] = []
        first, second = (
            recorder.bind(
                note, [Use(each, select.modifiers[-1], SAME_BITS), Use(test, "pred", CONDITION)], rows
            )
            for each in choices
        )
        number = self._context.read(test, "pred").value.select(first, second)
        return [(result, recorder.append(number, self._context.registers.get(result).value, rows))]

    def _compute(self, instruction: Instruction, result: Register, found: Operation) -> Val:
        flow, operands, name = self._context.flow, instruction.operands[1:], instruction.name
        if sense := sense_of(instruction, self._context.place_of(instruction)):
            return self._compare(instruction, result, sense, found.sources[0])
        if exponential := exponential_at(flow, instruction):
            return self._exponential(instruction, result, exponential)
        uses = self._uses(instruction, operands, found)
        if name == "cvt" and len(uses) == 1 and not any(map(is_float, instruction.modifiers)):
            return self._integer_cast(instruction, result, found, uses[0])
        if found.sources[0] == "pred":
            return self._logic(instruction, result, uses)
        action, word = self._gathering.get(instruction, "compute"), word_of(instruction)
        if word == "cast":
            action = "cast"
        elif name == "prmt" and uses[0].source.shift is not None:
            action = "move"
        elif isinstance(first := operands[0], Register) and exponential_at(
            flow, flow.only_definition(first.name)
        ):
            del uses[1]  # its step has the scale already
            action, word = (action, "+") if name == "fma" else ("move", "=")
        return self._recorder.made(instruction, result, action, "sum" if action == "sum" else word, uses)

    def _exponential(self, power: Instruction, result: Register, exponential: Exponential) -> Val:
        value, scale = (self._context.read(each, "f32").value for each in (result, exponential.scale))
        whole = value.bits("float") * scale.bits("float")
        note = self._recorder.describe(power, "compute", "exp", 32, "f32")
        return self._recorder.log(note, whole.bits(), [Use(exponential.argument, "f32")])

    def _integer_cast(self, cast: Instruction, result: Register, found: Operation, use: Use) -> Val:
        """A move, unless it changes the number. Compilers add many, at any line that is near."""
        recorder, read, rows = self._recorder, self._context.read, list[Val]()
        bits, meaning = BITS[result.type], recorder.meaning(result)
        same, changed = (
            recorder.bind(recorder.describe(cast, each, "cast", bits, meaning), [use], rows)
            for each in _CASTS
        )
        sides = zip(cast.operands, (*found.results, *found.sources), strict=True)
        after, before = (  # a register may be wider than the type
            read(each, each.type if isinstance(each, Register) else type).value.to("i64", is_signed(type))
            for each, type in sides
        )
        return recorder.append(before.eq(after).select(same, changed), read(result, result.type).value, rows)

    def _compare(self, test: Instruction, result: Register, sense: Sense, type: str) -> Val:
        if sense.is_inverted:
            self._inverted.add(result.name)
        uses = [Use(each, type) for each in sense.operands]
        return self._recorder.made(test, result, "compare", sense.word, uses, is_inverted=sense.is_inverted)

    def _logic(self, logic: Instruction, result: Register, uses: Sequence[Use]) -> Val:
        operands, name = logic.operands[1:], logic.name
        if any(isinstance(each, Register) and each.negated for each in operands):
            return self._recorder.made(logic, result, "compute", name, uses)
        inverts = name != "xor" and self._passes_on_inversion(result, operands)
        word = _DUALS[name] if inverts and name in _DUALS else word_of(logic)
        kind = Kind.LOGIC if name in _DUALS else Kind.VALUE
        return self._recorder.made(logic, result, "compute", word, uses, kind=kind, is_inverted=inverts)

    def _passes_on_inversion(self, result: Register, operands: Sequence[Operand]) -> bool:
        """Where tests are shown as their opposites, so is what is made of them alone, by De Morgan's laws."""
        if inherits := all(isinstance(each, Register) and each.name in self._inverted for each in operands):
            self._inverted.add(result.name)
        return inherits

    def _uses(self, instruction: Instruction, operands: Sequence[Operand], found: Operation) -> list[Use]:
        """With the bits that each gives, where that tells the two halves of a register apart."""
        name, types, bits = instruction.name, found.sources, BITS[found.results[0]]
        last = literal_in(self._context.flow, operands[-1])
        fixed = bits_of(last, "b32") if last and name in ("prmt", "shl", "shr") else None
        if name == "prmt" and fixed is not None and len(instruction.modifiers) == 1 and not fixed & 0x8888:
            return _permuted(operands, fixed)
        sources = [Source()] * len(operands)
        if name in ("and", "or", "xor", "not") or all(
            each.endswith("x2") for each in (*types, *found.results)
        ):
            sources = [SAME_BITS if BITS[each] == bits > 1 else Source() for each in types]
        elif name in ("shl", "shr") and fixed in (16, 32) and types[0][0] != "s":
            sources[0] = Source(shift=-fixed if name == "shl" else fixed)
        elif name == "cvt" and found.results[0].endswith("x2") and len(operands) == 2:
            sources = [Source(start=bits // 2), Source(stop=bits // 2)]
        elif name == "cvt" and types[0][0] == found.results[0][0] == "u":
            sources = [SAME_BITS]
        return [Use(*each) for each in zip(operands, types, sources, strict=True)]


def _permuted(operands: Sequence[Operand], selector: int) -> list[Use]:
    """A use for each run of bytes that stay together."""

    def origin(byte: int) -> tuple[int, int]:
        operand, chosen = divmod(selector >> 4 * byte & 7, 4)
        return operand, 8 * (chosen - byte)

    runs = ((key, list(run)) for key, run in itertools.groupby(range(4), origin))
    return [
        Use(operands[at], "b32", Source("value", 8 * run[0], 8 * run[-1] + 8, shift))
        for (at, shift), run in runs
    ]
