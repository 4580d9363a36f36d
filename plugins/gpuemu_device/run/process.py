"""Emulating a whole process: this thread, the threads that it starts, and its Python children."""

from __future__ import annotations

import atexit
import functools
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from gpuemu_core.sdk.kernels import SessionRequest, find_engines, require_session
from gpuemu_device.recording import Recording
from gpuemu_device.run import ledger

_CHILD_VARIABLE = "_GPUEMU_RUN"
_CHILDREN = Path(__file__).with_name("children")


@contextmanager
def emulated_process(arch: str, timeout: float, ledger_path: str) -> Iterator[None]:
    for engine in find_engines("emulated"):
        for variable in engine.bypasses:
            os.environ.pop(variable, None)
    path = [str(_CHILDREN), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    for_children = {
        _CHILD_VARIABLE: json.dumps([arch, timeout, ledger_path]),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(path)),
    }
    request = SessionRequest(arch=arch, timeout=timeout, spans="program")
    with require_session(request) as session, mock.patch.dict(os.environ, for_children):
        assert isinstance(session, Recording)
        session.tell = functools.partial(ledger.append, ledger_path)
        for warning in session.warnings:
            session.tell("warning", warning)
        yield


def emulate_child(settings: str) -> None:
    if find_engines("emulated"):
        stack = ExitStack()
        stack.enter_context(emulated_process(*json.loads(settings)))
        atexit.register(stack.close)
