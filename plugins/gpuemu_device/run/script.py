"""`gpuemu run`: a script or a module, run as Python would run it, on the emulator."""

from __future__ import annotations

import importlib.util
import os
import re
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from gpuemu_core.sdk.basics import (
    EXIT_FAULT,
    EXIT_PASSED,
    EXIT_UNJUDGED,
    BuildError,
    Unsupported,
    UsageError,
    os_errors,
    show,
    unknown,
)
from gpuemu_core.sdk.kernels import SessionRequest
from gpuemu_device.archs import find_arch
from gpuemu_device.patches import PatchSet, around
from gpuemu_device.run.ledger import Ledger
from gpuemu_device.run.process import emulated_process


def run(target: str, arguments: Sequence[str], *, module: bool, request: SessionRequest) -> int:
    """Returns the exit status."""
    folder = Path.cwd() if module else Path(target).resolve().parent
    with _command_line([target, *arguments], folder):
        start = _find_module(target) if module else _find_script(target)
        ledger = Ledger(find_arch(request.arch).name)
        with (
            emulated_process(request.arch, request.engine, request.timeout, ledger.path),
            mock.patch.object(os, "_exit", ledger.exit),
            _waiting_for_threads(),
        ):
            status = _status_of(start)
    return ledger.conclude(status)


@contextmanager
def _waiting_for_threads() -> Iterator[None]:
    """As Python does at exit. An executor's idle workers end only once Python really exits."""
    running = set(threading.enumerate())
    pending: dict[futures.Future[object], int] = {}  # by process: a fork has nobody to run its parent's

    def submit(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        task = original(*args, **kwargs)
        pending[task] = os.getpid()
        task.add_done_callback(pending.pop)
        return task

    with PatchSet([around(futures.ThreadPoolExecutor, "submit", submit)]):
        yield
        for thread in set(threading.enumerate()) - running:
            owner = getattr(getattr(thread, "_target", None), "__module__", None) or type(thread).__module__
            if not thread.daemon and not owner.startswith("concurrent.futures"):
                thread.join()
        futures.wait([task for task, pid in pending.copy().items() if pid == os.getpid()])


@contextmanager
def _command_line(argv: list[str], folder: Path) -> Iterator[None]:
    before = sys.argv, sys.path
    sys.argv, sys.path = argv, [str(folder), *sys.path]
    try:
        yield
    finally:
        sys.argv, sys.path = before


def _find_script(name: str) -> Callable[[], object]:
    path = Path(name)
    if not (path.is_file() or (path / "__main__.py").is_file()):
        if name.isidentifier() and not path.exists() and importlib.util.find_spec(name):
            raise UsageError(f"there is no script {name!r}; to run the module, write: gpuemu run -m {name}")
        raise unknown("script", name, map(str, path.parent.glob("*.py")))
    if path.is_file():
        with os_errors(f"cannot read {name}"), path.open("rb") as file:
            if file.read(4) == b"\x7fELF":
                raise UsageError(f"{name} is a compiled program; give `gpuemu run` its source")
    return lambda: runpy.run_path(os.path.abspath(name), run_name="__main__")


def _find_module(name: str) -> Callable[[], object]:
    # Only the top package: looking deeper would import it before the emulation has begun.
    top = name.partition(".")[0]
    if not top.isidentifier() or importlib.util.find_spec(top) is None:
        import pkgutil

        raise unknown("module", top or name, (each.name for each in pkgutil.iter_modules()))
    return lambda: runpy.run_module(name, run_name="__main__", alter_sys=True)


def _status_of(start: Callable[[], object]) -> int:
    try:
        start()
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return int(request.code or 0)
        print(request.code, file=sys.stderr)  # noqa: T201 - the script's own output
        return EXIT_FAULT
    except BuildError:  # bad input, which gets one line
        raise
    except Exception as error:  # noqa: BLE001 - shown, as Python would show it
        if not _show(error) and isinstance(error, ImportError):
            raise UsageError(str(error)) from None
        return EXIT_UNJUDGED if isinstance(error, Unsupported) else EXIT_FAULT
    return EXIT_PASSED


def _show(error: Exception) -> bool:
    """Print the traceback without the emulator's frames. False if the user's code never started."""
    report = traceback.TracebackException.from_exception(error)
    plugins = (module for name, module in list(sys.modules.items()) if re.fullmatch(r"gpuemu_\w+", name))
    folders = (folder + os.sep for plugin in plugins for folder in getattr(plugin, "__path__", ()))
    ours = (*folders, "<frozen runpy>", runpy.__file__)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    if isinstance(error, ImportError) and not report.stack:
        return False
    show("".join(report.format()).rstrip("\n"), on_stderr=True)
    return True
