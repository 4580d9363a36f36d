"""The devices that can be emulated. Imports no framework."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gpuemu_core.sdk.basics import unknown


@dataclass(frozen=True)
class Arch:
    """One representative card of a compute capability."""

    capability: int
    card: str
    multiprocessors: int
    memory_gib: int
    l2_mib: int
    shared_kib_per_block: int  # the opt-in limit
    shared_kib_per_multiprocessor: int
    threads_per_multiprocessor: int

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def version(self) -> tuple[int, int]:
        return divmod(self.capability, 10)

    @property
    def blocks_per_multiprocessor(self) -> int:
        return {75: 16, 86: 16, 87: 16, 89: 24, 110: 24, 120: 24, 121: 24}.get(self.capability, 32)

    @property
    def reserved_shared_bytes(self) -> int:
        """What the driver takes for each block."""
        return 1024 if self.capability >= 80 else 0


ARCHS = {
    arch.name: arch
    for arch in (
        Arch(75, "Tesla T4", 40, 16, 4, 64, 64, 1024),
        Arch(80, "NVIDIA A100", 108, 80, 40, 163, 164, 2048),
        Arch(86, "NVIDIA GeForce RTX 3090", 82, 24, 6, 99, 100, 1536),
        Arch(87, "Jetson AGX Orin", 16, 64, 4, 163, 164, 1536),
        Arch(89, "NVIDIA GeForce RTX 4090", 128, 24, 72, 99, 100, 1536),
        Arch(90, "NVIDIA H100", 132, 80, 50, 227, 228, 2048),
        Arch(100, "NVIDIA B200", 148, 180, 126, 227, 228, 2048),
        Arch(103, "NVIDIA B300", 148, 270, 126, 227, 228, 2048),
        Arch(110, "Jetson AGX Thor", 20, 128, 32, 227, 228, 1536),
        Arch(120, "NVIDIA GeForce RTX 5090", 170, 32, 96, 99, 100, 1536),
        Arch(121, "NVIDIA GB10", 48, 128, 24, 99, 100, 1536),
    )
}


def find_arch(name: str) -> Arch:
    """The arch that `sm_90`, `SM90`, `sm_90a`, `90` or `9.0` names."""
    if isinstance(name, str) and name in ARCHS:
        return ARCHS[name]
    spelt = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)[af]?", str(name).strip().lower())
    arch = ARCHS.get(f"sm_{spelt[1]}{spelt[2]}") if spelt else None
    if arch is None:
        raise unknown("arch", name, ARCHS)
    return arch
