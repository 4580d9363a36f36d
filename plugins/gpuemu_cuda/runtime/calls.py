"""Calls in both directions: of native code by Python, and of the runtime by native code."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpuemu_core.sdk.basics import KernelFault, Kind, Unsupported, remark
from gpuemu_core.sdk.kernels import SessionRequest
from gpuemu_cuda.runtime import sites
from gpuemu_cuda.runtime.heap import Block, Heap
from gpuemu_cuda.runtime.host_memory import Pending
from gpuemu_cuda.runtime.launchers import Launching, PlainLauncher
from gpuemu_cuda.runtime.visits import Visit, with_lines
from gpuemu_device.archs import find_arch
from gpuemu_device.launches import Grid, LaunchResult
from gpuemu_device.recording import Recording, emulating
from gpuemu_device.streams.clocks import DEFAULT_STREAM, Stream
from gpuemu_device.streams.timeline import Timeline
from gpuemu_ptx.engine.spans import Span
from gpuemu_ptx.syntax.names import is_library

HEAP = Heap()
LOCK = threading.RLock()  # the runtime does one thing at a time
_open: list[tuple[int, Visit]] = []  # with the thread that began each


class Failure(Exception):
    """The call returns this error, as on a GPU. `defect` says that correct code never causes it."""

    def __init__(self, error: str, reason: str = "", defect: Kind | None = None) -> None:
        super().__init__(reason or error)
        self.error, self.reason, self.defect = error, reason, defect
        self.kernel: str | None = None  # whose launch failed


@dataclass
class Call:
    """One call of a function of the runtime."""

    name: str
    frames: sites.Frames
    visit: Visit
    stream: Stream = DEFAULT_STREAM  # of the work that it does
    per_thread: bool = False  # the caller was compiled so that stream 0 is its thread's own

    @property
    def timeline(self) -> Timeline:
        return self.visit.session.timeline

    @property
    def where(self) -> str:
        return sites.mark(self.frames)

    @functools.cached_property
    def launcher(self) -> Launching:
        locate = functools.partial(sites.place_of, self.frames)
        return self.visit.launcher(self.visit.session, self.name, self.stream, locate)

    def refusal(self, what: str) -> Unsupported:
        return Unsupported(f"{self.name} at {self.where}: gpuemu does not emulate {what}; run this on a GPU")

    def wait_for_device(self) -> None:
        """As part of a call that takes memory away."""
        self.timeline.require_safe()
        self.timeline.drain_all()
        self.visit.synchronise()

    def block_at(self, address: int) -> Block | None:
        """What holds an address, ready for use until the call returns. None for the host's own memory."""
        if block := HEAP.around(address):
            HEAP.show(block)
            return block
        buffer = self.launcher.resolve(address)
        return None if buffer is None else Block(Span(buffer), "tensor")

    def run(
        self, grid: Sequence[int], execute: Callable[[Grid], LaunchResult], *, library: bool = False
    ) -> None:
        """Does work on the device, which counts as a launch of `name`."""

        def watched(sizes: Grid) -> LaunchResult:
            try:
                result = execute(sizes)
            except KernelFault as fault:
                self.visit.report_complaints()
                if is_library(fault.details.get("file", "")):
                    fault.args = (f"{fault}; launched at {self.where}",)
                raise with_lines(fault) from None
            written = filter(None, (HEAP.around(buffer.address) for buffer in result.written))
            self.visit.unread.update(block for block in written if block.host_sees)
            return result

        self.launcher.run(grid, {}, watched, library=library)


def put(address: int, kind: Any, value: Any) -> None:
    """Stores a result through one of the caller's pointers."""
    if not address:
        raise Failure("cudaErrorInvalidValue")
    kind.from_address(address).value = value


def put_word(address: int, value: int) -> None:
    put(address, ctypes.c_uint64, value)


def put_int(address: int, value: int) -> None:
    put(address, ctypes.c_int32, value)


def word_at(address: int, size: int = 8) -> int:
    if not address:
        raise Failure("cudaErrorInvalidValue")
    return int.from_bytes(ctypes.string_at(address, size), "little")


def new_visit() -> Visit:
    if session := emulating():
        from gpuemu_device.engines import Launcher

        return Visit(session, Launcher)
    # As when a library's static constructors run. With no record to be on, a finding is printed.
    request = SessionRequest()
    session = Recording(request, find_arch(request.arch))
    session.tell = _print
    return Visit(session, PlainLauncher)


def _print(event: str, text: str) -> None:
    if event != "launch":
        remark(f"{event}: {text}")


def open_visit() -> Visit | None:
    """This thread's. One that native code started has no session, and takes part in the latest visit."""
    thread, visits = threading.get_ident(), _open[::-1]
    own = next((visit for owner, visit in visits if owner == thread), None)
    return own or (visits[0][1] if visits and not emulating() else None)


PENDING = Pending(open_visit)


@contextlib.contextmanager
def visiting(visit: Visit) -> Iterator[None]:
    entry = threading.get_ident(), visit
    _open.append(entry)
    PENDING.follow(visit)
    try:
        yield
    finally:
        _open.remove(entry)
        with LOCK:
            visit.finish()


@contextlib.contextmanager
def native_call() -> Iterator[Visit]:
    """Goes around a call into an extension, and raises what the runtime could not raise through it."""
    visit = new_visit()
    try:
        with visiting(visit):
            yield visit
    except Exception:
        if visit.stopped_by is None:
            raise
    if visit.stopped_by is not None:
        raise visit.stopped_by
