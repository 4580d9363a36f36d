"""From a kernel's cases to its entry: the verdict, what was covered and what was not."""

from __future__ import annotations

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import NO_SCHEMA
from gpuemu_core.ci.checking import Progress
from gpuemu_core.ci.config import Known
from gpuemu_core.ci.error_map import first_error_map
from gpuemu_core.ci.model import TELLING_SIZE, Coverage, Entry, Scores, Status
from gpuemu_core.ci.plan import Task
from gpuemu_core.model import results
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.groups import Group, by_cause
from gpuemu_core.model.results import Result
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.project.targets import portable
from gpuemu_core.store.failures import is_named_for

MAX_FAILURES = 100
_MAX_SHAPES = 40
_MAX_SCORES = 100  # for each dtype; the worst are kept
_MAX_REASONS = 3


def summarise(task: Task, progress: Progress) -> Entry:
    entry = replace(task.entry, seconds=round(progress.seconds, 3), stopped=progress.stopped)
    gaps = [*entry.gaps, *_replay_gaps(task, progress)]
    if progress.header is None:
        status, message = _without_cases(task, progress, gaps)
        return replace(entry, status=status, message=message, gaps=[gap for gap in gaps if gap != message])
    header = progress.header
    result = progress.result(header)
    again = [case for case in progress.replayed if case.status == "fail"]
    groups = by_cause({case.seed: case for case in (*again, *result.failures)}.values(), TELLING_SIZE)
    failures = [case for group in groups for case in group.cases]
    # A case that was made to fill a gap has no version in its top bits, and only its snapshot holds it.
    seeds = {case.seed for case in result.failures if task.has_usual_options and case.seed >> 62}
    message = results.summary(result) if task.job else f"Stored failures only ({header.place})"
    if replayed := len(progress.replayed):
        message += f"; {len(again)} of {replayed} stored failures still fail"
    doubt = _doubt(task, progress)
    status = "pass" if result.ok else "inconclusive"
    if failures:
        status = "fail"
    elif doubt:
        status, message = doubt
    elif task.job is None:
        # A few old cases that pass say little about a kernel.
        status, message = "not_covered", f"{message}; it has no decorator, so it was not fuzzed"
    plotted = [*result.cases, *([] if task.job else progress.replayed)]
    is_gauged = all(
        case.verdict.budget_used is not None
        for case in plotted
        if case.verdict.score is not None and case.is_judged
    )
    entry = replace(
        entry,
        status=status,
        message=message,
        header=header,
        passed=result.passed,
        failed=result.failed,
        inconclusive=result.inconclusive,
        rejected=result.rejected,
        replayed=replayed,
        still_failing=len(again),
        pattern=result.pattern,
        kinds=dict(Counter(str(case.kind) for case in failures).most_common()),
        groups=_listed(groups, lambda case: _with_command(case, header, task, seeds)),
        warnings=[*result.warnings, *progress.warnings],
        gaps=[*_gaps(task, progress, result), *gaps],
        scope=result.scope if task.job else None,
        coverage=_coverage(result),
        unreached=result.unreached,
        scores=_scores(plotted, lambda verdict: verdict.score),
        budget_used=_scores(plotted, lambda verdict: verdict.budget_used) if is_gauged else {},
        error_map=first_error_map(failures),
    )
    return excused(entry, task.known, doubt[1] if doubt else _shortfall(task, progress, header))


def excused(entry: Entry, known: Known | None, unchecked: str) -> Entry:
    """A mark excuses failures of the kinds that it names, and never what is `unchecked` besides."""
    if known is None or entry.status != "fail":
        return entry
    if others := [kind for kind in entry.kinds if known.kinds and kind not in known.kinds]:
        why = f"it is known to fail with {', '.join(known.kinds)}, but not with {', '.join(others)}"
        return replace(entry, message=f"{entry.message}; {why}")
    if unchecked:
        message = f"{entry.message}; it is known to fail, but was not checked in full: {unchecked}"
        return replace(entry, status="inconclusive", message=message)
    return replace(entry, status="known_failure")


def _shortfall(task: Task, progress: Progress, header: Header) -> str:
    """Why a campaign would be no pass even without its failures."""
    mended = progress.if_mended(header)
    if task.known is None or task.job is None:
        return ""
    if not mended.ok:
        return mended.scope.shortfall or f"at least {mended.needed} cases must be judged"
    if not task.known.kinds and all(case.kind == "crash" for case in _judged(progress.result(header))):
        return 'no call returned; if that is what is known, give it kinds = ["crash"]'
    return ""


def _without_cases(task: Task, progress: Progress, gaps: Sequence[str]) -> tuple[Status, str]:
    if progress.error and NO_SCHEMA in progress.error and task.job:
        return "not_covered", progress.error
    return _doubt(task, progress) or ("not_covered", gaps[-1])


def _doubt(task: Task, progress: Progress) -> tuple[Status, str] | None:
    """What keeps a kernel from passing, besides its campaign's own result."""
    if progress.error:
        return "error", progress.error
    if progress.stuck_for:
        return "inconclusive", f"a case had run for {progress.stuck_for:.0f} s when {progress.stopped}"
    if progress.stopped and (progress.header is None or (task.job and not progress.cases)):
        return "not_run", f"not reached: {progress.stopped}"
    if progress.stopped and task.job and progress.untried_dtypes:
        return "not_run", f"{', '.join(progress.untried_dtypes)} was not reached: {progress.stopped}"
    if left := len(task.stored) - len(progress.replays):
        return "not_run", f"{left} stored failures were not reached: {progress.stopped}"
    unsettled = [
        f"{portable(Path(path))} is {case.status}: {case.message}"
        for path, case in progress.replays.items()
        if isinstance(case, CaseResult) and not case.is_judged
    ]
    if header := progress.header:
        unsettled += [problem for path, problem in task.damaged.items() if is_named_for(header, path)]
    if unsettled:
        advice = "delete the files of those that no longer apply"
        return (
            "inconclusive",
            f"{len(unsettled)} stored failures are not known to be fixed ({advice}): {unsettled[0]}",
        )
    return None


