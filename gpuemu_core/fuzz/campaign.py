"""A kernel under test in this process: runs cases, and stores the ones that fail."""

from __future__ import annotations

import contextlib
import inspect
import math
import shlex
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import BrokenReference, BuildError, KernelFault, UsageError
from gpuemu_core.base.rng import derive
from gpuemu_core.base.showing import IMPORT, as_campaign, own_turn, quietly
from gpuemu_core.base.versions import base_versions
from gpuemu_core.fuzz import vetting
from gpuemu_core.fuzz.dealer import case_for, unsteerable
from gpuemu_core.fuzz.first_call import ON_FIRST_CALL, FirstCall, first_call
from gpuemu_core.fuzz.ledger import left_of, ration_of
from gpuemu_core.fuzz.load import load
from gpuemu_core.fuzz.ranks import at_other_rank, ranks_of
from gpuemu_core.fuzz.recorded import recorded_cases
from gpuemu_core.inputs.case import UPSTREAM, Case, plain_case
from gpuemu_core.inputs.plans import FIRST_SEED
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.engines import tally
from gpuemu_core.model.layouts import Layout, dense_strides, suits
from gpuemu_core.model.observation import Observation
from gpuemu_core.model.op import Op
from gpuemu_core.model.options import Job, Options
from gpuemu_core.model.pace import Patience
from gpuemu_core.model.registration import registration_of, suspended
from gpuemu_core.model.seeds import deals_everything, format_seed
from gpuemu_core.model.steps import Step
from gpuemu_core.model.values import ADVERSARIAL
from gpuemu_core.model.verdict import Verdict, inconclusive
from gpuemu_core.ops import find_op, resolve_op
from gpuemu_core.oracle.judge import judge
from gpuemu_core.plugin.device import Ration
from gpuemu_core.project import targets
from gpuemu_core.run.calls import Call
from gpuemu_core.run.gaps import asked_for, wanted_dtypes
from gpuemu_core.run.refusals import settled
from gpuemu_core.run.subject import NO_OP, Subject, kernel_name, prepare
from gpuemu_core.run.trial import Trial, try_case
from gpuemu_core.store import failures
from gpuemu_core.store.failures import Record, Store


