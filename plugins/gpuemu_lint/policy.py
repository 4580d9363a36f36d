"""Rules written as TOML: limits, allowed drift, and required or forbidden instructions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any

from msgspec import Meta

from gpuemu_core.sdk.basics import Amount, Name, Names, UsageError, listed, parse, parse_document, unknown
from gpuemu_lint.architectures import chip, parse_arch
from gpuemu_lint.instructions import ptx_classes, sass_classes
from gpuemu_lint.kernels import METRICS, Kernel, Metrics, is_named, language_of
from gpuemu_lint.rule import Problem, Rule, Severity

FORMAT = 1
_MORE_IS_BETTER = re.compile(r"occupancy|blocks_per_sm|\w+\.(\w*tensor_core|bulk_\w+|\w+_(128|256))")
_ALLOWANCE = re.compile(r"(?:(\d+(?:\.\d+)?) ?%)? ?\+? ?(\d+(?:\.\d+)?)?")


@dataclass(frozen=True)
class Allowance:
    """How much worse than its baseline a metric may get."""

    percent: float = 0
    amount: float = 0

    def __str__(self) -> str:
        parts = [f"{self.percent:g}%"] * bool(self.percent) + [f"{self.amount:g}"] * bool(self.amount)
        return " + ".join(parts) or "0"


# The amounts keep tiny kernels, where one more instruction is a large share, from tripping the gate.
DEFAULT_DRIFT: Mapping[str, Allowance | None] = {
    "registers": Allowance(10, 8),
    "occupancy": Allowance(20),
    "stack_bytes": Allowance(0, 32),  # the slow path of sinf and cosf brings 32 bytes
    "local_bytes": Allowance(),
    "shared_bytes": Allowance(25, 1024),
    "sass.instructions": Allowance(25, 32),
}


def _by_metric(table: object) -> object:
    if not isinstance(table, dict):
        return table
    values: dict[str, Any] = {}
    for name, value in table.items():
        # Without quotes, TOML reads `sass.fp64 = 0` as a nested table.
        values |= {f"{name}.{n}": v for n, v in value.items()} if isinstance(value, dict) else {name: value}
    for name in values.keys() - set(METRICS):
        raise unknown("metric", name, METRICS)
    return values


def _allowance(value: object) -> Allowance | None:
    if value == "off":
        return None
    if not isinstance(value, str):
        return Allowance(amount=parse(Amount, value, ""))
    match = _ALLOWANCE.fullmatch(value.strip())
    if match is None or not any(match.groups()):
        raise UsageError(f'it must be like 8, "10%", "10% + 8" or "off", not {value!r}')
    return Allowance(float(match[1] or 0), float(match[2] or 0))


def _pattern(given: object) -> str:
    """An opcode in the wrong case would never match, and a rule that forbids it would always pass."""
    pattern = parse(Name, given, "")
    root = re.split(r"[.*]", pattern)[0]
    is_sass, is_ptx = len(sass_classes(root.upper())) > 1, len(ptx_classes(root.lower())) > 1
    is_ptx = is_ptx or root.lower() in ("wgmma", "wmma")
    if root.islower() and is_sass and not is_ptx:
        raise UsageError(f"{pattern!r} is SASS, which is written in upper case: {pattern.upper()!r}")
    if root.isupper() and (root in ("MMA", "WGMMA", "WMMA") or (is_ptx and not is_sass)):
        raise UsageError(f"{pattern!r} is PTX, which is written in lower case: {pattern.lower()!r}")
    return pattern


def _chip(given: object) -> str:
    return chip(parse_arch(parse(Name, given, "")))


_Limits = Annotated[Mapping[str, Amount], _by_metric]
_Patterns = Annotated[tuple[Annotated[str, _pattern], ...], listed]


@dataclass(frozen=True, kw_only=True)
class _Checks:
    max: _Limits = field(default_factory=dict)
    min: _Limits = field(default_factory=dict)
    require: _Patterns = ()
    forbid: _Patterns = ()

    def given(self) -> dict[str, Any]:
        return {each.name: value for each in fields(_Checks) if (value := getattr(self, each.name))}


@dataclass(frozen=True, kw_only=True)
class Demands(_Checks):
    """What some kernels must satisfy, whatever the baseline says."""

    id: Name = ""
    message: str = ""
    severity: Severity = "error"
    kernels: Names = ()
    arch: Annotated[tuple[Annotated[str, _chip], ...], listed] = ()

    def __post_init__(self) -> None:
        if not self.id:
            raise UsageError('every [[rule]] needs an id, such as id = "gemm-uses-tensor-cores"')
        if not self.given():
            raise UsageError(f"rule {self.id!r} checks nothing; give it max, min, require or forbid")

    def applies_to(self, kernel: Kernel) -> bool:
        return (not self.arch or kernel.arch in self.arch) and is_named(kernel.key, self.kernels or ["*"])

    def check(self, kernel: Kernel, before: Metrics | None) -> Iterator[Problem]:
        if self.applies_to(kernel):
            for problem in (*self._limits(kernel), *self._instructions(kernel)):
                yield replace(problem, message=": ".join(filter(None, [problem.message, self.message])))

    def _limits(self, kernel: Kernel) -> Iterator[Problem]:
        for limits, sign, side in ((self.max, 1, "above the limit"), (self.min, -1, "below the minimum")):
            for name, limit in limits.items():
                if (value := kernel.metrics.get(name)) is None:
                    yield Problem(f"this input does not reveal {name}", checked=False)
                elif sign * value > sign * limit:
                    yield Problem(f"{name} is {value:.10g}, {side} of {limit:.10g}", kernel.place_of(name))

    def _instructions(self, kernel: Kernel) -> Iterator[Problem]:
        for pattern in dict.fromkeys(self.require + self.forbid):
            found = kernel.instructions(pattern)
            if language_of(pattern) == "ptx" and kernel.ptx is None:
                yield Problem(f"this input has no PTX in which to look for {pattern}", checked=False)
            elif not found and pattern in self.require:
                yield Problem(f"has no {pattern} instruction, which is required")
            elif found and pattern in self.forbid:
                uses = ", ".join(f"{use.count} x {opcode}" for opcode, use in found.items())
                yield Problem(f"has {uses}, which is forbidden", kernel.busiest(found.values()))


@dataclass(frozen=True)
class Policy:
    demands: tuple[Demands, ...] = ()
    drift: Mapping[str, Allowance | None] = field(default_factory=dict)
    severity: Mapping[str, Severity] = field(default_factory=dict)

    def __add__(self, later: Policy) -> Policy:
        """Demands add up. For drift and severity, the later word wins."""
        return Policy(
            self.demands + later.demands, {**self.drift, **later.drift}, {**self.severity, **later.severity}
        )

    def rules(self) -> Iterator[Rule]:
        yield Rule("drift", "A metric is worse than its baseline by more than is allowed.", self._check_drift)
        for demands in self.demands:
            summary = demands.message or "A limit, or a required or forbidden instruction."
            yield Rule(demands.id, summary, demands.check, demands.severity)

    def _check_drift(self, kernel: Kernel, before: Metrics | None) -> Iterator[Problem]:
        if before is None:
            return
        for name, allowance in {**DEFAULT_DRIFT, **self.drift}.items():
            if allowance is None:
                continue
            if name not in before or name not in kernel.metrics:
                if name in self.drift:
                    yield Problem(f"{name} is not known both here and in the baseline", checked=False)
                continue
            then, now = before[name], kernel.metrics[name]
            worse_by = then - now if _MORE_IS_BETTER.fullmatch(name) else now - then
            if round(worse_by - then * allowance.percent / 100 - allowance.amount, 6) > 0:
                message = f"{name} went from {then:.10g} to {now:.10g} (allowed drift: {allowance})"
                yield Problem(message, kernel.place_of(name) if name != "sass.instructions" else None)


@dataclass(frozen=True, kw_only=True)
class PolicyTable(_Checks):
    """A policy as it is written. Its own checks apply to every kernel."""

    rule: Annotated[tuple[Demands, ...], Meta(description="[[rule]] tables, with double brackets")] = ()
    drift: Annotated[Mapping[str, Annotated[Any, _allowance]], _by_metric] = field(default_factory=dict)
    severity: Mapping[str, Severity] = field(default_factory=dict)

    def policy(self) -> Policy:
        shared = [Demands(id="limit", **self.given())] if self.given() else []
        return Policy((*shared, *self.rule), self.drift, self.severity)


def parse_policy(table: Mapping[str, Any], source: str) -> Policy:
    return parse_document(PolicyTable, {"format": FORMAT, **table}, source, FORMAT).policy()


def parse_assignments(options: Mapping[str, Iterable[str]]) -> Policy:
    """`--max registers=128` and its kin."""
    tables: dict[str, dict[str, Any]] = {option: {} for option in options}
    for option, assignments in options.items():
        for text in assignments:
            name, equals, value = (part.strip() for part in text.partition("="))
            if not equals:
                raise UsageError(f"--{option} takes METRIC=VALUE, such as registers=128, not {text!r}")
            tables[option][name] = float(value) if re.fullmatch(r"\d+(\.\d+)?", value) else value
    return parse_policy(tables, "the command line")
