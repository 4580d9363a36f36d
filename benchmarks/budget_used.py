"""The report's "budget used": for the corpus's correct kernels, and for kernels that are degraded until they fail.

python -m benchmarks.budget_used [controls] [degraded]
"""

from __future__ import annotations

import functools
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from benchmarks.corpus.catalogue import ENTRIES
from gpuemu_core.base.dtypes import DEFAULTS
from gpuemu_core.base.terminal import aligned
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.fuzz.driver import drive
from gpuemu_core.model.options import Options
from gpuemu_core.model.results import Result
from gpuemu_core.store.failures import Store

SHARES = (0, 0.25, 0.5, 0.75, 0.95, 1.05, 3)  # of the least error at which a case stops passing
SMALL = {"iterations": 4, "strategy": "regular", "layouts": ["contiguous"]}


def campaign(kernel: Callable[..., Any], op: Any, *, gauges: bool = True, **options: Any) -> Result:
    with tempfile.TemporaryDirectory() as store:
        made = Campaign(kernel, op, Options.parse(options), store=Store(Path(store)))
        made.subject = replace(made.subject, gauges=gauges)
        return drive(made)


def controls() -> None:
    found, ratios = defaultdict(list), []
    for entry in (each for each in ENTRIES if not each.fault and each.language in ("triton", "torch")):
        options = {**entry.options("emulated"), "iterations": 24, "layouts": ["no_huge_stride"]}
        results, seconds = [], []
        for gauges in (False, False, True):  # The first compiles.
            started = time.process_time()
            results.append(campaign(entry.kernel(), entry.op(), gauges=gauges, **options))
            seconds.append(time.process_time() - started)
        plain, gauged = ([replace(c.verdict, details={}) for c in each.cases] for each in results[1:])
        assert plain == gauged, f"gauging changed a verdict of {entry.name}"
        ratios.append(seconds[2] / seconds[1])
        for case in results[2].cases:
            if case.verdict.budget_used is not None:
                found[case.dtype].append((case.verdict.score, case.verdict.budget_used))
    rows = [("dtype", "cases", "score: median", "99th", "largest", "used: median", "99th", "largest")]
    for dtype, pairs in sorted(found.items()):
        figures = np.quantile(pairs, (0.5, 0.99, 1), axis=0).T.flat
        rows.append((dtype, str(len(pairs)), *(f"{each:.3f}" for each in figures)))
    print("\n".join(aligned(rows)))
    print(f"{len(ratios)} kernels; CPU time: median {np.median(ratios):.2f}×, most {max(ratios):.2f}×")


@triton.jit
def _silu(x_ptr, y_ptr, size, error, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < size).to(tl.float32)
    y = x * tl.sigmoid(x)
    tl.store(y_ptr + at, y + error * y, at < size)


def scaled_silu(x: torch.Tensor, *, error: float) -> torch.Tensor:
    y = torch.empty_like(x)
    _silu[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), error, 256)
    return y


def _noisy(right: np.ndarray, error: float, like: np.ndarray) -> np.ndarray:
    return (right * (1 + error * np.random.default_rng(0).uniform(-1, 1, right.shape))).astype(like.dtype)


def noisy_softmax(x: np.ndarray, *, error: float) -> np.ndarray:
    weights = np.exp((wide := x.astype(np.float64)) - wide.max(-1, keepdims=True))
    return _noisy(weights / weights.sum(-1, keepdims=True), error, x)


def noisy_matmul(a: np.ndarray, b: np.ndarray, *, error: float) -> np.ndarray:
    return _noisy(a.astype(np.float64) @ b.astype(np.float64), error, a)


def _ladder(kernel: Callable[..., Any], op: str, **options: Any) -> list[str]:
    def run(error: float, gauges: bool) -> Result:
        return campaign(functools.partial(kernel, error=error), op, gauges=gauges, **SMALL, **options)

    passes, fails = 2.0**-24, 1.0
    while fails > 1.02 * passes:
        middle = (passes * fails) ** 0.5
        is_over = run(middle, False).passed < SMALL["iterations"]
        passes, fails = (passes, middle) if is_over else (middle, fails)
    used = (max(case.verdict.budget_used or 0 for case in run(share * fails, True).cases) for share in SHARES)
    return [f"{fails:.1e}", *(f"{each:.2f}" for each in used)]


def degraded() -> None:
    rows = [["kernel", "dtype", "limit", *(f"{share}×" for share in SHARES)]]
    for kernel, op, framework, dims in (
        (scaled_silu, "silu", "torch", ["H=256"]),
        (noisy_softmax, "softmax", "numpy", ["H=256"]),
        (noisy_matmul, "matmul", "numpy", ["M=32", "N=32", "K=64"]),
    ):
        for dtype in DEFAULTS:
            rows.append(
                [kernel.__name__, dtype, *_ladder(kernel, op, framework=framework, dtypes=[dtype], dims=dims)]
            )
    print("\n".join(aligned(rows)))


if __name__ == "__main__":
    for part in sys.argv[1:] or ("controls", "degraded"):
        {"controls": controls, "degraded": degraded}[part]()
