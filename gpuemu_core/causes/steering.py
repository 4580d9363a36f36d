"""From lanes that went astray to the tests, loops and strides that sent them there."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from gpuemu_core.causes import wording
from gpuemu_core.causes.clues import Clue
from gpuemu_core.causes.memory import Memories
from gpuemu_core.causes.slices import FIRST_LANE, Node, Slice
from gpuemu_core.causes.source import line_at
from gpuemu_core.model.trace import Role, Step, Tensor

_FADING = 0.96  # for each line between the lanes and the clue
# Shares of the weight of what went astray.
_AT_THE_EDGE = 1.05  # a test whose two sides are equal
_TELLING_TEST = 0.9  # one that turned the lanes off, or let them through beyond its limit
_OVERRUN_STRIDE, _FOREIGN_STRIDE, _STRIDE = 1.05, 0.88, 0.62
_LOOP = 0.8
_CLAMP = 0.75
_INDEX = 0.7
_BOUND = 0.6  # any other test, and what combines tests
_OTHER = 0.45
_TESTS = re.compile(r"[<>?!]|==|\b(if|else|for|while|do|switch|case|return|break|continue)\b|min|max|&&|\|\|")


def steered(
    memories: Memories, step: Step, lanes: np.ndarray, roles: tuple[Role, ...], weight: float, whom: str
) -> Iterator[Clue]:
    """`whom` names the lanes, as in "that load". If only conditions are followed, they turned the lanes off."""
    found = Slice(memories, step, lanes, roles)
    tensor = step.access.tensor if step.access else None
    for node in found.nodes[step.instruction.action != "branch" :]:
        if (fact := _fact(node, tensor, whom, "address" not in roles)) is not None:
            share, reason = fact
            yield Clue(node.step.instruction.place, weight * share * _FADING**node.depth, reason)


def _fact(node: Node, tensor: Tensor | None, whom: str, is_off: bool) -> tuple[float, str] | None:
    instruction = node.step.instruction
    is_mask = instruction.dtype == "bool"
    if instruction.action in ("constant", "argument") or (instruction.action == "move" and not is_mask):
        return None
    if _is_the_compilers(node.step):
        return None
    if instruction.action == "compare" and (test := _test(node, is_off)):
        return test[0], f"decides {whom}: {test[1]}"
    if instruction.action == "branch":
        return _branch(node, whom)
    if instruction.word == "*" and node.role == "address" and tensor and (stride := _stride(node, tensor)):
        return stride
    part = f"the {'address' if node.role == 'address' else 'condition'} of {whom}"
    index = _own_index(node) if instruction.action not in ("cast", "select") else None
    if index and index.values is not None and index.instruction.word in line_at(instruction.place).text:
        return _INDEX, f"takes {index.instruction.word} = {wording.number(index.values[0])} into {part}"
    share = _BOUND if is_mask else _CLAMP if instruction.word in ("min", "max") else _OTHER
    return share, f"goes into {part}"


def _is_the_compilers(step: Step) -> bool:
    """A test that its line lacks: one that was moved there, or that picks the remainder of an unrolled loop."""
    if step.thread is None or step.instruction.action not in ("compare", "branch"):
        return False
    text = line_at(step.instruction.place).text
    if step.instruction.word in ("==", "!=") and text.startswith("for"):
        return not ("==" in text or "!=" in text)
    return bool(text) and step.instruction.word != "barrier" and not _TESTS.search(text)


def _own_index(node: Node) -> Step | None:
    """The thread's or block's number, if this step is that or takes it directly."""
    steps = (node.step, *(_before_casts(edge.step) for edge in node.sources()))
    return next((s for s in steps if s.instruction.action == "index" and "Idx" in s.instruction.word), None)


def _operands(node: Node) -> list[np.ndarray]:
    """The two operands' values, lane by lane."""
    edges = [edge for edge in node.sources() if edge.step.values is not None]
    return [edge.step.values[edge.lanes[:, 0]] for edge in edges if edge.step.values is not None][:2]


def _test(node: Node, is_off: bool) -> tuple[float, str] | None:
    """The comparison in the lane where it was closest."""
    if len(operands := _operands(node)) < 2 or not node.values.size:
        return None
    left, right = operands
    with np.errstate(all="ignore"):
        lane = int(np.argmin(np.nan_to_num(np.abs(left.astype(np.float64) - right), nan=np.inf)))
    word, outcome = node.step.instruction.word, "true" if node.values[lane] else "false"
    text = f"{wording.number(left[lane])} {word} {wording.number(right[lane])} is {outcome}"
    if word in ("==", "!="):
        return _TELLING_TEST if is_off else _CLAMP, text
    if left[lane] == right[lane]:
        return _AT_THE_EDGE, text
    return _TELLING_TEST if is_off or left[lane] > right[lane] else _BOUND, text


def _branch(node: Node, whom: str) -> tuple[float, str]:
    bounds = [edge.step for edge in node.edges if edge.step.instruction.action != "branch"]
    if node.step.instruction.word == "loop" and len(bounds) == 3:
        numbers = ", ".join(wording.number(each.values[0]) for each in bounds if each.values is not None)
        return _LOOP, f"the loop around {whom} runs over range({numbers})"
    if node.step.instruction.word == "barrier":
        return _AT_THE_EDGE, "is a barrier that not all threads come to"
    return _BOUND, f"decides whether {whom} runs"


def _stride(node: Node, tensor: Tensor) -> tuple[float, str] | None:
    """An index times a number that the host passed in."""
    factors = list(zip(node.sources(), _operands(node), strict=False))
    for position, (edge, values) in enumerate(factors if len(factors) == 2 else ()):
        if (name := _argument(edge.step)) is None:
            continue
        stride, index = int(values[0]), int(factors[1 - position][1].max())
        strides = [each // tensor.itemsize for each in tensor.strides]
        sizes = [size for size, each in zip(tensor.shape, strides, strict=True) if each == stride]
        text = f"multiplies the index {index} by {name} = {stride}"
        if "stride" in name.lower() and index and not sizes:
            return _FOREIGN_STRIDE, f"{text}, which is none of {tensor.name}'s strides {strides}"
        if "stride" in name.lower() and sizes and index > max(sizes):
            return (
                _OVERRUN_STRIDE,
                f"{text}, the stride of an axis of {tensor.name} whose size is {max(sizes)}",
            )
        return _STRIDE, text
    return None


def _argument(step: Step) -> str | None:
    instruction = _before_casts(step).instruction
    return instruction.variable if instruction.action == "argument" else None


def _before_casts(step: Step) -> Step:
    while step.instruction.action in ("move", "cast") and (
        source := next(iter(step.inputs(FIRST_LANE)), None)
    ):
        step = source.step
    return step
