"""What is said of undefined values when they reach the host."""

from __future__ import annotations

import numpy as np

from gpuemu_core.sdk.basics import KernelFault
from gpuemu_device.buffers import UNWRITTEN, View


def undefined_states(view: View) -> np.ndarray | None:
    """The state of each element, or None if all are defined."""
    if view.buffer.defined:
        return None
    states = view.states()
    return states if states.any() else None


def require_untainted(view: View, states: np.ndarray, what: str) -> None:
    """Bytes that are merely unwritten may be padding. Those computed from such bytes are a wrong result."""
    tainted = states & np.uint8(UNWRITTEN - 1) != 0
    if not tainted.any():
        return
    origin = dict(view.buffer.origin or {})
    count = f"{np.count_nonzero(tainted) * view.itemsize} of {tainted.size * view.itemsize} bytes of {what}"
    first = f"the first at byte {int(np.argmax(tainted)) * view.itemsize}"
    if "race" in origin:
        raise KernelFault("race", f"{count} depend on a race, {first}: {origin['race']}", origin)
    text = f"{count} were computed from memory that was never written, {first}"
    if "kernel" in origin:
        text += f"; read by {origin['kernel']}"
        text += " at {file}:{line}".format_map(origin) if "line" in origin else ""
        labels = {"program": "block", "thread": "thread", "argument": "from", "offset": "offset"}
        parts = [f"{label} {_spelt(origin[key])}" for key, label in labels.items() if key in origin]
        text += f" ({', '.join(parts)})" if parts else ""
    raise KernelFault("uninitialised_read", text, origin)


def _spelt(value: object) -> str:
    return f"({','.join(map(str, value))})" if isinstance(value, list) else str(value)
