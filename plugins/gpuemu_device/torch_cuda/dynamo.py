"""`torch.compile` inside a session: for the emulated GPU, or out of sight on a real one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import Recording, current
from gpuemu_device.torch_cuda.modes import is_compiling, is_tracing


class _Callback:
    """What Dynamo calls to compile a frame. It keeps compiled code apart by whether callbacks are equal."""

    def __init__(self, callback: Any, session: Recording) -> None:
        self._callback = callback
        self._key = torch._dynamo.eval_frame.innermost_backend(callback), session.arch

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Callback) and self._key == other._key

    def __call__(self, frame: Any, *args: Any) -> Any:
        from gpuemu_device.torch_cuda.compiler.frames import compile_frame  # which imports all of Dynamo

        return compile_frame(self._callback, frame, *args)


def _choose_callback(original: Callable[[Any], Any], callback: Any) -> Any:
    session = current()
    if session is None or callback in (None, False) or isinstance(callback, _Callback):
        return original(callback)
    if session.arch is None:
        session.unseen = True
        return original(callback)
    if is_tracing() and not is_compiling():
        return original(callback)  # `torch.export` or `opcheck` asks, whose fake tensors are the CPU's
    session.compiled_code_ran = bool(session.compiled_code_ran)
    chosen = original(callback)
    return _Callback(chosen, session) if chosen else chosen


def patches(eval_frame: Any) -> list[Patch]:
    return [around(eval_frame, "_callback_from_stance", _choose_callback)]
