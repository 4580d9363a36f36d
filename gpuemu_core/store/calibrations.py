"""The calibration file: TOML, meant to be read in a review and edited by hand."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.base.files import read_toml, write_atomically

FORMAT = 1
DEFAULT_NAME = "gpuemu-calibration.toml"
RULES = ("normalised", "absolute")

_HEADING = """\
# Written by `gpuemu calibrate`. In each entry, `rule` says which number is in force:
#   normalised: the oracle's budget times `scale` (times `replay_scale` for the kernel run in float64)
#   absolute:   an error of at most `atol`
"""


@dataclass(frozen=True)
class Envelope:
    """The tolerance for one op in one dtype. The fields after `replay_scale` say where it came from."""

    op: str
    dtype: str
    rule: str
    scale: float
    atol: float
    replay_scale: float = 1.0
    grad: bool = False
    signature: str = ""
    controls: tuple[str, ...] = ()
    device: str = ""
    quantile: float = 95.0
    margin: float = 1.5
    seed: str = ""
    fitted_cases: int = 0
    fresh_cases: int = 0
    false_alarms_normalised: int = 0
    false_alarms_absolute: int = 0

    @property
    def key(self) -> tuple[str, str, bool]:
        return self.op, self.dtype, self.grad

    @property
    def false_alarms(self) -> int:
        return self.false_alarms_absolute if self.rule == "absolute" else self.false_alarms_normalised


def parse_rule(given: str) -> str:
    rule = given.strip().lower().replace("normalized", "normalised")
    if rule not in RULES:
        raise unknown("rule", given, RULES)
    return rule


def read_calibration(path: Path) -> list[Envelope]:
    document = read_toml(path)
    version, tables = document.get("format"), document.get("tolerance", [])
    if type(version) is not int or version < 1 or not isinstance(tables, list):
        raise UsageError(
            f"{path} is not a calibration file: it lacks `format = {FORMAT}` or [[tolerance]] tables"
        )
    if version > FORMAT:
        raise UsageError(f"{path} has format {version}, and this gpuemu reads up to {FORMAT}; upgrade gpuemu")
    for name in sorted(document.keys() - {"format", "tolerance"}):
        raise UsageError(f"{path}: {unknown('key', name, ['format', 'tolerance'])}")
    found: dict[object, Envelope] = {}
    for number, table in enumerate(tables, 1):
        try:
            envelope = _parse(table)
        except UsageError as error:
            raise UsageError(f"{path}, tolerance {number}: {error}") from None
        if found.setdefault(envelope.key, envelope) is not envelope:
            raise UsageError(f"{path} has two tolerances for {envelope.op} in {envelope.dtype}; keep one")
    return list(found.values())


def update_calibration(path: Path, envelopes: Sequence[Envelope]) -> None:
    """Entries for other ops and dtypes stay."""
    merged = {each.key: each for each in (*(read_calibration(path) if path.exists() else ()), *envelopes)}
    tables = [
        "[[tolerance]]\n" + "".join(f"{name} = {_toml(value)}\n" for name, value in vars(merged[key]).items())
        for key in sorted(merged)
    ]
    try:
        write_atomically(path, "\n".join([f"{_HEADING}format = {FORMAT}\n", *tables]))
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _parse(table: Any) -> Envelope:
    if not isinstance(table, dict):
        raise UsageError("it must be a [[tolerance]] table")
    known = {field.name: field for field in fields(Envelope)}
    for name in sorted(table.keys() - known.keys()):
        raise unknown("key", name, known)
    for name, field in known.items():
        if name not in table and field.default is MISSING:
            raise UsageError(f"{name} is missing")
    values = {name: _checked(name, str(known[name].type), value) for name, value in table.items()}
    if not values["scale"] or values.get("replay_scale") == 0:
        raise UsageError("a scale must be above 0")
    return Envelope(
        **{**values, "dtype": dtypes.canonical(table["dtype"]), "rule": parse_rule(table["rule"])}
    )


def _checked(name: str, kind: str, value: Any) -> Any:
    if kind in ("float", "int"):
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise UsageError(f"{name} must be a finite number that is not negative, not {value!r}")
        return value
    if kind == "bool" and not isinstance(value, bool):
        raise UsageError(f"{name} must be true or false, not {value!r}")
    if kind == "str" and not isinstance(value, str):
        raise UsageError(f"{name} must be text, not {value!r}")
    if kind.startswith("tuple"):
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise UsageError(f"{name} must be a list of names, not {value!r}")
        return tuple(value)
    return value
