"""The command line."""

from __future__ import annotations

import importlib.metadata
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated

import typer

from gpuemu.cli import calibrate, ci, exchange, explain, failures, fuzz, info, judge, listing
from gpuemu_core.base.errors import EXIT_INTERRUPTED, EXIT_USAGE, UsageError
from gpuemu_core.base.libraries import is_ours
from gpuemu_core.base.mishaps import status_after
from gpuemu_core.base.text import remark, show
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
        return _dispatch(arguments)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except SystemExit as request:
        if isinstance(request.__context__, BrokenPipeError):  # Typer and rich turn that into status 1.
            return status_after(request.__context__)
        if not _cuts_work_short(request):
            raise
        return status_after(request)
    except BaseException as error:  # noqa: BLE001 - shown
        return status_after(error)


def _dispatch(arguments: Sequence[str]) -> int:
    try:
        status = build_app()(list(arguments) or ["--help"], prog_name="gpuemu", standalone_mode=False)
    except UsageError as error:
        return _refuse(str(error))
    except typer.Abort as abort:
        if isinstance(abort.__context__, EOFError):  # Typer takes any for a Ctrl-D, though nothing prompts.
            return status_after(abort.__context__)
        return EXIT_INTERRUPTED
    except Exception as error:
        # Typer's own usage errors: their class moves between its releases, this method does not.
        if hasattr(error, "format_message"):
            return _refuse(error.format_message())
        raise
    return status if isinstance(status, int) else 0


def _cuts_work_short(request: SystemExit) -> bool:
    """A reference or a rule that calls `sys.exit` gives no verdict. An outside plugin's own command does."""
    frames = [frame for frame, _ in traceback.walk_tb(request.__traceback__)]
    modules = (str(frame.f_globals.get("__name__")) for frame in frames)
    return any(name != __name__ and is_ours(name) for name in modules)


def _version(asked: bool) -> None:
    if asked:
        show(f"gpuemu {importlib.metadata.version('gpuemu')}")
        raise typer.Exit


def _refuse(message: str) -> int:
    remark(" ".join(message.splitlines()))
    return EXIT_USAGE


def main() -> None:
    sys.exit(run(sys.argv[1:]))
