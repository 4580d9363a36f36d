"""The failure store as a server needs it: bounded, durable, and never replacing one failure by another."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from starlette.exceptions import HTTPException

from gpuemu_core.sdk.basics import sync_folder
from gpuemu_core.sdk.campaigns import SUFFIX, Record, Store, checksum
from gpuemu_core.sdk.kernels import format_seed

_ID = re.compile(r"0x[0-9a-f]{16}-[0-9a-f]{10,32}")


class Vault:
    def __init__(self, store: Store, capacity: int) -> None:
        self.store, self._capacity = store, capacity
        self._lock = threading.Lock()
        self.used = self._measure()

    def put(self, record: Record, arrays: Mapping[str, np.ndarray]) -> tuple[Record, bool]:
        """The record as stored, and whether it is new. Once this returns, it survives a power cut."""
        identity = [record.header.to_json(), record.case.to_json(), record.created, checksum(arrays)]
        text = json.dumps([*identity, record.recipe, repr(record.placements)], sort_keys=True)
        name = f"{format_seed(record.case.seed)}-{hashlib.sha256(text.encode()).hexdigest()[:32]}{SUFFIX}"
        path = self.store.folder / name
        record = replace(record, case=replace(record.case, replay=f"gpuemu reproduce {name}"), path=path)
        try:
            with self._lock:
                is_new = not path.exists()
                if is_new:
                    self._make_room(len(text) + sum(values.nbytes for values in arrays.values()))
                    self.used += self.store.save(record, arrays, path).stat().st_size
                for folder in (self.store.folder, self.store.root):
                    sync_folder(folder)
        except OSError as error:
            raise HTTPException(507, f"the failure could not be stored: {error.strerror}") from None
        return record, is_new

    def path_of(self, identifier: str) -> Path:
        identifier = identifier.removesuffix(SUFFIX)
        if _ID.fullmatch(identifier) and (path := self.store.folder / f"{identifier}{SUFFIX}").is_file():
            return path
        raise HTTPException(404, "no failure has that id; GET /v1/failures lists them")

    def _make_room(self, size: int) -> None:
        if self.used + size > self._capacity:
            self.used = self._measure()  # The operator may have cleared some out.
        if self.used + size > self._capacity:
            raise HTTPException(
                507,
                f"the failure could not be stored: the store is at its limit of {self._capacity:,} bytes; "
                "move failures out of it, or raise --max-store",
            )

    def _measure(self) -> int:
        total = 0
        for path in self.store.paths():
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
        return total
