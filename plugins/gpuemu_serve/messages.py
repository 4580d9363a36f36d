"""A request as a handler gets it, whole and off the event loop, and the JSON that it replies with."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from starlette.responses import Response

from gpuemu_core.sdk.basics import UsageError

FORMAT = 1
JSON, BYTES = "application/json", "application/octet-stream"


@dataclass(frozen=True)
class Ask:
    query: Mapping[str, Sequence[str]] = field(default_factory=dict)
    body: bytes = b""

    def all(self, name: str) -> Sequence[str]:
        return self.query.get(name, ())

    def one(self, name: str) -> str | None:
        if len(values := self.all(name)) > 1:
            raise UsageError(f"{name} is given {len(values)} times")
        return values[0] if values else None

    def number(self, name: str, kind: type[int] | type[float]) -> Any:
        text = self.one(name)
        try:
            return None if text is None else kind(text)
        except ValueError:
            whole = "whole " * (kind is int)
            raise UsageError(f"{name} must be a {whole}number, not {text!r}") from None


def as_json(data: Mapping[str, Any], status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps({"format": FORMAT, **data}, allow_nan=False) + "\n", status, headers, JSON)


def refused(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return as_json({"ok": False, "error": message[:1000]}, status, headers)
