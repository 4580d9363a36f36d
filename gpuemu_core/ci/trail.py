"""Every result that a campaign's schedule has been given, so that a later turn can give it the same again."""

from __future__ import annotations

import base64
import json
import zlib
from dataclasses import dataclass, field
from typing import Any

from gpuemu_core.base.files import MAX_TEXT_BYTES
from gpuemu_core.model.cases import CaseResult

_WINDOW = 1 << 15  # zlib looks no further back


@dataclass
class Trail:
    """By step number. A case's coverage is long, and much like the first case's, against which it is compressed."""

    first: bytes = b""
    packed: dict[int, bytes] = field(default_factory=dict)

    def add(self, number: int, case: CaseResult) -> None:
        text = json.dumps(case.to_json()).encode()
        self.first = self.first or text[-_WINDOW:]
        packer = zlib.compressobj(zdict=self.first)
        self.packed[number] = packer.compress(text) + packer.flush()

    def __contains__(self, number: int) -> bool:
        return number in self.packed

    def __getitem__(self, number: int) -> CaseResult:
        try:
            text = zlib.decompressobj(zdict=self.first).decompress(self.packed[number], MAX_TEXT_BYTES)
        except zlib.error as error:
            raise ValueError(f"step {number} is damaged: {error}") from None
        return CaseResult.from_json(json.loads(text))

    def copy(self) -> Trail:
        return Trail(self.first, dict(self.packed))

    def to_json(self) -> dict[str, Any]:
        steps = {number: base64.b64encode(each).decode() for number, each in self.packed.items()}
        return {"first": self.first.decode(), "steps": steps}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Trail:
        steps = {int(number): base64.b64decode(each) for number, each in data["steps"].items()}
        return cls(data["first"].encode(), steps)
