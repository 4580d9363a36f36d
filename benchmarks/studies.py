"""What the long studies share: campaigns as users run them, tasks that resume, and tables in a page."""

from __future__ import annotations

import argparse
import hashlib
import json
import multiprocessing
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from gpuemu_core.base.cores import sharing_cores
from gpuemu_core.base.files import write_atomically
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.fuzz.driver import drive
from gpuemu_core.model.cases import CaseResult
from gpuemu_core.model.op import Op
from gpuemu_core.model.options import Options
from gpuemu_core.model.results import Result
from gpuemu_core.store.failures import Store

ROOT = Path(__file__).parents[1]
WORK = ROOT / ".gpuemu" / "studies"
_PRODUCT = ("gpuemu_*", *(f"plugins/gpuemu_{name}" for name in ("device", "triton", "ptx", "cuda")))

Task = tuple[Any, ...]  # of strings and integers
Row = dict[str, Any]  # with "ruined" true if its process should be replaced


def campaign(
    kernel: Callable[..., Any], op: Op | str, store: Path, *, until_caught: bool = False, **options: Any
) -> Result:
    """What `gpuemu.fuzz` does on one core, with failures stored under `store`."""
    failures: list[CaseResult] = []
    return drive(
        Campaign(kernel, op, Options.parse(options), store=Store(store)),
        on_case=lambda case: failures.extend([case] * (case.status == "fail")),
        stop=lambda: "a case failed" if until_caught and failures else None,
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="", metavar="REGEX", help="only the kernels whose names match")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--minutes", type=float, help="stop after this long; the same command resumes")
    parser.add_argument("--journal", type=Path, help="default: one for each state of the code")
    parser.add_argument("--publish", action="store_true", help="rewrite the results and the page")


def journal_for(study: str, *labels: object) -> Path:
    """Rows are reused only while neither the product nor the study's folder has changed."""
    digest = hashlib.sha256()
    for folder in (*_PRODUCT, f"benchmarks/{study}"):
        for kind in ("py", "cu", "cpp", "h"):
            for path in sorted(ROOT.glob(f"{folder}/**/*.{kind}")):
                digest.update(path.read_bytes())
    return WORK / f"{'-'.join(map(str, (study, *labels, digest.hexdigest()[:12])))}.jsonl"


def read_journal(journal: Path) -> dict[Task, Row]:
    lines = journal.read_text().split("\n")[:-1] if journal.exists() else []  # The last may be cut short.
    return {tuple(task): row for task, row in map(json.loads, lines)}


def run(
    work: Callable[..., Row], tasks: Sequence[Task], journal: Path, jobs: int, minutes: float | None = None
) -> dict[Task, Row]:
    """The row of each task that is finished, now or earlier. One that kills its process is named and left."""
    done = read_journal(journal)
    write_atomically(journal, "".join(json.dumps(each) + "\n" for each in done.items()))
    waiting = deque(task for task in tasks if task not in done)
    deadline = None if minutes is None else time.monotonic() + 60 * minutes
    # Not a pool: a CUDA error ruins a process, which must then be replaced.
    context = multiprocessing.get_context("spawn")
    busy: dict[Any, tuple[Any, Task]] = {}

    def give(pipe: Any, process: Any) -> None:
        busy[pipe] = process, waiting.popleft()
        pipe.send(busy[pipe][1])

    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(work, theirs))
                with sharing_cores(jobs):
                    process.start()
                theirs.close()
                give(ours, process)
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                break
            for pipe in wait(list(busy), left):
                process, task = busy.pop(pipe)
                if (row := _received(pipe, task)) is not None:
                    done[task] = row
                    with journal.open("a") as file:
                        file.write(json.dumps([task, row]) + "\n")
                if waiting and row is not None and not row.get("ruined"):
                    give(pipe, process)
                else:
                    pipe.close()
                    process.join()
    finally:
        for process, _ in busy.values():
            process.kill()
            process.join()
    if unfinished := sum(task not in done for task in tasks):
        print(f"{unfinished} of {len(tasks)} tasks are unfinished; the same command resumes", file=sys.stderr)
    return {task: done[task] for task in tasks if task in done}


def _received(pipe: Any, task: Task) -> Row | None:
    try:
        row = pipe.recv()
    except (EOFError, ConnectionError):
        print(*task, "ended its process", file=sys.stderr, flush=True)
        return None
    print(*task, f"{row['seconds']} s", file=sys.stderr, flush=True)
    return row


def _serve(work: Callable[..., Row], pipe: Connection) -> None:
    while True:
        try:
            task = pipe.recv()
        except EOFError:
            return
        started = time.process_time()
        pipe.send({**work(*task), "seconds": round(time.process_time() - started, 1)})


def dumped(record: Mapping[str, Any]) -> str:
    """JSON with a line for each entry of each part, so that a change reads well in a diff."""

    def part(value: Any) -> str:
        if not isinstance(value, dict) or not value:
            return json.dumps(value)
        return "{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in value.items()) + "\n }"

    return "{\n" + ",\n".join(f" {json.dumps(key)}: {part(value)}" for key, value in record.items()) + "\n}\n"


def filled(page: str, blocks: Mapping[str, str]) -> str:
    """The page with each block between `<!-- its name -->` and `<!-- end -->`."""
    for name, text in blocks.items():
        before, opening, rest = page.partition(f"<!-- {name} -->\n")
        if not opening:
            raise ValueError(f"the page has no block {name!r}")
        page = f"{before}{opening}{text}\n{rest[rest.index('<!-- end -->') :]}"
    return page


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (heading, ["---"] * len(heading), *rows)
    return "\n".join(
        "| " + " | ".join(re.sub(r"\|", r"\\|", str(cell)) for cell in row) + " |" for row in lines
    )


def count(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,}" if whole else "–"


def share(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{1000 * part // whole / 10:.1f}% of {whole:,}" if whole else "–"


def spelt(seeds: Sequence[int]) -> str:
    is_run = len(seeds) > 2 and list(seeds) == list(range(seeds[0], seeds[-1] + 1))
    return f"{seeds[0]} to {seeds[-1]}" if is_run else ", ".join(map(str, seeds))
