"""`gpuemu cases` and `gpuemu check`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.terminal import Json, OpName, emit, progress
from gpuemu_core.exchange import dumps, folder, judging
from gpuemu_core.exchange.external_op import is_registered, prepare
from gpuemu_core.exchange.tasks import FORMAT
from gpuemu_core.project.settings import load_settings
from gpuemu_core.project.targets import load_op
from gpuemu_core.store.failures import Store

Framework = Annotated[
    str | None, typer.Option(metavar="F", help="What your own op's reference is written in.")
]
Words = list[str] | None


def cases(
    name: Annotated[str | None, typer.Argument(metavar="OP", help="A built-in, or file.py:op.")] = None,
    op: OpName = None,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FOLDER", help="A new folder.")] = Path("cases"),
    iterations: Annotated[
        int | None, typer.Option("--iterations", "-n", metavar="N", help="Default 100.")
    ] = None,
    seed: Annotated[str | None, typer.Option(metavar="S", help="Decimal or hex. Default 0.")] = None,
    dtype: Annotated[Words, typer.Option(metavar="D", help="Only these dtypes.")] = None,
    strategy: Annotated[Words, typer.Option(metavar="S", help="As for `gpuemu fuzz`.")] = None,
    dim: Annotated[Words, typer.Option(metavar="NAME=SIZES", help="H=64,128 or H=32..4096:32.")] = None,
    constraint: Annotated[Words, typer.Option(metavar="C", help="Such as 'H % 8 == 0'.")] = None,
    without: Annotated[Words, typer.Option(metavar="NAME", help="Leave out an optional array.")] = None,
    vary: Annotated[Words, typer.Option(metavar="NAME", help="Draw an optional scalar too.")] = None,
    encoding: Annotated[
        str, typer.Option("--format", metavar="F", help="safetensors, npy or bin.")
    ] = "safetensors",
    framework: Framework = None,
    as_json: Json = False,
) -> None:
    """Write inputs as files, for a kernel in any language."""
    spelling = name or op
    if not spelling or (name and op):
        raise UsageError("name one op, as in `gpuemu cases softmax`; `gpuemu ops` lists them")
    options = load_settings().campaign_options(
        iterations=iterations,
        seed=seed,
        dtypes=dtype,
        strategy=strategy,
        dims=dim,
        constraints=constraint,
        framework=framework,
    )
    external = prepare(load_op(spelling), options, without=without or (), vary=vary or ())
    with progress(spelling, options.iterations) as step:
        written = folder.write_cases(external, out, encoding, lambda: step(""))
    check = shlex.join(
        ["gpuemu", "check", str(out), *(() if is_registered(external.op) else ("--op", spelling))]
    )
    data = {
        "format": FORMAT,
        "op": external.op.spelling,
        "folder": str(out),
        "cases": len(written),
        "check": check,
    }
    text = (
        f"Wrote {len(written)} cases of {external.op.spelling} to {out}\n"
        f"{folder.instructions(written[0], encoding)}\nThen run: {check}"
    )
    emit(text, data, as_json)


def check(
    cases: Annotated[Path | None, typer.Argument(metavar="FOLDER", help="Written by `gpuemu cases`.")] = None,
    op: OpName = None,
    given: Annotated[Words, typer.Option("--input", metavar="[NAME=]FILE", help="Your own inputs.")] = None,
    output: Annotated[Words, typer.Option("--output", metavar="[NAME=]FILE", help="Their outputs.")] = None,
    scalar: Annotated[Words, typer.Option(metavar="NAME=VALUE", help="Their scalar arguments.")] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="D", help="Their dtype, if the files cannot say.")
    ] = None,
    kernel: Annotated[str | None, typer.Option(metavar="NAME", help="What to call the kernel.")] = None,
    ran_on: Annotated[str | None, typer.Option(metavar="TEXT", help="The device, for the record.")] = None,
    precision: Annotated[str | None, typer.Option(metavar="P", help="What the kernel computes in.")] = None,
    atol: Annotated[float | None, typer.Option(help="A fixed tolerance instead of the budget.")] = None,
    rtol: Annotated[float | None, typer.Option(help="A fixed tolerance instead of the budget.")] = None,
    calibration: Annotated[str | None, typer.Option(metavar="FILE", help="From `gpuemu calibrate`.")] = None,
    framework: Framework = None,
    as_json: Json = False,
) -> None:
    """Judge the outputs that a program wrote, and store the wrong ones."""
    options = load_settings().campaign_options(
        precision=precision, atol=atol, rtol=rtol, calibration=calibration, framework=framework
    )
    if cases is not None and not (given or output or scalar or dtype):
        manifest = folder.read_manifest(cases)
        external = folder.op_for(manifest, load_op(op) if op else None, options)
        with progress(str(cases), len(manifest.cases)) as step:
            result = folder.check_cases(
                external, cases, manifest, external.header(kernel, ran_on), lambda: step("")
            )
    elif cases is None and op and given and output:
        external = prepare(load_op(op), dumps.options_for(options, dtype))
        header = external.header(kernel, ran_on)
        judged = dumps.judge_files(external, given, scalar or (), output)
        result = judging.Checked(header, [judging.keep(Store(), header, judged)])
    else:
        raise UsageError("give either a folder of cases, or --op, --input and --output for files of your own")
    emit(result, result.to_json(), as_json)
    raise typer.Exit(result.exit_status)
