"""What keeps a session's books on the runtime's work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from gpuemu_cuda.runtime import sites
from gpuemu_device.buffers import Buffer
from gpuemu_device.launches import Grid, LaunchResult
from gpuemu_device.recording import Recording
from gpuemu_device.streams.clocks import Locator, Stream
from gpuemu_device.streams.footprints import tracing
from gpuemu_device.streams.launches import ENGINE_MEMORY, Touched, launch_touches, own_access


class Launching(Protocol):
    """What the runtime needs of `gpuemu_device.engines.Launcher`, which a program does without."""

    def resolve(self, address: int) -> Buffer | None: ...

    def host_sees(self, buffer: Buffer) -> bool | None: ...

    def copied(self, source: Buffer | None, target: Buffer) -> None: ...

    def issue(self, touched: Iterable[Touched]) -> None: ...

    def watch_frees(self) -> Callable[[], None]: ...

    def run(
        self,
        grid: Sequence[int],
        constants: Mapping[str, int],
        execute: Callable[[Grid], LaunchResult],
        *,
        library: bool = False,
    ) -> None: ...


class PlainLauncher:
    """For where there are no tensors."""

    def __init__(self, session: Recording, kernel: str, stream: Stream, locate: Locator) -> None:
        self._session, self._kernel, self._stream, self._locate = session, kernel, stream, locate

    def resolve(self, address: int) -> Buffer | None:
        return None

    def host_sees(self, buffer: Buffer) -> bool | None:
        return ENGINE_MEMORY.get(buffer)

    def copied(self, source: Buffer | None, target: Buffer) -> None:
        """No oracle asks how a program's values were rounded."""

    def issue(self, touched: Iterable[Touched]) -> None:
        _, race = self._session.timeline.issue(
            self._kernel, self._locate, self._stream, map(own_access, touched)
        )
        if race:
            raise race

    def watch_frees(self) -> Callable[[], None]:
        """The heap remembers its own freed blocks."""
        return lambda: None

    def run(
        self,
        grid: Sequence[int],
        constants: Mapping[str, int],
        execute: Callable[[Grid], LaunchResult],
        *,
        library: bool = False,
    ) -> None:
        x, y, z = grid
        self._session.launched(self._kernel, grid, constants)
        self._session.launches.clear()  # it has told of the launch, and a program may make millions
        with tracing(trace := self._session.timeline.trace(self._kernel, self._stream, self.host_sees)):
            result = execute((x, y, z))
        self.issue(launch_touches(result.read, result.written, trace, ()))
        for warning in result.warnings:
            self._session.note(sites.with_lines(warning))
