"""A campaign's failure made small, its nearest case that passes, and its trace.

As in shrinking, the search runs in the caller and each call in the worker.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from gpuemu_core.base.showing import quietly
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.fuzz.shrinking import Ask, Recipe, Search, build
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.explanation import Causes, Inquiry, Traced
from gpuemu_core.model.signature import LEADING
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.plugin.device import Ration
from gpuemu_core.run.neighbours import (
    MOST_PASSING,
    SEARCH_SECONDS,
    TELLING_SIZE,
    difference,
    is_same_failure,
    nearby_sizes,
)
from gpuemu_core.run.tracing import Passing, traced
from gpuemu_core.run.trial import try_case
from gpuemu_core.store.failures import read_record

ACTION = "trace"
_ATTEMPTS = 60
# Zeros and ones would hide which elements a result was made of.
_PLAIN_VALUES = "gaussian"


def inquire(ask: Ask, header: Header, path: Path) -> Inquiry | None:
    """None if the stored case does not fail. `ask` is a worker's, with the failure's job open."""
    stored = read_record(path).case.verdict
    attempts = 0 if stored.kind == "timeout" else _ATTEMPTS  # Each would take a whole timeout.
    search = Search(ask, path, is_same_failure, attempts, one_engine=True)
    if search.best.kind != stored.kind and header.device == "emulated":
        search = Search(ask, path, is_same_failure, attempts)
    if search.best.status != "fail":
        return None
    search.deadline = time.monotonic() + SEARCH_SECONDS
    search.shrink([_PLAIN_VALUES], TELLING_SIZE)
    for name in [name for name, size in search.best.sizes.items() if size == 1]:
        search.accept(sizes={**search.recipe["sizes"], name: TELLING_SIZE})
    search.deadline = time.monotonic() + SEARCH_SECONDS
    groups = (next(group, None) for group in _neighbours(search)) if attempts else ()
    passing = list(itertools.islice(filter(None, groups), MOST_PASSING))
    reply = ask(
        ACTION, {"failing": search.draft, "verdict": search.best.verdict.to_json(), "passing": passing}
    )
    found, words = (
        replace(search.first, seed=search.record.case.seed),
        list(dict.fromkeys(each for _, each in passing)),
    )
    return Inquiry(header, found, search.result, words, msgspec.convert(reply, Traced))


def _neighbours(search: Search) -> Iterator[Iterator[tuple[Recipe, str]]]:
    """Groups of like changes that make it pass, each in words. What shrinking had to keep says the most."""
    best, recipe = search.best, search.recipe

    def passing(changes: Iterable[Mapping[str, Any]], words: str = "") -> Iterator[tuple[Recipe, str]]:
        for each in changes:
            made = search.attempt(**each)
            if made and made[1].status == "pass" and (text := words or _difference(best, made[1])):
                yield made[0], text

    yield passing([{"layouts": {}}] * bool(best.layouts), "contiguous tensors")
    yield passing([{"history": "single"}], "no earlier calls")
    yield passing([{"config": 0}] * bool(best.configs), "the first autotune config")
    for group in nearby_sizes(best.sizes):
        yield passing({"sizes": {**recipe["sizes"], **sizes}} for sizes in group)
    plain: Recipe = {name: {} for name in ("spread", "planted") if name in recipe}
    if plain or set(best.values.values()) - {_PLAIN_VALUES}:
        yield passing([{**plain, "values": _PLAIN_VALUES}], f"{_PLAIN_VALUES} values")
    if best.dtype in ("float16", "bfloat16") and "float32" in search.record.header.dtypes:
        yield passing([{"dtype": "float32"}], f"float32 in place of {best.dtype}")


def _difference(failing: CaseResult, passing: CaseResult) -> str:
    """Leading axes have no names, so a shape stands for them."""
    if any(
        name.startswith(LEADING) and passing.sizes.get(name) != size for name, size in failing.sizes.items()
    ):
        name = next(name for name, shape in failing.shapes.items() if passing.shapes[name] != shape)
        return difference(*({name: list(each.shapes[name])} for each in (failing, passing)))
    return difference(failing.sizes, passing.sizes)


@quietly()
def trace_draft(campaign: Campaign, request: Mapping[str, Any], ended: Verdict | None) -> Any:
    if ended is not None:
        return msgspec.to_builtins(Traced(Causes(unknown=[f"which line is at fault: {ended.message}"])))
    draft = request["failing"]
    subject = replace(campaign.subject, ration=Ration("none" if draft["one_engine"] else "all"))
    case = build(campaign, draft)
    assert case is not None
    others = ((build(campaign, each), words) for each, words in request["passing"])
    passing = [Passing(subject, other, words) for other, words in others if other]
    verdict = Verdict.from_json(request["verdict"])
    if verdict.worst is not None:  # Its arrays did not travel.
        verdict = try_case(subject, case).verdict
    return msgspec.to_builtins(traced(subject, case, verdict, passing))
