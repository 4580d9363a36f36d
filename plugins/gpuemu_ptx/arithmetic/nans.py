"""The float32 results whose NaNs only ever meet more arithmetic, which cannot tell one NaN from another."""

from __future__ import annotations

from dataclasses import replace

from gpuemu_ptx.analysis.flow import Flow, results_of, sources_of
from gpuemu_ptx.analysis.graphs import closure
from gpuemu_ptx.arithmetic.approximations import FUNCTIONS
from gpuemu_ptx.arithmetic.forms import ANY_NAN
from gpuemu_ptx.syntax.model import Instruction, Register

_ARITHMETIC = frozenset({"add", "sub", "mul", "fma", "div", "min", "max", "neg", "abs", *FUNCTIONS})


def registers_seen_as_bits(flow: Flow) -> set[str]:
    def is_copy(step: Instruction) -> bool:
        return step.name in ("mov", "selp") and isinstance(step.operands[0], Register)

    def copied_from(name: str) -> list[str]:
        return [
            each.name for step in flow.definitions.get(name, ()) if is_copy(step) for each in sources_of(step)
        ]

    seeing = (step for step in flow.instructions if not (is_copy(step) or _is_blind(step)))
    returned = (each.name for each in flow.function.results)
    return set(
        closure([*returned, *(each.name for step in seeing for each in sources_of(step))], copied_from)
    )


def with_any_nan(instruction: Instruction, seen_as_bits: set[str]) -> Instruction:
    may_skip = instruction.name in _ARITHMETIC and "f32" in instruction.modifiers
    if not may_skip or any(each.name in seen_as_bits for each in results_of(instruction)):
        return instruction
    return replace(instruction, modifiers=(ANY_NAN, *instruction.modifiers))


def _is_blind(step: Instruction) -> bool:
    if step.modifiers[-1:] != ("f32",):
        return False
    if step.name == "cvt":
        return "sat" in step.modifiers
    return step.name == "setp" or (step.name in _ARITHMETIC and "xorsign" not in step.modifiers)
