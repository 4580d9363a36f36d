"""Starts emulating in a child of `gpuemu run`, such as a pytest-xdist worker, once it imports torch."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_kept_open: list[Any] = []


def _start(settings: str) -> None:
    if "gpuemu_device.sessions.emulated" in sys.modules or "gpuemu_device.sessions.real_gpu" in sys.modules:
        return  # gpuemu itself is importing torch, to open a session of its own
    if importlib.util.find_spec("gpuemu_device") is None:
        return  # another environment's Python
    import atexit

    from gpuemu_core.plugin.device import SessionRequest
    from gpuemu_device.run.process import emulated_process

    arch, timeout = settings.split()
    process = emulated_process(SessionRequest(arch=arch, timeout=float(timeout)))
    process.__enter__()
    _kept_open.append(process)
    atexit.register(process.__exit__, None, None, None)


class _AfterTorch:
    def __init__(self, settings: str) -> None:
        self._settings = settings

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_start(module: Any) -> None:
                execute(module)
                if module.__name__ == "torch":
                    _start(self._settings)

            spec.loader.exec_module = execute_and_start
        return spec


def _run_the_shadowed_one() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    rest = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if "_GPUEMU_RUN" in os.environ:
        sys.meta_path.insert(0, _AfterTorch(os.environ["_GPUEMU_RUN"]))
    _run_the_shadowed_one()
