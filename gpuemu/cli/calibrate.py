"""`gpuemu calibrate`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from gpuemu_core.base.errors import EXIT_FAULT, EXIT_UNJUDGED, ValidationError
from gpuemu_core.base.terminal import Device, Json, OpName, emit, progress
from gpuemu_core.calibration import fitting
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.model.options import Job
from gpuemu_core.project.settings import load_settings
from gpuemu_core.store.calibrations import (
    DEFAULT_NAME,
    FORMAT,
    Envelope,
    parse_rule,
    read_calibration,
    update_calibration,
)


def calibrate(
    controls: Annotated[list[str], typer.Argument(help="Two or more kernels per op, known to be correct.")],
    op: OpName = None,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="Updated if it exists.")] = Path(
        DEFAULT_NAME
    ),
    rule: Annotated[str, typer.Option(metavar="R", help="normalised or absolute.")] = "normalised",
    quantile: Annotated[float, typer.Option(metavar="PERCENT", help="Of the controls' errors.")] = 95.0,
    margin: Annotated[float, typer.Option(metavar="FACTOR", help="Multiplies that quantile.")] = 1.5,
    iterations: Annotated[
        int | None, typer.Option("--iterations", "-n", metavar="N", help="For each control. Default 100.")
    ] = None,
    seed: Annotated[str | None, typer.Option(metavar="S", help="Decimal or hex. Default 0.")] = None,
    dtype: Annotated[list[str] | None, typer.Option(metavar="D", help="Only these dtypes.")] = None,
    strategy: Annotated[list[str] | None, typer.Option(metavar="S", help="As for fuzz.")] = None,
    device: Device = None,
    framework: Annotated[str | None, typer.Option(metavar="F", help="numpy, torch, jax or tf.")] = None,
    grad: Annotated[bool | None, typer.Option("--grad/--no-grad", help="Cover gradients too.")] = None,
    as_json: Json = False,
) -> None:
    """Fit a tolerance per op and dtype on correct kernels, and count its false alarms on fresh cases."""
    method = fitting.Method(parse_rule(rule), quantile, margin)
    options = load_settings().campaign_options(
        shapes_from="",
        iterations=iterations,
        seed=seed,
        dtypes=dtype,
        strategy=strategy,
        device=device,
        framework=framework,
        grad=grad,
    )
    if out.exists():
        read_calibration(out)  # Refuse somebody else's file now, not after the run.
    try:
        with (
            contextlib.redirect_stdout(sys.stderr),
            progress("calibrating", 2 * len(controls) * options.iterations) as step,
        ):
            jobs = [Job(target, op, replace(options, calibration=None)) for target in controls]
            envelopes = fitting.calibrate(
                [Campaign.load(job).subject for job in jobs], method, lambda: step("")
            )
    except (ValidationError, fitting.TooFewCases) as error:
        emit(f"{error}\nnothing was written", {"format": FORMAT, "ok": False, "message": str(error)}, as_json)
        raise typer.Exit(EXIT_FAULT if isinstance(error, ValidationError) else EXIT_UNJUDGED) from None
    update_calibration(out, envelopes)
    data = {
        "format": FORMAT,
        "ok": True,
        "file": str(out),
        "tolerances": [asdict(each) for each in envelopes],
    }
    emit(_summary(envelopes, out), data, as_json)


def _summary(envelopes: Sequence[Envelope], out: Path) -> str:
    rows = [("op", "dtype", "fitted on", "scale", "false alarms", "atol", "false alarms")]
    rows += [
        (
            each.op,
            each.dtype,
            f"{each.fitted_cases} cases",
            f"{each.scale:.3g}",
            f"{each.false_alarms_normalised} of {each.fresh_cases}",
            f"{each.atol:.3g}",
            f"{each.false_alarms_absolute} of {each.fresh_cases}",
        )
        for each in envelopes
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines.append(f"wrote {out} with the {envelopes[0].rule} rule; use it with `gpuemu fuzz --calibration`")
    if alarms := sum(each.false_alarms for each in envelopes):
        lines.append(
            f"warning: that rule failed the controls on {alarms} of {sum(e.fresh_cases for e in envelopes)} "
            "fresh cases, so it will fail correct kernels too; raise --quantile or --margin"
        )
    return "\n".join(lines)
