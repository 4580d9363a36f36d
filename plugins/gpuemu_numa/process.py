"""Where a process's threads run and where its pages live."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpuemu_core.sdk.basics import UsageError
from gpuemu_numa.machine import Topology, fields, read
from gpuemu_numa.ranges import parse_list

_LIBRARY = re.compile(r"\.so(\.\d+)*(\\040\(deleted\))?$")
_ESCAPE = re.compile(r"\\([0-7]{3})")
# A policy may hold a space, as in "prefer (many):0-1" and "weighted interleave:0-1".
_POLICY = re.compile(r"\S+ ((?:weighted )?\S+(?: \(many\)\S*)?)")


@dataclass(frozen=True)
class Thread:
    id: int
    name: str
    cpu: int  # where it last ran
    node: int | None
    allowed_cpus: tuple[int, ...]
    cpu_seconds: float


@dataclass(frozen=True)
class Pages:
    """Resident bytes by node. Code is apart: it is shared, so it lies wherever it was first read."""

    anonymous: dict[int, int]
    files: dict[int, int]
    code: dict[int, int]
    policies: tuple[str, ...]

    def data(self) -> Counter[int]:
        return Counter(self.anonymous) + Counter(self.files)


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    threads: tuple[Thread, ...]
    allowed_nodes: tuple[int, ...]
    pages: Pages
    remote_share: float | None


def inspect(pid: int, host: Topology) -> Process:
    status = fields(Path(f"/proc/{pid}/status"))
    running = threads(pid, host)
    if not running:
        raise UsageError(f"there is no process {pid}, or it is hidden from this user")
    try:
        resident = pages(pid)
    except PermissionError:
        raise UsageError(
            f"no permission to read the pages of process {pid}; run as its user, or with CAP_SYS_PTRACE"
        ) from None
    except OSError as error:
        raise UsageError(f"cannot read /proc/{pid}/numa_maps: {error.strerror}") from None
    work: dict[int, float] = {}
    for thread in running:
        if thread.node is not None:
            # A thread that has not yet used a whole tick still runs somewhere.
            work[thread.node] = work.get(thread.node, 0.0) + max(thread.cpu_seconds, 1e-6)
    allowed = parse_list(status.get("Mems_allowed_list", ""))
    share = remote_share(work, resident.data())
    return Process(pid, status.get("Name", ""), running, allowed, resident, share)


def threads(pid: int, host: Topology) -> tuple[Thread, ...]:
    """The threads that are alive now; none if the process has gone."""
    try:
        numbers = sorted(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return ()
    found = []
    for number in numbers:
        head, _, tail = read(Path(f"/proc/{pid}/task/{number}/stat")).rpartition(")")
        try:
            allowed = tuple(sorted(os.sched_getaffinity(number)))
        except OSError:
            continue
        if values := tail.split():  # proc_pid_stat(5), from field 3 on
            seconds = (int(values[11]) + int(values[12])) / os.sysconf("SC_CLK_TCK")
            cpu = int(values[36])
            found.append(Thread(number, head.partition("(")[2], cpu, host.node_of(cpu), allowed, seconds))
    return tuple(found)


def pages(pid: int) -> Pages:
    text = Path(f"/proc/{pid}/numa_maps").read_text(errors="replace")
    return parse_maps(text, os.path.realpath(f"/proc/{pid}/exe"))


def parse_maps(text: str, program: str) -> Pages:
    anonymous, files, code = Counter[int](), Counter[int](), Counter[int]()
    policies = set()
    for line in text.split("\n"):
        values = dict(word.split("=", 1) for word in line.split(" ") if "=" in word)
        counts = {int(key[1:]): int(value) for key, value in values.items() if re.fullmatch(r"N\d+", key)}
        if not counts:
            continue
        path = values.get("file")
        if path is None:
            kind = anonymous
        elif _LIBRARY.search(path) or _ESCAPE.sub(lambda octal: chr(int(octal[1], 8)), path) == program:
            kind = code
        else:
            kind = files
        page_bytes = int(values.get("kernelpagesize_kB", 4)) << 10
        kind.update({node: count * page_bytes for node, count in counts.items()})
        if policy := _POLICY.match(line):
            policies.add(policy[1])
    return Pages(dict(anonymous), dict(files), dict(code), tuple(sorted(policies)))


def remote_share(work: Mapping[int, float], memory: Mapping[int, int]) -> float | None:
    """The chance that a byte is on another node than the thread that reads it, if all are read alike."""
    total = sum(work.values()) * sum(memory.values())
    if not total:
        return None
    return max(0.0, 1 - sum(seconds * memory.get(node, 0) for node, seconds in work.items()) / total)
