"""The failure store: one safetensors file per failure. docs/failures.md gives the format."""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from gpuemu_core.base.errors import UsageError, one_line
from gpuemu_core.base.files import project_root, sync_folder, write_atomically
from gpuemu_core.base.settings import require_format
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.layouts import Layout
from gpuemu_core.model.seeds import MAPPING_VERSION, format_seed
from gpuemu_core.model.verdict import Comparison, jsonable
from gpuemu_core.store import tensors

FORMAT = 1
SUFFIX = ".safetensors"
INPUT, OUTPUT, UPSTREAM_GRADIENT, COMPARED = "input.", "output.", "upstream.", "compared."
ARGUMENT = "argument."  # an input of the saved call that no tensor under INPUT holds whole
_HOLDING, _ABANDONED_SECONDS = ".ahead-", 24 * 3600
_KEY, _SAVED_KEY = "gpuemu", "gpuemu.call"


@dataclass(frozen=True)
class Record:
    """Everything about a failure but its arrays."""

    header: Header
    case: CaseResult
    recipe: Mapping[str, Any] = field(default_factory=dict)  # as Case takes it
    placements: Mapping[str, Layout] = field(default_factory=dict)
    origin: str = "fuzz"
    created: str = ""
    checksum: str = ""
    path: Path | None = None
    call: str | None = None  # A live call as `model.saved` writes it. It is parsed only to be run.


@dataclass(frozen=True)
class Listing:
    records: list[Record]  # newest first
    damaged: dict[Path, str]


class Store:
    def __init__(self, folder: Path | None = None) -> None:
        chosen = os.environ.get("GPUEMU_DIR", "").strip()
        self.root = (
            folder or (Path(chosen).expanduser() if chosen else project_root() / ".gpuemu")
        ).absolute()
        self.folder = self.root / "failures"
        self.holding: Path | None = None  # While this is set, a failure waits there for `release`.

    def path_for(self, header: Header, seed: int) -> Path:
        return self.folder / f"{format_seed(seed)}{_name_ending(header, bool(header.options.get('grad')))}"

    def save(self, record: Record, arrays: Mapping[str, np.ndarray], path: Path | None = None) -> Path:
        """Raises OSError, leaving the store as it was, if the file cannot be written."""
        document = {
            "format": FORMAT,
            "mapping": MAPPING_VERSION,
            "origin": record.origin,
            "created": record.created or datetime.datetime.now(datetime.UTC).isoformat(),
            "checksum": _checksum(arrays),
            "header": record.header.to_json(),
            "case": {**record.case.to_json(), "stored": None},
            "recipe": jsonable(record.recipe),
            "placements": {name: vars(layout) for name, layout in record.placements.items()},
        }
        path = path or self.path_for(record.header, record.case.seed)
        metadata = {_KEY: json.dumps(document, allow_nan=False)}
        metadata |= {_SAVED_KEY: record.call} if record.call else {}
        write_atomically(self.holding / path.name if self.holding else path, tensors.encode(arrays, metadata))
        return path

    def new_holding(self) -> Path:
        """A folder that no listing sees. Those of campaigns that were killed are removed."""
        with contextlib.suppress(OSError):
            for old in self.folder.glob(f"{_HOLDING}*"):
                if time.time() - old.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(old)
        return self.folder / f"{_HOLDING}{secrets.token_hex(8)}"

    def release(self, holding: Path, path: Path) -> None:
        (holding / path.name).replace(path)
        with contextlib.suppress(OSError):
            holding.rmdir()
            sync_folder(path.parent)

    def paths(self, seed: int | None = None) -> list[Path]:
        return sorted(self.folder.glob(f"{'0x' if seed is None else format_seed(seed)}*{SUFFIX}"))

    def listing(self, seed: int | None = None) -> Listing:
        records, damaged = [], {}
        for path in self.paths(seed):
            try:
                records.append(read_record(path))
            except UsageError as error:
                damaged[path] = str(error)
        return Listing(sorted(records, key=lambda record: record.created, reverse=True), damaged)


def is_named_for(header: Header, path: Path) -> bool:
    """Whether the file is a failure of this kernel, which its name tells even if it cannot be read."""
    return any(path.name.endswith(_name_ending(header, grad)) for grad in (False, True))


def _name_ending(header: Header, grad: bool) -> str:
    """A hash, so that no kernel's name ever becomes a path."""
    identity = json.dumps([header.target or header.kernel, header.op, grad])
    return f"-{hashlib.sha256(identity.encode()).hexdigest()[:10]}{SUFFIX}"


def read_record(path: Path) -> Record:
    metadata = tensors.read_metadata(path)
    if (text := metadata.get(_KEY)) is None:
        raise UsageError(f"{path} is not a gpuemu failure")
    try:
        document = json.loads(text)
        require_format(document, path, FORMAT)
        placements = msgspec.convert(document["placements"], dict[str, Layout])
        if any(min((0, *at.strides, at.offset, at.tail)) < 0 for at in placements.values()):
            raise ValueError("a stride or offset is negative")
        case = CaseResult.from_json({**document["case"], "stored": str(path)})
        header = Header.from_json(document["header"])
        texts = {name: str(document[name]) for name in ("origin", "created", "checksum")}
        recipe, call = dict(document["recipe"]), metadata.get(_SAVED_KEY)
        return Record(header, case, recipe, placements, path=path, call=call, **texts)
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {one_line(error)}") from None


def read_snapshot(record: Record) -> dict[str, np.ndarray]:
    assert record.path is not None
    arrays = tensors.read_arrays(record.path)
    if _checksum(arrays) != record.checksum:
        raise UsageError(f"{record.path} is damaged: its arrays do not match their checksum")
    return arrays


def without_call(path: Path) -> bytes:
    """The file as it may be sent elsewhere: a saved call is a model's code, and no other machine would run it."""
    content, metadata = path.read_bytes(), tensors.read_metadata(path)
    if metadata.pop(_SAVED_KEY, None) is None:
        return content
    return tensors.encode(tensors.decode(content, path), metadata)


def with_prefix(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): values for name, values in arrays.items() if name.startswith(prefix)}


def comparison_arrays(comparison: Comparison | None) -> dict[str, np.ndarray]:
    parts = ("actual", "expected", "budget") if comparison else ()
    return {COMPARED + part: getattr(comparison, part) for part in parts}


def stored_comparison(record: Record, arrays: Mapping[str, np.ndarray]) -> Comparison | None:
    parts = with_prefix(arrays, COMPARED)
    if parts.keys() != {"actual", "expected", "budget"} or len({part.shape for part in parts.values()}) > 1:
        return None
    return Comparison(record.case.verdict.output or "output", **parts)


def _checksum(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode() + b"\0" + arrays[name].tobytes())
    return digest.hexdigest()
