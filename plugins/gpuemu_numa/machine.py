"""The host's nodes and devices, read from sysfs and procfs."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gpuemu_core.sdk.basics import UsageError
from gpuemu_numa.ranges import format_list, parse_list

ROOT = Path("/")
NODES = "sys/devices/system/node"
_CPUS = "sys/devices/system/cpu"

# Prefixes of PCI class codes: display, processing accelerator, network, InfiniBand, NVM Express.
_KINDS = {"0x03": "gpu", "0x12": "gpu", "0x02": "nic", "0x0c06": "nic", "0x0108": "nvme"}
# Display adapters that only draw a console: ASPEED, Matrox and Huawei management chips, QEMU, Cirrus,
# VMware, Hyper-V and Amazon.
_CONSOLE_VENDORS = {"0x1a03", "0x102b", "0x19e5", "0x1234", "0x1013", "0x15ad", "0x1414", "0x1d0f"}
_NAME_PATTERNS = ("net/*", "virtio*/net/*", "infiniband/*", "nvme/*", "drm/card*")


@dataclass(frozen=True)
class Node:
    id: int
    cpus: tuple[int, ...]
    cores: int
    sockets: tuple[int, ...]
    memory_bytes: int
    free_bytes: int
    distances: dict[int, int]


@dataclass(frozen=True)
class Device:
    kind: str
    address: str
    name: str
    node: int | None  # None: the firmware does not say


@dataclass(frozen=True)
class Topology:
    nodes: tuple[Node, ...]
    devices: tuple[Device, ...]
    balancing: bool | None  # None: the kernel was built without it
    allowed_cpus: tuple[int, ...]
    allowed_nodes: tuple[int, ...]
    notes: tuple[str, ...] = ()

    def node(self, number: int) -> Node:
        for node in self.nodes:
            if node.id == number:
                return node
        raise UsageError(f"there is no node {number}; this host has {format_list(n.id for n in self.nodes)}")

    def node_of(self, cpu: int) -> int | None:
        return next((node.id for node in self.nodes if cpu in node.cpus), None)

    def usable_cpus(self, number: int) -> tuple[int, ...]:
        return tuple(sorted(set(self.node(number).cpus) & set(self.allowed_cpus)))

    def usable_memory(self) -> tuple[int, ...]:
        return tuple(node.id for node in self.nodes if node.memory_bytes and node.id in self.allowed_nodes)


def read(path: Path) -> str:
    """A kernel file's text. What this kernel or container does not offer reads as empty."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def fields(path: Path) -> dict[str, str]:
    """A file of `Name: value` lines."""
    pairs = (line.partition(":") for line in read(path).splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}


def require_linux() -> None:
    if not sys.platform.startswith("linux"):
        raise UsageError(f"NUMA placement needs Linux, and this is {sys.platform}")


def topology() -> Topology:
    """This host's nodes and devices, and how much of them this process may use."""
    require_linux()
    nodes = _nodes()
    status = fields(ROOT / "proc/self/status")
    online = {cpu for node in nodes for cpu in node.cpus}
    balancing = read(ROOT / "proc/sys/kernel/numa_balancing")
    host = Topology(
        nodes=nodes,
        devices=tuple(_devices(nodes)),
        balancing=bool(int(balancing) & 1) if balancing else None,  # bit 1 is memory tiering
        allowed_cpus=tuple(sorted(online & set(parse_list(status.get("Cpus_allowed_list", "")) or online))),
        allowed_nodes=parse_list(status.get("Mems_allowed_list", "")) or tuple(node.id for node in nodes),
    )
    return replace(host, notes=tuple(_notes(host)))


def _nodes() -> tuple[Node, ...]:
    numbers = sorted(int(folder.name[4:]) for folder in (ROOT / NODES).glob("node[0-9]*"))
    if not numbers:
        cpus = parse_list(read(ROOT / _CPUS / "online")) or tuple(sorted(os.sched_getaffinity(0)))
        return (_node(0, cpus, ROOT / "proc/meminfo", {0: 10}),)
    nodes = []
    for number in numbers:
        folder = ROOT / NODES / f"node{number}"
        # One distance per online node, in order: node numbers may have gaps.
        distances = dict(zip(numbers, map(int, read(folder / "distance").split()), strict=False))
        nodes.append(_node(number, parse_list(read(folder / "cpulist")), folder / "meminfo", distances))
    return tuple(nodes)


def _node(number: int, cpus: tuple[int, ...], meminfo: Path, distances: dict[int, int]) -> Node:
    sizes = {name: int(size) << 10 for name, size in re.findall(r"(\w+):\s+(\d+) kB", read(meminfo))}
    folders = [ROOT / _CPUS / f"cpu{cpu}/topology" for cpu in cpus]
    cores = {read(folder / "thread_siblings_list") or folder for folder in folders}
    packages = {read(folder / "physical_package_id") for folder in folders}
    sockets = tuple(sorted(int(package) for package in packages if package.isdigit()))
    return Node(
        number, cpus, len(cores), sockets, sizes.get("MemTotal", 0), sizes.get("MemFree", 0), distances
    )


def _devices(nodes: tuple[Node, ...]) -> Iterator[Device]:
    for folder in sorted((ROOT / "sys/bus/pci/devices").glob("*")):
        code = read(folder / "class")
        kind = next((kind for prefix, kind in _KINDS.items() if code.startswith(prefix)), None)
        vendor = read(folder / "vendor")
        if kind is None or (code.startswith("0x03") and vendor in _CONSOLE_VENDORS):
            continue
        model = fields(ROOT / "proc/driver/nvidia/gpus" / folder.name / "information").get("Model")
        names = ", ".join(path.name for pattern in _NAME_PATTERNS for path in sorted(folder.glob(pattern)))
        ids = f"{vendor[2:]}:{read(folder / 'device')[2:]}"
        stated = read(folder / "numa_node")
        node = int(stated) if stated.isdigit() else nodes[0].id if len(nodes) == 1 else None
        yield Device(kind, folder.name, model or names or ids, node)


def _notes(host: Topology) -> Iterator[str]:
    if not (ROOT / NODES).is_dir():
        yield "The kernel shows no NUMA information, so the host is listed as one node."
    for node in host.nodes:
        if len(node.sockets) > 1:
            yield (
                f"{len(node.sockets)} sockets show as one node (node {node.id}). Firmware node interleaving, "
                "numa=off or a hypervisor can hide the real layout: memory may be remote, and Linux can "
                "neither see nor place it. On bare metal, turn node interleaving off in the firmware."
            )
        if node.cpus and not node.memory_bytes:
            yield f"Node {node.id} has CPUs and no memory: whatever runs there uses remote memory."
    if host.balancing and len(host.nodes) > 1:
        yield (
            "Automatic balancing is on. It unmaps and moves the pages of processes that have no memory "
            "policy, and those faults can show in the tail."
        )
    if any(not set(node.cpus) <= set(host.allowed_cpus) for node in host.nodes):
        yield f"A cpuset or an affinity mask limits this process to CPUs {format_list(host.allowed_cpus)}."
    if any(node.memory_bytes and node.id not in host.allowed_nodes for node in host.nodes):
        yield f"A cpuset limits this process to the memory of node {format_list(host.allowed_nodes)}."
    if unplaced := [device.address for device in host.devices if device.node is None]:
        yield f"The firmware names no node for {', '.join(unplaced)}."
