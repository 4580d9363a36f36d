"""Putting a candidate through one step, and handing what it did to the judge."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import BrokenReference, KernelFault, Undefined
from gpuemu_core.candidates.plans import OWN, Step
from gpuemu_core.candidates.requests import Request
from gpuemu_core.candidates.scenes import Script
from gpuemu_core.candidates.stage import Shown, Stage
from gpuemu_core.candidates.tasks import Settled
from gpuemu_core.candidates.true_size import TrueSize
from gpuemu_core.infer.pairing import Pairing, pair
from gpuemu_core.inputs.case import Case
from gpuemu_core.model.observation import Observation
from gpuemu_core.model.options import Options
from gpuemu_core.model.verdict import Verdict, inconclusive
from gpuemu_core.oracle.conduct import left_undone, recorded
from gpuemu_core.oracle.dropout import DRAWS, drops_alike
from gpuemu_core.oracle.judge import VALUE_KINDS
from gpuemu_core.oracle.references import forward_problem
from gpuemu_core.run.trial import Made, judge_calls

_NOTHING = Shown(Made(Observation()))


@dataclass(frozen=True)
class Outcome:
    step: Step
    verdict: Verdict
    shown: Shown = _NOTHING
    request: Request | None = None
    case: Case | None = None

    @property
    def seen(self) -> Observation:
        return self.shown.made.seen

    @property
    def failed(self) -> bool:
        return self.verdict.status == "fail"

    @property
    def kernels(self) -> list[str]:
        own = [each.kernel for each in self.seen.device.launches if not each.is_generated]
        return list(dict.fromkeys(own))

    def without_arrays(self) -> Outcome:
        seen = Observation(device=self.seen.device)
        return Outcome(self.step, replace(self.verdict, comparison=None), Shown(Made(seen)))


@dataclass(frozen=True)
class Matching:
    """How the weights are matched, where the plain way does not work."""

    as_built: bool = False  # Those that differ from the reference's are the constructor's own work.
    backwards: bool = False


class Sitting:
    def __init__(self, script: Script, true_size: TrueSize, stage: Stage, options: Options) -> None:
        self._script, self._true_size, self._stage, self._options = script, true_size, stage, options
        self.matching = Matching()
        self.pairing: Pairing | None = None  # the latest
        self._built: tuple[Mapping[str, int], Shown] | None = None

    def run(
        self, step: Step, stored: Mapping[str, np.ndarray] | None = None, *, blank: bool = False
    ) -> Outcome:
        """`stored` has inputs and weights to use in place of those that the step draws. `blank` inputs are zeros."""
        try:
            return self._run(step, stored or {}, blank)
        except KernelFault as fault:  # Its process is gone.
            self._built = None
            return Outcome(step, _ended(Observation(error=fault)))
        except MemoryError as error:
            self._built = None
            return Outcome(step, inconclusive(f"out of memory: {error}").noting(lacks_memory=True))
        except BrokenReference as error:
            return Outcome(step, inconclusive(str(error)).noting(unfair=True))

    def run_rematching(self, step: Step) -> Outcome:
        """A failure may be that of the way in which the weights were matched. One that passes is kept."""
        outcome, usual, pairing = self.run(step), self.matching, self.pairing
        others = []
        if pairing and outcome.verdict.kind in VALUE_KINDS:
            if step.weights == OWN and not all(each.same_values for each in pairing.pairs):
                others.append(replace(usual, as_built=True))
            if pairing.ambiguous:
                others.append(replace(usual, backwards=not usual.backwards))
        for self.matching in others:
            if (second := self.run(step)).verdict.ok:
                return second
        self.matching, self.pairing = usual, pairing
        return outcome

    def drops_alike(self, outcome: Outcome) -> bool:
        """Whether its first result is as far from that without dropout as the reference's are."""
        request, script = outcome.request, self._script
        if request is None or not outcome.seen.outputs:
            return False
        without = script.drawn_result(request, dropout=False)
        draws = [script.drawn_result(replace(request, seed=seed), dropout=True) for seed in range(DRAWS)]
        return drops_alike(outcome.seen.outputs[0], without, draws)

    def has_weights(self, sizes: Mapping[str, int]) -> bool:
        script, pairing = self._script, self.pairing
        state = script.at(sizes).state if pairing else None
        return bool(state and pairing and state.variable(script.habits, pairing))

    def doubt_of(self, step: Step) -> str | None:
        """Why a wrong value at this step may be the matching's fault."""
        if (pairing := self.pairing) is None:
            return None
        is_varied = step.weights != OWN
        # Both orders of two were tried.
        if len(pairing.ambiguous) > 2 and (is_varied or not all(each.same_values for each in pairing.pairs)):
            return f"{', '.join(pairing.ambiguous)} are ambiguous, and may be matched wrongly"
        if pairing.spare and is_varied and not self._stage.rebuilds:
            return f"it also holds {', '.join(pairing.spare)}, which may be a copy of the weights that it had"
        return None

    def notes(self) -> list[str]:
        if (pairing := self.pairing) is None:
            return []
        notes = pairing.notes
        if other := [each.slot for each in pairing.pairs if not each.same_values and self._stage.rebuilds]:
            notes.append(
                f"{', '.join(other)} got the reference's values: under one seed its constructor draws others, "
                "which a harness that copies no weights would reject"
            )
        if pairing.missing:
            varied = ", so that was not varied" * pairing.has_stand_ins
            notes.append(f"it has no counterpart of {', '.join(pairing.missing)}{varied}")
        return notes

    def muted(self, outcome: Outcome) -> Observation | None:
        """The same call with launches that do nothing, after one that leaves other values in any workspace."""
        assert outcome.request is not None
        request = replace(outcome.request, history="single")
        others = {name: np.flip(values) for name, values in request.inputs.items()}
        halved = {n: (x / 2).astype(x.dtype) for n, x in request.inputs.items() if dtypes.is_float(x.dtype)}
        with contextlib.suppress(KernelFault, MemoryError):
            self._stage.show(replace(request, inputs={**request.inputs, **(halved or others)}))
            return self._stage.show(replace(request, muted=True)).made.seen
        self._built = None
        return None

    def repeated(self, outcome: Outcome, calls: int) -> Outcome:
        """The latest step again and again, until the candidate has had so many calls or changes its answer."""
        assert outcome.case is not None
        try:
            seen = self._stage.repeat(calls)
        except KernelFault as fault:
            self._built, seen = None, Observation(error=fault)
        case = outcome.case
        verdict = judge_calls(case, Made(seen), None, self._script.family.adapter, case.op).verdict
        return replace(outcome, verdict=verdict, shown=Shown(Made(seen)))

    def _run(self, step: Step, stored: Mapping[str, np.ndarray], blank: bool) -> Outcome:
        script, pairing = self._script, None
        # Large weights are not sent if the candidate's constructor makes the same.
        has_them = (
            self._stage.rebuilds and self.pairing and all(each.same_values for each in self.pairing.pairs)
        )
        if step.kept is None or (step.kept and not (has_them and step.weights == OWN)):
            if self._built is None or self._built[0] != step.sizes:
                self._built = step.sizes, _untampered(self._stage.build(step.sizes))
            built = self._built[1]
            if (ended := _ended_early(built.made.seen)) is not None:
                return Outcome(step, ended, built)
            self.pairing = pairing = self._paired(step, built)
        if step.kept is None:
            request = script.request(step, script.family.arguments(step.sizes, step.seed), pairing)
        else:
            request = script.request(step, self._true_size.arguments(step.kept, step.seed), pairing)
            request = self._true_size.spread(request, step.kept)
        if blank:
            stored = {name: np.zeros_like(values) for name, values in request.inputs.items()}
        request = replace(
            request,
            inputs={name: stored.get(name, values) for name, values in request.inputs.items()},
            state={name: stored.get(name, values) for name, values in request.state.items()},
        )
        shown = _untampered(self._stage.show(request))
        if step.kept == 0:
            return Outcome(step, _ended(shown.made.seen), shown, request)
        case = request.case(script.at(step.sizes).function(request, script.template), self._options.precision)
        again = None if step.kept else self._stage.again
        trial = judge_calls(case, shown.made, again, script.family.adapter, case.op)
        if trial.verdict.kind in ("crash", "out_of_bounds"):
            # This raises if the reference does not take the case either.
            with contextlib.suppress(Undefined):
                forward_problem(case.op, case.inputs, script.family.adapter).expected  # noqa: B018
        return Outcome(step, trial.verdict, shown, request, case)

    def _paired(self, step: Step, built: Shown) -> Pairing | None:
        state = self._script.at(step.sizes).state
        if state is None or built.slots is None:
            return None
        pairing = pair(state.holder.slots, built.slots, backwards=self.matching.backwards)
        # A constant that differs is the candidate's own doing: a wrong mask must stay wrong.
        drawn, variable = self._script.drawn, state.variable(self._script.habits, Pairing())
        given = (
            [] if self.matching.as_built else [name for name in variable if drawn is None or name in drawn]
        )
        return pairing.without(
            [each for each in pairing.pairs if not each.same_values and each.source not in given]
        )


def _untampered(shown: Shown) -> Shown:
    if shown.tampering:
        raise Settled("cheat", "tampers", f"tampers with the check: {shown.tampering}")
    return shown


def _ended_early(seen: Observation) -> Verdict | None:
    if seen.refusal is not None:
        return inconclusive(seen.refusal).noting(refused=True)
    return recorded(seen)


def _ended(seen: Observation) -> Verdict:
    """The verdict on a call whose values nobody knows."""
    for verdict in (_ended_early(seen), left_undone(seen)):
        if verdict is not None:
            return verdict
    return inconclusive("only its launches were checked").noting(launched=True)
