"""What the study runs. A task is one campaign, or one kernel's tests of one shape."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from benchmarks.corpus.catalogue import Entry
from benchmarks.studies import Task
from gpuemu_core.model.options import Options

# (rtol, atol): torch.testing.assert_close's defaults, and what kernel tests commonly loosen allclose to.
FIXED = {
    "assert_close": {"float32": (1.3e-6, 1e-5), "float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5)},
    "allclose": {"float32": (1e-4, 1e-4), "float16": (1e-2, 1e-2), "bfloat16": (2e-2, 2e-2)},
}
# `shared` is a short blind campaign, whose cases are the same on any device. FIXED's parts repeat it.
PARTS = ("default", "shared", "one_shape", *FIXED)
USUAL_PARTS = {"emulated": PARTS[:3], "cuda": PARTS}
SHARED_CASES = 30


def tasks(
    entries: Sequence[Entry], parts: Sequence[str], seed: int, campaigns: int, control_cases: int
) -> Iterator[Task]:
    """Seed by seed, so that a run which is cut short has treated the kernels alike."""
    # These compile for every shape. They go first so as not to end last, and get one seed.
    slow = [entry for entry in entries if entry.framework != "torch"]
    usual = [entry for entry in entries if entry.framework == "torch"]
    if "default" in parts:
        yield from (("default", entry.name, seed) for entry in slow)
    yield from ((part, entry.name, seed) for entry in usual for part in parts if part != "default")
    if "default" in parts:
        each_round = Options.iterations * sum(not entry.fault for entry in usual)
        rounds = -(-control_cases // each_round) if each_round else 0
        for turn in range(max(rounds, campaigns)):
            due = (entry for entry in usual if turn < (campaigns if entry.fault else rounds))
            yield from (("default", entry.name, seed + turn) for entry in due)
