"""Calls, and the ways in which a function ends."""

from __future__ import annotations

from collections.abc import Sequence

from gpuemu_device.llvm.builder import Val, size_of
from gpuemu_ptx.engine.bits import Bits, defined
from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.engine.emitter import get_at, inside, put_at
from gpuemu_ptx.engine.frames import call_area, signature
from gpuemu_ptx.engine.image import callee_of
from gpuemu_ptx.engine.layout import Status
from gpuemu_ptx.engine.operands import BadOperand, members
from gpuemu_ptx.engine.registers import integer_type
from gpuemu_ptx.engine.rules.forms import Rule
from gpuemu_ptx.engine.services import SERVICES
from gpuemu_ptx.syntax.model import Function, Group, Instruction, Operand, Register, Symbol, Variable
from gpuemu_ptx.syntax.names import short_name

_WORD = 8


def receive_arguments(context: Context) -> None:
    for variable in () if context.function.is_kernel else context.function.parameters:
        pointers = context.passed[variable.name]
        if variable.space == "reg":
            context.write(
                _register(variable),
                Bits(*(get_at(each, 0, integer_type(variable.type)) for each in pointers)),
            )
        elif variable.name in context.frame.offsets:
            _copy(context, context.local_copy(variable.name), pointers, variable.size)


def give_results(context: Context) -> None:
    for variable in context.function.results:
        pointers = context.passed[variable.name]
        if variable.space == "reg":
            _put(pointers, context.read(_register(variable), variable.type))
        elif variable.name in context.frame.offsets:
            _copy(context, pointers, context.local_copy(variable.name), variable.size)
    if context.callers_locals:
        context.call("keep_locals", context.callers_locals)
    context.fn.give(0)


def _register(variable: Variable) -> Register:
    return Register(variable.name, variable.type)


def _put(pointers: Sequence[Val], bits: Bits) -> None:
    for pointer, part in zip(pointers, bits, strict=True):
        put_at(pointer, 0, part)


def _copy(context: Context, targets: Sequence[Val], sources: Sequence[Val], size: int) -> None:
    for target, source in zip(targets, sources, strict=True):
        context.copy(target, source, size)


def _size(context: Context, operand: Operand) -> int | None:
    """None for a literal, which fits any parameter."""
    if isinstance(operand, Register):
        return size_of(integer_type(operand.type))
    variable = (
        context.variable(operand.name)
        if isinstance(operand, Symbol) and operand.name in context.passed
        else None
    )
    return variable.size if variable else None


def operands_of(call: Instruction) -> tuple[Sequence[Operand], Sequence[Operand]]:
    """Its results, and its arguments."""
    callee = callee_of(call)
    at = call.operands.index(callee) if callee else 0
    following = call.operands[at + 1 : at + 2]
    arguments = following[0].members if following and isinstance(following[0], Group) else ()
    return members(call.operands[0]) if at else (), arguments


def _call(context: Context, instruction: Instruction) -> None:
    callee, (results, arguments) = callee_of(instruction), operands_of(instruction)
    linked = context.unit.image.linked
    if isinstance(callee, Register):
        _call_through(context, instruction, callee, results, arguments)
        return
    function = (
        linked.function(linked.module_of[context.function], callee.name)
        if isinstance(callee, Symbol)
        else None
    )
    if function is None or not _accepts(context, function, results, arguments):
        raise BadOperand
    if function.body is not None:
        _invoke(context, instruction, function, results, arguments)
    elif function.name in SERVICES:
        _call_host(context, instruction, function, results, arguments)
    else:
        launches = function.name.startswith(("__cudaCDP", "cudaLaunchDevice", "cudaGetParameterBuffer"))
        raise BadOperand(
            "a launch from the device" if launches else f"the external function {short_name(function.name)}"
        )


def _accepts(
    context: Context, function: Function, results: Sequence[Operand], arguments: Sequence[Operand]
) -> bool:
    if (len(results), len(arguments)) != (len(function.results), len(function.parameters)):
        return False
    sizes = zip((*results, *arguments), signature(function), strict=True)
    return all(_size(context, operand) in (None, size) for operand, size in sizes)


