"""What Triton's compiler believes of integers and pointers, from the arithmetic and from the kernel's hints.

It follows Triton's axis analysis, but claims only what does follow from true hints.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from gpuemu_triton.ir.constants import constant_value
from gpuemu_triton.ir.flow import MOVES, Flow
from gpuemu_triton.ir.model import Op, Value

MULTIPLE, CONTIGUOUS, CONSTANT = "tt.divisibility", "tt.contiguity", "tt.constancy"
HINTS = {MULTIPLE: "tl.multiple_of", CONTIGUOUS: "tl.max_contiguous", CONSTANT: "tl.max_constancy"}
SPECIALISED = 16  # Triton compiles a kernel afresh for an argument that is a multiple of this
_ANY = 1 << 62  # divides zero
_BELOW, _ABOVE = (2, 5, 6, 9), (3, 4, 7, 8)  # arith.cmpi's predicates: < and >=, then <= and >


class Axis(NamedTuple):
    """Along one axis of a block. All three are powers of two."""

    run: int = 1  # it is cut into runs this long, each of which counts up by one element
    divisor: int = 1  # of the first of each run; in bytes for pointers
    same: int = 1  # it is also cut into runs this long, each of one value

    def divisor_every(self, count: int, unit: int = 1) -> int:
        """What divides every count-th element."""
        return self.divisor if count >= self.run else min(self.divisor, count * unit)


Belief = tuple[Axis, ...]  # a scalar has one axis


def hint(op: Op, name: str) -> tuple[int, ...]:
    """The numbers that the kernel gave, one for each axis, or none."""
    text = op.attributes.get(name) if len(op.results) == 1 else None
    if text is None:
        return ()
    numbers = tuple(map(int, re.findall(r"-?\d+", str(text).partition(" : ")[0])))
    rank = len(_sizes(op.result))
    return numbers if len(numbers) == rank else numbers[:1] * rank


def beliefs(flow: Flow, specialised: Collection[int], trusted: Collection[Op]) -> dict[Value, Belief]:
    """`specialised` are the arguments known to be multiples of 16. Only the `trusted` ops' hints count."""
    known: dict[Value, Belief] = {
        value: (Axis(divisor=SPECIALISED if slot in specialised else 1),)
        for slot, value in enumerate(flow.entry.body().arguments)
    }

    def merged(value: Value) -> Belief:
        arrivals = [known[source] for source in flow.sources[value] if source in known]
        return _meet(value, arrivals) if arrivals else _unknown(value)

    def update(value: Value, belief: Belief) -> None:
        known[value] = _meet(value, [known.get(value, belief), belief])

    def visit(op: Op) -> None:
        for block in (block for region in op.regions for block in region):
            if op.name == "scf.for":
                start, _, step = (known[value][0].divisor for value in op.operands[:3])
                update(block.arguments[0], (Axis(divisor=min(start, step)),))
            for value in block.arguments[op.name == "scf.for" :]:
                if block is not flow.entry.body():
                    update(value, merged(value))
            for inner in block.ops:
                visit(inner)
        if op.name == "tt.call":
            visit(flow.functions[op.attributes["callee"]])
        for value in op.results:
            if op.name in _RULES and not value.type.is_float:
                belief = _RULES[op.name](op, [known.get(each) or _unknown(each) for each in op.operands])
            else:
                belief = _unknown(value) if op.name in MOVES | {"tt.gather"} else merged(value)
            update(value, _hinted(op, belief) if op in trusted else belief)

    before = None
    while before != known:  # a loop's variables start as their first values, and can only lose
        before = dict(known)
        visit(flow.entry)
    return known


def unit_of(value: Value) -> int:
    """How far apart consecutive elements are."""
    return value.type.pointee.itemsize if value.type.is_pointer else 1


def _sizes(value: Value) -> tuple[int, ...]:
    return value.type.shape or (1,)


def _unknown(value: Value) -> Belief:
    return (Axis(),) * len(_sizes(value))


def _power_of_two(number: int) -> int:
    return math.gcd(number, _ANY)


def _meet(value: Value, options: Sequence[Belief], most: Sequence[int] | None = None) -> Belief:
    """What holds whichever it is, if the choice stays the same for `most` elements along each axis."""

    def along(limit: int, *axes: Axis) -> Axis:
        run = min(limit, *(axis.run for axis in axes))
        divisor = min(axis.divisor_every(run, unit_of(value)) for axis in axes)
        return Axis(run, divisor, min(limit, *(axis.same for axis in axes)))

    return tuple(map(along, most or _sizes(value), *options))


def _hinted(op: Op, belief: Belief) -> Belief:
    """A hint replaces what was worked out."""
    axes, sizes = list(belief), _sizes(op.result)
    for at, number in enumerate(hint(op, CONTIGUOUS)):
        run = math.gcd(number, sizes[at])
        axes[at] = axes[at]._replace(run=run, divisor=axes[at].divisor_every(run, unit_of(op.result)))
    for at, number in enumerate(hint(op, MULTIPLE)):
        axes[at] = axes[at]._replace(divisor=_power_of_two(number))
    for at, number in enumerate(hint(op, CONSTANT)):
        axes[at] = axes[at]._replace(same=math.gcd(number, sizes[at]))
    return tuple(axes)


def _number(value: Value) -> int | None:
    """The constant that all its elements are."""
    op = value.producer
    if op is None or op.name != "arith.constant" or constant_value(op).ndim:
        return None
    return int(constant_value(op))


