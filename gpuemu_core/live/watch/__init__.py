"""GPUEMU_WATCH: checking code that has no decorator.

A `.pth` file runs `install` in every Python process that has the variable, a server's workers included. That is
before the program has set up numpy or its logging, so nothing heavy is imported until a watched module is.
"""

from __future__ import annotations

import functools
import os

from gpuemu_core.live import idle
from gpuemu_core.live.watch import entries, presets, processes
from gpuemu_core.live.watch.log import complain


@functools.cache
def install() -> None:
    if os.environ.get("GPUEMU_MODE", "").strip().lower() in entries.OFF or not processes.is_watched():
        return
    idle.expect_kernels()
    wanted = entries.parse(os.environ.get("GPUEMU_WATCH", ""))
    for problem in wanted.problems:
        complain(problem)
    # The first to reach a kernel keeps it.
    if wanted.entries:
        from gpuemu_core.live.watch import named

        named.await_modules(sorted(wanted.entries, key=lambda entry: entry.has_wildcard))
    if wanted.auto:
        presets.await_frameworks()
