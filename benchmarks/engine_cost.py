"""What the engine `auto` adds to a campaign's time, with an empty cache and with a warm one.

    python -m benchmarks.engine_cost [--rounds 3] [TARGET ...]

Each campaign is a whole `gpuemu fuzz` process with default settings and one worker. Times are the least CPU time
over the rounds, children included. An empty cache holds nothing, so it includes building the PTX engine with g++.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TARGETS = (
    "examples/flash_attention.py:flash_attention",
    *(
        f"benchmarks.engine_cost_kernels:{name}"
        for name in ("silu", "softmax", "layernorm", "rmsnorm", "matmul")
    ),
)
LIMITS = {"empty": 2.0, "warm": 4 / 3}


def campaign(target: str, engine: str, cache: str) -> tuple[float, int]:
    """CPU seconds, and how many launches ran as compiled code."""
    name, _, op = target.partition("=")
    command = [
        sys.executable,
        "-m",
        "gpuemu",
        "fuzz",
        name,
        "--engine",
        engine,
        "--json",
        "--jobs=1",
        *["--op", op] * bool(op),
    ]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with tempfile.TemporaryDirectory() as store:
        settings = {
            "GPUEMU_DIR": store,
            "TRITON_CACHE_DIR": cache,
            "XDG_CACHE_HOME": cache,
            "OMP_NUM_THREADS": "1",
        }
        done = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(f"{target} did not pass on {engine}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    compiled = sum(counts.get("ptx", 0) for counts in json.loads(done.stdout)["engines"].values())
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, compiled


def measure(target: str, rounds: int) -> tuple[dict[tuple[str, str], float], int]:
    times: dict[tuple[str, str], float] = {}
    for _ in range(rounds):
        for engine in ("ttir", "auto"):
            with tempfile.TemporaryDirectory() as cache:
                for state in LIMITS:
                    seconds, compiled = campaign(target, engine, cache)
                    times[engine, state] = min(seconds, times.get((engine, state), seconds))
    return times, compiled


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=TARGETS, help="file.py:function or file.py:function=op")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    ratios: dict[str, list[float]] = {state: [] for state in LIMITS}
    print("| Kernel | Launches as PTX | Empty cache | Warm cache |\n|---|---|---|---|")
    for target in given.targets:
        times, compiled = measure(target, given.rounds)
        cells = []
        for state in LIMITS:
            ratios[state].append(times["auto", state] / times["ttir", state])
            cells.append(f"{ratios[state][-1]:.2f}× of {times['ttir', state]:.1f} s")
        print(
            f"| {target.partition(':')[2].partition('=')[0]} | {compiled} | {' | '.join(cells)} |", flush=True
        )
    print(
        f"| Geometric mean | | {' | '.join(f'{statistics.geometric_mean(each):.2f}×' for each in ratios.values())} |"
    )
    return int(any(max(ratios[state]) > limit for state, limit in LIMITS.items()))


if __name__ == "__main__":
    sys.exit(main())
