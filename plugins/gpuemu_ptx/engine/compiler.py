"""A kernel to machine code, with the tables that the runtime needs beside it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpuemu_core.sdk.traces import Place
from gpuemu_device.llvm import jit
from gpuemu_ptx.analysis.graphs import closure
from gpuemu_ptx.analysis.precision import Precision, analyse
from gpuemu_ptx.engine import layout, runtime
from gpuemu_ptx.engine.coverage import KernelCoverage
from gpuemu_ptx.engine.emitter import BRANCH_WEIGHTS
from gpuemu_ptx.engine.functions import lower
from gpuemu_ptx.engine.image import Image
from gpuemu_ptx.engine.layout import Trait
from gpuemu_ptx.engine.sites import Pointer, SiteInfo
from gpuemu_ptx.engine.tracing.notes import Note
from gpuemu_ptx.engine.tracing.tracer import Notebook
from gpuemu_ptx.engine.unit import Unit

_SMALLEST_STACK = 256 << 10
_STACK_FOR_RUNTIME = 64 << 10
_STACK_FOR_RECURSION = 2 << 20
_TRACED_FRAMES = 8  # are at most so many times as large
_BY_ONE_THREAD = re.compile(r"(load|store|peek|update)\w+|\w+_locals?|report|refuel|call_host")


@dataclass(frozen=True, eq=False)
class Program:
    entry: int
    sites: Sequence[SiteInfo]
    table: np.ndarray  # of layout.Site, as each launch begins
    pointers: Sequence[Pointer]  # what the bits of a site's roots stand for
    narrowest_stores: Mapping[int, int]  # in bytes, by roots
    stores: Sequence[tuple[int, Place]]  # the sites that may write global memory, and their lines
    variables: np.ndarray  # their addresses
    reaches: np.ndarray  # a row of bits for each basic block
    stack_bytes: int
    never_waits: bool
    precision: Precision
    coverage: KernelCoverage | None  # if its code sets marks
    notes: Sequence[Note]  # if it logs its steps


def compile_kernel(
    image: Image, coverage: KernelCoverage | None, *, follows_wraps: bool, hurries: bool, traces: bool
) -> Program:
    runtime.library()  # a rule would take its failure for a malformed instruction
    unit = Unit(image, follows_wraps=follows_wraps)
    unit.symbols[image.kernel] = jit.UNNAMED
    notebook = Notebook(image) if traces else None
    lowered = {function: lower(unit, function, coverage, notebook) for function in image.functions}
    parts = sorted(set().union(*(fn.declarations for fn in lowered.values())))
    for content, name in unit.constants.items():
        spelt = "".join(f"\\{byte:02x}" for byte in content)
        parts.append(f'{name} = private constant [{len(content)} x i8] c"{spelt}", align 16')
    for function, fn in lowered.items():
        parts.append(fn.definition(unit.symbols[function], "" if function is image.kernel else "internal"))
        parts.append(f"@{unit.symbols[function]}_frame = private constant i64 {fn.frame_bytes}")
    return Program(
        jit.scalar_code("\n".join([*parts, BRANCH_WEIGHTS]), hurries=hurries),
        unit.sites,
        _table(unit.sites),
        list(unit.pointers),
        _narrowest_stores(unit.sites),
        [(number, Place(*site.place)) for number, site in enumerate(unit.sites) if site.may_write_global],
        np.array([span.buffer.address for span in unit.variables], np.uint64),
        _reaches(unit),
        _stack_bytes(image, sum(fn.frame_bytes for fn in lowered.values()), traces=traces),
        _never_waits(unit),
        analyse(image.functions),
        coverage,
        notebook.notes if notebook else (),
    )


def _table(sites: Sequence[SiteInfo]) -> np.ndarray:
    table = np.zeros(len(sites), layout.Site)
    for name in ("traits", "space", "kind", "roots", "node"):
        table[name] = [getattr(site, name) for site in sites]
    return table


def _narrowest_stores(sites: Sequence[SiteInfo]) -> dict[int, int]:
    found: dict[int, int] = {}
    for site in sites:
        if site.may_write_global:
            found[site.roots] = min(site.size, found.get(site.roots, site.size))
    return found


def _reaches(unit: Unit) -> np.ndarray:
    size = (unit.nodes // 64 + 1) * 8
    rows = (
        (row << unit.first_nodes[function]).to_bytes(size, "little")
        for function, flow in unit.image.flows.items()
        for row in flow.reaches
    )
    return np.frombuffer(b"".join(rows), np.uint64).reshape(unit.nodes, -1)


def _never_waits(unit: Unit) -> bool:
    polls = unit.may_spin or any(Trait.OBSERVES in site.traits for site in unit.sites)
    return not polls and all(_BY_ONE_THREAD.fullmatch(name) for name in unit.called)


def _stack_bytes(image: Image, frames: int, *, traces: bool) -> int:
    """A power of two, so that the next kernel can probably use the same stacks."""
    callees = {function: list(image.callees(function)) for function in image.functions}
    recurses = any(function in closure(callees[function], callees.__getitem__) for function in callees)
    needed = frames + _STACK_FOR_RUNTIME + recurses * _STACK_FOR_RECURSION * (_TRACED_FRAMES if traces else 1)
    return max(_SMALLEST_STACK, 1 << needed.bit_length())
