"""The accesses to each allocation that may still be under way, and the races of new ones with them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpuemu_core.sdk.basics import KernelFault
from gpuemu_device.streams.clocks import DEFAULT_STREAM, Clocks, Locator, Stream, Work
from gpuemu_device.streams.footprints import Footprint, Touch, first_shared_byte

_REMEMBERED = 1024  # distinct footprints, of one stream in one allocation
_VERBS = {Touch.READ: "reads", Touch.WRITE: "writes", Touch.ATOMIC: "updates"}


class Access(NamedTuple):
    owner: Any  # whatever stands for the allocation, and lives as long
    touch: Touch
    footprint: Footprint
    label: str  # for a finding: an argument's name, or what kind of memory it is
    host_address: int | None = None  # of the allocation, if the host can reach it too


class Earlier(NamedTuple):
    work: Work
    touch: Touch
    footprint: Footprint


class History:
    """By stream, the latest work for each distinct access, oldest first."""

    def __init__(self) -> None:
        self.streams: dict[Stream, dict[tuple[Touch, Footprint], Work]] = {}
        self.host_address: int | None = None
        # Work that still uses this memory as part of an allocation that has been freed.
        self.tenants: list[Earlier] = []
        self.home = DEFAULT_STREAM  # the stream on which they and it were allocated

    def unordered(self, clocks: Clocks, stream: Stream | None) -> Iterator[Earlier]:
        for other, accesses in self.streams.items():
            for (touch, footprint), work in reversed(accesses.items()) if other != stream else ():
                if clocks.precedes(work, stream):
                    break
                yield Earlier(work, touch, footprint)

    def latest(self) -> Iterator[Earlier]:
        """Of each stream."""
        for accesses in self.streams.values():
            key, work = next(reversed(accesses.items()))
            yield Earlier(work, *key)

    def written_since(self, since: Work) -> bool:
        return any(
            touch is not Touch.READ and work.tick > since.tick
            for accesses in self.streams.values()
            for (touch, _), work in accesses.items()
        )

    def add(self, clocks: Clocks, work: Work, key: tuple[Touch, Footprint]) -> None:
        accesses = self.streams.get(work.stream)
        if accesses is None or clocks.is_done(next(reversed(accesses.values()))):
            self.streams = {
                stream: kept
                for stream, kept in self.streams.items()
                if not clocks.is_done(next(reversed(kept.values())))
            }
            accesses = self.streams[work.stream] = {}
        accesses.pop(key, None)
        accesses[key] = work
        if len(accesses) > _REMEMBERED:
            del accesses[next(iter(accesses))]

    def add_earlier(self, work: Work, key: tuple[Touch, Footprint]) -> None:
        """`put_in_order` must follow."""
        accesses = self.streams.setdefault(work.stream, {})
        if accesses.setdefault(key, work).tick < work.tick:
            accesses[key] = work

    def put_in_order(self) -> None:
        for stream, accesses in self.streams.items():
            self.streams[stream] = dict(
                sorted(accesses.items(), key=lambda each: each[1].tick)[-_REMEMBERED:]
            )


class Races:
    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()
        self._host_visible: weakref.WeakSet[History] = weakref.WeakSet()
        self._names: dict[Stream, str] = {DEFAULT_STREAM: "the default stream"}
        self.watcher: Callable[[int, Touch, Footprint], None] | None = None  # of memory that the host sees

    def history(self, owner: Any) -> History:
        found = self._histories.get(owner)
        if found is None:
            found = self._histories[owner] = History()
        return found

    def record(self, work: Work, access: Access) -> KernelFault | None:
        """Returns the race, if there is one. The access counts either way."""
        history, fault = self.history(access.owner), None
        if history.tenants or len(history.streams) > (work.stream in history.streams):
            fault = self._race(history, work.name, work.locate, work.stream, access)
        history.add(self._clocks, work, (access.touch, access.footprint))
        if access.host_address is not None:
            history.host_address = access.host_address
            self._host_visible.add(history)
            if self.watcher:
                self.watcher(access.host_address, access.touch, access.footprint)
        return fault

    def check(self, name: str, locate: Locator, stream: Stream | None, access: Access) -> KernelFault | None:
        """For an access that is over when its call returns, such as the host's, whose stream is None."""
        history = self._histories.get(access.owner)
        return None if history is None else self._race(history, name, locate, stream, access)

    def pending_for_host(self) -> Iterator[tuple[int, Earlier]]:
        """With the address of each one's allocation."""
        for history in list(self._host_visible):
            for earlier in history.unordered(self._clocks, None):
                yield history.host_address or 0, earlier

    def fault(
        self, name: str, locate: Locator, stream: Stream | None, did: str, earlier: Earlier, **details: Any
    ) -> KernelFault:
        other = earlier.work
        text = (
            f"{self._actor(name, locate, stream)} {did} {self._actor(other.name, other.locate, other.stream)} "
            f"{_VERBS[earlier.touch]}; "
            + ("the host has not waited for that" if stream is None else "no wait orders the two")
        )
        details |= {"kernel": name, "other_kernel": other.name}
        for prefix, place in (("", locate() or other.locate()), ("other_", other.locate())):
            if place:
                details[f"{prefix}file"], details[f"{prefix}line"] = place
        return KernelFault("race", text, details)

    def name(self, stream: Stream, name: str) -> None:
        self._names[stream] = name

    def _race(
        self, history: History, name: str, locate: Locator, stream: Stream | None, access: Access
    ) -> KernelFault | None:
        verb = _VERBS[access.touch]
        for earlier in history.unordered(self._clocks, stream):
            if access.touch.conflicts_with(earlier.touch):
                byte = first_shared_byte(access.footprint, earlier.footprint)
                if byte is not None:
                    did = f"{verb} {access.label}, at byte {byte} of its allocation, which"
                    return self.fault(name, locate, stream, did, earlier, byte=byte)
        history.tenants = [each for each in history.tenants if not self._clocks.is_done(each.work)]
        for earlier in history.tenants if access.touch is not Touch.READ else ():
            if not self._clocks.precedes(earlier.work, stream):
                did = (
                    f"{verb} {access.label}, which may have been given the memory of a tensor "
                    f"that was freed{' without record_stream' * (earlier.work.stream != history.home)}, and that"
                )
                return self.fault(name, locate, stream, did, earlier)
        return None

    def _actor(self, name: str, locate: Locator, stream: Stream | None) -> str:
        place = locate()
        text = "{} at {}:{}".format(name, *place) if place else name
        if stream is None:
            return text
        sides = sum(each.startswith("side") for each in self._names.values())
        return f"{text}, on {self._names.setdefault(stream, f'side stream {sides + 1}')},"
