"""Races in code whose threads repeat each other's loads, as Triton's do for a block smaller than the program.

Every warp loads the value and the lowest stores it. The others' loads race with that store, which matters only
if they use what they read. So such a load gives an undefined value, and the race is a finding once that shows.
"""

from __future__ import annotations

from gpuemu_core.sdk.basics import KernelFault
from gpuemu_ptx.engine import layout
from gpuemu_ptx.engine.findings import FINDINGS
from gpuemu_ptx.engine.layout import ORIGIN_SHIFT, Status, Trait
from gpuemu_ptx.engine.scene import Scene


class Replicas:
    def __init__(self, *, shows_late_values: bool = False) -> None:
        """`shows_late_values`: the caller knows the right results. A load that a later store of its block has
        overtaken then reads what was stored, as it may on a GPU, and the caller sees whether that does harm.
        """
        self._shows_late_values = shows_late_values
        self._races: dict[int, KernelFault] = {}  # by the load's site
        self.overtaken: KernelFault | None = None  # the first such race

    def meet(self, scene: Scene) -> None:
        """The first time that a load races with a store which has already been made."""
        words, load, store = scene.words, scene.culprit, scene.other
        race, site = FINDINGS[Status.RACE](scene), words.site
        is_early = load.block == store.block and load.site.instruction.line < store.site.instruction.line
        if is_overtaken := self._shows_late_values and is_early:
            self.overtaken = self.overtaken or race
        else:
            self._races[site] = race
        sites = (layout.Site * words.site_count).from_address(words.sites)
        sites[site].traits |= Trait.OVERTAKEN if is_overtaken else Trait.DOUBTED

    def raise_if_behind(self, *origins: int) -> None:
        """`origins` are those of undefined values that were used or stored."""
        for origin in origins:
            if race := self._races.get((origin >> ORIGIN_SHIFT) - 1):
                raise race
