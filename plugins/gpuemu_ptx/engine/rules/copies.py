"""cp.async, and mbarrier as sm_80 has it."""

from __future__ import annotations

from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.engine.bits import defined
from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.engine.layout import Space, Trait
from gpuemu_ptx.engine.operands import BadOperand
from gpuemu_ptx.engine.rules.forms import ORDERS, SCOPES, SHARED, Rule, allow, chosen, defined_number
from gpuemu_ptx.syntax.model import Instruction, Integer, Operand, Register

_MBARRIER_BYTES = 8


def _copy(context: Context, instruction: Instruction) -> None:
    allow(instruction, SHARED, {"async", "ca", "cg", "global"})
    target, source, size, *rest = instruction.operands
    rest = rest[: len(rest) - ("L2::cache_hint" in instruction.modifiers)]
    if not isinstance(size, Integer) or size.value not in (4, 8, 16):
        raise BadOperand
    if rest and isinstance(rest[0], Register) and rest[0].type == "pred":  # whether to ignore the source
        read = context.checked(context.read(rest[0], "pred"), instruction).select(0, size.value)
    else:
        read = defined_number(context, instruction, rest[0] if rest else size)
    addresses = (
        context.address(instruction, target, Space.SHARED),
        context.address(instruction, source, Space.GLOBAL),
    )
    site = context.access(instruction, Space.SHARED, size.value, Trait.WRITES, target)
    context.access(instruction, Space.GLOBAL, size.value, operand=source)
    context.call("copy", site, *addresses, size.value, read)


def _asynchronous(context: Context, instruction: Instruction) -> None:
    match instruction.modifiers:
        case ("async", "commit_group"):
            context.call("commit_copies")
        case ("async", "wait_group"):
            context.call("await_copies", defined_number(context, instruction, instruction.operands[0]))
        case ("async", "wait_all"):
            context.call("commit_copies")
            context.call("await_copies", 0)
        case ("async", "mbarrier", "arrive", *_):
            allow(instruction, SHARED, {"async", "mbarrier", "arrive", "noinc"})
            barrier = _mbarrier_at(context, instruction, instruction.operands[0])
            context.call("mbarrier_arrive", *barrier, "noinc" in instruction.modifiers, 0, 1)
        case _:
            _copy(context, instruction)


def _mbarrier_at(context: Context, instruction: Instruction, operand: Operand) -> tuple[Val, Val]:
    address = context.address(instruction, operand, context.space_of(instruction))
    return context.access(instruction, Space.SHARED, _MBARRIER_BYTES), address


def _mbarrier(context: Context, instruction: Instruction) -> None:
    kinds = {"init", "inval", "arrive", "arrive_drop", "test_wait", "try_wait", "pending_count"}
    allow(instruction, SHARED, SCOPES, ORDERS, kinds, {"noComplete", "parity"})
    kind, operands = chosen(instruction, kinds), instruction.operands
    if kind == "init":
        context.call(
            "mbarrier_init",
            *_mbarrier_at(context, instruction, operands[0]),
            defined_number(context, instruction, operands[1]),
        )
    elif kind == "pending_count":
        context.write(operands[0], context.read(operands[1], "b64").shifted(-32))
    elif kind != "inval":
        target, location, *rest = operands
        barrier, number = (
            _mbarrier_at(context, instruction, location),
            defined_number(context, instruction, rest[0] if rest else Integer(1)),
        )
        if kind.startswith("arrive"):
            result = context.call(
                "mbarrier_arrive", *barrier, number, number if kind == "arrive_drop" else 0, 0
            )
        else:
            result = context.call("mbarrier_test", *barrier, number).ne(0)
        context.write(target, defined(result))


RULES: dict[str, Rule] = {"cp": _asynchronous, "mbarrier": _mbarrier}
