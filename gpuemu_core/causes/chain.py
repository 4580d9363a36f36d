"""A slice as lines of source, with the trips of loops folded."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator

from gpuemu_core.causes import wording
from gpuemu_core.causes.clues import Clue
from gpuemu_core.causes.slices import ROLES, STRUCTURAL, Node, Slice
from gpuemu_core.causes.source import assigned_in, line_at
from gpuemu_core.model.explanation import Line, Link
from gpuemu_core.model.trace import Step

SILENT = ("constant", "argument", "move")


def links(found: Slice) -> list[Link]:
    by_line: dict[tuple[str, Line], list[Node]] = defaultdict(list)
    lines = functools.cache(line_at)
    for node in reversed(found.nodes):
        instruction = node.step.instruction
        if instruction.place.file and instruction.action not in SILENT:
            by_line[node.step.work.name, lines(instruction.place)].append(node)
    return [_link(name, line, nodes) for (name, line), nodes in by_line.items()]


def _link(kernel: str, line: Line, nodes: list[Node]) -> Link:
    """The line's last value, in the way that it bears most directly on the element."""
    shown = max(nodes, key=lambda node: (_is_plain(node), -ROLES.index(node.role), node.step.time))
    step = shown.step
    own = {node.step for node in nodes if node.step.instruction is step.instruction}
    trips = sum(_actor(each) == _actor(step) for each in own)
    is_named = step.instruction.action not in ("store", "atomic", "branch") or step.thread is not None
    variable = (step.instruction.variable or assigned_in(line.text)) * is_named
    is_address = step.thread is not None and shown.role == "address" and step.instruction.dtype.endswith("64")
    if is_address or not _is_plain(shown):  # Compiled code's offsets are not the source's pointers.
        return Link(line, kernel, shown.role, "", "", trips)
    return Link(
        line, kernel, shown.role, variable, wording.summarised(shown.values, step.instruction.dtype), trips
    )


def _actor(step: Step) -> object:
    return step.work, step.program, step.thread


def _is_plain(node: Node) -> bool:
    """What a loop or a branch leaves is counted at the line that computed it."""
    return node.step.instruction.word not in STRUCTURAL


def nearness_clues(found: Slice) -> Iterator[Clue]:
    """With nothing better to go by, the arithmetic closest to the store comes first."""
    for node in found.having("value"):
        instruction = node.step.instruction
        if instruction.action not in (*SILENT, "store") and _is_plain(node):
            weight = 0.3 * 0.95**node.depth * (1 if node.step.work.grid else 0.5)
            weight *= 0.7 if instruction.action in ("load", "cast") else 1
            yield Clue(
                instruction.place,
                weight,
                "its value goes into the element; nothing in the run singles it out",
            )


def _only_passes_on(node: Node) -> bool:
    return node.step.instruction.action == "move" or not _is_plain(node)


def _flows(found: Slice) -> Iterator[tuple[Node, Step]]:
    for node in found.having("value"):
        for edge in node.sources():
            source = edge.step
            while (moved := found.node(source)) and _only_passes_on(moved) and moved.sources():
                source = moved.sources()[0].step
            if not _only_passes_on(node) and source.instruction.action not in SILENT:
                yield node, source


def contrast_clues(found: Slice, passing: Slice, change: str) -> Iterator[Clue]:
    """Values that go a way which none goes in the nearest case that passes."""

    def way(node: Node, source: Step) -> object:
        own, other = node.step.instruction, source.instruction
        return own.place, own.word, other.place, other.word

    usual = {way(node, source) for node, source in _flows(passing)}
    lines = {node.step.instruction.place for node in passing.nodes}
    firsts = {(id(node.step.instruction), _actor(node.step)): node.step.time for node in found.nodes}
    for node, source in _flows(found):
        step, name = node.step, source.instruction.variable or "a value"
        if way(node, source) in usual:
            continue
        if step.instruction.place not in lines:
            text = "runs for this element"
        elif (
            _actor(source) == _actor(step)
            and firsts[id(step.instruction), _actor(step)] <= source.time
            and (source.instruction.place.line >= step.instruction.place.line)
        ):
            text = f"takes {name} from an earlier trip of its loop"
        else:
            text = f"takes {name} from {wording.beside(source.instruction.place, step.instruction.place)}"
        yield Clue(
            step.instruction.place, 0.62 * 0.97**node.depth, f"{text}, which does not happen with {change}"
        )
