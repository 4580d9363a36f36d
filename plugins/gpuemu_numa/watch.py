"""Evidence about one run: where the service's threads worked and where its pages lay."""

from __future__ import annotations

import time
from collections import Counter

from gpuemu_numa import counters, process
from gpuemu_numa.machine import Topology
from gpuemu_numa.records import Evidence
from gpuemu_numa.supervised import Supervised


class Watch:
    def __init__(self, service: Supervised, host: Topology) -> None:
        self._service, self._host = service, host
        self._used: dict[int, float] = {}  # by thread, when last seen
        self._work: dict[int, dict[int, float]] = {}  # by process, then by node
        self._pages: dict[int, Counter[int]] = {}
        self._gaps: set[str] = set()
        self.sample_threads()
        self._work.clear()  # start-up and warm-up are not part of the run
        self._numastat = counters.numastat()
        self._started = time.monotonic()

    def sample_threads(self) -> None:
        for pid in self._service.pids():
            work = self._work.setdefault(pid, {})
            for thread in process.threads(pid, self._host):
                used = thread.cpu_seconds - self._used.get(thread.id, 0.0)
                self._used[thread.id] = thread.cpu_seconds
                if used > 0 and thread.node is not None:
                    work[thread.node] = work.get(thread.node, 0.0) + used

    def sample_pages(self) -> None:
        """Walks the page tables under the process's memory lock, so it is called as seldom as can be."""
        for pid in self._service.pids():
            try:
                data = process.pages(pid).data()
            except PermissionError:
                self._gaps.add("No page placement: no permission to read the service's /proc/PID/numa_maps.")
            except OSError:  # it has just ended
                continue
            else:
                if 2 * data.total() >= self._pages.get(pid, Counter()).total():  # else it is shutting down
                    self._pages[pid] = data

    def evidence(self, reading: counters.Reading) -> Evidence:
        after = counters.numastat()
        work: dict[int, float] = {}
        remote = weight = 0.0
        for pid, by_node in self._work.items():
            for node, seconds in by_node.items():
                work[node] = work.get(node, 0.0) + seconds
            # Process by process: one worker on each node, each with local memory, is not half remote.
            share = process.remote_share(by_node, self._pages.get(pid, {}))
            if share is not None:
                remote += share * sum(by_node.values())
                weight += sum(by_node.values())
        gaps = self._gaps | ({f"No hardware counters: {reading.problem}."} if reading.problem else set())
        return Evidence(
            seconds=time.monotonic() - self._started,
            cpu_seconds=work,
            data_bytes=dict(sum(self._pages.values(), Counter[int]())),
            remote_share=remote / weight if weight and not self._gaps else None,
            numastat={name: after[name] - self._numastat[name] for name in after},
            counters=reading.counts,
            gaps=tuple(sorted(gaps)),
        )
