"""Trying a kernel on one case: every call that the case needs, and the verdict on them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gpuemu_core.adapters import to_host
from gpuemu_core.base.errors import KernelFault
from gpuemu_core.base.showing import EARLIER_CALL, KERNEL, own_turn
from gpuemu_core.inputs.case import Case
from gpuemu_core.model.observation import Observation
from gpuemu_core.model.op import Op
from gpuemu_core.model.registration import suspended
from gpuemu_core.model.trace import Trace
from gpuemu_core.model.verdict import Verdict, inconclusive
from gpuemu_core.oracle.caveats import Caveats
from gpuemu_core.oracle.compare import Tolerance
from gpuemu_core.oracle.conduct import misconduct
from gpuemu_core.oracle.judge import VALUE_KINDS, judge
from gpuemu_core.oracle.references import differentiable_inputs
from gpuemu_core.oracle.repeats import reconcile
from gpuemu_core.plugin.adapter import Adapter
from gpuemu_core.run.calls import Call, call_kernel
from gpuemu_core.run.devices import relocated
from gpuemu_core.run.priming import prime
from gpuemu_core.run.refusals import settled
from gpuemu_core.run.subject import Subject
from gpuemu_core.run.tracing import with_storing_line

_NO_CAVEATS = Caveats()


@dataclass(frozen=True)
class Trial:
    verdict: Verdict
    observation: Observation = Observation()


@dataclass(frozen=True)
class Made:
    """The calls that a case begins with."""

    seen: Observation
    repeat: Observation | None = None
    named_sizes: Sequence[int] | None = None  # numbers in the code that refused it


class Calls:
    """The kernel's side of a trial, which never meets the reference and may be in another process."""

    def __init__(self, subject: Subject, case: Case) -> None:
        # Only the case's own call is recorded.
        self._subject = replace(subject, records_coverage=False) if subject.records_coverage else subject
        self._case = case
        self.earlier = prime(taking(self._subject, EARLIER_CALL), case)
        self.trace = Trace()
        self.first = call_kernel(taking(subject, KERNEL), case, reuse=self.earlier.placed, trace=self.trace)

    def made(self) -> Made:
        """Every call comes before the reference runs, so that none can find its answer in freed memory."""
        subject, case, raised = self._subject, self._case, self.first.raised
        seen = _after(self.earlier, subject.op, settled(subject, case, self.first))
        if misconduct(subject.op, seen) is not None:
            return Made(seen, None, raised.named_sizes if raised and not raised.is_about_the_dtype else None)
        repeat = call_kernel(subject, case).observation if case.history == "repeated" else None
        if subject.device == "emulated" and not (subject.sample or subject.muted):
            seen = with_replays(
                subject.op,
                seen,
                lambda sums: call_kernel(subject, case, exact=True, rounds_loop_sums=sums).observation,
            )
        return Made(seen, repeat)

    def again(self) -> Observation:
        """On the same arrays if earlier calls used them, so that a stale cache stays stale."""
        return call_kernel(self._subject, self._case, reuse=self.earlier.placed).observation


def taking(subject: Subject, turn: str) -> Subject:
    """Its next call is shown, if an audience has asked for this turn."""
    return replace(subject, watch=lambda: subject.watching(own_turn(turn)))


def try_case(subject: Subject, case: Case, tolerance: Tolerance | None = None) -> Trial:
    try:
        calls = Calls(subject, case)
        if (moved := relocated(subject, case, calls.first)) is not None:
            return try_case(moved, case, tolerance)
        trial = judge_calls(
            case,
            calls.made(),
            calls.again,
            subject.adapter,
            subject.op,
            tolerance,
            Caveats(is_live=subject.is_live, is_brief=subject.is_brief, gauges=subject.gauges),
        )
    except MemoryError as error:
        return Trial(inconclusive(f"out of memory: {error}"))
    verdict = _explained(subject, case, trial.verdict, trial.observation)
    verdict = with_storing_line(subject, case, verdict, calls.trace)
    seen, coverage = trial.observation, calls.first.observation.device.coverage
    if subject.records_coverage and seen.device.coverage is not coverage:  # It was judged by a repeat.
        trial = replace(trial, observation=replace(seen, device=replace(seen.device, coverage=coverage)))
    return replace(trial, verdict=verdict.warning(*subject.notes))


def judge_calls(
    case: Case,
    made: Made,
    again: Callable[[], Observation] | None,
    adapter: Adapter,
    op: Op,
    tolerance: Tolerance | None = None,
    caveats: Caveats = _NO_CAVEATS,
) -> Trial:
    """`again` repeats the call, to tell a wrong result from an unsteady one."""

    def judged(observation: Observation) -> Verdict:
        with suspended():
            return judge(op, case.inputs, observation, adapter, tolerance, caveats=caveats)

    seen, repeat = made.seen, made.repeat
    verdict = judged(seen)
    is_settled = caveats.is_brief and verdict.cause == "logic"  # Both of its runs were wrong.
    if (
        again
        and misconduct(op, seen) is None
        and verdict.kind in VALUE_KINDS
        and repeat is None
        and not is_settled
    ):
        repeat = again()
    if verdict.refused and made.named_sizes is not None:
        verdict = verdict.noting(named_sizes=made.named_sizes)
    if repeat is not None:
        verdict, seen = reconcile(op, verdict, seen, repeat, judged)
    return Trial(verdict, seen)


def with_replays(op: Op, seen: Observation, replay: Callable[[bool], Observation]) -> Observation:
    """`replay` makes an emulated call again in float64, and is told whether to round the sums that loops carry."""
    if not (seen.device.launches and seen.device.replayable and op.reference) or op.atol or op.rtol:
        return seen
    exact = replay(False)
    sums = op.precision is None and any(step.looped or step.demoted for step in seen.device.narrowings or ())
    return replace(seen, replay=exact, loop_sums=replay(True) if exact.outputs and sums else None)


def _after(earlier: Call, op: Op, seen: Observation) -> Observation:
    """Adds what the device saw of an earlier call, and those of its results that this call has spoilt."""
    before, spoilt = earlier.observation, []
    for param, held, values in zip(op.outputs, earlier.returned, before.outputs, strict=False):
        # CUDA graphs reuse their outputs too, but raise when a stale one is read. That is not silent.
        with contextlib.suppress(RuntimeError):
            spoilt += [param.name] * (to_host(held, param.name).tobytes() != values.tobytes())
    findings = [KernelFault(f.kind, f"on an earlier call: {f}", f.details) for f in before.device.findings]
    device = replace(
        seen.device,
        findings=(*seen.device.findings, *findings),
        unchecked=(*seen.device.unchecked, *before.device.unchecked),
        failed_launches={**before.device.failed_launches, **seen.device.failed_launches},
    )
    return replace(seen, device=device, effects=replace(seen.effects, overwritten=spoilt))


def _explained(subject: Subject, case: Case, verdict: Verdict, seen: Observation) -> Verdict:
    """Adds what only the case knows."""
    if subject.options.grad:
        if verdict.ok and not seen.gradients:
            return inconclusive("the case has no input with a gradient")
        frozen = case.frozen(differentiable_inputs(subject.op, case.inputs))
        if frozen and verdict.kind in ("gradient", "crash"):
            verdict = replace(verdict, message=f"{verdict.message} (when {frozen} requires no gradient)")
    if verdict.kind == "crash":
        advice = "if such inputs are not meant to work, assert so first, or narrow the op with --dim or --constraint"
        return replace(verdict, message=f"{verdict.message}; {advice}")
    return verdict
