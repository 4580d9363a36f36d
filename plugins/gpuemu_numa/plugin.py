"""Entry point. Imports no framework."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpuemu_core.sdk.basics import PROJECT, Capability, UsageError, hookimpl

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
    if problem := _pin_worker():
        logging.getLogger(PROJECT).error("the checker's worker is not pinned: %s", problem)


@hookimpl
def gpuemu_doctor() -> list[Capability]:
    return list(_capabilities())


def _pin_worker() -> str | None:
    if setting := os.environ.get(WORKER_CPUS, "").strip():
        from gpuemu_numa.worker import pin_to

        try:
            pin_to(setting)
        except UsageError as error:
            return f"{WORKER_CPUS}={setting!r}: {error}"
    return None


def _capabilities() -> Iterator[Capability]:
    from concurrent.futures import ThreadPoolExecutor

    from gpuemu_numa.machine import topology
    from gpuemu_numa.policy import memory_policy

    try:
        count = len(topology().nodes)
        with memory_policy("local"):
            pass
    except UsageError as error:
        yield Capability("numa", False, str(error))
    else:
        yield Capability("numa", True, f"{count} nodes" if count > 1 else "one node: no placement to compare")
    if setting := os.environ.get(WORKER_CPUS, "").strip():
        with ThreadPoolExecutor(1) as trial:
            problem = trial.submit(_pin_worker).result()
        yield Capability("worker pinning", problem is None, problem or f"{WORKER_CPUS}={setting}")
