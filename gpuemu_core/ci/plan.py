"""Deciding what a run checks: kernels, their stored failures and the plugins' gates."""

from __future__ import annotations

import hashlib
import importlib.metadata
import json
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.base.files import relative
from gpuemu_core.candidates.tasks import ORIGIN as JUDGED
from gpuemu_core.ci.config import Config, Known
from gpuemu_core.ci.model import SKIPPED, Entry
from gpuemu_core.model.options import Job
from gpuemu_core.plugin.ci import Gate
from gpuemu_core.plugin.hooks import hook, refused_plugins
from gpuemu_core.project.discovery import Found, Sources, kernels_in, sources
from gpuemu_core.project.settings import SINGULARS, Settings
from gpuemu_core.project.targets import is_file_target, portable
from gpuemu_core.reproduce import job_for
from gpuemu_core.store.failures import Record, Store

T = TypeVar("T")
Scope = Callable[[str], str | None]  # why a file's stored failures are not to be replayed

# A case is the same, and is judged in the same way, whatever these are.
_DRAWING_OPTIONS = ("iterations", "seed", "dtypes", "strategy", "shapes_from")
NO_KERNELS = (
    'found no kernel: decorate one with @gpuemu.validate("OP"), or list it in [tool.gpuemu.ci.kernels]'
)


@dataclass(frozen=True)
class Stored:
    path: str
    record: Record
    job: Job  # replays it


@dataclass(frozen=True)
class Task:
    entry: Entry  # as it is reported if it never runs
    job: Job | None = None  # None: a gate, or a kernel of which only stored failures are known
    stored: Sequence[Stored] = ()
    damaged: Mapping[Path, str] = field(default_factory=dict)  # of the whole store; some may be this kernel's
    known: Known | None = None
    has_usual_options: bool = True  # `gpuemu reproduce` would judge a seed of it in the same way

    def gauged(self) -> Task:
        stored = [replace(each, job=replace(each.job, gauges=True)) for each in self.stored]
        return replace(self, job=self.job and replace(self.job, gauges=True), stored=stored)

    @property
    def is_settled(self) -> bool:
        return self.entry.status != "not_run"

    @property
    def module(self) -> str:
        """Tasks that share one may share a process."""
        return self.entry.id if self.entry.is_gate else self.entry.id.rpartition(":")[0]


@dataclass(frozen=True)
class Plan:
    tasks: Sequence[Task]  # this shard's
    planned: Sequence[str]
    problems: Sequence[str]
    sources: Mapping[str, str]
    identity: Mapping[str, str] = field(default_factory=dict)
    unsearched: Mapping[str, str] = field(default_factory=dict)


def make_plan(
    settings: Settings, config: Config, given: Mapping[str, Any], store: Store, shard: tuple[int, int]
) -> Plan:
    """`given` are the campaign options from the command line."""
    project = sources(settings)
    tasks = _with_listed(list(_discovered(settings, project.files)), config)
    tasks = [_with_job(task, settings, config, given) for task in tasks]
    problems = [] if any(task.job for task in tasks) else [NO_KERNELS]
    problems += [f"checks may be missing, since {refusal}" for refusal in refused_plugins()]
    tasks += [
        Task(Entry(gate.name, gate.name, is_gate=True, command=gate.command)) for gate in gates(settings.root)
    ]
    _refuse_unknown_names(tasks, config)
    planned = [task.entry.id for task in tasks]
    jobs = [[task.entry.id, task.job and task.job.to_json()] for task in tasks]
    hashes = hash_sources(settings.root, project.files)
    identity = {
        "gpuemu": importlib.metadata.version("gpuemu"),
        "sources": digest(hashes),
        "options": digest(jobs),
    }

    # Runners need not hold the same store, so each replays all that it has of kernels that are not planned.
    tasks, strays = _with_stored(tasks, store, given, _scope(settings, project))
    mine = [_marked(task, config) for task in [*tasks[shard[0] - 1 :: shard[1]], *strays]]
    return Plan(mine, planned, problems, hashes, identity, project.unsearched())


