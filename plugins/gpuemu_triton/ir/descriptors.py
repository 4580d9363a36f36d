"""Tensor descriptors reach the engine as plain pointers. Assertions keep what the hardware, TMA, asks of them."""

from __future__ import annotations

from gpuemu_triton.ir.flow import ACCESSES
from gpuemu_triton.ir.model import Op

ALIGNMENT = 16  # bytes
_WHY = f"is not a multiple of {ALIGNMENT} bytes, which TMA requires from sm_90 on"
MISALIGNED_LAYOUT = f"a tensor descriptor's base or stride {_WHY}"
MISALIGNED_LOAD = f"loads through a tensor descriptor at a last offset that {_WHY}"
MISALIGNED_STORE = f"stores through a tensor descriptor at a last offset that {_WHY}"
NEGATIVE_STORE = "stores through a tensor descriptor at a negative offset, which TMA refuses from sm_90 on"
EMPTY = "uses a tensor descriptor with a size of 0, which TMA refuses from sm_90 on"
DEMANDS = (MISALIGNED_LAYOUT, MISALIGNED_LOAD, MISALIGNED_STORE, NEGATIVE_STORE, EMPTY)


def is_tma_store(access: Op) -> bool:
    """Such a store, or atomic, is the first access after its assertion."""
    for op in reversed(access.block.ops[: access.block.ops.index(access)]):
        if op.name in ACCESSES or op.attributes.get("message") == MISALIGNED_STORE:
            return op.name == "tt.assert"
    return False
