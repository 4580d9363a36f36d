"""Noticing that state which a reference reads has changed since the call.

A reference runs later and on another thread. What it reaches through other modules, classes and caches cannot
be copied, so it is noted at the call and looked at again before a kernel is accused.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gpuemu_core.infer.calls import same_bits
from gpuemu_core.live import trees
from gpuemu_core.live.checks import Copier, Finding, Retry, elements
from gpuemu_core.live.readable_state import SCALARS, Place, ReadableState, mentioned_in
from gpuemu_core.plugin.live import Fetch, Function, LiveAdapter, Selection, Unchecked

_MOST_SAMPLED, _WHOLE_ARRAY = 64, 4096
_MOST_GLANCES = 4  # The first few runs give the expected values; the rest are probes.
_ANY_NAME = ""


class StateWatch:
    def __init__(self, roots: Iterable[Any], copier: Copier, *, is_twin: bool) -> None:
        """`roots` are what the reference shares with the program, and the code of any functions copied for it."""
        state = ReadableState(roots, logs=is_twin)
        self._is_twin, self._arrays = is_twin, state.arrays
        self._noted = [(place, place.read()) for place in state.places]
        self._seen_changed: list[set[str]] = []
        self._revisions = self._current_revisions()
        self._samples: list[tuple[Any, LiveAdapter, Selection, Fetch]] = []
        for array, adapter in state.arrays[:_MOST_SAMPLED]:
            with contextlib.suppress(Unchecked):
                sample = _sample_of(adapter.form(array).shape)
                self._samples.append((array, adapter, sample, copier.copy({"": (array, sample)})[""]))

    @property
    def watches_arrays(self) -> bool:
        return bool(self._arrays)

    def after_the_kernel(self) -> None:
        """A twin is the kernel's own code, and would do again whatever the kernel did."""
        if self._is_twin and self._changed():
            raise Retry("writes to the program's state")

    def watching(self, twin: Function) -> Function:
        """A flag that each request sets and resets is the same before and after a check, but not during it."""

        def watched(*args: Any) -> Any:
            if len(self._seen_changed) < _MOST_GLANCES:
                self._seen_changed.append(self._changed())
            return twin(*args)

        return watched

    def judged(self, judge: Callable[[], Finding]) -> Finding:
        """A pass stands whatever has changed. Anything else may be the change's doing."""
        changed, then = self._changed(), [fetch() for *_, fetch in self._samples]
        try:
            finding = judge()
        except Exception:
            self._refuse_if_changed(judge, changed, then)
            raise
        if not finding.verdict.ok:
            self._refuse_if_changed(judge, changed, then)
        return finding

    def _refuse_if_changed(
        self, judge: Callable[[], Finding], changed: set[str], then: Sequence[np.ndarray]
    ) -> None:
        # Any other reference may have changed its own state by now, by counting its calls.
        changed = changed.union(self._changed(), *self._seen_changed) if self._is_twin else changed
        now = (adapter.snapshot(array, sample)() for array, adapter, sample, _ in self._samples)
        if (
            self._revisions != self._current_revisions()
            or not all(map(same_bits, then, now))
            or (changed and not changed.isdisjoint(_names_used(judge)))
        ):
            raise Retry("state changed since the call")

    def _current_revisions(self) -> list[Any]:
        return [adapter.revision(array) for array, adapter in self._arrays]

    def _changed(self) -> set[str]:
        """The names through which code could see a change."""
        return {name for place, then in self._noted for name in _differences(place, then)}


def _differences(place: Place, then: Mapping[Any, Any]) -> Iterable[str]:
    try:
        now = place.read()
    except RuntimeError:  # Another thread is changing it.
        return [_ANY_NAME]
    keys = [
        *(now.keys() ^ then.keys()),
        *(key for key in now if key in then and not _same(now[key], then[key])),
    ]
    return keys if place.names is None or not keys else place.names or [_ANY_NAME]


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) in SCALARS and type(one) is type(other) and one == other)


def _names_used(judge: Callable[[], object]) -> set[str]:
    """In the program's functions that really run: far more can be reached from a model than it ever calls."""
    ran: set[types.CodeType] = set()

    def note(frame: types.FrameType, event: str, _: object) -> None:
        if not trees.is_library(frame.f_globals.get("__name__")):
            ran.add(frame.f_code)

    before = sys.gettrace()
    sys.settrace(note)
    try:
        with contextlib.suppress(Exception):
            judge()
    finally:
        sys.settrace(before)
    return {_ANY_NAME}.union(*({code.co_name, *code.co_freevars, *mentioned_in(code)} for code in ran))


def _sample_of(shape: Sequence[int]) -> Selection:
    """The ends and the middle of as many axes as it takes."""
    sample: dict[int, Sequence[int]] = {}
    for axis, size in enumerate(shape):
        if elements(shape, sample) > _WHOLE_ARRAY:
            sample[axis] = sorted({0, size // 2, size - 1})
    return sample
