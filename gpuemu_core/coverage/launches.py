"""What Triton folds before an engine sees a kernel: tests of constexprs, of None and of arguments equal to 1."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Hashable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

from gpuemu_core.coverage import constants, objects, terms
from gpuemu_core.coverage.findings import Findings
from gpuemu_core.coverage.objects import Known, Value
from gpuemu_core.coverage.outline import Outline, outline_of
from gpuemu_core.coverage.reading import Reader
from gpuemu_core.coverage.scope import parameters_of
from gpuemu_core.coverage.syntax import own_nodes
from gpuemu_core.coverage.terms import Term
from gpuemu_core.model.coverage import Constant

_AT_RUN_TIME = object()  # a pointer, or a scalar that the engines will see tested


class _Reading(NamedTuple):
    findings: Findings
    constants: Mapping[Constant, None]


def record_launch(
    function: FunctionType,
    kernel: Any,
    given: Mapping[str, Any],
    formulas: Callable[[], Mapping[str, Value]],
    findings: Findings,
) -> None:
    """`formulas` gives the caller's for its arguments, so that conditions are about its sizes."""
    if (outline := outline_of(function.__code__)) is None:
        return
    folded = {each.name for each in kernel.params if each.is_constexpr}
    arguments = tuple(
        [
            (name, *_folded(given[name], name in folded))
            for name in parameters_of(outline.code)
            if name in given
        ]
    )
    reading = _read(function, outline, arguments)
    findings.visits += reading.findings.visits
    findings.constants |= reading.constants
    if reading.findings.tests:
        replacements = {
            _label(outline, name): formula
            for name, formula in formulas().items()
            if isinstance(formula, Term)
            and formula.is_sure
            and name in folded
            and _is(given.get(name), formula)
        }
        for (file, line, _), test in reading.findings.tests.items():
            findings.condition(file, line, terms.substituted(test, replacements))


def _folded(value: Any, is_constexpr: bool) -> tuple[Hashable, str]:
    """What the compiler knows of it. The word tells 1 from True and 1.0, which Python takes for one key."""
    kind = type(value)
    if value is None or (kind is int and value == 1 and not is_constexpr):
        return value, "fixed"
    if not is_constexpr:
        return _AT_RUN_TIME, ""
    if kind is int or kind is bool or kind is str:
        return value, kind.__name__
    found = objects.wrapped(value, "")
    if isinstance(found, Term):
        return found.value, type(found.value).__name__
    held = found.value if isinstance(found, Known) else None
    if type(held) is tuple and all(type(each) is int for each in held):
        return held, "sizes"
    return (word, "word") if held is not None and (word := objects.token(held)) else (_AT_RUN_TIME, "")


@functools.lru_cache(1024)
def _read(
    function: FunctionType, outline: Outline, arguments: tuple[tuple[str, Hashable, str], ...]
) -> _Reading:
    findings = Findings()
    values = {
        name: objects.wrapped(value, _label(outline, name), value is not None and word == "fixed")
        for name, value, word in arguments
    }
    Reader(outline, function.__globals__, findings).given(function, values).read()
    # The engines take their own numbers from the code that is compiled.
    for statement in findings.statements:
        if not isinstance(statement.node, ast.If):
            findings.expressed.update(each for part in statement.header for each in own_nodes(part))
    return _Reading(findings, dict.fromkeys(constants.remaining(findings)))


def _label(outline: Outline, name: str) -> str:
    return f"{outline.function.lineno}@{name}"


def _is(value: Any, formula: Term) -> bool:
    return type(value) in (int, float, bool) and value == formula.value
