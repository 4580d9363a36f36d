"""What a run of the gate found. Shards are merged, and reports made, from its JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, get_args

import msgspec
from msgspec import Meta

from gpuemu_core.base.errors import EXIT_FAULT, EXIT_PASSED, EXIT_UNJUDGED, UsageError, one_line
from gpuemu_core.base.settings import Amount, Count, read_json, require_format
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.groups import Group, by_cause
from gpuemu_core.model.scope import Scope
from gpuemu_core.model.unreached import Unreached
from gpuemu_core.model.verdict import jsonable
from gpuemu_core.plugin.ci import GateFinding

FORMAT = 1
KIND = "gpuemu-ci"
MAX_FILE_BYTES = 256 << 20
# A failure of about this many elements is large enough to show a pattern and small enough to read.
TELLING_SIZE = 2000

# In the order in which a reader should meet them.
Status = Literal["fail", "error", "not_run", "inconclusive", "known_failure", "not_covered", "pass"]
STATUSES: tuple[Status, ...] = get_args(Status)
_UNJUDGED: tuple[Status, ...] = ("error", "not_run", "inconclusive")
LABELS: Mapping[str, str] = {status: status.replace("_", " ").upper() for status in STATUSES}
_COUNTED = {"fail": "failed", "error": "could not run", "pass": "passed", "known_failure": "known to fail"}
SKIPPED = "skipped: "  # begins the message of what the settings skip


class Span(TypedDict):
    least: Count
    most: Count
    distinct: Count


class Coverage(TypedDict):
    """How many judged cases had each dtype, layout and so on."""

    dtypes: dict[str, Count]
    layouts: dict[str, Count]
    values: dict[str, Count]
    configs: dict[str, Count]
    launched: dict[str, Count]
    sizes: dict[str, Span]
    distinct_shapes: Count
    shapes: list[str]


class Scores(TypedDict):
    """For each case, its size, and its largest error over its budget."""

    elements: list[Count]
    scores: list[Amount | Literal["inf"]]


class ErrorMap(TypedDict):
    seed: str
    where: str | None
    output: str
    shape: list[Count]
    rows: list[Annotated[str, Meta(pattern=r"\A[0-5]+\Z")]]


class _ShownOptions(TypedDict):
    seed: str
    iterations: Count
    strategy: str
    grad: bool


@dataclass(frozen=True)
class Entry:
    """One kernel or one gate. It holds summaries, never arrays, so that hundreds stay small."""

    id: str  # a kernel's target or a gate's name
    name: str
    status: Status = "not_run"
    message: str = ""
    is_gate: bool = False
    file: str = ""
    line: Count = 0
    reason: str = ""  # why it is marked as a known failure
    command: str = ""  # runs it alone
    seconds: Amount = 0.0
    header: Header | None = None
    passed: Count = 0
    failed: Count = 0
    inconclusive: Count = 0
    rejected: Count = 0
    replayed: Count = 0  # stored failures that were run again
    still_failing: Count = 0
    stopped: str | None = None
    pattern: str | None = None
    kinds: Mapping[str, Count] = field(default_factory=dict)
    groups: Sequence[Group] = ()  # its failures by their cause, worst first
    findings: Sequence[GateFinding] = ()
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()  # what was checked, where there is no `scope` to say it
    gaps: Sequence[str] = ()  # what was not covered
    coverage: Coverage | None = None
    scores: Mapping[str, Scores] = field(default_factory=dict)  # by dtype
    budget_used: Mapping[str, Scores] = field(default_factory=dict)  # likewise, as oracle/gauge.py has it
    error_map: ErrorMap | None = None
    scope: Scope | None = None
    unreached: Sequence[Unreached] = ()
    required: bool = True  # False if the settings skip it by name, or the project does not declare it

    @property
    def failures(self) -> list[CaseResult]:
        """The plainest of each cause, then the rest."""
        firsts = [group.cases[0] for group in self.groups]
        return [*firsts, *(case for group in self.groups for case in group.cases[1:])]

    @property
    def is_unchecked(self) -> bool:
        """Whether it keeps the run from passing, though it did not fail."""
        return self.status in _UNJUDGED or (self.status == "not_covered" and self.required)

    @property
    def urgency(self) -> tuple[bool, int]:
        return self.status != "fail" and not self.is_unchecked, STATUSES.index(self.status)

    @property
    def ok(self) -> bool:
        return self.status == "pass"

    @property
    def now_passes(self) -> bool:
        return self.ok and bool(self.reason) and not self.stopped

    def to_json(self) -> dict[str, Any]:
        nested = {
            "header": self.header and self.header.to_json(),
            "failures": [case.to_json() for case in self.failures],
            "groups": [group.to_json() for group in self.groups],
            "findings": [vars(finding) for finding in self.findings],
            "coverage": self.coverage or {},
            "unreached": [vars(each) for each in self.unreached],
            "scope": self.scope and vars(self.scope),
        }
        return dict(jsonable({**vars(self), **nested, "ok": self.ok, "now_passes": self.now_passes}))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Entry:
        """Raises ValueError and the like for damaged data, so that nothing is made from it."""
        data = {"scope": None, "unreached": [], "groups": None, "budget_used": {}, "notes": [], **data}
        known = {f.name: data[f.name] for f in fields(cls)}
        failures = [CaseResult.from_json(case) for case in data["failures"]]
        if data["groups"] is None:
            known["groups"] = by_cause(failures, TELLING_SIZE)
        else:
            known["groups"] = [Group.from_json(group, failures) for group in data["groups"]]
        known["coverage"] = data["coverage"] or None
        entry = msgspec.convert(msgspec.to_builtins(known), cls)
        if entry.header:
            msgspec.convert(entry.header.options, _ShownOptions)
        for part in (entry.scope, *entry.groups, *entry.failures):
            str(part)  # Not all of its parts have types of their own.
        return entry


@dataclass(frozen=True)
class Run:
    project: str
    entries: Sequence[Entry] = ()
    problems: Sequence[str] = ()  # each keeps the run from being a pass
    planned: Sequence[str] = ()  # the ids that the shards share between them
    shard: Sequence[Annotated[int, Meta(lt=10_000)]] = (1, 1)
    identity: Mapping[str, str] = field(default_factory=dict)  # equal between the parts of one run
    seed: str = ""
    strict: bool = False
    commit: str = ""
    created: str = ""
    seconds: Amount = 0.0
    versions: Mapping[str, str] = field(default_factory=dict)
    command: Literal["ci", "fuzz", "judge"] = "ci"  # Only `ci` speaks for a whole project.
    unsearched: Mapping[str, str] = field(default_factory=dict)  # places that may hold kernels, each with why

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(entry.status for entry in self.entries)
        return {status: counts[status] for status in STATUSES}

    @property
    def objections(self) -> list[str]:
        """Why this is not a pass, besides the entries that say so themselves."""
        found = list(self.problems)
        # A shard may have been dealt only gates; a whole run may not rest on them.
        counted = [entry for entry in self.entries if not entry.is_gate or self.shard[1] > 1]
        if not found and all(entry.status == "not_covered" for entry in counted):
            found.append("no kernel was checked" + "; use fewer shards" * (not self.entries))
        elif bare := [e.id for e in self.entries if e.status == "not_covered" and e.is_unchecked]:
            more = f" and {len(bare) - 1} more" * bool(bare[1:])
            found.append(
                f"{bare[0]}{more} could not be checked; mend that, or list it in [tool.gpuemu.ci.skip]"
            )
        if self.strict and self.counts["not_covered"]:
            found.append("something is not covered, which strict does not allow")
        return found

    @property
    def status(self) -> Literal["pass", "fail", "inconclusive"]:
        counts = self.counts
        if counts["fail"]:
            return "fail"
        checked = counts["pass"] + counts["known_failure"]
        doubtful = self.objections or not checked or any(entry.is_unchecked for entry in self.entries)
        return "inconclusive" if doubtful else "pass"

    @property
    def exit_status(self) -> int:
        return {"pass": EXIT_PASSED, "fail": EXIT_FAULT, "inconclusive": EXIT_UNJUDGED}[self.status]

    @property
    def verdict(self) -> str:
        part = f" (shard {self.shard[0]} of {self.shard[1]} only)" if self.shard[1] > 1 else ""
        return {"pass": "PASS", "fail": "FAIL", "inconclusive": "NOT A PASS"}[self.status] + part

    @property
    def tally(self) -> str:
        parts = [f"{n} {_COUNTED.get(s, s.replace('_', ' '))}" for s, n in self.counts.items() if n]
        return ", ".join(parts) or "nothing was checked"

    @property
    def by_urgency(self) -> list[Entry]:
        return sorted(self.entries, key=lambda entry: entry.urgency)

    def to_json(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "entries"}
        return {
            "format": FORMAT,
            "kind": KIND,
            "ok": self.status == "pass",
            "status": self.status,
            "counts": self.counts,
            "objections": self.objections,
            **jsonable(own),
            "kernels": [entry.to_json() for entry in self.entries if not entry.is_gate],
            "gates": [entry.to_json() for entry in self.entries if entry.is_gate],
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Run:
        data = {"command": "ci", "unsearched": {}, **data}
        known = {f.name: data[f.name] for f in fields(cls) if f.name != "entries"}
        run = msgspec.convert(known, cls)
        index, total = run.shard
        if not 1 <= index <= total:
            raise ValueError(f"there is no shard {index}/{total}")
        entries = []
        for entry in (*data["kernels"], *data["gates"]):
            # For a file that does not say.
            required = entry["id"] in run.planned and not entry["message"].startswith(SKIPPED)
            entries.append(Entry.from_json({"required": required, **entry}))
        return replace(run, entries=entries)


def read_run(path: Path) -> Run:
    data = read_json(path, MAX_FILE_BYTES)
    if not isinstance(data, dict) or data.get("kind") != KIND:
        raise UsageError(f"{path} is not the JSON of `gpuemu ci`")
    require_format(data, path, FORMAT)
    try:
        return Run.from_json(data)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {one_line(error)}") from None
