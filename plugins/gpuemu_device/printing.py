"""Where a kernel's prints go during a call that gpuemu makes. A program that runs by itself prints as on a GPU."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gpuemu_core.sdk.showing import is_shown, short_path, show_labelled
from gpuemu_device.recording import current


def is_watched(program: Sequence[int] | None = None) -> bool:
    """Whether somebody is looking at this program of this launch, or without one, at any of them."""
    session = current()
    return is_shown(program) and not (session and (session.tuning.in_trial or session.request.exact))


def show(details: Mapping[str, Any], texts: Iterable[str]) -> None:
    """`details` are as a finding's."""
    program, thread = tuple(details["program"]), details.get("thread")
    who = f"block {program} thread {tuple(thread)}" if thread else f"program {program}"
    show_labelled(f"{details['kernel']} at {short_path(details['file'])}:{details['line']}, {who}", texts)
