"""For a terminal or a CI log."""

from __future__ import annotations

from collections.abc import Iterator

from gpuemu_core.base.text import show, visible
from gpuemu_core.ci.model import LABELS, Entry, Run
from gpuemu_core.model import groups, unreached
from gpuemu_core.project.discovery import not_searched

_SHOWN_FINDINGS = 20
_INDENT = "    "


def log(line: str) -> None:
    show(visible(line), on_stderr=True)


def render(run: Run) -> str:
    lines = []
    for entry in reversed(run.by_urgency):  # The end of a log is what people see.
        lines.append(f"{LABELS[entry.status]:<6} {entry.id}  {entry.message}")
        lines += [_INDENT + line for line in details(entry)]
    lines += groups.next_steps([case for entry in run.entries for case in entry.failures], lines)
    lines += [not_searched(place, why) for place, why in run.unsearched.items()]
    lines += [f"problem: {objection}" for objection in run.objections]
    lines.append(f"{run.verdict}: {run.tally} in {run.seconds:.1f} s")
    return "\n".join(map(visible, lines))


def details(entry: Entry, *, every_case: bool = False) -> Iterator[str]:
    most = len(entry.groups) if every_case else groups.SHOWN_WHOLE
    if entry.status == "known_failure":
        yield f"reason: {entry.reason}"
        most, every_case = 1, False
    if entry.now_passes:
        yield now_passes(entry)
    yield from groups.described(entry.groups, most)
    for case in entry.failures[len(entry.groups) :] if every_case else ():
        yield from str(case).split("\n")
    if entry.pattern:
        yield f"Wrong only {entry.pattern}"
    for finding in entry.findings[:_SHOWN_FINDINGS]:
        place = ":".join(str(part) for part in (finding.file, finding.line) if part)
        yield ": ".join(filter(None, [place, finding.level, finding.message]))
    if (more := len(entry.findings) - _SHOWN_FINDINGS) > 0:
        yield f"... and {more} more"
    if entry.scope and not entry.failures:
        yield from str(entry.scope).splitlines()
        yield from unreached.described(entry.unreached)
    yield from (f"warning: {warning}" for warning in entry.warnings)
    # The usual limits of a campaign are for the report; these explain a missing verdict or replay.
    yield from (
        f"not covered: {gap}"
        for gap in entry.gaps
        if entry.status == "inconclusive" or "stored failures" in gap
    )
    if entry.command and not entry.failures and entry.status in ("fail", "error", "inconclusive"):
        yield f"run it alone with: {entry.command}"


def now_passes(entry: Entry) -> str:
    return f"now passes, so take it out of known_failures (its reason was: {entry.reason})"
