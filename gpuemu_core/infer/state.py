"""A reference module's state: what there is, what a call updates, and other values for it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.infer.pairing import Pairing, is_state
from gpuemu_core.model.calling import flatten
from gpuemu_core.model.domains import Domain, Draw
from gpuemu_core.model.expressions import parse_expression
from gpuemu_core.model.op import Op
from gpuemu_core.model.signature import Param
from gpuemu_core.plugin.adapter import Adapter, Arithmetic
from gpuemu_core.plugin.modules import Holder, Mode, Pair

TRAINING = "module.training"
UPDATED = "the updated "
# From a call's arrays to its positional and keyword arguments.
Arrange = Callable[[Sequence[Any]], tuple[Sequence[Any], Mapping[str, Any]]]


@dataclass(frozen=True)
class Habits:
    updates: tuple[str, ...] = ()
    drops_in: frozenset[bool] = frozenset()  # the values of `training` under which dropout acts
    is_random: bool = False  # even without dropout


class State:
    def __init__(self, holder: Holder) -> None:
        self.holder = holder
        self.slots = {slot.name: slot for slot in holder.slots if is_state(slot)}

    @property
    def modes(self) -> tuple[bool, ...]:
        """The values of `training` to judge, its own first. Whoever called `eval()` means only that."""
        return (True, False) if self.holder.training else (False,)

    @functools.cached_property
    def own(self) -> dict[str, np.ndarray]:
        return {name: self.holder.values(name) for name in self.slots}

    def habits(self, adapter: Adapter, arrays: Sequence[np.ndarray], arrange: Arrange) -> Habits:
        """Found by calling it. A mode in which it raises on these inputs shows nothing."""
        kept = [name for name, slot in self.slots.items() if slot.role != "parameter"]
        pairs = [Pair(name, name) for name in kept]
        before = [dtypes.widen(self.holder.values(name)) for name in kept]

        def run(mode: Mode) -> list[Any]:
            def function(*given: Any) -> list[Any]:
                state = dict(zip(kept, given, strict=False))
                result, after = self.holder.call(*arrange(given[len(kept) :]), state, pairs, mode, kept)
                return [*after, *flatten(result)]

            return adapter.evaluate(function, [*before, *map(dtypes.widen, arrays)], Arithmetic())

        updates, drops_in, is_random = set(), set(), False
        for training in (True, False):
            try:
                quiet, usual = run(Mode(training, dropout=False)), run(Mode(training))
            except Exception:  # noqa: BLE001 - the judge reports it, on the case where it matters
                continue
            updates |= {
                n for n, old, new in zip(kept, before, quiet, strict=False) if not _same([old], [new])
            }
            if training in self.modes and not _same(quiet, usual):
                drops_in.add(training)
                is_random |= not _same(quiet, run(Mode(training, dropout=False)))
        return Habits(tuple(name for name in kept if name in updates), frozenset(drops_in), is_random)

    def variable(self, habits: Habits, pairing: Pairing) -> list[str]:
        """A buffer that no call updates is a constant, such as a mask, which a kernel may build in."""
        names = [n for n, slot in self.slots.items() if slot.role == "parameter" or n in habits.updates]
        return [name for name in names if name not in pairing.missing or not pairing.has_stand_ins]


@dataclass(frozen=True, eq=False)
class Weights(Domain):
    """Values of the size of a module's own, without the ones and zeros that hide faults."""

    own: np.ndarray
    keeps_sign: bool  # as a running variance must
    own_share: float = 0.0

    def draw(self, draw: Draw) -> np.ndarray:
        if draw.rng.chance(self.own_share):
            return self.own
        own, noise = dtypes.widen(self.own), draw.rng.gaussian(self.own.shape)
        if self.keeps_sign and (own > 0).all():
            return np.asarray(own * (0.25 + np.abs(noise)))
        spread = float(own.std()) or abs(float(own.flat[0])) or 0.5
        return np.asarray(own + spread * noise)


def with_state_inputs(op: Op, forms: Mapping[str, np.ndarray], updated: Sequence[str], training: bool) -> Op:
    """The op of a module whose state is passed by name, and whose updated buffers follow its results."""

    def param(name: str, label: str) -> Param:
        sizes = enumerate(forms[name].shape)
        axes = tuple(replace(parse_expression(size), text=f"axis {at}") for at, size in sizes)
        return Param(label, axes, dtypes=(forms[name].dtype.name,), keyword_only=True)

    mode = Param(TRAINING, None, scalar_type="bool", optional=True, default=training, keyword_only=True)
    added = [*(param(name, name) for name in forms), mode]
    results = [param(name, UPDATED + name) for name in updated]
    return op.changed(
        inputs=(*op.inputs, *added),
        outputs=(*op.outputs, *results),
        keywords={**op.keywords, **{each.name: each.name for each in added}},
        no_grad=op.no_grad | {*updated, *(each.name for each in results)},
        state=frozenset(each.name for each in added),
        updated=len(results),
    )


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(first, second, strict=True))
