"""What a campaign found."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gpuemu_core.base.errors import EXIT_FAULT, EXIT_PASSED, EXIT_UNJUDGED
from gpuemu_core.base.text import inert_lines
from gpuemu_core.model import engines, groups, patterns, unreached
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.coverage import Coverage
from gpuemu_core.model.groups import Group
from gpuemu_core.model.scope import Scope
from gpuemu_core.model.signature import leading_rank
from gpuemu_core.model.unreached import Unreached
from gpuemu_core.model.verdict import jsonable

JSON_FORMAT = 1
_JUDGED_SHARE = 0.1
_FEWEST_JUDGED = 3
_SHOWN_REASONS = 2
_SHOWN_WARNINGS = 5
_HEADS_FIRST = ("attention", "flash_attention", "causal_attention")


@dataclass(frozen=True, repr=False)
class Result:
    header: Header
    cases: Sequence[CaseResult]
    stopped: str | None = None  # why the campaign ended early
    coverage: Coverage = field(default_factory=Coverage)  # of all its cases

    @functools.cached_property
    def _counts(self) -> Counter[str]:
        return Counter(case.status for case in self.cases)

    @property
    def passed(self) -> int:
        return self._counts["pass"]

    @property
    def failed(self) -> int:
        return self._counts["fail"]

    @property
    def inconclusive(self) -> int:
        return self._counts["inconclusive"]

    @property
    def rejected(self) -> int:
        return self._counts["rejected"]

    @property
    def failures(self) -> list[CaseResult]:
        return [case for case in self.cases if case.status == "fail"]

    @functools.cached_property
    def groups(self) -> list[Group]:
        """The failures by their cause, worst first."""
        return groups.by_cause(self.failures)

    @property
    def needed(self) -> int:
        """How many cases must pass: a tenth of those asked for, and three unless very few were."""
        asked = int(self.header.options["iterations"])
        return max(math.ceil(asked * _JUDGED_SHARE), min(_FEWEST_JUDGED, math.ceil(asked / 2)))

    @functools.cached_property
    def scope(self) -> Scope:
        return Scope.of(self.header, self.cases)

    @functools.cached_property
    def _unreached(self) -> dict[Unreached, str]:
        return unreached.unreached(self.coverage)

    @property
    def unreached(self) -> list[Unreached]:
        """The branches, loops and masks of the kernel's code that no case took one way or another."""
        return list(self._unreached)

    @property
    def ok(self) -> bool:
        return not self.failed and self.passed >= self.needed and not self.scope.missing

    @property
    def exit_status(self) -> int:
        return EXIT_FAULT if self.failed else EXIT_PASSED if self.ok else EXIT_UNJUDGED

    @property
    def device(self) -> str:
        return self.header.device

    @property
    def launched(self) -> dict[str, int]:
        """Launches of each Triton kernel."""
        return dict(sum((Counter(case.launched) for case in self.cases), Counter()))

    @property
    def engines(self) -> dict[str, dict[str, int]]:
        """For each Triton kernel, how many launches each engine ran."""
        return engines.summed(case.engines for case in self.cases)

    @property
    def configs(self) -> dict[str, tuple[int, int]]:
        """For each autotuned kernel, how many of its configs were judged, and how many it has."""
        judged: dict[str, set[str]] = {}
        totals: dict[str, int] = {}
        for case in self.cases:
            for kernel, (text, total) in case.configs.items():
                totals[kernel] = max(total, totals.get(kernel, 0))
                judged.setdefault(kernel, set()).update([text] if case.is_judged else [])
        return {kernel: (min(len(judged[kernel]), total), total) for kernel, total in totals.items()}

    @property
    def rules(self) -> dict[str, int]:
        """The oracle's rules that passing cases needed, and how many needed each."""
        needed = Counter(rule for case in self.cases if case.status == "pass" for rule in case.verdict.rules)
        return dict(needed.most_common())

    @functools.cached_property
    def pattern(self) -> str | None:
        """What every failing case has in common, where chance does not explain it."""
        return patterns.separate(self.cases)

    @property
    def warnings(self) -> list[str]:
        found = list(dict.fromkeys(warning for case in self.cases for warning in case.verdict.warnings))
        ran = self.passed or any(case.kind != "crash" for case in self.failures)
        if ran and self.header.framework == "torch" and self.device != "cpu":
            idle = sum(case.status == "pass" and not case.launched for case in self.cases)
            if not self.launched:
                found.append("no kernel was launched: only framework code was checked")
            elif idle:
                found.append(f"{idle} passing cases launched no kernel")
        for kernel, (judged, total) in self.configs.items():
            if judged < total:
                found.append(f"only {judged} of the {total} autotune configs of {kernel} were judged")
        return found

    def __bool__(self) -> bool:
        # Otherwise `assert gpuemu.fuzz(...)` could never fail.
        return self.ok

    def __str__(self) -> str:
        return _described(self)

    def __repr__(self) -> str:
        return inert_lines(self)  # `assert result.ok, result` prints it into a CI log.

    def to_json(self, *, every_case: bool = False) -> dict[str, Any]:
        counts = ("ok", "passed", "failed", "inconclusive", "rejected")
        names = (*counts, "pattern", "launched", "engines", "configs", "rules", "warnings", "stopped")
        listed = {"failures": self.failures, **({"cases": self.cases} if every_case else {})}
        return {
            "format": JSON_FORMAT,
            **self.header.to_json(),
            "seed": self.header.options["seed"],
            "iterations": len(self.cases),
            **jsonable({name: getattr(self, name) for name in names}),
            "scope": vars(self.scope),
            "groups": [group.to_json() for group in self.groups],
            "unjudged": unjudged(self.cases),
            "unreached": [vars(each) for each in self.unreached],
            "sites": unreached.sites_json(self.coverage),
            **{name: [case.to_json() for case in cases] for name, cases in listed.items()},
        }


