"""cp.async and mbarrier."""

from __future__ import annotations

from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.engine.bits import defined
from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.engine.layout import Space, Trait
from gpuemu_ptx.engine.operands import BadOperand
from gpuemu_ptx.engine.rules import bulk
from gpuemu_ptx.engine.rules.forms import ORDERS, SCOPES, SHARED, Rule, allow, chosen, defined_number
from gpuemu_ptx.syntax.model import Instruction, Integer, Operand, Register

_WITH_RESULT = frozenset({"arrive", "arrive_drop", "test_wait", "try_wait", "pending_count"})
_WITHOUT_RESULT = frozenset({"init", "inval", "expect_tx", "complete_tx"})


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
    site = context.access(instruction, Space.SHARED, size.value, Trait.WRITES | Trait.ASYNC, target)
    context.access(instruction, Space.GLOBAL, size.value, operand=source)
    context.call("copy", site, *addresses, size.value, read)


def _asynchronous(context: Context, instruction: Instruction) -> None:
    match instruction.modifiers:
        case modifiers if "bulk" in modifiers:
            bulk.copy(context, instruction)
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
    address = context.in_cluster(instruction, operand)
    traits = Trait.WRITES if "init" in instruction.modifiers else Trait.NONE
    return context.access(instruction, Space.SHARED, bulk.MBARRIER_BYTES, traits), address


def _mbarrier(context: Context, instruction: Instruction) -> None:
    allow(instruction, SHARED, SCOPES, ORDERS, _WITH_RESULT, _WITHOUT_RESULT, {"noComplete", "parity"})
    kind, operands = instruction.modifiers[0], instruction.operands
    if kind == "pending_count":
        context.write(operands[0], context.read(operands[1], "b64").shifted(-32))
    elif kind in _WITH_RESULT:
        context.write(operands[0], defined(_arrive_or_test(context, instruction, *operands[1:3])))
    elif kind != "inval":
        barrier = _mbarrier_at(context, instruction, operands[0])
        number = defined_number(context, instruction, operands[1])
        context.call(f"mbarrier_{chosen(instruction, _WITHOUT_RESULT).removesuffix('_tx')}", *barrier, number)


def _arrive_or_test(context: Context, instruction: Instruction, *operands: Operand) -> Val:
    barrier = _mbarrier_at(context, instruction, operands[0])
    number = defined_number(context, instruction, (*operands, Integer(1))[1])
    if instruction.modifiers[0].endswith("wait"):
        return context.call("mbarrier_test", *barrier, number).ne(0)
    if "expect_tx" in instruction.modifiers:
        context.call("mbarrier_expect", *barrier, number)
        number = context.fn.word(1)
    return context.call(
        "mbarrier_arrive", *barrier, number, number if "arrive_drop" in instruction.modifiers else 0, 0
    )


RULES: dict[str, Rule] = {"cp": _asynchronous, "mbarrier": _mbarrier}
