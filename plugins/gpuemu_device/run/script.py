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
from contextlib import contextmanager
from pathlib import Path

from gpuemu_core.base.errors import (
    EXIT_FAULT,
    EXIT_PASSED,
    EXIT_UNJUDGED,
    KernelFault,
    Unsupported,
    UsageError,
    unknown,
)
from gpuemu_core.plugin.device import SessionRequest
from gpuemu_device.archs import find_arch
from gpuemu_device.recording import Recording

MAX_LISTED = 10


def run(target: str, arguments: Sequence[str], *, module: bool, request: SessionRequest) -> int:
    """Returns the exit status."""
    folder = Path.cwd() if module else Path(target).resolve().parent
    with _command_line([target, *arguments], folder):
        start = _find_module(target) if module else _find_script(target)
        from gpuemu_device.run.process import emulated_process

        running = set(threading.enumerate())
        with emulated_process(request) as sessions:
            status = _status_of(start)
            for thread in set(threading.enumerate()) - running:
                _wait_for(thread)
    _summarise(sessions, find_arch(request.arch).name)
    return status or (EXIT_FAULT if any(session.faults for session in sessions) else EXIT_PASSED)


def _wait_for(thread: threading.Thread) -> None:
    """As Python does at exit. An executor's idle workers end only once Python really exits."""
    target = getattr(thread, "_target", None)
    owner = getattr(target, "__module__", None) or type(thread).__module__
    if not thread.daemon and not owner.startswith("concurrent.futures"):
        thread.join()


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
        print(request.code, file=sys.stderr)
        return EXIT_FAULT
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
    print("".join(report.format()), end="", file=sys.stderr)
    return True


def _summarise(sessions: Sequence[Recording], arch: str) -> None:
    sys.stdout.flush()
    launches = [launch for session in sessions for launch in session.launches]
    faults = [fault for session in sessions for fault in session.faults]
    _list("warning", [warning for session in sessions for warning in session.warnings])
    _list("finding", [f"{fault.kind}: {fault}{_config(fault)}" for fault in faults])
    kernels = len({launch.kernel for launch in launches})
    if launches:
        counts = f"{_count(len(launches), 'launch', 'launches')} of {_count(kernels, 'kernel', 'kernels')}"
    else:
        counts = "this process launched no kernel"
    print(f"gpuemu: emulated {arch}: {counts}, {_count(len(faults), 'finding', 'findings')}", file=sys.stderr)


def _config(fault: KernelFault) -> str:
    return f" (autotune config: {fault.details['config']})" if "config" in fault.details else ""


def _list(label: str, messages: Sequence[str]) -> None:
    distinct = list(dict.fromkeys(messages))
    for message in distinct[:MAX_LISTED]:
        print(f"gpuemu: {label}: {message}", file=sys.stderr)
    if len(distinct) > MAX_LISTED:
        print(f"gpuemu: and {len(distinct) - MAX_LISTED} more", file=sys.stderr)


def _count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"
