"""Where a failing output is wrong, as a small grid that travels in a run's JSON."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from gpuemu_core.base.errors import UsageError
from gpuemu_core.ci.model import ErrorMap
from gpuemu_core.model.cases import CaseResult
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.model.verdict import Comparison
from gpuemu_core.pictures.levels import NOT_FINITE, graded, gridded
from gpuemu_core.store.failures import read_record, read_snapshot, stored_comparison

MAX_ROWS, MAX_COLUMNS = 32, 128
_MAX_ELEMENTS = 1 << 23


def first_error_map(failures: Sequence[CaseResult]) -> ErrorMap | None:
    for case in failures:
        if case.stored and case.verdict.wrong and case.verdict.total <= _MAX_ELEMENTS:
            try:
                record = read_record(Path(case.stored))
                # A snapshot that was only replayed holds the output of an older kernel.
                if record.case.verdict.to_json()["worst"] != case.verdict.to_json()["worst"]:
                    continue
                comparison = stored_comparison(record, read_snapshot(record))
            except UsageError:
                continue
            if comparison is not None:
                origin = {"seed": format_seed(case.seed), "where": case.verdict.where}
                return cast(ErrorMap, origin | error_map(comparison))
    return None


def error_map(comparison: Comparison) -> dict[str, Any]:
    """Leading axes become rows."""
    found = graded(comparison)
    # In this format, an inexact integer shares the level of a NaN.
    levels = np.where(np.isinf(found.scores), NOT_FINITE, found.levels)
    levels = levels.reshape(-1, levels.shape[-1] if levels.ndim else 1)
    down, across = map(_cells, levels.shape, (MAX_ROWS, MAX_COLUMNS))
    rows = ["".join(map(str, row)) for row in gridded(levels, down[:, None], across).levels.tolist()]
    return {"output": comparison.name, "shape": list(found.levels.shape), "rows": rows}


def _cells(size: int, most: int) -> np.ndarray:
    return np.arange(size) * min(size, most) // size
