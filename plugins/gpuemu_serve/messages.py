"""Requests and replies as plain values, so that the handlers know nothing of the web framework."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpuemu_core.sdk.basics import UsageError

FORMAT = 1
JSON, BYTES = "application/json", "application/octet-stream"


class Refusal(Exception):
    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, dict(headers or {})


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


@dataclass(frozen=True)
class Reply:
    body: bytes
    media_type: str = JSON
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


def as_json(data: Mapping[str, Any], status: int = 200, headers: Mapping[str, str] | None = None) -> Reply:
    text = json.dumps({"format": FORMAT, **data}, allow_nan=False)
    return Reply(f"{text}\n".encode(), JSON, status, headers or {})


def refused(refusal: Refusal) -> Reply:
    return as_json({"ok": False, "error": str(refusal)[:1000]}, refusal.status, refusal.headers)
