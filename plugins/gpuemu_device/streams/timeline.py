"""The streams of one emulated device: what their calls mean, in a capture and out of one."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gpuemu_core.sdk.basics import KernelFault
from gpuemu_device.buffers import Buffer
from gpuemu_device.streams.backlog import Backlog
from gpuemu_device.streams.clocks import DEFAULT_STREAM, Clock, Clocks, Locator, Stream, Work, is_blocking
from gpuemu_device.streams.footprints import Trace
from gpuemu_device.streams.graphs import Capture, Executable, Graph, Mode, Node
from gpuemu_device.streams.loans import Loans
from gpuemu_device.streams.races import Access, Races
from gpuemu_device.streams.recycling import Recycling

_FIRST_LAUNCHES, _SMALL_BYTES = 4, 1 << 20
# Whatever stands for a stream that the user's code holds, which may outlast a session.
SIDE_STREAMS: weakref.WeakSet[object] = weakref.WeakSet()
# As cudaGetErrorString has them.
_ERRORS = {
    "InvalidValue": "invalid argument",
    "IllegalState": "the operation cannot be performed in the present state",
    "CapturedEvent": "operation not permitted on an event last recorded in a capturing stream",
    "StreamCaptureUnsupported": "operation not permitted when stream is capturing",
    "StreamCaptureInvalidated": "operation failed due to a previous error during capture",
    "StreamCaptureMerge": "operation would result in a merge of separate capture sequences",
    "StreamCaptureUnmatched": "capture was not ended in the same stream as it began",
    "StreamCaptureUnjoined": "capturing stream has unjoined work",
    "StreamCaptureIsolation": "dependency created on uncaptured work in another stream",
    "StreamCaptureImplicit": "operation would make the legacy stream depend on a capturing blocking stream",
    "StreamCaptureWrongThread": ("attempt to terminate a thread-local capture sequence from another thread"),
}


class StreamError(RuntimeError):
    """A GPU refuses the call too. `name` is that of its cudaError."""

    def __init__(self, name: str) -> None:
        super().__init__(f"CUDA error: {_ERRORS[name]}")
        self.name, self.reason = f"cudaError{name}", _ERRORS[name]


@dataclass(frozen=True)
class Mark:
    """What an event holds once it is recorded: a clock, or in a capture, nodes."""

    clocks: Clocks  # in a later session, all that it marks is done
    clock: Clock
    seconds: float
    capture: Capture | None = None
    nodes: tuple[Node, ...] = ()


class _Thread(threading.local):
    mode: Mode = "global"


class Timeline:
    """All threads of the host count as one: what one has waited for, the others may rely on."""

    def __init__(self) -> None:
        self.clocks = Clocks()
        self.races = Races(self.clocks)
        self.lock = threading.RLock()
        # Streams may overlap from here on, so it pays to learn exactly which bytes each launch touches.
        self.is_shared = False
        # A caller has queued the inputs, so a new stream could do nothing without waiting for the default one.
        self.has_late_inputs = False
        self._launches = Counter[str]()
        self._asked: set[Stream] = set()  # the last query of each found it busy
        self.captures: dict[Stream, Capture] = {}
        self.thread = _Thread()
        self.recycling = Recycling(self.clocks, self.races)
        self.backlog = Backlog(self.clocks, self.races)
        self.loans = Loans(self.clocks, self.races)

    def issue(
        self, name: str, locate: Locator, stream: Stream, accesses: Iterable[Access]
    ) -> tuple[Work, KernelFault | None]:
        """Enters work on a stream. Also returns its first race."""
        with self.lock:
            self.is_shared |= stream != DEFAULT_STREAM
            if self.is_shared:
                self.backlog.clear()
            work = self.clocks.issue(name, locate, stream)
            faults = [self.races.record(work, access) for access in accesses]
        return work, next(filter(None, faults), None)

    def check(self, name: str, locate: Locator, stream: Stream | None, access: Access) -> KernelFault | None:
        """The race of an access that leaves no trace. The host's stream is None."""
        with self.lock:
            if stream not in (None, DEFAULT_STREAM):
                self.backlog.clear()
            if stream is not None:
                self.clocks.wait(stream, {})
            return self.races.check(name, locate, stream, access)

    def traced_bytes(self, kernel: str, stream: Stream) -> float:
        """The largest allocation in which a launch should find the very bytes that it touches.

        That takes time, so code with one stream does without. But a stream that is yet to be created may
        overlap with this launch, so a kernel's first few are traced on small allocations.
        """
        self._launches[kernel] += 1
        if self.is_shared or stream != DEFAULT_STREAM or SIDE_STREAMS:
            return math.inf
        return _SMALL_BYTES if self._launches[kernel] <= _FIRST_LAUNCHES and not self.has_late_inputs else 0

    def trace(self, kernel: str, stream: Stream, host_sees: Callable[[Buffer], bool | None]) -> Trace:
        """`host_sees` is None for memory that no other launch can reach."""
        limit = self.traced_bytes(kernel, stream)
        return Trace(
            lambda buffer: (seen := host_sees(buffer)) is not None and (seen or buffer.nbytes <= limit)
        )

    def record(self, stream: Stream) -> Mark:
        with self.lock:
            if capture := self.capture_of(stream):
                return Mark(self.clocks, {}, 0.0, capture, capture.frontiers[stream])
            return Mark(self.clocks, self.clocks.now(stream), time.perf_counter())

    def wait(self, stream: Stream, mark: Mark | None) -> None:
        """An event that was never recorded holds nothing back."""
        with self.lock:
            self.is_shared = True
            capture = self.capture_of(stream)
            if mark is None:
                return
            if mark.capture:
                self._join(stream, capture, mark.capture, mark.nodes)
            elif capture:
                raise _spoil([capture], "StreamCaptureIsolation")
            elif mark.clocks is self.clocks:
                self.clocks.wait(stream, mark.clock)

    def record_into(self, keep: Callable[[Mark], None], stream: Stream, *, external: bool) -> None:
        """In a capture, an external event is recorded anew by each replay."""
        if external and (capture := self.capture_of(stream)):
            capture.add(stream, "EventRecord", lambda timeline, branch: keep(timeline.record(branch)))
        else:
            keep(self.record(stream))

    def wait_for(self, mark: Callable[[], Mark | None], stream: Stream, *, external: bool) -> None:
        if external and (capture := self.capture_of(stream)):
            capture.add(stream, "WaitEvent", lambda timeline, branch: timeline.wait(branch, mark()))
        else:
            self.wait(stream, mark())

    def follow(self, stream: Stream, other: Stream) -> None:
        self.wait(stream, self.record(other))

    def synchronise(self) -> None:
        if self.captures:
            raise _spoil(self.captures.values(), "StreamCaptureUnsupported")
        self.has_late_inputs = False
        self.drain_all()

    def finish(self) -> None:
        """The device is about to go. What the host has not waited for by now, it never will."""
        self.loans.call_in()
        self.drain_all()

    def drain_all(self) -> None:
        with self.lock:
            self.clocks.synchronise()
            self._asked.clear()
        self._waited()

    def synchronise_stream(self, stream: Stream) -> None:
        self.forbid_capture(stream)
        self.require_safe()
        self.has_late_inputs = False
        self.drain(stream)

    def drain(self, stream: Stream) -> None:
        """The host waits for a stream as part of a call that is allowed during a capture."""
        with self.lock:
            self.clocks.host_waits(self.clocks.now(stream))
        self._waited()

    def synchronise_event(self, mark: Mark | None) -> None:
        if mark and mark.capture and mark.capture in self.captures.values():
            mark.capture.is_valid = False
        self.require_uncaptured(mark)
        self.require_safe()
        if mark and mark.clocks is self.clocks:
            with self.lock:
                self.clocks.host_waits(mark.clock)
            self._waited()

    def query_stream(self, stream: Stream) -> bool:
        self.forbid_capture(stream)
        self.require_safe()
        return self.query_event(Mark(self.clocks, self.clocks.latest(stream), 0.0))

    def query_event(self, mark: Mark | None) -> bool:
        """Work that nobody waited for is not ready at the first asking, so a query alone is no wait."""
        with self.lock:
            pending = self.clocks.pending(mark.clock) if mark and mark.clocks is self.clocks else set()
            if not pending <= self._asked:
                self.require_safe()
                self._asked |= pending
                return False
            self._asked -= pending
        self.synchronise_event(mark)
        return True

    def can_time(self, *marks: Mark) -> bool:
        """The time between events is known once both are done. Asking too soon counts as a query."""
        for mark in marks:
            self.require_uncaptured(mark)
        with self.lock:
            early = [mark for mark in marks if mark.clocks is self.clocks and self.clocks.pending(mark.clock)]
        return all(map(self.query_event, early))

    def require_uncaptured(self, mark: Mark | None) -> None:
        if mark and mark.capture:
            raise StreamError("CapturedEvent" if mark.capture in self.captures.values() else "InvalidValue")

    def require_safe(self) -> None:
        """For a call that no graph could repeat, and that a capture's mode may therefore forbid."""
        if self.captures and (mode := self.thread.mode) != "relaxed":
            thread = threading.get_ident()
            forbidding = [
                each
                for each in self.captures.values()
                if (each.mode != "relaxed" if each.thread == thread else each.mode == mode == "global")
            ]
            if forbidding:
                raise _spoil(forbidding, "StreamCaptureUnsupported")

    def capture_of(self, stream: Stream) -> Capture | None:
        """Where work for this stream goes, if it is not to be done now."""
        if not self.captures:
            return None
        if stream == DEFAULT_STREAM and (blocking := self.blocking_captures()):
            raise _spoil(blocking, "StreamCaptureImplicit")
        capture = self.captures.get(stream)
        if capture and not capture.is_valid:
            raise StreamError("StreamCaptureInvalidated")
        return capture

    def blocking_captures(self) -> list[Capture]:
        return [capture for stream, capture in self.captures.items() if is_blocking(stream)]

    def spoil_capture(self, stream: Stream) -> None:
        """Work that was meant for this stream has been refused."""
        if capture := self.captures.get(stream):
            capture.is_valid = False

    def forbid_capture(self, stream: Stream) -> None:
        if capture := self.capture_of(stream):
            raise _spoil([capture], "StreamCaptureUnsupported")

    def begin_capture(self, stream: Stream, mode: Mode) -> Capture:
        if stream == DEFAULT_STREAM:
            raise StreamError("StreamCaptureUnsupported")
        if stream in self.captures:
            raise StreamError("IllegalState")
        capture = self.captures[stream] = Capture(stream, mode, frontiers={stream: ()})
        return capture

    def end_capture(self, stream: Stream) -> Graph:
        capture = self.captures.get(stream)
        if capture is None:
            raise StreamError("IllegalState")
        if stream != capture.origin:
            raise _spoil([capture], "StreamCaptureUnmatched")
        for each in capture.frontiers:
            del self.captures[each]
        if capture.mode != "relaxed" and capture.thread != threading.get_ident():
            raise StreamError("StreamCaptureWrongThread")
        if not capture.is_valid:
            raise StreamError("StreamCaptureInvalidated")
        if not capture.is_joined():
            raise StreamError("StreamCaptureUnjoined")
        return capture.graph

    def launch(self, executable: Executable, stream: Stream) -> None:
        self.forbid_capture(stream)
        self.is_shared |= bool(executable.side_branches)
        for branch in executable.side_branches:
            self.races.name(branch, "a branch of a graph")
        executable.run(self.clocks, stream, lambda step, branch: step(self, branch))

    def _join(self, stream: Stream, own: Capture | None, other: Capture, nodes: tuple[Node, ...]) -> None:
        if other not in self.captures.values():
            raise _spoil([own] if own else [], "InvalidValue")
        if own and own is not other:
            raise _spoil([own, other], "StreamCaptureMerge")
        if stream == DEFAULT_STREAM:
            raise _spoil([other], "StreamCaptureImplicit")
        self.captures[stream] = other
        other.frontiers[stream] = tuple(dict.fromkeys((*other.frontiers.get(stream, ()), *nodes)))

    def _waited(self) -> None:
        with self.lock:
            self.loans.settle()


def _spoil(captures: Iterable[Capture], error: str) -> StreamError:
    for capture in captures:
        capture.is_valid = False
    return StreamError(error)
