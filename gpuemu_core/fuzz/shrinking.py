"""Shrinking a failure: plainer layouts and history, smaller sizes, simpler values.

The search runs in the caller and each attempt in the worker, since a candidate may crash.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.rng import derive
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.fuzz.standalone import render_test
from gpuemu_core.inputs.case import Case
from gpuemu_core.model.cases import CaseResult
from gpuemu_core.model.domains import Between
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.model.signature import leading_rank
from gpuemu_core.model.solver import solve
from gpuemu_core.model.values import SIMPLEST_FIRST
from gpuemu_core.model.verdict import Verdict, inconclusive
from gpuemu_core.plugin.device import Ration
from gpuemu_core.run.neighbours import EDGES, is_same_kind, smaller_sizes
from gpuemu_core.store.failures import INPUT, read_record, read_snapshot, with_prefix

MAX_ATTEMPTS = 400
_OTHER_VALUES = 8

Recipe = dict[str, Any]
Ask = Callable[[str, Any], Any]


@dataclass(frozen=True)
class Shrunk:
    case: CaseResult
    attempts: int
    test_source: str
    beside: bytes | None = None  # inputs that the test reads from an .npz file of its own name
    note: str = ""


def shrink(ask: Ask, path: Path) -> Shrunk | CaseResult:
    """The stored case's result, if it no longer fails. `ask` is a worker's, with the failure's job open."""
    search = Search(ask, path)
    if search.best.status == "pass" and not with_prefix(read_snapshot(search.record), INPUT):
        reason = "the record holds no values; `gpuemu reproduce` searches for some that fail"
        return replace(search.best, status="inconclusive", verdict=inconclusive(reason))
    if search.best.status != "fail":
        return search.best
    search.shrink(SIMPLEST_FIRST)
    for name in search.best.values:
        search.accept(rounded=[*search.draft["rounded"], name])
    return Shrunk(search.result, len(search.tried), ask("render", search.draft))


class Search:
    """The plainest case so far that fails as the stored one does."""

    def __init__(
        self,
        ask: Ask,
        path: Path,
        is_same: Callable[[Verdict, Verdict], bool] = is_same_kind,
        attempts: int = MAX_ATTEMPTS,
        *,
        one_engine: bool = False,
    ) -> None:
        self._ask, self._is_same, self._attempts = ask, is_same, attempts
        self.record = read_record(path)
        recipe = dict(self.record.recipe)
        self.draft: Recipe = {"path": str(path), "recipe": recipe, "rounded": [], "one_engine": one_engine}
        self.first = self.best = CaseResult.from_json(ask("attempt", self.draft)["case"])
        self.deadline = math.inf  # After it, no new case is tried.
        self.tried: dict[str, tuple[Recipe, CaseResult] | None] = {}

    @property
    def recipe(self) -> Recipe:
        return dict(self.draft["recipe"])

    @property
    def result(self) -> CaseResult:
        return replace(self.best, seed=self.record.case.seed)

    def attempt(self, **changes: Any) -> tuple[Recipe, CaseResult] | None:
        """The changed draft and its result. None if that changes nothing, or the op has no such case."""
        rounded = changes.pop("rounded", self.draft["rounded"])
        draft = {**self.draft, "recipe": {**self.recipe, **changes}, "rounded": rounded}
        if draft != self.draft and repr(draft) not in self.tried and time.monotonic() < self.deadline:
            reply = self._ask("attempt", draft)
            made = reply and ({**draft, "recipe": reply["recipe"]}, CaseResult.from_json(reply["case"]))
            self.tried[repr(draft)] = made
        return self.tried.get(repr(draft)) if draft != self.draft else None

    def accept(self, **changes: Any) -> bool:
        made = self.attempt(**changes) if len(self.tried) < self._attempts else None
        if made is None or made[0] == self.draft or not self._is_same(self.first.verdict, made[1].verdict):
            return False
        self.draft, self.best = made
        return True

    def shrink(self, families: Sequence[str], least: int = 1) -> None:
        """`families` of values are tried in turn, as far as an input's own. No size goes below `least`."""
        for _ in range(3):
            before = self.draft
            self.accept(history="single")
            self.accept(config=0)
            self.accept(layouts={})
            for name in sorted({"spread", "planted"} & self.recipe.keys()):
                self.accept(**{name: {}})
            for name in list(self.recipe["layouts"]):
                self.accept(layouts={**self.recipe["layouts"], name: "contiguous"})
            for name in sorted(self.best.sizes, key=lambda name: -self.best.sizes[name]):
                self._shrink_size(name, least)
            for name in self.best.values:
                simpler = itertools.takewhile(self.recipe["values"][name].__ne__, families)
                any(self.accept(values={**self.recipe["values"], name: family}) for family in simpler)
            if self.draft is before:
                break

    def _shrink_size(self, name: str, least: int) -> None:
        while any(
            self.accept(sizes={**self.recipe["sizes"], name: size})
            for size in smaller_sizes(self.recipe["sizes"][name], least)
        ):
            pass
        # Just past an edge, a bug may touch one element, and show only for some values.
        size = self.recipe["sizes"][name]
        if size not in EDGES and size > least:
            sizes = {**self.recipe["sizes"], name: max(edge for edge in EDGES if edge < size)}
            seeds = (format_seed(derive(self.record.case.seed, name, n)) for n in range(_OTHER_VALUES))
            any(self.accept(sizes=sizes, seed=seed) for seed in seeds)


