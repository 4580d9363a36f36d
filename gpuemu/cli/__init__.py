"""The command line."""

from __future__ import annotations

import importlib.metadata
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from gpuemu.cli import calibrate, ci, exchange, explain, failures, fuzz, info, judge, listing
from gpuemu_core.base.errors import EXIT_INTERRUPTED, EXIT_USAGE, UsageError
from gpuemu_core.plugin.hooks import hook


def build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

    @app.callback()
    def root(
        version: Annotated[bool, typer.Option("--version", callback=_version, is_eager=True)] = False,
    ) -> None:
        """Catch silently wrong GPU kernels, with or without a GPU."""

    for command in (
        judge.judge,
        fuzz.fuzz,
        failures.reproduce,
        explain.explain,
        failures.minimize,
        listing.failures,
        calibrate.calibrate,
        ci.ci,
        ci.merge,
        ci.init,
        exchange.cases,
        exchange.check,
        info.ops,
        info.doctor,
    ):
        app.command()(command)
    hook().gpuemu_commands(app=app)
    return app


def run(arguments: Sequence[str]) -> int:
    """Run one command and return its exit status."""
    try:
        status = build_app()(list(arguments) or ["--help"], prog_name="gpuemu", standalone_mode=False)
    except UsageError as error:
        return _refuse(str(error))
    except typer.Abort:
        return EXIT_INTERRUPTED
    except Exception as error:
        # Typer's own usage errors: their class moves between its releases, this method does not.
        if hasattr(error, "format_message"):
            return _refuse(error.format_message())
        raise
    return status if isinstance(status, int) else 0


def _version(asked: bool) -> None:
    if asked:
        print(f"gpuemu {importlib.metadata.version('gpuemu')}")
        raise typer.Exit


def _refuse(message: str) -> int:
    print(f"gpuemu: {' '.join(message.splitlines())}", file=sys.stderr)
    return EXIT_USAGE


def main() -> None:
    sys.exit(run(sys.argv[1:]))
