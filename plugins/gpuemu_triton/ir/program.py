"""One specialisation of a kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gpuemu_core.sdk.kernels import Narrowing
from gpuemu_core.sdk.traces import Place
from gpuemu_triton.ir.flow import LOADS, Flow
from gpuemu_triton.ir.hints import Hints
from gpuemu_triton.ir.model import Op
from gpuemu_triton.ir.optimistic import optimistic_loads
from gpuemu_triton.ir.parser import parse
from gpuemu_triton.ir.precision import Precision, analyse

AMPERE, ADA, HOPPER = 80, 89, 90  # compute capabilities
_TF32_MODES, _IEEE = (0, 1), 2  # tt.dot's inputPrecision
_FP8_DEPTH = 32  # the terms that one fp8 instruction adds


@dataclass(frozen=True)
class Parameter:
    """An argument that the kernel receives at run time."""

    name: str
    path: tuple[int, ...]  # its position among all the arguments, then inside tuples
    slots: int = 1  # how many of the IR's arguments it fills; a tensor descriptor fills several


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    ttir: str  # in MLIR's generic form
    parameters: tuple[Parameter, ...]
    triton: tuple[int, ...]  # the version that compiled it
    fuses: bool = True  # whether a * b + c is rounded once
    capability: int = HOPPER
    flushes: bool = True  # whether libdevice takes subnormal float32 for zero
    specialised: frozenset[int] = frozenset()  # if it has hints: the slots known to be multiples of 16
    rounds_loop_sums: bool = False  # even when it runs in float64

    @cached_property
    def with_rounded_loop_sums(self) -> Program:
        return replace(self, rounds_loop_sums=True) if self.precision.loop_sums else self

    @cached_property
    def flow(self) -> Flow:
        functions = parse(self.ttir)
        entry = next(op for op in functions.values() if op.attributes.get("sym_visibility") != "private")
        flow = Flow(entry, functions)
        for load in optimistic_loads(flow):
            load.attributes["isVolatile"] = True  # which, like an atomic, is expected to meet other writers
        for op in flow.ops:
            if op.name == "tt.dot":
                _fit_to_tensor_cores(op, self.capability)
        return flow

    @cached_property
    def hints(self) -> Hints:
        return Hints(self.flow, self.specialised, self.triton)

    @cached_property
    def precision(self) -> Precision:
        return analyse(self.flow)

    @cached_property
    def slot_names(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.parameters for _ in range(parameter.slots))

    @cached_property
    def narrowings(self) -> tuple[Narrowing, ...]:
        """Every narrow step, for any arguments that do not overlap."""
        stores = self.precision.rounded_stores
        reloaded = (store.narrowing for store in stores if store.may_be_reloaded)
        return tuple(dict.fromkeys((*self.precision.narrowings, *reloaded)))

    @cached_property
    def rounded_stores(self) -> Mapping[str, Narrowing]:
        """By argument, the last cast before a store: a narrowing only if something reads it later."""
        return {
            self.slot_names[root]: store.narrowing
            for store in self.precision.rounded_stores
            for root in self.flow.roots[store.op]
            if root is not None
        }

    @cached_property
    def store_lines(self) -> Mapping[int | None, Sequence[Place]]:
        """By slot, the lines that may write through it. None is through raw addresses."""
        lines: dict[int | None, list[Place]] = {}
        for op, roots in self.flow.roots.items():
            for root in roots if op.name not in LOADS else ():
                lines.setdefault(root, []).append(Place(op.location.file, op.location.line))
        return lines

    @cached_property
    def executables(self) -> dict[tuple[bool, bool], Any]:
        """The engine's lowered forms of this program, which live as long as it does."""
        return {}

    @cached_property
    def clues(self) -> dict[tuple[tuple[str, int], ...], Any]:
        """Likewise what `ir/clues.py` read in it, by the integer constexprs."""
        return {}


def _fit_to_tensor_cores(dot: Op, capability: int) -> None:
    """A dot's attributes say what the kernel allows. Make them say what this GPU does."""
    attributes = dot.attributes
    if capability < AMPERE and attributes.get("inputPrecision") in _TF32_MODES:
        attributes["inputPrecision"] = _IEEE
    # Ada's only fp8 instruction keeps about 13 bits. Hopper has another way, and Blackwell has no need of one.
    is_allowed = attributes.get("maxNumImpreciseAcc", 0) >= _FP8_DEPTH
    attributes["maxNumImpreciseAcc"] = capability == ADA or (capability == HOPPER and is_allowed)


def narrow_accumulators(program: Program) -> tuple[Narrowing, ...]:
    """The sums that are kept in less than float32."""
    return tuple(step for step in program.precision.narrowings if step.role == "accumulator")
