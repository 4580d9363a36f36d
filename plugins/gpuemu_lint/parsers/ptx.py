"""PTX as functions and counts of opcodes. Whether it is valid is for ptxas to say."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from gpuemu_lint.kernels import Place
from gpuemu_lint.parsers import Malformed
from gpuemu_lint.parsers.listing import Function, users_line
from gpuemu_ptx.syntax import model, parser

_COPY_BITS: Mapping[model.Operand, int] = {model.Integer(size): 8 * size for size in (4, 8, 16)}


@dataclass(frozen=True)
class Module:
    target: str
    functions: dict[str, Function]
    has_lines: bool
    takes_fp64: frozenset[str]


def parse(source: str) -> Module:
    """Without `.loc` directives, places are lines of the PTX itself and have an empty file name."""
    functions, takes_fp64, has_lines = {}, set(), False
    try:
        module = parser.parse(source)
        waiting = dict(module.functions)
        target = module.target
        del module  # so that each body is freed once it has been counted
        for name in list(waiting):
            function = waiting.pop(name)
            if function.body is not None:
                functions[name] = _counted(function)
                has_lines |= function.place is not None
                if _takes_fp64(function, functions[name]):
                    takes_fp64.add(name)
    except model.Malformed as problem:
        raise Malformed(str(problem)) from None
    return Module(target, functions, has_lines, frozenset(takes_fp64))


def _counted(function: model.Function) -> Function:
    body = function.body or ()
    place_of = functools.cache(lambda frames: users_line([Place(*frame) for frame in frames]))
    return Function(
        function.is_kernel,
        Place(*function.place) if function.place else Place("", function.line),
        Counter(
            (_opcode(each), place_of(each.places) if each.places else Place("", each.line)) for each in body
        ),
        {
            operand.name
            for each in body
            if each.name == "call"
            for operand in each.operands[:2]
            if isinstance(operand, model.Symbol)
        },
    )


def _opcode(instruction: model.Instruction) -> str:
    if not instruction.opcode.startswith(("cp.async.ca", "cp.async.cg")):
        return instruction.opcode
    # Its width is an operand; spell it as other accesses do.
    sizes = (_COPY_BITS.get(operand, 32) for operand in instruction.operands[2:3])
    return f"{instruction.opcode}.b{next(sizes, 32)}"


def _takes_fp64(function: model.Function, counted: Function) -> bool:
    return any(variable.type == "f64" for variable in function.parameters + function.results) or any(
        opcode.startswith(("ld.", "st.")) and opcode.endswith(".f64") and ".param" not in opcode
        for opcode, _ in counted.instructions
    )
