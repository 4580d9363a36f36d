"""Which parts of a graph a sampled call judges: all of them once, and after that a few of each kind in turn."""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from gpuemu_core.sdk.live import (
    NOT_YET,
    Lineage,
    ReferenceContract,
    Request,
    checks,
    contract_for,
    frameworks,
)
from gpuemu_torch.graphs.parts import Part, parts_of
from gpuemu_torch.graphs.source import Source

_MOST_TRIES = 3
# A graph of no more parts than this is judged in full at each new class of call.
_FEW = 48
_SAMPLED = 6  # parts, within the time budget


@dataclass
class _Progress:
    turn: int = 0  # when it was last chosen
    tries: int = 0  # without a verdict
    gap: str | None = NOT_YET
    has_passed: bool = False
    is_wrong: bool = False
    was_too_large: bool = False  # A pass in a smaller call says nothing of those sizes.

    @property
    def lack(self) -> str | None:
        return self.gap or (f"{checks.TOO_LARGE} in some calls" if self.was_too_large else None)


class Sweep:
    def __init__(self, source: Source, tapped: Collection[str], request: Request) -> None:
        self._request = request
        self.source, self.tapped = source, set(tapped)
        self._lock = threading.RLock()
        self._progress: dict[object, _Progress] = collections.defaultdict(_Progress)
        # Parts in the queue, by their check. One that is dropped unjudged gives them back.
        self._taken: weakref.WeakKeyDictionary[object, Sequence[Part]] = weakref.WeakKeyDictionary()
        self._twins: dict[object, tuple[Any, ReferenceContract]] = {}
        self._turn = 0
        # Results that no part gives, by their layer.
        self.unseen = {
            source.layers[node]: f"its result is {source.unseen[node]}"
            for node in source.outputs
            if node in source.unseen and node.op != "placeholder"
        }
        self._cut()

    def _cut(self) -> None:
        self.parts = parts_of(self.source, self.tapped)
        self.readers: dict[Node, list[Part]] = collections.defaultdict(list)
        for part in self.parts:
            for node in part.inputs:
                self.readers[node].append(part)

    def mend(self, nodes: Collection[Node]) -> None:
        """Their buffers have turned out to hold something else."""
        with self._lock:
            self.tapped -= {node.name for node in nodes}
            self._cut()

    def twin_of(self, part: Part) -> tuple[Any, ReferenceContract]:
        """Layers that are alike share one, and what the oracle has learnt of it."""
        if (key := (part.structure, *part.names.values())) not in self._twins:
            module = part.module()
            contract = contract_for(
                module, replace(self._request, twin=(module.forward, frameworks.adapter_named("torch"))), "it"
            )
            assert isinstance(contract, ReferenceContract)
            self._twins[key] = module, replace(contract, lineage=Lineage())
        return self._twins[key]

    def waiting(self) -> list[Part]:
        with self._lock:
            taken = {part for parts in list(self._taken.values()) for part in parts}
            return [
                part
                for part in self.parts
                if (known := self._of(part)).gap and known.tries < _MOST_TRIES and part not in taken
            ]

    def candidates(self, reason: str, *, repeats_failures: bool) -> Iterator[Part]:
        """The most wanted first. A call takes as many as it has room for."""
        with self._lock:
            waiting = self.waiting()
            by_turn = sorted(self.parts, key=lambda part: self._of(part).turn)
        for part in waiting:
            yield part
            # What reads a suspect's result shows whether its buffer is what it was taken for.
            yield from self.readers[part.results[0]] if self._of(part).tries else ()
        if reason in ("first", "sweep"):
            return
        yield from (part for part in self.parts if repeats_failures and self._of(part).is_wrong)
        if reason == "sample" or (reason == "new" and len(self.parts) <= _FEW):
            yield from by_turn
            return
        oldest = list({part.structure: part for part in reversed(by_turn)}.values())
        if reason == "new":
            yield from oldest
            return
        # Small samples hold a server up less. Every other one goes to the kernels that a new length changes.
        oldest.sort(key=lambda part: (self._turn % 2 and not part.varies, self._of(part).turn))
        yield from oldest[:_SAMPLED]

    def take(self, check: object, parts: Sequence[Part]) -> None:
        with self._lock:
            self._turn += 1
            self._taken[check] = parts
            for part in parts:
                self._of(part).turn = self._turn

    def give_back(self, check: object) -> None:
        with self._lock:
            self._taken.pop(check, None)

    def judged(self, part: Part, *, is_wrong: bool) -> None:
        known = self._of(part)
        known.gap, known.is_wrong, known.has_passed = None, is_wrong, known.has_passed or not is_wrong

    def reopen(self, parts: Sequence[Part]) -> None:
        for known in map(self._of, parts):
            known.gap, known.tries = NOT_YET, 0

    def missed(self, part: Part, reason: str, *, for_good: bool = False) -> None:
        known = self._of(part)
        known.tries += _MOST_TRIES if for_good else 1
        known.gap = known.gap and reason

    def was_too_large(self, part: Part) -> None:
        self.missed(part, checks.TOO_LARGE)
        self._of(part).was_too_large = True

    def is_settled(self, part: Part) -> bool:
        """Its buffer has been seen to hold the right value, or there will be no better chance to tell."""
        return self._of(part).has_passed or self._of(part).tries > 0

    def gaps(self) -> Mapping[Part, str]:
        with self._lock:
            return {part: gap for part in self.parts if (gap := self._of(part).lack)}

    def _of(self, part: Part) -> _Progress:
        return self._progress[part.identity]
