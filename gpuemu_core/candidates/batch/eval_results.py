"""KernelBench's eval_results.json."""

from __future__ import annotations

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.files import os_errors, write_atomically
from gpuemu_core.base.settings import read_json
from gpuemu_core.candidates.batch.entries import TRANSIENT, Answer
from gpuemu_core.candidates.batch.folders import Pair
from gpuemu_core.candidates.batch.kernelbench import Place, place_of_problem, place_of_sample

_MAX_BYTES = 1 << 30
_JUDGE = "gpuemu"


class EvalResults:
    """Refuses what it must as it is made, before any time has gone into judging."""

    def __init__(self, path: Path, pairs: Sequence[Pair]) -> None:
        self._path, self._places = path, _places(pairs)
        self._rows: dict[tuple[int, int | None], dict[str, Any]] = {}
        levels = {place.level for place in self._places.values()}
        if len(levels) > 1:
            raise UsageError(
                "--eval-results holds one level, since its keys have none; judge each level apart"
            )
        (self._level,) = levels
        self._earlier()
        with os_errors(f"cannot write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path.parent, os.W_OK):
            raise UsageError(f"cannot write {path}: its folder is read-only")

    def keep(self, answer: Answer) -> None:
        if (place := self._places.get(answer.index)) is None:
            return
        report = answer.report
        said = {"verdict": report.verdict, "reason": report.reason, "cause": report.cause}
        self._rows[place.problem, place.sample] = {
            "sample_id": place.sample,
            "compiled": report.verdict != "broken" and report.cause not in TRANSIENT,
            "correctness": report.verdict == "correct",
            "metadata": {"judge": _JUDGE, "level": place.level, **said, "replay": report.replay},
            "runtime": -1.0,
            "runtime_stats": {},
        }

    def write(self) -> None:
        if not self._rows:
            return
        document = defaultdict(list)
        for (problem, _), row in sorted((self._earlier() | self._rows).items()):
            document[str(problem)].append(row)
        with os_errors(f"cannot write {self._path}"):
            write_atomically(self._path, json.dumps(document, indent=4) + "\n")

    def _earlier(self) -> dict[tuple[int, int | None], dict[str, Any]]:
        """A file is only ever added to, and only if all of it is ours."""
        if not self._path.exists():
            return {}
        try:
            problems = read_json(self._path, _MAX_BYTES).items()
            rows = {(int(key), int(row["sample_id"])): row for key, samples in problems for row in samples}
            origins = {(row["metadata"]["judge"], row["metadata"]["level"]) for row in rows.values()}
            if origins <= {(_JUDGE, self._level)}:
                return dict(rows.items())
            held = "the results of another level"
        except (ValueError, TypeError, KeyError, AttributeError):
            held = "something that gpuemu did not write, such as a GPU's timings"
        raise UsageError(f"{self._path} holds {held}; give --eval-results another name")


def _places(pairs: Sequence[Pair]) -> dict[int, Place]:
    """By each pair's index. A candidate whose name has no sample number gets the lowest that is free."""
    taken: dict[Place, int] = {}
    for index, pair in sorted(enumerate(pairs), key=lambda each: not place_of_sample(each[1].candidate)):
        if pair.problem is None:
            continue
        place = place_of_sample(pair.candidate) or place_of_problem(pair.problem)
        if place is None:
            raise UsageError(f"--eval-results needs a problem's number, as in 19_ReLU.py, not {pair.problem}")
        if place.sample is None:
            samples = (Place(place.level, place.problem, number) for number in itertools.count())
            place = next(each for each in samples if each not in taken)
        if place in taken:
            both = f"{pairs[taken[place]].candidate} and {pair.candidate}"
            raise UsageError(f"--eval-results holds one run, but {both} are the same sample")
        taken[place] = index
    return {index: place for place, index in taken.items()}
