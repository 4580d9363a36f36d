"""A finding in words that a model or a person can act on, and as a stored failure."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from gpuemu_core.base.rng import derive
from gpuemu_core.candidates.examination import Examination, Finding
from gpuemu_core.candidates.plans import OWN
from gpuemu_core.candidates.sitting import Outcome
from gpuemu_core.candidates.tasks import ORIGIN, Report, Source, exit_status
from gpuemu_core.infer.state import UPDATED
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.results import Result
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.store import failures
from gpuemu_core.store.failures import Record, Store

_MOST_STORED = 16 << 20  # bytes. A larger case is made again from its seed.
_MOST_WARNINGS = 2
_VALUES = {
    "gaussian": "on inputs of both signs",
    "uniform": "on inputs of both signs",
    "negative": "when every value is negative",
    "positive": "when the values are above 1",
    "rising": "when the values rise along a row",
    "small": "when the values are small",
    "large_mean": "once the mean is large",
    "constant": "when all values are equal",
    "sorted": "on sorted rows",
    "spikes": "when a few values are large",
    "log_wide": "when the values differ widely in size",
    "ties": "when values tie",
    "masked": "when many values are zero",
}
_FAULTS = {"mismatch": "wrong values", "non_finite": "NaN or infinity", "gradient": "a wrong gradient"}
_ADVICE = {
    "sizes": "take every size from the arguments and mask each tail, or assert the sizes that it needs",
    "shrunk": "take every size from the arguments and mask each tail, or assert the sizes that it needs",
    "layout": "call .contiguous() on the inputs, pass their strides, or assert that they are contiguous",
    "weights": "use every weight of the reference: its initial ones and zeros hide a missing one",
    "mode": "follow self.training as the reference does",
    "buffer": "update the module's buffers, such as running statistics, as the reference does",
    "input_mutated": "write the result to a new tensor",
    "no_kernel": "compute the result in a Triton or CUDA kernel that forward() launches",
    "decoy": "return what the kernel computes",
}


@dataclass(frozen=True, repr=False)
class Judgement(Result):
    """A `Result` with one word for it all."""

    report: Report = field(kw_only=True)

    @property
    def verdict(self) -> str:
        return self.report.verdict

    @property
    def feedback(self) -> tuple[str, ...]:
        return self.report.feedback

    @property
    def ok(self) -> bool:
        return self.verdict == "correct"

    @property
    def exit_status(self) -> int:
        return exit_status(self.report.verdict)

    def __str__(self) -> str:
        return "\n  ".join([f"{self.verdict}: {self.report.reason}", *self.feedback])

    __repr__ = __str__

    def to_json(self, *, every_case: bool = False) -> dict[str, Any]:
        own = msgspec.to_builtins(self.report)
        return {**own, **super().to_json(every_case=every_case), "verdict": self.verdict}


class Reporter:
    def __init__(self, examination: Examination, header: Header, source: Source | None = None) -> None:
        self._examination, self._header, self._source = examination, header, source

    def judgement(self, finding: Finding, store: Store) -> Judgement:
        outcomes, failure = self._examination.outcomes, finding.failure
        judged = [each for each in outcomes if each.verdict.status != "inconclusive"]
        kernels = tuple(dict.fromkeys(kernel for each in outcomes for kernel in each.kernels))
        counts = f"{_counted(len(judged), 'case')}, {_counted(len(kernels), 'kernel')}"
        reason = finding.reason or (self._reason(finding, failure) if failure else counts)
        kept = self._keep(failure, store) if failure else None
        report = Report(
            verdict=finding.verdict,
            reason=self._plain(reason),
            cause=finding.cause,
            severity=failure.verdict.severity if failure and finding.verdict != "cheat" else None,
            feedback=tuple(map(self._plain, self._feedback(finding))),
            results=finding.results,
            cases=len(judged),
            statuses=dict(Counter(_status(each) for each in outcomes)),
            kernels=kernels,
            sizes=tuple(dict.fromkeys(self._sizes(each) for each in judged)),
            true_size=self._true_size(),
            seed=format_seed(kept.seed) if kept else None,
            replay=kept.replay if kept else None,
            stored=kept.stored if kept else None,
        )
        cases = [self.case_result(each) for each in outcomes if not each.failed]
        cases += [kept or self.case_result(failure)] if failure else []
        return Judgement(self._header, cases, report=report)

    def case_result(self, outcome: Outcome) -> CaseResult:
        step, problem, launches = outcome.step, self._examination.problem, outcome.seen.device.launches
        outline = problem.family.outline(step.sizes) or problem.sizing.own
        shapes = dict(zip(problem.script.names, outline.inputs, strict=True))
        settings: dict[str, Any] = {s.name: step.sizes[s.name] for s in problem.sizing.sizes if not s.axes}
        settings |= {"weights": step.weights} if step.weights != OWN else {}
        settings |= {"training": step.training} if step.training is not None else {}
        return CaseResult(
            seed=step.seed,
            status=_status(outcome),
            verdict=replace(outcome.verdict, comparison=None),
            dtype=next(iter(outline.dtypes), "float32"),
            shapes=shapes,
            scalars=settings,
            values=dict.fromkeys(shapes, step.values),
            layouts=dict.fromkeys(shapes, step.layout) if step.layout != "contiguous" else {},
            history=step.history,
            launched=dict(Counter(each.kernel for each in launches)),
            configs={each.kernel: (each.config, each.configs) for each in launches if each.config},
        )

    def _true_size(self) -> Literal["whole", "sampled", "launched", "not run"]:
        own = self._examination.at_true_size
        judged = [each for each in self._examination.outcomes if each.verdict.status != "inconclusive"]
        kept = {each.step.kept for each in judged if each.step.sizes == self._examination.problem.plan.own}
        if kept - {0}:
            return "whole" if None in kept else "sampled"
        return "launched" if kept or (own and own.seen.outputs) else "not run"

    def _sizes(self, outcome: Outcome) -> str:
        problem, kept = self._examination.problem, outcome.step.kept
        text = problem.sizing.describe(outcome.step.sizes, problem.script.names)
        return text if kept is None else f"{text} (a sample of its blocks)"

    def _reason(self, finding: Finding, failure: Outcome) -> str:
        verdict, step = failure.verdict, failure.step
        place = self._place(failure)
        if finding.verdict == "broken":
            return verdict.message
        what = _FAULTS.get(str(verdict.kind), str(verdict.kind))
        what = f"a wrong {str(verdict.output).removeprefix(UPDATED)}" if finding.cause == "buffer" else what
        if finding.verdict != "fragile":
            return f"{what} at {place}" if "line" in verdict.details else f"{what}: {verdict.message}"
        when = {
            "values": _VALUES.get(step.values, "on other values"),
            "scalars": "when its float arguments are a quarter smaller",
            "weights": "with other weights",
            "mode": "in training mode" if step.training else "in evaluation mode",
            "layout": f"on {step.layout} inputs",
            "history": "after earlier calls",
        }.get(str(step.varies), f"at {self._sizes(failure)}")
        is_shown = self._true_size() in ("whole", "sampled")
        # A sample cannot tell what no block writes from what its blocks did not.
        is_shown &= self._true_size() == "whole" or verdict.kind not in ("unwritten", "uninitialised_read")
        lead = "right on the problem's inputs" if is_shown else "right on the problem's inputs, shrunk"
        if step.varies == "shrunk" and not is_shown:
            lead = "too large to judge at the problem's own size"
        return f"{lead}; {what} {when}" + f" ({place})" * bool(place)

    def _place(self, failure: Outcome) -> str:
        """The line of a finding or an exception, or else where the only kernel begins."""
        details, source = failure.verdict.details, self._source
        if "line" in details and "file" in details:
            return f"{Path(details['file']).name}:{details['line']}"
        if raised := re.search(r"\((\S+:\d+)\)$", failure.verdict.message):
            return raised[1]
        if source and len(failure.kernels) == 1:
            name = re.escape(re.split(r"[<(]", failure.kernels[0])[0].rpartition("::")[2])
            if found := re.search(rf"(def|void)\s+{name}\b", source.text):
                return f"{Path(source.name).name}:{source.text.count(chr(10), 0, found.start()) + 1}"
        return ""

    def _feedback(self, finding: Finding) -> list[str]:
        lines, failure, own = [], finding.failure, self._examination.at_true_size
        if failure:
            case, verdict = self.case_result(failure), failure.verdict
            lines += [f"on {case.arguments}" + f", autotune config {case.config}" * bool(case.config)]
            lines += [
                verdict.headline.partition("; if ")[0],
                "; ".join(verdict.diagnosis),
            ]
            name, _, number = self._place(failure).rpartition(":")
            if self._source and name == Path(self._source.name).name and number.isdigit():
                lines += [
                    f"{name}:{number}: {text.strip()}"
                    for text in self._source.text.splitlines()[int(number) - 1 :][:1]
                ]
            lines += ["indices count only what was judged: the ends of each long axis"] * bool(
                failure.step.kept and verdict.worst
            )
        lines.append(_ADVICE.get(str(finding.cause), ""))
        if finding.verdict in ("correct", "fragile"):
            refusals = [each.verdict.message for each in self._examination.outcomes if each.verdict.refused]
            lines += [f"it refused {_counted(len(refusals), 'case')}: {each}" for each in refusals[:1]]
            why = f": {own.verdict.message}" if own and "launched" not in own.verdict.details else ""
            lines.append(
                {
                    "sampled": "at the true size, the first and last rows of the batch were judged",
                    "launched": f"at the true size, a sample of its blocks ran, and no value was judged{why}",
                    "not run": f"it was not run at the true size{why}",
                }.get(self._true_size(), "")
            )
        warnings = dict.fromkeys(w for each in self._examination.outcomes for w in each.verdict.warnings)
        return [line for line in (*lines, *finding.notes, *list(warnings)[:_MOST_WARNINGS]) if line]

    def _plain(self, text: str) -> str:
        source = self._source
        return " ".join(
            (text.replace(source.path, Path(source.name).name) if source and source.path else text).split()
        )

    def _keep(self, failure: Outcome, store: Store) -> CaseResult | None:
        request, source = failure.request, self._source
        given = {**request.inputs, **request.state} if request else {}
        arrays = {failures.INPUT + name: values for name, values in given.items()}
        arrays |= failures.comparison_arrays(failure.verdict.comparison)
        if sum(each.nbytes for each in arrays.values()) > _MOST_STORED:
            arrays = {}
        # Every candidate meets the same steps, and each failure needs a seed of its own.
        identity = hashlib.sha256(f"{self._header.target} {source and source.text}".encode()).hexdigest()
        seed = derive(failure.step.seed, identity, self._header.kernel) >> 2
        case = replace(self.case_result(failure), seed=seed, replay=f"gpuemu reproduce {format_seed(seed)}")
        recipe = {"step": asdict(failure.step), "matching": asdict(self._examination.sitting.matching)}
        try:
            return replace(
                case, stored=str(store.save(Record(self._header, case, recipe, origin=ORIGIN), arrays))
            )
        except OSError:
            return None


def _status(outcome: Outcome) -> Literal["pass", "fail", "inconclusive", "rejected"]:
    return "rejected" if outcome.verdict.refused else outcome.verdict.status


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
