"""GPUEMU_WATCH: checking code that has no decorator.

A `.pth` file runs `install` in every Python process that has the variable, a server's workers included. That is
before the program has set up numpy or its logging, so nothing heavy is imported until a watched module is.
"""

from __future__ import annotations

import atexit
import functools
import importlib
import importlib.util
import inspect
import logging
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from gpuemu_core.base.errors import UsageError, one_line, unknown
from gpuemu_core.live.watch import presets
from gpuemu_core.live.watch.arrivals import on_arrival

_SEPARATOR = re.compile(r"[,;\n](?![^()]*\))")
_ENTRY = re.compile(r"([\w./\\-]+)\s*:\s*([\w.]+)\s*(?:=\s*(\S.*))?")


@dataclass(frozen=True)
class Watch:
    module: str
    path: str  # a function, or Class.method
    op: str | None

    def __str__(self) -> str:
        return f"{self.module}:{self.path}"


_unapplied: set[Watch] = set()


@functools.cache
def install() -> None:
    if os.environ.get("GPUEMU_MODE", "").strip().lower() in ("off", "0", "false", "no", "none"):
        return
    for text in _SEPARATOR.split(os.environ.get("GPUEMU_WATCH", "").strip().strip("'\"")):
        if text.strip().lower() in ("", "0", "false", "no", "off", "none"):
            continue
        if text.strip().lower() == "auto":
            presets.await_frameworks()
            continue
        if (match := _ENTRY.fullmatch(text.strip())) is None:
            _complain(f"cannot read {text.strip()!r}; write module:function=op")
            continue
        module = re.sub(r"[/\\]", ".", match[1].removesuffix(".py")).strip(".")
        watch = Watch(module, match[2], match[3])
        _unapplied.add(watch)
        on_arrival(module, functools.partial(_apply, watch))
    if _unapplied:
        atexit.register(_report_unapplied)
        if _script_watches() and sys.gettrace() is None:
            _follow_script()


def _apply(watch: Watch, module: ModuleType) -> None:
    _unapplied.discard(watch)
    try:
        _decorate(watch, module)
    except Exception as error:  # noqa: BLE001 - this runs inside the program's own import
        _complain(f"{watch} is not checked: {error if isinstance(error, UsageError) else one_line(error)}")


def _decorate(watch: Watch, module: ModuleType) -> None:
    from gpuemu_core.live import config
    from gpuemu_core.live.contracts import Request
    from gpuemu_core.live.decorator import decorate
    from gpuemu_core.model.op import Op
    from gpuemu_core.project.targets import portable

    if config.current().mode == "off":
        return
    path, _, name = watch.path.rpartition(".")
    holder = _follow(module, path) if path else module
    kernel = _follow(holder, name)
    kernel = inspect.getattr_static(holder, name) if isinstance(holder, type) else kernel
    op: Any = watch.op
    reference, op_target = None, op
    if op is not None and ":" in op.partition("(")[0] and "->" not in op:
        source, _, member = op.partition(":")
        is_here = source.strip() == watch.module
        op = _follow(module if is_here else importlib.import_module(source.strip()), member.strip())
        if not isinstance(op, Op):
            op, reference, op_target = None, op, ""
    is_script = module.__name__ == "__main__" and getattr(module, "__file__", None)
    target = f"{portable(Path(str(module.__file__)))}:{watch.path}" if is_script else str(watch)
    request = Request(
        reference=reference, name=watch.path, target=None if path else target, op_target=op_target
    )
    setattr(holder, name, decorate(kernel, request, op))


def _follow(value: Any, path: str) -> Any:
    for name in path.split("."):
        if not hasattr(value, name):
            raise unknown("name", name, [other for other in dir(value) if not other.startswith("__")])
        value = getattr(value, name)
    return value


def _script_watches() -> list[Watch]:
    """Those that name the program's main script, which is run and never imported."""
    words = {os.path.basename(word).removesuffix(".py") for word in sys.orig_argv[1:]}
    return [watch for watch in _unapplied if watch.module in words or watch.module == "__main__"]


def _follow_script() -> None:
    """Step through the script's top level until the watched functions exist, then stop tracing."""

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        if frame.f_globals.get("__name__") != "__main__" or frame.f_code.co_name != "<module>":
            return None
        spec = frame.f_globals.get("__spec__")
        name = spec.name if spec else os.path.basename(frame.f_code.co_filename).removesuffix(".py")
        waiting[:] = [watch for watch in waiting if watch.module in (name, "__main__")]
        return on_line(frame, event, argument)

    def on_line(frame: FrameType, event: str, argument: object) -> Any:
        for watch in list(waiting):
            needed = [watch.path, *re.findall(rf"^{re.escape(watch.module)}\s*:\s*(\w+)", watch.op or "")]
            if all(name.partition(".")[0] in frame.f_globals for name in needed) or event == "return":
                waiting.remove(watch)
                _apply(watch, sys.modules["__main__"])
        if not waiting:
            sys.settrace(None)
        return on_line if waiting else None

    waiting = _script_watches()
    sys.settrace(on_call)


def _report_unapplied() -> None:
    """Helper processes never import the kernels either, so only a module that does not exist is a slip."""
    is_helper = any("multiprocessing" in word for word in sys.orig_argv[1:4])
    for watch in sorted(_unapplied, key=str) if not is_helper else ():
        parent = watch.module
        while "." in parent and parent.rpartition(".")[0] not in sys.modules:
            parent = parent.rpartition(".")[0]
        try:
            exists = importlib.util.find_spec(parent) is not None
        except (ImportError, ValueError):
            exists = False
        if not exists:
            _complain(f"{watch} was not checked: there is no module {parent!r}")


def _complain(message: str) -> None:
    logging.getLogger("gpuemu").error("gpuemu: GPUEMU_WATCH: %s", message)
