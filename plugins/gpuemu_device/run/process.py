"""Emulating a whole process: this thread, the threads that it starts, and its Python children."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from gpuemu_core.plugin.device import SessionRequest
from gpuemu_core.plugin.emulation import find_engines
from gpuemu_device.patches import PatchSet, around
from gpuemu_device.recording import Recording
from gpuemu_device.sessions.emulated import emulated_session

CHILD_VARIABLE = "_GPUEMU_RUN"  # "ARCH TIMEOUT", read by children/sitecustomize.py
_CHILDREN = Path(__file__).with_name("children")


@contextmanager
def emulated_process(request: SessionRequest) -> Iterator[list[Recording]]:
    """Yields the sessions so far, one for each thread."""
    for engine in find_engines("emulated"):
        for variable in engine.bypasses:
            os.environ.pop(variable, None)
    sessions: list[Recording] = []

    def start_thread(original: Callable[[Any], None], thread: Any) -> None:
        with emulated_session(request) as session:
            sessions.append(session)
            original(thread)

    path = [str(_CHILDREN), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    for_children = {
        CHILD_VARIABLE: f"{request.arch.strip()} {request.timeout}",
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(path)),
    }
    # `run` would not do: subclasses override it.
    threads = PatchSet([around(threading.Thread, "_bootstrap_inner", start_thread)])
    with emulated_session(request) as main, threads, mock.patch.dict(os.environ, for_children):
        sessions.append(main)
        yield sessions
