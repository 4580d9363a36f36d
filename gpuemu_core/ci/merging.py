"""Joining the shards of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gpuemu_core.base.errors import UsageError
from gpuemu_core.ci.model import Entry, Run, read_run

_DIFFERENCES = {"gpuemu": "another gpuemu", "sources": "other sources", "options": "other kernels or options"}
_LISTED = 10


def merge(paths: Sequence[Path]) -> Run:
    """A shard that is missing, unreadable or from another run keeps the result from being a pass."""
    runs, problems = {}, []
    for path in _files(paths):
        try:
            runs[path] = read_run(path)
        except UsageError as error:
            problems.append(str(error))
    if not runs:
        raise UsageError(problems[0] if problems else f"no JSON file in {', '.join(map(str, paths))}")

    usual = Counter(map(_key, runs.values())).most_common(1)[0][0]
    parts = [run for run in runs.values() if _key(run) == usual]
    first, total = parts[0], parts[0].shard[1]
    problems += [
        f"{path} was left out, being from another run: it has {_difference(run, first)} ({run.tally})"
        for path, run in runs.items()
        if _key(run) != usual
    ]
    if missing := sorted(set(range(1, total + 1)) - {run.shard[0] for run in parts}):
        listed = ", ".join(f"{index}/{total}" for index in missing[:_LISTED])
        more = ", ..." if missing[_LISTED:] else ""
        problems.append(f"missing {'shards' if missing[1:] else 'shard'} {listed}{more}")

    # Where two files hold one kernel, as after a retried job, the worse result stands.
    found: dict[str, Entry] = {}
    for entry in sorted((entry for run in parts for entry in run.entries), key=lambda entry: entry.urgency):
        found.setdefault(entry.id, entry)
    entries = []
    for position, name in enumerate(first.planned):
        message = f"shard {position % total + 1}/{total} did not report it"
        entries.append(found.pop(name, Entry(name, name.rpartition(":")[2], message=message)))
    return replace(
        first,
        entries=[*entries, *(found[name] for name in sorted(found))],
        problems=list(dict.fromkeys([*(problem for run in parts for problem in run.problems), *problems])),
        shard=(1, 1),
        unsearched={place: why for run in parts for place, why in run.unsearched.items()},
        strict=any(run.strict for run in parts),
        created=max(run.created for run in parts),
        seconds=max(run.seconds for run in parts),
    )


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        yield from sorted(path.rglob("*.json")) if path.is_dir() else [path]


def _key(run: Run) -> str:
    return repr((sorted(run.identity.items()), run.shard[1]))


def _difference(run: Run, usual: Run) -> str:
    found = [
        text for name, text in _DIFFERENCES.items() if run.identity.get(name) != usual.identity.get(name)
    ]
    found += [f"{run.shard[1]} shards, not {usual.shard[1]}"] * (run.shard[1] != usual.shard[1])
    return " and ".join(found)
