"""Reaching the main script, which is run and never imported: its top level is traced for a while."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from types import FrameType, ModuleType
from typing import Any

from gpuemu_core.live.watch import processes
from gpuemu_core.live.watch.entries import has_wildcard

_MAINS = ("__main__", "__mp_main__")  # the second in a worker that multiprocessing spawned

_waiting: list[tuple[str, str, Callable[[ModuleType], None]]] = []
_running: list[str] = []


def when_defined(module: str, name: str, callback: Callable[[ModuleType], None]) -> None:
    """If the script is that module, calls back as it defines each name that matches."""
    words = {os.path.basename(word).removesuffix(".py") for word in sys.orig_argv[1:]}
    may_match = module == "__main__" or any(fnmatchcase(word, module) for word in words)
    if (may_match or processes.is_spawned()) and sys.gettrace() in (None, _on_call):
        _waiting.append((module, name, callback))
        sys.settrace(_on_call)


def is_script(module: str) -> bool:
    return module == "__main__" or module in _running


def _on_call(frame: FrameType, event: str, argument: object) -> Any:
    code, home = frame.f_code, frame.f_globals.get("__name__")
    if code.co_name == "_bootstrap" and home == "multiprocessing.process":  # this worker runs no script
        sys.settrace(None)
    if home not in _MAINS or code.co_name != "<module>" or (home == "__main__" and processes.is_spawned()):
        return None
    spec = frame.f_globals.get("__spec__")
    script = spec.name if spec else os.path.basename(code.co_filename).removesuffix(".py")
    if script in ("gpuemu", "gpuemu.__main__"):  # `gpuemu run` is yet to start the user's
        return None
    _running.append(script)
    return _Stepper(frame, script).on_line(frame, event, argument)


class _Stepper:
    def __init__(self, frame: FrameType, script: str) -> None:
        import dis

        stored = {each.argval for each in dis.get_instructions(frame.f_code) if each.opname == "STORE_NAME"}
        self._waiting: list[tuple[set[str], Callable[[ModuleType], None]]] = []
        for module, pattern, callback in _waiting:
            if module == "__main__" or fnmatchcase(script, module):
                names = {name for name in stored if fnmatchcase(name, pattern)}
                # Tracing slows the program, so it goes on only for a name that must come.
                is_search = has_wildcard(module + pattern)
                self._waiting.append((names or {"__name__" if is_search else pattern}, callback))

    def on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        for each in list(self._waiting):
            names, callback = each
            defined = names & frame.f_globals.keys()
            if defined or event == "return":
                names -= defined
                if not names or event == "return":
                    self._waiting.remove(each)
                callback(sys.modules[frame.f_globals["__name__"]])
        if not self._waiting:
            sys.settrace(None)
        return self.on_line if self._waiting else None
