"""What a rule is. Ours and a private pack's are the same thing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from gpuemu_core.sdk.basics import unknown
from gpuemu_lint.kernels import Kernel, Metrics, Place

# "regression" is an error when a baseline is in use, and a warning otherwise.
Severity = Literal["error", "warning", "regression", "off"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)


@dataclass(frozen=True)
class Problem:
    """What a rule found. With `checked=False`: what it needed and could not see, which is not a pass."""

    message: str
    place: Place | None = None
    checked: bool = True


@dataclass(frozen=True)
class Rule:
    """`check` gets a kernel and its baseline's metrics, or None if it has none."""

    id: str
    summary: str
    check: Callable[[Kernel, Metrics | None], Iterable[Problem]]
    severity: Severity = "error"

    def __post_init__(self) -> None:
        if self.severity not in SEVERITIES:
            raise unknown("severity", self.severity, SEVERITIES)
