"""`[tool.gpuemu.ci]`, and the values that the command line shares with it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from gpuemu_core.base.errors import Kind, UsageError
from gpuemu_core.base.settings import listed
from gpuemu_core.model.pace import parse_budget, parse_jobs
from gpuemu_core.project.settings import Settings, campaign_table

MAX_SHARDS = 4096


def parse_shard(given: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,4})\s*/\s*([0-9]{1,4})\s*", given)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS:
        raise UsageError(f"write the shard as I/N, with I from 1 to N, such as 2/4, not {given!r}")
    return int(match[1]), int(match[2])


def _reason(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UsageError('it needs a reason, as in name = "wrong past 4096 columns"')
    return value.strip()


def _known(value: object) -> object:
    return {"reason": None, **value} if isinstance(value, dict) else {"reason": value}


def _kernel(value: object) -> dict[str, Any]:
    table = {"op": value} if isinstance(value, str) else value
    if not isinstance(table, dict) or not isinstance(table.get("op", ""), str):
        raise UsageError('give an op\'s name, or a table such as { op = "rmsnorm", grad = true }')
    return {"op": table.get("op"), **campaign_table({k: v for k, v in table.items() if k != "op"})}


@dataclass(frozen=True)
class Known:
    reason: Annotated[str, _reason]
    kinds: Annotated[tuple[Kind, ...], listed] = ()  # empty: any kind


_REASONS = Meta(description='a table, with lines such as my_kernel = "the reason"')
_OPTIONS = Meta(description="a table, with lines such as my_kernel = { grad = true }")


@dataclass(frozen=True)
class Config:
    """Each mapping is keyed by a kernel's name or target, or a gate's name."""

    budget: Annotated[float | None, parse_budget] = None
    jobs: Annotated[int | None, parse_jobs] = None
    strict: bool = False
    known_failures: Annotated[Mapping[str, Annotated[Known, _known]], _REASONS] = field(default_factory=dict)
    skip: Annotated[Mapping[str, Annotated[str, _reason]], _REASONS] = field(default_factory=dict)
    kernels: Annotated[Mapping[str, Annotated[Any, _kernel]], _OPTIONS] = field(default_factory=dict)


def load_config(settings: Settings) -> Config:
    return settings.table("ci", Config)
