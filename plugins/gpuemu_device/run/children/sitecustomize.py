"""Starts emulating in a child of `gpuemu run`, such as a pytest-xdist worker, once it imports torch."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys


def _emulate_after_torch(settings: str) -> None:
    from gpuemu_core.sdk.basics import when_imported

    def start(torch: object) -> None:
        from gpuemu_device.run.process import emulate_child

        emulate_child(settings)

    when_imported("torch", start)


def _run_the_shadowed_one() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    rest = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    # Another environment's Python has no gpuemu.
    if "_GPUEMU_RUN" in os.environ and importlib.util.find_spec("gpuemu_device"):
        _emulate_after_torch(os.environ["_GPUEMU_RUN"])
    _run_the_shadowed_one()
