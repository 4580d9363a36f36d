"""The `GPUEMU_*` variables of live checking. A bad value is reported once and ignored: a server must start."""

from __future__ import annotations

import functools
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.base.settings import from_environment
from gpuemu_core.live.log import say
from gpuemu_core.plugin.live import Mode

_YES = ("1", "true", "yes", "on")
_NO = ("0", "false", "no", "off", "none")
_MODES: Mapping[str, Mode] = {
    **dict.fromkeys((*_YES, "warn", "warning"), "warn"),
    **dict.fromkeys(_NO, "off"),
    "raise": "raise",
}
_DEFAULT_BYTES = 256 << 20
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*([kmgt]?)(?:i?b)?")
_ADDRESS = re.compile(r"(?:\[?([^\s\[\]]*?)\]?:)?(\d{1,5})")


@dataclass(frozen=True)
class Config:
    mode: Annotated[Mode | None, parse_mode] = None
    sample_rate: Annotated[float | None, parse_share] = None
    time_budget: Annotated[float, parse_share] = 0.005
    queue_size: Annotated[int, _room] = _DEFAULT_BYTES
    snapshots: Annotated[int, _size] = 0  # the bytes that they may take on disk
    shapes: Annotated[bool, _switch] = True  # Those of checked calls are left in the store.
    metrics_address: Annotated[tuple[str, int] | None, _address] = None


def current() -> Config:
    return _parse(tuple((name, os.environ[name]) for name in list(os.environ) if name.startswith("GPUEMU_")))


def parse_mode(given: object) -> Mode:
    if (mode := _MODES.get(str(given).strip().lower())) is None:
        raise unknown("mode", given, ("warn", "raise", "off"))
    return mode


def parse_share(given: object) -> float:
    text = str(given).strip().lower()
    if text in _YES or text in _NO:
        return float(text in _YES)
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise UsageError("give a share from 0 to 1, such as 0.05 or 5%")
    return share


def _switch(text: str) -> bool:
    if text not in _YES and text not in _NO:
        raise UsageError("give on or off")
    return text in _YES


def _size(text: str) -> int:
    if text in _YES or text in _NO:
        return _DEFAULT_BYTES * (text in _YES)
    if (match := _SIZE.fullmatch(text)) is None:
        raise UsageError("give a size, such as 500MB")
    return int(float(match[1]) * (1 << 10 * " kmgt".index(match[2] or " ")))


def _room(text: str) -> int:
    if text in _YES or not (size := _size(text)):
        raise UsageError("give a size, such as 500MB")
    return size


def _address(text: str) -> tuple[str, int] | None:
    if text in _NO:
        return None
    match = _ADDRESS.fullmatch(text)
    if match is None or text in _YES or not 0 < int(match[2]) < 1 << 16:
        raise UsageError("give a port, or host:port")
    return match[1] or "127.0.0.1", int(match[2])


@functools.lru_cache(maxsize=16)
def _parse(variables: tuple[tuple[str, str], ...]) -> Config:
    lowered = {name: text.lower() for name, text in variables}
    return from_environment(Config, lowered, _complain, others=["GPUEMU_WATCH"])


@functools.cache
def _complain(message: str) -> None:
    say(logging.ERROR, message)
