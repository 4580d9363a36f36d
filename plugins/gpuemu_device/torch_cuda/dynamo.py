"""`torch.compile` inside a session: eager on the emulator, and out of sight on a real GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpuemu_device.patches import Patch, around, stand_ins
from gpuemu_device.recording import current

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


def patches(eval_frame: Any) -> list[Patch]:
    return [
        around(eval_frame, "_callback_from_stance", _choose_callback),
        # Otherwise fullgraph=True complains that nothing was compiled.
        *stand_ins(eval_frame, {"set_fullgraph_compiled_frame_count": lambda count: 0}),
    ]
