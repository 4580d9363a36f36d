"""How KernelBench names its problems and the samples of a run."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from gpuemu_core.base.errors import UsageError

_SAMPLE = re.compile(r"level_(\d+)_problem_(\d+)_sample_(\d+)_kernel")
_LEVEL = re.compile(r"level_?(\d+)")
_NUMBER = re.compile(r"(\d+)_")


class Place(NamedTuple):
    level: int | None
    problem: int
    sample: int | None = None

    def fits(self, other: Place) -> bool:
        levels = (self.level, other.level)
        return self.problem == other.problem and (None in levels or self.level == other.level)


def place_of_sample(path: Path) -> Place | None:
    match = _SAMPLE.fullmatch(path.stem)
    return Place(int(match[1]), int(match[2]), int(match[3])) if match else None


def place_of_problem(path: Path) -> Place | None:
    match = _NUMBER.match(path.name)
    return Place(_level(path), int(match[1])) if match else None


def is_prompt(path: Path) -> bool:
    """A run keeps its prompts, each of which holds an example ModelNew."""
    return path.name.endswith("_prompt.txt")


class Problems:
    """Those in KernelBench's repository, in its KernelBench/, or in one folder such as a level's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        levels = [each for top in (folder, folder / "KernelBench") for each in top.glob("level*/*.py")]
        self.paths = sorted(filter(lambda path: _level(path) is not None, levels)) or sorted(
            folder.glob("*.py")
        )
        self._named: dict[str, list[Path]] = defaultdict(list)
        self._numbered: dict[int, list[tuple[Place, Path]]] = defaultdict(list)
        for path in self.paths:
            self._named[path.stem].append(path)
            if place := place_of_problem(path):
                self._numbered[place.problem].append((place, path))

    def find(self, candidate: Path) -> Path:
        if sample := place_of_sample(candidate):
            found = [path for place, path in self._numbered[sample.problem] if place.fits(sample)]
            what = f"problem {sample.problem} of level {sample.level}"
        else:
            named = self._named[candidate.stem]
            found = [path for path in named if _level(path) == _level(candidate)] or named
            what = f"problem named like {candidate.name}"
        if len(found) != 1:
            raise UsageError(f"{self._folder} has {'more than one' if found else 'no'} {what}")
        return found[0]


def _level(path: Path) -> int | None:
    match = _LEVEL.fullmatch(path.absolute().parent.name)
    return int(match[1]) if match else None
