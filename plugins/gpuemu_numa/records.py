"""An experiment's folder: its plan, and one record for each finished run."""

from __future__ import annotations

import os
import secrets
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from gpuemu_core.sdk.basics import (
    Amount,
    UsageError,
    inert_json,
    os_errors,
    parse_document,
    read_json,
    write_atomically,
)
from gpuemu_numa.latencies import Latencies
from gpuemu_numa.plan import NAMES, Experiment

FORMAT = 1
PLAN = "experiment.json"
T = TypeVar("T")


@dataclass(frozen=True)
class Evidence:
    seconds: Amount
    cpu_seconds: dict[int, Amount]  # the service's, by the node on which its threads were seen
    data_bytes: dict[int, int]  # resident, by node
    remote_share: Amount | None
    numastat: dict[str, int]  # differences, for the whole host
    counters: dict[str, Amount]
    gaps: tuple[str, ...]  # what could not be measured, and why


@dataclass(frozen=True)
class Run:
    round: int
    placement: str
    latencies: Latencies
    evidence: Evidence


def to_json(value: Any, **more: Any) -> str:
    return inert_json({"format": FORMAT, **asdict(value), **more}, indent=1, allow_nan=True) + "\n"


def create(experiment: Experiment, folder: Path | None) -> Path:
    if folder is None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        folder = Path(os.environ.get("GPUEMU_DIR") or ".gpuemu", "numa", name)
    with os_errors(f"cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise UsageError(f"{folder} is not empty; name a new folder with --out")
        write_atomically(folder / PLAN, to_json(experiment))
    return folder


def run_folder(folder: Path, number: int, placement: str) -> Path:
    return folder / "runs" / f"{number:04}-{placement}"


def save_run(folder: Path, run: Run) -> None:
    write_atomically(run_folder(folder, run.round, run.placement) / "run.json", to_json(run))


def load_experiment(folder: Path) -> Experiment:
    if not os.path.exists(folder / PLAN):
        raise UsageError(f"{folder} is not a saved experiment: it has no {PLAN}")
    experiment = _load(Experiment, folder / PLAN)
    if tuple(placement.name for placement in experiment.placements) != NAMES:
        raise UsageError(f"{folder / PLAN} is damaged: the placements must be {', '.join(NAMES)}")
    return experiment


def load_runs(folder: Path) -> list[Run]:
    return [_load(Run, path) for path in sorted(folder.glob("runs/*/run.json"))]


def _load(kind: type[T], path: Path) -> T:
    return parse_document(kind, read_json(path), path, FORMAT)
