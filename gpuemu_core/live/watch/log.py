"""Saying what is wrong with the variable."""

from __future__ import annotations

import functools
import logging

from gpuemu_core.live.log import say


@functools.cache
def complain(message: str) -> None:
    say(logging.ERROR, f"GPUEMU_WATCH: {message}")


def reason(error: Exception) -> str:
    from gpuemu_core.base.errors import UsageError, one_line

    return str(error) if isinstance(error, UsageError) else one_line(error)
