"""`gpuemu ci`, `merge` and `init`. Every command loads this module, so the work is imported when it runs."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gpuemu.cli.options import Arch, Dtypes, Engine, Iterations, Report, Seed, Sign
from gpuemu_core.base.errors import EXIT_INTERRUPTED
from gpuemu_core.base.terminal import Device, Json, emit, given_fields
from gpuemu_core.model.options import Options
from gpuemu_core.project.settings import load_settings

Output = Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the JSON here.")]
Junit = Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML here.")]


def ci(
    context: typer.Context,
    iterations: Iterations = None,
    seed: Seed = None,
    dtypes: Dtypes = None,
    device: Device = None,
    arch: Arch = None,
    engine: Engine = None,
    budget: Annotated[str | None, typer.Option(metavar="TIME", help="Such as 90s, 10m or 1h.")] = None,
    strict: Annotated[
        bool | None,
        typer.Option("--strict/--no-strict", help="Exit 3 even for what is skipped or undeclared."),
    ] = None,
    jobs: Annotated[
        str | None, typer.Option("--jobs", "-j", metavar="N", help="Kernels at a time, or auto.")
    ] = None,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Run one part; `merge` joins them.")] = "1/1",
    resume: Annotated[bool, typer.Option("--resume", help="Carry on an unfinished run.")] = False,
    executor: Annotated[str, typer.Option(metavar="NAME", help="local or ray.")] = "local",
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="A Ray cluster, or auto. Default: a private one.")
    ] = None,
    gpus: Annotated[float, typer.Option(metavar="N", help="GPUs to ask Ray for, for each job.")] = 0,
    output: Output = None,
    junit: Junit = None,
    report: Report = None,
    sign: Sign = None,
    as_json: Json = False,
) -> None:
    """Check every kernel in the project: replay stored failures, fuzz, and lint against baselines."""
    from gpuemu_core.ci.checking import INTERRUPTED
    from gpuemu_core.ci.outputs.delivery import Files, deliver
    from gpuemu_core.ci.outputs.github import commands_stopped
    from gpuemu_core.ci.runner import Request, run_project

    outputs = Files(report, sign, output, junit)
    gauges = bool(report or output or as_json)
    request = Request(given_fields(context, Options), gauges=gauges, **given_fields(context, Request))
    with commands_stopped():
        run = run_project(request)
    deliver(run, outputs, as_json)
    raise typer.Exit(EXIT_INTERRUPTED if INTERRUPTED in run.problems else run.exit_status)


def merge(
    files: Annotated[list[Path], typer.Argument(help="The JSON of each shard, or folders that hold them.")],
    output: Output = None,
    junit: Junit = None,
    report: Report = None,
    sign: Sign = None,
    as_json: Json = False,
) -> None:
    """Join the shards of `gpuemu ci` into one verdict. Runs no kernel."""
    from gpuemu_core.ci import merging
    from gpuemu_core.ci.outputs.delivery import Files, deliver

    outputs = Files(report, sign, output, junit)
    run = merging.merge(files)
    deliver(run, outputs, as_json)
    raise typer.Exit(run.exit_status)


def init(
    action: Annotated[
        str | None, typer.Option(metavar="OWNER/REPO@REF", help="Where the workflow finds gpuemu.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write settings, a first test and a GitHub workflow. Overwrites nothing."""
    from gpuemu_core.ci.scaffold import initialise

    made = initialise(load_settings(), action)
    lines = [*(f"wrote {name}" for name in made.written), *(f"kept {name} as it is" for name in made.kept)]
    lines += ["", "Next:", *(f"  {number}. {step}" for number, step in enumerate(made.next_steps, 1))]
    emit("\n".join(lines), {"format": 1, **vars(made)}, as_json)
