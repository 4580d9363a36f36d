"""A jaxpr as one list of steps, with its inner calls spelt out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import source_info_util
from jax.extend import core

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.live import loaded
from gpuemu_jax.interpreter.machine import CALLS, body_of, is_exact_draw

# XLA is given more than the bodies of these two.
_INLINED = frozenset(CALLS) - {"composite", "custom_partitioning"}


@dataclass(frozen=True, eq=False)
class Step:
    equation: Any
    inputs: Sequence[int]
    outputs: Sequence[int]

    @property
    def scope(self) -> str:
        return str(self.equation.source_info.name_stack)

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)

    def bind(self, operands: Sequence[Any]) -> Sequence[Any]:
        """Under a trace, adds the step to it."""
        primitive, source = self.equation.primitive, self.equation.source_info
        with (
            source_info_util.user_context(source.traceback, name_stack=source.name_stack),
            self.equation.ctx.manager,
        ):
            found = primitive.bind(*operands, **primitive.get_bind_params(self.equation.params))
        return found if primitive.multiple_results else [found]


class Flat:
    """Values are numbered: first the jaxpr's arguments, then all else."""

    def __init__(self, program: Any) -> None:
        self.avals: list[Any] = []
        self.literals: dict[int, Any] = {}
        self.consts: dict[int, Any] = {}  # arrays that the function closes over
        self.steps: list[Step] = []
        self.arguments = [self._new(aval) for aval in program.in_avals]
        self.results = self._spell_out(program, self.arguments, source_info_util.NameStack())

    def _new(self, aval: Any) -> int:
        self.avals.append(aval)
        return len(self.avals) - 1

    def _spell_out(self, program: Any, arguments: Sequence[int], outer: Any) -> list[int]:
        jaxpr = getattr(program, "jaxpr", program)
        numbers = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
            numbers[variable] = self._new(variable.aval)
            self.consts[numbers[variable]] = value

        def number(atom: Any) -> int:
            if not isinstance(atom, core.Literal):
                return numbers[atom]
            (self.consts if atom.aval.shape else self.literals)[new := self._new(atom.aval)] = atom.val
            return new

        for equation in jaxpr.eqns:
            names, given = outer + equation.source_info.name_stack, list(map(number, equation.invars))
            if equation.primitive.name in _INLINED and not is_exact_draw(equation):
                made = self._spell_out(body_of(equation), given, names)
            else:
                made = [self._new(variable.aval) for variable in equation.outvars]
                named = equation.replace(source_info=equation.source_info.replace(name_stack=names))
                self.steps.append(Step(named, given, made))
            numbers.update(zip(equation.outvars, made, strict=True))
        return list(map(number, jaxpr.outvars))

    def traced(self, steps: Sequence[Step], values: Mapping[int, Any]) -> dict[int, Any]:
        """Every value, once the steps have been added to the current trace."""
        known = {**self.literals, **values}
        for step in steps:
            known.update(zip(step.outputs, step.bind([known[each] for each in step.inputs]), strict=True))
        return known


def is_key(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key))


def source_line(steps: Sequence[Step]) -> str:
    frames = (source_info_util.user_frame(step.equation.source_info.traceback) for step in reversed(steps))
    frame = next(filter(None, frames), None)
    return f"{frame.file_name.rpartition('/')[2]}:{frame.start_line}" if frame else ""


def as_plain(array: Any, aval: Any, *, widened: bool = False) -> Any:
    """As an array of real numbers: a key as its words, and a complex number as a pair."""
    if is_key(aval):
        words = jax.random.key_data(array)
        return np.asarray(words) if widened else words
    if not isinstance(array, jax.Array) and not widened:
        array = np.asarray(array, aval.dtype)  # jit narrows float64, and takes Python's numbers.
    if aval.dtype.kind == "c":
        return (jax.numpy if isinstance(array, jax.Array) else np).stack([array.real, array.imag], -1)
    return array


def from_plain(value: Any, aval: Any) -> Any:
    if not is_key(aval) and aval.dtype.kind != "c":
        return value
    array = value if isinstance(value, jax.Array) else loaded(value)
    if is_key(aval):
        return jax.random.wrap_key_data(array, impl=aval.dtype._impl)
    return (
        jax.lax.complex(array[..., 0], array[..., 1])
        if isinstance(array, jax.Array)
        else dtypes.widen(array) @ [1, 1j]
    )
