"""Where the numbers first went bad: a NaN, an overflow, or a rounding that the float64 run does not make."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from gpuemu_core.causes import wording
from gpuemu_core.causes.chain import SILENT
from gpuemu_core.causes.clues import Clue
from gpuemu_core.causes.memory import Memories
from gpuemu_core.causes.slices import Node, Slice
from gpuemu_core.model.trace import NONE, Place, Step, Work

_MOST_OPERANDS = 3
_NOTABLE_SHARE = 0.02  # of the growth at the worst line
_MOST_LINES = 4
_MANTISSAS = {"bfloat16": 7, "float16": 10, "e4m3": 3, "e5m2": 2}


def _floats(step: Step) -> np.ndarray | None:
    return step.values if "float" in step.instruction.dtype else None


def _taken(found: Slice, node: Node, lane: int) -> Iterator[tuple[Node, np.ndarray]]:
    """The nodes that one lane was computed from, with their lanes."""
    position = np.searchsorted(node.lanes, lane)
    for edge in node.sources():
        lanes = edge.lanes[np.arange(len(node.lanes))[edge.rows] == position].ravel()
        if (source := found.node(edge.step)) and (lanes := lanes[lanes != NONE]).size:
            yield source, lanes


def non_finite_clues(memories: Memories, found: Slice) -> Iterator[Clue]:
    """Follows a NaN back to the step that made it, and from there any infinity that it was made of."""
    node, lane, weight = found.start, int(found.start.lanes[0]), 1.2
    for is_bad, noun in ((np.isnan, "NaN"), (np.isinf, "infinity")):
        while True:
            operands = [
                (source, lanes)
                for source, lanes in _taken(found, node, lane)
                if _floats(source.step) is not None
            ]
            worse = [(source, lanes[is_bad(_floats(source.step)[lanes])]) for source, lanes in operands]  # type: ignore[index]
            if not (worse := [(source, lanes) for source, lanes in worse if lanes.size]):
                break
            node, lanes = min(worse, key=lambda each: each[0].step.time)
            lane = int(lanes[0])
        values = _floats(node.step)
        if values is None or not is_bad(values[lane]) or node.step.instruction.action == "constant":
            continue
        yield Clue(
            node.step.instruction.place,
            weight,
            f"makes the first {noun}: {_spelt(node.step, lane, operands)}",
        )
        weight = 1.3
        for source, lanes in operands:
            for each in Slice(memories, source.step, lanes, ("value",)).having("value"):
                place, action = each.step.instruction.place, each.step.instruction.action
                if action not in SILENT and place != node.step.instruction.place:
                    yield Clue(place, 0.6 * 0.9**each.depth, f"goes into the first {noun}")


def _spelt(step: Step, lane: int, operands: list[tuple[Node, np.ndarray]]) -> str:
    instruction, result = (
        step.instruction,
        wording.number(step.values[lane]) if step.values is not None else "",
    )
    given = [
        value for node, lanes in operands if node.step.values is not None for value in node.step.values[lanes]
    ]
    if instruction.action == "load":
        return f"{wording.element(step, lane)} holds {result}"
    if not 0 < len(given) <= _MOST_OPERANDS:
        return f"the {instruction.word} of {wording.summarised(np.array(given), '')} is {result} in {instruction.dtype}"
    numbers = list(map(wording.number, given))
    if instruction.action == "cast":
        return f"{numbers[0]} is {result} in {instruction.dtype}"
    is_infix = len(numbers) == 2 and not instruction.word[0].isalpha()
    text = f" {instruction.word} ".join(numbers) if is_infix else f"{instruction.word}({', '.join(numbers)})"
    return f"{text} is {result} in {instruction.dtype}"


def parting_clues(found: Slice, exact: Slice, narrow: Mapping[Place, str], weight: float) -> Iterator[Clue]:
    """The lines at which the real run's values leave those of the float64 run, which took the same steps."""
    twins = {_key(node.step): node.step for node in exact.having("value")}
    errors: dict[Step, float] = {}
    growth: dict[Place, float] = defaultdict(float)
    worst: dict[Place, tuple[float, str]] = {}
    rounding: set[Place] = set()
    last_casts = _last_casts(found)
    for node in found.having("value")[::-1]:
        step, twin = node.step, twins.get(_key(node.step))
        errors[step] = before = max((errors.get(edge.step, 0.0) for edge in node.sources()), default=0.0)
        real, wide = _floats(step), twin and twin.instruction == step.instruction and _floats(twin)
        if real is None or not isinstance(wide, np.ndarray) or real.shape != wide.shape:
            continue
        real, wide = real[node.lanes].astype(np.float64), wide[node.lanes]
        with np.errstate(all="ignore"):
            gaps = np.where(
                np.isfinite(wide) & (real != wide), np.nan_to_num(np.abs(real - wide), nan=np.inf), 0
            )
            scale = np.abs(wide[np.isfinite(wide)]).max(initial=0)
            errors[step] = min(float(gaps.max() / scale), 1.0) if gaps.any() else 0.0
        if (grown := errors[step] - before) > 0 and step not in last_casts:
            place, lane = step.instruction.place, int(gaps.argmax())
            growth[place] += grown
            rounding.update([place] * bool(_roundoff(step.instruction.dtype)))
            if grown > worst.get(place, (0.0, ""))[0]:
                what = f"its {step.instruction.dtype} {_noun(step)} gives {real[lane]:.9g}"
                sizes = f"the relative error goes from {before:.1g} to {errors[step]:.1g}"
                worst[place] = grown, f"parts from the float64 run: {what}, not {wide[lane]:.9g}; {sizes}"
    most = max(growth.values(), default=0.0)
    for place in sorted(growth, key=lambda place: -growth[place])[:_MOST_LINES]:
        # A small rounding may be what a later line blows up.
        if growth[place] >= _NOTABLE_SHARE * most or place in rounding:
            yield Clue(place, weight * (0.75 + 0.25 * growth[place] / most), worst[place][1])
    for place, text in narrow.items():
        if place in growth:
            yield Clue(place, weight, text)


