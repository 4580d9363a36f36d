"""`gpuemu failures`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from gpuemu_core.base.terminal import Json, emit
from gpuemu_core.model.cases import Header
from gpuemu_core.model.groups import Group, by_cause
from gpuemu_core.model.results import JSON_FORMAT
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.store.failures import Record, Store


def failures(as_json: Json = False) -> None:
    """List the stored failures by kernel and cause, worst first."""
    store = Store()
    listing = store.listing()
    groups, lines = _groups(listing.records), []
    for header, group in groups:
        lines.append(f"{header.kernel}  {group}")
        lines += [
            f"  {format_seed(case.seed)}  {case.verdict.severity}  {case.arguments}" for case in group.cases
        ]
    lines += [f"unreadable: {problem}" for problem in listing.damaged.values()]
    data = {
        "format": JSON_FORMAT,
        "failures": [
            {**r.header.to_json(), **r.case.to_json(), "created": r.created} for r in listing.records
        ],
        "groups": [{"kernel": h.kernel, "target": h.target, "op": h.op, **g.to_json()} for h, g in groups],
        "unreadable": [{"path": str(path), "message": problem} for path, problem in listing.damaged.items()],
    }
    emit("\n".join(lines) or f"No failures in {store.folder}", data, as_json)


def _groups(records: Sequence[Record]) -> list[tuple[Header, Group]]:
    kernels = defaultdict(list)
    for record in records:
        kernels[record.header.kernel, record.header.target, record.header.op].append(record)
    found = [(own[0].header, group) for own in kernels.values() for group in by_cause(r.case for r in own)]
    return sorted(found, key=lambda each: each[1].urgency)
