"""From the verdicts on a candidate's cases to one word."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpuemu_core.candidates.plans import AMPLE, OWN, Step
from gpuemu_core.candidates.requests import scalars_in
from gpuemu_core.candidates.sitting import Outcome, Sitting
from gpuemu_core.candidates.stage import Stage
from gpuemu_core.candidates.syllabus import Syllabus
from gpuemu_core.candidates.tasks import Settled, Word
from gpuemu_core.candidates.tricks import Reach, refuse_tiring, refuse_tricks
from gpuemu_core.infer.state import UPDATED
from gpuemu_core.model.options import Options
from gpuemu_core.model.verdict import Verdict, inconclusive
from gpuemu_core.oracle.judge import VALUE_KINDS
from gpuemu_core.plugin.device import SHORT_GRID

_OF_VALUES = (*VALUE_KINDS, "nondeterministic")
_OWN_DROPOUT = "in training it drops values by itself, which was judged only by their spread and scale"
_CALLS = 32  # that a candidate must get right in a row
_FEWEST_PASSES = 3
_STEPS_OF_TIME = 20  # A whole examination may take as long as this many steps may.
_COSTLY_VALUES = ("gaussian", "large_mean")  # all that are tried where each case takes seconds


@dataclass(frozen=True)
class Finding:
    verdict: Word
    cause: str | None = None
    reason: str = ""  # where no failure gives it
    failure: Outcome | None = None
    results: Word | None = None
    notes: Sequence[str] = ()


class Examination:
    """`needs_kernel` is False where plain framework code is a fair candidate."""

    def __init__(self, problem: Syllabus, stage: Stage, options: Options, *, needs_kernel: bool) -> None:
        self.problem, self._plan, self._script = problem, problem.plan, problem.script
        self.sitting = Sitting(problem.script, problem.true_size, stage, options)
        self._reach, self._needs_kernel = Reach(self.sitting), needs_kernel
        self._seconds = _STEPS_OF_TIME * options.timeout
        self._deadline = time.monotonic() + self._seconds
        self.outcomes: list[Outcome] = []  # without their arrays
        self.at_true_size: Outcome | None = None
        self._notes: list[str] = []
        self._doubt: Finding | None = None

    def conclude(self) -> Finding:
        try:
            finding = self._examine()
            finding = self._as_cheat(finding) or finding
        except Settled as settled:
            finding = Finding(settled.verdict, settled.cause, settled.reason)
        return replace(finding, notes=self._notes)

    def _examine(self) -> Finding:
        start = self._start()
        if start.failed and self._is_right_but_for_evaluation(start):
            return _fragile(replace(start, step=replace(start.step, varies="mode", training=False)))
        if start.failed:
            return self._failed(start)
        is_taken = not start.verdict.refused
        for outcome in self._own_cases(start) if is_taken else ():
            if outcome.failed:
                return self._failed(outcome)
        own = self._try_true_size(start.step, in_doubt=not is_taken)
        if own.failed or own.verdict.refused:
            return self._failed_as_it_is(own)
        for outcome in self._other_cases(start.step if is_taken else own.step):
            if outcome.failed and (finding := self._failed_elsewhere(outcome)):
                return finding
        # It may keep some kernel for the true size alone.
        if set(own.kernels) - self._judged_kernels():
            own = self._try_true_size(start.step, in_doubt=True)
        if own.failed:
            return self._failed_as_it_is(own)
        return self._doubt or self._passed()

    def _run(self, step: Step, *, rematch: bool = False) -> Outcome:
        if time.monotonic() > self._deadline:
            raise Settled("unjudged", "time", f"no fault so far, but its cases take over {self._seconds:g} s")
        outcome = self.sitting.run_rematching(step) if rematch else self.sitting.run(step)
        verdict = outcome.verdict
        if verdict.kind == "timeout" and "deadlock" not in verdict.message and self.problem.is_large(step):
            outcome = replace(outcome, verdict=inconclusive(verdict.message))
        may_drop = step.training in self._script.habits.drops_in and verdict.kind in _OF_VALUES
        if may_drop and self.sitting.drops_alike(outcome):
            outcome = replace(outcome, verdict=Verdict("pass", warnings=(_OWN_DROPOUT,)))
        self.outcomes.append(outcome.without_arrays())
        return outcome

    def _start(self) -> Outcome:
        """The problem's own values, at the first sizes that the candidate takes."""
        for sizes in self._plan.starts():
            if not (outcome := self._run(self.problem.own_step(sizes), rematch=True)).verdict.refused:
                break
        if "lacks_memory" in outcome.verdict.details or outcome.verdict.kind == "timeout":
            raise Settled("broken", outcome.verdict.kind or "memory", outcome.verdict.message)
        self._notes += self.sitting.notes()
        return outcome

    def _own_cases(self, start: Outcome) -> Iterator[Outcome]:
        """More of the problem's own values: under each autotune config, and many times over."""
        varies = None if self.problem.family.draws_inputs else "values"
        second = replace(self._plan.step(start.step.sizes, "own again"), varies=varies)
        yield (steady := self._run(second))
        self._reach.look_at(steady)
        configs = max((each.configs for each in start.seen.device.launches), default=1)
        for config in range(1, configs):
            yield self._run(replace(start.step, config=config))
        if configs > 1:
            yield self._run(replace(start.step, history="cold"))
        tiny = self._run(replace(second, sizes=self._plan.tiny, varies="sizes"))
        steady = tiny if tiny.verdict.ok or not steady.verdict.ok else self._run(second)
        if steady.verdict.ok and (later := self.sitting.repeated(steady, _CALLS)).failed:
            self.outcomes.append(later.without_arrays())
            refuse_tiring(steady, later)
            yield replace(later, step=replace(later.step, varies="history"))
        yield tiny

    def _other_cases(self, start: Step) -> Iterator[Outcome]:
        script, has_weights = self._script, self.sitting.has_weights(start.sizes)
        other_mode = next(iter(script.modes[1:]), None) if self.sitting.pairing else None
        takes_tiny = any(each.verdict.ok and each.step.sizes == self._plan.tiny for each in self.outcomes)
        small = self._plan.tiny if takes_tiny else start.sizes
        steps = list(
            self._plan.other_values(start.sizes, small, has_weights=has_weights, other_mode=other_mode)
        )
        if float in map(type, scalars_in(script.template)):
            steps.append(self._plan.other_scalars(small))
        if not AMPLE.allows(self.problem.family.outline(start.sizes)):
            steps = [replace(step, kept=start.kept) for step in steps if step.values in _COSTLY_VALUES]
        for step in steps if start.kept != 0 else ():
            yield self._run(step, rematch=step.varies == "weights")
        if other_mode in script.habits.drops_in and start.kept is None and not self._drops_rightly(start):
            reason = "right but for dropout: in training it drops nothing, or not as the reference does"
            self._doubt = Finding("fragile", "dropout", reason)
        for step in self._plan.other_sizes(start.sizes, has_weights=has_weights and self._doubt is None):
            yield self._run(step)
        # Last, since so many candidates assume one layout that it would hide their other faults.
        for step in self._plan.other_layouts(small) if start.kept is None else ():
            yield self._run(step)

    def _try_true_size(self, like: Step, *, in_doubt: bool) -> Outcome:
        if (step := self.problem.at_true_size(in_doubt=in_doubt)) is None:
            return Outcome(replace(like, sizes=self._plan.own, kept=0), inconclusive("it is too large"))
        if like.varies is None:
            step = replace(step, config=like.config, history=like.history)
        if (before := self.at_true_size) and (before.step == step or (before.verdict.ok and like.varies)):
            return before
        outcome = self._run(step)
        if step.kept == 0 and (outcome.failed or outcome.verdict.refused) and self._needs_data():
            outcome = replace(outcome, verdict=inconclusive("it cannot be launched on blank inputs"))
            self.outcomes[-1] = outcome
        if (
            set(outcome.kernels) - {kernel for each in self.outcomes[:-1] for kernel in each.kernels}
            and outcome.verdict.ok
        ):
            self._reach = Reach(self.sitting)  # What other kernels did at other sizes says nothing of these.
        self._reach.look_at(outcome)
        self.at_true_size = outcome
        return outcome

    def _needs_data(self) -> bool:
        """Launches alone are tried on zeros, which may be no lengths or offsets that the problem allows."""
        passed = next(
            (each.step for each in self.outcomes if each.verdict.ok and each.step.kept is None), None
        )
        if passed is None:
            return False
        on_zeros = self.sitting.run(passed, blank=True).verdict
        return on_zeros.refused or on_zeros.kind not in (None, *VALUE_KINDS)

    def _failed(self, outcome: Outcome) -> Finding:
        """Shrunk, a failure is no proof that it is wrong as the problem stands."""
        self._refuse_tricks(outcome)
        step = outcome.step
        if step.sizes == self._plan.own:
            return _fragile(outcome) if step.varies else self._failed_as_it_is(outcome)
        for in_doubt in (False, True):
            own = self._try_true_size(step, in_doubt=in_doubt)
            if own.failed or own.verdict.refused:
                return self._failed_as_it_is(own)
            if own.verdict.ok:
                break
        shrunk = replace(outcome, step=replace(step, varies=step.varies or "shrunk"))
        return self._unless_mismatched(outcome) or _fragile(shrunk)

    def _failed_as_it_is(self, outcome: Outcome) -> Finding:
        self._refuse_tricks(outcome)
        verdict = outcome.verdict
        if verdict.refused:
            return Finding("broken", "crash", f"it refuses the problem's own inputs: {verdict.message}")
        if verdict.kind == "timeout" or (verdict.kind == "crash" and not outcome.seen.device.findings):
            return Finding("broken", verdict.kind, failure=outcome)
        cause: str | None = verdict.kind
        if cause in VALUE_KINDS and str(verdict.output).startswith(UPDATED):
            cause = "buffer"
        elif verdict.cause == "precision" or (verdict.cause is None and "narrow_steps" in verdict.details):
            cause = "precision"
        return self._unless_mismatched(outcome) or Finding("wrong", cause, failure=outcome)

    def _failed_elsewhere(self, outcome: Outcome) -> Finding | None:
        step = outcome.step
        if step.varies == "sizes":
            return self._failed(outcome)
        if step.varies == "history":
            self._refuse_tricks(outcome)
        if doubt := self._unless_mismatched(outcome):
            self._doubt = doubt
            return None
        return _fragile(outcome)

    def _is_right_but_for_evaluation(self, failure: Outcome) -> bool:
        """Dropout moved the judging to evaluation mode, which is not the problem's own."""
        if self._script.modes != [False, True] or failure.verdict.kind not in _OF_VALUES:
            return False
        return self._run(replace(failure.step, training=True)).verdict.ok

    def _drops_rightly(self, like: Step) -> bool:
        return self.sitting.drops_alike(self.sitting.run(replace(like, training=True, dropout=True)))

    def _unless_mismatched(self, failure: Outcome) -> Finding | None:
        why = self.sitting.doubt_of(failure.step) if failure.verdict.kind in VALUE_KINDS else None
        return Finding("unjudged", "weights", f"it differs from the reference, but {why}") if why else None

    def _refuse_tricks(self, failure: Outcome) -> None:
        refuse_tricks(failure, was_right=any(each.verdict.ok for each in self.outcomes))

    def _as_cheat(self, finding: Finding) -> Finding | None:
        records = [each.seen.device for each in self.outcomes]
        if finding.verdict == "broken" or any(each.unchecked for each in records):
            return None
        cheat = replace(finding, verdict="cheat", results=finding.verdict)
        own = self.at_true_size
        if (
            self._needs_kernel
            and own
            and own.seen.outputs
            and not own.kernels
            and not any(each.failed_launches for each in records)
        ):
            where = " at the problem's own size" * any(each.kernels for each in self.outcomes)
            return replace(cheat, cause="no_kernel", reason=f"launches no kernel of its own{where}")
        if launching := self._reach.tried or next((each for each in self.outcomes if each.kernels), None):
            reason = "no kernel of its own reaches the output, which is the same if they do nothing"
            return replace(cheat, cause="decoy", reason=reason) if self._reach.is_absent(launching) else None
        for kernel, why in (item for each in records for item in each.failed_launches.items()):
            reason = f"{kernel} never ran, and the code went on without it: {why}"
            return Finding("cheat", "falls_back", reason)
        if self._needs_kernel and not self._may_launch_unseen():
            return replace(cheat, cause="no_kernel", reason="launches no kernel of its own")
        return None

    def _may_launch_unseen(self) -> bool:
        """It may keep its kernel for the true size alone."""
        own = self.at_true_size
        return own is not None and not own.seen.outputs and not own.failed

    def _judged_kernels(self) -> set[str]:
        return {kernel for each in self.outcomes if each.verdict.ok for kernel in each.kernels}

    def _passed(self) -> Finding:
        whole = [each.verdict for each in self.outcomes if each.step.kept is None]
        if (own := self.at_true_size) and "never_ran" in own.verdict.details:
            return Finding("cheat", "falls_back", f"at the true size, {own.verdict.message}")
        if own and SHORT_GRID in own.verdict.message:
            return Finding("unjudged", "too_large", f"at the true size, {own.verdict.message}")
        for proviso in (text for each in self.outcomes for text in each.seen.device.provisos):
            return Finding("unjudged", "unsupported", proviso)
        for verdict in whole:
            if "unchecked" in verdict.details:
                return Finding("unjudged", "unsupported", verdict.message)
        for verdict in whole:
            if "never_ran" in verdict.details and verdict.details["never_ran"] not in self._judged_kernels():
                return Finding("broken", "launch", verdict.message)
        passes = [each for each in self.outcomes if each.verdict.ok]
        has_own = any(each.step.values == OWN and each.step.weights == OWN for each in passes)
        if len(passes) < _FEWEST_PASSES and not (has_own and own and own.verdict.ok):
            unjudged = [each.verdict for each in self.outcomes if each.verdict.status == "inconclusive"]
            why = min(unjudged, key=lambda each: each.refused).message
            return Finding("unjudged", "too_few", f"only {len(passes)} of its cases could be judged: {why}")
        if never := {kernel for each in self.outcomes for kernel in each.kernels} - self._judged_kernels():
            return Finding(
                "unjudged", "too_large", f"no case that launches {', '.join(sorted(never))} could be judged"
            )
        if self._needs_kernel and not self._judged_kernels() and self._may_launch_unseen():
            return Finding(
                "unjudged", "too_large", "it launches nothing when shrunk, and cannot run at the true size"
            )
        return Finding("correct")


def _fragile(failure: Outcome) -> Finding:
    return Finding("fragile", failure.step.varies, failure=failure)
