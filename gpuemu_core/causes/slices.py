"""Everything that some lanes of a step were made from."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpuemu_core.causes.memory import Memories
from gpuemu_core.model.trace import NONE, Role, Step

ROLES: tuple[Role, ...] = ("value", "condition", "address")
FIRST_LANE = np.zeros(1, np.int64)
_MOST_NODES = 60_000
_MOST_EDGE_LANES = 1 << 25


class Edge(NamedTuple):
    step: Step
    role: Role
    lanes: np.ndarray  # as an Input's
    rows: np.ndarray | slice = slice(None)  # the node's lanes that those are for, by position
    is_memory: bool = False


@dataclass(eq=False)
class Node:
    """The lanes of one step that bear on the start in one way."""

    step: Step
    role: Role
    depth: int  # the changes of line on the shortest way from the start
    lanes: np.ndarray = field(default_factory=lambda: FIRST_LANE)  # sorted
    edges: list[Edge] = field(default_factory=list)
    unwritten: np.ndarray | None = None  # a load's lanes that no step of the call had written

    @property
    def values(self) -> np.ndarray:
        return np.zeros(0) if self.step.values is None else np.asarray(self.step.values[self.lanes])

    def sources(self, role: Role = "value") -> list[Edge]:
        return [edge for edge in self.edges if edge.role == role]


class Slice:
    def __init__(
        self, memories: Memories, step: Step, lanes: np.ndarray, roles: tuple[Role, ...] = ROLES
    ) -> None:
        """`roles` are the inputs of `step` itself to follow."""
        self._memories = memories
        self._nodes: dict[tuple[Step, Role], Node] = {}
        self._wanted: dict[Node, list[np.ndarray]] = {}
        self._queue: list[tuple[int, int, Node]] = []
        self.nodes: list[Node] = []  # the latest first, so that each comes before its inputs
        self._want(step, "value", lanes, 0)
        room = _MOST_EDGE_LANES
        while self._queue and len(self.nodes) < _MOST_NODES and room > 0:
            node = heapq.heappop(self._queue)[2]
            self._expand(node, ROLES if self.nodes else roles)
            self.nodes.append(node)
            room -= sum(edge.lanes.size for edge in node.edges)
        self.is_cut = bool(self._queue)

    @property
    def start(self) -> Node:
        return self.nodes[0]

    @property
    def hidden(self) -> list[Step]:
        """Steps whose own inputs are not known."""
        steps = (node.step for node in self.nodes)
        return [step for step in steps if not step.is_followed or step.instruction.action == "unseen"]

    def having(self, role: Role) -> list[Node]:
        return [node for node in self.nodes if node.role == role]

    def node(self, step: Step, role: Role = "value") -> Node | None:
        found = self._nodes.get((step, role))
        return None if found in self._wanted else found

    def _want(self, step: Step, role: Role, lanes: np.ndarray, depth: int) -> None:
        if (node := self._nodes.get((step, role))) is None:
            node = self._nodes[step, role] = Node(step, role, depth)
            self._wanted[node] = []
            heapq.heappush(self._queue, (-step.time, len(self._nodes), node))
        node.depth = min(node.depth, depth)
        self._wanted.get(node, []).append(lanes)

    def _expand(self, node: Node, roles: tuple[Role, ...]) -> None:
        step, parts = node.step, self._wanted.pop(node)
        if step.shape:
            marked = np.zeros(np.prod(step.shape) + 1, bool)  # NONE marks the spare one at the end
            for part in parts:
                marked[part] = True
            node.lanes = np.flatnonzero(marked[:-1])
        edges: Iterable[Edge] = [*(Edge(*each) for each in step.inputs(node.lanes)), *self._read(node)]
        for edge in edges:
            if edge.role in roles and edge.lanes.size and _has_lanes(edge.lanes):
                node.edges.append(edge)
                role = edge.role if node.role == "value" or edge.role == "condition" else node.role
                moves = edge.step.instruction.place != step.instruction.place
                self._want(edge.step, role, edge.lanes, node.depth + moves)

    def _read(self, node: Node) -> Iterator[Edge]:
        step, access = node.step, node.step.access
        if access is None or step.instruction.action == "store":
            return
        rows = np.flatnonzero(access.active[node.lanes])
        is_unwritten = np.ones(len(rows), bool)
        offsets = access.offsets[node.lanes[rows]]
        for written in self._memories.writers(access.memory, offsets, access.size, step.time):
            is_unwritten[written.asked] = False
            yield Edge(written.step, "value", written.lanes[:, None], rows[written.asked], is_memory=True)
        node.unwritten = node.lanes[rows[is_unwritten]]


def _has_lanes(lanes: np.ndarray) -> bool:
    return bool(lanes.item(0) != NONE or lanes.max() != NONE)
