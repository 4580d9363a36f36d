"""The log of live checking. It imports nothing heavy, since a process that watches nothing says so too."""

from __future__ import annotations

from typing import Any

from gpuemu_core.base.text import LOG as LOG
from gpuemu_core.live.log_lines import shorten

LOG.addFilter(shorten)


def say(level: int, message: str, **attributes: Any) -> None:
    # A server's `dictConfig` disables every logger that it does not name. To silence this one, set its level.
    LOG.disabled = False
    LOG.log(level, "gpuemu: %s", message, extra=attributes)
