"""Teaching Triton's front end `breakpoint()` and `pdb.set_trace()`, which only its interpreter takes."""

from __future__ import annotations

import ast
import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import triton.language as tl
from triton.compiler.code_generator import CodeGenerator
from triton.runtime.jit import JITCallable

from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import current, emulating, unsupported
from gpuemu_triton.ir.stops import Stop, Variable

# Only code that an audience runs gets stops. They keep every variable alive, and so change what it loads.
Emitted = Literal["nothing", "marks", "stops"]
_emitted: contextvars.ContextVar[Emitted] = contextvars.ContextVar("gpuemu_stops", default="nothing")
_DEBUGGERS = {"pdb", "ipdb", "pudb"}


@contextmanager
def emitting(what: Emitted) -> Iterator[None]:
    token = _emitted.set(what)
    try:
        yield
    finally:
        _emitted.reset(token)


class GpuemuStop(ast.stmt):
    kind: Literal["mark", "breakpoint", "step"]


def _stop(kind: Literal["mark", "breakpoint", "step"], at: ast.AST) -> GpuemuStop:
    node = ast.copy_location(GpuemuStop(), at)
    node.kind = kind
    return node


def _called(node: ast.AST) -> str | None:
    if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
        return None
    function = node.value.func
    if isinstance(function, ast.Attribute):
        return function.attr if function.attr == "set_trace" else None
    return function.id if isinstance(function, ast.Name) else None


def _is_breakpoint(node: ast.AST) -> bool:
    return _called(node) in ("breakpoint", "set_trace")


def _imports_a_debugger(node: ast.AST) -> bool:
    if isinstance(node, ast.ImportFrom):
        return node.module in _DEBUGGERS
    return isinstance(node, ast.Import) and all(each.name in _DEBUGGERS for each in node.names)


def _with_stops(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        if _is_breakpoint(statement):
            yield _stop("breakpoint", statement)
            continue
        yield _stop("step", statement)
        if not _imports_a_debugger(statement):
            for block in {"body", "orelse"} & set(statement._fields):
                setattr(statement, block, list(_with_stops(getattr(statement, block))))
            yield statement


def _parse(original: Callable[[Any], Any], function: Any) -> Any:
    tree = original(function)
    found = list(filter(_is_breakpoint, ast.walk(tree))) if current() else []
    if found and not any(_defines(function, str(_called(each))) for each in found):
        # Triton refuses these even in a branch that a constexpr turns off.
        refused = [
            each for each in ast.walk(tree) if _imports_a_debugger(each) or _called(each) == "set_trace"
        ]
        tree.body[0].body = [*(_stop("mark", each) for each in refused[:1]), *_with_stops(tree.body[0].body)]
    return tree


def _defines(function: Any, name: str) -> bool:
    return isinstance(function.get_capture_scope().get(name), JITCallable)


def _visit(generator: Any, node: GpuemuStop) -> None:
    if node.kind != "step" and (generator.is_gluon or not emulating()):
        place = f"{generator.file_name}:{generator.begin_line + node.lineno}"
        advice = (
            "remove it" if generator.is_gluon else "`gpuemu reproduce SEED --device emulated` stops there"
        )
        raise unsupported(f"Triton cannot compile the breakpoint at {place}; {advice}")
    operands: list[Any] = []
    if _emitted.get() == "stops" and node.kind != "mark":
        variables = {name: _variable(value, operands) for name, value in generator.lscope.items()}
        stop = Stop(node.kind, generator.jit_fn.__name__, variables)
    elif _emitted.get() == "marks" and node.kind != "step":
        stop = Stop("mark")
    else:
        return
    signs = [each.dtype.is_int_signed() for each in operands]
    generator.builder.create_print(stop.prefix, False, [each.handle for each in operands], signs)


def _variable(value: Any, operands: list[Any]) -> Variable:
    if isinstance(value, tl.tensor) and _can_be_printed(value.dtype):
        operands.append(value)
        return Variable(operand=len(operands) - 1)
    if isinstance(value, tl.tuple):
        return Variable(items=[_variable(each, operands) for each in value.values])
    if not isinstance(value, tl.constexpr | tl.dtype):
        return Variable(constant=f"<{type(value).__name__}>")
    value = value.value if isinstance(value, tl.constexpr) else value
    is_plain = isinstance(value, float | None) or (isinstance(value, int) and -(2**63) <= value < 2**64)
    return Variable(constant=value if is_plain else str(value))


def _can_be_printed(dtype: Any) -> bool:
    return bool(not dtype.element_ty.is_block() if dtype.is_ptr() else dtype != tl.void)


def patches() -> list[Patch]:
    return [around(JITCallable, "parse", _parse), Patch(CodeGenerator, "visit_GpuemuStop", lambda _: _visit)]
