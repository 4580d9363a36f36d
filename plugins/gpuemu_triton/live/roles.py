"""Which arguments a launch reads and writes, from its kernel's IR."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from gpuemu_core.sdk.kernels import DeviceRecord, Launch, Observation, Unchecked
from gpuemu_triton.ir.flow import ACCESSES, ATOMIC_WRITES, LOADS
from gpuemu_triton.ir.program import Program
from gpuemu_triton.live.capture import WRITES, Launched, Path, Place
from gpuemu_triton.runtime.specialisations import analysed, integer_constants


@dataclass(frozen=True)
class Analysis:
    program: Program
    read: tuple[Place, ...]  # in the order of the signature, as are the others
    written: tuple[Place, ...]
    loaded: tuple[Place, ...]  # read by more than an atomic update


def analyse(launched: Launched) -> Analysis:
    program = analysed(launched.compiled)
    if program is None:
        raise Unchecked("the kernel's IR cannot be read")
    paths = [parameter.path for parameter in program.parameters for _ in range(parameter.slots)]
    roots = program.flow.roots
    if any(slot is None or paths[slot] not in launched.places for slots in roots.values() for slot in slots):
        # What they point to was not copied, and nothing says how large it is.
        raise Unchecked("the kernel follows raw addresses")

    def through(names: Container[str]) -> set[Path]:
        return {paths[s] for op, slots in roots.items() if op.name in names for s in slots if s is not None}

    def places(chosen: set[Path]) -> tuple[Place, ...]:
        return tuple(place for path, place in launched.places.items() if path in chosen)

    written = through(ACCESSES - LOADS)
    setattr(launched.compiled, WRITES, written)
    return Analysis(program, places(through(LOADS | ATOMIC_WRITES)), places(written), places(through(LOADS)))


def observation(
    launched: Launched, analysis: Analysis, outputs: list[np.ndarray] | None = None
) -> Observation:
    """By default its outputs are the written arguments."""
    launch = Launch(analysis.program.name, launched.grid, integer_constants(launched.compiled.src))
    outputs = outputs or [place.over(launched.after) for place in analysis.written]
    return Observation(outputs, device=DeviceRecord([launch], analysis.program.narrowings))
