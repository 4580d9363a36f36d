"""The instructions that compute on registers."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from gpuemu_device.llvm.builder import Val, size_of
from gpuemu_device.llvm.floats import round_to
from gpuemu_device.sanitizer.layout import LANES, Status
from gpuemu_triton.engine.native.steps import Step, instruction


@dataclass(frozen=True)
class Formula:
    """`function(*elements, *parameters)`, then rounded to a float format if one is given."""

    function: Callable[..., Val]
    parameters: tuple[Hashable, ...] = ()
    rounding: str | None = None

    def __call__(self, *elements: Val) -> Val:
        result = self.function(*elements, *self.parameters)
        return round_to(result, self.rounding) if self.rounding else result


@instruction
def scalar(step: Step, formula: Formula, types: tuple[str, ...], result: str, alarm: Formula | None) -> None:
    """Operands: the result, then the inputs. Where `alarm` holds, taints have to be tracked."""
    target = step.register()
    elements = [step.register().load(type) for type in types]
    if alarm:
        with step.fn.when(alarm(*elements)):
            step.stop(Status.NEEDS_TRACKING)
    target.store(_as(formula(*elements), result))


@instruction
def elementwise(
    step: Step,
    formula: Formula,
    types: tuple[str, ...],
    result: str,
    alarm: Formula | None,
    varying: tuple[bool, ...],
) -> None:
    """Operands: rows, columns, the result, then each input and its row stride in bytes.

    An input that is not `varying` is the same along a row. A row's last vector may run into the next
    row, which is written afterwards.
    """
    fn = step.fn
    rows, columns, target = step.word(), step.word(), step.register()
    inputs = [(step.register(), step.word()) for _ in types]
    alarmed = fn.variable(fn.constant("i1", 0).splat(LANES))
    with fn.loop(rows) as row:
        starts = [start + row * stride for start, stride in inputs]
        fixed = [
            None if varies else start.load(type).splat(LANES)
            for start, type, varies in zip(starts, types, varying, strict=True)
        ]
        line = target + row * columns * size_of(result)
        with fn.loop(columns, LANES) as column:
            elements = [
                value or (start + column * size_of(type)).load(type, LANES)
                for value, start, type in zip(fixed, starts, types, strict=True)
            ]
            if alarm:
                alarmed.set(alarmed.get() | alarm(*elements) & step.within(column, columns))
            (line + column * size_of(result)).store(_as(formula(*elements), result).splat(LANES))
    if alarm:
        with fn.when(alarmed.get().any()):
            step.stop(Status.NEEDS_TRACKING)


def _as(value: Val, type: str) -> Val:
    return value.to(type) if value.is_float == (type in ("float", "double")) else value.bits(type)


@instruction
def take(step: Step, size: int, unroll: int) -> None:
    """result[i] = source[indices[i]], for elements of `size` bytes. The indices are in range."""
    count, target, source, indices = step.word(), step.register(), step.register(), step.register()
    with step.fn.loop(count, unroll) as first:
        positions, results = indices + first * 4, target + first * size
        for lane in range(unroll):
            position = (positions + lane * 4).load("i32").to("i64", signed=True)
            (results + lane * size).store((source + position * size).load(f"i{8 * size}"))


@instruction
def put(step: Step, size: int) -> None:
    """target[index] = a scalar."""
    target, index, source = step.register(), step.register(), step.register()
    (target + index.load("i32").to("i64") * size).store(source.load(f"i{8 * size}"))


@instruction
def transpose(step: Step, type: str, side: int) -> None:
    """Operands: the result's rows and columns, both multiples of `side`, the result, and the source."""
    fn, size = step.fn, size_of(type)
    rows, columns, target, source = step.word(), step.word(), step.register(), step.register()
    low = [lane // 2 + lane % 2 * side for lane in range(side)]
    high = [lane + side // 2 for lane in low]
    with fn.loop(rows, side) as row, fn.loop(columns, side) as column:
        square = [(source + ((column + k) * rows + row) * size).load(type, side) for k in range(side)]
        for _ in range(side.bit_length() - 1):  # log2(side) perfect shuffles transpose a square
            pairs = zip(square[: side // 2], square[side // 2 :], strict=True)
            square = [a.shuffle(order, b) for a, b in pairs for order in (low, high)]
        for k, vector in enumerate(square):
            (target + ((row + k) * columns + column) * size).store(vector)


@instruction
def fold(step: Step, formula: Formula, type: str, kept: int) -> None:
    """Reduce the middle axis of [outer, n, inner] as a balanced tree, for n * inner >= LANES.

    `kept` is min(inner, LANES). Operands: outer, n * inner, inner, the result, the source, scratch.
    """
    fn, size = step.fn, size_of(type)
    outer, length, inner = step.word(), step.word(), step.word()
    target, source, scratch = step.register(), step.register(), step.register()
    shortest = inner.intrinsic("umax", LANES)
    with fn.loop(outer) as row:
        current, remaining = fn.variable(source + row * length * size), fn.variable(length)
        with fn.repeat(lambda: remaining.get() > shortest):
            half, start = remaining.get() >> 1, current.get()
            with fn.loop(half * size, LANES * size) as at:
                pair = (start + at).load(type, LANES), (start + half * size + at).load(type, LANES)
                (scratch + at).store(_as(formula(*pair), type))
            current.set(scratch)
            remaining.set(half)
        with fn.loop(shortest * size, LANES * size) as at:
            vector = (current.get() + at).load(type, LANES)
            while vector.lanes > kept:
                lanes = range(vector.lanes)
                halves = vector.shuffle(lanes[: len(lanes) // 2]), vector.shuffle(lanes[len(lanes) // 2 :])
                vector = _as(formula(*halves), type)
            (target + row * inner * size + at).store(vector)


@instruction
def dot(step: Step, type: str, height: int, width: int, rounding: str | None) -> None:
    """result = a @ b + c, in tiles of `height` by `width` that stay in the processor's registers.

    Operands: batches, m, n, k, the result, a, b and c, all dense; then c's step, 0 if c is one value.
    """
    fn, size = step.fn, size_of(type)
    batches, m, n, depth = (step.word() for _ in range(4))
    target, a, b, c = (step.register() for _ in range(4))
    c_step = step.word()
    with fn.loop(batches) as batch, fn.loop(n, width) as column, fn.loop(m, height) as top:
        rows = [batch * m + top + row for row in range(height)]
        places = [(row * n + column) * size for row in rows]
        sums = [fn.variable((c + place * c_step).load(type, width)) for place in places]
        lefts = [a + row * depth * size for row in rows]
        right = fn.variable(b + (batch * depth * n + column) * size)
        with fn.loop(depth * size, size) as at:
            vector = right.get().load(type, width)
            right.set(right.get() + n * size)
            for left, total in zip(lefts, sums, strict=True):
                factor = (left + at).load(type)
                if rounding:
                    exact = vector.to("double").intrinsic(
                        "fma", factor.to("double"), total.get().to("double")
                    )
                    total.set(round_to(exact, rounding).to(type))
                elif vector.is_float:
                    total.set(vector.intrinsic("fma", factor, total.get()))
                else:
                    total.set(vector * factor + total.get())
        for place, total in zip(places, sums, strict=True):
            (target + place).store(total.get())