class Campaign:
    """Each method that runs a case takes `ended`: a verdict to record instead, if the kernel killed its process."""

    survives_crashes = False
    slowness = 1  # how many timeouts each call of the latest case gets

    @quietly()
    def __init__(
        self,
        kernel: Callable[..., Any],
        op: Op | str | None,
        options: Options,
        *,
        store: Store | None = None,
        job: Job | None = None,
        watch: Callable[[], AbstractContextManager[object]] = nullcontext,
        call_first: bool = True,
        first_ended: Verdict | None = None,
    ) -> None:
        subject = replace(prepare(kernel, op, options), watch=watch, gauges=bool(job and job.gauges))
        first = first_call(replace(subject, ration=Ration("none"))) if call_first else FirstCall(subject)
        # A case that is run by itself is checked on every engine, so that it fails as it did among the others.
        self.subject = subject = replace(first.subject, ration=Ration("all"))
        self._is_vetted, made = False, first.made
        if first_ended is not None:
            made = plain_case(subject.op), Call(_ended(first_ended))
        # Only a call that the campaign could have made itself may count against the kernel.
        is_fair = "contiguous" in subject.op.layouts and deals_everything(options.strategy)
        self._first = made if is_fair else None
        self.store = store or Store()
        self.patience, self._has_begun = Patience(), False
        target = _portable(job.target) if job else targets.spell(kernel, _calling_modules())
        self.header = Header(
            kernel=job.target.rpartition(":")[2] if job else kernel_name(kernel),
            op=subject.op.spelling,
            signature=subject.op.signature,
            framework=subject.adapter.name,
            device=subject.device,
            device_name=subject.device_name,
            options=options.to_json(),
            target=target,
            op_target=job.op and _portable(job.op) if job else _spell_op(op, kernel),
            source_hash=targets.source_hash(target),
            versions={**base_versions(), **subject.adapter.versions()},
            dtypes=wanted_dtypes(subject.op, options),
            asked=asked_for(subject.op, options),
            ranks=ranks_of(subject),
            refused_ranks=first.refused_ranks,
            unchecked=(*first.record.unchecked, *first.record.provisos)[:1],
            never_ran=list(first.record.failed_launches),
        )
        # What a stored failure says of its campaign. It must replay where the recorded shapes are not.
        self._stored_header = replace(self.header, options=replace(options, shapes_from=None).to_json())
        if options.shapes_from:
            cases = recorded_cases(vetting.with_working_reference(subject), self.header.kernel, target)
            self.header = replace(self.header, recorded=msgspec.to_builtins(cases))

    @classmethod
    def load(cls, job: Job, **more: Any) -> Campaign:
        job = replace(job, target=targets.resolve_target(job.target))
        with own_turn(IMPORT):
            kernel = targets.load_target(job.target, job.options)
            op = targets.load_op(job.op, job.target, job.options) if job.op else None
        name = job.target.rpartition(":")[2]
        if op is None and registration_of(kernel) is None:
            op = find_op(name)
            if op is None and (own := targets.ops_beside(job.target, job.options)):
                choices = " or ".join(f"--op {each}" for each in own)
                raise UsageError(f"{NO_OP} {name} computes: pass {choices}, or one from `gpuemu ops`")
        elif job.op and (spelled := _spell_op(op, kernel)):
            job = replace(job, op=spelled)
        return cls(kernel, op, job.options, job=job, **more)

    def warm(self) -> None:
        """Before a fork: the narrow dtypes take a second to load, which each copy would spend again."""
        for name in self.subject.op.dtypes:
            dtypes.to_numpy(name)

    @as_campaign()
    def run(self, step: Step, ended: Verdict | None = None) -> CaseResult:
        """The last case gives way to the first call, if nothing else has failed and that did."""
        if not self._has_begun:
            # Before any case is dealt, since dealing asks the reference what a case would cost.
            self.subject, self._has_begun = vetting.with_working_reference(self.subject), True
        ration = ration_of(step.allowance)
        try:
            if (case := case_for(self.subject, self.header, step)) is None:
                return unsteerable()
            result = self.attempt(case, ended, keep=True, ration=ration, step=step)
        except UsageError as error:
            # An op's reference and domains need not take all that steering can come up with.
            if step.steering is None or isinstance(error, BuildError):
                raise
            return unsteerable()
        verdict = result.verdict.warning(*step.recorded.notes) if step.recorded else result.verdict
        result = replace(result, verdict=verdict, left=left_of(ration, step.allowance))
        may_give_way = step.is_last and not step.has_failed and result.status != "fail"
        return (self._first_call_failure() if may_give_way else None) or result

    def _first_call_failure(self) -> CaseResult | None:
        if self._first is None:
            return None
        subject, (case, call), self._first = self.subject, self._first, None
        with contextlib.suppress(BrokenReference, MemoryError), suspended():
            verdict = judge(subject.op, case.inputs, settled(subject, case, call), subject.adapter)
            trial = vetting.fair_trial(subject, case, Trial(verdict, call.observation))
            if trial.verdict.status == "fail":
                trial = replace(trial, verdict=replace(verdict, message=f"{ON_FIRST_CALL}{verdict.message}"))
                return self._keep(case, trial, self._result(case, trial))
        return None

    def run_seed(self, seed: int, ended: Verdict | None = None) -> CaseResult:
        return self.attempt(Case.from_seed(self.subject.op, seed), ended, keep=True)

    @quietly()
    def replay(self, path: str, ended: Verdict | None = None) -> CaseResult:
        """Run the kernel on a snapshot's exact inputs and strides.

        A live failure keeps no values by default: then each family is tried at its shapes and strides.
        """
        record, usual = failures.read_record(Path(path)), self.subject.is_live
        # What the search for a live failure's values has stored counts as that failure.
        is_live = record.origin == "live" or "drift" in record.case.verdict.details
        self.subject = replace(self.subject, is_live=is_live)
        try:
            return self._replay(Case.from_record(self.subject.op, record), ended)
        finally:
            self.subject = replace(self.subject, is_live=usual)

    def _replay(self, case: Case, ended: Verdict | None) -> CaseResult:
        is_first = self._first is not None and self._first[0].recipe() == case.recipe()
        if is_first and (failure := self._first_call_failure()) is not None:
            return failure
        if case.fixed.keys() & case.shapes.keys():
            return self.attempt(case, ended)
        results = []
        for family in ADVERSARIAL:
            candidate = case.changed(values=family, seed=derive(case.seed, family))
            results.append(self.attempt(candidate, ended, keep=True))
            if results[-1].status == "fail":
                return results[-1]
        return next((result for result in results if result.status == "pass"), results[0])

    @quietly()
    def attempt(
        self,
        case: Case,
        ended: Verdict | None = None,
        *,
        keep: bool = False,
        ration: Ration | None = None,
        step: Step | None = None,
    ) -> CaseResult:
        trial = (
            self._try(self.subject, case, ration or self.subject.ration, step)
            if ended is None
            else Trial(ended)
        )
        result = replace(
            self._result(case, trial), aimed_at=step.steering.reason if step and step.steering else None
        )
        result = self._keep(case, trial, result) if keep and result.status == "fail" else result
        return (
            replace(result, coverage=trial.observation.device.coverage)
            if step and step.records_coverage
            else result
        )

    def _try(self, usual: Subject, case: Case, ration: Ration, step: Step | None) -> Trial:
        subject, started = replace(usual, ration=ration), time.monotonic()
        if step is not None:
            subject = replace(subject, records_coverage=step.records_coverage, is_brief=step.has_failed)
        # A steered or recorded case may be far larger than any that is dealt, and is no hang for that.
        self.slowness = 1 if case.seed >= FIRST_SEED else max(1, math.ceil(load(case.op, case.sizes)))
        timeout = self.patience.limit(subject.options.timeout) * self.slowness
        if timeout != subject.options.timeout:
            subject = replace(subject, options=replace(subject.options, timeout=timeout))
        try:
            trial = vetting.fair_trial(subject, case, try_case(subject, case))
            trial = at_other_rank(subject, case, trial) if step else trial
        except BrokenReference as error:
            if (moved := vetting.in_own_framework(usual, case)) is not None:
                return self._try(moved, case, ration, step)
            if not vetting.is_too_small(subject, case):
                raise vetting.with_advice(subject.op, error) from error.__cause__
            trial = Trial(inconclusive(f"the case is too small: {error}"))
        if not self._is_vetted:
            vetting.vet_reference(usual)
            self._is_vetted = True
        self.patience.learn(time.monotonic() - started, hung=trial.verdict.kind == "timeout")
        return trial

    def _result(self, case: Case, trial: Trial) -> CaseResult:
        op, shapes = self.subject.op, case.shapes
        flowing = [values.shape for values in trial.observation.upstream if values is not None]
        launches = trial.observation.device.launches
        shown = {**shapes, **({UPSTREAM: flowing[0]} if flowing else {})}
        layouts = {
            name: layout
            for name, layout in case.layouts.items()
            if self.subject.adapter.strided
            and layout != "contiguous"
            and name in shown
            and suits(layout, shown[name])
        }
        strided = [
            name for name, at in case.placements.items() if _is_strided(at) and at.shape == shapes.get(name)
        ]
        layouts = dict.fromkeys(strided if self.subject.adapter.strided else (), "strided") | layouts
        return CaseResult(
            seed=case.seed,
            status="rejected" if trial.verdict.refused else trial.verdict.status,
            # Arrays belong in the store: a long campaign must not hold them.
            verdict=replace(trial.verdict, comparison=None),
            dtype=case.dtype,
            shapes=shapes,
            sizes=case.sizes,
            scalars={
                p.name: case.inputs[p.name] for p in op.inputs if not p.is_array and p.name not in op.omitted
            },
            values={
                name: family for name, family in case.values.items() if name in shapes and name not in op.out
            },
            layouts=layouts,
            history=case.history,
            launched=dict(Counter(launch.kernel for launch in launches)),
            configs={each.kernel: (each.config, each.configs) for each in launches if each.config},
            engines=tally(trial.observation.device.engine_runs),
        )

    def _keep(self, case: Case, trial: Trial, result: CaseResult) -> CaseResult:
        arrays = {failures.INPUT + name: x for name, x in case.inputs.items() if isinstance(x, np.ndarray)}
        placements: dict[str, Layout] = {
            name: case.layout(name, shape) for name, shape in case.shapes.items()
        }
        names, seen = [param.name for param in self.subject.op.outputs], trial.observation
        for prefix, parts in ((failures.OUTPUT, seen.outputs), (failures.UPSTREAM_GRADIENT, seen.upstream)):
            arrays |= {
                prefix + name: part for name, part in zip(names, parts, strict=False) if part is not None
            }
        arrays |= failures.comparison_arrays(trial.verdict.comparison)
        others = set(self.store.paths(case.seed)) - {self.store.path_for(self.header, case.seed)}
        which = f" --kernel {shlex.quote(self.header.target or self.header.kernel)}" if others else ""
        result = replace(result, replay=f"gpuemu reproduce {format_seed(case.seed)}{which}")
        try:
            path = self.store.save(Record(self._stored_header, result, case.recipe(), placements), arrays)
        except OSError as error:
            warning = f"failures could not be stored in {self.store.folder}: {error.strerror}"
            verdict = result.verdict.warning(warning)
            again = (
                f"gpuemu reproduce {format_seed(case.seed)} --kernel {shlex.quote(self.header.target or '')}"
            )
            again += f" --op {shlex.quote(self.header.op_target)}" if self.header.op_target else ""
            return replace(result, verdict=verdict, replay=again if self.header.target else None)
        return replace(result, stored=str(path))


