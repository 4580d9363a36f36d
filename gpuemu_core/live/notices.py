"""Saying what is watched, and at exit what that did not cover."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from gpuemu_core.live import exits, frameworks
from gpuemu_core.live.log import say
from gpuemu_core.live.names import listed
from gpuemu_core.live.tallies import NOT_YET, TALLIES, KernelStats, Tally

_KINDS = ("compiled graph", "Triton kernel", "jitted function", "known layer")
_NAMED = "named kernel"
# Seconds without a new kernel before they are counted; and before that is said again, four times longer each time.
_SETTLE, _FIRST_PAUSE = 5.0, 60.0
_LONGEST_COMPILE = 300.0
_MOST_LINES = 12
_EXITING = "the program exited first"


class _Census:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._found_at: float | None = None  # of the latest kernel that has not been announced
        self._said, self._quiet_until, self._pause = "", 0.0, _FIRST_PAUSE

    def note_found(self) -> None:
        self._found_at = time.monotonic()

    def tick(self) -> None:
        found_at, now = self._found_at, time.monotonic()
        if found_at is None or now < max(found_at + _SETTLE, self._quiet_until):
            return
        # A model's layers are found as it is traced, and its graph only once that has been compiled.
        if now > found_at + _LONGEST_COMPILE or not any(
            each.is_compiling() for each in frameworks.adapters()
        ):
            self.announce()

    def announce(self) -> None:
        if self._found_at is None:
            return
        self._found_at = None
        kinds = Counter(tally.kind or _NAMED for tally in _watched())
        order = dict.fromkeys([*_KINDS, *sorted(kinds.keys() - {_NAMED}), _NAMED])
        parts = [f"{kinds[kind]} {kind}" + "s" * (kinds[kind] > 1) for kind in order if kinds[kind]]
        text = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
        if text and text != self._said:
            # Whoever wrote a decorator knows that it is there.
            is_news = (exits.is_asked_for() or set(kinds) != {_NAMED}) and not exits.is_command()
            say(
                logging.WARNING if is_news else logging.INFO,
                f"{'now ' * bool(self._said)}watching {text}{_who()}",
            )
            self._said, self._quiet_until = text, time.monotonic() + self._pause
            self._pause *= 4


CENSUS = _Census()


def report_gaps() -> None:
    CENSUS.announce()
    tallies = _watched()
    lines = gap_lines(tallies)
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [
            f"and {len(lines) - _MOST_LINES} more such lines; gpuemu.stats() has the counts"
        ]
    level = logging.WARNING if _was_meant_to_check(tallies) else logging.INFO
    for line in lines:
        say(level, line + _who())


def gap_lines(tallies: Iterable[Tally]) -> list[str]:
    found: dict[tuple[int, str], list[str]] = defaultdict(list)
    for tally in tallies:
        for rank, heading, name in _gaps_of(tally):
            found[rank, heading].append(name)
    return [f"{heading}: {listed(names)}" for (_, heading), names in sorted(found.items())]


def _gaps_of(tally: Tally) -> Iterator[tuple[int, str, str]]:
    counts = tally.stats()
    if not (counts.calls or counts.checked or counts.inconclusive or counts.skipped or counts.pending):
        if not tally.was_called_before_fork:
            yield 4, "never called", tally.name
    elif not counts.checked:
        yield 0, f"never judged ({_main_reason(tally, counts)})", tally.name
    else:
        if not counts.real and not counts.failed:
            why = f" (real calls: {_main_reason(tally, counts)})" if counts.skipped else ""
            yield 3, f"passed only on generated inputs{why}", tally.name
        elif lasting := [reason for reason in counts.skipped if reason in tally.lasting_reasons]:
            yield 2, f"some calls never judged ({max(lasting, key=counts.skipped.__getitem__)})", tally.name
        for part, reason in tally.gaps().items():
            why = (
                _EXITING if reason == NOT_YET and ("exiting" in counts.skipped or counts.pending) else reason
            )
            yield 1, f"never judged in {tally.name} ({why})", part


def _main_reason(tally: Tally, counts: KernelStats) -> str:
    reasons = Counter({_EXITING if why == "exiting" else why: times for why, times in counts.skipped.items()})
    reasons[_EXITING] += counts.pending
    reasons[tally.last_doubt] += counts.inconclusive
    return max(+reasons, key=reasons.__getitem__, default="no call was sampled")


def _was_meant_to_check(tallies: Sequence[Tally]) -> bool:
    """Many processes load kernels and rightly call none: a server's supervisor, a data loader, a campaign."""
    if any(tally.stats() != KernelStats() for tally in tallies):
        return True
    if exits.has_workers() or exits.is_forked() or exits.is_command() or "pytest" in sys.modules:
        return False
    if any(tally.was_called_by_gpuemu for tally in tallies):
        return False
    return exits.is_asked_for() or any(tally.is_in_script for tally in tallies)


def _watched() -> list[Tally]:
    return [tally for tally in dict.fromkeys(list(TALLIES.values())) if tally.is_watched]


def _who() -> str:
    return f" (process {os.getpid()})" if exits.is_worker() else ""
