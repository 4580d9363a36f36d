"""Running one task of the study, with nothing but the options that users have."""

from __future__ import annotations

import tempfile
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gpuemu
from benchmarks import studies
from benchmarks.corpus.catalogue import BY_NAME, Entry
from benchmarks.corpus.plan import FIXED, SHARED_CASES
from benchmarks.studies import Row
from gpuemu_core.inputs.plans import FIRST_SEED
from gpuemu_core.model.cases import CaseResult
from gpuemu_core.model.results import Result
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.store.failures import read_record

LETTERS = {"pass": ".", "fail": "F", "inconclusive": "?", "rejected": "r"}
# Each process would need 8 to 16 GB of a GPU for one. These are the fault that needs one, and its twin.
HUGE_STRIDES_ON_A_GPU = ("triton_row_sum_plain", "triton_row_sum_int32_offset")
# One batch of a small transformer. Rows span four blocks, and attention eight.
_TYPICAL = {"...": [8], "B": 8, "H": 1024, "M": 256, "N": 256, "K": 256, "D": 64, "V": 256, "W": 4}
_JAX_CASES_ON_A_GPU = 24  # There, each new shape takes seconds to compile.
_GROSS = 4  # times its budget: an error that another device's rounding cannot hide


def work(device: str, part: str, name: str, seed: int) -> Row:
    entry = BY_NAME[name]
    if part == "one_shape":
        return {rule: _fails_one_shape(entry, device, rule, seed) for rule in FIXED}
    options = {**entry.options(device), "seed": seed, **(_tolerances(part) if part in FIXED else {})}
    if part != "default":
        options |= {"strategy": "blind", "iterations": SHARED_CASES}
    if part != "default" or (device == "cuda" and name not in HUGE_STRIDES_ON_A_GPU):
        options["layouts"] = ["no_huge_stride"]
    if device == "cuda" and entry.framework == "jax":
        options["iterations"] = _JAX_CASES_ON_A_GPU
    keeps_failures = not entry.fault and part not in FIXED
    with tempfile.TemporaryDirectory() as scratch:
        store = studies.WORK / "false_alarms" / name if keeps_failures else Path(scratch)
        result = studies.campaign(entry.kernel(), entry.op(), store, **options)
    row = {
        "letters": "".join(LETTERS[case.status] for case in result.cases),
        "finding": _finding(result.failures),
        "alarms": [_alarm(case) for case in result.failures] if keeps_failures else [],
        "ruined": result.stopped is not None,
        "place": result.header.place,
        "versions": result.header.versions,
    }
    if part == "shared":
        row |= {"marks": [_mark(case) for case in result.cases], "sample": _sample(entry, result)}
    if result.device == "cuda" and name in HUGE_STRIDES_ON_A_GPU:
        row["ruined"] = True  # torch's allocator would keep those gigabytes.
    return row


def _tolerances(rule: str) -> dict[str, Any]:
    return {
        name: {dtype: pair[at] for dtype, pair in FIXED[rule].items()}
        for at, name in enumerate(("rtol", "atol"))
    }


def _fails_one_shape(entry: Entry, device: str, rule: str, seed: int) -> bool:
    op = entry.op()
    sizes = {name: _TYPICAL[name] for name in op.allowed_sizes(0)} | {"...": _TYPICAL["..."] * op.ranks[0]}
    for dtype in ("float32", "float16"):
        case = gpuemu.Case(op, sizes=sizes, dtype=dtype, seed=seed)
        try:
            gpuemu.assert_valid(entry.kernel(), case, **entry.options(device), **_tolerances(rule))
        except gpuemu.ValidationError as error:
            if error.verdict is not None and error.verdict.status == "fail":
                return True
    return False


def _finding(failures: Sequence[CaseResult]) -> str:
    """The commonest kind of failure, with the commonest cause if one was named."""
    counts = (Counter(filter(None, (getattr(f.verdict, key) for f in failures))) for key in ("kind", "cause"))
    return ", ".join(count.most_common(1)[0][0] for count in counts if count)


def _alarm(case: CaseResult) -> Row:
    """`gpuemu.Case(op, **recipe, inputs=scalars)` makes it again, on any machine."""
    recipe = read_record(Path(case.stored)).recipe if case.stored else None
    return {
        "kind": case.kind,
        "message": case.message,
        "recipe": recipe,
        "scalars": case.to_json()["scalars"],
    }


def _mark(case: CaseResult) -> str:
    """Enough to know the case again among its campaign's."""
    return f"{zlib.crc32(f'{case.seed} {case.arguments}'.encode()) >> 8:06x}"


def _sample(entry: Entry, result: Result) -> str | None:
    """The seed of a small case for the tests: one that a fault plainly fails, or that a control passes."""

    def is_plain(case: CaseResult) -> bool:
        if not entry.fault:
            return case.status == "pass"
        return case.kind not in (None, "crash") and (case.verdict.score or _GROSS) >= _GROSS

    cases = [case for case in result.cases if case.seed >= FIRST_SEED and is_plain(case)]
    cases.sort(key=lambda case: entry.op().elements(case.sizes))
    return format_seed(cases[len(cases) // 3].seed) if cases else None
