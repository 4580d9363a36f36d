"""Taking in a failure record from another machine.

A record made here says what to import and what command to paste. One that was sent must say neither,
because `gpuemu reproduce` and `gpuemu ci` act on the store.
"""

from __future__ import annotations

import datetime
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from gpuemu_core.sdk.basics import UsageError, dtypes, parse
from gpuemu_core.sdk.campaigns import MAX_NAME, Record, failures
from gpuemu_core.sdk.kernels import CaseResult, Header, Options, format_seed, parse_seed, resolve_op

ORIGIN = "collected"
_MAX_HEADER = 256 << 10
_SOURCE = "the record"
# Options that say what was checked. The rest, such as a calibration file, could name a path.
_KEPT_OPTIONS = ("grad", "precision", "atol", "rtol")


def receive(body: bytes) -> tuple[Record, dict[str, np.ndarray]]:
    if len(body) < 8 or int.from_bytes(body[:8], "little") > _MAX_HEADER:
        raise UsageError(f"{_SOURCE} is not a failure's file, or its header is over {_MAX_HEADER >> 10} KiB")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "record")
        path.write_bytes(body)
        try:
            record = failures.read_record(path)
            arrays = failures.read_snapshot(record)
        except (ValueError, OverflowError) as error:
            raise UsageError(str(error).replace(str(path), _SOURCE)) from None
    # A wrong type in the store would break `gpuemu failures` for every record beside it.
    parse(Header, msgspec.to_builtins(record.header), f"{_SOURCE} is damaged")
    parse(CaseResult, msgspec.to_builtins(record.case), f"{_SOURCE} is damaged")
    if record.case.status != "fail" or record.case.verdict.status != "fail":
        raise UsageError(f"{_SOURCE} is not of a failure")
    if not 0 < len(record.header.kernel) <= MAX_NAME:
        raise UsageError(f"the kernel's name must have 1 to {MAX_NAME} characters")
    return _disarmed(record), arrays


def _disarmed(record: Record) -> Record:
    header, case = record.header, record.case
    options = Options.parse({name: header.options.get(name) for name in _KEPT_OPTIONS})
    header = replace(header, target=None, op_target=_known_op(header), options=options.to_json())
    sizes = parse(
        dict[str, int | list[int]], record.recipe.get("sizes", case.sizes), f"{_SOURCE} is damaged: its sizes"
    )
    recipe = {
        "sizes": sizes,
        "dtype": dtypes.canonical(case.dtype),
        "seed": format_seed(parse_seed(record.recipe.get("seed", case.seed))),
    }
    if any(len(at.shape) != len(at.strides) or min((0, *at.shape)) < 0 for at in record.placements.values()):
        raise UsageError(f"{_SOURCE} is damaged: a placement's shape and strides do not fit")
    try:
        created = datetime.datetime.fromisoformat(record.created).isoformat()
    except ValueError:
        raise UsageError(f"{_SOURCE} is damaged: {record.created[:40]!r} is not a time") from None
    case = replace(case, stored=None, replay=None)
    return Record(header, case, recipe, record.placements, ORIGIN, created)


def _known_op(header: Header) -> str | None:
    """Only an op that is found by name alone, spelled afresh. None leaves the choice to the kernel."""
    if not header.op_target:
        return header.op_target
    try:
        return resolve_op(header.op_target).spelling
    except UsageError:
        return None
