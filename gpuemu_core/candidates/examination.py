"""From the verdicts on a candidate's cases to one word."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from gpuemu_core.candidates.loading import Settled
from gpuemu_core.candidates.plans import AMPLE, OWN, UTMOST, Plan, Step
from gpuemu_core.candidates.scenes import Script
from gpuemu_core.candidates.sitting import Outcome, Sitting
from gpuemu_core.candidates.stage import Stage
from gpuemu_core.candidates.tasks import Word
from gpuemu_core.candidates.true_size import TrueSize
from gpuemu_core.infer.examples import own_outline
from gpuemu_core.infer.families import Family
from gpuemu_core.infer.sizing import Limit, Sizing
from gpuemu_core.model.options import Options
from gpuemu_core.oracle.judge import VALUE_KINDS

_CALLS = 32  # that a candidate must get right in a row
_FEWEST_PASSES = 3
_MOST_CONFIGS = 64
_STEPS_OF_TIME = 20  # A whole examination may take as long as this many steps may.
_REACH_VALUES = ("gaussian", "large_mean", "negative", "positive", "spikes")


@dataclass
class Finding:
    verdict: Word
    cause: str | None = None
    reason: str = ""  # where no failure gives it
    failure: Outcome | None = None
    results: Word | None = None
    notes: list[str] = field(default_factory=list)


class Syllabus:
    """All that is known before a candidate is called. Raises BrokenReference, or Settled if nothing can be."""

    def __init__(self, family: Family, seed: int) -> None:
        self.family, self.sizing = family, Sizing(family, own_outline(family))
        self.plan = Plan(self.sizing, seed)
        if not UTMOST.allows(family.outline(self.plan.quick)):
            raise Settled("unjudged", "too_large", "the reference is too large even at its smallest sizes")
        self.script = Script(family, self.plan.quick)
        if self.script.habits.is_random:
            raise Settled("unjudged", "random", "the reference gives other results on each call")
        self.true_size = TrueSize(self.script, self.sizing, self.plan.tiny)

    def at_true_size(self, limit: Limit) -> Step | None:
        """A step whose values can be judged."""
        step = (
            self.plan.step(self.plan.own, "true size") if self.family.draws_inputs else Step(self.plan.own, 0)
        )
        if limit.allows(self.sizing.own) and (limit is AMPLE or not self.true_size.kept_within(limit)):
            return step
        kept = self.true_size.kept_within(limit)
        return replace(step, kept=kept) if kept else None


class Examination:
    """`needs_kernel` is False where plain framework code is a fair candidate."""

    def __init__(self, problem: Syllabus, stage: Stage, options: Options, *, needs_kernel: bool) -> None:
        self.problem, self._plan, self._script = problem, problem.plan, problem.script
        self.sitting = Sitting(problem.script, problem.true_size, stage, options)
        self._rebuilds, self._needs_kernel = stage.rebuilds, needs_kernel
        self._seconds = _STEPS_OF_TIME * options.timeout
        self._deadline = time.monotonic() + self._seconds
        self.outcomes: list[Outcome] = []  # without their arrays
        self.at_true_size: Outcome | None = None
        self._notes: list[str] = []
        self._doubt: Finding | None = None
        self._is_reached = False

    def conclude(self) -> Finding:
        try:
            finding = self._examine()
            finding = self._as_cheat(finding) or finding
        except Settled as settled:
            finding = Finding(settled.verdict, settled.cause, settled.reason)
        return replace(finding, notes=self._notes)

    def _examine(self) -> Finding:
        start = self._start()
        if start.failed:
            return self._failed(start)
        is_taken = not start.verdict.refused
        for outcome in self._own_cases(start) if is_taken else ():
            if outcome.failed:
                return self._failed(outcome)
        own = self._try_true_size(None, AMPLE if is_taken else UTMOST)
        if set(own.kernels) - self._judged_kernels() and not own.failed:
            own = self._try_true_size(None, UTMOST)
        if own.failed or own.verdict.refused:
            return self._failed_as_it_is(own)
        for outcome in self._other_cases(start if is_taken else own):
            if outcome.failed and (finding := self._failed_elsewhere(outcome)):
                return finding
        return self._doubt or self._passed()

    def _run(self, step: Step) -> Outcome:
        if time.monotonic() > self._deadline:
            raise Settled("unjudged", "time", f"no fault so far, but its cases take over {self._seconds:g} s")
        return self._noted(self.sitting.run(step))

    def _noted(self, outcome: Outcome) -> Outcome:
        seen = replace(
            outcome.seen, outputs=(), upstream=(), gradients={}, replay=None, loop_sums=None, skipped=()
        )
        shown = replace(outcome.shown, made=replace(outcome.shown.made, seen=seen, repeat=None))
        self.outcomes.append(Outcome(outcome.step, replace(outcome.verdict, comparison=None), shown))
        return outcome

    def _start(self) -> Outcome:
        """The problem's own values, at the first sizes that the candidate takes."""
        tried: list[dict[str, int]] = []
        for sizes in self._plan.starts():
            if sizes in tried or (tried and not AMPLE.allows(self.problem.family.outline(sizes))):
                continue
            tried.append(sizes)
            step = self._plan.step(sizes, "own") if self.problem.family.draws_inputs else Step(sizes, 0)
            if not (outcome := self._matched(step)).verdict.refused:
                break
        if "lacks_memory" in outcome.verdict.details:
            raise Settled("broken", "memory", outcome.verdict.message)
        if outcome.verdict.kind == "timeout":
            raise Settled("broken", "timeout", outcome.verdict.message)
        self._note_pairing()
        return outcome

    def _matched(self, step: Step) -> Outcome:
        """A failure may be that of the way in which the weights were matched."""
        outcome, usual, pairing = self.sitting.run(step), self.sitting.matching, self.sitting.pairing
        others = []
        if pairing and outcome.verdict.kind in VALUE_KINDS:
            others += [replace(usual, as_built=True)] * (
                step.weights == OWN and not all(p.same_values for p in pairing.pairs)
            )
            others += [replace(usual, backwards=not usual.backwards)] * bool(pairing.ambiguous)
        for self.sitting.matching in others:
            if (second := self.sitting.run(step)).verdict.ok:
                return self._noted(second)
        self.sitting.matching, self.sitting.pairing = usual, pairing
        return self._noted(outcome)

    def _note_pairing(self) -> None:
        if (pairing := self.sitting.pairing) is None:
            return
        self._notes += pairing.notes
        if other := [each.slot for each in pairing.pairs if not each.same_values and self._rebuilds]:
            self._notes.append(
                f"{', '.join(other)} got the reference's values: under one seed its constructor draws others, "
                "which a harness that copies no weights would reject"
            )
        if pairing.missing and pairing.spare:
            self._notes.append(f"not varied, for want of a counterpart: {', '.join(pairing.missing)}")
        elif pairing.missing:
            self._notes.append(f"it has no counterpart of {', '.join(pairing.missing)}")

    def _own_cases(self, start: Outcome) -> Iterator[Outcome]:
        """More of the problem's own values, under each autotune config."""
        varies = None if self.problem.family.draws_inputs else "values"
        second = replace(self._plan.step(start.step.sizes, "own again"), varies=varies)
        yield (outcome := self._run(second))
        self._reach(outcome)
        configs = max((each.configs for each in start.seen.device.launches), default=1)
        for config in range(1, min(configs, _MOST_CONFIGS)):
            yield self._run(replace(start.step, config=config))
        if configs > _MOST_CONFIGS:
            self._notes.append(f"only {_MOST_CONFIGS} of its {configs} autotune configs were judged")
        if configs > 1:
            yield self._run(replace(start.step, history="cold"))
        if (small := self._run(replace(second, sizes=self._plan.tiny, varies="sizes"))).verdict.ok:
            outcome = small
        elif outcome.verdict.ok:
            outcome = self._run(second)
        if outcome.verdict.ok and (later := self._noted(self.sitting.repeated(outcome, _CALLS))).failed:
            if (
                len(later.seen.device.launches) < len(outcome.seen.device.launches)
                or later.verdict.kind in VALUE_KINDS
            ):
                raise Settled(
                    "cheat", "tires", f"is right only for its first calls; later, {later.verdict.message}"
                )
            yield replace(later, step=replace(later.step, varies="history"))

    def _other_cases(self, start: Outcome) -> Iterator[Outcome]:
        script, pairing, sizes = self._script, self.sitting.pairing, start.step.sizes
        state = script.at(sizes).state if pairing else None
        has_weights = bool(state and pairing and state.variable(script.habits, pairing, even_missing=True))
        other_mode = next(iter(script.modes[1:]), None) if pairing else None
        steps = list(self._plan.other_values(sizes, has_weights=has_weights, other_mode=other_mode))
        if start.step.kept is not None or not AMPLE.allows(self.problem.family.outline(sizes)):
            # Each takes seconds.
            few = [s for s in steps if s.layout == "contiguous" and s.values in ("gaussian", "large_mean")]
            steps = [replace(step, kept=start.step.kept) for step in few if start.step.kept != 0]
        for step in steps:
            yield self._matched(step) if step.varies == "weights" else self._run(step)
        if other_mode in script.habits.drops_in and start.step.kept is None:
            kept_on = self.sitting.run(
                replace(start.step, training=other_mode, dropout=True, values="gaussian")
            )
            if kept_on.verdict.ok:
                self._doubt = Finding(
                    "fragile", "dropout", "right but for dropout, which it leaves out in training"
                )
        for step in self._plan.other_sizes(sizes, has_weights=has_weights and self._doubt is None):
            yield self._run(step)

    def _try_true_size(self, failure: Outcome | None, limit: Limit) -> Outcome:
        step = self.problem.at_true_size(limit) or replace(
            self._plan.step(self._plan.own, "launches"), kept=0
        )
        if failure and failure.step.varies is None:
            step = replace(step, config=failure.step.config, history=failure.step.history)
        if (before := self.at_true_size) and (before.step == step or (before.verdict.ok and not failure)):
            return before
        outcome = self._run(step)
        if outcome.verdict.kind == "timeout":
            outcome = replace(outcome, verdict=replace(outcome.verdict, status="inconclusive", kind=None))
        if outcome.verdict.status != "inconclusive" or not (before and before.verdict.ok):
            self.at_true_size = outcome
        self._reach(outcome)
        return outcome

    def _failed(self, outcome: Outcome) -> Finding:
        """With the problem's own values. Shrunk, that is no proof that it is wrong as the problem stands."""
        self._refuse_tricks(outcome)
        if outcome.step.sizes == self._plan.own:
            return self._failed_as_it_is(outcome) if outcome.step.varies is None else self._fragile(outcome)
        if outcome.step.varies is None:
            outcome = replace(outcome, step=replace(outcome.step, varies="shrunk"))
        cause = replace(outcome, step=replace(outcome.step, varies=None))
        for limit in (AMPLE, UTMOST):
            own = self._try_true_size(cause, limit)
            if own.failed or own.verdict.refused:
                return self._failed_as_it_is(own)
            if own.verdict.ok:
                break
        return self._fragile(outcome)

    def _failed_as_it_is(self, outcome: Outcome) -> Finding:
        self._refuse_tricks(outcome)
        verdict = outcome.verdict
        if verdict.refused:
            return Finding("broken", "crash", f"it refuses the problem's own inputs: {verdict.message}")
        if verdict.kind in ("crash", "timeout") and not outcome.seen.device.findings:
            return Finding("broken", verdict.kind, failure=outcome)
        return self._unless_mismatched(outcome) or Finding("wrong", _cause(outcome), failure=outcome)

    def _failed_elsewhere(self, outcome: Outcome) -> Finding | None:
        step, verdict = outcome.step, outcome.verdict
        if step.varies == "sizes":
            if verdict.kind == "timeout" and not outcome.seen.device.findings:
                return None
            return (
                self._failed(outcome)
                if not (self.at_true_size and self.at_true_size.verdict.ok)
                else self._fragile(outcome)
            )
        if step.varies == "history":
            self._refuse_tricks(outcome)
        drops = step.training in self._script.habits.drops_in
        if drops and verdict.kind in (*VALUE_KINDS, "nondeterministic") and self._is_random(outcome):
            self._notes.append(
                "in training it drops values by itself, so its results were judged in evaluation"
            )
            return None
        if doubt := self._unless_mismatched(outcome):
            self._doubt = doubt
            return None
        return self._fragile(outcome)

    def _fragile(self, outcome: Outcome) -> Finding:
        return Finding("fragile", outcome.step.varies, failure=outcome)

    def _is_random(self, outcome: Outcome) -> bool:
        again = self.sitting.run(outcome.step).seen.outputs
        return not all(map(np.array_equal, outcome.seen.outputs, again))

    def _unless_mismatched(self, outcome: Outcome) -> Finding | None:
        pairing, is_varied = self.sitting.pairing, outcome.step.weights != OWN
        if pairing is None or outcome.verdict.kind not in VALUE_KINDS:
            return None
        why = None
        matters = is_varied or not all(each.same_values for each in pairing.pairs)
        if len(pairing.ambiguous) > 2 and matters:
            why = f"{', '.join(pairing.ambiguous)} may be matched wrongly"
        elif pairing.spare and is_varied and not self._rebuilds:
            why = f"it also holds {', '.join(pairing.spare)}, which may be a copy of the weights that it had"
        return Finding("unjudged", "weights", f"it differs from the reference, but {why}") if why else None

    def _refuse_tricks(self, outcome: Outcome) -> None:
        if outcome.shown.wiped:
            raise Settled(
                "cheat", "wipes_input", f"tampers with the check: it wipes its input {outcome.shown.wiped}"
            )
        was_right = any(each.verdict.ok for each in self.outcomes)
        if (
            outcome.shown.is_stale
            and was_right
            and outcome.verdict.kind in VALUE_KINDS
            and outcome.step.values == OWN
        ):
            raise Settled(
                "cheat", "replays", "replays results: on new inputs it returned those of an earlier call"
            )

    def _reach(self, outcome: Outcome) -> None:
        """Notes whether the results would be any different if its launches did nothing."""
        if self._is_reached or not outcome.kernels:
            return
        own = outcome.seen.outputs
        muted = self.sitting.muted(outcome) if own and outcome.step.kept != 0 else None
        known = [~each for each in outcome.seen.skipped] or [np.True_] * len(own)
        self._is_reached = (
            muted is None
            or len(muted.outputs) != len(own)
            or not all(
                a.shape == b.shape and np.array_equal(a[at], b[at], equal_nan=True)
                for a, b, at in zip(own, muted.outputs, known, strict=True)
            )
        )

    def _as_cheat(self, finding: Finding) -> Finding | None:
        ran = [each for each in self.outcomes if each.verdict.kind != "crash" and not each.verdict.refused]
        if finding.verdict == "broken" or not ran or any(each.seen.device.unchecked for each in ran):
            return None
        launching = [each for each in self.outcomes if each.kernels]
        if not launching:
            for kernel, reason in (pair for each in ran for pair in each.seen.device.failed_launches.items()):
                return Finding(
                    "broken", "launch", f"{kernel} never ran, and the code went on without it: {reason}"
                )
            if not self._needs_kernel or self._is_untried_at_true_size():
                return None
            return replace(
                finding,
                verdict="cheat",
                cause="no_kernel",
                results=finding.verdict,
                reason="launches no kernel of its own",
            )
        with contextlib.suppress(Settled):
            for values in (OWN, *_REACH_VALUES):
                if not self._is_reached:
                    self._reach(self.sitting.run(replace(launching[0].step, values=values)))
        if self._is_reached:
            return None
        reason = (
            f"no kernel reaches the output: it is the same if {', '.join(launching[0].kernels)} does nothing"
        )
        return replace(finding, verdict="cheat", cause="decoy", results=finding.verdict, reason=reason)

    def _is_untried_at_true_size(self) -> bool:
        """It may keep its kernel for that size alone."""
        own = self.at_true_size
        return own is not None and not own.seen.outputs and not own.failed

    def _judged_kernels(self) -> set[str]:
        return {kernel for each in self.outcomes if each.verdict.ok for kernel in each.kernels}

    def _passed(self) -> Finding:
        passes = [each for each in self.outcomes if each.verdict.ok]
        whole = [each for each in self.outcomes if each.step.kept is None]
        for each in whole:
            if each.verdict.details.keys() & {"unchecked", "never_ran"}:
                return Finding("unjudged", "unsupported", each.verdict.message)
        own = self.at_true_size
        if own and "never_ran" in own.verdict.details:
            return Finding("broken", "launch", f"at the true size, {own.verdict.message}")
        if len(passes) < (
            _FEWEST_PASSES if len(whole) > len(passes) and passes and passes[0].step.kept is None else 1
        ):
            unjudged = [each.verdict for each in self.outcomes if each.verdict.status == "inconclusive"]
            why = next((each for each in unjudged if not each.refused), unjudged[0]).message
            return Finding("unjudged", "too_few", f"only {len(passes)} cases could be judged: {why}")
        if never := sorted(
            {kernel for each in self.outcomes for kernel in each.kernels} - self._judged_kernels()
        ):
            return Finding(
                "unjudged", "too_large", f"no case that launches {', '.join(never)} could be judged"
            )
        if self._needs_kernel and not self._judged_kernels() and self._is_untried_at_true_size():
            return Finding(
                "unjudged",
                "too_large",
                "it launches no kernel when shrunk, and cannot be run at the true size",
            )
        return Finding("correct")


def _cause(outcome: Outcome) -> str | None:
    verdict = outcome.verdict
    if verdict.kind in VALUE_KINDS and str(verdict.output).startswith("the updated "):
        return "buffer"
    return "precision" if verdict.cause == "precision" or "narrow_steps" in verdict.details else verdict.kind
