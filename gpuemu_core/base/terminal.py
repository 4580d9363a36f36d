"""Options and output that commands share, plugins' included."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
OpName = Annotated[
    str | None,
    typer.Option("--op", metavar="NAME", help="A built-in such as 'rmsnorm(eps=1e-5)', or file.py:op."),
]
Device = Annotated[str | None, typer.Option(metavar="D", help="auto, cuda, emulated or cpu.")]


def emit(text: object, data: Mapping[str, Any], as_json: bool) -> None:
    """Control characters in a kernel's name or message must not reach the terminal."""
    if as_json:
        print(json.dumps(data, indent=2, allow_nan=False))
    else:
        shown = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))
        encoding = sys.stdout.encoding or "utf-8"
        print(shown.encode(encoding, "replace").decode(encoding))


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[str], None]]:
    """A bar on standard error, if that is a terminal. Yields a function that takes one step, with a status."""
    if not sys.stderr.isatty():
        yield lambda status: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[status]}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total, status="")
        yield lambda status: bar.update(task, advance=1, status=status)
