"""The coverage of a launch that needs no engine: what it was specialised for, and what its code tests."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

from gpuemu_core.sdk.kernels import Site, Visit
from gpuemu_device.coverage.sums import identifier
from gpuemu_device.coverage.tally import Tally, dimensions, variant
from gpuemu_triton.engine.launch import slot_values
from gpuemu_triton.ir.beliefs import MULTIPLE
from gpuemu_triton.ir.clues import clues_of, slot_identifiers
from gpuemu_triton.ir.program import Program
from gpuemu_triton.runtime.specialisations import integer_constants
from gpuemu_triton.signatures import passed_arguments

_TYPES, _CONSTEXPRS, _HINTS, _CONFIG = range(4)  # the numbers of a kernel's variant sites


class KernelCoverage:
    """Of one specialisation."""

    def __init__(self, source: Any, program: Program | None) -> None:
        self._program, self._place = program, _definition(source.fn)
        self._variants = tuple(self._variant(number, text) for number, text in _descriptions(source) if text)
        constexprs = integer_constants(source)
        self._constexprs = {identifier(name): value for name, value in constexprs.items()}
        self._clues = program and clues_of(program, constexprs)
        self._names = slot_identifiers(program) if program else []

    def add(self, tally: Tally, grid: Sequence[int], arguments: Sequence[Any], config: str | None) -> None:
        tally.add_visits(self._variants)
        if config:
            tally.add_visits([self._variant(_CONFIG, config)])
        if self._clues:
            tally.add_clues(self._clues, lambda: dimensions("grid", grid) | self._scalars(arguments))

    def _scalars(self, arguments: Sequence[Any]) -> dict[str, int | float]:
        assert self._program is not None
        found: dict[str, int | float] = dict(self._constexprs)
        for name, value in zip(self._names, slot_values(self._program, arguments), strict=False):
            if isinstance(value, int | float):
                found[name] = float(value) if isinstance(value, float) else int(value)
        return found

    def _variant(self, number: int, text: str) -> Visit:
        return variant(Site(*self._place, "variant", number), text)


def _definition(function: Any) -> tuple[str, int]:
    code, lines = function.fn.__code__, getattr(function, "raw_src", "")
    lines = lines.splitlines() if isinstance(lines, str) else lines
    decorators = next((number for number, line in enumerate(lines) if line.lstrip().startswith("def ")), 0)
    return code.co_filename, code.co_firstlineno + decorators


def _descriptions(source: Any) -> Iterator[tuple[int, str]]:
    passed, parameters = list(passed_arguments(source)), source.fn.params
    by_type: dict[str, list[str]] = {}
    for name, _, type in passed:
        by_type.setdefault(type, []).append(name)
    yield _TYPES, "; ".join(f"{type}: {', '.join(names)}" for type, names in by_type.items())
    constexprs, hints = [], []
    for (first, *rest), value in sorted(source.constants.items(), key=lambda each: each[0]):
        name = parameters[first].name + "".join(f"[{each}]" for each in rest)
        if isinstance(value, int) and not parameters[first].is_constexpr:
            hints.append(f"{name} == {value}")
        else:
            constexprs.append(f"{name}={_spelt(value)}")
    yield _CONSTEXPRS, ", ".join(constexprs)
    for name, path, type in passed:
        is_multiple = MULTIPLE in dict(source.attrs.get(path, ()))
        if type.startswith("*") and not is_multiple:
            hints.append(f"{name} unaligned")
        elif is_multiple and not type.startswith("*"):
            hints.append(f"{name} % 16 == 0")
    yield _HINTS, ", ".join(hints) or "no size is 1 or a multiple of 16"


def _spelt(value: Any) -> str:
    """The same in every process, so with no address."""
    if isinstance(value, tl.constexpr):
        return _spelt(value.value)
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_spelt, value))})"
    if isinstance(value, JITCallable):
        return str(value.fn.__name__)
    return (
        str(value)
        if value is None or isinstance(value, int | float | str | tl.dtype)
        else type(value).__name__
    )
