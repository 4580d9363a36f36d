"""Finds the steps of a kernel that are less precise than float32."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpuemu_core.sdk.kernels import Narrowing
from gpuemu_ptx.analysis.precision.memory import Memory
from gpuemu_ptx.analysis.precision.roundings import (
    NARROW,
    Roundings,
    float_type,
    is_product_of_matrices,
    may_round,
    types_of,
)
from gpuemu_ptx.analysis.precision.steps import Program, Step
from gpuemu_ptx.analysis.precision.sums import Sums
from gpuemu_ptx.syntax.model import Function, Instruction
from gpuemu_ptx.syntax.names import users_place

_ROLES: tuple[Any, ...] = ("intermediate", "dot_operand")


@dataclass(frozen=True)
class Precision:
    narrowings: tuple[Narrowing, ...]
    # Stores of a freshly rounded result to global memory. It counts once the engine sees it read back.
    rounded_stores: Mapping[Instruction, Narrowing]


def analyse(functions: Sequence[Function]) -> Precision:
    """`functions` are a kernel, and then all that it may call."""
    instructions = (instruction for function in functions for instruction in function.body or ())
    if not any(map(may_round, instructions)):
        return Precision((), {})
    program = Program(functions)
    roundings = Roundings(program, Memory(program))
    sums = Sums(roundings)
    narrowings = [each for step in program.steps for each in _built_in(step)]
    narrowings += [_narrowing("intermediate", format, step) for step, format in roundings.narrow_arguments()]
    # Unrolling makes many steps of one line, and their uses are followed together.
    lines: dict[Narrowing, list[Step]] = {}
    for step, format in roundings.formats.items():
        if step in sums.members or is_product_of_matrices(step):
            tree, looped = sums.members.get(step, (False, False))
            narrowings.append(replace(_narrowing("accumulator", format, step), tree=tree, looped=looped))
        else:
            lines.setdefault(_narrowing("intermediate", format, step), []).append(step)
    stores: dict[Instruction, Narrowing] = {}
    for narrowing, steps in lines.items():
        roles = {"intermediate" for step in steps if step.frame and step.frame.detached}
        for user, value, widened in roundings.uses(steps):
            role = _role(user, value, widened, roundings, sums)
            roles.add(role)
            if user.instruction and user in roundings.memory.stores and roundings.memory.is_global(user):
                stores.setdefault(user.instruction, narrowing)
            for copy in roundings.memory.bulk_stores if roundings.memory.is_shared(user) else ():
                stores.setdefault(copy, narrowing)
        narrowings += [replace(narrowing, role=role) for role in _ROLES if role in roles]
    return Precision(tuple(sorted(set(narrowings), key=_position)), stores)


def _role(user: Step, value: Step, widened: bool, roundings: Roundings, sums: Sums) -> str:
    """What this use makes of a rounding; "" if it does not count."""
    memory = roundings.memory
    # Rounding a term is part of summing narrowly, so it must not earn the allowance that would hide the sum.
    if sums.is_term(value, user):
        return ""
    if user.name in ("atom", "red") and "add" in user.modifiers and float_type(user) in NARROW:
        return ""
    if is_product_of_matrices(user):
        return "dot_operand" if any(value in sources for sources in user.inputs[:2]) else "intermediate"
    if not roundings.passes_on(user):
        return "intermediate" if float_type(user) else ""
    if user in memory.stores and memory.is_global(user):
        return "intermediate" if widened else ""
    if memory.feeds_tensor_cores and memory.is_shared(user):
        return "dot_operand"
    return "intermediate" if memory.leaves_sight(user) else ""


def _built_in(step: Step) -> Iterator[Narrowing]:
    """Lost precision that no result's type shows."""
    format = float_type(step)
    if is_product_of_matrices(step):
        if "tf32" in step.modifiers:
            yield _narrowing("dot_operand", "tf32", step)
        if not {"e4m3", "e5m2"}.isdisjoint(
            types_of(step)
        ):  # fp8 tensor cores may keep about 13 bits of a sum
            yield _narrowing("approximation", "f16", step)
    elif step.name in ("atom", "red") and "add" in step.modifiers and format in NARROW:
        yield _narrowing("accumulator", format, step)
    elif step.name == "tanh" or (step.name == "ex2" and format in NARROW):
        yield _narrowing("approximation", format if format in NARROW else "f16", step)  # PTX gives 2^-11


def _narrowing(role: Any, format: str, step: Step) -> Narrowing:
    return Narrowing(role, NARROW[format][1], *(users_place(step.places) or ("", 0)))


def _position(step: Narrowing) -> tuple[object, ...]:
    return step.file, step.line, step.role, step.dtype, step.tree, step.looped
