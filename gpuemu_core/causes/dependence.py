"""The input elements in an element's chain, beside those on which the reference's result depends."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpuemu_core.base.rng import Rng
from gpuemu_core.causes import wording
from gpuemu_core.causes.clues import Clue
from gpuemu_core.causes.findings import astray, overhangs
from gpuemu_core.causes.losses import lost_after_loading
from gpuemu_core.causes.memory import Memories
from gpuemu_core.causes.padding import is_by_position
from gpuemu_core.causes.slices import STRUCTURAL, Node, Slice
from gpuemu_core.causes.steering import steered
from gpuemu_core.causes.storing import copied_loads
from gpuemu_core.model.trace import NONE, Step, Tensor
from gpuemu_core.oracle.problem import Problem

_MOST_PROBES, _MOST_PROBED_ELEMENTS = 300, 1 << 24
_TRIED = 4  # steps of a load at each end of the chain, and lanes of a step
_EXTREMES = (1e4, -1e4)
_NOISE = 1e-9  # A stable softmax depends on a masked element by no more than rounding.

Loads = list[tuple[Node, np.ndarray]]  # each with what `_elements` gives for it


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
        """A NaN would not tell: a comparison swallows it, and a weight of zero lets it through."""
        usual = self.problem.expected[self.output][self.index]
        results = (self._with(number, np.array([element]), np.array([each])) for each in _EXTREMES)
        return all(result is not None and result == usual for result in results)

    def passes_over(self, number: int, element: int) -> bool:
        """Of an element that it ignores. It may instead take it and cancel it, as a softmax of one logit does."""
        usual = self.problem.expected[self.output][self.index]
        with_nan = self._with(number, np.array([element]), np.array([np.nan]))
        is_unread = with_nan == usual and usual not in (0, 1)  # which a comparison may have given
        return bool(is_unread) or self.depends_on(number, np.arange(self.problem.inputs[number].size))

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
    is_whole = not (found.is_cut or found.hidden or memories.trace.lost_at)
    telling = Slice(memories, found.start.step, found.start.lanes, telling=True)
    accused: list[tuple[Node, int, str, bool]] = []
    lacks_none = True
    for number, tensor in _float_inputs(memories, reference):
        for load, lane, element in _unwanted(telling, reference, number, _loads(memories, telling, tensor)):
            accused.append((load, lane, _named(tensor, element), reference.passes_over(number, element)))
        loads = _loads(memories, found, tensor)
        if is_whole and (missing := _missing(reference, number, tensor, loads)) is not None:
            lacks_none = False
            yield from _missing_clues(memories, found, tensor, missing, loads)
    # What takes no other element's place more likely came through a mask than by a wrong address.
    is_extra = lacks_none and any(is_sure for *_, is_sure in accused)
    masks = [
        clue
        for load, lane, name, _ in accused
        if is_extra
        for clue in _masks(memories, telling, load, lane, name)
    ]
    yield from masks
    for load, lane, name, is_sure in accused:
        yield from (
            _wrong_loads(memories, telling, load, lane, name, 0.8 if masks else 0.95) if is_sure else ()
        )


def _float_inputs(memories: Memories, reference: Reference) -> Iterator[tuple[int, Tensor]]:
    """But for those whose elements share their memory, of which a load does not say which is meant."""
    for number in reference.problem.floats:
        tensor = memories.trace.tensors.get(reference.inputs[number])
        if tensor is not None and tensor.shape == reference.problem.inputs[number].shape:
            axes = zip(tensor.shape, tensor.strides, strict=True)
            yield from [(number, tensor)] * all(stride or size < 2 for size, stride in axes)


def _loads(memories: Memories, found: Slice, tensor: Tensor) -> Loads:
    loads = ((node, _elements(memories, node.step, tensor)) for node in found.nodes if _is_load(node.step))
    return [(node, each) for node, each in loads if _goes_through(node.step, tensor) or (each != NONE).any()]


def _is_load(step: Step) -> bool:
    return step.instruction.action == "load" and step.access is not None and not step.work.only_copies


def _goes_through(load: Step, tensor: Tensor) -> bool:
    through = load.access.tensor if load.access else None
    return through is not None and (through.memory, through.start) == (tensor.memory, tensor.start)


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


def _index(tensor: Tensor, element: int) -> list[int]:
    return [int(each) for each in np.unravel_index(element, tensor.shape)]


def _named(tensor: Tensor, element: int) -> str:
    return wording.indexed(tensor.name, _index(tensor, element))


def _unwanted(
    found: Slice, reference: Reference, number: int, loads: Loads
) -> Iterator[tuple[Node, int, int]]:
    """Loads of elements that the reference ignores, each with the lane and the element.

    Only the ends of a few tiles are tried, which is where a bound or a stride shows.
    """
    by_instruction: dict[object, Loads] = {}
    doubtful = found.doubtful
    for node, elements in loads:
        if node.role == "value" and node.step.work.grid and node.step not in doubtful:
            by_instruction.setdefault(node.step.instruction, []).append((node, elements))
    ignores = functools.cache(functools.partial(reference.ignores, number))
    for same in by_instruction.values():
        ends = (
            (node, int(lane), int(elements[lane]))
            for node, elements in (*same[:_TRIED], *same[-_TRIED:])
            for lane in _used(node)[[-1, 0, len(_used(node)) // 2] if len(_used(node)) else []]
            if elements[lane] != NONE
        )
        yield from itertools.islice((each for each in ends if ignores(each[2])), 1)


def _wrong_loads(
    memories: Memories, found: Slice, load: Node, lane: int, name: str, weight: float
) -> Iterator[Clue]:
    """This one, and those by which later kernels take over what was made of it."""
    relays = {
        node.step.instruction: node
        for node, _ in found.made_from(load.step, np.array([lane]))
        if _is_load(node.step) and node.step.work.grid and node.step.work is not load.step.work
    }
    for relay in relays.values():
        why = f", which was made from {name}; the reference's result does not depend on that"
        yield from astray(memories, relay.step, _used(relay), weight, why)
    why = f", and the reference's result does not depend on {name}"
    yield from astray(memories, load.step, np.array([lane]), 0.8 if relays else weight, why)


def _masks(memories: Memories, found: Slice, load: Node, lane: int, name: str) -> Iterator[Clue]:
    """The selections by position that a lane passes on its way to the element."""
    selections = {
        node.step.instruction: (node.step, lanes)
        for node, lanes in found.made_from(load.step, np.array([lane]))
        if node.step.instruction.action == "select" and node.step.thread is None
        if node.step.instruction.word not in STRUCTURAL and is_by_position(found, node)
    }
    for step, lanes in selections.values():
        text = f"lets through a value made from {name}, on which the reference's result does not depend"
        yield Clue(step.instruction.place, 0.85, text)
        yield from steered(memories, step, lanes, ("condition",), 0.95, "what is let through")


def _missing(reference: Reference, number: int, tensor: Tensor, loads: Loads) -> int | None:
    """An element that the reference depends on, and the chain lacks."""
    is_unused = np.ones(int(np.prod(tensor.shape)) + 1, bool)
    for node, elements in loads:
        is_unused[elements[_used(node)]] = False
    unused = np.flatnonzero(is_unused[:-1])
    if not unused.size or not reference.depends_on(number, unused):
        return None
    while unused.size > 1:
        first, second = np.array_split(unused, 2)
        unused = second if reference.depends_on(number, second) else first
    return int(unused[0]) if reference.depends_on(number, unused) else None


def _missing_clues(
    memories: Memories, found: Slice, tensor: Tensor, element: int, loads: Loads
) -> Iterator[Clue]:
    lost = f"{_named(tensor, element)} never reaches this element, though the reference's depends on it"
    is_located = False
    seen: set[object] = set()
    for node, elements in loads:
        step, pointing = node.step, np.flatnonzero(elements == element)[:_TRIED]
        lanes = np.array([lane for lane in pointing if not overhangs(step, lane)], np.int64)
        if step.access and lanes.size and not step.access.active[lanes[0]] and step.instruction not in seen:
            seen.add(step.instruction)
            is_located = True
            yield Clue(step.instruction.place, 0.9, f"{lost}: this load's mask is off there")
            yield from steered(memories, step, lanes[:1], ("condition",), 1.0, "that load")
    after_loading = list(lost_after_loading(memories, found, tensor, _index(tensor, element), lost))
    yield from after_loading
    weight = 0.6 if is_located or after_loading else 0.9
    direct = {node for node, _ in loads}
    first_work = min((node.step.work.number for node in direct), default=0)
    for node in found.nodes:
        step, instruction = node.step, node.step.instruction
        if instruction in seen or step.work.number < first_work:
            continue
        if not step.work.grid:
            yield from [Clue(instruction.place, 0.6 * weight, f"{lost}; this line takes {tensor.name}")] * (
                node in direct
            )
            continue
        if instruction.action == "branch" and instruction.word == "loop":
            yield from steered(memories, step, node.lanes, ("condition",), weight, "the work on this element")
        elif node.role != "value":
            continue
        elif node not in direct and (dropped := _dropped(node)).size:
            yield Clue(instruction.place, 0.8 * weight, f"{lost}; this line leaves lanes out")
            yield from steered(memories, step, dropped, ("condition",), 0.9 * weight, "what is left out")
        elif _is_load(step) and (
            node in direct or any(edge.step.work.grid for edge in node.edges if edge.is_memory)
        ):
            what = tensor.name if node in direct else "what was stored earlier in the call"
            yield Clue(instruction.place, 0.72 * weight, f"{lost}; this line loads {what}")
            yield from steered(memories, step, _used(node), ("address", "condition"), weight, "that load")
        else:
            continue
        seen.add(instruction)
    yield Clue(found.start.step.instruction.place, 0.35 if seen else 0.5, lost)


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
