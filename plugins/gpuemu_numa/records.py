"""An experiment's folder: its plan, and one record for each finished run."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import secrets
import time
import types
import typing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.files import read_text, write_atomically
from gpuemu_numa.latencies import Latencies
from gpuemu_numa.plan import NAMES, Experiment

FORMAT = 1
PLAN = "experiment.json"
T = TypeVar("T")


@dataclass(frozen=True)
class Evidence:
    seconds: float
    cpu_seconds: dict[int, float]  # the service's, by the node on which its threads were seen
    data_bytes: dict[int, int]  # resident, by node
    remote_share: float | None
    numastat: dict[str, int]  # differences, for the whole host
    counters: dict[str, float]
    gaps: tuple[str, ...]  # what could not be measured, and why


@dataclass(frozen=True)
class Run:
    round: int
    placement: str
    latencies: Latencies
    evidence: Evidence


def to_json(value: Any, **more: Any) -> str:
    return json.dumps({"format": FORMAT, **asdict(value), **more}, indent=1) + "\n"


def create(experiment: Experiment, folder: Path | None) -> Path:
    if folder is None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        folder = Path(os.environ.get("GPUEMU_DIR") or ".gpuemu", "numa", name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise UsageError(f"{folder} is not empty; name a new folder with --out")
        write_atomically(folder / PLAN, to_json(experiment))
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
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
    text = read_text(path)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    version = data.pop("format", None) if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise UsageError(f"{path} has format {version}, and this gpuemu reads up to {FORMAT}; upgrade gpuemu")
    if version != FORMAT:
        raise UsageError(f"{path} is damaged: it has no format number")
    try:
        return typing.cast(T, _build(kind, data, "the file"))
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{path} is damaged: {error}") from None


def _build(kind: Any, value: Any, where: str) -> Any:
    """JSON data as the annotated type, or an error that names the field."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _build(parts[0], value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(_build(parts[0], item, where) for item in value)
    if origin is dict and isinstance(value, dict):
        return {parts[0](key): _build(parts[1], item, where) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        if stray := sorted(set(value) - set(hints)):
            raise ValueError(f"{where} has an unknown field {stray[0]!r}")
        return kind(**{name: _build(hints[name], item, repr(name)) for name, item in value.items()})
    if kind is float and type(value) in (int, float) and 0 <= value < math.inf:
        return float(value)
    if kind in (int, str, bool) and type(value) is kind and (kind is not str or "\0" not in value):
        return value
    raise ValueError(f"{where} cannot be {str(value)[:40]!r}")