def _call_through(
    context: Context,
    instruction: Instruction,
    pointer: Register,
    results: Sequence[Operand],
    arguments: Sequence[Operand],
) -> None:
    linked = context.unit.image.linked
    address = context.checked(context.read(pointer, "u64"), instruction, Status.UNDEFINED_ADDRESS)
    if any(isinstance(each, Register) for each in results):
        raise BadOperand
    with context.fn.block() as leave:
        for function in linked.pointed_to:
            if function.body is not None and _accepts(context, function, results, arguments):
                with context.fn.when(address.eq(linked.address_of(function))):
                    _invoke(context, instruction, function, results, arguments)
                    context.registers.recent = {}
                    leave()
        context.call("report", context.site(instruction), Status.WILD_JUMP, address)


def _invoke(
    context: Context,
    instruction: Instruction,
    function: Function,
    results: Sequence[Operand],
    arguments: Sequence[Operand],
) -> None:
    offsets, size = call_area(signature(function))
    area = context.call_area
    places = [(inside(area, offset), inside(area, size + offset)) for offset in offsets]
    for operand, variable, pointers in zip(
        arguments, function.parameters, places[len(results) :], strict=True
    ):
        if isinstance(operand, Symbol) and operand.name in context.passed:
            _copy(context, pointers, context.passed[operand.name], variable.size)
        else:
            _put(pointers, context.read(operand, variable.type))
    top = context.fn.declared("llvm.stacksave.p0", "ptr", 0, []).cast("ptrtoint", "i64")
    symbol = context.unit.symbols[function]
    needed = context.fn.emit("i64", 0, f"load i64, ptr @{symbol}_frame")
    has_room = context.of_thread("stack_limit").load("i64").below(top - needed)
    context.require(has_room, instruction, Status.STACK_OVERFLOW)
    context.burn_fuel(instruction)
    address = area.cast("ptrtoint", "i64")
    context.fn.emit("i64", 0, f"call i64 @{symbol}({context.thread}, {address})")
    for operand, variable, pointers in zip(results, function.results, places, strict=False):
        if isinstance(operand, Symbol):
            _copy(context, context.passed[operand.name], pointers, variable.size)
        else:
            context.write(operand, Bits(*(get_at(each, 0, integer_type(variable.type)) for each in pointers)))


def _call_host(
    context: Context,
    instruction: Instruction,
    function: Function,
    results: Sequence[Operand],
    arguments: Sequence[Operand],
) -> None:
    for number, (operand, variable) in enumerate(zip(arguments, function.parameters, strict=True)):
        if isinstance(operand, Symbol) and operand.name in context.passed:
            bits = Bits(*(get_at(each, 0, f"i{8 * variable.size}") for each in context.passed[operand.name]))
        else:
            bits = context.read(operand, variable.type)
        value = context.checked(bits, instruction, Status.UNDEFINED_ADDRESS)
        (context.of_launch("argument_0") + _WORD * number).store(value.to("i64"))
    context.call("call_host", context.site(instruction))
    for operand, variable in zip(results, function.results, strict=True):
        result = defined(context.of_launch("result").load(f"i{8 * variable.size}"))
        if isinstance(operand, Symbol):
            _put(context.passed[operand.name], result)
        else:
            context.write(operand, result)


def _return(context: Context, instruction: Instruction) -> None:
    give_results(context)


def _exit(context: Context, instruction: Instruction) -> None:
    if not context.function.is_kernel:
        context.call("exit")
    context.fn.give(0)


def _trap(context: Context, instruction: Instruction) -> None:
    context.call("report", context.site(instruction), Status.TRAPPED, 0)
    context.fn.give(0)


def _allocate(context: Context, instruction: Instruction) -> None:
    target, size, *_ = instruction.operands
    wanted = context.checked(context.read(size, "u64"), instruction, Status.UNDEFINED_ADDRESS)
    context.write(target, defined(context.call("allocate_local", context.site(instruction), wanted)))


def _save_stack(context: Context, instruction: Instruction) -> None:
    context.write(instruction.operands[0], defined(context.call("count_locals")))


def _restore_stack(context: Context, instruction: Instruction) -> None:
    context.call("keep_locals", context.read(instruction.operands[0], "u64").value)


RULES: dict[str, Rule] = {
    "call": _call,
    "ret": _return,
    "exit": _exit,
    "trap": _trap,
    "brkpt": _trap,
    "alloca": _allocate,
    "stacksave": _save_stack,
    "stackrestore": _restore_stack,
}
