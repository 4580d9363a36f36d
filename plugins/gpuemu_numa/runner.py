"""Running an experiment: a fresh service for every run, and a record as soon as the run ends."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from gpuemu_core.sdk.basics import UsageError, os_errors
from gpuemu_numa import counters, records
from gpuemu_numa.latencies import read_latencies
from gpuemu_numa.plan import Experiment, Placement, Settings
from gpuemu_numa.policy import pinned
from gpuemu_numa.records import Evidence, Run
from gpuemu_numa.supervised import Supervised
from gpuemu_numa.watch import Watch

_UNTIL = 'until /bin/sh -c "$0"; do sleep 0.2; done'
_SAMPLES = "latencies"
_LONGEST_PAUSE = 0.5


class RunFailed(Exception):
    """The service or its load did not get through a run."""


def run_all(experiment: Experiment, folder: Path, say: Callable[[str], None]) -> None:
    settings = experiment.settings
    # A file from before must not be read as a run's result, and it is not ours to delete.
    if _take_latencies(settings, kept := folder / "latencies-from-before"):
        say(f"moved the existing {settings.latencies} to {kept}")
    schedule = list(experiment.schedule())
    if settings.load is None:  # with a load, each run warms its own service up
        schedule[:0] = [(0, experiment.placements[0])] * settings.warmup
    for number, placement in schedule:
        label = f"round {number} of {settings.rounds}, {placement.name}" if number else "warm-up"
        here = records.run_folder(folder, number, placement.name)
        try:
            here.mkdir(parents=True, exist_ok=True)
            measure = _with_load if settings.load else _alone
            evidence = measure(experiment, placement, here)
            latencies = read_latencies(here / _SAMPLES, settings.unit, settings.column)
            if number:
                records.save_run(folder, Run(number, placement.name, latencies, evidence))
        except (RunFailed, UsageError) as error:
            raise type(error)(f"{label}: {error}") from None
        except OSError as error:
            raise UsageError(f"{label}: {error}") from None
        shown = "".join(f", {name} {value.ms:.4g} ms" for name, value in latencies.percentiles.items())
        say(f"{label}: {latencies.samples} samples{shown}")


def _with_load(experiment: Experiment, placement: Placement, here: Path) -> Evidence:
    settings = experiment.settings
    with placement.applied():
        service = Supervised(settings.command, settings.directory, here / "service.log", may_daemonise=True)
    with service:
        service.start()
        if settings.ready:
            with Supervised(
                ["/bin/sh", "-c", _UNTIL, settings.ready], settings.directory, here / "ready.log"
            ) as c:
                _finish(c, "the --ready command", settings.timeout, service)
        service.status(wait=settings.wait)
        for _ in range(settings.warmup):
            _apply_load(settings, here, service)
        _check_alive(service)
        with counters.hardware([service.pid, *service.pids()]) as reading:
            watch = Watch(service, experiment.host)
            _apply_load(settings, here, service, watch.sample_threads)
        watch.sample_threads()
        watch.sample_pages()  # after the load, so that it cannot stall a request
        _check_alive(service)
        return watch.evidence(reading)


def _alone(experiment: Experiment, placement: Placement, here: Path) -> Evidence:
    """The command is its own load."""
    settings = experiment.settings
    with placement.applied():
        command = Supervised(
            settings.command, settings.directory, here / "service.log", output=_output(settings, here)
        )
    with command, counters.hardware([command.pid]) as reading:
        watch = Watch(command, experiment.host)
        started = due = time.monotonic()

        def sample() -> None:
            # Its pages go when it ends, so they are read as it runs, at ever longer intervals.
            nonlocal due
            watch.sample_threads()
            if (now := time.monotonic()) >= due:
                watch.sample_pages()
                due = now + (now - started) / 2

        _finish(command, "the command", settings.timeout, sample=sample)
    _collect(settings, here)
    return watch.evidence(reading)


def _apply_load(
    settings: Settings, here: Path, service: Supervised, sample: Callable[[], None] | None = None
) -> None:
    assert settings.load
    _check_alive(service)
    output = _output(settings, here)
    with nullcontext() if settings.load_cpus is None else pinned(settings.load_cpus):
        load = Supervised(
            ["/bin/sh", "-c", settings.load], settings.directory, here / "load.log", output=output
        )
    with load:
        _finish(load, "the load command", settings.timeout, service, sample)
    _collect(settings, here)


def _finish(
    child: Supervised,
    what: str,
    timeout: float,
    service: Supervised | None = None,
    sample: Callable[[], None] | None = None,
) -> None:
    child.start()
    deadline = time.monotonic() + timeout
    pause = 0.02
    while (status := child.status(wait=pause)) is None:
        if service:
            _check_alive(service)
        if time.monotonic() > deadline:
            raise RunFailed(f"{what} had not succeeded after {timeout:g} s (--timeout){child.last_words()}")
        if sample:
            sample()
        pause = min(_LONGEST_PAUSE, pause * 1.5)
    if status:
        if service:
            _check_alive(service, wait=0.3)  # a load fails first when its service dies under it
        raise RunFailed(f"{what} {child.ending()}")


def _check_alive(service: Supervised, wait: float = 0.0) -> None:
    if service.status(wait) is not None:
        raise RunFailed(f"the service ended before its load did: it {service.ending()}")


def _output(settings: Settings, here: Path) -> Path | None:
    (here / _SAMPLES).unlink(missing_ok=True)  # the warm-up's
    return here / _SAMPLES if settings.latencies is None else None


def _collect(settings: Settings, here: Path) -> None:
    if settings.latencies is not None and not _take_latencies(settings, here / _SAMPLES):
        raise UsageError(f"the run did not write {settings.latencies}, the file named by --latencies")


def _take_latencies(settings: Settings, destination: Path) -> bool:
    if settings.latencies is None or not (source := Path(settings.directory, settings.latencies)).is_file():
        return False
    with os_errors(f"cannot move {source} to {destination}"):
        shutil.move(source, destination)
    return True