def _scope(settings: Settings, project: Sources) -> Scope:
    own = {portable(file) for file in project.files}

    def exclusion(source: str) -> str | None:
        if source in own:
            return None
        for place, reason in project.left_out.items():
            if (settings.root / source).is_relative_to(place):
                return f"{source} is not the project's: {relative(place, settings.root)} is {reason}"
        return f"{source} is outside `kernels` in [tool.gpuemu]" if settings.kernels else None

    return exclusion


def gates(root: Path) -> list[Gate]:
    found = [gate for offered in hook().gpuemu_ci_gates(root=root) for gate in offered]
    return sorted(found, key=lambda gate: gate.name)


def _discovered(settings: Settings, files: Sequence[Path]) -> Iterator[Task]:
    """File by file, so that one that does not parse hides no other."""
    for path in files:
        try:
            with path.open("rb"):
                found = kernels_in(path)
        except (UsageError, OSError) as error:
            if path.exists():  # A dangling link hides nothing.
                file = relative(path, settings.root)
                yield Task(Entry(file, file, "error", str(error).replace(str(path), file), file=file))
            continue
        yield from (_found(each, settings.root) for each in found)


def _found(found: Found, root: Path) -> Task:
    entry = Entry(found.target(root), found.name, file=relative(found.path, root), line=found.line)
    if found.is_launched:
        why = "a bare Triton kernel has no schema to fuzz from; decorate the function that launches it"
        entry = replace(entry, status="not_covered", message=why)
    return Task(entry)


def _with_listed(tasks: list[Task], config: Config) -> list[Task]:
    """The settings may name kernels that have no decorator."""
    ids = {task.entry.id for task in tasks}
    listed = [target for target in config.kernels if target.rpartition(":")[0] and target not in ids]
    return [*tasks, *(Task(_entry_for(target)) for target in listed)]


def _entry_for(target: str, required: bool = True) -> Entry:
    source, _, name = target.rpartition(":")
    return Entry(target, name, file=source if is_file_target(source) else "", required=required)


def _with_job(task: Task, settings: Settings, config: Config, given: Mapping[str, Any]) -> Task:
    if task.is_settled:
        return task
    own = dict(_lookup(config.kernels, task.entry) or {})
    op = own.pop("op", None)
    options = replace(settings, options={**settings.options, **own}).campaign_options(**given)
    flags = {**own, **{name: value for name, value in given.items() if value}}
    return _task(task.entry, Job(task.entry.id, op, options), flags, settings)


def task_for(job: Job, flags: Mapping[str, Any], settings: Settings) -> Task:
    """One campaign outside any plan. `flags` are its options that the settings do not give."""
    return _task(_entry_for(_canonical(job.target)), job, flags, settings)


def _task(entry: Entry, job: Job, flags: Mapping[str, Any], settings: Settings) -> Task:
    options = job.options
    words = ["gpuemu", "fuzz", entry.id, *(["--op", job.op] if job.op else [])]
    for name, value in flags.items():
        flag = SINGULARS.get(name, name).replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif name == "dims":
            words += [f"--dim={dimension}={sizes}" for dimension, sizes in (options.dims or {}).items()]
        elif name == "constraints":
            words += [f"--constraint={text}" for text in options.constraints or ()]
        elif not isinstance(value, dict):
            words += [f"--{flag}", ",".join(map(str, value)) if isinstance(value, list) else str(value)]
    usual = settings.campaign_options()
    is_usual = usual == replace(options, **{name: getattr(usual, name) for name in _DRAWING_OPTIONS})
    return Task(replace(entry, command=shlex.join(words)), job, has_usual_options=is_usual)


def _lookup(table: Mapping[str, T], entry: Entry) -> T | None:
    return table.get(entry.id, table.get(entry.name))


def _refuse_unknown_names(tasks: Sequence[Task], config: Config) -> None:
    """A mark that matches nothing is a slip; one that matches two kernels would excuse one by accident."""
    owners = defaultdict(set)
    for task in tasks:
        for name in (task.entry.id, task.entry.name):
            owners[name].add(task.entry.id)
    may_be_hidden = any(task.entry.status == "error" for task in tasks)
    for setting in ("known_failures", "skip", "kernels"):
        for name in getattr(config, setting):
            where = f"[tool.gpuemu.ci] {setting}"
            if name not in owners and not may_be_hidden:
                raise UsageError(f"{where}: {unknown('kernel', name, owners)}")
            if len(ids := sorted(owners.get(name, ()))) > 1 and name not in ids:
                raise UsageError(
                    f"{where}: {len(ids)} kernels are called {name!r}; write {ids[0]!r} or the like"
                )


