"""`gpuemu fuzz`."""

from __future__ import annotations

import contextlib
from collections import Counter
from dataclasses import replace
from typing import Annotated

import typer

from gpuemu.cli.options import Arch, Dtypes, Engine, Iterations, Report, Seed, Sign, Tolerance
from gpuemu_core.base.errors import EXIT_INTERRUPTED
from gpuemu_core.base.terminal import Device, Json, OpName, emit, given_fields, progress
from gpuemu_core.fuzz.budget import Budget
from gpuemu_core.fuzz.driver import INTERRUPTED, drive
from gpuemu_core.fuzz.pool import Pool, one_or_many
from gpuemu_core.model.cases import CaseResult
from gpuemu_core.model.options import MAX_ITERATIONS, Job, Options
from gpuemu_core.model.pace import campaign_jobs, parse_budget
from gpuemu_core.model.results import Result
from gpuemu_core.project.settings import load_settings
from gpuemu_core.project.targets import resolve_target
from gpuemu_core.reproduce import search_live_shapes
from gpuemu_core.store.failures import Store


def fuzz(
    context: typer.Context,
    target: Annotated[str, typer.Argument(help="file.py:function, module:function, or a kernel's name.")],
    op: OpName = None,
    iterations: Iterations = None,
    seed: Seed = None,
    dtypes: Dtypes = None,
    strategy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="S",
            help="Shapes: mixed, boundary, regular. Values: adversarial, uniform, nan-injected. Also: blind.",
        ),
    ] = None,
    layouts: Annotated[
        list[str] | None, typer.Option("--layout", metavar="L", help="Only these layouts.")
    ] = None,
    dims: Annotated[
        list[str] | None,
        typer.Option("--dim", metavar="NAME=SIZES", help="Only these sizes: H=64,128 or H=16..4096."),
    ] = None,
    constraints: Annotated[
        list[str] | None,
        typer.Option("--constraint", metavar="C", help="Only sizes that meet this, such as 'H % 8 == 0'."),
    ] = None,
    device: Device = None,
    arch: Arch = None,
    engine: Engine = None,
    framework: Annotated[str | None, typer.Option(metavar="F", help="numpy, torch, jax or tf.")] = None,
    grad: Annotated[bool | None, typer.Option("--grad/--no-grad", help="Check gradients too.")] = None,
    precision: Annotated[
        str | None, typer.Option(metavar="P", help="What the kernel claims to compute in.")
    ] = None,
    atol: Tolerance = None,
    rtol: Tolerance = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="For one call. Default 30.")
    ] = None,
    calibration: Annotated[
        str | None, typer.Option(metavar="FILE", help="Tolerances from `gpuemu calibrate`.")
    ] = None,
    shapes_from: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Also run the shapes that live checks left in this store or file."),
    ] = None,
    jobs: Annotated[
        str | None,
        typer.Option("--jobs", "-j", metavar="N", help="Processes. Default auto: one for each core."),
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="TIME", help="Run for this long, such as 90s, 10m or 1h.")
    ] = None,
    report: Report = None,
    sign: Sign = None,
    as_json: Json = False,
) -> None:
    """Run a kernel on generated cases, and store the ones that it gets wrong."""
    settings, given = load_settings(), given_fields(context, Options)
    flags = dict(given)
    seconds = settings.budget if budget is None else parse_budget(budget)
    # A flag outranks the settings, so there --budget takes the place of their iterations.
    if seconds and (budget is not None or "iterations" not in settings.options):
        given.setdefault("iterations", MAX_ITERATIONS)
    options, time = settings.campaign_options(**given), Budget(seconds) if seconds else None
    job, reporting = Job(resolve_target(target), op, options, gauges=report is not None), None
    if report or sign:
        from gpuemu_core.ci.of_campaign import CampaignReport

        reporting = CampaignReport(report, sign, job, flags, settings)

    def campaign() -> Result:
        counts: Counter[str] = Counter()
        with progress(target, None if options.iterations == MAX_ITERATIONS else options.iterations) as step:

            def count(case: CaseResult) -> None:
                counts[case.status] += 1
                step(f"{counts['fail']} failed" if counts["fail"] else "")

            seen_live = search_live_shapes(pool, Store())
            found = drive(pool, count, budget=time)
        return replace(found, cases=[*seen_live, *found.cases])

    with Pool(jobs=settings.jobs if jobs is None else campaign_jobs(jobs)) as pool:
        pool.open(job)
        result = one_or_many(pool, campaign)
    with reporting.written(result) if reporting else contextlib.nullcontext():
        emit(result, result.to_json(), as_json)
    raise typer.Exit(EXIT_INTERRUPTED if result.stopped == INTERRUPTED else result.exit_status)
