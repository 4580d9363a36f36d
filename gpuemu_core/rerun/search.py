"""Finding a way and values on which a saved call fails, and saying what a pass is worth if there are none."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from gpuemu_core.base.errors import UsageError, one_line
from gpuemu_core.base.showing import IMPORT, own_turn
from gpuemu_core.live.checks import Finding
from gpuemu_core.live.log_lines import clipped
from gpuemu_core.live.saved.names import source_of
from gpuemu_core.model import saved as data
from gpuemu_core.model.saved import Saved, Way
from gpuemu_core.model.verdict import Verdict, inconclusive
from gpuemu_core.project import targets
from gpuemu_core.rerun.draws import Draws
from gpuemu_core.rerun.running import Runner, Unusable, Values
from gpuemu_core.store.failures import Record, Store, read_snapshot

_ABOUT_VALUES = ("mismatch", "non_finite")


@dataclass(frozen=True)
class Tried:
    way: Way
    finding: Finding
    draw: int = 0
    values: Values = ()

    @property
    def status(self) -> str:
        return self.finding.verdict.status


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    note: str
    failure: Tried | None = None
    reran: bool = True
    has_changed: bool = False


def is_same_fault(one: str | None, other: str | None) -> bool:
    return one == other or {one, other} <= set(_ABOUT_VALUES)


class Search:
    def __init__(
        self,
        runner: Runner,
        record: Record,
        saved: Saved,
        trying: Callable[[int, int], None] = lambda way, draw: None,
    ) -> None:
        self._runner, self._record, self._saved, self._trying = runner, record, saved, trying
        self._draws = Draws(runner, saved, read_snapshot(record), record.case.seed)
        self._unusable: list[str] = []
        self._most_draws: int | None = None

    def outcome(self) -> Outcome:
        """Most faults show on the first values. A recording's turn should not wait for all the others."""
        if len(self._draws.numbers) > 1 and any(way.is_recording for way in self._saved.ways):
            self._most_draws = 1
            if (found := self._outcome()).failure is not None:
                return found
        self._most_draws, self._unusable = None, []
        return self._outcome()

    def show(self, way_number: int, draw: int) -> None:
        """One of the calls that `outcome` tries, for an audience. What comes of it is known already."""
        way = self._saved.ways[way_number]
        with own_turn(IMPORT):
            self._runner.builder.load(way)
        self._draws.prepare(way)
        if (values := self._draws.values(way, draw)) is not None:
            with contextlib.suppress(Unusable):
                self._runner.run(self._saved, way, values)

    def _outcome(self) -> Outcome:
        today = self._first_usable(is_recording=False)
        if today is not None and today.status == "fail":
            self._note(shown=(self._saved.ways.index(today.way), self._runner.device, today.draw))
            return self._reproduced(today, "")
        then = self._first_usable(is_recording=True)
        has_changed = today is not None and self._has_changed(today.way)
        if then is not None and then.status == "fail":
            if today is None:
                why = self._unusable[0] if self._unusable else "its own code has no name to load it by"
                return self._reproduced(then, f"; no fix can show in that, and {why}")
            again = self._runner.run(self._saved, today.way, then.values).verdict
            number, blind = self._saved.ways.index(today.way), self._saved.blind
            was_mended = has_changed and number not in blind and self._runs_what_ran(today.way, then.way)
            if again.ok and not was_mended and self._shown(today.way) is None:
                self._note(blind=sorted({*blind, number}))
            elif again.ok and today.status == "pass":
                note = (
                    f"This case now passes with {today.way.what}, on values that its recording still fails on"
                )
                return Outcome(again, note, has_changed=True)
            said = "passes" if again.ok else "is not shown to fail"
            why = f"; {today.way.what} {said}, so the fault came from something that only that process had"
            return self._reproduced(then, why + self._lacks(today.way))
        if (tried := today or then) is None:
            reason = "; ".join(self._unusable)
            return Outcome(inconclusive(reason), "The call could not be made again", reran=False)
        if tried.status != "pass":
            return Outcome(tried.finding.verdict, f"It is not known to be fixed: {self._ran(tried)}")
        if today is not None and self._is_shown_fixed(today):
            return Outcome(
                today.finding.verdict, f"This case now passes: {self._ran(today)}", has_changed=True
            )
        return self._not_reproduced(tried, has_changed)

    def _first_usable(self, *, is_recording: bool) -> Tried | None:
        first = None
        for way in self._saved.ways:
            try:
                if way.is_recording == is_recording:
                    tried = self._try(way)
                    if tried.status != "inconclusive":
                        return tried
                    first = first or tried
            except Unusable as reason:
                self._unusable.append(f"{way.what} cannot be run ({clipped(str(reason), 300)})")
        return first

    def _try(self, way: Way) -> Tried:
        """The first failure; or else a pass, on the values that failed before if there are any."""
        best = Tried(way, Finding(inconclusive("its reference takes none of the generated values")))
        shown = self._shown(way)
        try:
            self._runner.builder.load(way)
            self._draws.prepare(way)
        except Exception as error:
            raise Unusable(str(error) if isinstance(error, UsageError) else one_line(error)) from error
        for number in sorted(self._draws.numbers, key=lambda number: number != shown)[: self._most_draws]:
            if (values := self._draws.values(way, number)) is None:
                continue
            self._trying(self._saved.ways.index(way), number)
            tried = Tried(way, self._runner.run(self._saved, way, values), number, values)
            kind = tried.finding.verdict.kind
            if tried.status == "fail":
                # Indices that are made up can send a correct kernel anywhere.
                if is_same_fault(kind, self._record.case.kind) or not self._draws.guesses_integers:
                    return tried
                tried = replace(tried, finding=Finding(inconclusive(f"generated indices led to {kind}")))
            best = best if best.status == "pass" else tried
        return best

    def _reproduced(self, tried: Tried, more: str) -> Outcome:
        verdict = tried.finding.verdict
        word = (
            "Reproduced"
            if is_same_fault(verdict.kind, self._record.case.kind)
            else "Still fails, differently"
        )
        skipped = f"; {self._unusable[0]}" if self._unusable and not more else ""
        return Outcome(verdict, f"{word}: {self._ran(tried)}{more}{skipped}{self._untied(tried.way)}", tried)

    def _not_reproduced(self, tried: Tried, has_changed: bool) -> Outcome:
        header, why = self._record.header, "the replay may lack what the failure needed"
        if not self._draws.is_exact:
            why = "the failure was never shown on generated values, and GPUEMU_SNAPSHOTS would keep its own"
        if header.device != self._runner.device:
            why += f"; it failed on {header.place}"
        verdict = inconclusive(f"it passes here, but {why}{self._lacks(tried.way)}")
        return Outcome(verdict, f"Not reproduced: {self._ran(tried)}", has_changed=has_changed)

    def _ran(self, tried: Tried) -> str:
        named = [each.target for c in data.find(data.Compiled, tried.way) for each in _named_in(c)]
        extra = f" with today's {', '.join(dict.fromkeys(named))}" if named else ""
        return f"ran {tried.way.what}{extra}, on {self._draws.description}"

    def _lacks(self, way: Way) -> str:
        lacks = [each for compiled in data.find(data.Compiled, way) for each in compiled.lacks]
        return f"; the record lacks {', '.join(lacks)}, not being at the top level of a file" if lacks else ""

    def _untied(self, way: Way) -> str:
        """Such as a table that the kernel keeps and the reference works out."""
        traces = [each for each in self._saved.ways if each.is_recording and each.reference is not None]
        if self._draws.is_exact or self._saved.is_twin or not traces:
            return ""
        ours, theirs = (
            {x.index for x in data.find(data.Array, c)} for c in (traces[0].kernel, traces[0].reference)
        )
        names = [self._saved.inputs[at].name for at in sorted(ours - theirs)]
        return f"; only the kernel reads {', '.join(names[:3])}, so generated values may not suit it" * bool(
            names
        )

    def _is_shown_fixed(self, today: Tried) -> bool:
        if self._shown(today.way) == today.draw:
            return True
        is_as_it_was = self._draws.is_exact and self._record.header.device == self._runner.device
        has_recording = any(way.is_recording for way in self._saved.ways) and not self._saved.is_twin
        return (
            is_as_it_was and not has_recording and self._has_changed(today.way) and not self._lacks(today.way)
        )

    def _has_changed(self, way: Way) -> bool:
        """The files that it ran. Another version of a compiler proves nothing until a replay has failed."""
        recordings = [
            each for each in self._saved.ways if each.is_recording and any(data.find(data.Named, way))
        ]
        sources = {name: digest for each in (way, *recordings) for name, digest in each.sources.items()}
        return bool(_changed(sources))

    def _runs_what_ran(self, today: Way, then: Way) -> bool:
        """A patch from a file that is as it was, and is not even imported now, has not been mended."""
        loaded = {source_of(module) for module in list(sys.modules.values()) if _may_be_source(module, then)}
        return not self._lacks(today) and then.sources.keys() - _changed(then.sources) <= loaded

    def _shown(self, way: Way) -> int | None:
        shown = self._saved.shown
        return shown[2] if shown and shown[:2] == (self._saved.ways.index(way), self._runner.device) else None

    def _note(self, **findings: Any) -> None:
        """In the record, since they decide what a later pass is worth."""
        if (saved := msgspec.structs.replace(self._saved, **findings)) != self._saved:
            record = replace(self._record, call=data.to_text(saved))
            with contextlib.suppress(OSError):
                Store().save(record, read_snapshot(record), record.path)


def _named_in(compiled: data.Compiled) -> list[data.Named]:
    return list(data.find(data.Named, [compiled.options, compiled.lowerings, compiled.backend]))


def _changed(sources: Mapping[str, str]) -> set[str]:
    return {name for name, digest in sources.items() if targets.source_hash(f"{name}:") not in (None, digest)}


def _may_be_source(module: object, way: Way) -> bool:
    stem = str(getattr(module, "__dict__", {}).get("__file__")).rpartition("/")[2]
    return getattr(module, "__dict__", {}).get("__name__") in way.sources or any(
        name.endswith(stem) for name in way.sources
    )
