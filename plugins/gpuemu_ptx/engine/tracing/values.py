"""Logging the instructions that only set registers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property

from gpuemu_core.sdk.traces import Action
from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.analysis.flow import results_of, sources_of
from gpuemu_ptx.arithmetic.table import Operation, operation
from gpuemu_ptx.engine.image import element_type, vector_length
from gpuemu_ptx.engine.operands import members
from gpuemu_ptx.engine.tracing.meanings import POINTER, literal_in
from gpuemu_ptx.engine.tracing.notes import Kind, Source
from gpuemu_ptx.engine.tracing.recorder import Recorder, Use, overlapping
from gpuemu_ptx.engine.tracing.words import Sense, gathering, sense_of, special_named, word_of
from gpuemu_ptx.syntax.model import BITS, Instruction, Integer, Operand, Register, Special, Symbol
from gpuemu_ptx.syntax.names import short_name

Made = list[tuple[Register, Val]]  # results, and their rows
CONDITION = Source("condition")
_SAME_BITS = Source(shift=0)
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
        if found := operation(instruction):
            return self._compute(instruction, found)
        uses = [Use(each) for each in sources_of(instruction) if each is not instruction.guard]
        if instruction.name == "cvta":
            return self._each(instruction, "move", "cast", [Use(instruction.operands[1], "u64", _SAME_BITS)])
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
                note, [Use(each, select.modifiers[-1], _SAME_BITS), Use(test, "pred", CONDITION)], rows
            )
            for each in choices
        )
        number = self._context.read(test, "pred").value.select(first, second)
        return [(result, recorder.append(number, self._context.registers.get(result).value, rows))]

    def _compute(self, instruction: Instruction, found: Operation) -> Made:
        recorder, (result, *operands), name = self._recorder, instruction.operands, instruction.name
        sense = sense_of(instruction, self._context.place_of(instruction))
        if isinstance(result, Register) and sense:
            return [(result, self._compare(instruction, result, sense, found.sources[0]))]
        uses = self._uses(instruction, operands, found)
        if isinstance(result, Register) and found.sources[0] == "pred":
            is_inverted = name != "xor" and self._passes_on_inversion(result, operands)
            word = _DUALS[name] if is_inverted and name in _DUALS else word_of(instruction)
            is_plain = not any(isinstance(each, Register) and each.negated for each in operands)
            kind = Kind.LOGIC if name in _DUALS and is_plain else Kind.VALUE
            return [
                (
                    result,
                    recorder.made(
                        instruction, result, "compute", word, uses, kind=kind, is_inverted=is_inverted
                    ),
                )
            ]
        action, word = self._gathering.get(instruction, "compute"), word_of(instruction)
        action = (
            "cast"
            if word == "cast"
            else "move"
            if name == "prmt" and uses[0].source.shift is not None
            else action
        )
        return self._each(instruction, action, "sum" if action == "sum" else word, uses)

    def _compare(self, test: Instruction, result: Register, sense: Sense, type: str) -> Val:
        if sense.is_inverted:
            self._inverted.add(result.name)
        uses = [Use(each, type) for each in sense.operands]
        return self._recorder.made(test, result, "compare", sense.word, uses, is_inverted=sense.is_inverted)

    def _passes_on_inversion(self, result: Register, operands: Sequence[Operand]) -> bool:
        """Where tests are shown as their opposites, so is what is made of them alone, by De Morgan's laws."""
        if inherits := all(isinstance(each, Register) and each.name in self._inverted for each in operands):
            self._inverted.add(result.name)
        return inherits

    def _uses(self, instruction: Instruction, operands: Sequence[Operand], found: Operation) -> list[Use]:
        """With the bits that each gives, where that tells the two halves of a register apart."""
        name, types, bits = instruction.name, found.sources, BITS[found.results[0]]
        last = literal_in(self._context.flow, operands[-1])
        fixed = last.value if isinstance(last, Integer) else None
        if name == "prmt" and fixed is not None and len(instruction.modifiers) == 1 and not fixed & 0x8888:
            return _permuted(operands, fixed)
        sources = [Source()] * len(operands)
        if name in ("and", "or", "xor", "not") or all(
            each.endswith("x2") for each in (*types, *found.results)
        ):
            sources = [_SAME_BITS if BITS[each] == bits > 1 else Source() for each in types]
        elif name in ("shl", "shr") and fixed in (16, 32) and types[0][0] != "s":
            sources[0] = Source(shift=-fixed if name == "shl" else fixed)
        elif name == "cvt" and found.results[0].endswith("x2") and len(operands) == 2:
            sources = [Source(start=bits // 2), Source(stop=bits // 2)]
        elif name == "cvt" and types[0][0] == found.results[0][0] == "u":
            sources = [_SAME_BITS]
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
