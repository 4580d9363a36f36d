"""Saying that a variable asked for checks and nothing was watched. This runs as Python starts."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys

from gpuemu_core.live import exits
from gpuemu_core.live.log import say

# A server's kernels are in its workers. So only the first process speaks, and any other that watches
# something leaves the empty file that this variable names.
_MARK = "_GPUEMU_WATCHED"
_first: list[int] = []
_watching: list[bool] = []


def expect_kernels() -> None:
    if _MARK in os.environ or not exits.is_asked_for():
        return
    folder = next((each for each in (os.environ.get("TMPDIR"), "/tmp") if each and os.path.isdir(each)), ".")
    os.environ[_MARK] = os.path.abspath(os.path.join(folder, f"gpuemu-watched-{os.urandom(8).hex()}"))
    _first.append(os.getpid())
    exits.at_end(functools.partial(_say_if_idle, os.environ[_MARK]))


def note_watching() -> None:
    if not _watching and os.getpid() not in _first and (mark := os.environ.get(_MARK)):
        with contextlib.suppress(OSError):
            os.close(os.open(mark, os.O_CREAT | os.O_EXCL, 0o600))
    _watching[:] = [True]


def _say_if_idle(mark: str) -> None:
    if os.getpid() not in _first:
        return
    with contextlib.suppress(OSError):
        os.unlink(mark)
        return
    watch, mode = os.environ.get("GPUEMU_WATCH"), os.environ.get("GPUEMU_MODE")
    computes = "numpy" in sys.modules or exits.has_workers()
    if _watching or exits.is_command() or not (mode or computes):
        return
    if watch:
        reason = f"GPUEMU_WATCH={watch} found no kernel"
    else:
        reason = f"GPUEMU_MODE={mode} is set, but no kernel is decorated; GPUEMU_WATCH=auto finds them"
    say(logging.WARNING, f"nothing was watched, so nothing was checked: {reason}")
