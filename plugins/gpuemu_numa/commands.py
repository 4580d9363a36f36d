"""The `gpuemu numa` options. The work is imported only when a command runs."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gpuemu_core.sdk.commands import Json, given_fields

app = typer.Typer(help="Find out whether NUMA placement is behind a server's tail latency.")

Unit = Annotated[str | None, Option(help="ns, us, ms or s; needed unless the file states it.")]
Column = Annotated[str | None, Option(help="The latency's column name or number, JSON key or log tag.")]
Out = Annotated[Path | None, Option(help="A new folder for the results. [default: under .gpuemu/numa]")]
Saved = Annotated[Path, Argument(help="A saved experiment's folder.")]


@app.command()
def topology(
    pid: Annotated[int | None, Option(help="Also show this process's threads and pages.")] = None,
    as_json: Json = False,
) -> None:
    """Show nodes, distances, devices and limits."""
    from gpuemu_numa import actions

    raise typer.Exit(actions.topology(pid, as_json))


@app.command(context_settings={"allow_interspersed_args": False})
def experiment(
    context: typer.Context,
    command: Annotated[list[str], Argument(metavar="-- COMMAND", help="The service and its arguments.")],
    load: Annotated[
        str | None, Option(help="A shell command that loads the service. Without it, COMMAND times itself.")
    ] = None,
    latencies: Annotated[
        str | None, Option(help="The file that the load writes. [default: its standard output]")
    ] = None,
    unit: Unit = None,
    column: Column = None,
    ready: Annotated[str | None, Option(help="A shell command that succeeds once the service is up.")] = None,
    wait: Annotated[float, Option(help="Seconds to wait before the first load, after --ready.")] = 1.0,
    warmup: Annotated[int, Option(help="Loads to discard before each measured one.")] = 1,
    rounds: Annotated[int, Option(help="Runs of each placement.")] = 10,
    timeout: Annotated[float, Option(help="Seconds allowed for --ready, and for each load.")] = 600.0,
    margin: Annotated[float, Option(help="The smallest change that matters, in percent.")] = 10.0,
    node: Annotated[int | None, Option(help="The node to pin to. [default: the first GPU's]")] = None,
    load_cpus: Annotated[str | None, Option(help="CPUs for the load, such as 48-51.")] = None,
    seed: Annotated[int, Option(help="Seed of the shuffled order.")] = 0,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Run a service under four placements and recommend one."""
    from gpuemu_numa import actions, plan

    given = given_fields(context, plan.Settings)
    given.update(command=tuple(command), directory=os.getcwd(), load=load or None)
    raise typer.Exit(actions.experiment(plan.Settings(**given), out, as_json))


@app.command()
def rerun(
    folder: Saved,
    rounds: Annotated[int | None, Option(help="Runs of each placement. [default: as saved]")] = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Run a saved experiment's commands again, into a new folder."""
    from gpuemu_numa import actions

    raise typer.Exit(actions.rerun(folder, rounds, out, as_json))


@app.command()
def report(folder: Saved, as_json: Json = False) -> None:
    """Report on a saved experiment's finished runs."""
    from gpuemu_numa import actions

    raise typer.Exit(actions.report(folder, as_json))


@app.command()
def latencies(
    file: Annotated[Path, Argument(help="Samples, or an HdrHistogram log.")],
    unit: Unit = None,
    column: Column = None,
    as_json: Json = False,
) -> None:
    """Show how a latency file is read."""
    from gpuemu_numa import actions

    raise typer.Exit(actions.latencies(file, unit, column, as_json))
