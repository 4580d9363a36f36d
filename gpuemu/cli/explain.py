"""`gpuemu explain`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gpuemu.cli.failures import Kernel, Seed, newest
from gpuemu_core.base.errors import EXIT_FAULT, UsageError
from gpuemu_core.base.files import os_errors, write_atomically
from gpuemu_core.base.terminal import Json, OpName, emit
from gpuemu_core.fuzz.isolation import Worker
from gpuemu_core.reproduce import Replay


def explain(
    seed: Seed,
    kernel: Kernel = None,
    op: OpName = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write one self-contained page.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Trace a stored failure to the lines that are likely to cause it."""
    from gpuemu_core.explain import api, text  # Every command imports this module.
    from gpuemu_core.pictures.page import page

    if (record := newest(seed, kernel)) is None:
        raise UsageError(
            f"no failure with seed {seed} is stored; `gpuemu reproduce {seed} --kernel ...` stores it"
        )
    if html is not None and html.exists() and (html.is_dir() or html.suffix.lower() not in (".html", ".htm")):
        raise UsageError(f"{html} exists and is not a page; --html replaces only a file that ends in .html")
    with Worker() as worker:
        found = api.explain(worker, record, kernel, op)
    if isinstance(found, Replay):
        emit(f"{found}\nThere is nothing to explain", found.to_json(), as_json)
        raise typer.Exit(found.exit_status)
    if html is not None:
        with os_errors(f"cannot write {html}"):
            write_atomically(html, page(found))
    emit(text.described(found), text.to_json(found), as_json)
    raise typer.Exit(EXIT_FAULT)
