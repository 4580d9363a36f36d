"""What runs in either tree, as a script. It uses only what both have, except to give this one the release's cases.

side.py warm PLAN       each campaign once to warm up, and then timed on each set of cores
side.py fuzz SEEDS ...  `gpuemu fuzz ...` on those cases
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any


def deal_only(seeds: Sequence[int]) -> None:
    """The schedule is still told of every result and its coverage, but its choice of cases is not taken."""
    from gpuemu_core.fuzz import driver, schedule

    class Listed(schedule.Schedule):
        def __iter__(self) -> Iterator[Any]:
            for number, seed in enumerate(seeds):
                self.ahead.append(replace(self._step(number), seed=seed))
                yield from self._until(min(number // 2 + 1, schedule._MOST_AHEAD))
            yield from self._until(0)

        def record(self, step: Any, case: Any) -> bool:
            if case.seed != seeds[step.number]:
                raise RuntimeError(f"step {step.number} did not run the case that it was given")
            return super().record(step, case)

    driver.Schedule = Listed


def digest(op: str, seeds: Sequence[int]) -> str:
    """Of everything that these cases give a kernel: values, scalars, strides and the calls before."""
    import gpuemu

    total = hashlib.sha256()
    for seed in seeds:
        case = gpuemu.Case.from_seed(op, seed)
        total.update(repr((case.history, case.config, sorted(case.layouts.items()))).encode())
        for name, value in case.inputs.items():
            if name in case.shapes and value is not None:
                layout = case.layout(name, value.shape)
                total.update(repr((value.dtype, value.shape, layout.strides, layout.offset)).encode())
                total.update(value.tobytes())
            else:
                total.update(repr(value).encode())
    return total.hexdigest()


def warm(campaign: dict[str, Any], core_sets: Sequence[Sequence[int]]) -> dict[str, Any]:
    import gpuemu

    kernel, op, given = gpuemu.load(campaign["target"]), campaign["op"], campaign["seeds"]
    options = {"grad": campaign["grad"], "seed": campaign["seed"]}
    if given:
        deal_only(given)
        options["iterations"] = len(given)
    warnings.filterwarnings("error", "gpuemu: (jobs=|a case went wrong)")  # It would have used one core.
    seconds = []
    for cores in (core_sets[0], *core_sets):
        os.sched_setaffinity(0, cores)
        options |= {"jobs": "auto"} if len(cores) > 1 else {}
        started = time.perf_counter()
        result = gpuemu.fuzz(kernel, op, **options)
        seconds.append(time.perf_counter() - started)
    seeds = [case.seed for case in result.cases]
    return {
        "seconds": seconds[1:],
        "seeds": seeds,
        "statuses": [case.status for case in result.cases],
        "digest": digest(op, seeds),
        "tree": os.path.dirname(os.path.dirname(gpuemu.__file__)),
    }


def main() -> None:
    mode, given, *rest = sys.argv[1:]
    if mode == "warm":
        plan = json.loads(given)
        print(json.dumps([warm(campaign, plan["cores"]) for campaign in plan["campaigns"]]))
        return
    from gpuemu.cli import run

    deal_only(json.loads(given))
    sys.exit(run(["fuzz", *rest]))


if __name__ == "__main__":
    main()
