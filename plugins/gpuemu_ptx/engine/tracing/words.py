"""Instructions in the words of the source."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpuemu_core.sdk.traces import Action
from gpuemu_ptx.analysis.decisions import statement_at
from gpuemu_ptx.analysis.flow import Flow, registers_in
from gpuemu_ptx.analysis.graphs import closure, components
from gpuemu_ptx.engine.image import element_type
from gpuemu_ptx.engine.tracing.meanings import is_float
from gpuemu_ptx.syntax.model import Instruction, Integer, Operand, Place

_WORDS = {
    **dict.fromkeys(("add", "addc"), "+"),
    **dict.fromkeys(("sub", "subc", "neg"), "-"),
    **dict.fromkeys(("mul", "mul24"), "*"),
    **dict(zip(("div", "rem", "and", "or", "xor", "not"), "/%&|^~", strict=True)),
    "shl": "<<",
    "shr": ">>",
    "mad": "fma",
    "ex2": "exp2",
    "lg2": "log2",
    "rcp": "reciprocal",
    "selp": "?:",
    "shfl": "shuffle",
}
_ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_INDICES = {"%tid": "threadIdx", "%ctaid": "blockIdx", "%laneid": "laneid", "%warpid": "warpid"}
_SIZES = {"%ntid": "blockDim", "%nctaid": "gridDim"}
_RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_RELATIONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_OPPOSITE = {"<": ">=", ">=": "<", ">": "<=", "<=": ">", "==": "!=", "!=": "=="}
_MIRRORED = {"<": ">", ">": "<", "<=": ">=", ">=": "<="}
_NEXT_DOOR = {"<": ("<=", -1), "<=": ("<", 1), ">": (">=", 1), ">=": (">", -1)}  # `i < 6` is `i <= 5`
_NO_TESTS = re.compile(r"->|<<+=?|>>+=?|(?<=\w)<[\w:,*\s]*>(?=\s*[(:])")
_TEST = re.compile(r"([<>]=?|[=!]=)\s*(-?\d+\b)?")
_FROM_ZERO = re.compile(r"\bfor\s*\([^;]*=\s*0\s*;")
_FACTORS = frozenset({"mov", "selp", "cvt", "add", "sub", "mul", "fma", "mad", "min", "max"})
_PASSING = frozenset({"mov", "selp", "cvt"})
_GATHERING: dict[str, Action] = {"add": "sum", "fma": "sum", "mad": "sum", "min": "extreme", "max": "extreme"}


def word_of(instruction: Instruction) -> str:
    name, modifiers = instruction.name, instruction.modifiers
    if name == "cvt":
        return next((_ROUNDINGS[each] for each in modifiers if each in _ROUNDINGS), "cast")
    return _WORDS.get(name, name) + " (upper half)" * ("hi" in modifiers and name != "setp")


def special_named(name: str) -> tuple[Action, str]:
    stem, dot, axis = name.partition(".")
    if stem in _SIZES:
        return "argument", f"{_SIZES[stem]}.{axis}"
    return "index", f"{_INDICES.get(stem, stem[1:])}{dot}{axis}"


class Sense(NamedTuple):
    """A way to write a test."""

    word: str
    operands: tuple[Operand, Operand]
    is_inverted: bool = False


def sense_of(test: Instruction, place: Place) -> Sense | None:
    """As the source seems to have it: a compiler often tests the opposite, to jump over what follows.

    Whichever is chosen says something true. None unless it is a plain comparison of two numbers.
    """
    relation = _RELATIONS.get(test.modifiers[0].removesuffix("u")) if test.name == "setp" else None
    if relation is None or len(test.operands) != 3 or test.modifiers[-1].endswith("x2"):
        return None
    _, left, right = test.operands
    senses = [Sense(relation, (left, right)), Sense(_OPPOSITE[relation], (left, right), True)]
    if (
        is_float(element_type(test)) and relation in _MIRRORED
    ):  # with a NaN, only one of the two is the same test
        senses = [senses[test.modifiers[0].endswith("u")]]
    senses += [each for sense in senses if sense.word in _MIRRORED for each in _rewritten(sense)]
    statement = statement_at(place) or ""
    if _FROM_ZERO.search(statement):  # its first test, `0 < n`, is compiled as `n < 1`
        firsts = [each for each in senses if (each.word, each.operands[1]) == (">", Integer(0))]
        senses += [Sense("<", (Integer(0), left), each.is_inverted) for each in firsts]
    written = _TEST.findall(_NO_TESTS.sub(" ", statement))

    def likeness(sense: Sense) -> int:
        bound = str(sense.operands[1].value) if isinstance(sense.operands[1], Integer) else ""
        return ((sense.word, bound) in written) + any(word == sense.word for word, _ in written)

    return max(senses, key=likeness)


def _rewritten(sense: Sense) -> Iterator[Sense]:
    left, right = sense.operands
    if isinstance(right, Integer):
        word, step = _NEXT_DOOR[sense.word]
        if abs(right.value) < 2**15 - 1 and right.value + step >= min(0, right.value):  # it cannot wrap
            yield Sense(word, (left, Integer(right.value + step)), sense.is_inverted)
    else:
        yield Sense(_MIRRORED[sense.word], (right, left), sense.is_inverted)


def gathering(flow: Flow) -> dict[Instruction, Action]:
    """The sums, maxima and minima of floats that gather many values, over a loop's trips or over threads."""

    def setters(operands: tuple[Operand, ...]) -> list[Instruction]:
        return [step for each in registers_in(operands) for step in flow.definitions.get(each.name, ())]

    def factors(instruction: Instruction) -> list[Instruction]:
        return [each for each in setters(instruction.operands[1:]) if each.name in _FACTORS]

    def passed(instruction: Instruction) -> list[Instruction]:
        return setters(instruction.operands[1:3]) if instruction.name in _PASSING else []

    candidates = [
        each for each in flow.instructions if each.name in _GATHERING and is_float(element_type(each))
    ]
    looped = set().union(*flow.loops.values())
    cycles = (
        group for group in components(candidates, factors) if len(group) > 1 or group[0] in factors(group[0])
    )
    found = {each for group in cycles for each in group if flow.block_of[each] in looped}
    for each in candidates:
        terms = closure(
            setters(each.operands[3:] if each.name in ("fma", "mad") else each.operands[1:]), passed
        )
        if any(map(_is_from_other_threads, terms)) or _is_unrolled(each, terms):
            found.add(each)
    return {each: _GATHERING[each.name] for each in candidates if each in found}


def _is_from_other_threads(instruction: Instruction) -> bool:
    is_shared = any(word.startswith("shared") for word in instruction.modifiers)
    return instruction.name == "shfl" or (instruction.name == "ld" and is_shared)


def _is_unrolled(total: Instruction, terms: Iterable[Instruction]) -> bool:
    """Whether it goes on from a copy of itself, on a line that assigns to its own operand."""
    if not any(each.name == total.name and each.places == total.places for each in terms):
        return False
    return any(
        re.search(r"\+=|\b(\w+)\s*=[^=;][^;]*\b\1\b", statement_at(each) or "") for each in total.places
    )
