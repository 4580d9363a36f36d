"""Replaying a case for somebody who sees its prints, and may stop at its breakpoints."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable
from pathlib import Path

from gpuemu_core.base.audience import Audience, Grid, advise
from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.files import os_errors
from gpuemu_core.base.showing import EARLIER_CALL
from gpuemu_core.fuzz.isolation import Worker
from gpuemu_core.reproduce import Replay
from gpuemu_core.store.failures import SUFFIX, Store

_PROGRAM = re.compile(r"\(?(\d{1,10})(?:,(\d{1,10}))?(?:,(\d{1,10}))?\)?", re.ASCII)


def parse_program(text: str) -> Grid:
    if not (found := _PROGRAM.fullmatch(text.replace(" ", ""))):
        raise UsageError(f"--program takes X, X,Y or X,Y,Z, which count from 0, not {text!r}")
    x, y, z = map(int, found.groups("0"))
    return x, y, z


def attended(replay: Callable[[Worker], Replay], program: Grid | None) -> Replay:
    """Raises DebuggerQuit, and then leaves the store as it was."""
    store = Store()
    holding = store.new_holding()

    def run_for(audience: Audience, holding: Path | None) -> Replay:
        with audience, Worker(store, audience=audience, holding=holding) as worker:
            return replay(worker)

    try:
        audience = Audience(program)
        found = run_for(audience, holding)
        _check_program(audience)
        for place in [] if audience.has_stopped else list(audience.skipped)[:1]:
            advise(place, f"only gpuemu's other calls reached the breakpoint at {place}, not the case's own")
            if found.case.history == "primed":  # The first of them is the one that a `jit` traces.
                run_for(Audience(program, only=[EARLIER_CALL]), holding / "unwanted")
        if not audience.has_interfered:
            with os_errors(f"cannot write to {store.folder}"):
                for held in holding.glob(f"*{SUFFIX}"):
                    store.release(holding, store.folder / held.name)
            return found
    finally:
        shutil.rmtree(holding, ignore_errors=True)
    # Even a look at a tensor waits for its stream, which can hide a race.
    undisturbed = run_for(Audience(only=()), None)
    if (found.case.status, found.case.kind) != (undisturbed.case.status, undisturbed.case.kind):
        ending = f"{found.case.kind or found.case.status}: {found.case.message}".rstrip(": ")
        advise(ending, f"the verdict is of a run without the debugger; under it, the case gave {ending}")
    return undisturbed


def _check_program(audience: Audience) -> None:
    if (program := audience.program) is None:
        return
    if not audience.grids:
        advise("--program", "--program has no effect, since the case launched no emulated kernel")
    elif not any(all(map(int.__lt__, program, grid)) for _, grid in audience.grids):
        grids = "; ".join(f"{kernel} has {grid}" for kernel, grid in audience.grids)
        raise UsageError(f"program {program} is outside every grid of this case: {grids}")
