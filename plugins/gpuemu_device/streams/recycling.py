"""What a caching allocator does with freed memory: it hands it out again on the same stream, without waiting.

Here no memory is really shared. Instead, a new allocation inherits the unfinished work on each freed one that
could have served it, since which of them does depends on all else that the process has allocated.
"""

from __future__ import annotations

import weakref
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from gpuemu_device.streams.clocks import DEFAULT_STREAM, Clocks, Stream
from gpuemu_device.streams.races import Earlier, History, Races

# torch rounds sizes up to the first, and keeps those up to the second in a pool of their own.
_ROUNDING, _SMALL = 512, 1 << 20


@dataclass
class Tenancy:
    home: Stream | None = DEFAULT_STREAM  # None in a graph's private pool
    recorded: set[Stream] = field(default_factory=set)  # streams that the allocator waits for


# An allocation may outlive its session.
TENANCIES: weakref.WeakKeyDictionary[Any, Tenancy] = weakref.WeakKeyDictionary()


class Recycling:
    def __init__(self, clocks: Clocks, races: Races) -> None:
        self._clocks, self._races = clocks, races
        self._watched: dict[History, weakref.ref[Any]] = {}
        self._freed: deque[tuple[History, Tenancy, int]] = deque()  # by the garbage collector, at any time
        # By home, then by a user's stream and the size: the latest work.
        self._free: dict[Stream, dict[tuple[Stream, int], Earlier]] = defaultdict(dict)

    def used(self, owner: Any, storage: Any, size: int) -> None:
        """The memory is free once `storage` has gone."""
        history = self._races.history(owner)
        if history not in self._watched:
            entry, freed = (history, TENANCIES.setdefault(owner, Tenancy()), _rounded(size)), self._freed
            self._watched[history] = weakref.ref(storage, lambda _: freed.append(entry))

    def allocated(self, owner: Any, stream: Stream, size: int) -> None:
        if stream != DEFAULT_STREAM:
            TENANCIES[owner] = Tenancy(stream)
        while self._freed:
            self._take_back(*self._freed.popleft())
        size, free, latest = _rounded(size), self._free[stream], dict[Stream, Earlier]()
        for (user, room), earlier in list(free.items()):
            if self._clocks.is_done(earlier.work):
                del free[user, room]
            elif 0 < size <= room and (size <= _SMALL) == (room <= _SMALL):
                latest[user] = max(earlier, latest.get(user, earlier), key=_tick)
        if latest:
            history = self._races.history(owner)
            history.tenants, history.home = list(latest.values()), stream

    def _take_back(self, history: History, tenancy: Tenancy, size: int) -> None:
        del self._watched[history]
        if tenancy.home is not None:
            free = self._free[tenancy.home]
            for earlier in history.latest():
                if earlier.work.stream not in tenancy.recorded:
                    key = earlier.work.stream, size
                    free[key] = max(earlier, free.get(key, earlier), key=_tick)


def _rounded(size: int) -> int:
    return -(-size // _ROUNDING) * _ROUNDING


def _tick(earlier: Earlier) -> int:
    return earlier.work.tick
