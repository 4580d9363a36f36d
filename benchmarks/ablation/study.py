"""Observing each kernel's cases once, and judging them again with one rule at a time taken out."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.ablation import forms, kinds
from benchmarks.ablation.specimen import Specimen
from benchmarks.corpus.catalogue import ENTRIES, Entry
from benchmarks.studies import Row
from gpuemu_core.base.dtypes import FLOAT32_UNIT
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.fuzz.dealer import case_for
from gpuemu_core.inputs.case import Case
from gpuemu_core.model.options import Options
from gpuemu_core.model.registration import suspended
from gpuemu_core.model.steps import Step
from gpuemu_core.oracle import budget, evidence, excuses, other_forms, precision, wide_sums
from gpuemu_core.oracle.judge import judge
from gpuemu_core.oracle.rules import RULES
from gpuemu_core.run.subject import Subject
from gpuemu_core.run.trial import Calls

MOST_ELEMENTS = 2**15  # in a case's inputs: a larger one takes seconds to fail under each rule
MOST_COUNTED = 2  # cases of one kernel for one rule, since each costs all the probes
_CORPUS_CASES = 8

# What a rule gives when it allows nothing. For any other, that is None.
_NOTHING: dict[str, Callable[..., Any]] = {
    **{each.name: lambda *_: 0 for each in (*precision.STEPS, budget.narrow_reference, budget.long_sum)},
    **{
        each.name: lambda *_: []
        for each in (
            *budget.PROBES,
            *other_forms.OTHER_FORMS,
            *excuses.UNJUDGEABLE,
            *excuses.CORNERS,
            *excuses.OF_THE_REFERENCE,
            excuses.ties,
            wide_sums.wide_sum,
        )
    },
    "like_the_emulator": lambda *_: 0.0,
    precision.declared_precision.name: lambda _: FLOAT32_UNIT,
    evidence.overflow.name: lambda actual, *_: actual,
    excuses.given_tolerance.name: lambda seen, *_: seen.budget.values,
    excuses.calibrated.name: lambda seen, *_: seen.budget.values,
}


@contextlib.contextmanager
def without(name: str) -> Iterator[None]:
    fields, own = vars(RULES[name]), RULES[name].apply
    fields["apply"] = _NOTHING.get(name, lambda *_: None)
    try:
        yield
    finally:
        fields["apply"] = own


@functools.cache
def specimens() -> dict[str, Callable[[], Specimen]]:
    """The corpus's Triton and PyTorch kernels, and the rules' own."""
    corpus = {e.name: functools.partial(_of_corpus, e) for e in ENTRIES if e.language in ("triton", "torch")}
    return {
        each.name: functools.partial(replace, each) for each in (*kinds.specimens(), *forms.specimens())
    } | corpus


def _of_corpus(entry: Entry) -> Specimen:
    options = {**entry.options("emulated"), "engine": "ttir", "layouts": "contiguous"}
    return Specimen(entry.name, entry.kernel(), entry.op(), options, entry.fault is None, _CORPUS_CASES)


def work(name: str, seed: int) -> Row:
    specimen = specimens()[name]()
    campaign = Campaign(
        specimen.kernel, specimen.op, Options.parse({**specimen.options, "seed": seed}), call_first=False
    )
    statuses: Counter[str] = Counter()
    naming: Counter[str] = Counter()
    changes: dict[str, Counter[str]] = defaultdict(Counter)
    for case in (
        case_for(campaign.subject, campaign.header, Step(number)) for number in range(specimen.cases)
    ):
        if case and sum(map(np.prod, case.shapes.values())) <= MOST_ELEMENTS:
            settled = [rule for rule, counts in changes.items() if counts.total() >= MOST_COUNTED]
            status, named, ablated = _statuses(specimen, campaign.subject, case, settled)
            naming.update(named)
            statuses[status] += 1
            for rule, other in ablated.items():
                changes[rule][f"{status} to {other}"] += 1
    return {"is_right": specimen.is_right, "statuses": statuses, "naming": naming, "changes": changes}


def _statuses(
    specimen: Specimen, subject: Subject, case: Case, settled: Sequence[str]
) -> tuple[str, Sequence[str], dict[str, str]]:
    """The case's status, the rules that it names, and each other status that it has without one of them."""
    seen = Calls(subject, case).made().seen
    if not seen.outputs:
        return "no output", (), {}
    with suspended(), np.errstate(all="ignore"):
        seen, caveats = specimen.source(case.inputs, seen)
        verdict, others = judge(subject.op, case.inputs, seen, subject.adapter, caveats=caveats), {}
        for name in {*verdict.rules, *specimen.also} - set(settled):
            with without(name):
                others[name] = judge(subject.op, case.inputs, seen, subject.adapter, caveats=caveats).status
    return (
        verdict.status,
        verdict.rules,
        {name: status for name, status in others.items() if status != verdict.status},
    )
