"""`gpuemu judge`. Every command loads this module, so the work is imported when it runs."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gpuemu.cli.options import Arch, Report, Seed, Sign
from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.terminal import Json
from gpuemu_core.candidates.tasks import Settings
from gpuemu_core.model.options import Options

_DEFAULT = Settings()
_GB, _MOST_GB = 1 << 30, 1 << 20


def judge(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="PROBLEM CANDIDATE...",
            help="Files or folders. One folder alone: a tree with candidates beside each problem.py.",
        ),
    ] = None,
    jsonl: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Answer each JSON line of this file, or of - for stdin."),
    ] = None,
    seed: Seed = None,
    grad: Annotated[bool, typer.Option("--grad", help="Check gradients too.")] = False,
    arch: Arch = None,
    precision: Annotated[
        str | None, typer.Option(metavar="P", help="What the candidate may compute in, such as float16.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For one step of a candidate, such as a call.")
    ] = _DEFAULT.timeout,
    memory: Annotated[float, typer.Option(metavar="GB", help="For a candidate's process.")] = _DEFAULT.memory
    / _GB,
    jobs: Annotated[
        str | None, typer.Option("--jobs", "-j", metavar="N", help="Candidates at a time, or auto.")
    ] = None,
    executor: Annotated[str, typer.Option(metavar="NAME", help="local or ray.")] = "local",
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="A Ray cluster, or auto. Default: a private one.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Add each result here, as JSON Lines."),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Skip what --output already has.")] = False,
    eval_results: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write KernelBench's eval_results.json here.")
    ] = None,
    report: Report = None,
    sign: Sign = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Feedback for every candidate.")] = False,
    as_json: Json = False,
) -> None:
    """Judge generated kernels (ModelNew) against a KernelBench problem (Model, get_inputs)."""
    from gpuemu_core.candidates.batch.runner import Batch, run_batch
    from gpuemu_core.model.pace import parse_jobs

    options = Options.parse({"seed": seed, "arch": arch, "precision": precision, "timeout": timeout})
    if not 1 / _GB <= memory <= _MOST_GB:
        raise UsageError(f"memory must be a positive number of gigabytes, such as 8, not {memory:g}")
    settings = Settings(
        seed=options.seed,
        grad=grad,
        arch=options.arch,
        precision=options.precision,
        timeout=options.timeout,
        memory=int(memory * _GB),
    )
    batch = Batch(
        paths=paths or [],
        jsonl=jsonl,
        settings=settings,
        jobs=None if jobs is None else parse_jobs(jobs),
        executor=executor,
        address=address,
        output=output,
        resume=resume,
        eval_results=eval_results,
        as_json=as_json,
        verbose=verbose,
    )
    if not (report or sign):
        raise typer.Exit(run_batch(batch).status)
    from gpuemu_core.ci.of_candidates import CandidatesReport

    reporting = CandidatesReport(report, sign, batch)
    reporting.write(ending := run_batch(batch, [reporting.keep]))
    raise typer.Exit(ending.status)