def _described(found: Result) -> str:
    failures = found.failures
    lines = groups.described(found.groups)
    lines += groups.next_steps(failures, lines)
    if found.pattern:
        lines.append(f"Wrong only {found.pattern}")
    conventions = {failure.verdict.details.get("passes_as") for failure in failures}
    if len(conventions) == 1 and None not in conventions:
        lines.append(
            f'Every failing output is right for the op "{conventions.pop()}"; name it if that is meant'
        )
    elif _may_be_sequence_first(found):
        lines.append("If it takes [batch, sequence, heads, dim], its op is attention_bshd")
    plain_passes = sum(each.status == "pass" and not each.layouts for each in found.cases)
    strided = [
        each for each in failures if {each.layouts.get(n) for n in each.shapes} - {None, "huge_stride"}
    ]
    if min(len(strided), plain_passes) > 2 and all(f.layouts.keys() & f.shapes.keys() for f in failures):
        lines.append("If it only takes contiguous tensors, make it assert so or call .contiguous()")
    if failures and all("huge_stride" in failure.layouts.values() for failure in failures):
        lines.append(
            "Only offsets past 2^31 show this. If no tensor is ever that large, "
            'leave them out: --layout no-huge-stride, or layouts=["no_huge_stride"]'
        )
    lines += _about_ranks(found)
    if 2 * sum("reference is not finite" in each.message for each in found.cases) > len(found.cases):
        lines.append('If the op takes only some values, say so in its Op, as in domains={"x": "positive"}')
    lines += [f"warning: {warning}" for warning in found.warnings[-_SHOWN_WARNINGS:]]
    for status, reasons in unjudged(found.cases).items():
        lines += [f"{count} {status}: {reason}" for reason, count in list(reasons.items())[:_SHOWN_REASONS]]
    if found.passed and not failures:
        needed = ", ".join(f"{rule} ({count})" for rule, count in found.rules.items())
        lines += [str(found.scope), *[f"Rules needed: {needed}"] * bool(needed)]
        lines += [f"Engines: {engines.described(found.engines)}"] * bool(found.engines)
        files = found._unreached
        lines += unreached.described(list(files), lambda gap: unreached.source_line(files[gap], gap.line))
    return "\n".join([*lines, summary(found)])


def _about_ranks(found: Result) -> list[str]:
    usual = found.header.ranks[:1]
    is_chance = found.failed < 2 or any(each.aimed_at for each in found.failures)
    if not usual or is_chance or any(leading_rank(each.sizes) in usual for each in found.failures):
        return []
    return [
        "Only inputs with another number of axes show this. If it is not written for those, "
        f"make it assert so, or pass --dim '...={usual[0]}' or dims={{\"...\": {usual[0]}}}"
    ]


def _may_be_sequence_first(found: Result) -> bool:
    wrong = sum(len(each.shapes.get("q", ())) == 4 and each.kind == "mismatch" for each in found.failures)
    return found.header.op.partition("(")[0] in _HEADS_FIRST and wrong > found.passed


def summary(found: Result) -> str:
    parts = [f"Passed {found.passed}/{len(found.cases)} ({found.header.place})"]
    if found.failed:
        stored = sum(failure.stored is not None for failure in found.failures)
        seeds = f"{found.failed} failing seed{'s' * (found.failed > 1)}"
        parts.append(f"{seeds} stored" if stored == found.failed else f"{seeds}, {stored} stored")
    counts = {"rejected": found.rejected, "inconclusive": found.inconclusive}
    parts += [f"{count} {status}" for status, count in counts.items() if count]
    text = ", ".join(parts) + (f"; stopped early: {found.stopped}" if found.stopped else "")
    if not found.failed and not found.ok and found.passed >= found.needed:
        text += f". NOT A PASS: {found.scope.shortfall}"
    elif not found.failed and not found.ok:
        text += f". NOT A PASS: at least {found.needed} cases must be judged"
        if found.rejected > found.inconclusive:
            text += "; say what the kernel takes with --dim and --constraint, or an Op's dims and constraints"
    return text


def unjudged(cases: Sequence[CaseResult]) -> dict[str, dict[str, int]]:
    """For rejected and inconclusive cases, the reasons and their counts."""
    found: dict[str, dict[str, int]] = {}
    for status in ("rejected", "inconclusive"):
        chosen = [each for each in cases if each.status == status]
        examples = {each.reason: each.message for each in reversed(chosen)}
        counts = Counter(each.reason for each in chosen)
        if counts:
            found[status] = {examples[key]: count for key, count in counts.most_common()}
    return found
