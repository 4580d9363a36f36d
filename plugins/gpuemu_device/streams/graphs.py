"""Graphs of work, as they are captured or built, and their launch."""

from __future__ import annotations

import graphlib
import itertools
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from gpuemu_device.streams.clocks import Clock, Clocks, Stream, new_stream

# Does a node's work, given the timeline and the stream of a replay. All else about it is frozen.
Step = Callable[[Any, Stream], None]
Mode = Literal["global", "thread_local", "relaxed"]


@dataclass(eq=False)
class Node:
    kind: str  # as in cudaGraphNodeType
    step: Step
    after: list[Node]


@dataclass(eq=False)
class Graph:
    nodes: list[Node] = field(default_factory=list)

    def add(self, kind: str, step: Step, after: Iterable[Node]) -> Node:
        self.nodes.append(node := Node(kind, step, list(after)))
        return node

    def edges(self) -> list[list[int]]:
        """For each node, the positions of those that it follows."""
        positions = {node: position for position, node in enumerate(self.nodes)}
        return [[positions[earlier] for earlier in node.after] for node in self.nodes]

    def copy(self) -> Graph:
        nodes = [Node(node.kind, node.step, []) for node in self.nodes]
        for node, after in zip(nodes, self.edges(), strict=True):
            node.after += [nodes[position] for position in after]
        return Graph(nodes)


@dataclass(eq=False)
class Capture:
    origin: Stream
    mode: Mode
    graph: Graph = field(default_factory=Graph)
    thread: int = field(default_factory=threading.get_ident)
    # For each stream that takes part, the nodes that its next one will follow.
    frontiers: dict[Stream, tuple[Node, ...]] = field(default_factory=dict)
    is_valid: bool = True
    number: int = field(default_factory=itertools.count(1).__next__)

    def add(self, stream: Stream, kind: str, step: Step) -> None:
        self.frontiers[stream] = (self.graph.add(kind, step, self.frontiers[stream]),)

    def is_joined(self) -> bool:
        followed = {earlier for node in self.graph.nodes for earlier in node.after}
        return followed.union(self.frontiers[self.origin]).issuperset(self.graph.nodes)


class Executable:
    """A graph as it was when it was instantiated. Each branch runs on a stream of its own."""

    def __init__(self, graph: Graph) -> None:
        """Raises graphlib.CycleError."""
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        self.steps = [node.step for node in graph.nodes]
        self.kinds = [node.kind for node in graph.nodes]
        self.edges = graph.edges()
        self._order = list(range(len(self.edges)))  # that of the calls, where it can be
        if any(earlier >= position for position, after in enumerate(self.edges) for earlier in after):
            self._order = list(graphlib.TopologicalSorter(dict(enumerate(self.edges))).static_order())
        # The first branch is None, for the stream that launches the graph.
        self._branches: dict[int, Stream | None] = {}
        ends: set[int] = set()
        for position in self._order:
            if (end := next((each for each in self.edges[position] if each in ends), None)) is not None:
                ends.remove(end)
                self._branches[position] = self._branches[end]
            else:
                self._branches[position] = new_stream() if self._branches else None
            ends.add(position)
        self.side_branches = list(filter(None, dict.fromkeys(self._branches.values())))
        self._last: tuple[Clocks, Clock] | None = None

    def run(self, clocks: Clocks, stream: Stream, do: Callable[[Step, Stream], None]) -> None:
        if self._last and self._last[0] is clocks:  # launches of one graph never overlap
            clocks.wait(stream, self._last[1])
        for branch in self.side_branches:
            clocks.wait(branch, clocks.now(stream))
        done: dict[int, Clock] = {}
        try:
            for position in self._order:
                branch = self._branches[position] or stream
                for earlier in self.edges[position]:
                    clocks.wait(branch, done[earlier])
                do(self.steps[position], branch)
                done[position] = clocks.now(branch)
        finally:
            for branch in self.side_branches:
                clocks.wait(stream, clocks.now(branch))
            self._last = clocks, clocks.now(stream)
