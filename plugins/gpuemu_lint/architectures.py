"""GPU architectures: their names, and how many blocks of a kernel fit on one multiprocessor."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gpuemu_core.sdk.basics import unknown

WARP = 32
# Allocation units and the register file's shape, as in the CUDA toolkit's cuda_occupancy.h.
REGISTER_PARTITIONS = 4
REGISTERS_PER_PARTITION = 16384
REGISTER_UNIT = 256


@dataclass(frozen=True)
class Multiprocessor:
    warps: int
    blocks: int
    shared_kib: int
    reserved_shared: int = 1024  # taken by the driver from every block
    shared_unit: int = 128

    @property
    def shared_per_block(self) -> int:
        return self.shared_kib * 1024 - self.reserved_shared


MULTIPROCESSORS = {
    "sm_70": Multiprocessor(64, 32, 96, reserved_shared=0, shared_unit=256),
    "sm_75": Multiprocessor(32, 16, 64, reserved_shared=0, shared_unit=256),
    "sm_80": Multiprocessor(64, 32, 164),
    "sm_86": Multiprocessor(48, 16, 100),
    "sm_87": Multiprocessor(48, 16, 164),
    "sm_89": Multiprocessor(48, 24, 100),
    "sm_90": Multiprocessor(64, 32, 228),
    "sm_100": Multiprocessor(64, 32, 228),
    "sm_103": Multiprocessor(64, 32, 228),
    "sm_110": Multiprocessor(48, 24, 228),
    "sm_120": Multiprocessor(48, 24, 100),
    "sm_121": Multiprocessor(48, 24, 100),
}

_SPELLING = re.compile(r"(?:sm_?|compute_)?([1-9]\d?)\.?(\d)([af]?)")


def parse_arch(text: str) -> str:
    """`sm_90a` for any usual spelling of it: `SM90a`, `90a`, `9.0a`, `compute_90a`."""
    match = _SPELLING.fullmatch(text.strip().lower())
    if match is None:
        raise unknown("architecture", text, MULTIPROCESSORS)
    return "sm_" + "".join(match.groups())


def chip(arch: str) -> str:
    """The architecture without its feature suffix: sm_90 and sm_90a are the same hardware."""
    return arch.rstrip("af")


def capability(arch: str) -> int:
    return int(chip(arch).removeprefix("sm_"))


def resident_blocks(sm: Multiprocessor, threads: int, registers: int, shared_bytes: int) -> int:
    """Blocks that one multiprocessor can hold at once; 0 if the kernel cannot be launched."""
    warps = _round_up(threads, WARP) // WARP
    limits = [sm.blocks, sm.warps // warps]
    if registers:
        warps_per_partition = REGISTERS_PER_PARTITION // _round_up(registers * WARP, REGISTER_UNIT)
        limits.append(warps_per_partition * REGISTER_PARTITIONS // warps)
    if shared := _round_up(shared_bytes + sm.reserved_shared, sm.shared_unit):
        limits.append(sm.shared_kib * 1024 // shared)
    return min(limits)


def occupancy(sm: Multiprocessor, threads: int, blocks: int) -> float:
    """Resident warps as a percentage of the most that the multiprocessor can hold."""
    return round(100 * blocks * (_round_up(threads, WARP) // WARP) / sm.warps, 2)


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
