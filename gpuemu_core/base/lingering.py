"""Set-up that every call of a kernel needs, left in place from one call of a campaign to the next."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_campaigns: list[object] = []
_releases: list[Callable[[], None]] = []


@contextmanager
def many_calls() -> Iterator[None]:
    """What `lingers` within this is released when the last such context ends, newest first."""
    with _lock:
        _campaigns.append(own := object())
    try:
        yield
    finally:
        with _lock:
            _campaigns.remove(own)
            due = [] if _campaigns else [_releases.pop() for _ in range(len(_releases))]
        for release in due:
            release()


def lingers(release: Callable[[], None]) -> bool:
    """Whether more calls are to come. If so, `release` is called after them."""
    with _lock:
        if _campaigns:
            _releases.append(release)
        return bool(_campaigns)
