"""The calibration file: TOML, meant to be read in a review and edited by hand."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tomli_w
from msgspec import Meta

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.base.files import os_errors, read_toml, write_atomically
from gpuemu_core.base.settings import Amount, Count, parse_document

FORMAT = 1
DEFAULT_NAME = "gpuemu-calibration.toml"
RULES = ("normalised", "absolute")

_HEADING = """\
# Written by `gpuemu calibrate`. In each entry, `rule` says which number is in force:
#   normalised: the oracle's budget times `scale` (times `replay_scale` for the kernel run in float64)
#   absolute:   an error of at most `atol`
"""
_Scale = Annotated[float, Meta(gt=0, le=sys.float_info.max, description="a finite number above 0")]


def parse_rule(given: object) -> str:
    rule = str(given).strip().lower().replace("normalized", "normalised")
    if rule not in RULES:
        raise unknown("rule", given, RULES)
    return rule


@dataclass(frozen=True)
class Envelope:
    """The tolerance for one op in one dtype. The fields after `replay_scale` say where it came from."""

    op: str
    dtype: Annotated[str, dtypes.canonical]
    rule: Annotated[str, parse_rule]
    scale: _Scale
    atol: Amount
    replay_scale: _Scale = 1.0
    grad: bool = False
    signature: str = ""
    controls: tuple[str, ...] = ()
    device: str = ""
    quantile: Amount = 95.0
    margin: Amount = 1.5
    seed: str = ""
    fitted_cases: Count = 0
    fresh_cases: Count = 0
    false_alarms_normalised: Count = 0
    false_alarms_absolute: Count = 0

    @property
    def key(self) -> tuple[str, str, bool]:
        return self.op, self.dtype, self.grad

    @property
    def false_alarms(self) -> int:
        return self.false_alarms_absolute if self.rule == "absolute" else self.false_alarms_normalised


@dataclass(frozen=True)
class _Document:
    tolerance: Annotated[tuple[Envelope, ...], Meta(description="[[tolerance]] tables")] = ()


def read_calibration(path: Path) -> list[Envelope]:
    if "format" not in (data := read_toml(path)):
        raise UsageError(f"{path} is not a calibration file: it lacks `format = {FORMAT}`")
    found: dict[object, Envelope] = {}
    for envelope in parse_document(_Document, data, path, FORMAT).tolerance:
        if found.setdefault(envelope.key, envelope) is not envelope:
            raise UsageError(f"{path} has two tolerances for {envelope.op} in {envelope.dtype}; keep one")
    return list(found.values())


def update_calibration(path: Path, envelopes: Sequence[Envelope]) -> None:
    """Entries for other ops and dtypes stay."""
    merged = {each.key: each for each in (*(read_calibration(path) if path.exists() else ()), *envelopes)}
    document = {"format": FORMAT, "tolerance": [vars(merged[key]) for key in sorted(merged)]}
    with os_errors(f"cannot write {path}"):
        write_atomically(path, _HEADING + tomli_w.dumps(document))