def build(campaign: Campaign, draft: Mapping[str, Any]) -> Case | None:
    """The snapshot itself while the recipe is unchanged. None if no smaller sizes meet the constraints."""
    record = read_record(Path(draft["path"]))
    op, recipe = campaign.subject.op, dict(draft["recipe"])
    case = Case.from_record(op, record)
    if recipe != record.recipe:
        wishes = {name: size for name, size in recipe["sizes"].items() if isinstance(size, int)}
        order = sorted(wishes, key=lambda name: wishes[name] / max(case.sizes[name], 1))
        sizes = solve(
            op.allowed_sizes(leading_rank(wishes)), op.requirements, {name: wishes[name] for name in order}
        )
        if sizes is None or any(sizes[name] > wishes[name] for name in sizes):
            return None
        free = [p.name for p in op.inputs if not p.is_array and p.name not in sizes and p.name in case.fixed]
        scalars = {name: case.fixed[name] for name in free if not op.domains.get(name, Between()).dimensions}
        case = Case(op, **{**recipe, "sizes": {**recipe["sizes"], **sizes}}, inputs=scalars)
    rounded = {}
    for name in draft["rounded"]:
        values = case.inputs[name]
        if name in op.domains or not dtypes.is_float(values.dtype):
            return None  # Rounding could leave the domain.
        rounded[name] = np.rint(dtypes.widen(values)).astype(values.dtype)
    return case.changed(inputs={**case.fixed, **rounded}) if rounded else case


def _attempt(campaign: Campaign, draft: Mapping[str, Any], ended: Verdict | None) -> dict[str, Any] | None:
    case = build(campaign, draft)
    if case is None:
        return None
    try:
        result = campaign.attempt(case, ended, ration=Ration("none") if draft["one_engine"] else None)
        return {"case": result.to_json(), "recipe": case.recipe()}
    except UsageError:
        if draft["recipe"] == read_record(Path(draft["path"])).recipe and not draft["rounded"]:
            raise
        return None  # The reference or a domain does not take this candidate.


def _render(campaign: Campaign, draft: Mapping[str, Any], ended: Verdict | None) -> str:
    case = build(campaign, draft)
    assert case is not None
    return render_test(campaign.header, case, read_record(Path(draft["path"])).case.seed)


ACTIONS: dict[str, Callable[[Campaign, Mapping[str, Any], Verdict | None], Any]] = {
    "attempt": _attempt,
    "render": _render,
}
