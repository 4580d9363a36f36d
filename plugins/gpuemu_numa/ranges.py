"""Linux's list notation for CPUs and nodes: `0-3,8,10-11`."""

from __future__ import annotations

import re
from collections.abc import Iterable

from gpuemu_core.sdk.basics import UsageError

LARGEST = 65535  # eight times the largest NR_CPUS that Linux can be built with
_RANGE = re.compile(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*")


def parse_list(text: str) -> tuple[int, ...]:
    found: set[int] = set()
    for part in text.split(",") if text.strip() else ():
        match = _RANGE.fullmatch(part)
        if not match:
            raise UsageError(f"{text!r} is not a list such as 0-3,8")
        first, last = int(match[1]), int(match[2] or match[1])
        if not first <= last <= LARGEST:
            raise UsageError(f"{part.strip()!r} is not a rising range within 0-{LARGEST}")
        found.update(range(first, last + 1))
    return tuple(sorted(found))


def format_list(numbers: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for number in sorted(set(numbers)):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans) or "none"