def _constant(op: Op, _: Sequence[Belief]) -> Belief:
    number = _number(op.result)
    if number is None:
        return _unknown(op.result)
    return tuple(Axis(1, _power_of_two(number), size) for size in _sizes(op.result))


def _range(op: Op, _: Sequence[Belief]) -> Belief:
    return (Axis(op.result.type.shape[0], _power_of_two(op.attributes["start"])),)


def _broadcast(op: Op, operands: Sequence[Belief]) -> Belief:
    axes = zip(operands[0], _sizes(op.operands[0]), _sizes(op.result), strict=True)
    return tuple(axis if old == new else Axis(1, axis.divisor, new) for axis, old, new in axes)


def _expand(op: Op, operands: Sequence[Belief]) -> Belief:
    (axes,), at = operands, op.attributes["axis"]
    divisor = min(axis.divisor_every(1, unit_of(op.result)) for axis in axes)
    return (*axes[:at], Axis(divisor=divisor), *axes[at:])


def _bitcast(op: Op, operands: Sequence[Belief]) -> Belief:
    unit = unit_of(op.operands[0])
    if unit == unit_of(op.result):
        return operands[0]
    return tuple(Axis(1, axis.divisor_every(1, unit), axis.same) for axis in operands[0])


def _select(op: Op, operands: Sequence[Belief]) -> Belief:
    test, *options = operands
    return _meet(op.result, options, [axis.same for axis in test] if op.operands[0].type.shape else None)


def _load(op: Op, operands: Sequence[Belief]) -> Belief:
    return tuple(Axis(same=min(axis.same for axis in axes)) for axes in zip(*operands, strict=True))


def _sum(op: Op, a: Axis, b: Axis, _: int) -> Axis:
    run, unit = min(a.run, b.same), unit_of(op.result)
    if op.name != "arith.subi":
        run = max(run, min(a.same, b.run))
    return Axis(run, min(a.divisor_every(run, unit), b.divisor_every(run) * unit))


def _product(_: Op, a: Axis, b: Axis, __: int) -> Axis:
    return Axis(1, min(a.divisor_every(1) * b.divisor_every(1), _ANY))


def _shift_left(op: Op, a: Axis, _: Axis, __: int) -> Axis:
    return Axis(1, min(a.divisor_every(1) << (_number(op.operands[1]) or 0) % 64, _ANY))


def _shift_right(op: Op, a: Axis, _: Axis, __: int) -> Axis:
    count = _number(op.operands[1])
    return Axis() if count is None else Axis(1, max(1, a.divisor_every(1) >> count % 64))


def _in_step(counting: Axis, fixed: Axis, size: int) -> int:
    """How many elements of a count stay between two neighbouring multiples of a fixed number."""
    return min(counting.run, counting.divisor, fixed.divisor) if fixed.same == size else 1


def _quotient(op: Op, a: Axis, b: Axis, size: int) -> Axis:
    number = _number(op.operands[1])
    divisor = max(1, a.divisor_every(1) // number) if number and number == _power_of_two(number) else 1
    return Axis(1, divisor, _in_step(a, b, size) if a.run == size else 1)


def _remainder(_: Op, a: Axis, b: Axis, size: int) -> Axis:
    run = _in_step(a, b, size) if a.run == size else 1
    return Axis(run, min(a.divisor_every(run), b.divisor_every(1)))


def _comparison(op: Op, a: Axis, b: Axis, size: int) -> Axis:
    test = op.attributes["predicate"]
    return Axis(
        same=_in_step(a, b, size) if test in _BELOW else _in_step(b, a, size) if test in _ABOVE else 1
    )


def _extreme(_: Op, a: Axis, b: Axis, __: int) -> Axis:
    run = min(a.run, b.run)
    return Axis(run, min(a.divisor_every(run), b.divisor_every(run)))


Rule = Callable[[Op, Sequence[Belief]], Belief]


def _binary(along: Callable[[Op, Axis, Axis, int], Axis]) -> Rule:
    def one(op: Op, a: Axis, b: Axis, size: int) -> Axis:
        axis = along(op, a, b, size)
        return axis._replace(same=max(axis.same, min(a.same, b.same)))

    return lambda op, operands: tuple(
        one(op, *each) for each in zip(*operands, _sizes(op.result), strict=True)
    )


def _arith(names: str, rule: Rule) -> dict[str, Rule]:
    return {f"arith.{name}": rule for name in names.split()}


_RULES: dict[str, Rule] = {
    "arith.constant": _constant,
    "tt.make_range": _range,
    "tt.splat": lambda op, known: tuple(Axis(1, known[0][0].divisor, size) for size in _sizes(op.result)),
    "tt.broadcast": _broadcast,
    "tt.expand_dims": _expand,
    "tt.trans": lambda op, known: tuple(known[0][at] for at in op.attributes["order"]),
    "tt.bitcast": _bitcast,
    "arith.select": _select,
    "tt.load": _load,
    "tt.addptr": _binary(_sum),
    **_arith("extsi extui trunci", lambda _, known: known[0]),
    **_arith("addi subi", _binary(_sum)),
    **_arith("muli", _binary(_product)),
    **_arith("shli", _binary(_shift_left)),
    **_arith("shrsi shrui", _binary(_shift_right)),
    **_arith("divsi divui", _binary(_quotient)),
    **_arith("remsi remui", _binary(_remainder)),
    **_arith("cmpi", _binary(_comparison)),
    **_arith("maxsi maxui minsi minui", _binary(_extreme)),
    **_arith("andi ori xori", _binary(lambda *_: Axis())),
}
