"""Loaded PTX and its kernels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

from gpuemu_device.coverage.tally import Tally
from gpuemu_device.launches import Grid
from gpuemu_ptx.engine.compiler import Program, compile_kernel
from gpuemu_ptx.engine.coverage import KernelCoverage
from gpuemu_ptx.engine.frames import packed
from gpuemu_ptx.engine.image import Image
from gpuemu_ptx.engine.linking import Linked
from gpuemu_ptx.engine.lockstep import in_step
from gpuemu_ptx.engine.spans import Span
from gpuemu_ptx.syntax.model import Function, Malformed
from gpuemu_ptx.syntax.names import short_name
from gpuemu_ptx.syntax.parser import parse

MAX_THREADS = 1024
_INSTRUCTIONS_IN_A_SECOND = 1000  # LLVM's register allocator takes the square: 7 s for an unrolled 3,000


class Kernel:
    """It is compiled at its first launch."""

    def __init__(self, linked: Linked, function: Function) -> None:
        self.linked, self.function = linked, function
        self.name = short_name(function.name)
        offsets, self.parameter_bytes = packed(function.parameters)
        self.parameters = tuple((offsets[each.name], each.size) for each in function.parameters)
        self.max_threads = math.prod(function.directives.get("maxntid", (MAX_THREADS,)))
        x, y, z = (*function.directives.get("reqntid", (0,)), 1, 1)[:3]
        self.required_block: Grid | None = (x, y, z) if x else None
        self._programs: dict[tuple[bool, bool, bool], Program] = {}
        self.seconds_run = 0.0

    @cached_property
    def image(self) -> Image:
        return Image(self.linked, self.function)

    @property
    def static_shared(self) -> int:
        return self.image.static_shared

    @property
    def local_bytes(self) -> int:
        return sum(each.size for each in self.function.variables.values() if each.space == "local")

    @cached_property
    def coverage(self) -> KernelCoverage:
        return KernelCoverage(self.image)

    def add_clues(self, tally: Tally, grid: Grid, block: Grid, parameters: bytes) -> None:
        with suppress(Malformed):  # which is for the launch to say
            self.coverage.add_clues(tally, grid, block, parameters.ljust(self.parameter_bytes, b"\0"))

    def program(self, *, follows_wraps: bool = False, marks: bool = False, traces: bool = False) -> Program:
        """A large kernel is compiled in a hurry, until it has run for as long as doing it well would take.

        Code that sets marks of coverage also serves the launches that want none, to save compiling twice.
        """
        size = sum(len(flow.body) for flow in self.image.flows.values()) / _INSTRUCTIONS_IN_A_SECOND
        hurries = traces or (size > 1 and self.seconds_run < size**2)
        program = self._programs.get((follows_wraps, hurries, traces))
        if program is None or (marks and program.coverage is None):
            coverage = self.coverage if marks else None
            program = compile_kernel(
                self.image, coverage, follows_wraps=follows_wraps, hurries=hurries, traces=traces
            )
            self._programs[follows_wraps, hurries, traces] = program
        return program


class LoadedModule:
    """Several texts are linked, as for `nvcc -rdc`."""

    def __init__(self, *texts: str, warps_in_step: bool = False) -> None:
        modules = [parse(text) for text in texts]
        self._linked = linked = Linked([in_step(each) for each in modules] if warps_in_step else modules)
        self._functions = {each.name: each for each in linked.module_of if each.is_kernel}
        self._kernels: dict[str, Kernel] = {}
        self.kernel_names = tuple(self._functions)
        self.kernel_places = tuple(each.place for each in self._functions.values())
        self.variables: Mapping[str, Span] = {
            name: linked.span(variable)
            for module in linked.modules
            for name in module.variables
            if (variable := linked.variable(module, name))
            and variable.space in ("global", "const")
            and variable.linkage != "extern"
        }

    def kernel(self, name: str) -> Kernel:
        if name not in self._kernels:
            declared = self._functions[name]
            function = self._linked.function(self._linked.module_of[declared], name) or declared
            self._kernels[name] = Kernel(self._linked, function)
        return self._kernels[name]
