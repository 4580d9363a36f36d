"""Shrinking a failure: plainer layouts and history, smaller sizes, simpler values.

The search runs in the caller and each attempt in the worker, since a candidate may crash.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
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
from gpuemu_core.store.failures import INPUT, read_record, read_snapshot, with_prefix

MAX_ATTEMPTS = 400
_OTHER_VALUES = 8
_EDGES = sorted({1, 2, 3, *(2**k + d for k in range(2, 17) for d in (0, 1))})
# Kinds that one fault moves between as its inputs change.
_SAME_FAULT = ({"mismatch", "non_finite"},)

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
    record = read_record(path)
    draft: Recipe = {"path": str(path), "recipe": dict(record.recipe), "rounded": []}
    best = CaseResult.from_json(ask("attempt", draft)["case"])
    if best.status == "pass" and not with_prefix(read_snapshot(record), INPUT):
        reason = "the record holds no values; `gpuemu reproduce` searches for some that fail"
        return replace(best, status="inconclusive", verdict=inconclusive(reason))
    if best.status != "fail":
        return best
    kinds = next((group for group in _SAME_FAULT if best.kind in group), {best.kind})
    tried: set[str] = set()

    def accept(**changes: Any) -> bool:
        nonlocal draft, best
        rounded = changes.pop("rounded", draft["rounded"])
        candidate = {**draft, "recipe": {**draft["recipe"], **changes}, "rounded": rounded}
        if candidate == draft or repr(candidate) in tried or len(tried) >= MAX_ATTEMPTS:
            return False
        tried.add(repr(candidate))
        reply = ask("attempt", candidate)
        if reply is None or (result := CaseResult.from_json(reply["case"])).kind not in kinds:
            return False
        draft, best = {**candidate, "recipe": reply["recipe"]}, result
        return True

    def shrink_size(name: str) -> None:
        while any(
            accept(sizes={**draft["recipe"]["sizes"], name: size})
            for size in _smaller(draft["recipe"]["sizes"][name])
        ):
            pass
        # Just past an edge, a bug may touch one element, and show only for some values.
        size = draft["recipe"]["sizes"][name]
        if size not in _EDGES and size > 0:
            sizes = {**draft["recipe"]["sizes"], name: max(edge for edge in _EDGES if edge < size)}
            seeds = (format_seed(derive(record.case.seed, name, number)) for number in range(_OTHER_VALUES))
            any(accept(sizes=sizes, seed=seed) for seed in seeds)

    for _ in range(3):
        before = draft
        accept(history="single")
        accept(config=0)
        accept(layouts={})
        for name in sorted({"spread", "planted"} & draft["recipe"].keys()):
            accept(**{name: {}})
        for name in list(draft["recipe"]["layouts"]):
            accept(layouts={**draft["recipe"]["layouts"], name: "contiguous"})
        for name in sorted(best.sizes, key=lambda name: -best.sizes[name]):
            shrink_size(name)
        for name in best.values:
            current = draft["recipe"]["values"][name]
            simpler = (
                SIMPLEST_FIRST[: SIMPLEST_FIRST.index(current)]
                if current in SIMPLEST_FIRST
                else SIMPLEST_FIRST
            )
            any(accept(values={**draft["recipe"]["values"], name: family}) for family in simpler)
        if draft is before:
            break
    for name in best.values:
        accept(rounded=[*draft["rounded"], name])
    return Shrunk(replace(best, seed=record.case.seed), len(tried), ask("render", draft))


def _smaller(size: int) -> Iterator[int]:
    """Where bugs begin, smallest first; then steps down from here."""
    yield from (edge for edge in _EDGES if edge < size)
    yield from (size - step for step in (size // 4, size // 16, 2, 1) if 0 < step < size)


def _build(campaign: Campaign, draft: Mapping[str, Any]) -> Case | None:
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
    case = _build(campaign, draft)
    if case is None:
        return None
    try:
        return {"case": campaign.attempt(case, ended).to_json(), "recipe": case.recipe()}
    except UsageError:
        if draft["recipe"] == read_record(Path(draft["path"])).recipe and not draft["rounded"]:
            raise
        return None  # The reference or a domain does not take this candidate.


def _render(campaign: Campaign, draft: Mapping[str, Any], ended: Verdict | None) -> str:
    case = _build(campaign, draft)
    assert case is not None
    return render_test(campaign.header, case, read_record(Path(draft["path"])).case.seed)


ACTIONS: dict[str, Callable[[Campaign, Mapping[str, Any], Verdict | None], Any]] = {
    "attempt": _attempt,
    "render": _render,
}
