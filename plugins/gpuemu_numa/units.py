"""Units of time, as options, headers and values spell them."""

from __future__ import annotations

import re

from gpuemu_core.sdk.basics import unknown

MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3}
_SPELLINGS = {
    "ns": "ns nsec nsecs nanos nanosecond nanoseconds",
    "us": "us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s usec usecs micros microsecond microseconds",
    "ms": "ms msec msecs millis millisecond milliseconds",
    "s": "s sec secs second seconds",
}
UNITS = {spelling: unit for unit, spellings in _SPELLINGS.items() for spelling in spellings.split()}


def unit_named(name: str) -> str:
    if name.lower() not in UNITS:
        raise unknown("unit", name, MILLISECONDS)
    return UNITS[name.lower()]


def words(name: str) -> list[str]:
    """`latency_ms`, `Latency (ms)` and `latencyMs` all give latency, ms."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def unit_in(header: str) -> str | None:
    parts = words(header)
    if len(parts) > 1 and parts[-1] == "s" and re.search(r"\w\(s\)|/\s*s", header):
        return None  # "request(s)" and "req/s" state no unit of latency
    return UNITS.get(parts[-1]) if parts else None
