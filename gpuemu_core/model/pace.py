"""How many processes a campaign uses, and how long it waits. Neither changes what a case is."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from gpuemu_core.base.cores import cores
from gpuemu_core.base.errors import UsageError

MAX_JOBS = 1024
_SECONDS = {"h": 3600, "m": 60, "s": 1}
_AMOUNT = r"(\d+(?:\.\d+)?)\s*(h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)\s*"
_SHORTEST_PATIENCE, _PATIENCE_FACTOR = 1.0, 10


@dataclass
class Patience:
    """Once a kernel has hung, waiting the full time for every further hang would take hours."""

    has_hung: bool = False
    slowest: float = 0.0  # of the calls that ended

    def limit(self, timeout: float) -> float:
        shorter = max(_SHORTEST_PATIENCE, _PATIENCE_FACTOR * self.slowest)
        return min(timeout, shorter) if self.has_hung else timeout

    def learn(self, seconds: float, *, hung: bool) -> None:
        if hung:
            self.has_hung = True
        else:
            self.slowest = max(self.slowest, seconds)


def parse_budget(given: object) -> float:
    """Seconds, or amounts with units, as in 90s, 10m or 1h30m."""
    text = str(given).strip().lower()
    text += "s" * bool(re.fullmatch(r"[\d.]+", text))
    amounts = re.findall(_AMOUNT, text) if re.fullmatch(f"(?:{_AMOUNT})+", text) else []
    seconds = sum(float(number) * _SECONDS[unit[0]] for number, unit in amounts)
    if not 0 < seconds < math.inf:
        raise UsageError(f"the budget must be a length of time, such as 90s, 10m or 1h30m, not {given!r}")
    return seconds


def parse_jobs(given: object) -> int:
    text = str(given).strip().lower()
    if text == "auto":
        return cores()
    if not re.fullmatch(r"[0-9]{1,4}", text) or not 1 <= int(text) <= MAX_JOBS:
        raise UsageError(f"jobs must be 'auto' or a whole number from 1 to {MAX_JOBS}, not {given!r}")
    return int(text)


def campaign_jobs(given: object) -> int | None:
    """None for 'auto', which a campaign settles once it knows its kernel's device and size."""
    return None if given is None or str(given).strip().lower() == "auto" else parse_jobs(given)
