"""Fitting an envelope to the errors of controls, and trying it on cases that the fit never saw."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuemu_core.base.errors import UsageError, ValidationError
from gpuemu_core.base.rng import derive
from gpuemu_core.inputs.case import Case
from gpuemu_core.inputs.plans import case_seed
from gpuemu_core.model.registration import suspended
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.oracle.compare import Tolerance
from gpuemu_core.oracle.judge import judge
from gpuemu_core.run.subject import Subject
from gpuemu_core.run.tolerances import identity
from gpuemu_core.run.trial import try_case
from gpuemu_core.store.calibrations import RULES, Envelope

# One implementation shows nothing of how correct ones differ.
FEWEST_CONTROLS = 2
# With fewer, no case lies above the 95th percentile.
FEWEST_CASES = 20
# A control that is over its budget by this share of its largest result is wrong, not approximate.
_GROSS_SHARE = 0.1
# Controls that happen to be exact must not forbid all rounding.
_SMALLEST_SCALE = 2.0**-6


class TooFewCases(Exception):
    """The controls refused too many cases, or too few could be judged."""


@dataclass(frozen=True)
class Method:
    rule: str = RULES[0]
    quantile: float = 95.0
    margin: float = 1.5

    def __post_init__(self) -> None:
        if not 50 <= self.quantile <= 100:
            raise UsageError(f"the quantile is a percentage from 50 to 100, not {self.quantile:g}")
        if not 1 <= self.margin <= 1000:
            raise UsageError(f"the margin is a factor from 1 to 1000, not {self.margin:g}")

    def envelope_of(self, errors: Sequence[float]) -> float:
        return float(f"{self.margin * np.percentile(errors, self.quantile):.3g}")


@dataclass(frozen=True)
class Sample:
    """The largest errors of one case."""

    dtype: str
    absolute: float
    normalised: float
    replayed: float


def calibrate(
    controls: Sequence[Subject], method: Method, step: Callable[[], None] = lambda: None
) -> list[Envelope]:
    """One envelope per op and dtype. Raises ValidationError if a control turns out to be faulty."""
    groups: dict[str, dict[str, Subject]] = {}
    for control in controls:
        groups.setdefault(control.op.spelling, {})[identity(control.kernel)] = control
    for op, group in groups.items():
        if len(group) < FEWEST_CONTROLS:
            raise UsageError(
                f"too few controls for {op}: give at least {FEWEST_CONTROLS} different kernels "
                f"that are known to be correct, not only {', '.join(group)}"
            )
        if len({control.op.signature for control in group.values()}) > 1:
            raise UsageError(f"the controls have different ops that are all named {op}; give each a name=")
    return [each for group in groups.values() for each in _calibrate_op(list(group.values()), method, step)]


def sample(control: Subject, case: Case) -> Sample | None:
    """None if the case could not be judged."""
    verdict = try_case(control, case, Tolerance(measuring=True)).verdict
    if verdict.status == "inconclusive" or (verdict.ok and "error" not in verdict.details):
        return None
    sizes = verdict.details
    if verdict.ok and sizes["error"] > _GROSS_SHARE * sizes["magnitude"]:
        verdict = try_case(control, case).verdict if (verdict.score or 0) > 1 else verdict
    if verdict.status == "fail":
        raise ValidationError(
            f"{identity(control.kernel)} is no control: {verdict.kind} on {case!r}: {verdict.message}",
            verdict,
        )
    return Sample(case.dtype, sizes["error"], sizes["score"], sizes.get("replay_score", 0.0))


def fit(op: str, samples: Sequence[Sample], method: Method) -> Envelope:
    """`samples` are of one dtype."""
    return Envelope(
        op=op,
        dtype=samples[0].dtype,
        rule=method.rule,
        scale=max(method.envelope_of([each.normalised for each in samples]), _SMALLEST_SCALE),
        atol=method.envelope_of([each.absolute for each in samples]),
        replay_scale=max(method.envelope_of([each.replayed for each in samples]), 1.0),
        quantile=method.quantile,
        margin=method.margin,
        fitted_cases=len(samples),
    )


def tolerance_of(envelope: Envelope, rule: str) -> Tolerance:
    if rule == "absolute":
        return Tolerance(atol=envelope.atol)
    return Tolerance(scale=envelope.scale, replay_scale=envelope.replay_scale)


def _calibrate_op(controls: Sequence[Subject], method: Method, step: Callable[[], None]) -> list[Envelope]:
    first = controls[0]
    # Kept apart by control: a dtype that only one of them takes has too few.
    samples: dict[str, dict[int, list[Sample]]] = {name: {} for each in controls for name in each.op.dtypes}
    for number, control in enumerate(controls):
        for case in _cases(control, "fit", number, step):
            if (found := sample(control, case)) is not None:
                samples[found.dtype].setdefault(number, []).append(found)
    envelopes = {}
    for dtype, by_control in samples.items():
        pooled = [each for found in by_control.values() for each in found]
        if len(pooled) < FEWEST_CASES or len(by_control) < FEWEST_CONTROLS:
            raise TooFewCases(
                f"{first.op.spelling} in {dtype}: {len(pooled)} cases from {len(by_control)} controls "
                f"could be measured, and a fit needs {FEWEST_CASES} from {FEWEST_CONTROLS}; "
                "raise --iterations, or name the dtypes that the controls take with --dtype"
            )
        envelopes[dtype] = replace(
            fit(first.op.spelling, pooled, method),
            grad=first.options.grad,
            signature=first.op.signature,
            controls=tuple(identity(control.kernel) for control in controls),
            device=", ".join(dict.fromkeys(f"{each.device} ({each.device_name})" for each in controls)),
            seed=format_seed(first.options.seed),
        )
    for number, control in enumerate(controls):
        for case in _cases(control, "fresh", number, step):
            envelopes[case.dtype] = _tried(envelopes[case.dtype], control, case)
    return list(envelopes.values())


def _cases(control: Subject, purpose: str, number: int, step: Callable[[], None]) -> Iterator[Case]:
    options = control.options
    campaign = derive(options.seed, "calibration", purpose, number)
    for index in range(options.iterations):
        yield Case.from_seed(control.op, case_seed(control.op, campaign, index, options.strategy))
        step()


def _tried(envelope: Envelope, control: Subject, case: Case) -> Envelope:
    trial = try_case(control, case, tolerance_of(envelope, "normalised"))
    if not trial.observation.outputs or trial.verdict.status == "inconclusive":
        return envelope
    with suspended():
        absolute = judge(
            control.op, case.inputs, trial.observation, control.adapter, tolerance_of(envelope, "absolute")
        )
    return replace(
        envelope,
        fresh_cases=envelope.fresh_cases + 1,
        false_alarms_normalised=envelope.false_alarms_normalised + (trial.verdict.status == "fail"),
        false_alarms_absolute=envelope.false_alarms_absolute + (absolute.status == "fail"),
    )
