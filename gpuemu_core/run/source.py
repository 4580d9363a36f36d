"""What the source says of the place where a frame raised."""

from __future__ import annotations

import ast
import dis
import functools
import itertools
import linecache
import re
from collections.abc import Iterator, Mapping, Sequence
from types import TracebackType
from typing import Literal

# Such as torch._check, tf.debugging.assert_rank, and what the wrapper of a custom TensorFlow op calls.
ASSERTING = re.compile(r"_?(assert|check)(_\w+)?|raise_from_not_ok_status")
Aspect = Literal["dtype", "form", "values"]
_FORM = frozenset({"ndim", "dim", "size", "numel", "stride", "strides", "is_contiguous", "flags", "is_cuda"})
_CONVERSIONS = frozenset(
    {
        "astype",
        "to",
        "type_as",
        "half",
        "bfloat16",
        "float",
        "view",
        "view_as",
        "reshape",
        "contiguous",
        "squeeze",
    }
)


def expression_at(step: TracebackType) -> str:
    code = step.tb_frame.f_code
    first, last, start, end = next(itertools.islice(code.co_positions(), step.tb_lasti // 2, None))
    lines = [linecache.getline(code.co_filename, at).encode() for at in range(first or 0, (last or 0) + 1)]
    return b"".join([*lines[:-1], *(line[:end] for line in lines[-1:])])[start:].decode(errors="replace")


def statement_at(step: TracebackType) -> ast.stmt | None:
    return next(reversed(_statements_around(step)), None)


def tested_by(step: TracebackType) -> set[Aspect]:
    """What the conditions that led to a check read of the frame's variables. Anything unknown is `values`."""
    around = _statements_around(step)
    tests = [each.test for each in around if isinstance(each, ast.If | ast.Assert)]
    tests += [each.value for each in around[-1:] if isinstance(each, ast.Expr)]
    return {aspect for test in tests for aspect in _aspects(test, step.tb_frame.f_locals)} or {"values"}


def _aspects(node: ast.AST, variables: Mapping[str, object]) -> Iterator[Aspect]:
    match node:
        case ast.Attribute(attr="dtype"):
            yield "dtype"
        # A whole shape is left out: comparing two is how a kernel checks its result.
        case ast.Subscript(value=ast.Attribute(attr="shape")) | ast.Call(func=ast.Name(id="len")):
            yield "form"
        case ast.Attribute(attr=name) if name in _FORM:
            yield "form"
        case ast.Name(id=name) if name in variables:
            yield "form" if type(variables[name]) in (int, str) else "values"
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _aspects(child, variables)


def has_its_result(steps: Sequence[TracebackType]) -> bool:
    """Whether nothing but checks stood between the kernel's own frames, outermost first, and its return.

    The values cannot tell this of a tracer, or of a result that is made of the input's elements.
    """
    for step in steps:
        if _is_about_to_return(step):
            return True
        if not _returns_this_call(step):
            return False
    return False


def _is_about_to_return(step: TracebackType) -> bool:
    functions = [each for each in _statements_around(step) if isinstance(each, ast.FunctionDef)]
    if not functions:
        return False
    body = functions[-1].body
    at = next(index for index, each in enumerate(body) if step.tb_lineno <= (each.end_lineno or 0))
    *checks, end = body[at:]
    if not (checks and all(map(_is_a_check, checks)) and isinstance(end, ast.Return) and end.value):
        return False
    stored = [
        n for each in body[:at] for n in ast.walk(each) if isinstance(getattr(n, "ctx", None), ast.Store)
    ]
    made = {ast.unparse(node) for node in stored}
    results = end.value.elts if isinstance(end.value, ast.Tuple) else [end.value]
    return any(_root(result) & made for result in results)


def _root(result: ast.expr) -> set[str]:
    """The variable that a returned expression only converts, and the objects that it is part of."""
    match result:
        case ast.Call(func=ast.Attribute(value=inner, attr=method)) if method in _CONVERSIONS:
            return _root(inner)
        case ast.Attribute(value=inner) | ast.Subscript(value=inner):
            return {ast.unparse(result)} | _root(inner)
        case ast.Name(id=name):
            return {name}
    return set()


def _is_a_check(statement: ast.stmt) -> bool:
    match statement:
        case ast.If(body=[*_, ast.Raise()], orelse=[]) | ast.Assert():
            return True
        case ast.Expr(value=ast.Call(func=function)):
            return bool(ASSERTING.fullmatch(ast.unparse(function).rpartition(".")[2]))
    return False


def _returns_this_call(step: TracebackType) -> bool:
    """Then what the callee returns is the kernel's result, and no input that a helper has prepared."""
    later = (each for each in dis.get_instructions(step.tb_frame.f_code) if each.offset > step.tb_lasti)
    return getattr(next(later, None), "opname", "") == "RETURN_VALUE"


def _statements_around(step: TracebackType) -> list[ast.stmt]:
    """Outermost first."""
    statements = _statements("".join(linecache.getlines(step.tb_frame.f_code.co_filename)))
    return [each for each in statements if each.lineno <= step.tb_lineno <= (each.end_lineno or 0)]


@functools.lru_cache(8)
def _statements(source: str) -> list[ast.stmt]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    except SyntaxError:  # The file has changed since it was imported.
        return []
