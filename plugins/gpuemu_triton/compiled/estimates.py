"""What a kernel's compiled code will probably be like, told from its TTIR alone."""

from __future__ import annotations

import functools
import math

from gpuemu_ptx.engine.layout import WARP
from gpuemu_triton.ir.flow import LOOPS, MOVES
from gpuemu_triton.ir.model import Op, Value
from gpuemu_triton.ir.program import Program

_DOTS = ("tt.dot", "tt.dot_scaled")
_IEEE = 2  # of MLIR's InputPrecision
_PRODUCTS_IN_AN_MMA = 64  # for each thread, with the loads that feed it
_WHOLE_TILE_OPS = (*_DOTS, "tt.trans", "tt.gather", "tt.reshape", "tt.cat", "tt.histogram", "tt.scan")


def _elements(value: Value) -> int:
    return math.prod(value.type.shape)


def _bytes(value: Value) -> int:
    return _elements(value) * (8 if value.type.is_pointer else value.type.itemsize)


def _work(op: Op) -> int:
    if op.name in _DOTS:
        products = _elements(op.result) * op.operands[0].type.shape[-1]
        is_scalar = op.operands[0].type.bits >= 32 and op.attributes.get("inputPrecision", _IEEE) == _IEEE
        return products if is_scalar else products // _PRODUCTS_IN_AN_MMA
    if op.name in MOVES or op.name in LOOPS or op.name in ("arith.constant", "scf.yield"):
        return 0
    return max(map(_elements, (*op.operands, *op.results)), default=1)


@functools.lru_cache(maxsize=1024)
def instructions(program: Program, warps: int) -> int:
    """Within a factor of about two."""
    return sum(-(-_work(op) // (warps * WARP)) for op in program.flow.ops)


def trips(program: Program, longest_axis: int, programs: int) -> float:
    """As if its loops shared the longest axis of any argument among the programs, a tile at a time."""
    return max(1.0, longest_axis / programs / _tile_in_loops(program))


@functools.lru_cache(maxsize=1024)
def _tile_in_loops(program: Program) -> float:
    loads = (op for op in program.flow.ops if op.name == "tt.load")
    looped = (op for op in loads if any(each.name in LOOPS for each in op.ancestors()))
    return max((max(op.result.type.shape, default=1) for op in looped), default=math.inf)


@functools.lru_cache(maxsize=1024)
def most_shared_bytes(program: Program, stages: int) -> int:
    """Generous: every load in a loop is buffered at each stage, and every tile that is rearranged is held whole."""
    total = 0
    for op in program.flow.ops:
        loops = [each for each in op.ancestors() if each.name in LOOPS]
        depth = max([stages, *(int(each.attributes.get("tt.num_stages", 0)) for each in loops)])
        if op.name == "tt.load":
            total += _bytes(op.result) * (depth if loops else 1)
        elif op.name == "tt.store":
            total += _bytes(op.operands[1])
        elif op.name in _WHOLE_TILE_OPS:
            total += sum(map(_bytes, op.operands[:2]))
    return total
