"""The input elements in an element's chain, beside those on which the reference's result depends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpuemu_core.base.rng import Rng
from gpuemu_core.causes import wording
from gpuemu_core.causes.clues import Clue
from gpuemu_core.causes.findings import astray, overhangs
from gpuemu_core.causes.memory import Memories
from gpuemu_core.causes.slices import Node, Slice
from gpuemu_core.causes.steering import steered
from gpuemu_core.causes.storing import copied_loads
from gpuemu_core.model.trace import NONE, Step, Tensor
from gpuemu_core.oracle.problem import Problem

_MOST_PROBES, _MOST_PROBED_ELEMENTS = 300, 1 << 24
_TRIED = 4  # steps of a load at each end of the chain, and lanes of a step
_NOISE = 1e-9  # A stable softmax depends on a masked element by no more than rounding.


@dataclass
class Reference:
    """Asks how one element of the reference's result responds to its inputs."""

    problem: Problem
    inputs: Sequence[str]  # their names in the trace
    output: int
    index: tuple[int, ...]
    probes: int = 0

    @property
    def is_spent(self) -> bool:
        size = sum(each.size for each in self.problem.inputs)
        return self.probes >= _MOST_PROBES or self.probes * size > _MOST_PROBED_ELEMENTS

    def depends_on(self, number: int, elements: np.ndarray) -> bool:
        values = self.problem.wide[number].ravel()[elements]
        nudges = 0.25 + Rng(0, "nudges").uniform(values.shape) / 2
        result = self._with(number, elements, np.where(values == 0, nudges, values * (1 + nudges)))
        usual = self.problem.expected[self.output][self.index]
        return result is not None and bool(abs(result - usual) > _NOISE * max(abs(result), abs(usual)))

    def ignores(self, number: int, element: int) -> bool:
        """Even a NaN there leaves it as it is."""
        result = self._with(number, np.array([element]), np.array([np.nan]))
        return result is not None and bool(result == self.problem.expected[self.output][self.index])

    def _with(self, number: int, elements: np.ndarray, values: np.ndarray) -> float | None:
        if self.is_spent:
            return None
        self.probes += 1
        inputs = list(self.problem.wide)
        inputs[number] = np.array(inputs[number], order="C")
        inputs[number].reshape(-1)[elements] = values
        with np.errstate(all="ignore"):
            results = self.problem.probe(inputs)
        return float(results[self.output][self.index]) if results else None


def dependence_clues(memories: Memories, found: Slice, reference: Reference) -> Iterator[Clue]:
    is_whole = not (found.is_cut or found.hidden)
    for number in reference.problem.floats:
        tensor = memories.trace.tensors.get(reference.inputs[number])
        if tensor is None or tensor.shape != reference.problem.inputs[number].shape:
            continue
        if 0 in tensor.strides and any(
            size > 1 and not step for size, step in zip(tensor.shape, tensor.strides, strict=True)
        ):
            continue  # Its elements share their memory, so a load does not say which is meant.
        loads = [
            (node, _elements(memories, node.step, tensor)) for node in found.nodes if _is_load(node.step)
        ]
        loads = [(node, elements) for node, elements in loads if (elements != NONE).any()]
        yield from _unwanted(memories, found, reference, number, tensor, loads)
        if is_whole:
            yield from _missing(memories, found, reference, number, tensor, loads)


def _is_load(step: Step) -> bool:
    return step.instruction.action == "load" and step.access is not None and not step.work.only_copies


def _elements(memories: Memories, load: Step, tensor: Tensor, lanes: np.ndarray | None = None) -> np.ndarray:
    """For each lane, masked or not, the element of `tensor` that it points at or at a copy of; or NONE."""
    assert load.access is not None
    access = load.access
    offsets = access.offsets if lanes is None else access.offsets[lanes]
    if access.memory is tensor.memory:
        indices, is_element = tensor.indices_of(offsets)
        flat = (
            np.ravel_multi_index(tuple(indices.T), tensor.shape, "clip")
            if tensor.shape and is_element.any()
            else 0
        )
        return np.where(is_element, flat, NONE)
    elements = np.full(len(offsets), NONE)
    if any(work.only_copies and access.memory in work.writes for work in memories.trace.works):
        for written in memories.writers(access.memory, offsets, access.size, load.time):
            for source, rows, own in copied_loads(written.step, written.lanes):
                elements[written.asked[rows]] = _elements(memories, source, tensor, own)
    return elements


def _used(node: Node) -> np.ndarray:
    assert node.step.access is not None
    return np.asarray(node.lanes[node.step.access.active[node.lanes]])


def _named(tensor: Tensor, element: int) -> str:
    return wording.indexed(tensor.name, [int(each) for each in np.unravel_index(element, tensor.shape)])


