"""The entries that name kernels: waiting for their modules, and saying which of them came to nothing."""

from __future__ import annotations

import fnmatch
import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from gpuemu_core.live import exits
from gpuemu_core.live.watch import arrivals, scripts
from gpuemu_core.live.watch.entries import Entry, has_wildcard
from gpuemu_core.live.watch.log import complain, reason

# Whether this process was forked from one that had begun to compute, and so speaks for both.
_forked_late: list[bool] = []


def await_modules(entries: Sequence[Entry]) -> None:
    watches = [_Watch(entry) for entry in entries]
    for watch in watches:
        entry = watch.entry
        if entry.source is not None:
            scripts.when_defined(entry.source[0], entry.source[1].partition(".")[0], watch.source_is_ready)
        scripts.when_defined(entry.module, entry.steps[0][1], watch.apply)
        arrivals.on_arrival(entry.module, watch.apply)
    for watch in reversed(watches):
        exits.at_end(watch.report)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _forked_late.append("numpy" in sys.modules))


class _Watch:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self._source: ModuleType | None = None  # where its op is
        self._postponed: list[ModuleType] = []
        self._has_arrived = self._has_matched = False

    def apply(self, module: ModuleType) -> None:
        self._has_arrived = True
        first = self.entry.steps[0][1]
        if self.entry.has_wildcard and not fnmatch.filter(list(getattr(module, "__dict__", ())), first):
            return  # Nothing heavy is imported for it.
        try:
            if self._must_wait(module):
                return
            from gpuemu_core.live.watch.replacing import replace_members

            self._has_matched |= replace_members(self.entry, module, self._source)
        except Exception as error:  # noqa: BLE001 - this runs inside the program's own import
            self._has_matched = True
            complain(f"{self.entry} is not checked: {reason(error)}")

    def source_is_ready(self, source: ModuleType) -> None:
        self._source = source
        while self._postponed:
            self.apply(self._postponed.pop(0))

    def _must_wait(self, module: ModuleType) -> bool:
        """The op may stand further down in the very file that has just imported the kernel."""
        if self.entry.source is None or self._source is not None:
            return False
        name = self.entry.source[0]
        if name == module.__name__ != "__main__":
            self._source = module
        elif scripts.is_script(name):
            self._postponed.append(module)
        elif arrivals.is_loading(getattr(sys.modules.get(name), "__spec__", None)):
            self._postponed.append(module)
            arrivals.on_arrival(name, self.source_is_ready)
        else:
            self._source = importlib.import_module(name)
        return self._source is None

    def report(self) -> None:
        entry = self.entry
        if self._has_matched or any(_forked_late):
            return
        if self._postponed:
            complain(f"{entry} was not checked: {entry.op} was never defined")
        elif self._has_arrived:
            advice = (
                "" if entry.op else " that is compiled, a Triton kernel or named like a built-in; add =op"
            )
            complain(f"{entry} matched nothing{advice}")
        elif (missing := _missing_module(entry.module)) is not None:
            if not exits.is_worker():  # its parent says so
                complain(f"{entry} was not checked: there is no module {missing!r}")
        elif "numpy" in sys.modules:  # without it, this process merely starts others
            complain(f"{entry} matched nothing: this process never imported such a module")


def _missing_module(pattern: str) -> str | None:
    """As far as can be told without importing anything."""
    parts = pattern.split(".")
    for name in (".".join(parts[: count + 1]) for count in range(len(parts))):
        if has_wildcard(name):
            break
        if name not in sys.modules:
            try:
                return None if importlib.util.find_spec(name) else name
            except (ImportError, ValueError):
                return name
    return None
