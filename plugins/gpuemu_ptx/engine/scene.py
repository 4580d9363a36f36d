"""A launch that has stopped, and the words for its threads, lines and memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpuemu_core.sdk.basics import KernelFault, Kind
from gpuemu_core.sdk.showing import short_path
from gpuemu_device.launches import Grid
from gpuemu_device.sanitizer.selection import Selection
from gpuemu_ptx.engine.image import Image, SharedSlot
from gpuemu_ptx.engine.layout import LOCAL_WINDOW, SHARED_SLOT_SHIFT, SHARED_WINDOW, WINDOW_SHIFT
from gpuemu_ptx.engine.regions import Reached, Regions
from gpuemu_ptx.engine.sites import SiteInfo
from gpuemu_ptx.syntax.model import Place
from gpuemu_ptx.syntax.names import is_library, parameter_names, short_name

_MOST_CALLERS = 4


@dataclass(frozen=True)
class Actor:
    site: SiteInfo
    block: Grid
    thread: Grid


def spelt(index: Sequence[int]) -> str:
    return f"({','.join(map(str, index))})"


def line_of(place: Place) -> str:
    return f"{short_path(place.file)}:{place.line}"


def _callers(site: SiteInfo) -> str:
    """The line of a wrapper around one instruction says little."""
    own = [each for each in dict.fromkeys(site.instruction.places) if not is_library(each.file)]
    lines = [f"line {each.line}" if each.file == own[0].file else line_of(each) for each in own[1:]]
    if len(lines) > _MOST_CALLERS:
        lines[_MOST_CALLERS - 1 : -1] = ["…"]
    return f" (line {own[0].line} is called from {', from '.join(lines)})" if lines else ""


def unravelled(number: Any, sizes: Grid) -> tuple[Any, Any, Any]:
    """Of an integer, or of an array of them."""
    return number % sizes[0], number // sizes[0] % sizes[1], number // sizes[0] // sizes[1]


@dataclass(frozen=True)
class Scene:
    image: Image
    sites: Sequence[SiteInfo]
    grid: Grid
    block: Grid
    parameters: Sequence[tuple[int, int]]
    regions: Regions
    words: Any  # layout.Launch
    output: Callable[[bytes], None]
    selection: Selection | None = None

    def actor(self, site: int, block: int, thread: int) -> Actor:
        kernel = self.image.kernel
        known = self.sites[site] if site < len(self.sites) else SiteInfo((kernel.body or ())[0], kernel, 0)
        block = int(self.selection.order[block]) if self.selection else block
        return Actor(known, unravelled(block, self.grid), unravelled(thread, self.block))

    @property
    def culprit(self) -> Actor:
        return self.actor(self.words.site, self.words.block, self.words.thread)

    @property
    def other(self) -> Actor:
        return self.actor(self.words.other_site, self.words.other_block, self.words.other_thread)

    def details(self, actor: Actor) -> dict[str, Any]:
        file, line = actor.site.place
        name = short_name(self.image.kernel.name)
        return {
            "kernel": name,
            "file": file,
            "line": line,
            "program": list(actor.block),
            "thread": list(actor.thread),
        }

    def heading(self, actor: Actor) -> str:
        who = f"block {spelt(actor.block)} thread {spelt(actor.thread)}"
        return f"{short_name(self.image.kernel.name)} at {line_of(actor.site.place)}, {who}"

    def fault(self, kind: Kind, text: str, actor: Actor | None = None, **details: Any) -> KernelFault:
        actor = actor or self.culprit
        message = f"{self.heading(actor)}: {text}{_callers(actor.site)}"
        return KernelFault(kind, message, self.details(actor) | details)

    def shared_slot(self, address: int) -> SharedSlot | None:
        number = (address - SHARED_WINDOW + (1 << SHARED_SLOT_SHIFT - 1)) >> SHARED_SLOT_SHIFT
        return self.image.slots[number - 1] if 1 <= number <= len(self.image.slots) else None

    def name_of(self, region: Reached) -> str:
        if region.span.name:
            return region.span.name
        for name, (offset, size) in zip(parameter_names(self.image.kernel), self.parameters, strict=True):
            if region.argument is not None and 0 <= region.argument - offset < size:
                return name if size == 8 else f"(the pointer at byte {region.argument - offset} of {name})"
        return f"(memory {region.span.what})" if region.span.what else "(an allocation)"

    def element(self, address: int, size: int, region: Reached | None = None) -> tuple[str, dict[str, Any]]:
        """A generic address as `x[3]`, and as details."""
        window = address >> WINDOW_SHIFT << WINDOW_SHIFT
        if window == LOCAL_WINDOW and region is None:
            return "local memory", {}
        if window == SHARED_WINDOW and region is None:
            if (slot := self.shared_slot(address)) is None:
                return f"shared address {address - window:#x}", {}
            prefix, name, start = "shared ", short_name(slot.variable.name), window + slot.start
        elif region := region or self.regions.holding(address):
            prefix, name, start = "", self.name_of(region), region.pointer
        else:
            return f"address {address:#x}", {}
        distance = (address - start + 2**63) % 2**64 - 2**63
        text = (
            f"byte {distance} of {prefix}{name}" if distance % size else f"{prefix}{name}[{distance // size}]"
        )
        return text, {"argument": name, "offset": distance // size}