def rounding_clues(found: Slice, actual: float, expected: float) -> Iterator[Clue]:
    """Where a float64 run tells nothing: the lines that round below float32, and by enough to account for the error."""
    by_line: dict[tuple[Place, str], list[np.ndarray]] = defaultdict(list)
    last_casts = _last_casts(found)
    for node in found.having("value"):
        instruction = node.step.instruction
        rounds = instruction.action in ("cast", "compute", "sum", "product", "atomic")
        if rounds and _roundoff(instruction.dtype) and node.step not in last_casts and node.values.size:
            by_line[instruction.place, instruction.dtype].append(np.abs(node.values.astype(np.float64)))
    for (place, dtype), parts in by_line.items():
        sizes = np.concatenate(parts)
        if abs(actual - expected) <= _roundoff(dtype) * max(sizes.sum(), abs(expected) * min(len(sizes), 4)):
            times = wording.counted(len(sizes), "value")
            text = f"rounds {times} to {dtype} on the way, and the error is of the size that this can cause"
            yield Clue(place, 0.85 if len(sizes) > 1 else 0.8, text)


def _roundoff(dtype: str) -> float:
    """Twice the most that rounding changes a value by, relative to it. 0 for float32 and wider."""
    return next((2.0**-bits for word, bits in _MANTISSAS.items() if word in dtype), 0.0)


def _key(step: Step) -> object:
    return step.work.key, Work.parts_of(step.time)[1]


def _noun(step: Step) -> str:
    return "cast" if step.instruction.action == "cast" else f"`{step.instruction.word}`"


def _last_casts(found: Slice) -> set[Step]:
    """The result has to be rounded to its own dtype."""
    steps, node = set(), found.start
    while node.step.instruction.action in ("store", "load", "cast", "move") and len(node.sources()) == 1:
        steps.add(node.step)
        if node.step.instruction.action == "cast" or (source := found.node(node.sources()[0].step)) is None:
            break
        node = source
    return steps
