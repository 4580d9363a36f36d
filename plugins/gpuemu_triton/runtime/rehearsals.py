"""Launching a kernel only to check it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Rehearsal:
    was_owed: bool = False  # the kernel and config had not yet been checked on such a launch


class _Thread(threading.local):
    rehearsal: Rehearsal | None = None


_thread = _Thread()


@contextmanager
def rehearsing() -> Iterator[Rehearsal]:
    """Launches inside change nothing. Those that `auto` owes a check get it."""
    outer, _thread.rehearsal = _thread.rehearsal, Rehearsal()
    try:
        yield _thread.rehearsal
    finally:
        _thread.rehearsal = outer


def current_rehearsal() -> Rehearsal | None:
    return _thread.rehearsal