def _listed(groups: Sequence[Group], shown: Callable[[CaseResult], CaseResult]) -> list[Group]:
    """A case of every group, and as many more as there is room for."""
    room, listed = max(0, MAX_FAILURES - len(groups)), []
    for group in groups:
        listed.append(replace(group, cases=[shown(case) for case in group.cases[: 1 + room]]))
        room -= len(listed[-1].cases) - 1
    return listed


def _with_command(case: CaseResult, header: Header, task: Task, seeds: set[int]) -> CaseResult:
    """By seed, which works in any clone, unless only the snapshot holds what the failure needs."""
    stored = case.stored and portable(Path(case.stored))
    if case.seed in seeds:
        words = [format_seed(case.seed), "--kernel", header.target or header.kernel]
        words += ["--op", header.op_target] if header.op_target else []
    elif stored:
        words = [stored]
    else:
        return replace(case, replay=task.entry.command)
    return replace(case, replay=shlex.join(["gpuemu", "reproduce", *words]), stored=stored)


def _judged(result: Result) -> list[CaseResult]:
    return [case for case in result.cases if case.is_judged]


def _layouts(case: CaseResult) -> set[str]:
    return set(case.layouts.values()) or {"contiguous"}


def _coverage(result: Result) -> Coverage:
    """Of the cases that were judged: one that was rejected covers nothing."""
    cases = _judged(result)
    sizes = defaultdict(set)
    for case in cases:
        for name, size in case.sizes.items():
            sizes[name].add(size)
    shapes = sorted(
        {tuple(case.shapes.values()) for case in cases}, key=lambda s: (sum(map(math.prod, s)), s)
    )
    some = shapes[:: -math.ceil(len(shapes) / _MAX_SHAPES) or -1][::-1]

    def counted(labels: Iterable[str]) -> dict[str, int]:
        return dict(sorted(Counter(labels).items()))

    return {
        "dtypes": counted(case.dtype for case in cases),
        "layouts": counted(layout for case in cases for layout in _layouts(case)),
        "values": counted(family for case in cases for family in set(case.values.values())),
        "configs": counted(f"{name}: {text}" for case in cases for name, (text, _) in case.configs.items()),
        "launched": result.launched,
        "sizes": {name: {"least": min(s), "most": max(s), "distinct": len(s)} for name, s in sizes.items()},
        "distinct_shapes": len(shapes),
        "shapes": [" ".join(f"[{','.join(map(str, shape))}]" for shape in each) for each in some],
    }


def _scores(cases: Sequence[CaseResult], figure: Callable[[Verdict], float | None]) -> dict[str, Scores]:
    points = defaultdict(list)
    for case in cases:
        score = figure(case.verdict)
        # A failure whose values are within budget, such as a changed input, would be drawn as a pass.
        if score is not None and case.status == ("fail" if score > 1 else "pass"):
            points[case.dtype].append((score, case.verdict.total))
    found: dict[str, Scores] = {}
    for dtype, pairs in sorted(points.items()):
        worst = sorted(pairs, reverse=True)[:_MAX_SCORES]
        found[dtype] = {"elements": [total for _, total in worst], "scores": [_short(s) for s, _ in worst]}
    return found


def _short(score: float) -> float:
    rounded = float(f"{score:.3g}")
    return rounded if (rounded > 1) == (score > 1) else score


def _gaps(task: Task, progress: Progress, result: Result) -> Iterator[str]:
    header, judged = result.header, _judged(result)
    if header.device != "cuda":
        how = f"on the CPU, emulating {header.device_name}" if header.device == "emulated" else "on the CPU"
        yield f"a real GPU: it ran {how}"
    if task.job is None:
        return
    if not header.options["grad"]:
        yield "gradients"
    seen = {case.dtype for case in result.cases} | set(dtypes.DEFAULTS)
    if missing := sorted(seen - {case.dtype for case in judged}):
        yield f"dtypes with no judged case: {', '.join(missing)}"
    covered = set().union(*map(_layouts, judged))
    if missing := sorted(set().union(*map(_layouts, result.cases)) - covered):
        yield f"layouts with no judged case: {', '.join(missing)}"
    elif covered <= {"contiguous"}:
        yield "layouts other than contiguous"
    for status, reasons in results.unjudged(result.cases).items():
        yield from (f"{count} {status}: {why}" for why, count in list(reasons.items())[:_MAX_REASONS])
    left = int(header.options["iterations"]) - len(result.cases)
    if left > 0:
        yield f"{left} of the cases asked for: {progress.error or progress.stopped}"


def _replay_gaps(task: Task, progress: Progress) -> Iterator[str]:
    reasons = [why for why in progress.replays.values() if isinstance(why, str)]
    if progress.error and (left := len(task.stored) - len(progress.replays)):
        yield f"{left} stored failures were not replayed"
    if reasons:
        yield f"{len(reasons)} of {len(task.stored)} stored failures are of another op: {reasons[0]}"
