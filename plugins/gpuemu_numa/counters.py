"""The kernel's NUMA counts for the whole host, and the processor's for one service."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gpuemu_core.sdk.basics import Child
from gpuemu_numa import machine

# perf's generic names for loads served by memory, and for those served by another node's.
EVENTS = ("node-loads", "node-load-misses")
REMOTE_LOADS = EVENTS[1]
_BALANCING = ("numa_hint_faults", "numa_pages_migrated")


@dataclass
class Reading:
    counts: dict[str, float] = field(default_factory=dict)
    problem: str | None = None


def numastat() -> Counter[str]:
    """Page allocations summed over the nodes, and the work of automatic balancing."""
    totals: Counter[str] = Counter()
    for path in (machine.ROOT / machine.NODES).glob("node*/numastat"):
        totals.update({name: int(count) for name, count in map(str.split, machine.read(path).splitlines())})
    for name, count in map(str.split, machine.read(machine.ROOT / "proc/vmstat").splitlines()):
        if name in _BALANCING:
            totals[name] = int(count)
    return totals


@contextmanager
def hardware(pids: Iterable[int]) -> Iterator[Reading]:
    """Count for these processes and those they go on to start. The reading is filled in on exit."""
    reading = Reading()
    perf = shutil.which("perf")
    if perf is None:
        reading.problem = "perf is not installed"
        yield reading
        return
    # perf counts while its own command lives: that echoes once counting is on, and ends with our pipe.
    command = [perf, "stat", "-x", ";", "-e", ",".join(EVENTS), "-p", ",".join(map(str, pids))]
    with Child(
        [*command, "--", "/bin/sh", "-c", "echo; read line; exit 0"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"LC_ALL": "C"},
        encoding="utf-8",
        errors="replace",
    ) as child:
        assert child.process.stdout
        child.process.stdout.readline()
        try:
            yield reading
        finally:
            report = child.process.communicate()[1]
    reading.counts = parse_perf(report)
    if not set(EVENTS) <= set(reading.counts):
        reading.counts, reading.problem = {}, _why_not(report)


def parse_perf(report: str) -> dict[str, float]:
    counts: dict[str, float] = {}
    for cells in (line.split(";") for line in report.splitlines()):
        if len(cells) > 2 and cells[0].replace(".", "", 1).isdigit():
            # Names come back as `node-loads:u` without privilege, `cpu_core/node-loads/` on hybrid CPUs.
            for event in set(cells[2].replace(":", "/").split("/")) & set(EVENTS):
                counts[event] = counts.get(event, 0.0) + float(cells[0])
    return counts


def _why_not(report: str) -> str:
    if "paranoid" in report or "permission" in report.lower():
        return "no permission to use perf (it needs CAP_PERFMON or kernel.perf_event_paranoid at most 2)"
    if "not supported" in report:
        return "this processor or virtual machine has no counter for remote loads"
    if "not counted" in report:
        return "perf counted nothing while the service ran"
    return f"perf failed: {' '.join(report.split())[:200]}"
