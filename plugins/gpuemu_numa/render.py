"""Topologies and reports as plain text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from gpuemu_core.sdk.commands import aligned
from gpuemu_numa.advice import Report, percent
from gpuemu_numa.latencies import PER_MILLE, Latencies, samples_needed
from gpuemu_numa.machine import Topology
from gpuemu_numa.process import Process
from gpuemu_numa.ranges import format_list
from gpuemu_numa.stats import Interval


def topology(host: Topology) -> Iterator[str]:
    yield from _table(
        ["node", "CPUs", "cores", "sockets", "memory", "free", "distances"],
        [
            [
                node.id,
                format_list(node.cpus),
                node.cores,
                format_list(node.sockets),
                _size(node.memory_bytes),
                _size(node.free_bytes),
                " ".join(map(str, node.distances.values())),
            ]
            for node in host.nodes
        ],
    )
    yield from _table(
        ["device", "node", "address", "name"],
        [[each.kind, _shown(each.node), each.address, each.name] for each in host.devices],
    )
    yield "Automatic balancing: " + {True: "on", False: "off", None: "not in this kernel"}[host.balancing]
    yield f"Allowed CPUs: {format_list(host.allowed_cpus)}"
    yield f"Allowed memory: node {format_list(host.allowed_nodes)}"
    yield from (f"Note: {note}" for note in host.notes)


def process(seen: Process, host: Topology) -> Iterator[str]:
    yield f"\nProcess {seen.pid} ({_plain(seen.name)})\n"
    groups = Counter((thread.name, _shown(thread.node), thread.allowed_cpus) for thread in seen.threads)
    yield from _table(
        ["threads", "name", "last ran on node", "allowed CPUs"],
        [[count, name, node, format_list(cpus)] for (name, node, cpus), count in groups.items()],
    )
    kinds = (seen.pages.anonymous, seen.pages.files, seen.pages.code)
    yield from _table(
        ["node", "anonymous", "mapped files", "code"],
        [[node.id, *(_size(kind.get(node.id, 0)) for kind in kinds)] for node in host.nodes],
    )
    yield f"Memory policy: {', '.join(seen.pages.policies) or '-'}"
    yield f"Allowed memory: node {format_list(seen.allowed_nodes)}"
    yield f"Data that is remote from the threads: {_shown(seen.remote_share, '.0%')}"


def latencies(read: Latencies) -> Iterator[str]:
    yield f"samples  {read.samples}"
    for name in PER_MILLE:
        found = read.percentiles.get(name)
        yield f"{name:8} {f'{found.ms:.6g} ms' if found else f'needs {samples_needed(name)} samples'}"


def report(result: Report) -> Iterator[str]:
    if any(each.latency_ms for each in result.placements):
        yield "Latency in ms, with 95% confidence intervals over the runs\n"
        yield from _table(
            ["placement", "runs", *PER_MILLE],
            [
                [each.placement, each.runs, *(_interval(each.latency_ms.get(key)) for key in PER_MILLE)]
                for each in result.placements
            ],
        )
    yield from _table(
        ["change", "in", "by (95% interval)", "finding"],
        [
            [f"{each.placement} against {each.against}", key, percent(change), change.finding]
            for each in result.comparisons
            for key, change in each.changes.items()
        ],
    )
    yield from _table(
        ["placement", "remote data", "remote loads/request", "host: remote allocations", "migrated pages"],
        [
            [
                each.placement,
                _shown(each.remote_share, ".0%"),
                _shown(each.remote_loads_per_request, ",.0f"),
                _shown(each.other_node_share, ".0%"),
                _shown(each.migrated_pages, ",.0f"),
            ]
            for each in result.placements
            if each.runs
        ],
    )
    advice = result.recommendation
    yield advice.summary
    if advice.command:
        yield f"\n    {advice.command}\n"
    yield from (f"- {line}" for line in advice.evidence)
    yield from (f"Note: {note}" for note in result.notes)


def _interval(interval: Interval | None) -> str:
    return f"{interval.value:.4g} ({interval.low:.4g} to {interval.high:.4g})" if interval else "-"


def _shown(value: float | None, style: str = "") -> str:
    return "-" if value is None else format(value, style)


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def _plain(text: str) -> str:
    """Any process may name itself with a terminal's escape codes."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    if rows:
        yield from aligned([_plain(str(cell)) for cell in row] for row in (header, *rows))
        yield ""
