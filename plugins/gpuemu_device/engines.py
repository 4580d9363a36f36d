"""What the device does for an engine: it finds a launch's memory, and keeps the books on what it did."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpuemu_device.buffers import Buffer, View
from gpuemu_device.launches import Grid, LaunchResult, checked_grid
from gpuemu_device.pages import project_reads
from gpuemu_device.recording import Recording, unsupported
from gpuemu_device.torch_cuda import precision
from gpuemu_device.torch_cuda.storage import MEMORY, Allocation, allocation_of, unobserved, view_of


class Launcher:
    """One launch of one kernel. An engine reaches memory through this, and then calls `run`."""

    def __init__(self, session: Recording, kernel: str) -> None:
        self._session, self._kernel = session, kernel
        self._reached: dict[Buffer, Allocation] = {}

    def view(self, name: str, tensor: Any) -> View | None:
        """The memory of a tensor argument; None if it is not on the device."""
        with unobserved():
            if tensor.is_cuda:
                raise unsupported(
                    f"argument {name!r} is on the real GPU; inside emulate(), pass x.to('cuda')"
                )
            allocation = allocation_of(tensor)
            if not (allocation.on_device or allocation.pinned or tensor.numel() == 0):
                return None
            self._reached[allocation.buffer] = allocation
            return view_of(tensor)

    def resolve(self, address: int) -> Buffer | None:
        """The allocation that a raw address lies in."""
        found = MEMORY.holding(address)
        return None if found is None else self._reached.setdefault(found.buffer, found).buffer

    def copied(self, source: Buffer | None, target: Buffer) -> None:
        """The engine's runtime moved bytes into `target`, from `source` if the device knows that."""
        target.inexact = True
        target.written_again()
        origin = self._reached.get(source) if source else None
        if allocation := self._reached.get(target):
            allocation.rounded = precision.coarsest([origin.rounded if origin else None, allocation.rounded])
        else:
            precision.consume(self._session, [origin])

    def run(
        self,
        grid: Sequence[int],
        constants: Mapping[str, int],
        execute: Callable[[Grid], LaunchResult],
        *,
        library: bool = False,
    ) -> None:
        """`execute` raises KernelFault for a defect, and Unsupported for code that it cannot run.

        `library`: the work is a vendor's, such as cuBLAS's, and so goes on in a muted session.
        """
        session = self._session
        with session.attempting(self._kernel):
            sizes = checked_grid(grid)
            if 0 in sizes:
                return
            session.launched(self._kernel, sizes, constants)
            if session.request.muted and not library:
                return
            result = execute(sizes)
        session.lost |= result.share is not None
        if session.request.sample and (library or result.share):
            for buffer in result.read:
                project_reads(buffer, None if library else result.share)
        for buffer in result.written:
            buffer.written_again()
        for allocation in self._reached.values():
            allocation.last_kernel = self._kernel
        for warning in result.warnings:
            session.note(warning)
        if not session.tuning.in_trial:
            self._carry_rounding(result)

    def _carry_rounding(self, result: LaunchResult) -> None:
        """From what the launch read to what it wrote."""
        session = self._session
        session.narrow(result.narrowings)
        session.replayable |= result.replayable
        inherited = precision.consume(session, [self._reached.get(buffer) for buffer in result.read])
        inexact = not (session.request.exact and result.exact) or any(
            buffer.inexact for buffer in result.read
        )
        stored = dict(result.rounded)
        for buffer in result.written:
            if allocation := self._reached.get(buffer):
                allocation.rounded = precision.coarsest([stored.get(buffer), inherited, allocation.rounded])
            elif buffer in stored:  # the engine's own memory, which is no result, so something will read it
                session.narrow([stored[buffer]])
            buffer.inexact |= inexact
