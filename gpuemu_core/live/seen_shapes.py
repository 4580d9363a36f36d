"""Leaving the shapes of checked calls in the store, for `gpuemu fuzz --shapes-from`. It never sees a value."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from gpuemu_core.base.errors import UsageError, one_line
from gpuemu_core.live.checks import Check
from gpuemu_core.live.log import say
from gpuemu_core.live.names import family_of
from gpuemu_core.model.op import Op
from gpuemu_core.store import shapes
from gpuemu_core.store.failures import Store

_MOST_KNOWN = 20_000
_LONGEST_NAME = 100
# Seconds between writes. A process that is killed loses what it has seen since the last.
_FIRST_PAUSE, _LONGEST_PAUSE, _GROWTH = 0.5, 60.0, 1.25


class SeenShapes:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()  # A signal's handler may write too.
        self._known: set[int] = set()
        self._unwritten: dict[Path, list[shapes.Kernel]] = {}
        self._due, self._pause, self._has_complained = 0.0, _FIRST_PAUSE, False

    def note(self, name: str, target: Callable[[], str | None], op: Op | None, check: Check) -> None:
        arrays = {
            label: shapes.Array(tuple(map(int, form.shape)), form.dtype, form.strides)
            for label, form in check.forms.items()
            if len(form.shape) <= shapes.MOST_AXES and len(label) <= _LONGEST_NAME
        }
        if not 0 < len(arrays) == len(check.forms) <= shapes.MOST_ARRAYS:
            return
        named = [param.name for param in op.inputs if op.is_size(param)] if op else []
        sizes = {n: size for n in named if type(size := check.scalars.get(n)) is int and size >= 0}
        call, name, path = (
            shapes.Call(arrays, sizes),
            family_of(name)[:_LONGEST_NAME],
            Store().root / shapes.NAME,
        )
        if (key := hash((path, name, repr(call)))) in self._known:
            return
        kernel = shapes.Kernel(name, (call,), target(), *((op.name, op.signature) if op else ()))
        with self._lock:
            if len(self._known) > _MOST_KNOWN:
                self._known.clear()
            if len(waiting := self._unwritten.setdefault(path, [])) < shapes.MOST_CALLS:
                self._known.add(key)
                waiting.append(kernel)

    def tick(self) -> None:
        if self._unwritten and time.monotonic() >= self._due:
            self.write()

    def write(self) -> None:
        if not self._unwritten:
            return
        with self._lock:
            for path in list(self._unwritten):
                try:
                    shapes.add(path, self._unwritten.get(path, []))
                except BlockingIOError:
                    continue  # Another process has the file; the next write tries again.
                except (OSError, UsageError) as error:
                    if not self._has_complained:
                        say(logging.INFO, f"shapes cannot be recorded: {one_line(error)}")
                    self._has_complained = True
                self._unwritten.pop(path, None)
            self._due, self._pause = (
                time.monotonic() + self._pause,
                min(_GROWTH * self._pause, _LONGEST_PAUSE),
            )


SEEN = SeenShapes()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=SEEN.reset)
