"""What the device does for an engine: it finds a launch's memory, and keeps the books on what it did."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gpuemu_core.sdk.showing import note_launch
from gpuemu_core.sdk.traces import Place
from gpuemu_device.buffers import Buffer, View
from gpuemu_device.launches import Grid, LaunchResult, checked_grid
from gpuemu_device.pages import project_reads
from gpuemu_device.recording import Recording, here, unsupported
from gpuemu_device.streams.clocks import Locator, Stream, current_stream, stream_at
from gpuemu_device.streams.footprints import tracing
from gpuemu_device.streams.graphs import Capture
from gpuemu_device.streams.launches import ENGINE_MEMORY, Touched, launch_touches, own_access
from gpuemu_device.streams.races import Access
from gpuemu_device.torch_cuda import frozen, ordering, precision, touches
from gpuemu_device.torch_cuda.storage import MEMORY, Allocation, allocation_of, unobserved, view_of


class Launcher:
    """One launch of one kernel. An engine reaches memory through this, and then calls `run`."""

    def __init__(
        self, session: Recording, kernel: str, stream: int | None = None, locate: Locator | None = None
    ) -> None:
        """By default the stream is torch's current one, and the place is the user's line of Python."""
        self._session, self._kernel = session, kernel
        self._stream = current_stream() if stream is None else stream_at(stream)
        self._locate = locate or here()
        self._reached: dict[Buffer, Allocation] = {}
        self._arguments: list[tuple[str, View]] = []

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
            self._arguments.append((name, view := view_of(tensor, allocation)))
            return view

    def resolve(self, address: int) -> Buffer | None:
        """The allocation that a raw address lies in."""
        found = MEMORY.holding(address)
        return None if found is None else self._reached.setdefault(found.buffer, found).buffer

    def host_sees(self, buffer: Buffer) -> bool | None:
        """None for memory that is neither a tensor's nor an engine's lasting own."""
        return self._reached[buffer].pinned if buffer in self._reached else ENGINE_MEMORY.get(buffer)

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
        On a stream that is being captured, `execute` is kept, and called at each replay of the graph.
        """
        session = self._session
        if (capture := session.timeline.capture_of(self._stream)) is not None:
            with session.attempting(self._kernel):
                return self._capture(capture, checked_grid(grid), constants, execute)
        trace = session.timeline.trace(self._kernel, self._stream, self.host_sees)
        with session.attempting(self._kernel):
            sizes = checked_grid(grid)
            if 0 in sizes:
                return
            session.launched(self._kernel, sizes, constants)
            if not (library or session.tuning.in_trial):
                note_launch(self._kernel, sizes)
            if session.request.muted and not (library or session.tuning.is_generated):
                return
            with tracing(trace):
                result = self._traced(sizes, execute) if session.trace else execute(sizes)
            self.issue(launch_touches(result.read, result.written, trace, self._arguments))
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

    def issue(self, touched: Iterable[Touched]) -> None:
        """Enters the work on its stream, and raises its race with another's. `run` does this itself."""
        accesses = [self._access(each) for each in touched]
        ordering.issue(self._session, self._kernel, self._locate, self._stream, accesses)

    def watch_frees(self) -> Callable[[], None]:
        """For a graph: what raises at a replay if any tensor that was reached so far has been freed."""
        return frozen.watch_frees(self._kernel, self._locate, self._reached)

    def _traced(self, grid: Grid, execute: Callable[[Grid], LaunchResult]) -> LaunchResult:
        session = self._session
        assert session.trace is not None
        tensors = [view.traced(name) for name, view in self._arguments]
        # Finding the line of a launch in native code takes a tenth of a second, which a campaign need not spend.
        place = (self._locate() if session.trace.room else None) or ("", 0)
        work = session.trace.begin(self._kernel, Place(*place), grid, tensors)
        session.work = work if work.room else None
        try:
            result = execute(grid)
        finally:
            session.work = None
        for buffer in result.written:
            work.writes[buffer] = [place for written, place in result.store_lines if written is buffer]
        return result

    def _access(self, touched: Touched) -> Access:
        if allocation := self._reached.get(touched.buffer):
            return touches.access(allocation, touched.touch, touched.footprint, touched.label)
        return own_access(touched)

    def _capture(
        self,
        capture: Capture,
        grid: Grid,
        constants: Mapping[str, int],
        execute: Callable[[Grid], LaunchResult],
    ) -> None:
        tuning = self._session.tuning
        if tuning.in_trial and self._session.request.config is None:
            self._session.timeline.synchronise()  # as timing the trial would, which no capture allows
        if tuning.in_trial or 0 in grid:
            return
        require_alive, config = self.watch_frees(), (tuning.config, tuning.configs)

        def step(_: object, stream: Stream) -> None:
            require_alive()
            # `execute` may reach memory through this very object.
            session = self._session = frozen.replaying()
            self._stream, outer = stream, (session.tuning.config, session.tuning.configs)
            session.tuning.config, session.tuning.configs = config
            try:
                self.run(grid, constants, execute)
            finally:
                session.tuning.config, session.tuning.configs = outer

        capture.add(self._stream, "Kernel", step)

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
