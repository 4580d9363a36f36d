"""Which engine runs a launch."""

from __future__ import annotations

from collections.abc import Sequence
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
from gpuemu_triton.compiled.copies import Copies, TooLarge
from gpuemu_triton.compiled.cross_check import CrossCheck
from gpuemu_triton.compiled.launch import blocks_of, launch_compiled
from gpuemu_triton.compiled.parameters import named_views
from gpuemu_triton.compiled.ration import Grant, grant
from gpuemu_triton.compiled.specialisation import Specialisation
from gpuemu_triton.engine.launch import launch
from gpuemu_triton.ir.program import Program
from gpuemu_triton.runtime.rehearsals import Rehearsal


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
        granted = None if is_compiled else self._grant(session, grid)
        fault = granted and self._cross_check(session, grid, granted)
        session.ran(kernel.name, "ptx" if is_compiled else "ttir")
        result = self._run_compiled(session, grid) if is_compiled else self._run_source(session, grid)
        if granted and fault:
            granted.settle()
            self._note_unchecked(session, f"it cannot be run on a copy of its memory ({fault.kind})")
        return result

    def rehearse(self, session: Recording, grid: Grid, rehearsal: Rehearsal) -> None:
        granted = None if self.kernel.beyond_ttir or 0 in grid else self._grant(session, grid, owed_only=True)
        if granted:
            rehearsal.was_owed = True
            self._cross_check(session, grid, granted, is_rehearsal=True)

    @property
    def _program(self) -> Program:
        assert self.kernel.program is not None
        return self.kernel.program

    def _grant(self, session: Recording, grid: Grid, *, owed_only: bool = False) -> Grant | None:
        request = session.request
        if request.engine != "auto" or request.exact or request.sample or request.muted:
            return None
        views = named_views(self.kernel.source, self.arguments)
        longest = max((size for _, view in views for size in view.shape), default=1)
        return grant(request.ration, self.kernel, grid, longest, session.tuning.config, owed_only=owed_only)

    def _run_source(self, session: Recording, grid: Grid) -> LaunchResult:
        request, program = session.request, self._program
        return launch(
            program.with_rounded_loop_sums if request.rounds_loop_sums else program,
            grid,
            self.arguments,
            exact=request.exact,
            timeout=request.timeout,
            resolve=self.resolve,
            selection=select(session, grid, self.kernel.name),
            tally=session.tally,
            work=session.work,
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
                tally=session.tally,
                work=session.work,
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

    def _cross_check(
        self, session: Recording, grid: Grid, granted: Grant, *, is_rehearsal: bool = False
    ) -> KernelFault | None:
        """Gives a fault that the source itself showed on the copy, which is for the real launch to raise."""
        kernel, program, request = self.kernel, self._program, session.request
        assert session.arch is not None
        try:
            copies = Copies(program, kernel.source, self.arguments, self.resolve)
            check = CrossCheck(
                program, kernel.source, grid, copies, session.arch, request.timeout, granted.programs
            )
            try:
                check.run_source()
            except KernelFault as fault:
                if not copies.has_raw_addresses and (is_rehearsal or fault.kind == "timeout"):
                    raise
                return fault
            try:
                is_conclusive = check.run_compiled(self._compiled())
            except KernelFault:
                session.ran(kernel.name, "ptx")
                raise
            if is_conclusive:
                session.ran(kernel.name, "ptx")
            granted.settle(is_conclusive=is_conclusive)
        except TooLarge:
            pass  # a later launch may be smaller, and results name a kernel that had none
        except (Unsupported, BuildError) as error:
            self._note_unchecked(session, str(error).partition("\n")[0])
            granted.settle()
        return None

    def _note_unchecked(self, session: Recording, reason: str) -> None:
        # Nobody reads the notes of an `emulate()` block.
        say = session.warn if session.request.spans == "block" else session.note
        say(f"the compiled code of {self.kernel.name} was not checked: {reason}")

    def _compiled(self) -> Compiled:
        compiled, allocator = self.kernel.compiled, _allocation._allocator.get()
        if compiled.global_scratch_size and isinstance(allocator, _allocation.NullAllocator):
            allocator(compiled.global_scratch_size, compiled.global_scratch_align, None)  # which raises
        return compiled
