"""Pinned memory that the host reaches where nothing sees it, as through numpy. Its races show only afterwards."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpuemu_core.sdk.basics import KernelFault
from gpuemu_device.buffers import View
from gpuemu_device.streams.clocks import Clocks, Locator, Work
from gpuemu_device.streams.footprints import Touch, first_shared_byte, footprint_of
from gpuemu_device.streams.races import Access, Earlier, Races

Report = Callable[[KernelFault], BaseException]  # puts a finding on record, and returns what to raise
_MAX_SOURCES = 256


@dataclass
class _Source:
    owner: Any
    storage: Any  # kept alive, as torch keeps it until the copy is done
    view: View
    work: Work
    checksum: int
    report: Report


class Loans:
    def __init__(self, clocks: Clocks, races: Races) -> None:
        self._clocks, self._races = clocks, races
        self._sources: list[_Source] = []
        self._arrays: list[weakref.finalize[..., Any]] = []
        self._overdue: list[BaseException] = []

    def copying_from(self, owner: Any, storage: Any, view: View, work: Work, report: Report) -> None:
        """The bytes must still be the same once the host has waited for the copy."""
        self._sources.append(_Source(owner, storage, view, work, _checksum(view), report))
        if len(self._sources) > _MAX_SOURCES:
            self._compare(self._sources.pop(0))

    def lend(self, array: Any, access: Access, locate: Locator, report: Report) -> None:
        """An array may be taken before its values have arrived, but not dropped: it was read by then, or never."""

        def dropped(earlier: Earlier) -> None:
            if not self._clocks.precedes(earlier.work, None):
                did = f"is used and dropped, but shares {access.label} that"
                self._overdue.append(report(self._races.fault("the array", locate, None, did, earlier)))

        for earlier in self._races.history(access.owner).unordered(self._clocks, None):
            if (
                earlier.touch is not Touch.READ
                and first_shared_byte(access.footprint, earlier.footprint) is not None
            ):
                self._arrays.append(weakref.finalize(array, dropped, earlier))
                self._arrays[-1].atexit = False
                break

    def settle(self) -> None:
        """The host has waited for something."""
        sources, self._sources = self._sources, []
        for source in sources:
            if self._clocks.is_done(source.work):
                self._compare(source)
            else:
                self._sources.append(source)
        self._arrays = [each for each in self._arrays if each.alive]
        if self._overdue:
            first, self._overdue = self._overdue[0], []
            raise first

    def call_in(self) -> None:
        for drop in self._arrays:
            drop()

    def forgive(self) -> None:
        for drop in self._arrays:
            drop.detach()

    def _compare(self, source: _Source) -> None:
        is_in_place = source.storage.data_ptr() == source.view.buffer.address
        if (
            is_in_place
            and _checksum(source.view) != source.checksum
            and not self._races.history(source.owner).written_since(source.work)
        ):
            earlier = Earlier(source.work, Touch.READ, footprint_of(source.view))
            fault = self._races.fault(
                "the host", lambda: None, None, "has changed pinned memory that", earlier
            )
            self._overdue.append(source.report(fault))


def _checksum(view: View) -> int:
    return zlib.crc32(view.values().tobytes())
