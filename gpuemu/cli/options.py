"""A campaign's options, as several commands take them."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

Iterations = Annotated[
    int | None, Option("--iterations", "-n", metavar="N", help="For each kernel. Default 100.")
]
Seed = Annotated[str | None, Option(metavar="S", help="Decimal or hex. Default 0.")]
Dtypes = Annotated[list[str] | None, Option("--dtype", metavar="D", help="Only these dtypes.")]
Arch = Annotated[str | None, Option(metavar="A", help="The GPU to emulate. Default sm_90.")]
Engine = Annotated[
    str | None, Option(metavar="E", help="How Triton is run: ttir, ptx, or auto (both), the default.")
]
Tolerance = Annotated[float | None, Option(help="A fixed tolerance instead of the budget.")]
Report = Annotated[Path | None, Option(metavar="FILE", help="Write the HTML report here.")]
Sign = Annotated[Path | None, Option(metavar="KEY", help="Sign the report with this private key.")]
