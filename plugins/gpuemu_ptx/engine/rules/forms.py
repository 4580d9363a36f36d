"""Reading an instruction's modifiers. One that a rule does not know gets the instruction refused."""

from __future__ import annotations

from collections.abc import Callable, Collection

from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.engine.image import element_type
from gpuemu_ptx.engine.layout import Trait
from gpuemu_ptx.engine.operands import BadOperand
from gpuemu_ptx.syntax.model import Instruction, Operand

Rule = Callable[[Context, Instruction], None]
SHARED = frozenset({"shared", "shared::cta", "shared::cluster"})
SPACES = SHARED | {"global", "const", "local", "param", "param::entry", "param::func"}
SCOPES = frozenset({"cta", "cluster", "gpu", "sys"})
ORDERS = frozenset({"relaxed", "acquire", "release", "acq_rel"})
VECTORS = frozenset({"v2", "v4", "v8"})


def allow(instruction: Instruction, *known: Collection[str]) -> None:
    """Its type and any hint to the caches are allowed too."""
    for modifier in instruction.modifiers:
        is_hint = modifier.startswith(("L1::", "L2::"))
        if not (is_hint or modifier == element_type(instruction) or any(modifier in each for each in known)):
            raise BadOperand


def type_of(instruction: Instruction) -> str:
    type = element_type(instruction)
    if type is None:
        raise BadOperand
    return type


def chosen(instruction: Instruction, choices: Collection[str]) -> str:
    found = [each for each in instruction.modifiers if each in choices]
    if len(found) != 1:
        raise BadOperand
    return found[0]


def defined_number(context: Context, instruction: Instruction, operand: Operand) -> Val:
    return context.checked(context.read(operand, "u32"), instruction)


def scope_of(context: Context, instruction: Instruction) -> Trait:
    """In a kernel that uses clusters, a cluster's scope counts as the device's."""
    narrow = {"cta"} if context.unit.image.uses_clusters else {"cta", "cluster"}
    return Trait.NONE if narrow.isdisjoint(instruction.modifiers) else Trait.BLOCK_SCOPE
