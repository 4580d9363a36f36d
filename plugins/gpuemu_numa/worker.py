"""Keeping the live checker's worker off the serving cores."""

from __future__ import annotations

import re

from gpuemu_core.sdk.basics import UsageError
from gpuemu_numa.policy import pin


def pin_to(setting: str) -> None:
    """Pin the calling thread to a CPU list such as `6-7`, or to `node:1`."""
    if node := re.fullmatch(r"node:([0-9]{1,4})", setting):
        pin(node=int(node[1]))
    elif setting[:1].isdigit():
        pin(setting)
    else:
        raise UsageError("expected a CPU list such as 6-7, or a node such as node:1")
