"""A kernel's sites and clues, and what a launch adds to its session's coverage."""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from gpuemu_core.sdk.kernels import OUTCOMES, Site, Visit
from gpuemu_device.coverage.clues import Clues, Survey, surveyed
from gpuemu_device.coverage.sums import identifier
from gpuemu_device.coverage.tally import MARKS, REMAINDERS, Chart, Tally, dimensions
from gpuemu_device.launches import Grid
from gpuemu_ptx.analysis.clues import read_function
from gpuemu_ptx.analysis.decisions import find_decisions
from gpuemu_ptx.analysis.flow import address_of, results_of
from gpuemu_ptx.engine.frames import packed
from gpuemu_ptx.engine.image import Image
from gpuemu_ptx.syntax.model import Symbol
from gpuemu_ptx.syntax.names import parameter_names

# Blocks mark rows of their own, as far as these go, since a mask is all on or all off for a block.
ROWS = 64
_CODES = {"f32": "f", "f64": "d", "8": "b", "16": "h", "32": "i", "64": "q"}
_LEAST_ADDRESS = 1 << 40


class KernelCoverage:
    def __init__(self, image: Image) -> None:
        self._image = image
        self.decisions = {function: find_decisions(flow) for function, flow in image.flows.items()}
        sites: list[Site] = []
        for found in self.decisions.values():
            sites += [*(each.site for each in found.tests.values()), *found.loops.values()]
        self.numbers = {site: number for number, site in enumerate(dict.fromkeys(sites))}
        self._masks = np.array([site.kind == "mask" for site in self.numbers], bool)
        excused = {site: REMAINDERS for site in self.numbers if site.kind == "loop"}
        excused |= {
            site: frozenset(OUTCOMES["loop"]) for found in self.decisions.values() for site in found.unrolled
        }
        self._chart = Chart(
            tuple(Visit(site, excused=excused.get(site, frozenset())) for site in self.numbers)
        )
        self._scalars: dict[str, tuple[str, int]] = {}  # the code and offset of each that a clue may name

    @contextmanager
    def marking(self, tally: Tally | None) -> Iterator[int]:
        """The address of a launch's marks. A mask's are as a branch's until then: on, and off."""
        rows = np.zeros((ROWS, len(self.numbers), MARKS), np.uint8)
        try:
            yield rows.ctypes.data
        finally:
            if tally:
                if self._masks.any():
                    on, off = rows[:, self._masks, 0], rows[:, self._masks, 1]
                    rows[:, self._masks, :3] = np.stack([on > off, on & off, on < off], -1)
                tally.marks(self._chart)[...] |= np.bitwise_or.reduce(rows)

    def add_clues(self, tally: Tally, grid: Grid, block: Grid, parameters: bytes) -> None:
        def arguments() -> dict[str, int | float]:
            values = {
                name: struct.unpack_from(code, parameters, at)[0]
                for name, (code, at) in self._scalars.items()
            }
            # An address is another in each process.
            kept = {
                name: each
                for name, each in values.items()
                if isinstance(each, float) or each < _LEAST_ADDRESS
            }
            return dimensions("grid", grid) | dimensions("block", block) | kept

        tally.add_clues(self._clues, arguments)

    @cached_property
    def _clues(self) -> Clues:
        return surveyed(self._read)

    def _read(self, survey: Survey) -> None:
        image, kernel = self._image, self._image.kernel
        offsets, size = packed(kernel.parameters)
        names = dict(zip(offsets, parameter_names(kernel), strict=True))
        wholes = {each.name for each in kernel.parameters if each.type != "b8" or each.size <= 2}
        pointers = self._pointers()

        def name(parameter: str, offset: int, type: str) -> str | None:
            code = _CODES.get(type[1:] if type[0] in "bsu" else type)
            if parameter not in offsets or code is None or (parameter, offset) in pointers:
                return None
            at = offsets[parameter] + offset
            if not 0 <= at <= size - struct.calcsize(code):
                return None
            text = identifier(
                names[parameter] if parameter in wholes and not offset else f"{names[parameter]}[{offset}]"
            )
            return text if self._scalars.setdefault(text, (f"<{code}", at)) == (f"<{code}", at) else None

        for function, flow in image.flows.items():
            read_function(survey, flow, name, image.called_from.get(function))

    def _pointers(self) -> Collection[tuple[str, int]]:
        """The words of the parameters that become addresses."""
        flow, found = self._image.flows[self._image.kernel], set()
        for load in flow.instructions:
            address = address_of(load)
            if (
                load.name == "ld"
                and "param" in load.modifiers
                and address
                and isinstance(address.base, Symbol)
            ):
                for position, register in enumerate(results_of(load)):
                    if any(use.name == "cvta" for use in flow.uses.get(register.name, ())):
                        found.add((address.base.name, address.offset + 8 * position))
        return found
