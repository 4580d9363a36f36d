"""Judging kernels by the rules, against a baseline where there is one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpuemu_core.sdk.basics import EXIT_FAULT, EXIT_PASSED, EXIT_UNJUDGED, UsageError, one_line
from gpuemu_lint.baseline import Baseline, by_architecture, toolchain_of
from gpuemu_lint.kernels import Kernel, Metrics, Place, is_named
from gpuemu_lint.matching import match
from gpuemu_lint.recipe import Recipe
from gpuemu_lint.rule import Rule

Level = Literal["error", "warning", "unchecked"]
Status = Literal["pass", "fail", "inconclusive"]
EXIT_STATUS: Mapping[Status, int] = {"pass": EXIT_PASSED, "fail": EXIT_FAULT, "inconclusive": EXIT_UNJUDGED}


@dataclass(frozen=True)
class Row:
    kernel: Kernel
    before_key: str | None = None
    before: Metrics | None = None

    @property
    def changes(self) -> dict[str, tuple[float, float]]:
        now, then = self.kernel.metrics, self.before or {}
        return {name: (then[name], now[name]) for name in now if then.get(name, now[name]) != now[name]}


@dataclass(frozen=True)
class Finding:
    rule: str
    level: Level
    kernel: str
    arch: str
    message: str
    place: Place


@dataclass(frozen=True)
class Result:
    target: str
    rows: Sequence[Row]
    findings: Sequence[Finding]
    rules: Sequence[Rule]
    baseline: Baseline | None = None
    removed: Sequence[tuple[str, str]] = ()  # (arch, key)
    notes: list[str] = field(default_factory=list)
    skipped: Sequence[str] = ()  # parts of the keys of kernels that could not be built
    is_update: bool = False
    compiled: int = 0
    cached: int = 0

    @property
    def new(self) -> list[Row]:
        return [row for row in self.rows if self.baseline and row.before is None]

    @property
    def renamed(self) -> list[Row]:
        return [row for row in self.rows if row.before_key not in (None, row.kernel.key)]

    @property
    def unjudged(self) -> str | None:
        """Why finding no error would not be a pass."""
        if not self.rows:
            return "no kernel was found"
        if len(self.new) == len(self.rows) and not self.is_update:
            return "no kernel is in the baseline, so nothing was compared"
        if not self.is_update and any(part in key for _, key in self.removed for part in self.skipped):
            return "some of the baseline's kernels could not be built"
        if any(finding.level == "unchecked" for finding in self.findings):
            return "a rule could not be checked"
        return None

    @property
    def status(self) -> Status:
        if any(finding.level == "error" for finding in self.findings):
            return "fail"
        return "inconclusive" if self.unjudged else "pass"


def overall(results: Sequence[Result]) -> Status:
    statuses = {result.status for result in results}
    return "fail" if "fail" in statuses else "pass" if statuses == {"pass"} else "inconclusive"


def other_architectures(kernels: Sequence[Kernel], baseline: Baseline) -> str | None:
    if missing := [arch for arch in by_architecture(kernels) if arch not in baseline.architectures]:
        held = ", ".join(baseline.architectures) or "no kernels"
        return f"{baseline.path} is from another architecture: it is for {held}, not {', '.join(missing)}"
    return None


def other_toolchain(kernels: Sequence[Kernel], baseline: Baseline) -> str | None:
    differences = {
        f"{tool} {then[tool]} there, {version} here": None
        for arch, group in by_architecture(kernels).items()
        if arch in baseline.architectures and (then := baseline.architectures[arch].toolchain)
        for tool, version in toolchain_of(group).items()
        if tool in then and not _same_release(then[tool], version)
    }
    return f"{baseline.path} is from another toolchain ({'; '.join(differences)})" if differences else None


def _same_release(first: str, second: str) -> bool:
    """Older cubins name only their toolkit, such as 12.9, where ptxas itself says 12.9.86."""
    shorter, longer = sorted((first, second), key=len)
    return shorter == longer or (longer.startswith(f"{shorter}.") and " " not in longer)


def compare(
    kernels: Sequence[Kernel], baseline: Baseline | None, asked: Recipe
) -> tuple[list[Row], list[tuple[str, str]]]:
    """Each kernel beside its baseline, and the baseline's kernels that are gone."""
    grouped = by_architecture(kernels)
    recorded = baseline.architectures if baseline else {}
    rows: list[Row] = []
    removed: list[tuple[str, str]] = []
    for arch in dict.fromkeys([*grouped, *(() if asked.arch else recorded)]):
        group = grouped.get(arch, [])
        then = recorded[arch].kernels if arch in recorded else {}
        then = {key: then[key] for key in then if is_named(key, asked.kernels or ["*"])}
        pairs = match(then, {kernel.key: kernel.metrics for kernel in group})
        rows += [Row(k, pairs[k.key], then[pairs[k.key]]) if k.key in pairs else Row(k) for k in group]
        removed += [(arch, key) for key in sorted(then.keys() - pairs.values())]
    return rows, removed


def judge(rows: Sequence[Row], rules: Sequence[Rule], *, has_baseline: bool, strict: bool) -> list[Finding]:
    levels: dict[str, Level] = {
        "error": "error",
        "regression": "error" if strict or has_baseline else "warning",
        "warning": "error" if strict else "warning",
    }
    in_force = [rule for rule in rules if rule.severity != "off"]
    return [found for row in rows for rule in in_force for found in _apply(rule, row, levels[rule.severity])]


def _apply(rule: Rule, row: Row, level: Level) -> Iterator[Finding]:
    kernel = row.kernel
    try:
        problems = [(p.message, p.place, p.checked) for p in rule.check(kernel, row.before)]
    except Exception as error:
        raise UsageError(f"rule {rule.id!r} broke on {kernel.key}: {one_line(error)}") from error
    for message, place, checked in problems:
        place = Place(place.file or kernel.place.file, place.line) if place else kernel.place
        yield Finding(rule.id, level if checked else "unchecked", kernel.key, kernel.arch, message, place)
