"""A verdict: data first, text last."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypedDict

import msgspec
import numpy as np

from gpuemu_core.base.errors import Kind
from gpuemu_core.model.severity import OF_KINDS, PATTERN, Severity, of_an_error

Status = Literal["pass", "fail", "inconclusive"]
_CAUSES = {
    "logic": "a logic fault: it remains when the kernel runs in float64",
    "precision": "a precision fault: it vanishes when the kernel runs in float64",
}
_SIGNS = ("drift", "one_sided", "narrow_steps")  # details that show a fault behind a small error
_SHOWN_STEPS = 10


class _ShownDetails(TypedDict, total=False):
    """Stored files may come from elsewhere, and one wrong type must not break the listing of all."""

    stored_at: list[str]
    narrow_steps: list[str]
    allowed_steps: list[str]
    drift: str
    relative_error: float
    budget_used: float


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    actual: float
    expected: float
    budget: float


@dataclass(frozen=True)
class Comparison:
    """One output beside its reference. An element that cannot be judged has an infinite budget."""

    name: str
    actual: np.ndarray
    expected: np.ndarray
    budget: np.ndarray


@dataclass(frozen=True)
class Verdict:
    status: Status
    kind: Kind | None = None
    message: str = ""
    score: float | None = None  # the largest error, as a multiple of its budget
    total: int = 0
    judged: int = 0
    wrong: int = 0
    output: str | None = None
    worst: Element | None = None
    where: str | None = None
    cause: Literal["logic", "precision"] | None = None  # known only if the kernel was replayed in float64
    warnings: tuple[str, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    comparison: Comparison | None = field(default=None, repr=False, compare=False)
    rules: tuple[
        str, ...
    ] = ()  # the oracle's rules without which a pass, or an inconclusive case, would not be one

    @property
    def ok(self) -> bool:
        return self.status == "pass"

    @property
    def refused(self) -> bool:
        """The kernel declined the case on purpose."""
        return "refused" in self.details

    def noting(self, **details: Any) -> Verdict:
        return replace(self, details={**self.details, **details})

    def warning(self, *warnings: str) -> Verdict:
        return replace(self, warnings=tuple(dict.fromkeys([*self.warnings, *warnings])))

    def needing(self, *rules: str) -> Verdict:
        return replace(self, rules=tuple(sorted({*self.rules, *rules})))

    @property
    def budget_used(self) -> float | None:
        """How near it is to failing, if that was gauged: see oracle/gauge.py. For a failure, its score."""
        return self.details.get("budget_used") if self.ok else self.score

    @property
    def severity(self) -> Severity | None:
        """None unless it failed."""
        if self.status != "fail":
            return None
        if self.kind in OF_KINDS or (worst := self.worst) is None or self.score is None:
            return OF_KINDS.get(self.kind, "clear")
        if not math.isfinite(worst.actual):
            return "gross"
        at_worst = abs(worst.actual / worst.expected - 1) if worst.expected else math.inf
        relative = float(self.details.get("relative_error", at_worst))
        return of_an_error(
            self.score, relative, is_logic=self.cause == "logic", is_systematic=self._is_systematic
        )

    @property
    def _is_systematic(self) -> bool:
        """Rounding puts a few scattered elements over their budgets, on both sides, and has no other cause."""
        has_cause = not self.details.keys().isdisjoint(_SIGNS)
        is_widespread = self.wrong >= PATTERN and 2 * self.wrong > self.judged
        return has_cause or is_widespread or (self.where or "").startswith("only")

    @property
    def headline(self) -> str:
        """The message, after a failure's severity and kind."""
        return f"[{self.severity}] {self.kind}: {self.message}" if self.severity else self.message

    @property
    def diagnosis(self) -> list[str]:
        """The lines that follow a failure's message."""
        lines = [f"wrong {self.where}"] if self.where else []
        if stores := self.details.get("stored_at"):
            lines.append(f"stored at {' or '.join(stores)}")
        if "drift" in self.details:
            lines.append(self.details["drift"])
        elif "one_sided" in self.details and self.severity == "systematic":
            lines.append("every wrong element errs the same way")
        lines += [_CAUSES[self.cause]] if self.cause else []
        if steps := self.details.get("narrow_steps"):
            lines.append(f"coarser than its dtypes allow: {_some(steps)} (if that is meant, set `precision`)")
        elif self.cause == "precision":
            if steps := self.details.get("allowed_steps"):
                lines.append(f"its narrow steps, each of which its dtypes allow: {_some(steps)}")
            elif steps is not None:
                lines.append("no step is narrower than float32, so look for cancellation or overflow")
            lines.append("`gpuemu explain SEED` shows where the two runs part")
        return lines

    def __bool__(self) -> bool:
        # Otherwise `assert gpuemu.check(...)` could never fail.
        return self.ok

    def __str__(self) -> str:
        return " ".join(filter(None, [self.status + ":" * bool(self.message), self.message]))

    def to_json(self) -> dict[str, Any]:
        data = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "comparison"}
        data |= {"worst": self.worst and vars(self.worst), "severity": self.severity}
        return {"ok": self.ok, **jsonable(data)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Verdict:
        known = {f.name: data[f.name] for f in fields(cls) if f.name in data}
        if worst := known.get("worst"):
            numbers = (float(worst[name]) for name in ("actual", "expected", "budget"))
            known["worst"] = Element(tuple(worst["index"]), *numbers)
        if known.get("score") is not None:
            known["score"] = float(known["score"])
        msgspec.convert(known.get("details", {}), _ShownDetails)
        return cls(**{**known, **{name: tuple(known.get(name, ())) for name in ("warnings", "rules")}})


def _some(steps: Sequence[str]) -> str:
    more = len(steps) - _SHOWN_STEPS
    return ", ".join(steps[:_SHOWN_STEPS]) + f" and {more} more" * (more > 0)


def failed(kind: Kind, message: str, **more: Any) -> Verdict:
    return Verdict("fail", kind, message, **more)


def inconclusive(message: str, **more: Any) -> Verdict:
    return Verdict("inconclusive", None, message, **more)


def jsonable(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so those become the text that `float()` reads back."""
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [jsonable(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
