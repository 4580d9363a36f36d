"""Replaying a launch that was handed more memory than could be copied, or is too slow to emulate whole.

A large argument starts out as untouched pages. Each run shows which of them the kernel reaches; those are fetched,
until a run reaches no other. Where that would be too much, only some of the programs run.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gpuemu_core.sdk.basics import KernelFault, dtypes
from gpuemu_core.sdk.kernels import Unchecked, Verdict
from gpuemu_core.sdk.live import Retry, checks, config, inconclusive
from gpuemu_device.buffers import View, lazy_pages
from gpuemu_device.pages import touched
from gpuemu_device.sanitizer.selection import Selection
from gpuemu_triton.ir.flow import ATOMIC_WRITES, acquires
from gpuemu_triton.live.capture import Launched, Place
from gpuemu_triton.live.lent import PAGE
from gpuemu_triton.live.replay import TOO_SLOW, Replayer, exact_values, judge_replay
from gpuemu_triton.live.roles import Analysis, observation

_CHANGED = "a large argument changed before the check"
_TOO_MANY = "_gpuemu_too_many"  # on a compiled kernel: a number of programs that would be slow to emulate
_MOST_ROUNDS = 6  # each follows one more level of indices that lie in a large argument
_FIRST_PROGRAMS, _MOST_PROGRAMS = 2, 1 << 16
_SECONDS = 0.2  # for one run, of which a difference takes about a hundred
_checks = itertools.count()


def judge_bare(launched: Launched, analysis: Analysis) -> Verdict:
    """Whole if it can be."""
    programs = math.prod(launched.grid)
    if not launched.lent and programs < getattr(launched.compiled, _TOO_MANY, math.inf):
        try:
            return judge_replay(launched, analysis, observation(launched, analysis))
        except Unchecked as reason:
            if str(reason) != TOO_SLOW or not _can_run_some(launched, analysis):
                raise
            setattr(launched.compiled, _TOO_MANY, programs // 2)
    return judge_in_part(launched, analysis)


def judge_in_part(launched: Launched, analysis: Analysis) -> Verdict:
    replayer = _PartReplayer(launched, analysis)
    seen = observation(launched, analysis, replayer.prepare())
    verdict = judge_replay(launched, analysis, seen, replayer)
    # Agreement speaks for itself. A difference may come of values that the launch never saw.
    is_about_values = verdict.kind in ("mismatch", "non_finite")
    if verdict.status == "fail" and replayer.changed - (set() if is_about_values else replayer.outputs):
        raise Retry(_CHANGED)
    if verdict.status == "pass" and replayer.writes_nothing:
        return inconclusive("the programs that were replayed write nothing")
    if is_about_values and replayer.outputs & launched.lent.keys():
        where = "in a large argument, where a position is a written page and a place in it"
        return replace(verdict, where=where)
    return verdict


def _can_run_some(launched: Launched, analysis: Analysis) -> bool:
    """With atomics, a program's results depend on the others."""
    is_shared = any(op.name in ATOMIC_WRITES or acquires(op) for op in analysis.program.flow.ops)
    return math.prod(launched.grid) > _FIRST_PROGRAMS and not is_shared


class _Some(Selection):
    def __init__(self, order: np.ndarray) -> None:
        self.order = order
        self.begin()

    def limit(self, started: int) -> int:
        return len(self.order)


