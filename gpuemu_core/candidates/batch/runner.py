"""`gpuemu judge`, from its arguments to its exit status."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuemu_core.base.errors import EXIT_INTERRUPTED, EXIT_PASSED, UsageError
from gpuemu_core.candidates.batch import printers
from gpuemu_core.candidates.batch.entries import BAD_INPUT, UNREADABLE, Answer, gravest
from gpuemu_core.candidates.batch.eval_results import EvalResults
from gpuemu_core.candidates.batch.executors import open_benches
from gpuemu_core.candidates.batch.folders import Pair, find_pairs, read_pairs
from gpuemu_core.candidates.batch.journal import open_journal, resumed
from gpuemu_core.candidates.batch.pool import Pool
from gpuemu_core.candidates.batch.requests import open_requests, read_requests
from gpuemu_core.candidates.tasks import Settings
from gpuemu_core.plugin.ci import ExecutorRequest
from gpuemu_core.store.failures import Store


@dataclass(frozen=True, kw_only=True)
class Batch:
    paths: Sequence[Path]
    jsonl: str | None
    settings: Settings
    jobs: int | None
    executor: str
    address: str | None
    output: Path | None
    resume: bool
    eval_results: Path | None
    as_json: bool
    verbose: bool

    def __post_init__(self) -> None:
        if self.jsonl is not None and self.paths:
            raise UsageError("with --jsonl, each line names its problem and candidate; give no other files")
        if self.jsonl is not None and self.eval_results:
            raise UsageError(
                "--eval-results takes its numbers from files' names, so it cannot go with --jsonl"
            )
        if self.resume and not self.output:
            raise UsageError("--resume needs --output FILE, which holds the earlier results")
        if self.output and self.eval_results and self.output.resolve() == self.eval_results.resolve():
            raise UsageError("--output and --eval-results need a file each")


@dataclass(frozen=True)
class Ending:
    status: int
    is_interrupted: bool
    unanswered: Sequence[Path]  # the candidates that an interrupt left


def run_batch(batch: Batch, keepers: Sequence[Callable[[Answer], None]] = ()) -> Ending:
    """Each of `keepers` is given every answer."""
    pairs: list[Pair] = []
    printer: printers.Printer
    if batch.jsonl is None:
        pairs = find_pairs(batch.paths)
        entries, paths = read_pairs(pairs, batch.settings), [pair.candidate for pair in pairs]
        printer = printers.Document(len(pairs)) if batch.as_json else printers.Text(paths, batch.verbose)
    else:
        entries, printer = read_requests(open_requests(batch.jsonl), batch.settings), printers.Lines()
    most = len(pairs) or sys.maxsize
    wanted = ExecutorRequest(batch.executor, Path.cwd(), Store().root, {}, batch.jobs, most, 0, batch.address)
    counts, status, stdout = dict.fromkeys(printers.VERDICTS, 0), EXIT_PASSED, sys.stdout
    unanswered = {index: pair.candidate for index, pair in enumerate(pairs)}
    with contextlib.ExitStack() as stack:
        keepers = list(keepers)
        if batch.eval_results:
            table = EvalResults(batch.eval_results, pairs)
            keepers.append(table.keep)
            stack.callback(table.write)
        if batch.output:
            journal = stack.enter_context(open_journal(batch.output, batch.resume))
            keepers.append(journal.keep)
            entries = resumed(entries, journal)
        pool = Pool(stack.enter_context(open_benches(wanted)))
        interrupts = stack.enter_context(_stopping_on_interrupt(pool))
        answers: Iterator[Answer] = stack.enter_context(contextlib.closing(pool.answers(entries)))
        if len({pair.problem for pair in pairs}) == 1:
            answers = _unless_refused(answers, pairs)
        for answer in answers:
            for keep in keepers:
                keep(answer)
            unanswered.pop(answer.index, None)
            counts[answer.report.verdict] += 1
            status = gravest(status, answer.status)
            with contextlib.redirect_stdout(stdout):  # An executor may have turned it away, to keep it clean.
                printer.show(answer)
    printer.finish(counts, bool(interrupts))
    return Ending(EXIT_INTERRUPTED if interrupts else status, bool(interrupts), list(unanswered.values()))


def _unless_refused(answers: Iterator[Answer], pairs: Sequence[Pair]) -> Iterator[Answer]:
    """A lone problem's fault is one error, and no verdict. So answers wait until one shows the problem sound."""
    held = []
    for answer in answers:
        held.append(answer)
        is_refused = answer.report.cause == BAD_INPUT and pairs[answer.index].candidate.exists()
        if is_refused or (len(pairs) == 1 and answer.report.cause in (BAD_INPUT, UNREADABLE)):
            raise UsageError(answer.report.reason)
        if answer.key:
            break
    yield from held
    yield from answers


@contextlib.contextmanager
def _stopping_on_interrupt(pool: Pool) -> Iterator[list[int]]:
    """As an exception, Ctrl-C could land between an answer and its file. A second one is an exception."""
    interrupts: list[int] = []
    before = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or before in (signal.SIG_IGN, None):
        yield interrupts
        return

    def stop(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, before)
        interrupts.append(number)
        pool.is_stopped = True

    signal.signal(signal.SIGINT, stop)
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, before)
