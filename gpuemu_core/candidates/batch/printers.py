"""Answers on standard output: as text, as one JSON object, or as JSON Lines."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, get_args

from gpuemu_core.base.terminal import emit
from gpuemu_core.candidates.batch.entries import FORMAT, Answer
from gpuemu_core.candidates.tasks import Word

VERDICTS: tuple[Word, ...] = get_args(Word)
_VERDICT_WIDTH = max(map(len, VERDICTS))
_WIDEST_NAME = 64  # One longer name must not push every reason off the screen.
TRUE_SIZE = {
    "whole": "run whole",
    "sampled": "a sample of its blocks was run",
    "launched": "launched, but its values were not judged",
    "not run": "not run",
}


class Printer(Protocol):
    def show(self, answer: Answer) -> None: ...

    def finish(self, counts: Mapping[Word, int], is_interrupted: bool) -> None: ...


class Lines:
    def show(self, answer: Answer) -> None:
        print(answer.to_line(), flush=True)  # noqa: T201

    def finish(self, counts: Mapping[Word, int], is_interrupted: bool) -> None:
        pass


class Document:
    def __init__(self, total: int) -> None:
        self._total = total
        self._results: dict[int, dict[str, Any]] = {}

    def show(self, answer: Answer) -> None:
        self._results[answer.index] = answer.to_json()

    def finish(self, counts: Mapping[Word, int], is_interrupted: bool) -> None:
        results = [self._results[index] for index in sorted(self._results)]
        many = {"format": FORMAT, "results": results, "counts": counts, "interrupted": is_interrupted}
        emit("", results[0] if self._total == len(results) == 1 else many, as_json=True)


class Text:
    def __init__(self, candidates: Sequence[Path], verbose: bool) -> None:
        paths = [os.path.abspath(path) for path in candidates]
        common = os.path.commonpath([os.path.dirname(path) for path in paths])
        self._names = [os.path.relpath(path, common) for path in paths]
        self._width = max((len(name) for name in self._names if len(name) <= _WIDEST_NAME), default=0)
        self._verbose = verbose or len(paths) == 1
        self._early: dict[int, Answer] = {}
        self._due = 0

    def show(self, answer: Answer) -> None:
        self._early[answer.index] = answer
        while self._due in self._early:
            self._print(self._early.pop(self._due))
            self._due += 1

    def finish(self, counts: Mapping[Word, int], is_interrupted: bool) -> None:
        for index in sorted(self._early):
            self._print(self._early[index])
        total, tally = (
            len(self._names),
            ", ".join(f"{count} {word}" for word, count in counts.items() if count),
        )
        if is_interrupted:
            emit(
                f"interrupted after {sum(counts.values())} of {total}" + f": {tally}" * bool(tally), {}, False
            )
        elif total > 1:
            emit(f"{total} candidates: {tally}", {}, False)

    def _print(self, answer: Answer) -> None:
        report, name = answer.report, self._names[answer.index]
        replay = f"; replay with: {report.replay}" if report.replay else ""
        reason = f"[{report.severity}] {report.reason}" if report.severity else report.reason
        line = f"{report.verdict:<{_VERDICT_WIDTH}}  {name:<{self._width}}  {reason}{replay}"
        details = [each for each in report.feedback if each != report.reason]
        if report.sizes:
            details += [
                f"sizes judged: {'; '.join(report.sizes)}",
                f"true size: {TRUE_SIZE[report.true_size]}",
            ]
        # A candidate's own words must not start a line, where they could pass for a verdict.
        indented = [f"    {part}" for each in details for part in each.split("\n")] if self._verbose else []
        emit("\n".join([line.replace("\n", "\\n"), *indented]), {}, False)
