"""What each `gpuemu numa` command does. Each returns its exit status."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

from gpuemu_core.sdk.basics import EXIT_PASSED, EXIT_UNJUDGED, UsageError, show, write_atomically
from gpuemu_numa import advice, machine, plan, plot, process, records, render, runner
from gpuemu_numa.latencies import read_latencies


def topology(pid: int | None, as_json: bool) -> int:
    here = machine.topology()
    seen = None if pid is None else process.inspect(pid, here)
    if as_json:
        _show_json(here, **({"process": asdict(seen)} if seen else {}))
    else:
        _show([*render.topology(here), *(render.process(seen, here) if seen else ())])
    return EXIT_PASSED


def latencies(path: Path, unit: str | None, column: str | None, as_json: bool) -> int:
    read = read_latencies(path, unit, column)
    if as_json:
        _show_json(read)
    else:
        _show(render.latencies(read))
    return EXIT_PASSED


def experiment(settings: plan.Settings, out: Path | None, as_json: bool) -> int:
    here = machine.topology()
    if answer := advice.without_running(here):
        return _present(answer, as_json)
    planned = plan.Experiment(settings, here, plan.placements(here, settings.node))
    plan.check_runnable(planned)
    folder = records.create(planned, out)
    for placement in planned.placements:
        _say(f"{placement.name}: {shlex.join([*placement.numactl(), *settings.command])}")
    if settings.load:
        _say(f"load: {settings.load}")
    try:
        runner.run_all(planned, folder, _say)
    except runner.RunFailed as error:
        _say(f"gpuemu: {error}; {_kept(folder)}")
        report(folder, as_json, stopped=str(error))
        return EXIT_UNJUDGED
    except UsageError as error:
        raise UsageError(f"{error}; {_kept(folder)}") from None
    except KeyboardInterrupt:
        _say(f"gpuemu: interrupted; {_kept(folder)}")
        raise
    return report(folder, as_json)


def rerun(folder: Path, rounds: int | None, out: Path | None, as_json: bool) -> int:
    saved = records.load_experiment(folder).settings
    return experiment(saved if rounds is None else replace(saved, rounds=rounds), out, as_json)


def report(folder: Path, as_json: bool, stopped: str | None = None) -> int:
    planned, runs = records.load_experiment(folder), records.load_runs(folder)
    result = advice.analyse(planned, runs)
    if len(runs) < (total := planned.settings.rounds * len(planned.placements)):
        result = replace(result, notes=(*result.notes, f"Only {len(runs)} of {total} runs finished."))
    picture = None
    try:
        write_atomically(folder / "report.json", records.to_json(result))
        if runs:
            write_atomically(folder / "plot.svg", plot.draw(result, runs))
            picture = str(folder / "plot.svg")
    except (UsageError, OSError) as error:  # the answer is still worth printing
        result = replace(result, notes=(*result.notes, f"No plot was saved: {error}"))
    return _present(result, as_json, folder, picture, stopped)


def _present(
    result: advice.Report,
    as_json: bool,
    folder: Path | None = None,
    picture: str | None = None,
    stopped: str | None = None,
) -> int:
    if as_json:
        _show_json(result, folder=folder and str(folder), plot=picture, stopped=stopped)
    else:
        _show(render.report(result))
        if picture:
            show(f"Plot: {picture}")
        if folder:
            show(f"Run it again: gpuemu numa rerun {shlex.quote(str(folder))}")
    return advice.EXIT_STATUS[result.recommendation.verdict]


def _kept(folder: Path) -> str:
    count = len(records.load_runs(folder))
    return f"{count} finished {'run is' if count == 1 else 'runs are'} kept in {folder}"


def _show(lines: Iterable[str]) -> None:
    show("\n".join(lines))


def _show_json(value: object, **more: object) -> None:
    sys.stdout.write(records.to_json(value, **more))


def _say(line: str) -> None:
    show(line, on_stderr=True)
