"""`torch.compile` inside a session: for the emulated GPU, or out of sight on a real one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from gpuemu_device.patches import Patch, around, stand_in
from gpuemu_device.recording import Recording, current, emulating
from gpuemu_device.torch_cuda.modes import is_compiling, is_tracing

_COUNT = "set_fullgraph_compiled_frame_count"
_OPERATORS = ("torch._higher_order_ops", "torch.nn.attention.flex_attention")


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


def _is_torchs_own_call() -> bool:
    """Eager `torch.cond` and FlexAttention go through Dynamo, but generate nothing. Nor does `torch.export`."""
    if not emulating() or is_compiling():
        return False
    frame: Any = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(
        ("gpuemu_device", "torch._dynamo")
    ):
        frame = frame.f_back
    return is_tracing() or str(frame.f_globals.get("__name__")).startswith(_OPERATORS)


def _choose_callback(original: Callable[[Any], Any], callback: Any) -> Any:
    session = current()
    if session is None or callback in (None, False) or isinstance(callback, _Callback):
        return original(callback)
    if session.arch is None:
        session.unseen = True
        return original(callback)
    if _is_torchs_own_call():
        return None
    session.compiled_code_ran = bool(session.compiled_code_ran)
    chosen = original(callback)
    return _Callback(chosen, session) if chosen else chosen


def patches(eval_frame: Any) -> list[Patch]:
    found = [around(eval_frame, "_callback_from_stance", _choose_callback)]
    if hasattr(eval_frame, _COUNT):  # or fullgraph=True complains that nothing was compiled
        found.append(stand_in(eval_frame, _COUNT, lambda count: 0, _is_torchs_own_call))
    return found
