"""`gpuemu reproduce` and `minimize`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gpuemu.cli.attending import attended, parse_program
from gpuemu_core import reproduce as replaying
from gpuemu_core.base.audience import DebuggerQuit
from gpuemu_core.base.errors import EXIT_FAULT, EXIT_PASSED, EXIT_UNJUDGED, UsageError
from gpuemu_core.base.files import write_atomically, write_new
from gpuemu_core.base.showing import KERNEL, REFERENCE
from gpuemu_core.base.terminal import Device, Json, OpName, emit
from gpuemu_core.base.text import remark
from gpuemu_core.fuzz.isolation import Worker
from gpuemu_core.fuzz.shrinking import Shrunk, shrink
from gpuemu_core.fuzz.standalone import identifier
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.options import Job
from gpuemu_core.model.results import JSON_FORMAT
from gpuemu_core.model.seeds import format_seed, parse_seed
from gpuemu_core.project.settings import load_settings
from gpuemu_core.rerun.asking import shrink_saved_call
from gpuemu_core.store.failures import Record, Store

Seed = Annotated[str, typer.Argument(help="A failing seed, or a snapshot's path.")]
Kernel = Annotated[
    str | None, typer.Option(metavar="TARGET", help="Which kernel's failure, or another kernel to run on it.")
]
_QUIT = (
    "The debugger was quit or its input ended, so the case was not judged; `continue` goes on to the verdict"
)


def reproduce(
    seed: Seed,
    kernel: Kernel = None,
    op: OpName = None,
    device: Device = None,
    program: Annotated[
        str | None,
        typer.Option(metavar="X[,Y[,Z]]", help="The one Triton program or CUDA block that prints and stops."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a kernel again on a stored failure, with its prints and breakpoints."""
    record = newest(seed, kernel)

    def replayed(worker: Worker) -> replaying.Replay:
        if record is not None:
            return replaying.reproduce(worker, record, kernel, op, device)
        header = worker.open(
            Job(str(kernel), op, load_settings().campaign_options(device=device, shapes_from=""))
        )
        note = f"Made from the seed, which is not in the store ({header.kernel}, {header.place})"
        return replaying.Replay(header, worker.run_seed(parse_seed(seed), (KERNEL, REFERENCE)), True, note)

    try:
        replay = attended(replayed, None if program is None else parse_program(program))
    except DebuggerQuit:
        outcome = {"status": "inconclusive", "ok": False, "reran": False, "note": _QUIT}
        case = replaying.unjudged(record.case, "the debugger was quit").to_json() if record else {}
        about = record.header.to_json() if record else {"seed": format_seed(parse_seed(seed))}
        emit(_QUIT, {"format": JSON_FORMAT, **about, **case, **outcome}, as_json)
        raise typer.Exit(EXIT_UNJUDGED) from None
    emit(replay, replay.to_json(), as_json)
    raise typer.Exit(replay.exit_status)


def minimize(
    seed: Seed,
    kernel: Kernel = None,
    op: OpName = None,
    device: Device = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The test to write.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Shrink a stored failure, and write it as a standalone test."""
    record = newest(seed, kernel)
    if record is None or record.path is None:
        raise UsageError(
            f"no failure with seed {seed} is stored; `gpuemu reproduce {seed} --kernel ...` stores it"
        )
    if output is not None and output.exists():
        raise UsageError(f"{output} exists already")
    header, shrunk = _shrunk(record, kernel, op, device)
    data = {"format": JSON_FORMAT, **header.to_json(), "seed": format_seed(record.case.seed)}
    if isinstance(shrunk, CaseResult):
        passes = shrunk.status == "pass"
        text = "This case now passes" if passes else f"This case is {shrunk.status} ({shrunk.message})"
        emit(
            f"{text}, so there is nothing to shrink", {**data, **shrunk.to_json(), "test_file": None}, as_json
        )
        raise typer.Exit(EXIT_PASSED if passes else EXIT_UNJUDGED)
    path = write_new(
        output or Path(f"test_{identifier(header.kernel)}_{record.case.seed:016x}.py"), shrunk.test_source
    )
    if shrunk.beside is not None:
        if (beside := path.with_suffix(".npz")).exists():
            path.unlink()
            raise UsageError(f"{beside} exists already; name another test with --output")
        write_atomically(beside, shrunk.beside)
    text = (
        f"{replace(shrunk.case, replay=None)}\nShrunk from {record.case.arguments} "
        f"in {shrunk.attempts} attempts{shrunk.note}; wrote {path}"
    )
    emit(
        text, {**data, **shrunk.case.to_json(), "attempts": shrunk.attempts, "test_file": str(path)}, as_json
    )
    raise typer.Exit(EXIT_FAULT)


def _shrunk(
    record: Record, kernel: str | None, op: str | None, device: str | None
) -> tuple[Header, Shrunk | CaseResult]:
    assert record.path is not None
    saved = replaying.saved_call(record, kernel, op)
    if saved is None or saved.has_campaign:
        with Worker() as worker:
            header = replaying.open_record(worker, record, kernel, op, device)
            shrunk = shrink(worker.ask, record.path)
        shrunk = replaying.doubted(record, header, shrunk) if isinstance(shrunk, CaseResult) else shrunk
        if saved is None or isinstance(shrunk, Shrunk) or shrunk.status != "inconclusive":
            return header, shrunk
    return shrink_saved_call(record, device)


def newest(seed: str, kernel: str | None) -> Record | None:
    records = replaying.find_records(Store(), seed, kernel)
    if not records:
        return None
    if others := sorted({record.header.kernel for record in records} - {records[0].header.kernel}):
        remark(f"{', '.join(others)} failed on this seed too; choose with --kernel")
    return records[0]
