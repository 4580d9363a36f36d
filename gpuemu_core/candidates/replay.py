"""Running a candidate again on a case that `gpuemu judge` stored."""

from __future__ import annotations

from pathlib import Path

from gpuemu_core.base.audience import Audience
from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.files import project_root
from gpuemu_core.candidates.batch.sources import CANDIDATE, PROBLEM, read_source
from gpuemu_core.candidates.bench import Bench
from gpuemu_core.candidates.tasks import Settings, Task
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.explanation import Inquiry
from gpuemu_core.model.options import Options
from gpuemu_core.store.failures import Record, Store


def run_again(record: Record, candidate: str | None, audience: Audience | None) -> tuple[Header, CaseResult]:
    task = _task(record, candidate)
    with Bench(Store(), audience=audience) as bench:
        return bench.replay(task, record)


def inquire_again(record: Record, candidate: str | None) -> Inquiry | None:
    task = _task(record, candidate)
    with Bench(Store()) as bench:
        return bench.inquire(task, record)


def _task(record: Record, candidate: str | None) -> Task:
    """`candidate` is another file to try. Raises UsageError if a source is not to be had: no record holds code."""
    header = record.header
    if not header.op_target or not (candidate or header.target):
        raise UsageError(f"{header.kernel} and its reference did not both come from files")
    options = Options.parse(header.options)
    settings = Settings(options.seed, options.grad, options.arch, options.precision, options.timeout)
    path = Path(candidate.removesuffix(":ModelNew")) if candidate else _path(str(header.target))
    return Task(
        read_source(_path(header.op_target), wanted=PROBLEM), read_source(path, wanted=CANDIDATE), settings
    )


def _path(target: str) -> Path:
    return project_root() / target.rpartition(":")[0]
