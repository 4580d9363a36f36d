"""Which of a module's tensors stands for which of the reference's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gpuemu_core.base import dtypes
from gpuemu_core.plugin.modules import Pair, Slot

_Test = Callable[[Slot, Slot], bool]


@dataclass(frozen=True)
class Pairing:
    pairs: tuple[Pair, ...] = ()
    missing: tuple[str, ...] = ()  # the reference's, that have no counterpart
    spare: tuple[str, ...] = ()  # the module's, that stand for none and may have been made from any
    has_stand_ins: bool = False  # Some of those may do the work of what is missing.
    ambiguous: tuple[str, ...] = ()  # the reference's, that only their order tells apart

    def without(self, pairs: Sequence[Pair]) -> Pairing:
        return replace(
            self,
            pairs=tuple(each for each in self.pairs if each not in pairs),
            missing=(*self.missing, *(each.source for each in pairs)),
            spare=(*self.spare, *(each.slot for each in pairs)),
            has_stand_ins=self.has_stand_ins or bool(pairs),
        )

    @property
    def notes(self) -> list[str]:
        chosen = ", ".join(f"{p.source} to {p.slot}" for p in self.pairs if p.source in self.ambiguous)
        return [f"the weights are ambiguous, and were matched by order: {chosen}"] * bool(chosen)


def is_state(slot: Slot) -> bool:
    """Integers, such as a batch norm's count of calls, are never varied or judged."""
    return slot.role != "dropped" and dtypes.is_differentiable(slot.dtype) and math.prod(slot.shape) > 0


def pair(reference: Sequence[Slot], module: Sequence[Slot], *, backwards: bool = False) -> Pairing:
    """By name, then by initial value, then by shape. Among equals, the first goes with the first."""
    wanted = [slot for slot in reference if is_state(slot)]
    free = [slot for slot in module if dtypes.is_float(slot.dtype) and 0 not in slot.shape]
    free = [slot for slot in free[:: -1 if backwards else 1] if slot.role != "dropped" or slot.read_as]
    free.sort(key=lambda slot: slot.role == "dropped")
    pairs: list[Pair] = []
    ambiguous: dict[str, None] = {}
    for test in _TESTS:
        for source in list(wanted):
            fitting = [slot for slot in free if _fits(source, slot) and test(source, slot)]
            if not fitting:
                continue
            rivals = [other for other in wanted if _fits(other, fitting[0]) and test(other, fitting[0])]
            if len(rivals) > 1:
                ambiguous |= {other.name: None for other in rivals}
            # Random values are a name of their own, so each copy of them is the same weight.
            copies = [slot for slot in free if _is_unique(source, reference) and _has_values(source, slot)]
            for slot in dict.fromkeys([fitting[0], *(each for each in copies if _fits(source, each))]):
                pairs.append(_pair(source, slot))
                free.remove(slot)
            wanted.remove(source)
    spare = [slot for slot in free if slot.role != "dropped"]
    missing = tuple(slot.name for slot in wanted)
    # An epsilon or a scratch buffer is none.
    is_scalar = all(math.prod(slot.shape) == 1 for slot in wanted)
    has_stand_ins = any(
        (slot.role == "parameter" or not slot.digest.startswith("="))
        and (is_scalar or math.prod(slot.shape) > 1)
        for slot in spare
    )
    return Pairing(tuple(pairs), missing, tuple(slot.name for slot in spare), has_stand_ins, tuple(ambiguous))


def _fits(source: Slot, slot: Slot) -> bool:
    return math.prod(source.shape) == math.prod(slot.shape)


def _is_unique(source: Slot, reference: Sequence[Slot]) -> bool:
    return not source.digest.startswith("=") and sum(s.digest == source.digest for s in reference) == 1


def _has_values(source: Slot, slot: Slot) -> bool:
    return source.digest in (slot.digest, slot.transposed, *slot.read_as)


def _squeezed(slot: Slot) -> tuple[int, ...]:
    return tuple(size for size in slot.shape if size != 1)


def _has_shape(source: Slot, slot: Slot) -> bool:
    return _squeezed(source) == _squeezed(slot) and slot.role != "dropped"


def _is_flipped(source: Slot, slot: Slot) -> bool:
    return len(slot.shape) == 2 and slot.shape != source.shape == slot.shape[::-1] and slot.role != "dropped"


def _last(slot: Slot) -> str:
    return slot.name.rpartition(".")[2]


def _is_alike(source: Slot, slot: Slot) -> bool:
    """A scratch buffer of zeros is no bias."""
    return slot.role in (source.role, "dropped") or not source.digest.startswith("=")


def _pair(source: Slot, slot: Slot) -> Pair:
    is_final = source.digest == slot.digest
    is_transposed = source.digest == slot.transposed and (not is_final or _is_flipped(source, slot))
    moments = tuple(at for at, digest in enumerate(slot.read_as) if digest == source.digest)
    if is_transposed:
        moments = tuple(at for at, digest in enumerate(slot.read_as) if digest == slot.digest)
    if is_final or is_transposed or moments:
        held = slot.role != "dropped" and (is_final or is_transposed)
        return Pair(source.name, slot.name, is_transposed, moments[:1], held)
    every = tuple(range(len(slot.read_as)))
    return Pair(source.name, slot.name, _is_flipped(source, slot), every, same_values=False)


_TESTS: tuple[_Test, ...] = (
    lambda a, b: a.name == b.name and _has_values(a, b),
    # Two weights whose names are swapped are still told by their values.
    lambda a, b: _has_values(a, b) and not a.digest.startswith("="),
    lambda a, b: a.name == b.name and (_has_shape(a, b) or _is_flipped(a, b)),
    lambda a, b: b.name.endswith(a.name.replace(".", "_")) and _has_shape(a, b),
    lambda a, b: _has_values(a, b) and _last(a) == _last(b),
    lambda a, b: _has_values(a, b) and _is_alike(a, b),
    lambda a, b: _has_values(a, b) and b.name.endswith(_last(a)),
    lambda a, b: _has_shape(a, b) and a.role == b.role and _last(a) == _last(b),
    lambda a, b: _has_shape(a, b) and a.role == b.role == "parameter",
    lambda a, b: _is_flipped(a, b) and a.role == b.role == "parameter",
)