def _marked(task: Task, config: Config) -> Task:
    if reason := _lookup(config.skip, task.entry):
        return Task(replace(task.entry, status="not_covered", message=f"{SKIPPED}{reason}", required=False))
    known = _lookup(config.known_failures, task.entry)
    return replace(task, known=known, entry=replace(task.entry, reason=known.reason if known else ""))


def _with_stored(
    tasks: Sequence[Task], store: Store, given: Mapping[str, Any], scope: Scope
) -> tuple[list[Task], list[Task]]:
    """The tasks with their stored failures, and new ones for the failures of other kernels."""
    planned = {_canonical(task.entry.id): task for task in tasks}
    stored: dict[str, list[Stored]] = defaultdict(list)
    refused: dict[str, list[str]] = defaultdict(list)
    listing = store.listing()
    for path, problem in listing.damaged.items():
        refused[path.name].append(problem)
    for record in sorted(listing.records, key=lambda record: str(record.path)):
        if record.origin == JUDGED:
            continue  # A candidate is none of the project's kernels.
        # Without a target, the name may have come in a request: it is only ever text.
        target = record.header.target
        key = _canonical(target) if target else f"{record.header.kernel} ({record.origin})"
        try:
            job = _replay_job(record, planned.get(key), given, scope)
        except UsageError as error:
            refused[key].append(str(error))
        else:
            stored[key].append(Stored(str(record.path), record, job))

    def attach(key: str, task: Task) -> Task:
        gaps = [
            f"{len(refused[key])} stored failures were not replayed: {why}"
            for why in refused.get(key, [])[:1]
        ]
        entry = replace(task.entry, gaps=gaps)
        return replace(task, stored=stored.get(key, ()), damaged=listing.damaged, entry=entry)

    strays = []
    for key in sorted({*stored, *refused} - planned.keys()):
        task = attach(key, Task(_entry_for(key, required=False)))
        strays.append(
            task if task.stored else Task(Entry(key, key, "not_covered", task.entry.gaps[0], required=False))
        )
    return [attach(_canonical(task.entry.id), task) for task in tasks], strays


def _replay_job(record: Record, task: Task | None, given: Mapping[str, Any], scope: Scope) -> Job:
    """A planned kernel is judged by today's op and tolerances, not by those of an old experiment."""
    if task is not None and task.job is not None:
        grad = bool(record.header.options.get("grad"))
        return replace(task.job, options=replace(task.job.options, grad=grad))
    if task is not None:
        raise UsageError(task.entry.message)
    if not record.header.target:
        raise UsageError("they do not say how to load their kernel")
    job = job_for(record, device=given.get("device"))
    source = job.target.rpartition(":")[0]
    if is_file_target(source) and not Path(source).is_file():
        raise UsageError(f"{source} no longer exists")
    if is_file_target(source) and (reason := scope(source)):
        raise UsageError(reason)
    return job


def _canonical(target: str) -> str:
    """As the store spells it: links followed, and relative to the project."""
    source, _, name = target.rpartition(":")
    return f"{portable(Path(source))}:{name}" if is_file_target(source) and "\0" not in source else target


def hash_sources(root: Path, kernel_files: Sequence[Path]) -> dict[str, str]:
    """Every Python file, even of nested projects, since a kernel may import any of them."""
    try:
        files = {*sources(Settings(root), only_own=False).files, *kernel_files}
    except UsageError:
        files = set(kernel_files)  # Too many to read.
    hashes = {}
    for path in sorted(path for path in {*files, root / "pyproject.toml"} if path.is_relative_to(root)):
        try:
            hashes[relative(path, root)] = hashlib.sha256(path.read_bytes()).hexdigest()
        except OSError:
            continue  # What cannot be read cannot be imported either.
    return hashes


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()
