"""Keeping a long campaign's results small: most of what one says, an earlier one has said too."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from gpuemu_core.model.cases import CaseResult

T = TypeVar("T")

_MOST_KNOWN = 4096
_SELDOM_REPEATED = ("shapes", "sizes")


class Sharing:
    def __init__(self) -> None:
        self._known: dict[str, Any] = {}

    def __call__(self, case: CaseResult) -> CaseResult:
        """An equal result, whose texts and tables are those of earlier ones where it can be."""
        parts = self._parts(case)
        parts["verdict"] = replace(case.verdict, **self._parts(case.verdict))
        for name in _SELDOM_REPEATED:
            parts[name] = {sys.intern(key): value for key, value in getattr(case, name).items()}
        return replace(case, **parts)

    def _parts(self, value: Any) -> dict[str, Any]:
        parts = {each.name: getattr(value, each.name) for each in fields(value)}
        return {
            name: self._shared(part)
            for name, part in parts.items()
            if isinstance(part, str | tuple | Mapping) and name not in _SELDOM_REPEATED
        }

    def _shared(self, part: T) -> T:
        if len(self._known) > _MOST_KNOWN:
            self._known.clear()
        known: T = self._known.setdefault(repr(part), part)
        return known
