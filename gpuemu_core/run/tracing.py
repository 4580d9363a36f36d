"""Calling a kernel again under a trace, to say where its failure comes from."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuemu_core.causes import wording
from gpuemu_core.causes.dependence import Reference
from gpuemu_core.causes.memory import Memories
from gpuemu_core.causes.reading import Comparands, Reading
from gpuemu_core.causes.source import text_of
from gpuemu_core.causes.storing import before_copies, last_store, storing_lines
from gpuemu_core.inputs.case import Case
from gpuemu_core.model.explanation import Causes, Traced
from gpuemu_core.model.observation import Observation
from gpuemu_core.model.registration import suspended
from gpuemu_core.model.trace import Index, Key, Place, Trace, Work
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.oracle.references import forward_problem, gradient_problem
from gpuemu_core.oracle.values import axis_names
from gpuemu_core.plugin.device import Ration
from gpuemu_core.run.calls import UPSTREAM_LABEL, call_kernel
from gpuemu_core.run.priming import prime
from gpuemu_core.run.subject import Subject
from gpuemu_core.store import tensors
from gpuemu_core.store.failures import comparison_arrays

_ROOM = 192 << 20  # for each launch's log
_WHOLE_GRID = 64  # programs; of more, only those that the chain leads to are followed
_MOST_FOLLOWED = 64  # programs of one launch
_ROUNDS = 5
# For a campaign, which only asks which of several stores it was.
_STORES_ROOM, _MOST_PROGRAMS = 32 << 20, 4096
_HANG_SECONDS = 2.0
_SLOWDOWN = 30  # the most that a trace was seen to slow a launch by
_MOST_SENT = 1 << 18  # elements of a result, to be drawn


class Passing(NamedTuple):
    """A case next to a failing one."""

    subject: Subject
    case: Case
    difference: str


def with_storing_line(subject: Subject, case: Case, verdict: Verdict, trace: Trace) -> Verdict:
    """`trace` has the lines of the case's own call. If several may have stored the element, another call tells."""
    tensor = trace.tensors.get(verdict.output or "")
    if verdict.worst is None or tensor is None or not (lines := storing_lines(trace, tensor.memory)):
        return verdict
    if len(lines) > 1 and all(np.prod(work.grid) <= _MOST_PROGRAMS for work in trace.works):
        _call(subject, case, again := Trace(_STORES_ROOM))
        memories, tensor = Memories(again), again.tensors.get(tensor.name)
        if tensor is not None and (stored := last_store(memories, tensor, verdict.worst.index)):
            instruction = before_copies(memories, *stored)[0].instruction
            lines = [instruction.place]
    if not all(line.file for line in lines):
        return verdict
    return verdict.noting(stored_at=list(dict.fromkeys(map(wording.at, lines))))


def traced(subject: Subject, case: Case, verdict: Verdict, passing: Sequence[Passing]) -> Traced:
    """`verdict` is this case's, with its comparison."""
    causes, comparison = causes_of(subject, case, verdict, passing), verdict.comparison
    lines = [each.line for each in (*causes.events, *causes.suspects, *causes.chain)]  # type: ignore[attr-defined]
    sources = {line.file: text_of(line.file) for line in lines}
    if comparison is None:
        return Traced(causes, sources=sources)
    is_small = comparison.actual.size <= _MOST_SENT
    arrays = tensors.encode(comparison_arrays(comparison)) if is_small else b""
    return Traced(causes, axis_names(subject.op, comparison.name, case.sizes), arrays, sources)


def causes_of(subject: Subject, case: Case, verdict: Verdict, passing: Sequence[Passing] = ()) -> Causes:
    if subject.device != "emulated":
        where = "a real GPU" if subject.device == "cuda" else f"{subject.adapter.name} on the CPU"
        return Causes(
            unknown=[
                f"which line stored it, and from what: {where} ran it, and only emulated kernels are traced"
            ]
        )
    usual = subject.options.timeout
    timeout = min(usual, _HANG_SECONDS) if verdict.kind == "timeout" else usual * _SLOWDOWN
    subject = replace(subject, options=replace(subject.options, timeout=timeout))
    seen, reading = _read(subject, case, verdict)
    if not _shows(seen, reading, verdict) and subject.options.engine == "auto":  # The compiled code may.
        compiled = replace(subject, options=replace(subject.options, engine="ptx"))
        if _shows(*(again := _read(compiled, case, verdict)), verdict):
            subject, (seen, reading) = compiled, again
    comparands = Comparands()
    if verdict.worst is not None and reading.slice is not None:
        comparands = _comparands(subject, case, verdict, seen, reading.memories.trace, passing)
    with suspended():
        causes = reading.causes(comparands)
    if not (causes.events or causes.suspects):
        doubt = "which line is at fault: no step of a kernel leads to this failure"
        causes = replace(causes, unknown=[*causes.unknown, doubt])
    return causes


