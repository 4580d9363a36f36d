"""`torch.compile` inside a session: eager on the emulator, and out of sight on a real GPU."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from gpuemu_device.patches import Patch, PatchSet, around, stand_ins
from gpuemu_device.recording import current

_DYNAMO = "torch._dynamo.eval_frame"
EAGER_WARNING = (
    "torch.compile runs eagerly under emulation: Triton kernels that the function launches are checked, "
    "but no compiler-generated code is"
)


def _choose_callback(original: Callable[[Any], Any], callback: Any) -> Any:
    session = current()
    if session is None or callback in (None, False):
        return original(callback)
    if session.arch is None:
        session.unseen = True
        return original(callback)
    session.warn(EAGER_WARNING)
    return None


@functools.cache
def _patch_dynamo(patches: PatchSet) -> None:
    dynamo = sys.modules[_DYNAMO]
    patches.extend(
        [
            around(dynamo, "_callback_from_stance", _choose_callback),
            # Otherwise fullgraph=True complains that nothing was compiled.
            *stand_ins(dynamo, {"set_fullgraph_compiled_frame_count": lambda count: 0}),
        ]
    )


def patch_if_loaded(patches: PatchSet) -> None:
    """Importing the compiler takes seconds, so it is patched only once somebody else has."""
    if hasattr(sys.modules.get(_DYNAMO), "_callback_from_stance"):
        _patch_dynamo(patches)


def watch_for_loading(patches: PatchSet) -> Patch:
    def compile_(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        if current():
            __import__(_DYNAMO)
        patch_if_loaded(patches)
        return compiled

    return around(torch, "compile", compile_)