def _is_strided(layout: Layout) -> bool:
    steps = zip(layout.strides, dense_strides(layout.shape), layout.shape, strict=False)
    return any(stride != dense for stride, dense, size in steps if size > 1)


def _ended(verdict: Verdict) -> Observation:
    return Observation(error=KernelFault(verdict.kind or "crash", verdict.message))


def _portable(target: str) -> str:
    source, colon, name = target.rpartition(":")
    if not colon or not targets.is_file_target(source) or not Path(source).exists():
        return target
    return f"{targets.portable(Path(source))}:{name}"


def _spell_op(op: Op | str | None, kernel: Callable[..., Any]) -> str | None:
    """None if the kernel brings its own op; empty if the op cannot be loaded again."""
    if op is None:
        return None
    op = resolve_op(op)
    named = find_op(op.name)
    if named is not None and named.reference is op.reference and named.signature == op.signature:
        return op.spelling
    homes = [sys.modules.get(str(getattr(each, "__module__", ""))) for each in (kernel, op.reference)]
    return targets.spell(op, [*homes, *_calling_modules()]) or ""


def _calling_modules() -> list[Any]:
    names = []
    frame = inspect.currentframe()
    while frame is not None:
        names.append(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    return [sys.modules.get(name) for name in dict.fromkeys(names)]
