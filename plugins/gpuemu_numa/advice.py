"""From comparisons to one recommendation, with the evidence for it."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from gpuemu_core.sdk.basics import EXIT_FAULT, EXIT_PASSED, EXIT_UNJUDGED
from gpuemu_numa.analysis import PAIRS, Comparison, Summary, compare, summarise
from gpuemu_numa.latencies import samples_needed
from gpuemu_numa.machine import Topology
from gpuemu_numa.plan import AS_IS, INTERLEAVED, LOCAL, NAMES, REMOTE, Experiment
from gpuemu_numa.ranges import format_list
from gpuemu_numa.records import Run
from gpuemu_numa.stats import MIN_ROUNDS, Change

Verdict = Literal["change_placement", "not_placement", "not_enough_data"]
Cause = Literal["remote_memory", "not_remote_memory", "unknown"]
Changes = Mapping[tuple[str, str], Mapping[str, Change]]

EXIT_STATUS = {"not_placement": EXIT_PASSED, "change_placement": EXIT_FAULT, "not_enough_data": EXIT_UNJUDGED}
_TAIL = ("p99", "p99.9")
# Binding should take the remote share from 0 to 1. Under half of that, the runs did not differ as planned.
_LEAST_CONTRAST = 0.5
# A process that uses less of one CPU than this under load is not the one that does the work.
_LEAST_BUSY = 0.002
# A fall in the remote share smaller than this is too little to explain a faster tail.
_LEAST_FALL = 0.05


@dataclass(frozen=True)
class Recommendation:
    verdict: Verdict
    summary: str
    evidence: tuple[str, ...] = ()
    cause: Cause = "unknown"
    placement: str | None = None
    command: str | None = None


@dataclass(frozen=True)
class Report:
    recommendation: Recommendation
    placements: tuple[Summary, ...] = ()
    comparisons: tuple[Comparison, ...] = ()
    notes: tuple[str, ...] = ()


def without_running(host: Topology) -> Report | None:
    """The answer, where this process has the memory of only one node and so nothing to compare."""
    memory = host.usable_memory()
    if len(host.nodes) == 1:
        said = "This host has one NUMA node, so placement is not your problem."
        if len(host.nodes[0].sockets) > 1:
            said = "This host shows one NUMA node, so there is no placement that Linux could change."
        return Report(Recommendation("not_placement", said), notes=host.notes)
    if len(memory) > 1:
        return None
    local = {cpu for node in memory for cpu in host.node(node).cpus}
    if strays := set(host.allowed_cpus) - local:
        said = (
            f"Not enough data: only the memory of node {format_list(memory)} may be used here, so placements "
            f"cannot be compared. CPUs {format_list(strays)} are allowed too, and it is remote to them."
        )
        return Report(Recommendation("not_enough_data", said), notes=host.notes)
    said = f"This process is confined to one NUMA node (node {memory[0]}), so placement is not your problem."
    return Report(Recommendation("not_placement", said), notes=host.notes)


def analyse(experiment: Experiment, runs: Sequence[Run]) -> Report:
    margin = experiment.settings.margin / 100
    summaries = {name: summarise(name, runs) for name in NAMES}
    comparisons = tuple(compare(name, against, runs, margin) for name, against in PAIRS)
    changes = {(each.placement, each.against): each.changes for each in comparisons}
    notes = [*experiment.host.notes, *sorted({gap for run in runs for gap in run.evidence.gaps})]
    if 0 < (fewest := min(each.fewest_samples for each in summaries.values())) < samples_needed("p99.9"):
        notes.append(f"p99.9 needs {samples_needed('p99.9')} samples in every run; the fewest was {fewest}.")
    advice = _recommend(experiment, summaries, changes, margin)
    return Report(advice, tuple(summaries.values()), comparisons, tuple(notes))


def percent(change: Change) -> str:
    ratio = change.ratio
    return f"{ratio.value - 1:+.1%} ({ratio.low - 1:+.1%} to {ratio.high - 1:+.1%})"


def _recommend(
    experiment: Experiment, summaries: Mapping[str, Summary], changes: Changes, margin: float
) -> Recommendation:
    if not all("p99" in changes[pair] for pair in PAIRS):
        return Recommendation("not_enough_data", f"Not enough data: {_why_no_p99(summaries)}.")
    doubt = _doubt(summaries)
    if best := _best(changes):
        cause, reasons = _attribute(best, summaries, changes, doubt)
        placement = next(each for each in experiment.placements if each.name == best)
        command = shlex.join([*placement.numactl(), *experiment.settings.command])
        gains = _tell(best, AS_IS, changes)
        return Recommendation(
            "change_placement", f"Use the {best} placement.", (*gains, *reasons), cause, best, command
        )
    evidence = (*_tell(LOCAL, AS_IS, changes), *_tell(INTERLEAVED, AS_IS, changes))
    if doubt:
        return Recommendation("not_enough_data", f"Not enough data: {doubt}.", evidence)
    # No correction for several tests here: the claim needs every one of them to hold.
    unsettled = [
        change
        for name in (LOCAL, REMOTE, INTERLEAVED)
        for key, change in changes[name, AS_IS].items()
        if key in _TAIL and _may_gain(key, change, margin)
    ]
    if unsettled:
        return Recommendation("not_enough_data", f"Not enough data: {_remedy(unsettled, margin)}.", evidence)
    cause, reasons = _attribute(None, summaries, changes, None)
    said = f"Placement is not your problem: none of those tried cuts p99 by as much as {margin:.0%}."
    return Recommendation("not_placement", said, (*evidence, *reasons), cause)


def _may_gain(key: str, change: Change, margin: float) -> bool:
    """p99 must rule a gain out. p99.9 is too noisy for that, and need only not point to one."""
    if key == "p99":
        return change.ratio.low <= 1 - margin
    return change.ratio.value <= 1 - margin and change.ratio.high < 1


def _best(changes: Changes) -> str | None:
    def helps(name: str, against: str) -> bool:
        findings = {change.finding for key, change in changes[name, against].items() if key in _TAIL}
        return "better" in findings and "worse" not in findings

    # Remote is a control. It is advised only if it beats local, as when a device sits by that memory.
    names = [name for name in (LOCAL, INTERLEAVED, REMOTE) if helps(name, AS_IS)]
    if REMOTE in names and not helps(REMOTE, LOCAL):
        names.remove(REMOTE)
    return min(
        names,
        key=lambda name: min(c.ratio.value for key, c in changes[name, AS_IS].items() if key in _TAIL),
        default=None,
    )


def _why_no_p99(summaries: Mapping[str, Summary]) -> str:
    if (rounds := min(each.runs for each in summaries.values())) < MIN_ROUNDS:
        return f"a comparison needs {MIN_ROUNDS} whole rounds, and {rounds} finished"
    if (fewest := min(each.fewest_samples for each in summaries.values())) < samples_needed("p99"):
        return (
            f"p99 needs {samples_needed('p99')} samples in every run, and one had {fewest}; run a longer load"
        )
    return "p99 is zero in some run; record latencies in a finer unit"


def _doubt(summaries: Mapping[str, Summary]) -> str | None:
    """Why equal latencies might mean only that the placements never reached the service."""
    local, remote = summaries[LOCAL], summaries[REMOTE]
    if max(each.busy_cpus or 0.0 for each in summaries.values()) < _LEAST_BUSY:
        return (
            "the command used almost no CPU time during the runs, so either they were too short to observe "
            "or the load was served by a process that the command did not start"
        )
    if local.remote_share is None or remote.remote_share is None:
        return "the service's pages could not be read, so nothing shows that the placements took effect"
    if remote.remote_share - local.remote_share < _LEAST_CONTRAST:
        return (
            f"the placements did not take effect: {local.remote_share:.0%} of the data was remote when bound "
            f"locally and {remote.remote_share:.0%} when bound remotely. The service may set its own policy, "
            "or map files that are already in the page cache"
        )
    return None


def _remedy(unsettled: Sequence[Change], margin: float) -> str:
    if (step := max(change.resolution for change in unsettled)) > margin / 2:
        return f"the latencies come in steps of {step:.0%} of the tail; record them with more digits"
    return (
        f"a gain of {margin:.0%} is neither shown nor ruled out; "
        f"rerun with --rounds {min(1000, 3 * unsettled[0].rounds)} or a longer load"
    )


def _tell(name: str, against: str, changes: Changes) -> Iterator[str]:
    told = [f"{key} {percent(change)}" for key, change in changes[name, against].items() if key in _TAIL]
    yield f"{name} against {against}: {', '.join(told)}."


def _attribute(
    best: str | None, summaries: Mapping[str, Summary], changes: Changes, doubt: str | None
) -> tuple[Cause, list[str]]:
    """Remote memory is the cause only if it hurts with the CPUs held fixed, and the cure removes some."""
    if doubt:
        return "unknown", [f"The cause is unknown, because {doubt}."]
    lines = list(_tell(REMOTE, LOCAL, changes))
    before, after = summaries[AS_IS], summaries[best or LOCAL]
    fell = None
    if before.remote_share is not None and after.remote_share is not None:
        fell = before.remote_share - after.remote_share >= _LEAST_FALL
        lines.append(
            f"Remote data: {before.remote_share:.0%} as it is, {after.remote_share:.0%} {after.placement}."
        )
    if before.remote_loads_per_request is not None and after.remote_loads_per_request is not None:
        # Loads that were counted outrank the guess that every page is read alike.
        fell = after.remote_loads_per_request < before.remote_loads_per_request * (1 - _LEAST_FALL)
        lines.append(
            f"Remote loads per request: {before.remote_loads_per_request:,.0f} as it is, "
            f"{after.remote_loads_per_request:,.0f} {after.placement}."
        )
    isolated = changes[REMOTE, LOCAL]
    hurts = any(change.finding == "worse" for key, change in isolated.items() if key in _TAIL)
    if best is None:
        if hurts:
            lines.append("Remote memory would slow this service, but binding it locally gains nothing.")
        return "not_remote_memory", lines
    if hurts and fell:
        return "remote_memory", [*lines, "Remote memory slows the tail, and this placement has less of it."]
    # Only a percentile that gained can clear remote memory of that gain.
    gained = [key for key in _TAIL if key in (own := changes[best, AS_IS]) and own[key].finding == "better"]
    harmless = all(key in isolated and isolated[key].finding in ("same", "better") for key in gained)
    if harmless or fell is False:
        other = "spreading memory traffic" if best == INTERLEAVED else "keeping the threads on one node"
        lines.append(f"The gain does not come from less remote memory; it may come from {other}.")
        if before.migrated_pages:
            lines.append(
                f"As it is, automatic balancing also moved {before.migrated_pages:,.0f} pages a run."
            )
        return "not_remote_memory", lines
    return "unknown", [*lines, "These runs do not settle whether remote memory is the cause."]
