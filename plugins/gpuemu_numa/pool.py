"""Worker threads that stay with their node's memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, Self, TypeVar

from gpuemu_core.sdk.basics import UsageError
from gpuemu_numa.machine import topology
from gpuemu_numa.policy import memory_policy, pin, pinned, set_policy
from gpuemu_numa.ranges import format_list

P = ParamSpec("P")
T = TypeVar("T")


class NodePool:
    """One thread pool per node. Its threads run on that node's CPUs and allocate from its memory.

    `nodes` defaults to every node whose CPUs and memory this process may use, and `workers_per_node`
    to the number of those CPUs.
    """

    def __init__(self, nodes: Iterable[int] | None = None, *, workers_per_node: int | None = None) -> None:
        host = topology()
        usable = [node for node in host.usable_memory() if host.usable_cpus(node)]
        self.nodes = tuple(sorted(set(usable if nodes is None else nodes)))
        if not self.nodes or not set(self.nodes) <= set(usable):
            raise UsageError(
                f"a pool needs nodes whose CPUs and memory this process may use ({format_list(usable)}); "
                f"got {format_list(self.nodes)}"
            )
        if workers_per_node is not None and workers_per_node < 1:
            raise UsageError(f"workers_per_node must be at least 1, not {workers_per_node}")
        self._executors = {}
        for node in self.nodes:
            cpus = host.usable_cpus(node)
            # Tried here first: a refusal on a worker would reach the caller only as a broken pool.
            with pinned(cpus), memory_policy("bind", node):
                pass
            self._executors[node] = ThreadPoolExecutor(
                workers_per_node or len(cpus), f"node{node}", _settle, (cpus, node)
            )

    def submit(self, node: int, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if node not in self._executors:
            raise UsageError(f"this pool has no node {node!r}; it has {format_list(self.nodes)}")
        return self._executors[node].submit(function, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for executor in self._executors.values():
            executor.shutdown(wait, cancel_futures=cancel_futures)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def _settle(cpus: tuple[int, ...], node: int) -> None:
    pin(cpus)
    set_policy("bind", node)
