"""Happens-before between streams and the host, as vector clocks.

Work is done at once, in the order in which it is issued. These clocks say which of that order a GPU promises.
"""

from __future__ import annotations

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

# A stream is its handle, so Python and native code can hand each other one.
Stream = int
Clock = dict[Stream, int]  # for each stream, the tick of its latest work that is known to be done
Locator = Callable[[], tuple[str, int] | None]  # a line of native code is slow to find

DEFAULT_STREAM = 0  # the legacy one
FIRST_HANDLE = 0x57AE_0000_0000_0000  # no address, so no other library's stream
_LEGACY, PER_THREAD = 1, 2
_BLOCKING = 8
_handles = itertools.count(FIRST_HANDLE, 16)


def new_handle() -> int:
    return next(_handles)


def new_stream(*, blocking: bool = False) -> Stream:
    """A blocking stream waits for the default stream, which waits for it."""
    return new_handle() | _BLOCKING * blocking


def is_blocking(stream: Stream) -> bool:
    return bool(stream & _BLOCKING)


class _Current(threading.local):
    stream = DEFAULT_STREAM
    own_default: Stream | None = None
    # Sets `stream` where something else decides it, as autograd does for each step of a backward pass.
    steer: Callable[[], None] | None = None


current = _Current()


def current_stream() -> Stream:
    if current.steer:
        current.steer()
    return current.stream


def stream_at(handle: int) -> Stream:
    """Two handles are names: cudaStreamLegacy and cudaStreamPerThread."""
    if handle == PER_THREAD:
        current.own_default = current.own_default or new_stream(blocking=True)
        return current.own_default
    return DEFAULT_STREAM if handle == _LEGACY else handle


class Work(NamedTuple):
    """A launch, an op or a copy."""

    name: str
    locate: Locator
    stream: Stream
    tick: int


class Clocks:
    def __init__(self) -> None:
        self._tick = 0
        self._floor = 0  # all work up to this tick is done
        self._streams: dict[Stream, Clock] = defaultdict(dict)
        self._host: Clock = {}  # what it has waited for, which all that it issues then follows
        # What a callback or a flag may have told the host, by means that are not seen here.
        self._told: Clock = {}

    def issue(self, name: str, locate: Locator, stream: Stream) -> Work:
        self._tick += 1
        self._clock(stream)[stream] = self._tick
        return Work(name, locate, stream, self._tick)

    def now(self, stream: Stream) -> Clock:
        return dict(self._clock(stream))

    def latest(self, stream: Stream) -> Clock:
        """As `now`, but a stream with nothing in it does not come to wait for the default stream."""
        return self.now(stream) if stream == DEFAULT_STREAM else dict(self._streams[stream])

    def wait(self, stream: Stream, clock: Clock) -> None:
        _merge(self._clock(stream), clock)

    def host_waits(self, clock: Clock) -> None:
        _merge(self._host, clock)

    def tell_host(self, stream: Stream) -> None:
        _merge(self._told, self._clock(stream))

    def synchronise(self) -> None:
        self._floor = self._tick
        for known in (self._streams, self._host, self._told):
            known.clear()

    def is_done(self, work: Work) -> bool:
        return work.tick <= self._floor or work.tick <= self._host.get(work.stream, 0)

    def pending(self, clock: Clock) -> set[Stream]:
        """The streams whose part of this the host has not waited for."""
        return {each for each, tick in clock.items() if tick > max(self._floor, self._host.get(each, 0))}

    def precedes(self, work: Work, stream: Stream | None) -> bool:
        """Whether what that stream does now must come after `work`. None is the host."""
        known = self._told if stream is None else self._streams[stream]
        return work.tick <= known.get(work.stream, 0) or self.is_done(work)

    def _clock(self, stream: Stream) -> Clock:
        clock = self._streams[stream]
        if stream == DEFAULT_STREAM:
            for other in filter(is_blocking, self._streams):
                _merge(clock, self._streams[other])
        elif is_blocking(stream):
            _merge(clock, self._streams[DEFAULT_STREAM])
        return clock


def _merge(clock: Clock, other: Clock) -> None:
    for stream, tick in other.items():
        if tick > clock.get(stream, 0):
            clock[stream] = tick
