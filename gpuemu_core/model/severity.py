"""How bad a failure is, in one word. It never decides whether a case fails."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, get_args

from gpuemu_core.base.errors import Kind

Severity = Literal["fatal", "unsafe", "gross", "clear", "systematic", "marginal"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # worst first
MEANINGS: Mapping[Severity, str] = {
    "fatal": "it crashed or hung",
    "unsafe": "it misuses memory, or its result depends on chance",
    "gross": "NaN, infinity, a wrong shape, or a value that is off by a tenth or more",
    "clear": "at least twice its budget, or wrong in a way that has no size",
    "systematic": "under twice its budget, but the run shows a fault behind it",
    "marginal": "under twice its budget, and nothing shows why; other inputs may be worse",
}
OF_KINDS: Mapping[Kind | None, Severity] = {
    "crash": "fatal",
    "timeout": "fatal",
    "out_of_bounds": "unsafe",
    "uninitialised_read": "unsafe",
    "unwritten": "unsafe",
    "race": "unsafe",
    "nondeterministic": "unsafe",
    "input_mutated": "unsafe",
    "alias": "unsafe",
    "non_finite": "gross",
    "shape": "gross",
}
PATTERN = 8  # wrong elements: so many err the same way by chance less than once in a hundred
_ONE_BIT = 2  # times the budget
_ONE_DIGIT = 0.1  # of the value
# Times the budget. Where terms cancel, a right result has no right digit either, and its budget says so.
_BEYOND_CANCELLING = 10


def of_an_error(score: float, relative: float, *, is_logic: bool, is_systematic: bool) -> Severity:
    """The largest error as a multiple of its budget, and as a share of the value."""
    if (is_logic or score >= _BEYOND_CANCELLING) and relative >= _ONE_DIGIT:
        return "gross"
    return "clear" if score >= _ONE_BIT else "systematic" if is_logic or is_systematic else "marginal"