class _PartReplayer(Replayer):
    """Its results are zero except where the programs that ran wrote something."""

    def __init__(self, launched: Launched, analysis: Analysis) -> None:
        super().__init__(launched, analysis)
        read = {place.memory for place in analysis.read}
        self.outputs = {place.memory for place in analysis.written} - read  # written, and never read
        if any(place.memory in launched.lent.keys() & read for place in analysis.written):
            raise Unchecked(checks.TOO_LARGE)  # What it read is gone.
        self.changed: set[int] = set()  # the large ones with a page that is no longer as it was
        # The oracle may hold several float64 copies of what is fetched.
        self._room = config.current().queue_size // 64
        self._numbers = {at: np.zeros(0, np.int64) for at in launched.lent}
        self._pages = {at: np.zeros((0, PAGE), np.uint8) for at in launched.lent}
        self._masks: list[np.ndarray] = []
        self._last: list[np.ndarray] = []  # the memories of the latest trial
        self._has_faulted = False

    def prepare(self) -> list[np.ndarray]:
        """Chooses programs and fetches what they need. Returns what the GPU made of their results."""
        if _can_run_some(self._launched, self._analysis):
            self._choose_programs(math.prod(self._launched.grid))
        self._fetch_what_is_reached()
        places, start = self._analysis.written, self._memories(set())
        self._masks = [
            dtypes.bits(self._values(place, self._last)) != dtypes.bits(self._values(place, start))
            for place in places
        ]
        self._last, after = [], self._launched.after
        return self._masked([at.over(after) if at.memory in after else self._fetched(at) for at in places])

    @property
    def writes_nothing(self) -> bool:
        return not any(mask.any() for mask in self._masks)

    def _choose_programs(self, total: int) -> None:
        """The last, the first and others at random: as many as time and room allow."""
        others = np.random.default_rng(next(_checks)).choice(total - 2, min(total - 2, _MOST_PROGRAMS), False)
        order, count = np.concatenate([[total - 1, 0], others + 1]), _FIRST_PROGRAMS
        self._try(order[:count])  # compiles it
        wanted = count
        while (used := self._try(order[:wanted])) <= 1:
            count = wanted
            if used > 0.5 or count == len(order):
                break
            wanted = min(len(order), int(count * 0.9 / max(used, 1 / 16)))
        self.selection = None if count == total else _Some(order[:count])

    def _try(self, programs: np.ndarray) -> float:
        """The share of the room or the time that these take. After a fault, more would tell nothing."""
        self.selection, started = _Some(programs), time.monotonic()
        size = PAGE * sum(map(len, self._reached().values()))
        used = max(size / self._room, (time.monotonic() - started) / _SECONDS)
        return max(used, float(self._has_faulted))

    def _fetch_what_is_reached(self) -> None:
        for _ in range(_MOST_ROUNDS):
            reached = self._reached()
            if all(len(reached[at]) == len(self._numbers[at]) for at in reached):
                return
            if PAGE * sum(map(len, reached.values())) > 16 * self._room:
                break
            for at, numbers in reached.items():
                moment = (self._launched.lent_after if at in self.outputs else self._launched.lent)[at]
                self._numbers[at], (self._pages[at], is_same) = numbers, moment.pages(numbers)
                self.changed |= set() if is_same else {at}
        raise Unchecked(checks.TOO_LARGE)

    def _reached(self) -> dict[int, np.ndarray]:
        """The pages that were fetched, and those that a run touches."""
        self._last = self._memories({place.memory for place in self._analysis.written})
        try:
            self._launch(self._views(self._last), exact=False)
        except KernelFault:  # It counts only once nothing is missing.
            self._has_faulted = True
        found = {}
        for at in self._launched.lent:
            pieces = [
                np.arange(first, first + len(piece), PAGE) // PAGE for first, piece in touched(self._last[at])
            ]
            found[at] = np.unique(np.concatenate([self._numbers[at], *pieces]))
        return found

    def _memories(self, changing: set[int]) -> list[np.ndarray]:
        """An output starts as the inverse of the GPU's result, so that whatever is written stands out."""
        memories = []
        for at, held in enumerate(self._launched.before):
            if at in self._launched.lent:
                held = lazy_pages(-(-self._launched.lent[at].size // PAGE) * PAGE)
                held.reshape(-1, PAGE)[self._numbers[at]] = (
                    ~self._pages[at] if at in self.outputs else self._pages[at]
                )
            elif at in self.outputs:
                held = ~self._launched.after[at]
            memories.append(held.copy() if at in changing and at not in self._launched.lent else held)
        return memories

    def given(self, place: Place) -> np.ndarray:
        return self._fetched(place) if place.memory in self._pages else super().given(place)

    def _fetched(self, place: Place) -> np.ndarray:
        """A page to a row. Flat, the oracle would allow for a sum as long as all of them."""
        return self._pages[place.memory].view(dtypes.to_numpy(place.dtype))

    def _parts(self, place: Place, view: View, values: np.ndarray) -> Iterator[tuple[View, np.ndarray]]:
        """Of a large argument, each run of neighbouring pages."""
        if place.memory not in self._numbers:
            yield view, values
            return
        numbers, count = self._numbers[place.memory], PAGE // view.itemsize
        edges = np.flatnonzero(np.diff(numbers, prepend=-2, append=-2) != 1).tolist()
        for first, last in itertools.pairwise(edges):
            offset = int(numbers[first]) * count
            size = min((last - first) * count, view.buffer.nbytes // view.itemsize - offset)
            yield (
                replace(view, offset=offset, shape=(size,), strides=(1,)),
                values[first:last].reshape(-1)[:size],
            )

    def _results(
        self, memories: Sequence[np.ndarray], views: Mapping[Place, View], *, exact: bool
    ) -> list[np.ndarray]:
        results = []
        for place in self._analysis.written:
            values = self._values(place, memories)
            if exact and dtypes.is_float(place.dtype):
                values = np.zeros(values.shape)
                for view, part in self._parts(place, views[place], values):
                    part[...] = exact_values(view)
            results.append(values)
        return self._masked(results)

    def _values(self, place: Place, memories: Sequence[np.ndarray]) -> np.ndarray:
        if place.memory not in self._numbers:
            return place.over(memories)
        pages = memories[place.memory].reshape(-1, PAGE)[self._numbers[place.memory]]
        return pages.view(dtypes.to_numpy(place.dtype))

    def _masked(self, results: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [
            np.where(mask, each, np.zeros((), each.dtype))
            for mask, each in zip(self._masks, results, strict=True)
        ]
