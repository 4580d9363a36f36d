"""The clock that times kernels. It stands still while their process waits for a person or a terminal."""

from __future__ import annotations

import contextlib
import mmap
import time
from collections.abc import Iterator


class _Clock:
    # The seconds that it has lost, or during a pause the negative of its time. One word, so nobody reads half.
    state = memoryview(bytearray(8)).cast("d")


def running_time() -> float:
    state = _Clock.state[0]
    return -state if state < 0 else time.monotonic() - state


def is_paused() -> bool:
    return _Clock.state[0] < 0


@contextlib.contextmanager
def paused() -> Iterator[None]:
    if is_paused():
        yield
        return
    stopped_at = running_time()
    _Clock.state[0] = -stopped_at
    try:
        yield
    finally:
        _Clock.state[0] = time.monotonic() - stopped_at


def share_with_forks() -> None:
    """A pause in any of them then stops the clock of all."""
    _Clock.state = memoryview(mmap.mmap(-1, 8)).cast("d")
