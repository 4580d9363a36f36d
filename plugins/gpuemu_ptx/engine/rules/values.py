"""Instructions that only set registers."""

from __future__ import annotations

from gpuemu_ptx.arithmetic.nans import with_any_nan
from gpuemu_ptx.arithmetic.table import operation
from gpuemu_ptx.engine.bits import apply, defined, derived
from gpuemu_ptx.engine.context import WINDOWS, Context
from gpuemu_ptx.engine.frames import array_in_depot, packed
from gpuemu_ptx.engine.image import vector_length
from gpuemu_ptx.engine.layout import WINDOW_SHIFT
from gpuemu_ptx.engine.operands import BadOperand, members
from gpuemu_ptx.engine.rules.forms import SPACES, VECTORS, Rule, allow, type_of
from gpuemu_ptx.engine.specials import pass_time
from gpuemu_ptx.syntax.model import Instruction, Integer, Register, Special

_CARRY = Register("carry flag", "pred")


def compute(context: Context, instruction: Instruction) -> None:
    instruction = with_any_nan(context.fused.get(instruction, instruction), context.seen_as_bits)
    found = operation(instruction)
    if found is None:
        raise BadOperand
    target, *operands = instruction.operands
    if (offset := array_in_depot(instruction)) is not None:
        operands[1] = Integer(context.frame.from_depot(offset))
    sources = [context.read(operand, type) for operand, type in zip(operands, found.sources, strict=True)]
    if found.reads_carry:
        sources.append(context.registers.get(_CARRY))
    results = apply(instruction, found, sources)
    if found.writes_carry:
        context.registers.set(_CARRY, results.pop())
    context.write_each(target, results, signed=found.results[0].startswith("s"))


def _move(context: Context, instruction: Instruction) -> None:
    allow(instruction, VECTORS)
    target, source = instruction.operands
    type = type_of(instruction)
    if vector_length(instruction) == 1:
        context.write(target, context.read(source, type))
        return
    parts = members(source)
    if isinstance(source, Special):  # %tid as a whole
        parts = [
            Special(f"{source.name}.x"),
            Special(f"{source.name}.y"),
            Special(f"{source.name}.z"),
            Integer(0),
        ]
    context.write_each(target, [context.read(each, type) for each in parts])


def _convert_address(context: Context, instruction: Instruction) -> None:
    allow(instruction, SPACES, {"to"})
    target, source = instruction.operands
    if type_of(instruction) != "u64":
        raise BadOperand
    address, window = context.read(source, "u64"), WINDOWS.get(context.space_of(instruction), 0)
    moved = address.value - window if "to" in instruction.modifiers else address.value + window
    if context.names_kernel_parameters(instruction):
        moved = context.in_parameters(moved)
    context.write(target, derived(moved, address))


def _is_in_space(context: Context, instruction: Instruction) -> None:
    """A kernel's parameters count as global memory too."""
    allow(instruction, SPACES)
    target, source = instruction.operands
    address, image = context.read(source, "u64"), context.unit.image
    shared, local = ((address.value >> WINDOW_SHIFT).eq(each >> WINDOW_SHIFT) for each in WINDOWS.values())
    constant = context.fn.constant("i1", 0)
    for span in (each for each in image.linked.spans if each.read_only):
        constant |= (address.value - context.start_of(span)).below(span.buffer.nbytes)
    answers = {
        "shared": shared,
        "local": local,
        "const": constant,
        "global": ~(shared | local | constant),
        "param": (address.value - context.parameter_block).below(packed(image.kernel.parameters)[1]),
    }
    context.write(target, derived(answers[instruction.modifiers[0].partition("::")[0]], address))


def _sleep(context: Context, instruction: Instruction) -> None:
    pass_time(context, context.read(instruction.operands[0], "u32").value.to("i64"))


def _cache_policy(context: Context, instruction: Instruction) -> None:
    context.write(instruction.operands[0], defined(context.fn.word(0)))


def _hint(context: Context, instruction: Instruction) -> None:
    """These change timing alone, when launches run one after another."""


RULES: dict[str, Rule] = {
    "mov": _move,
    "cvta": _convert_address,
    "isspacep": _is_in_space,
    "nanosleep": _sleep,
    "createpolicy": _cache_policy,
    **dict.fromkeys(("prefetch", "prefetchu", "applypriority", "pmevent", "griddepcontrol"), _hint),
    "setmaxnreg": _hint,
}
