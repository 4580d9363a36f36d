"""`[tool.gpuemu.ci]`, and the values that the command line shares with it."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from gpuemu_core.base.errors import Kind, UsageError, unknown
from gpuemu_core.model.options import Options
from gpuemu_core.project.settings import Settings

MAX_JOBS = 1024
MAX_SHARDS = 4096
_SECONDS = {"h": 3600, "m": 60, "s": 1}
_AMOUNT = r"(\d+(?:\.\d+)?)\s*(h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)\s*"


@dataclass(frozen=True)
class Known:
    reason: str
    kinds: tuple[str, ...] = ()  # empty: any kind


@dataclass(frozen=True)
class Config:
    """Each mapping is keyed by a kernel's name or target, or a gate's name."""

    budget: float | None = None
    jobs: int | None = None
    strict: bool = False
    known_failures: Mapping[str, Known] = field(default_factory=dict)
    skip: Mapping[str, str] = field(default_factory=dict)
    kernels: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


def load_config(settings: Settings) -> Config:
    values = {}
    try:
        for key, value in settings.tables.get("ci", {}).items():
            if (name := key.replace("-", "_")) not in _PARSERS:
                raise unknown("setting", key, _PARSERS)
            values[name] = _PARSERS[name](value)
    except UsageError as error:
        raise UsageError(f"{settings.root / 'pyproject.toml'}, [tool.gpuemu.ci]: {error}") from None
    return Config(**values)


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


def parse_shard(given: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,4})\s*/\s*([0-9]{1,4})\s*", given)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS:
        raise UsageError(f"write the shard as I/N, with I from 1 to N, such as 2/4, not {given!r}")
    return int(match[1]), int(match[2])


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _reason(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UsageError('it needs a reason, as in name = "wrong past 4096 columns"')
    return value.strip()


def _known(value: object) -> Known:
    if not isinstance(value, dict):
        return Known(_reason(value))
    for key in value.keys() - {"reason", "kinds"}:
        raise unknown("key", key, ["reason", "kinds"])
    kinds = value.get("kinds", [])
    kinds = kinds if isinstance(kinds, list) else [kinds]
    for kind in kinds:
        if kind not in get_args(Kind):
            raise unknown("kind", kind, get_args(Kind))
    return Known(_reason(value.get("reason")), tuple(kinds))


def _kernel(value: object) -> dict[str, Any]:
    if isinstance(value, str):
        return {"op": value}
    if not isinstance(value, dict) or not isinstance(value.get("op", ""), str):
        raise UsageError('give an op\'s name, or a table such as { op = "rmsnorm", grad = true }')
    table: dict[str, Any] = {
        {"dtype": "dtypes", "layout": "layouts"}.get(key, str(key)): item for key, item in value.items()
    }
    Options.parse({key: item for key, item in table.items() if key != "op"})
    return table


def _by_name(setting: str, parse: Callable[[object], Any]) -> Callable[[object], dict[str, Any]]:
    def parse_table(table: object) -> dict[str, Any]:
        if not isinstance(table, dict):
            example = "{ grad = true }" if setting == "kernels" else '"the reason"'
            raise UsageError(f"{setting} must be a table, with lines such as my_kernel = {example}")
        parsed = {}
        for name, value in table.items():
            try:
                parsed[name] = parse(value)
            except UsageError as error:
                raise UsageError(f"{setting}, {name!r}: {error}") from None
        return parsed

    return parse_table


def _strict(value: object) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"strict must be true or false, not {value!r}")
    return value


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "budget": parse_budget,
    "jobs": parse_jobs,
    "strict": _strict,
    "known_failures": _by_name("known_failures", _known),
    "skip": _by_name("skip", _reason),
    "kernels": _by_name("kernels", _kernel),
}
