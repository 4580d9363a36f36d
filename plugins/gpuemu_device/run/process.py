"""Emulating a whole process: this thread, the threads that it starts, and its Python children."""

from __future__ import annotations

import atexit
import functools
import json
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from gpuemu_core.sdk.kernels import SessionRequest, find_engines, require_session
from gpuemu_device.patches import PatchSet, around
from gpuemu_device.recording import Recording
from gpuemu_device.run import ledger

_CHILD_VARIABLE = "_GPUEMU_RUN"
_CHILDREN = Path(__file__).with_name("children")


@contextmanager
def emulated_process(arch: str, engine: str, timeout: float, ledger_path: str) -> Iterator[None]:
    for language in find_engines("emulated"):
        for variable in language.bypasses:
            os.environ.pop(variable, None)
    settings = json.dumps([arch, engine, timeout, ledger_path])

    def emulating(environment: Mapping[str, str]) -> dict[str, str]:
        path = [str(_CHILDREN), *filter(None, os.fspath(environment.get("PYTHONPATH", "")).split(os.pathsep))]
        return {**environment, _CHILD_VARIABLE: settings, "PYTHONPATH": os.pathsep.join(dict.fromkeys(path))}

    def start(original: Callable[..., None], /, *args: Any, env: Any = None, **kwargs: Any) -> None:
        original(*args, **kwargs, **({} if env is None else {"env": emulating(env)}))

    request = SessionRequest(arch=arch, engine=engine, timeout=timeout, spans="program")
    with (
        require_session(request) as session,
        mock.patch.dict(os.environ, emulating(os.environ)),
        PatchSet([around(subprocess.Popen, "__init__", start)]),
    ):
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
