"""NUMA placement: see the host, pin threads, bind memory."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpuemu_numa.machine import topology
    from gpuemu_numa.policy import memory_policy, pinned
    from gpuemu_numa.pool import NodePool

__all__ = ["NodePool", "memory_policy", "pinned", "topology"]

_HOMES = {"NodePool": "pool", "memory_policy": "policy", "pinned": "policy", "topology": "machine"}


def __getattr__(name: str) -> Any:
    # Every gpuemu command imports this package for its entry point, so the names load on first use.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
