"""What a run of the gate found. Shards are merged, and reports made, from its JSON."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from gpuemu_core.base.errors import EXIT_FAULT, EXIT_PASSED, EXIT_UNJUDGED, UsageError, one_line
from gpuemu_core.base.files import read_text
from gpuemu_core.ci.layout import check_run
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.verdict import jsonable
from gpuemu_core.plugin.ci import GateFinding

FORMAT = 1
KIND = "gpuemu-ci"
MAX_FILE_BYTES = 256 << 20

# In the order in which a reader should meet them.
Status = Literal["fail", "error", "not_run", "inconclusive", "known_failure", "not_covered", "pass"]
STATUSES: tuple[Status, ...] = get_args(Status)
UNJUDGED: tuple[Status, ...] = ("error", "not_run", "inconclusive")
LABELS: Mapping[str, str] = {status: status.replace("_", " ").upper() for status in STATUSES}
_COUNTED = {"fail": "failed", "error": "could not run", "pass": "passed", "known_failure": "known to fail"}


@dataclass(frozen=True)
class Entry:
    """One kernel or one gate. It holds summaries, never arrays, so that hundreds stay small."""

    id: str  # a kernel's target or a gate's name
    name: str
    status: Status = "not_run"
    message: str = ""
    is_gate: bool = False
    file: str = ""
    line: int = 0
    reason: str = ""  # why it is marked as a known failure
    command: str = ""  # runs it alone
    seconds: float = 0.0
    header: Header | None = None
    passed: int = 0
    failed: int = 0
    inconclusive: int = 0
    rejected: int = 0
    replayed: int = 0  # stored failures that were run again
    still_failing: int = 0
    stopped: str | None = None
    pattern: str | None = None
    kinds: Mapping[str, int] = field(default_factory=dict)
    failures: Sequence[CaseResult] = ()  # the plainest first
    findings: Sequence[GateFinding] = ()
    warnings: Sequence[str] = ()
    gaps: Sequence[str] = ()  # what was not covered
    coverage: Mapping[str, Any] = field(default_factory=dict)
    # For each dtype, `elements` and `scores`: a case's size, and its largest error over its budget.
    scores: Mapping[str, Mapping[str, Sequence[Any]]] = field(default_factory=dict)
    error_map: Mapping[str, Any] | None = None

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
            "findings": [vars(finding) for finding in self.findings],
        }
        return dict(jsonable({**vars(self), **nested, "ok": self.ok, "now_passes": self.now_passes}))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Entry:
        known = {f.name: data[f.name] for f in fields(cls)}
        if data["status"] not in STATUSES:
            raise ValueError(f"unknown status {data['status']!r}")
        known["header"] = data["header"] and Header.from_json(data["header"])
        known["failures"] = [CaseResult.from_json(case) for case in data["failures"]]
        known["findings"] = [GateFinding(**finding) for finding in data["findings"]]
        return cls(**known)


@dataclass(frozen=True)
class Run:
    project: str
    entries: Sequence[Entry] = ()
    problems: Sequence[str] = ()  # each keeps the run from being a pass
    planned: Sequence[str] = ()  # the ids that the shards share between them
    shard: Sequence[int] = (1, 1)
    identity: Mapping[str, str] = field(default_factory=dict)  # equal between the parts of one run
    seed: str = ""
    strict: bool = False
    commit: str = ""
    created: str = ""
    seconds: float = 0.0
    versions: Mapping[str, str] = field(default_factory=dict)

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
        if self.strict and self.counts["not_covered"]:
            found.append("something is not covered, which strict does not allow")
        return found

    @property
    def status(self) -> Literal["pass", "fail", "inconclusive"]:
        counts = self.counts
        if counts["fail"]:
            return "fail"
        checked = counts["pass"] + counts["known_failure"]
        doubtful = self.objections or not checked or any(counts[status] for status in UNJUDGED)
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
        return sorted(self.entries, key=lambda entry: STATUSES.index(entry.status))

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
        known = {f.name: data[f.name] for f in fields(cls) if f.name != "entries"}
        known["entries"] = [Entry.from_json(entry) for entry in (*data["kernels"], *data["gates"])]
        index, total = known["shard"]
        if not 1 <= index <= total:
            raise ValueError(f"there is no shard {index}/{total}")
        return cls(**known)


def read_run(path: Path) -> Run:
    text = read_text(path, MAX_FILE_BYTES)
    try:
        data = json.loads(text)
        if not isinstance(data, dict) or data.get("kind") != KIND:
            raise UsageError(f"{path} is not the JSON of `gpuemu ci`")
        if data["format"] != FORMAT:
            raise UsageError(
                f"{path} has format {data['format']!r}; this gpuemu reads {FORMAT}, so upgrade it"
            )
        check_run(data)
        return Run.from_json(data)
    except UsageError as error:
        raise (error if str(path) in str(error) else UsageError(f"{path} is damaged: {error}")) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is truncated or damaged: {one_line(error)}") from None
