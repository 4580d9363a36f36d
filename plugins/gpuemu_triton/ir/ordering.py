"""What makes two runs of one launch differ, or makes a second run do harm."""

from __future__ import annotations

from gpuemu_triton.ir.flow import acquires
from gpuemu_triton.ir.program import Program

_ATOMIC_EXCHANGE = 10


def prints(program: Program) -> bool:
    return any(op.name == "tt.print" for op in program.flow.ops)


def depends_on_order(program: Program) -> bool:
    """Whether its atomics let the order of programs change its results by more than rounding."""
    return any(
        acquires(op)
        or op.name in ("tt.atomic_cas", "tt.atomic_store")
        or op.attributes.get("atomic_rmw_op") == _ATOMIC_EXCHANGE
        for op in program.flow.ops
    )
