"""Running one task of the study."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.corpus.catalogue import ENTRIES, Entry
from benchmarks.corpus.plan import STRATEGIES, Row, Task
from gpuemu_core.base import dtypes
from gpuemu_core.base.files import write_atomically
from gpuemu_core.base.rng import derive
from gpuemu_core.calibration import fitting
from gpuemu_core.inputs import plans
from gpuemu_core.inputs.case import Case
from gpuemu_core.inputs.plans import case_seed
from gpuemu_core.model import layouts
from gpuemu_core.model.layouts import LAYOUTS
from gpuemu_core.model.observation import DeviceRecord, Observation
from gpuemu_core.model.options import Options
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.oracle import budget, compare
from gpuemu_core.oracle.judge import judge
from gpuemu_core.oracle.references import forward_problem, gradient_problem
from gpuemu_core.run.calls import call_kernel
from gpuemu_core.run.dealing import campaign_seed
from gpuemu_core.run.refusals import settled
from gpuemu_core.run.subject import Subject, prepare
from gpuemu_core.run.trial import Trial, try_case
from gpuemu_core.store.calibrations import RULES, Envelope

# (rtol, atol): torch.testing.assert_close's defaults, and what kernel tests commonly loosen allclose to.
FIXED = {
    "assert_close": {"float32": (1.3e-6, 1e-5), "float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5)},
    "allclose": {"float32": (1e-4, 1e-4), "float16": (1e-2, 1e-2), "bfloat16": (2e-2, 2e-2)},
}
# One batch of a small transformer. Rows span four blocks, and attention eight.
_TYPICAL = {"...": [8], "B": 8, "H": 1024, "M": 256, "N": 256, "K": 256, "D": 64, "V": 256, "W": 4}
_FIT_CASES = 24  # per op and dtype


@dataclass(frozen=True)
class Setting:
    seed: int
    device: str  # emulated or cuda
    as_dealt: bool = False  # with no aimed or longest cases

    def subject(self, entry: Entry, **options: Any) -> Subject:
        # A stride past 2^31 takes 17 GB on a GPU. Only the kernels that can get it wrong are given one.
        strided = entry.function == "row_sum" and entry.variant in ("plain", "int32_offset")
        chosen = {
            "framework": entry.framework,
            "device": self.device if entry.framework == "torch" else "auto",
            "grad": entry.grad,
            "layouts": LAYOUTS if strided and entry.language == "triton" else LAYOUTS[:-1],
        }
        return prepare(entry.kernel(), entry.op(), Options.parse({**chosen, **options}))

    def cases(self, subject: Subject, count: int, *labels: str) -> Iterator[Case]:
        op, campaign, strategy = subject.op, derive(self.seed, *labels), subject.options.strategy
        for index in range(count):
            with contextlib.ExitStack() as stack:
                # Without huge strides, a case has one layout, not a mix: the GPU's record is of those cases.
                for module in (plans, layouts) if op.layouts != LAYOUTS else ():
                    stack.enter_context(mock.patch.object(module, "EVERYDAY", LAYOUTS))
                seed = (
                    case_seed(op, campaign, index, strategy)
                    if self.as_dealt
                    else campaign_seed(op, subject.adapter, campaign, index, strategy)
                )
                case = Case.from_seed(op, seed)
            yield case


def run(task: Task, setting: Setting) -> list[Row]:
    return list(_PARTS[task.part](task.entry, task.cases, setting))


def work(tasks: Iterable[Task], setting: Setting, folder: Path) -> None:
    for task in tasks:
        started = time.process_time()
        write_atomically(task.path(folder), json.dumps(run(task, setting)))
        print(
            f"{task.part} {task.kernel}: {time.process_time() - started:.1f} s", file=sys.stderr, flush=True
        )


def work_from(queue: Any, setting: Setting, folder: Path) -> None:
    work(iter(queue.get, None), setting, folder)


def _campaign(entry: Entry, count: int, setting: Setting) -> Iterator[Row]:
    subject = setting.subject(entry)
    twin = setting.subject(entry.twin) if entry.twin and entry.fault == "published" else None
    both = (
        each.cases(subject, count, "campaign", entry.name)
        for each in (setting, replace(setting, as_dealt=True))
    )
    for case, dealt in zip(*both, strict=True):
        trial = try_case(subject, case)
        change = _change(trial, twin, case) if twin and not trial.verdict.refused else {}
        yield {**_row(case, trial), "aimed": case.seed != dealt.seed, **change}


def _one_shape(entry: Entry, count: int, setting: Setting) -> Iterator[Row]:
    subject = setting.subject(entry)
    op = subject.op
    sizes = {name: _TYPICAL[name] for name in op.allowed_sizes(0)}
    sizes |= {"...": _TYPICAL["..."] * op.ranks[0]}
    for dtype in ("float32", "float16"):
        case = Case(op, sizes=sizes, dtype=dtype, seed=setting.seed)
        if (seen := settled(subject, case, call_kernel(subject, case))).refusal is None:
            yield {"dtype": dtype, **_fixed(subject, case, seen)}


def _strategies(entry: Entry, count: int, setting: Setting) -> Iterator[Row]:
    for name, options in STRATEGIES.items():
        subject = setting.subject(entry, **options)
        for case in setting.cases(subject, count, name, entry.name):
            trial = try_case(subject, case)
            yield {"strategy": name, **_row(case, trial), **_fixed(subject, case, trial.observation)}


@dataclass(frozen=True)
class _Variation:
    """The oracle with one part taken out."""

    hidden: dict[str, Any] = field(default_factory=dict)
    patch: Callable[[], Any] = contextlib.nullcontext


_CAPPED_SUM = replace(
    budget.long_sum, apply=lambda problem, longest=budget.long_sum.apply: min(longest(problem), 16384)
)
_WITHOUT_M = replace(budget.step_rounding, apply=lambda *_: [])
ABLATIONS = {
    "gpuemu": _Variation(),
    "no replay": _Variation({"replay": None}),
    "no replay, no IR": _Variation({"replay": None, "device": DeviceRecord()}),
    "no M": _Variation(
        patch=lambda: mock.patch.multiple(
            budget, step_rounding=_WITHOUT_M, PROBES=(*budget.PROBES[:-1], _WITHOUT_M)
        )
    ),
    "n capped": _Variation(patch=lambda: mock.patch.object(budget, "long_sum", _CAPPED_SUM)),
    "no short cut": _Variation(patch=lambda: mock.patch.object(compare, "_is_gross", lambda _: False)),
}
# These shrink the budget or grow it, so they can only change one kind of verdict.
_ONLY_FROM = {"no M": "pass", "n capped": "pass", "no short cut": "fail"}


def _rules(entry: Entry, count: int, setting: Setting) -> Iterator[Row]:
    """The same observations, judged under every rule."""
    subject = setting.subject(entry)
    envelopes = _envelopes(entry.family, entry.grad, setting)
    for case in setting.cases(subject, count, "rules", entry.name):
        trial = try_case(subject, case)
        seen, ours = trial.observation, trial.verdict.status
        row = {**_row(case, trial), **_fixed(subject, case, seen), "seconds": {}}
        # What the sanitizer finds owes nothing to a tolerance, so every rule is credited with it.
        by_value = seen.outputs and trial.verdict.kind in (None, "mismatch", "non_finite", "gradient")
        for name, variation in ABLATIONS.items():
            row[name] = ours
            if by_value and _ONLY_FROM.get(name, "fail" if name == "gpuemu" else ours) == ours:
                started = time.process_time()
                with variation.patch():
                    row[name] = judge(
                        subject.op, case.inputs, replace(seen, **variation.hidden), subject.adapter
                    ).status
                row["seconds"][name] = time.process_time() - started
        for rule in RULES:
            tolerance = fitting.tolerance_of(envelopes[case.dtype], rule)
            row[rule] = (
                judge(subject.op, case.inputs, seen, subject.adapter, tolerance).status
                if by_value and seen
                else ours
            )
        yield row


@functools.cache
def _envelopes(family: str, grad: bool, setting: Setting) -> dict[str, Envelope]:
    """p95 × 1.5 over the op's controls, on seeds of their own."""
    controls = [
        entry
        for entry in ENTRIES
        if (entry.family, entry.grad, entry.fault) == (family, grad, None)
        and entry.language in ("triton", "torch")
    ]
    found = {}
    for dtype in dtypes.DEFAULTS:
        samples = []
        for entry in controls:
            subject = setting.subject(entry, dtypes=dtype)
            cases = setting.cases(subject, -(-_FIT_CASES // len(controls)), "fit", dtype, entry.name)
            samples += filter(None, (fitting.sample(subject, case) for case in cases))
        found[dtype] = fitting.fit(family, samples, fitting.Method())
    return found


def _row(case: Case, trial: Trial) -> Row:
    verdict = trial.verdict
    return {
        "seed": format_seed(case.seed),
        "dtype": case.dtype,
        "status": "rejected" if trial.verdict.refused else verdict.status,
        "kind": verdict.kind,
        "cause": verdict.cause,
        "message": verdict.message,
    }


def _results(observation: Observation) -> list[np.ndarray]:
    return [*observation.outputs, *(each for each in observation.gradients.values() if each is not None)]


def _change(trial: Trial, twin: Subject, case: Case) -> Row:
    """By how many steps of its dtype the fault moved a result: as run, and with both kernels in float64."""
    seen = trial.observation
    if not seen.outputs:
        return {"steps": dict.fromkeys(("as run", "by the fault"), 2**31)}
    runs = {
        "as run": (seen, False),
        **({"in float64": (seen.replay, True)} if seen.replay and seen.replay.outputs else {}),
    }
    steps = {}
    for name, (mine, exact) in runs.items():
        theirs = call_kernel(twin, case, exact=exact).observation
        with np.errstate(over="ignore"):
            one, other = (_position(each.outputs[0].astype(seen.outputs[0].dtype)) for each in (mine, theirs))
        steps[name] = int(np.abs(one - other).max(initial=0))
    # The compiler fuses the twins' products and sums differently, which is no effect of the fault.
    return {"steps": {**steps, "by the fault": min(steps.values())}}


def _position(values: np.ndarray) -> np.ndarray:
    """Floats as integers in the same order, with neighbours one apart."""
    bits, sign = dtypes.bits(values).astype(np.int64), 1 << 8 * values.itemsize - 1
    return np.where(bits & sign, sign - bits, bits)


def _fixed(subject: Subject, case: Case, seen: Observation) -> Row:
    """Fixed tolerances against the float64 reference, rounded. They too are credited with memory faults."""
    if not seen.outputs:
        return dict.fromkeys(FIXED, "fail")
    expected = list(forward_problem(subject.op, case.inputs, subject.adapter).expected)
    if seen.gradients:
        wrt = list(seen.gradients)
        expected += gradient_problem(subject.op, case.inputs, subject.adapter, seen.upstream, wrt).expected
    with np.errstate(all="ignore"):
        pairs = [
            (dtypes.widen(actual), dtypes.widen(wanted.astype(actual.dtype)))
            for actual, wanted in zip(_results(seen), expected, strict=True)
        ]
        return {
            name: "pass"
            if all(np.allclose(*p, *table[case.dtype], equal_nan=True) for p in pairs)
            else "fail"
            for name, table in FIXED.items()
        }


_PARTS = {"campaign": _campaign, "one_shape": _one_shape, "strategies": _strategies, "rules": _rules}
