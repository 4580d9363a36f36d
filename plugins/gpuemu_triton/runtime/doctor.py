"""The emulator's lines in `gpuemu doctor`."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from gpuemu_core.sdk.basics import Capability, one_line
from gpuemu_core.sdk.kernels import emulate
from gpuemu_device.archs import ARCHS
from gpuemu_triton.runtime import versions


def _count_up(out):  # type: ignore[no-untyped-def]  # Triton reads annotations as argument types
    lanes = tl.arange(0, 4)
    tl.store(out + lanes, lanes)


def capabilities() -> list[Capability]:
    warning = versions.untested(triton.__version__, torch.__version__)
    tested = Capability("Triton", warning is None, warning or f"{triton.__version__}, a tested version")
    return [tested, *_engines()]


def _engines() -> list[Capability]:
    try:
        with emulate() as session:
            out = torch.empty(4, dtype=torch.int32, device="cuda")
            triton.jit(_count_up)[(1,)](out)
            values = out.tolist()
    except Exception as error:  # noqa: BLE001 - reported as not working
        return [Capability("emulator", False, f"a test kernel failed: {one_line(error)}")]
    if values != [0, 1, 2, 3]:
        return [Capability("emulator", False, f"a test kernel gave {values}")]
    record = session.record()
    is_compared = any(run.engine == "ptx" for run in record.engine_runs)
    return [
        Capability("emulator", True, f"ran a test kernel; archs {', '.join(ARCHS)}"),
        Capability(
            "Triton's compiled code", is_compared, "ran it too" if is_compared else record.warnings[-1]
        ),
    ]
