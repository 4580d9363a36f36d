"""The report of `gpuemu judge`: a run in which each candidate is a kernel."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gpuemu_core.base.errors import EXIT_FAULT, EXIT_PASSED, UsageError
from gpuemu_core.base.files import project_root
from gpuemu_core.candidates.batch.entries import Answer
from gpuemu_core.candidates.batch.printers import TRUE_SIZE
from gpuemu_core.candidates.batch.runner import Batch, Ending
from gpuemu_core.candidates.tasks import Report, Settings
from gpuemu_core.ci.checking import INTERRUPTED
from gpuemu_core.ci.error_map import first_error_map
from gpuemu_core.ci.model import Entry, Status
from gpuemu_core.ci.outputs.delivery import Files
from gpuemu_core.ci.plan import digest
from gpuemu_core.ci.provenance import finished
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.groups import by_cause
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.project.targets import portable
from gpuemu_core.store.failures import read_record

_STATUSES: dict[int, Status] = {EXIT_PASSED: "pass", EXIT_FAULT: "fail"}


class CandidatesReport:
    """Made before the batch, which gives each answer to `keep`."""

    def __init__(self, path: Path | None, key: Path | None, batch: Batch) -> None:
        self._files, self._started, self._settings = Files(path, key), time.monotonic(), batch.settings
        if path and path.resolve() in [each.resolve() for each in (batch.output, batch.eval_results) if each]:
            raise UsageError(f"{path} is named for two outputs")
        self._answers: dict[int, Answer] = {}

    def keep(self, answer: Answer) -> None:
        self._answers[answer.index] = answer

    def write(self, ending: Ending) -> None:
        answers = [self._answers[index] for index in sorted(self._answers)]
        entries = [_entry(answer, self._settings) for answer in answers]
        entries += [
            Entry(str(path), path.name, message=f"not reached: {INTERRUPTED}") for path in ending.unanswered
        ]
        run = finished(
            project_root(),
            self._started,
            entries,
            problems=[INTERRUPTED] * ending.is_interrupted,
            planned=[entry.id for entry in entries],
            identity={"sources": digest([answer.hashes for answer in answers])},
            seed=format_seed(self._settings.seed),
            command="judge",
        )
        with self._files.written(run):
            pass


def _entry(answer: Answer, settings: Settings) -> Entry:
    """Only `correct` is a pass, whatever became of the cases of a cheat or of one that is unjudged."""
    report, labels = answer.report, answer.labels
    file = str(labels.get("candidate") or "")
    request = labels.get("id") if labels.get("id") is not None else labels.get("line")
    suffix = "" if request is None else f" (request {request})"
    entry = Entry(
        file + suffix,
        Path(file).name + suffix,
        _STATUSES.get(answer.status, "inconclusive"),
        f"{report.verdict}: {report.reason}",
        file=file,
        seconds=report.seconds,
    )
    if answer.hashes is None or not report.statuses:
        return entry
    header = Header(
        kernel=entry.name,
        op=Path(str(labels.get("problem"))).name,
        signature=f"SHA-256 {answer.hashes[0]}",
        framework="torch",
        device="emulated",
        device_name=settings.arch,
        options={
            "seed": format_seed(settings.seed),
            "iterations": sum(report.statuses.values()),
            "strategy": "judge",
            "grad": settings.grad,
            "precision": settings.precision,
        },
        source_hash=answer.hashes[1],
    )
    failures = list(_stored_failure(report))
    return replace(
        entry,
        header=header,
        passed=report.statuses.get("pass", 0),
        failed=report.statuses.get("fail", 0),
        inconclusive=report.statuses.get("inconclusive", 0),
        rejected=report.statuses.get("rejected", 0),
        kinds={str(case.kind): 1 for case in failures},
        groups=by_cause(failures),
        error_map=first_error_map(failures),
        notes=[
            *(report.feedback if entry.ok else ()),  # That of a failure quotes its source.
            f"Sizes judged: {'; '.join(report.sizes) or 'none'}",
            f"True size: {TRUE_SIZE[report.true_size]}",
            *["Gradients were not checked"] * (not settings.grad),
        ],
    )


def _stored_failure(report: Report) -> Iterator[CaseResult]:
    """The verdict stands without it, as when a resumed batch has lost its store."""
    with contextlib.suppress(UsageError):
        if report.stored and report.severity:
            path = Path(report.stored)
            yield replace(read_record(path).case, stored=portable(path))
