"""Entry point. Imports no framework."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from gpuemu_core.sdk.basics import LOG, Capability, UsageError, hookimpl, located, probed

if TYPE_CHECKING:
    import typer

WORKER_CPUS = "GPUEMU_WORKER_CPUS"


@hookimpl
def gpuemu_commands(app: typer.Typer) -> None:
    from gpuemu_numa import commands

    app.add_typer(commands.app, name="numa")


@hookimpl
def gpuemu_worker_started() -> None:
    # Logged, not raised: a mistyped variable must not stop the checks.
    if setting := _worker_cpus():
        try:
            _pin_to(setting)
        except UsageError as error:
            LOG.error("the checker's worker is not pinned: %s", error)


@hookimpl
def gpuemu_doctor() -> list[Capability]:
    from concurrent.futures import ThreadPoolExecutor

    found = [probed("numa", _nodes)]
    if setting := _worker_cpus():
        with ThreadPoolExecutor(1) as trial:
            found.append(trial.submit(probed, "worker pinning", _pin_to, setting).result())
    return found


def _worker_cpus() -> str:
    return os.environ.get(WORKER_CPUS, "").strip()


def _pin_to(setting: str) -> str:
    """Keep the calling thread off the serving cores: on a CPU list such as `6-7`, or on `node:1`."""
    from gpuemu_numa.policy import pin

    with located(f"{WORKER_CPUS}={setting!r}"):
        if node := re.fullmatch(r"node:([0-9]{1,4})", setting):
            pin(node=int(node[1]))
        elif setting[0].isdigit():
            pin(setting)
        else:
            raise UsageError("expected a CPU list such as 6-7, or a node such as node:1")
    return f"{WORKER_CPUS}={setting}"


def _nodes() -> str:
    from gpuemu_numa.machine import topology
    from gpuemu_numa.policy import memory_policy

    count = len(topology().nodes)
    with memory_policy("local"):
        return f"{count} nodes" if count > 1 else "one node: no placement to compare"
