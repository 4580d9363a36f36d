"""Accesses of the default stream while it is the only one. They are sorted out only if another ever appears."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from gpuemu_device.streams.clocks import Clocks, Work
from gpuemu_device.streams.races import Access, Races

_MOST_NOTES = 1 << 13


class Backlog:
    def __init__(self, clocks: Clocks, races: Races) -> None:
        self._clocks, self._races = clocks, races
        self._notes: dict[Hashable, Work] = {}
        self._read: Callable[[Any], Access | None] = lambda note: None

    def add(self, work: Work, notes: list[Hashable], read: Callable[[Any], Access | None]) -> None:
        """`read` makes an access of a note, or None if its memory has been freed."""
        self._read = read
        for note in notes:
            self._notes[note] = work
        if len(self._notes) > _MOST_NOTES:
            self.clear()

    def clear(self) -> None:
        """Enters the notes in the histories, where later work of the stream may be already."""
        notes, self._notes = self._notes, {}
        changed = set()
        for note, work in notes.items():
            if not self._clocks.is_done(work) and (access := self._read(note)):
                changed.add(history := self._races.history(access.owner))
                history.add_earlier(work, (access.touch, access.footprint))
        for history in changed:
            history.put_in_order()
