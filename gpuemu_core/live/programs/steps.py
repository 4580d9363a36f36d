"""A program as a list of steps between numbered values: what it holds when, and where its layers meet."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

# Each cut keeps the compiler from fusing across it, and costs a check of its own.
_MOST_PARTS = 512


class Step(Protocol):
    @property
    def inputs(self) -> Sequence[int]: ...

    @property
    def outputs(self) -> Sequence[int]: ...

    @property
    def scope(self) -> str:
        """Names from the outside in, with slashes between them."""


S = TypeVar("S", bound=Step)


@dataclass(frozen=True)
class Run(Generic[S]):
    """Consecutive steps, the values that they take, and those of theirs that are used elsewhere."""

    scope: str
    steps: Sequence[S]
    inputs: Sequence[int]
    outputs: Sequence[int]


def last_uses(steps: Sequence[Step]) -> list[list[int]]:
    """For each step, the values that no later step reads."""
    last = {value: number for number, step in enumerate(steps) for value in (*step.inputs, *step.outputs)}
    dead: list[list[int]] = [[] for _ in steps]
    for value, number in last.items():
        dead[number].append(value)
    return dead


def peak(steps: Sequence[Step], size: Callable[[int], int]) -> int:
    """Of the values that the steps make, the most that are needed at once."""
    held: dict[int, int] = {}
    most = now = 0
    for step, dead in zip(steps, last_uses(steps), strict=True):
        for value in step.outputs:
            now += held.setdefault(value, size(value))
        most = max(most, now)
        now -= sum(held.pop(value, 0) for value in dead)
    return most


def on_demand(steps: Sequence[S], outputs: Sequence[int]) -> list[S]:
    """Only the steps that the outputs need, each as late as may be: one layer's gradient, then its update."""
    makers = {value: number for number, step in enumerate(steps) for value in step.outputs}
    needs = [{makers[value] for value in step.inputs if value in makers} for step in steps]
    depths: list[int] = []
    for earlier in needs:
        depths.append(1 + max((depths[number] for number in earlier), default=0))
    ordered: dict[int, None] = {}
    waiting = [makers[value] for value in reversed(outputs) if value in makers]
    while waiting:
        if missing := [number for number in needs[waiting[-1]] if number not in ordered]:
            # The deepest first, or a layer's unpacked weights would wait for all the layers before it.
            waiting += sorted(missing, key=depths.__getitem__)
        else:
            ordered[waiting.pop()] = None
    return [steps[number] for number in ordered]


def runs(steps: Sequence[S], outputs: Collection[int], matrices: Collection[int]) -> Iterator[Run[S]]:
    """Cut where the scope changes, and before each step that reads one of the matrices."""
    layers = list(itertools.accumulate(any(value in matrices for value in step.inputs) for step in steps))
    depth = max((step.scope.count("/") + 1 for step in steps), default=0)
    while True:
        scopes = ["/".join(step.scope.split("/")[:depth]) for step in steps]
        places = itertools.groupby(range(len(steps)), list(zip(scopes, layers, strict=True)).__getitem__)
        groups = [list(numbers) for _, numbers in places]
        if len(groups) <= _MOST_PARTS or not depth:
            break
        depth -= 1
    last_read = {value: number for number, step in enumerate(steps) for value in step.inputs}
    for group in groups:
        own = [steps[number] for number in group]
        made = dict.fromkeys(value for step in own for value in step.outputs)
        taken = dict.fromkeys(value for step in own for value in step.inputs if value not in made)
        if given := [value for value in made if value in outputs or last_read.get(value, 0) > group[-1]]:
            yield Run(scopes[group[0]], own, list(taken), given)


def label(scope: str, weights: Sequence[str], place: str = "") -> str:
    """How a failure names a part."""
    words = [f"in {scope}"] * bool(scope) + [f"at {place}"] * bool(place)
    return ", ".join(words + [f"which reads {' and '.join(weights[:2])}"] * bool(weights))
