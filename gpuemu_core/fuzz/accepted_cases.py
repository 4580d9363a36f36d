"""More cases for a kernel that refuses most, drawn where it has refused least."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpuemu_core.base.rng import Rng, derive
from gpuemu_core.inputs.plans import ENTROPY_BITS, Plan, pack, unpack
from gpuemu_core.inputs.shapes import LONGEST
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.seeds import MAX_CONFIGS, parse_seed

# What kernels refuse. Values and history are dealt as in the campaign itself.
_LEARNED = ("dtype", "shape_class", "layout", "rank")
_LIKELY = ("regular", "contiguous")
_THIN, _ENOUGH = 0.25, 0.5  # shares of the cases asked for
_TRIES_PER_CASE = 20
_PATIENCE = 300  # refusals in a row


def accepted_seeds(header: Header, done: Mapping[int, CaseResult]) -> Iterator[int]:
    """Seeds, which serve as case numbers. The caller adds each result that is no refusal to `done` before going on."""
    asked = int(header.options["iterations"])
    dealt = [done[index] for index in range(asked) if index in done]
    taken = sum(case.status != "rejected" for case in done.values())
    if taken >= asked * _THIN or any(case.status == "fail" for case in done.values()):
        return
    # Only run/dealing.py may deal an axis's largest size, since it first asks what that costs.
    first = [case for case in dealt if unpack(case.seed).shape_class != LONGEST]
    plans, odds = [unpack(case.seed) for case in first], _Odds()
    for plan, case in zip(plans, first, strict=True):
        odds.count(plan, was_taken=case.status != "rejected")
    key, refusals = derive(parse_seed(header.options["seed"]), "top up"), 0
    for number in range(asked * _TRIES_PER_CASE):
        if taken >= math.ceil(asked * _ENOUGH) or refusals >= _PATIENCE:
            return
        rng = Rng(key, number)
        plan = replace(
            plans[taken % len(plans)],
            **{field: odds.draw(field, plans, rng) for field in _LEARNED},
            entropy=derive(key, number) >> 64 - ENTROPY_BITS,
            config=taken % MAX_CONFIGS,
        )
        yield (seed := pack(plan))
        odds.count(plan, was_taken=seed in done)
        taken, refusals = (taken + 1, 0) if seed in done else (taken, refusals + 1)


class _Odds:
    def __init__(self) -> None:
        self._tried: Counter[tuple[str, object]] = Counter()
        self._taken: Counter[tuple[str, object]] = Counter()

    def count(self, plan: Plan, *, was_taken: bool) -> None:
        for field in _LEARNED:
            self._tried[field, getattr(plan, field)] += 1
            self._taken[field, getattr(plan, field)] += was_taken

    def draw(self, field: str, plans: Sequence[Plan], rng: Rng) -> Any:
        """A value that the campaign used, so that its options still hold."""
        values = list(dict.fromkeys(getattr(plan, field) for plan in plans))
        weights = [
            (self._taken[field, value] + (4 if value in _LIKELY else 0.05)) / (self._tried[field, value] + 4)
            for value in values
        ]
        point = rng.between(0, sum(weights))
        for value, weight in zip(values, weights, strict=True):
            if (point := point - weight) < 0:
                return value
        return values[-1]
