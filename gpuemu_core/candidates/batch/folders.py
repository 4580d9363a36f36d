"""From the command line's files and folders to pairs of a problem and a candidate."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.files import os_errors
from gpuemu_core.base.text import LOG
from gpuemu_core.candidates.batch import kernelbench
from gpuemu_core.candidates.batch.entries import Entry, bad_input, prepare
from gpuemu_core.candidates.batch.sources import CANDIDATE, PROBLEM, is_candidate, read_source
from gpuemu_core.candidates.tasks import Settings

_PROBLEM_FILE = "problem.py"
_USAGE = "write: gpuemu judge PROBLEM CANDIDATE..."


@dataclass(frozen=True)
class Pair:
    problem: Path | None
    candidate: Path
    refusal: str = ""  # why it has no problem


def find_pairs(paths: Sequence[Path]) -> list[Pair]:
    """Never none."""
    if not paths:
        raise UsageError(f"nothing to judge; {_USAGE}, or give --jsonl")
    for path in paths:
        with os_errors(f"cannot read {path}"):
            path.stat()
    first, *candidates = paths
    if not candidates:
        return _in_tree(first)
    return _for_problems(first, candidates) if first.is_dir() else _for_problem(first, candidates)


def read_pairs(pairs: Iterable[Pair], settings: Settings) -> Iterator[Entry]:
    """Each file is read only when its turn comes."""
    read_problem = functools.lru_cache(maxsize=1)(functools.partial(read_source, wanted=PROBLEM))
    for index, pair in enumerate(pairs):
        labels = {"candidate": str(pair.candidate), "problem": pair.problem and str(pair.problem)}
        if pair.problem is None:
            yield Entry(index, labels, bad_input(pair.refusal))
        elif not os.access(
            pair.candidate, os.R_OK
        ):  # such as a link to nothing, which is no fault of its author
            yield Entry(index, labels, bad_input(f"cannot read {pair.candidate}"))
        else:
            problem = functools.partial(read_problem, pair.problem)
            candidate = functools.partial(read_source, pair.candidate, wanted=CANDIDATE)
            yield Entry(index, labels, prepare(problem, candidate, settings))


def _for_problem(problem: Path, arguments: Sequence[Path]) -> list[Pair]:
    place, own = kernelbench.place_of_problem(problem), problem.resolve()

    def belongs(path: Path) -> bool:
        sample = kernelbench.place_of_sample(path)
        return path.resolve() != own and (not sample or not place or sample.fits(place))

    found = []
    for argument in arguments:
        if argument.is_dir():
            found += _some(filter(belongs, _candidates_in(argument)), f"{argument} for {problem.name}")
        elif argument.resolve() != own:  # as *.py brings it in
            found.append(argument)
    return [Pair(problem, path) for path in found or [problem]]


def _for_problems(folder: Path, arguments: Sequence[Path]) -> list[Pair]:
    problems = kernelbench.Problems(folder)
    own = {path.resolve() for path in problems.paths}
    if not own or all(map(kernelbench.place_of_sample, problems.paths)):
        raise UsageError(f"{folder} holds no problems; {_USAGE}")

    def pair(candidate: Path) -> Pair:
        try:
            return Pair(problems.find(candidate), candidate)
        except UsageError as error:
            return Pair(None, candidate, str(error))

    pairs: list[Pair] = []
    for argument in arguments:
        if argument.is_dir():
            found = (path for each in _walk(argument) for path in _candidates_in(each))
            pairs += map(pair, _some((path for path in found if path.resolve() not in own), argument))
        else:
            pairs.append(pair(argument))
    if not any(each.problem for each in pairs):
        raise UsageError(f"{pairs[0].refusal}, nor one for any other candidate; {_USAGE}")
    return pairs


def _in_tree(top: Path) -> list[Pair]:
    if not top.is_dir():
        raise UsageError(f"no candidate is given; {_USAGE}")
    problems = [folder / _PROBLEM_FILE for folder in _walk(top) if (folder / _PROBLEM_FILE).exists()]
    if not problems:
        raise UsageError(f"there is no {_PROBLEM_FILE} in or below {top}; {_USAGE}")
    pairs = (Pair(each, path) for each in problems for path in _candidates_in(each.parent) if path != each)
    if found := list(pairs):
        return found
    raise UsageError(f"no {_PROBLEM_FILE} in {top} has a candidate beside it")


def _some(paths: Iterable[Path], where: object) -> list[Path]:
    if found := list(paths):
        return found
    raise UsageError(f"there is no candidate in {where}")


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) not in above:  # Links are followed, but not round a loop.
        yield folder
        for child in filter(Path.is_dir, _listed(folder)):
            yield from _walk(child, above | {real})


def _listed(folder: Path) -> list[Path]:
    """In the order in which people count: sample 2 before sample 10."""
    with os_errors(f"cannot read {folder}"):
        paths = [path for path in folder.iterdir() if not path.name.startswith((".", "__"))]
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda n: n[0].zfill(20), path.name), path))


def _candidates_in(folder: Path) -> list[Path]:
    files = (path for path in _listed(folder) if path.is_file() or not path.exists())
    return [path for path in files if path.suffix.lower() == ".py" or _is_answer(path)]


def _is_answer(path: Path) -> bool:
    if path.suffix.lower() not in (".md", ".txt") or kernelbench.is_prompt(path):
        return False
    try:
        return is_candidate(read_source(path, wanted=CANDIDATE))
    except UsageError as error:
        LOG.warning("left out: %a", str(error))
        return False
