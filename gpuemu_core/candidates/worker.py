"""A bench's warm process. It runs nobody's code: each task gets copies of it, which end with the task."""

from __future__ import annotations

import functools
import os
import resource
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec

from gpuemu_core.base.children import Ended, serve
from gpuemu_core.base.errors import BrokenReference, UsageError, one_line
from gpuemu_core.base.forks import Fork
from gpuemu_core.base.showing import attend, quietly
from gpuemu_core.base.workers import LONGEST_COMPILE, settle_in
from gpuemu_core.candidates.api import header_of
from gpuemu_core.candidates.examination import Examination
from gpuemu_core.candidates.explaining import inquire
from gpuemu_core.candidates.loading import load
from gpuemu_core.candidates.plans import Step
from gpuemu_core.candidates.problems import Problem
from gpuemu_core.candidates.remote import RemoteStage, move_into, options_of
from gpuemu_core.candidates.reports import Reporter
from gpuemu_core.candidates.sitting import Matching
from gpuemu_core.candidates.stage import LocalStage
from gpuemu_core.candidates.syllabus import Syllabus
from gpuemu_core.candidates.tasks import Report, Settled, Source, Task
from gpuemu_core.candidates.warming import warm_up
from gpuemu_core.infer.examples import own_outline
from gpuemu_core.model.cases import Header
from gpuemu_core.project.targets import portable
from gpuemu_core.store import failures
from gpuemu_core.store.failures import Record, Store

_PROBLEM_STEPS, _TASK_STEPS = 4, 40  # how long each may take, in a step's timeouts
_EXAMINER_MEMORY = 8 << 30
_PROBLEM_IS_READ = b""


def _handle(request: Mapping[str, Any], note: Callable[[Any], None]) -> Any:
    task = msgspec.convert(request["task"], Task)
    warm_up("triton" in task.candidate.text)
    attend(request.get("wish"))
    with tempfile.TemporaryDirectory(dir=request["scratch"], ignore_cleanup_errors=True) as scratch:
        examiner = Fork(functools.partial(_answer, task, request, scratch))
        seconds, memory, is_read = task.settings.timeout, max(task.settings.memory, _EXAMINER_MEMORY), False
        try:
            message = examiner.receive(_PROBLEM_STEPS * max(seconds, 5), memory)
            if is_read := message == _PROBLEM_IS_READ:
                message = examiner.receive(_TASK_STEPS * seconds + LONGEST_COMPILE, memory)
        except (Ended, MemoryError) as error:
            if not is_read:
                raise UsageError(f"the problem {task.problem.name} is at fault: {_ended(error)}") from None
            return msgspec.to_builtins(
                Report(verdict="unjudged", cause="error", reason=f"the reference failed: {_ended(error)}")
            )
        finally:
            examiner.close()
    reply = msgspec.json.decode(message)
    if "refused" in reply:
        raise UsageError(reply["refused"])
    return reply


def _ended(error: Exception) -> str:
    return f"its process {error}" if isinstance(error, Ended) else str(error)


def _answer(task: Task, request: Mapping[str, Any], scratch: str, pipe: Connection) -> None:
    started, store = time.monotonic(), Store(Path(request["store"]))
    stage = RemoteStage(task, scratch)
    try:
        if request.get("explain"):
            answer: Any = _explained(task, request["replay"], scratch, pipe)
        else:
            answer = _examined(task, stage, store, request.get("replay"), pipe)
    except Settled as settled:
        answer = settled.report
    except UsageError as error:
        at_fault = f"the problem {task.problem.name} is at fault: " * isinstance(error, BrokenReference)
        answer = {"refused": f"{at_fault}{error}"}
    except Exception as error:  # noqa: BLE001 - one candidate must not end a batch
        traceback.print_exc()
        answer = Report(verdict="unjudged", cause="error", reason=f"gpuemu failed: {one_line(error)}")
    finally:
        stage.close()
    if isinstance(answer, Report):
        memory = stage.peak + (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
        seconds, building = round(time.monotonic() - started, 2), round(stage.build_seconds, 2)
        answer = msgspec.structs.replace(answer, seconds=seconds, build_seconds=building, memory=memory)
    pipe.send_bytes(msgspec.json.encode(answer))


@quietly()
def _examined(task: Task, stage: RemoteStage, store: Store, replay: str | None, pipe: Connection) -> Any:
    problem, header = _read(task, pipe)
    options = options_of(task)
    examination = Examination(Syllabus(problem, options.seed), stage, options, needs_kernel=True)
    stage.load()
    reporter = Reporter(examination, header, task.candidate)
    if replay is None:
        return reporter.judgement(examination.conclude(), store).report
    record = failures.read_record(Path(replay))
    outcome = examination.sitting.run(*_stored_step(task, problem, examination, record))
    return {
        "header": header.to_json(),
        "case": replace(reporter.case_result(outcome), seed=record.case.seed).to_json(),
    }


@quietly()
def _explained(task: Task, replay: str, scratch: str, pipe: Connection) -> Any:
    """A trace is read beside the reference, so the candidate runs in this process. No verdict rests on it."""
    problem, header = _read(task, pipe)
    options, record = options_of(task), failures.read_record(Path(replay))
    move_into(scratch)
    stage = LocalStage(load(task), problem.adapter, "emulated", options)
    examination = Examination(Syllabus(problem, options.seed), stage, options, needs_kernel=True)
    if (
        found := inquire(examination.sitting, stage, *_stored_step(task, problem, examination, record))
    ) is None:
        return {}
    reporter, (first, shrunk, passing, traced) = Reporter(examination, header, task.candidate), found
    cases = [replace(reporter.case_result(each), seed=record.case.seed).to_json() for each in (first, shrunk)]
    return {"header": header.to_json(), "cases": cases, "passing": passing, "traced": traced}


def _read(task: Task, pipe: Connection) -> tuple[Problem, Header]:
    problem = Problem(task.problem)
    header = replace(
        header_of(task.candidate.name, task.problem.name, problem.adapter, "emulated", options_of(task)),
        target=_spelt(task.candidate, "ModelNew"),
        op_target=_spelt(task.problem, "Model") or "",
        source_hash=task.candidate.sha256,
    )
    own_outline(problem)
    pipe.send_bytes(_PROBLEM_IS_READ)
    return problem, header


def _stored_step(
    task: Task, problem: Problem, examination: Examination, record: Record
) -> tuple[Step, Mapping[str, Any]]:
    """With its inputs. The weights are matched as they were."""
    step = msgspec.convert(record.recipe["step"], Step)
    if step.sizes.keys() != problem.sizes.keys():
        raise UsageError(f"{task.problem.name} has changed since this failure was stored")
    examination.sitting.matching = msgspec.convert(record.recipe["matching"], Matching)
    return step, failures.with_prefix(failures.read_snapshot(record), failures.INPUT)


def _spelt(source: Source, name: str) -> str | None:
    return source.path and f"{portable(Path(source.path))}:{name}"


def main() -> None:
    settle_in()
    warnings.simplefilter("ignore")
    os.environ["OMP_NUM_THREADS"] = "1"  # A pool of threads does not survive a fork.
    serve(_handle)


if __name__ == "__main__":
    main()
