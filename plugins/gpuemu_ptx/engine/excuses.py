"""A second look at a race, which would cost too much for every store of every kernel."""

from __future__ import annotations

import functools

from gpuemu_ptx.analysis.flow import Flow
from gpuemu_ptx.analysis.prefetches import dropped_loads
from gpuemu_ptx.arithmetic.table import operation
from gpuemu_ptx.engine import layout
from gpuemu_ptx.engine.layout import Trait
from gpuemu_ptx.engine.scene import Scene
from gpuemu_ptx.syntax.model import Instruction


def excuse_dropped_load(scene: Scene) -> bool:
    """Marks the store, for the rest of the launch, if nothing can come of its races with loads."""
    words, kernel = scene.words, scene.image.kernel
    load, store = sorted(
        (words.site, words.other_site), key=lambda number: Trait.WRITES in scene.sites[number].traits
    )
    if scene.sites[store].function is not kernel:
        return False
    dropped = _dropped_loads(scene.image.flows[kernel], scene.sites[store].instruction)
    if scene.sites[load].instruction not in dropped:
        return False
    (layout.Site * words.site_count).from_address(words.sites)[store].traits |= Trait.UNSEEN
    return True


@functools.lru_cache(maxsize=256)
def _dropped_loads(flow: Flow, store: Instruction) -> set[Instruction]:
    return dropped_loads(flow, store, _only_computes)


def _only_computes(instruction: Instruction) -> bool:
    is_arithmetic = operation(instruction) is not None and "cc" not in instruction.modifiers
    return is_arithmetic or instruction.name == "mov"
