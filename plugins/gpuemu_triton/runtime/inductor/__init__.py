"""Inductor's GPU back end, on the emulated device."""

from __future__ import annotations

from gpuemu_device.patches import PatchSet
from gpuemu_triton.runtime.inductor import caches, comparison, compilation, launching, templates


def add_patches(patches: PatchSet) -> None:
    """Inductor takes seconds to import, so each part is patched once the program has imported it."""
    for part in (caches, comparison, compilation, launching, templates):
        for module, build in part.PATCHES.items():
            patches.on_import(module, build)
