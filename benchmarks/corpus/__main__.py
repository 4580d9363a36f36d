"""Run the study and regenerate the tables and plots of docs/evidence.md: python -m benchmarks.corpus

Finished tasks are kept, so an interrupted run resumes. With `--device cuda`, it rewrites gpu.json instead.
"""

from __future__ import annotations

import argparse
import hashlib
import multiprocessing
import os
import re
from pathlib import Path

from benchmarks.corpus import measure, plan, report
from benchmarks.corpus.catalogue import ENTRIES

ROOT = Path(__file__).parents[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["emulated", "cuda"], default="emulated")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument(
        "--rows", type=Path, help="where rows are kept; by default, a folder per state of the code"
    )
    trial = parser.add_argument_group("for experiments, which print the tables and change no file")
    trial.add_argument("--seed", type=int)
    trial.add_argument("--only", metavar="REGEX", help="kernels")
    trial.add_argument("--parts", nargs="+", choices=plan.PARTS)
    trial.add_argument("--most", type=int, metavar="N", help="cases per task")
    given = parser.parse_args()

    on_gpu = given.device == "cuda"
    setting = measure.Setting(plan.SEED if given.seed is None else given.seed, given.device)
    entries = [
        entry
        for entry in ENTRIES
        if not (on_gpu and entry.language == "tf") and re.search(given.only or "", entry.name)
    ]
    folder = given.rows or ROOT / ".gpuemu" / "corpus" / _state(setting, given.most)
    tasks = plan.tasks(
        entries, given.parts or (plan.PARTS[:1] if on_gpu else plan.PARTS), given.device, given.most
    )
    _run_all([task for task in tasks if not task.path(folder).exists()], setting, folder, given.jobs)
    if (given.seed, given.only, given.parts, given.most) != (None,) * 4:
        print(*report.tables(report.summarise(folder, setting), None).values(), sep="\n\n")
    else:
        report.publish(folder, setting)


def _run_all(tasks: list[plan.Task], setting: measure.Setting, folder: Path, jobs: int) -> None:
    if jobs == 1:
        return measure.work(tasks, setting, folder)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    # Not a pool: a CUDA error ruins its process, which must then end and leave the queue to the others.
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    slowest_first = sorted(
        tasks, key=lambda task: ("attention" not in task.kernel, task.entry.language == "triton")
    )
    for task in (*slowest_first, *[None] * jobs):
        queue.put(task)
    workers = [context.Process(target=measure.work_from, args=(queue, setting, folder)) for _ in range(jobs)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    if missing := [f"{task.part} {task.kernel}" for task in tasks if not task.path(folder).exists()]:
        raise SystemExit(f"these tasks did not finish: {', '.join(missing)}")


_SOURCES = (
    "gpuemu_*",
    "benchmarks/corpus",
    *(f"plugins/gpuemu_{name}" for name in ("device", "triton", "ptx", "cuda")),
)


def _state(setting: measure.Setting, most: int | None) -> str:
    digest = hashlib.sha256(repr((setting, most)).encode())
    for pattern in (f"{folder}/**/*.{kind}" for folder in _SOURCES for kind in ("py", "cu", "cpp", "h")):
        for path in sorted(ROOT.glob(pattern)):
            digest.update(path.read_bytes())
    return f"{setting.device}-{digest.hexdigest()[:12]}"


if __name__ == "__main__":
    main()
