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
from gpuemu_core.oracle.compare import scores_of
from gpuemu_core.store.failures import read_record, read_snapshot, stored_comparison

MAX_ROWS, MAX_COLUMNS = 32, 128
_MAX_ELEMENTS = 1 << 23
# A cell is a digit: 0 not judged, 1 within budget, then one more past each of these multiples of the budget.
STEPS = (1.0, 10.0, 1000.0, float(np.finfo(np.float64).max))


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
    """Leading axes become rows. A cell shows its worst element, so that a single wrong one is never lost."""
    scores = scores_of(comparison)
    levels = np.where(np.isfinite(comparison.budget), 1 + np.searchsorted(STEPS, scores), 0)
    grid = levels.reshape(-1, scores.shape[-1] if scores.ndim else 1)
    for axis, most in enumerate((MAX_ROWS, MAX_COLUMNS)):
        cells = min(grid.shape[axis], most)
        grid = np.maximum.reduceat(grid, np.arange(cells) * grid.shape[axis] // cells, axis=axis)
    rows = ["".join(map(str, row)) for row in grid.tolist()]
    return {"output": comparison.name, "shape": list(scores.shape), "rows": rows}
