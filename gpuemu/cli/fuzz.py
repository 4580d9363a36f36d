"""`gpuemu fuzz`."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Annotated

import typer

from gpuemu.cli.options import Arch, Dtypes, Engine, Iterations, Seed, Tolerance
from gpuemu_core.base.errors import EXIT_INTERRUPTED
from gpuemu_core.base.terminal import Device, Json, OpName, emit, given_fields, progress
from gpuemu_core.fuzz.driver import drive
from gpuemu_core.fuzz.isolation import Worker
from gpuemu_core.model.cases import CaseResult
from gpuemu_core.model.options import Job, Options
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
            metavar="S", help="Shapes: mixed, boundary, regular. Values: adversarial, uniform, nan-injected."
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
    as_json: Json = False,
) -> None:
    """Run a kernel on generated cases, and store the ones that it gets wrong."""
    options = load_settings().campaign_options(**given_fields(context, Options))
    job = Job(resolve_target(target), op, options)
    counts: Counter[str] = Counter()
    with Worker() as worker, progress(target, options.iterations) as step:

        def count(case: CaseResult) -> None:
            counts[case.status] += 1
            step(f"{counts['fail']} failed" if counts["fail"] else "")

        worker.open(job)
        seen_live = search_live_shapes(worker, Store())
        result = drive(worker, count)
    result = replace(result, cases=[*seen_live, *result.cases])
    emit(result, result.to_json(), as_json)
    raise typer.Exit(EXIT_INTERRUPTED if result.stopped == "interrupted" else result.exit_status)
