"""The state that the rules share while one program is lowered."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_core.sdk.kernels import Site
from gpuemu_device.llvm.builder import BITS, Val
from gpuemu_device.sanitizer.layout import UNDEFINED
from gpuemu_triton.engine.lowering import emit
from gpuemu_triton.engine.lowering.assembler import Assembler, Handler
from gpuemu_triton.engine.lowering.tiles import Shape, Tensor, Tile
from gpuemu_triton.engine.native import steps
from gpuemu_triton.engine.native.compute import Formula
from gpuemu_triton.ir.model import Block, Op, Type, Value
from gpuemu_triton.ir.program import Program

Rule = Callable[["Lowering", Op], Sequence[Tensor]]


def _union(*taints: Val) -> Val:
    return reduce(lambda a, b: a | b, taints)


def _undefined(*taints: Val) -> Val:
    return _union(*taints) & UNDEFINED


UNION = Formula(_union)
UNDEFINED_UNION = Formula(_undefined)


@dataclass
class Lowering:
    program: Program
    exact: bool
    asm: Assembler
    rules: Mapping[str, Rule]
    marks: Tile  # the address of the launch's marks of coverage, or 0
    values: dict[Value, Tensor] = field(default_factory=dict)
    sites: list[Op] = field(default_factory=list)  # the memory accesses, by number
    # The number of each site of coverage, and the outcomes that it cannot have.
    marked: dict[Site, tuple[int, frozenset[str]]] = field(default_factory=dict)

    def refuse(self, what: str) -> Unsupported:
        place = self.asm.op.location
        return Unsupported(f"the emulator does not support {what}, in {self.program.name} at {place}")

    def run(self, ops: Sequence[Op]) -> None:
        outer = self.asm.op
        for op in ops:
            self.asm.op = op
            if op.name not in self.rules:
                raise self.refuse(f"the op {op.name}")
            self.bind(op.results, self.rules[op.name](self, op))
        self.asm.op = outer

    def run_block(self, block: Block, arguments: Sequence[Tensor]) -> list[Tensor]:
        """All but its last op, whose operands this gives."""
        self.bind(block.arguments, arguments)
        self.run(block.ops[:-1])
        return self.operands(block.ops[-1])

    def bind(self, values: Sequence[Value], tensors: Sequence[Tensor]) -> None:
        self.values.update(zip(values, tensors, strict=True))

    def operands(self, op: Op) -> list[Tensor]:
        return [self.values[value] for value in op.operands]

    def lane(self, type: Type) -> str:
        """The type of a register's elements."""
        if type.is_float:
            return "double" if self.exact or type.element == "f64" else "float"
        lane = "i64" if type.is_pointer else type.element
        if lane not in BITS:
            raise self.refuse(f"the type {type.element}")
        return lane

    def rounding(self, type: Type) -> str | None:
        """The format that results of this type are rounded to, if their register does not do it."""
        kept = self.program.rounds_loop_sums and self.asm.op in self.program.precision.loop_sums
        return type.element if type.is_narrow and (not self.exact or type.bits == 8 or kept) else None

    def taint(self, tensor: Tensor) -> Tile:
        return tensor.taint or self.asm.constant("i8", 0, tensor.shape)

    def on_taints(self, formula: Formula, tiles: Sequence[Tile]) -> Tile:
        with self.asm.only(tracking=True):
            return emit.apply(self.asm, formula, tiles, "i8")

    def joint_taint(self, tensors: Sequence[Tensor], keep_wraps: bool = False) -> Tile | None:
        taints = [tensor.taint for tensor in tensors if tensor.taint]
        if not taints:
            return None
        only_floats = all(tensor.data.lane in ("float", "double") for tensor in tensors if tensor.taint)
        if len(taints) > 1 or not (keep_wraps or only_floats):
            taints = [self.on_taints(UNION if keep_wraps else UNDEFINED_UNION, taints)]
        return taints[0].broadcast(emit.common_shape([tensor.data for tensor in tensors]))

    def apply(self, formula: Formula, tensors: Sequence[Tensor], lane: str) -> Tensor:
        data = emit.apply(self.asm, formula, [tensor.data for tensor in tensors], lane)
        return Tensor(data, self.joint_taint(tensors))

    def move(self, tensor: Tensor, change: Callable[[Tile], Tile]) -> Tensor:
        """Rearrange the elements and their taints alike, with steps that may emit instructions."""
        data = change(tensor.data)
        with self.asm.only(tracking=True):
            return Tensor(data, change(tensor.taint) if tensor.taint else None)

    def new(self, lane: str, shape: Shape) -> Tensor:
        data = self.asm.new(lane, shape)
        with self.asm.only(tracking=True):
            return Tensor(data, self.asm.new("i8", shape))

    def variables(self, values: Sequence[Value]) -> list[Tensor]:
        return [self.new(self.lane(value.type), value.type.shape) for value in values]

    def assign(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        pairs = list(zip(targets, sources, strict=True))
        emit.assign(self.asm, [(target.data, source.data) for target, source in pairs])
        with self.asm.only(tracking=True):
            emit.assign(self.asm, [(t.taint, self.taint(source)) for t, source in pairs if t.taint])

    def call_if_any(self, flags: Tile, handler: Handler, reads: Sequence[Tile] = ()) -> None:
        packed = emit.dense(self.asm, flags)
        self.asm.emit(steps.call_if_any(), packed.count, packed, handler=handler, reads=[flags, *reads])

    def require_defined(self, tensor: Tensor, use: str) -> None:
        if tensor.taint:
            flags = self.on_taints(UNDEFINED_UNION, [tensor.taint])
            with self.asm.only(tracking=True):
                self.call_if_any(flags, lambda call: call.undefined_use(call.array(flags), use))
