"""Everything that some lanes of a step were made from."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpuemu_core.causes.memory import Memories
from gpuemu_core.model.trace import MOST_INPUT_LANES, NONE, Role, Step

ROLES: tuple[Role, ...] = ("value", "condition", "address")
FIRST_LANE = np.zeros(1, np.int64)
STRUCTURAL = ("for", "while", "if", "kept")  # words of steps that hold what a loop or a branch leaves
_MOST_NODES = 60_000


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
        self,
        memories: Memories,
        step: Step,
        lanes: np.ndarray,
        roles: tuple[Role, ...] = ROLES,
        *,
        telling: bool = False,
    ) -> None:
        """`roles` are the inputs of `step` itself to follow. `telling` leaves out what is multiplied by zero."""
        self._memories, self._is_telling = memories, telling
        self._nodes: dict[tuple[Step, Role], Node] = {}
        self._wanted: dict[Node, list[np.ndarray]] = {}
        self._queue: list[tuple[int, int, Node]] = []
        self.nodes: list[Node] = []  # the latest first, so that each comes before its inputs
        self._want(step, "value", lanes, 0)
        room, self.is_cut = MOST_INPUT_LANES, False
        while self._queue and len(self.nodes) < _MOST_NODES and room > 0:
            node = heapq.heappop(self._queue)[2]
            self._expand(node, ROLES if self.nodes else roles)
            self.nodes.append(node)
            room -= sum(edge.lanes.size for edge in node.edges)
        self.is_cut |= bool(self._queue)

    @property
    def start(self) -> Node:
        return self.nodes[0]

    @property
    def hidden(self) -> list[Step]:
        """Steps whose own inputs are not known."""
        steps = (node.step for node in self.nodes)
        return [step for step in steps if not step.is_followed or step.instruction.action == "unseen"]

    @property
    def doubtful(self) -> set[Step]:
        """Steps of which some lanes may be here only because it is not known which ones a later step took."""
        steps: set[Step] = set()
        for node in self.nodes:
            if not node.step.knows_its_lanes or node.step in steps:
                steps.update(edge.step for edge in node.edges)
        return steps

    def having(self, role: Role) -> list[Node]:
        return [node for node in self.nodes if node.role == role]

    def made_from(self, step: Step, lanes: np.ndarray) -> Iterator[tuple[Node, np.ndarray]]:
        """The values that these lanes of a step go into, the earliest first."""
        reached = {step: lanes}
        for node in self.having("value")[::-1]:
            takes = np.zeros(len(node.lanes), bool)
            for edge in (each for each in node.sources() if each.step in reached):
                takes[edge.rows] |= np.isin(edge.lanes, reached[edge.step]).any(axis=1)
            if takes.any():
                reached[node.step] = node.lanes[takes]
                yield node, node.lanes[takes]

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
        edges = [*(Edge(*each) for each in step.inputs(node.lanes)), *self._read(node)]
        if any(edge.lanes.size > MOST_INPUT_LANES for edge in edges):
            self.is_cut = True
            return
        if self._is_telling and (step.instruction.action == "product" or step.instruction.word == "*"):
            edges[:2] = _without_zero_terms(edges[:2])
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


def _without_zero_terms(factors: list[Edge]) -> list[Edge]:
    values = [edge.step.values[edge.lanes] for edge in factors if edge.step.values is not None]
    if len(values) < 2 or values[0].shape != values[1].shape or any(edge.role != "value" for edge in factors):
        return factors
    return [
        edge._replace(lanes=np.where((other == 0) & np.isfinite(own), NONE, edge.lanes))
        for edge, own, other in zip(factors, values, values[::-1], strict=True)
    ]


def _has_lanes(lanes: np.ndarray) -> bool:
    return bool(lanes.item(0) != NONE or lanes.max() != NONE)