def _unwanted(
    memories: Memories,
    found: Slice,
    reference: Reference,
    number: int,
    tensor: Tensor,
    loads: Sequence[tuple[Node, np.ndarray]],
) -> Iterator[Clue]:
    """Only the ends of a few tiles are tried, which is where a bound or a stride shows."""
    by_instruction: dict[object, list[tuple[Node, np.ndarray]]] = {}
    for node, elements in loads:
        if node.role == "value" and node.step.work.grid:
            by_instruction.setdefault(node.step.instruction, []).append((node, elements))
    answers: dict[int, bool] = {}
    for same in by_instruction.values():
        ends = [
            (node, lane, int(elements[lane]))
            for node, elements in (*same[:_TRIED], *same[-_TRIED:])
            for lane in _used(node)[[-1, 0, len(_used(node)) // 2] if len(_used(node)) else []]
            if elements[lane] != NONE
        ]
        for node, lane, element in ends:
            if element not in answers:
                answers[element] = reference.ignores(number, element)
            if answers[element]:
                name = _named(tensor, element)
                relays = _relays(found, node)
                for relay in relays:
                    why = f", which was made from {name}; the reference's result does not depend on that"
                    yield from astray(memories, relay.step, _used(relay), 0.95, why)
                why = f", and the reference's result does not depend on {name}"
                yield from astray(memories, node.step, np.array([lane]), 0.8 if relays else 0.95, why)
                break


def _relays(found: Slice, load: Node) -> list[Node]:
    """The loads by which later kernels take over what an earlier one made of this."""
    reached, relays = {load.step}, {}
    for node in found.having("value")[::-1]:
        if any(edge.step in reached for edge in node.sources()):
            reached.add(node.step)
            if _is_load(node.step) and node.step.work.grid and node.step.work is not load.step.work:
                relays[node.step.instruction] = node
    return list(relays.values())


def _missing(
    memories: Memories,
    found: Slice,
    reference: Reference,
    number: int,
    tensor: Tensor,
    loads: Sequence[tuple[Node, np.ndarray]],
) -> Iterator[Clue]:
    is_unused = np.ones(int(np.prod(tensor.shape)) + 1, bool)
    for node, elements in loads:
        is_unused[elements[_used(node)]] = False
    unused = np.flatnonzero(is_unused[:-1])
    if not unused.size or not reference.depends_on(number, unused):
        return
    while unused.size > 1:
        first, second = np.array_split(unused, 2)
        unused = second if reference.depends_on(number, second) else first
    if not reference.depends_on(number, unused):
        return
    lost = f"{_named(tensor, unused[0])} never reaches this element, though the reference's depends on it"
    is_located = False
    seen: set[object] = set()
    for node, elements in loads:
        step, pointing = node.step, np.flatnonzero(elements == unused[0])[:_TRIED]
        lanes = np.array([lane for lane in pointing if not overhangs(step, lane)], np.int64)
        if step.access and lanes.size and not step.access.active[lanes[0]] and step.instruction not in seen:
            seen.add(step.instruction)
            is_located = True
            yield Clue(step.instruction.place, 0.9, f"{lost}: this load's mask is off there")
            yield from steered(memories, step, lanes[:1], ("condition",), 1.0, "that load")
    weight = 0.6 if is_located else 0.9
    direct = {node for node, _ in loads}
    for node in found.nodes:
        step, instruction = node.step, node.step.instruction
        if instruction in seen or not step.work.grid:
            continue
        if instruction.action == "branch" and instruction.word == "loop":
            yield from steered(memories, step, node.lanes, ("condition",), weight, "this element's chain")
        elif node.role != "value":
            continue
        elif node not in direct and (dropped := _dropped(node)).size:
            yield Clue(instruction.place, 0.8 * weight, f"{lost}; this line leaves lanes out")
            yield from steered(
                memories, step, dropped, ("condition",), 0.9 * weight, "which lanes are left out"
            )
        elif _is_load(step) and (
            node in direct or any(edge.step.work.grid for edge in node.edges if edge.is_memory)
        ):
            what = tensor.name if node in direct else "what another kernel stored"
            yield Clue(instruction.place, 0.72 * weight, f"{lost}; this line loads {what}")
            yield from steered(memories, step, _used(node), ("address", "condition"), weight, "that load")
        else:
            continue
        seen.add(instruction)
    yield Clue(found.start.step.instruction.place, 0.5, lost)


def _dropped(node: Node) -> np.ndarray:
    """Its lanes that take a constant in place of data that is there."""
    access = node.step.access
    if access is not None and access.tensor is not None and node.step.instruction.action == "load":
        masked = node.lanes[~access.active[node.lanes]]
        masked = masked[access.tensor.indices_of(access.offsets[masked])[1]][:_TRIED]
        return np.array([lane for lane in masked if not overhangs(node.step, lane)], np.int64)
    is_select = node.step.instruction.action == "select"
    chosen = [edge for edge in node.sources() if is_select and edge.step.instruction.action == "constant"]
    return np.asarray(node.lanes[chosen[0].lanes[:, 0] != NONE] if chosen else node.lanes[:0])
