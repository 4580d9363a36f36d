"""A program, lowered once and launched many times."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from gpuemu_core.sdk.kernels import Visit
from gpuemu_device.coverage.tally import Chart
from gpuemu_device.sanitizer.regions import Use
from gpuemu_triton.engine.lowering import (
    accesses,
    arithmetic,
    control,
    hints,
    inline_asm,
    lanewise,
    libdevice,
    microscaling,
    python_ops,
    reductions,
    shapes,
)
from gpuemu_triton.engine.lowering.assembler import Assembler
from gpuemu_triton.engine.lowering.context import Lowering
from gpuemu_triton.engine.lowering.tiles import Tensor, Tile
from gpuemu_triton.engine.lowering.traced import TracedLowering
from gpuemu_triton.engine.native import steps
from gpuemu_triton.ir.flow import ATOMIC_WRITES, LOADS, acquires
from gpuemu_triton.ir.model import Op
from gpuemu_triton.ir.program import Program

MAX_FRAME_BYTES = 512 << 20
_RULES = {
    name: rule
    for module in (
        accesses,
        arithmetic,
        control,
        hints,
        lanewise,
        libdevice,
        microscaling,
        inline_asm,
        python_ops,
        reductions,
        shapes,
    )
    for name, rule in module.RULES.items()
}
_RULES_WITH_HINTS = {name: hints.checked(rule) for name, rule in _RULES.items()}


@dataclass(frozen=True)
class Executable:
    program: Program
    exact: bool
    asm: Assembler
    arguments: list[Tile]
    sites: list[Op]
    uses: dict[int | None, Use]  # by the IR's argument; None is through raw addresses
    synchronises: bool
    marks: Tile
    chart: Chart


def executable(program: Program, exact: bool, traced: bool = False) -> Executable:
    if (exact, traced) not in program.executables:
        program.executables.setdefault((exact, traced), _lower(program, exact, traced))
    found: Executable = program.executables[exact, traced]
    return found


def _lower(program: Program, exact: bool, traced: bool) -> Executable:
    entry = program.flow.entry
    asm = Assembler(entry)
    rules = _RULES_WITH_HINTS if program.hints.ops else _RULES
    lowering = (TracedLowering if traced else Lowering)(program, exact, asm, rules, asm.argument("i64"))
    if any(op.name == "tt.return" and op.operands for op in entry.walk()):
        raise lowering.refuse("a kernel that returns a value")
    arguments = [asm.argument(lowering.lane(value.type)) for value in entry.body().arguments]
    start = asm.place()
    asm.emit(steps.begin())
    if isinstance(lowering, TracedLowering):
        lowering.begin(arguments)
    control.run_function(lowering, entry, [Tensor(tile) for tile in arguments], [])
    asm.emit(steps.spend(), asm.work + 64)
    asm.emit(steps.jump(), start)
    asm.finish()
    if asm.frame_size > MAX_FRAME_BYTES:
        raise lowering.refuse(f"blocks that need more than {MAX_FRAME_BYTES >> 20} MiB at once")
    uses: dict[int | None, Use] = defaultdict(Use)
    for op, roots in program.flow.roots.items():
        size = op.operands[0].type.pointee.itemsize
        for root in roots:
            uses[root] |= Use(
                op.name in LOADS, op.name == "tt.store", op.name in ATOMIC_WRITES, acquires(op), size
            )
    synchronises = any(acquires(op) for op in program.flow.ops)
    chart = Chart(tuple(Visit(site, excused=excused) for site, (_, excused) in lowering.marked.items()))
    return Executable(
        program, exact, asm, arguments, lowering.sites, dict(uses), synchronises, lowering.marks, chart
    )
