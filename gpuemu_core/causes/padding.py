"""Lanes that hold no data, and the reductions that they changed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuemu_core.causes import wording
from gpuemu_core.causes.clues import Clue
from gpuemu_core.causes.memory import Memories
from gpuemu_core.causes.slices import Edge, Node, Slice
from gpuemu_core.causes.source import first_set_to
from gpuemu_core.causes.steering import steered
from gpuemu_core.model.trace import NONE

# What a lane holds. Any number above these is padding, and counts the node in which it became that.
_ABSENT, _CONSTANT, _DATA = -3, -2, -1
_REDUCTIONS = ("sum", "extreme", "product")


@dataclass(frozen=True)
class _Entry:
    """Lanes of `source` that are padding or a constant, and changed the result of `reduction`."""

    reduction: Node
    source: Node
    lanes: np.ndarray


class _Padding:
    def __init__(self, found: Slice) -> None:
        self.found, self.nodes = found, found.having("value")[::-1]
        self.states: dict[Node, np.ndarray] = {}  # for all of a step's lanes, and then for NONE
        self.entries: list[_Entry] = []
        for number, node in enumerate(self.nodes):
            states = np.full(int(np.prod(node.step.shape)) + 1, _ABSENT)
            states[node.lanes] = self._of(number, node)
            self.states[node] = states

    def taken(self, edge: Edge) -> np.ndarray:
        source = self.found.node(edge.step)
        return np.full(edge.lanes.shape, _DATA) if source is None else self.states[source][edge.lanes]

    def _of(self, number: int, node: Node) -> np.ndarray | int:
        step, sources = node.step, node.sources()
        action = step.instruction.action
        if action == "constant":
            return _CONSTANT
        if "float" not in step.instruction.dtype or not (sources or step.access):
            return _DATA
        if action in _REDUCTIONS and step.values is not None:
            return self._reduced(node, sources)
        states = np.full(len(node.lanes), _ABSENT)
        for edge in sources:
            states[edge.rows] = np.maximum(states[edge.rows], self.taken(edge).max(axis=1))
        if action == "load" and step.access:
            return np.where(
                step.access.active[node.lanes], np.where(states == _ABSENT, _DATA, states), number
            )
        if action == "select" and is_by_position(self.found, node):
            return np.where(states == _CONSTANT, number, states)
        if step.instruction.word == "+" and len(sources) == 2:  # Adding a padded zero leaves data as it was.
            for own, other in (sources, sources[::-1]):
                states[(self.taken(other)[:, 0] == _DATA) & (_values(own)[:, 0] == 0)] = _DATA
        return np.where(states == _ABSENT, _DATA, states)

    def _reduced(self, node: Node, sources: list[Edge]) -> np.ndarray:
        terms = [(edge, self.taken(edge), _values(edge)) for edge in sources if isinstance(edge.rows, slice)]
        if node.step.instruction.action == "product" and len(terms) > 1:
            (left, these, a), (right, those, b), *addend = terms
            with np.errstate(all="ignore"):
                products = np.where((a == 0) | (b == 0), 0, a * b) if a.shape == b.shape else None
            if products is None:
                return np.full(len(node.lanes), _DATA)
            both = np.maximum(these, those)
            terms = [(left, np.where(these >= those, both, _ABSENT), products), *addend]
            terms.append((right, np.where(these < those, both, _ABSENT), products))
        has_data = np.any([(states == _DATA).any(axis=1) for _, states, _ in terms], axis=0)
        result = node.values[:, None]
        if node.step.instruction.action == "extreme":
            has_tie = np.any(
                [((s == _DATA) & ((v == result) | (v != v))).any(axis=1) for _, s, v in terms], axis=0
            )
            tells = [(values == result) & ~has_tie[:, None] for _, _, values in terms]
        else:
            tells = [values != 0 for _, _, values in terms]
        for (edge, states, _), told in zip(terms, tells, strict=True):
            entered = told & has_data[:, None] & (states != _DATA) & (states != _ABSENT)
            if entered.any() and (source := self.found.node(edge.step)):
                self.entries.append(_Entry(node, source, np.unique(edge.lanes[entered])))
        return np.where(has_data, _DATA, np.max([states.max(axis=1) for _, states, _ in terms], axis=0))

    def way_back(self, node: Node, lane: int) -> Iterator[tuple[Node, int]]:
        """From a lane that holds no data to where that began."""
        state = self.states[node][lane]
        while True:
            yield node, lane
            if state >= 0 and node is self.nodes[state]:
                return
            position = int(np.searchsorted(node.lanes, lane))
            for edge in node.sources():
                own = edge.lanes[np.arange(len(node.lanes))[edge.rows] == position].ravel()
                source = self.found.node(edge.step)
                if source is not None and (same := own[self.states[source][own] == state]).size:
                    node, lane = source, int(same[0])
                    break
            else:
                return


def _values(edge: Edge) -> np.ndarray:
    if edge.step.values is None:
        return np.zeros(edge.lanes.shape)
    return np.where(edge.lanes == NONE, 0.0, edge.step.values[edge.lanes])


def is_by_position(found: Slice, select: Node) -> bool:
    """Whether it chooses by an index, as a mask does, and not by a float, as a ReLU does."""
    pending, seen = [edge.step for edge in select.sources("condition")], set()
    while pending:
        if (step := pending.pop()) not in seen and (node := found.node(step, "condition")):
            if "float" in step.instruction.dtype:
                return False
            seen.add(step)
            is_test = step.instruction.action == "compare"
            pending += [
                edge.step for edge in node.edges if not is_test or "float" in edge.step.instruction.dtype
            ]
    return True


def padding_clues(memories: Memories, found: Slice) -> Iterator[Clue]:
    padding, reported = _Padding(found), set[object]()
    for entry in padding.entries:
        instruction = entry.reduction.step.instruction
        way = list(padding.way_back(entry.source, int(entry.lanes[0])))
        origin, lane = way[-1]
        if (key := (instruction, origin.step.instruction)) in reported or entry.source.step.values is None:
            continue
        # What padding has spoilt once may be spoilt again, which says less.
        weight = 0.8 if reported else 1.0
        reported.add(key)
        values = wording.summarised(entry.source.step.values[entry.lanes[:1]], "")
        here, what = instruction.place, f"the {instruction.word}"
        if padding.states[origin][lane] == _CONSTANT:
            place = next(
                (node.step.instruction.place for node, _ in way[::-1] if node.step.instruction.place.file),
                here,
            )
            if origin.step.thread is not None:
                place = first_set_to(float(entry.source.step.values[entry.lanes[0]]), here) or place
            yield Clue(
                place, 0.8 * weight, f"the constant {values} enters {what} at {wording.beside(here, place)}"
            )
            continue
        lanes, start = wording.counted(len(entry.lanes), "padding lane"), origin.step.instruction.place
        filler = wording.number(origin.step.values[lane]) if origin.step.values is not None else "nothing"
        yield Clue(
            here, 0.95 * weight, f"{lanes} from {wording.beside(start, here)} entered {what} as {values}"
        )
        yield Clue(
            start, 0.9 * weight, f"pads with {filler}, which changes {what} at {wording.beside(here, start)}"
        )
        for (node, own), (source, before) in itertools.pairwise(way):
            step, place = node.step, node.step.instruction.place
            if step.values is not None and source.step.values is not None and place not in (here, start):
                was, now = (wording.number(each) for each in (source.step.values[before], step.values[own]))
                yield Clue(
                    place, (0.6 if was == now else 0.85) * weight, f"passes padding on to {what}, as {now}"
                )
        yield from steered(
            memories, origin.step, np.array([lane]), ("condition",), 0.7 * weight, "that padding"
        )