def _call(subject: Subject, case: Case, trace: Trace, *, exact: bool = False) -> Observation:
    subject = replace(subject, ration=Ration("none"))
    earlier = prime(subject, case)
    return call_kernel(subject, case, reuse=earlier.placed, exact=exact, trace=trace).observation


def _read(subject: Subject, case: Case, verdict: Verdict) -> tuple[Observation, Reading]:
    """Calls until the trace has the programs that the failure leads to."""
    trace = Trace(_ROOM, whole=_WHOLE_GRID)
    for _ in range(_ROUNDS):
        seen = _call(subject, case, trace)
        reading = Reading(trace, _as_seen(verdict, seen))
        if (focus := _wider_focus(trace, reading)) is None:
            break
        trace = Trace(_ROOM, focus)
    return seen, reading


def _shows(seen: Observation, reading: Reading, verdict: Verdict) -> bool:
    return not reading.came_out_right and ("program" not in verdict.details or bool(seen.device.findings))


def _as_seen(verdict: Verdict, seen: Observation) -> Verdict:
    """Which program a timeout finds running differs from call to call."""
    fault = next(iter(seen.device.findings), None)
    return replace(verdict, details=fault.details) if fault and fault.kind == verdict.kind else verdict


def _wider_focus(trace: Trace, reading: Reading) -> dict[Key, frozenset[Index]] | None:
    """None if another call would show no more."""
    wanted: dict[Work, dict[Index, None]] = {}
    for work, program in reading.programs:
        if work.grid:
            wanted.setdefault(work, {})[program] = None
    focus = {work: frozenset(itertools.islice(each, _MOST_FOLLOWED)) for work, each in wanted.items()}
    is_followed = all(work.focus is None or each <= work.focus for work, each in focus.items())
    # With every program followed, the room may have gone to others.
    is_crowded = trace.whole and (
        reading.target is None
        if reading.slice is None
        else any(not step.is_followed for step in reading.slice.hidden)
    )
    return None if is_followed and not is_crowded else {work.key: each for work, each in focus.items()}


def _comparands(
    subject: Subject,
    case: Case,
    verdict: Verdict,
    seen: Observation,
    trace: Trace,
    passing: Sequence[Passing],
) -> Comparands:
    exact, others = None, []
    # What earlier calls left has no float64 twin.
    if verdict.cause != "logic" and seen.device.replayable and case.history != "primed":
        _call(subject, case, exact := Trace(_ROOM, trace.focus, trace.whole), exact=True)
    # Another dtype takes other casts, which says nothing.
    for each in (each for each in passing if verdict.cause != "precision" and each.case.dtype == case.dtype):
        _call(each.subject, each.case, other := Trace(_ROOM, trace.focus, trace.whole))
        others.append((other, each.difference))
    narrow = {
        Place(step.file, step.line): f"sums in {step.dtype}"
        for step in seen.device.narrowings or ()
        if step.role == "accumulator"
    }
    has_history = case.history != "single" or verdict.kind == "nondeterministic"
    return Comparands(_reference(subject, case, verdict, seen), exact, others, narrow, has_history)


def _reference(subject: Subject, case: Case, verdict: Verdict, seen: Observation) -> Reference | None:
    op, problem = subject.op, None
    if op.reference is None or verdict.worst is None:
        return None
    with suspended():
        problem = forward_problem(op, case.inputs, subject.adapter)
        names = list(problem.input_names)
        if verdict.output not in problem.names and seen.gradients:
            problem = gradient_problem(op, case.inputs, subject.adapter, seen.upstream, list(seen.gradients))
            flowing = zip(op.outputs, seen.upstream, strict=True)
            names += [UPSTREAM_LABEL.format(param.name) for param, given in flowing if given is not None]
    if verdict.output not in problem.names or len(names) != len(problem.inputs):
        return None
    return Reference(problem, names, list(problem.names).index(str(verdict.output)), verdict.worst.index)
