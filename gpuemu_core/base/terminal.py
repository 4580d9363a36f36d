"""Options and output that commands share, plugins' included."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import typer

from gpuemu_core.base.text import inert_json, show, visible

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
OpName = Annotated[
    str | None,
    typer.Option("--op", metavar="NAME", help="A built-in such as 'rmsnorm(eps=1e-5)', or file.py:op."),
]
Device = Annotated[str | None, typer.Option(metavar="D", help="auto, cuda, emulated or cpu.")]


def given_fields(context: typer.Context, kind: Any) -> dict[str, Any]:
    """The command's parameters that have a value and are named after fields of the dataclass `kind`."""
    values = {each.name: context.params.get(each.name) for each in dataclasses.fields(kind)}
    given = {name: value for name, value in values.items() if value not in (None, ())}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}


def emit(text: object, data: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(inert_json(data, indent=2))  # noqa: T201
    else:
        show(text)


def aligned(rows: Iterable[Sequence[str]], to_right: Container[int] = ()) -> list[str]:
    """A table's lines. The columns whose numbers are in `to_right` are aligned as figures are."""
    columns = []
    for number, column in enumerate(zip(*(map(visible, row) for row in rows), strict=True)):
        pad, width = str.rjust if number in to_right else str.ljust, max(map(len, column))
        columns.append([pad(cell, width) for cell in column])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


@contextlib.contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[str], None]]:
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
        task = bar.add_task(visible(label), total=total, status="")
        yield lambda status: bar.update(task, advance=1, status=status)
