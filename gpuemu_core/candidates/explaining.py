"""A candidate's failure made small, its nearest step that passes, and its trace."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gpuemu_core.candidates.plans import OWN, Step
from gpuemu_core.candidates.sitting import Outcome, Sitting
from gpuemu_core.candidates.stage import LocalStage
from gpuemu_core.inputs.case import Case
from gpuemu_core.model.explanation import Traced
from gpuemu_core.run.neighbours import (
    MOST_PASSING,
    SEARCH_SECONDS,
    TELLING_SIZE,
    difference,
    is_same_failure,
    nearby_sizes,
    smaller_sizes,
)
from gpuemu_core.run.subject import Subject
from gpuemu_core.run.tracing import Passing, traced

_PLAINEST = {
    "layout": ("contiguous", "contiguous tensors"),
    "history": ("single", "no earlier calls"),
    "config": (0, "the first autotune config"),
    "values": (OWN, "the problem's own values"),
    "weights": (OWN, "the problem's own weights"),
}


def inquire(
    sitting: Sitting, stage: LocalStage, step: Step, stored: Mapping[str, np.ndarray]
) -> tuple[Outcome, Outcome, list[str], Traced] | None:
    """The failure as found and as shrunk, what sets the nearest passes apart, and the trace."""
    first = best = sitting.run(step, stored)
    if not first.failed:
        return None
    hangs = first.verdict.kind == "timeout"  # Each attempt would take a whole timeout.
    seconds = 0.0 if hangs else SEARCH_SECONDS
    deadline = time.monotonic() + seconds

    def accept(**changes: object) -> bool:
        nonlocal best
        if time.monotonic() >= deadline or (other := replace(best.step, **changes)) == best.step:  # type: ignore[arg-type]
            return False
        outcome = sitting.run(other)
        best = outcome if outcome.failed and is_same_failure(first.verdict, outcome.verdict) else best
        return best is outcome

    for name, (plain, _) in _PLAINEST.items():
        accept(**{name: plain})
    for name in sorted(step.sizes, key=lambda name: -step.sizes[name]):
        any(
            accept(sizes={**best.step.sizes, name: size}, kept=None)
            for size in smaller_sizes(step.sizes[name], TELLING_SIZE)
        )
    if best.case is None or best.step.kept is not None:
        return None

    def first_pass(group: Sequence[tuple[Step, str]]) -> Passing | None:
        tried = ((sitting.run(step), words) for step, words in group if time.monotonic() < deadline)
        return next((Passing(*_called(stage, each), words) for each, words in tried if each.verdict.ok), None)

    deadline = time.monotonic() + seconds
    groups = map(first_pass, _neighbours(best.step))
    passing = list(itertools.islice(filter(None, groups), MOST_PASSING))
    return (
        first,
        best,
        [each.difference for each in passing],
        traced(*_called(stage, best), best.verdict, passing),
    )


def _called(stage: LocalStage, outcome: Outcome) -> tuple[Subject, Case]:
    """The stage's own op has no reference."""
    assert outcome.request is not None and outcome.case is not None
    return replace(stage.subject(outcome.request)[0], op=outcome.case.op), outcome.case


def _neighbours(step: Step) -> Iterator[list[tuple[Step, str]]]:
    for name, (plain, words) in _PLAINEST.items():
        if getattr(step, name) != plain:
            yield [(replace(step, **{name: plain}), words)]  # type: ignore[arg-type]
    for group in nearby_sizes(step.sizes):
        yield [(replace(step, sizes=sizes), difference(step.sizes, sizes)) for sizes in group]
