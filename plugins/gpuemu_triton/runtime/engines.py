"""Which engine runs a launch."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from triton.runtime import _allocation

from gpuemu_core.sdk.basics import BuildError, KernelFault, Unsupported
from gpuemu_device.launches import Grid, LaunchResult
from gpuemu_device.recording import Recording
from gpuemu_device.sanitizer.regions import Resolver
from gpuemu_device.sanitizer.selection import select
from gpuemu_ptx.engine.replicas import Replicas
from gpuemu_triton.compiled.compiler import Compiled
from gpuemu_triton.compiled.copies import Copies
from gpuemu_triton.compiled.cross_check import CrossCheck
from gpuemu_triton.compiled.launch import blocks_of, launch_compiled
from gpuemu_triton.compiled.parameters import named_views
from gpuemu_triton.compiled.ration import grant
from gpuemu_triton.compiled.specialisation import Specialisation
from gpuemu_triton.engine.launch import launch
from gpuemu_triton.ir.ordering import prints


class _Thread(threading.local):
    rehearses = False


_thread = _Thread()


@contextmanager
def rehearsing() -> Iterator[None]:
    """Launches inside are only checked, on a copy of their memory."""
    outer, _thread.rehearses = _thread.rehearses, True
    try:
        yield
    finally:
        _thread.rehearses = outer


@dataclass(frozen=True)
class Work:
    """A launch, with its arguments as the engines take them."""

    kernel: Specialisation
    arguments: Sequence[Any]
    resolve: Resolver

    def run(self, session: Recording, grid: Grid) -> LaunchResult:
        request, kernel = session.request, self.kernel
        if kernel.beyond_ttir and request.engine == "ttir":
            raise Unsupported(f"{kernel.beyond_ttir}; the engines auto and ptx run its compiled code")
        is_compiled = kernel.beyond_ttir or (request.engine == "ptx" and not request.exact)
        was_unsure = False
        if not is_compiled and request.engine == "auto" and not (request.exact or request.sample):
            was_unsure = self._cross_check(session, grid)
        if _thread.rehearses:
            return LaunchResult()
        session.ran(kernel.name, "ptx" if is_compiled else "ttir")
        result = self._run_compiled(session, grid) if is_compiled else self._run_source(session, grid)
        if was_unsure:
            self._note_unchecked(session, "it uses addresses that were not found among its arguments")
        return result

    def _run_source(self, session: Recording, grid: Grid) -> LaunchResult:
        request, program = session.request, self.kernel.program
        assert program is not None
        return launch(
            program.with_rounded_loop_sums if request.rounds_loop_sums else program,
            grid,
            self.arguments,
            exact=request.exact,
            timeout=request.timeout,
            resolve=self.resolve,
            selection=select(session, grid, self.kernel.name),
        )

    def _run_compiled(self, session: Recording, grid: Grid) -> LaunchResult:
        kernel, compiled, program = self.kernel, self._compiled(), self.kernel.program
        assert session.arch is not None
        try:
            result = launch_compiled(
                compiled,
                kernel.source,
                grid,
                self.arguments,
                arch=session.arch,
                timeout=session.request.timeout,
                resolve=self.resolve,
                replicas=Replicas(),
                selection=select(session, blocks_of(compiled, grid), kernel.name),
            )
        except BuildError as error:
            raise Unsupported(f"{kernel.name} needs the PTX engine: {error}") from None
        if program is None or kernel.beyond_ttir:
            return result
        # The source shows the narrow steps more plainly, and can be replayed in float64.
        views = dict(named_views(kernel.source, self.arguments))
        rounded = tuple(
            (views[name].buffer, step) for name, step in program.rounded_stores.items() if name in views
        )
        return replace(result, narrowings=program.narrowings, rounded=rounded, replayable=True)

    def _cross_check(self, session: Recording, grid: Grid) -> bool:
        """Whether the source itself failed on the copy, which is left for the real launch to show."""
        kernel, program, request = self.kernel, self.kernel.program, session.request
        assert program is not None and session.arch is not None
        granted = grant(request.ration, kernel, grid, session.tuning.config)
        if granted is None:
            return False
        try:
            if prints(program):
                raise Unsupported("it prints")
            copies = Copies(program, kernel.source, self.arguments, self.resolve)
            check = CrossCheck(
                program, kernel.source, grid, copies, session.arch, request.timeout, granted.programs
            )
            try:
                check.run_source()
            except KernelFault:
                if _thread.rehearses and not copies.has_raw_addresses:
                    raise
                return True
            if check.run_compiled(self._compiled()):
                session.ran(kernel.name, "ptx")
        except (Unsupported, BuildError) as error:
            self._note_unchecked(session, str(error).partition("\n")[0])
        granted.settle()
        return False

    def _note_unchecked(self, session: Recording, reason: str) -> None:
        session.note(f"the compiled code of {self.kernel.name} was not checked: {reason}")

    def _compiled(self) -> Compiled:
        compiled, allocator = self.kernel.compiled, _allocation._allocator.get()
        if compiled.global_scratch_size and isinstance(allocator, _allocation.NullAllocator):
            allocator(compiled.global_scratch_size, compiled.global_scratch_align, None)  # which raises
        return compiled
