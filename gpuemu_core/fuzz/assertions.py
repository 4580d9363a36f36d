"""Judging a kernel inside a test."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gpuemu_core.base.errors import ValidationError
from gpuemu_core.base.showing import as_in_python
from gpuemu_core.fuzz.api import run_campaign
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.inputs.case import Case
from gpuemu_core.model.cases import CaseResult
from gpuemu_core.model.op import Op
from gpuemu_core.model.options import Options
from gpuemu_core.model.signature import LEADING
from gpuemu_core.model.solver import solve
from gpuemu_core.plugin.device import Ration

_TILES = (1, 16, 128)
_MOST_ELEMENTS = 2**20


def assert_valid(kernel: Callable[..., Any], case: Case | Op | str | None = None, **options: Any) -> None:
    """Raise ValidationError unless the kernel is right on a case or, given an op, on a whole campaign.

    `options` are those of `fuzz`. Under Hypothesis a case that is rejected or inconclusive is discarded,
    so a kernel on which nothing can be judged fails its health check. Anywhere else such a case raises.
    """
    __tracebackhide__ = True
    if hypothesis := _running_hypothesis():
        _waive_deadline(hypothesis)
    case = options.pop("op", None) if case is None else case
    if not isinstance(case, Case):
        found = run_campaign(kernel, case, **options)
        if not found.ok:
            raise ValidationError(str(found), found.failures[0].verdict if found.failures else None)
        return
    parsed = Options.parse(options)
    result = _attempt(kernel, case, parsed)
    if result.status == "rejected" and hypothesis and not case.fixed:
        # Hypothesis gives up on a test that discards most cases, and cannot learn what the kernel takes.
        for other in _stand_ins(case):
            if (second := _attempt(kernel, other, parsed)).status != "rejected":
                case, result = other, second
                break
    if result.status == "fail":
        replay = "" if case.fixed else f"\n     replay with: {case!r}"
        raise ValidationError(f"{result}{replay}", result.verdict)
    if result.status != "pass":
        if hypothesis:
            hypothesis.event(f"gpuemu: {result.status}")
            hypothesis.reject()
        raise ValidationError(f"nothing was checked: {result}", result.verdict)


@as_in_python()
def _attempt(kernel: Callable[..., Any], case: Case, options: Options) -> CaseResult:
    campaign = Campaign(kernel, case.op, options, call_first=False)
    ration = Ration() if _running_hypothesis() else None
    return campaign.attempt(case.changed(campaign.subject.op), ration=ration)


def _stand_ins(case: Case) -> Iterator[Case]:
    """The same case made contiguous, at a built-in's other ranks, then in whole tiles."""
    op = case.op
    named = {name: size for name, size in case.sizes.items() if not name.startswith(LEADING)}
    leading = [size for name, size in case.sizes.items() if name not in named]
    shapes = [leading, *(([1] * rank + leading)[-rank:] if rank else [] for rank in _other_ranks(op))]
    layouts = [case.layouts, *["contiguous"] * ("contiguous" in op.layouts)]
    seen = [case.recipe()]
    for tile, front, layout in itertools.product(_TILES, shapes, layouts):
        wishes = {name: -(-size // tile) * tile for name, size in named.items()}
        sizes = solve(op.allowed_sizes(0), op.requirements, wishes)
        if sizes is None or (tile > 1 and op.elements(sizes) * math.prod(front) > _MOST_ELEMENTS):
            continue
        other = case.changed(sizes={**sizes, LEADING: front}, layouts=layout)
        if other.recipe() not in seen:
            seen.append(other.recipe())
            yield other


def _other_ranks(op: Op) -> tuple[int, ...]:
    return op.builtin.fallback_ranks if op.builtin else ()


def _running_hypothesis() -> Any:
    hypothesis = sys.modules.get("hypothesis")
    return hypothesis if hypothesis is not None and hypothesis.currently_in_test_context() else None


def _waive_deadline(hypothesis: Any) -> None:
    """Compiling and judging take longer than Hypothesis allows an example, which is no fault of the kernel.

    Hypothesis has no public way to do this from inside a test; test_hypothesis.py is the canary.
    """
    running = hypothesis.settings.default
    if (deadline := vars(running).get("_deadline")) is not None:
        vars(running)["_deadline"] = None
        hypothesis.control.cleanup(lambda: vars(running).update(_deadline=deadline))
