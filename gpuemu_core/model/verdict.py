"""A verdict: data first, text last."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import numpy as np

from gpuemu_core.base.errors import Kind

Status = Literal["pass", "fail", "inconclusive"]
_CAUSES = {
    "logic": "a logic fault: it remains when the kernel runs in float64",
    "precision": "a precision fault: it vanishes when the kernel runs in float64",
}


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
    def diagnosis(self) -> list[str]:
        """The lines that follow a failure's message."""
        lines = [f"wrong {self.where}"] if self.where else []
        lines += [self.details["drift"]] if "drift" in self.details else []
        lines += [_CAUSES[self.cause]] if self.cause else []
        if steps := self.details.get("narrow_steps"):
            lines.append(
                f"coarser than its dtypes allow: {', '.join(steps)} (if that is meant, set `precision`)"
            )
        return lines

    def __bool__(self) -> bool:
        # Otherwise `assert gpuemu.check(...)` could never fail.
        return self.ok

    def __str__(self) -> str:
        return " ".join(filter(None, [self.status + ":" * bool(self.message), self.message]))

    def to_json(self) -> dict[str, Any]:
        data = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "comparison"}
        return {"ok": self.ok, **jsonable({**data, "worst": self.worst and vars(self.worst)})}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Verdict:
        known = {f.name: data[f.name] for f in fields(cls) if f.name in data}
        if worst := known.get("worst"):
            numbers = (float(worst[name]) for name in ("actual", "expected", "budget"))
            known["worst"] = Element(tuple(worst["index"]), *numbers)
        if known.get("score") is not None:
            known["score"] = float(known["score"])
        return cls(**{**known, **{name: tuple(known.get(name, ())) for name in ("warnings", "rules")}})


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
