"""What a kernel's hints promise that the compiler could not work out, and so what has to be checked."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from gpuemu_triton.ir.beliefs import CONSTANT, CONTIGUOUS, HINTS, MULTIPLE, Belief, beliefs, hint, unit_of
from gpuemu_triton.ir.constants import constant_value
from gpuemu_triton.ir.flow import Flow, closure, mask_of
from gpuemu_triton.ir.model import Op, Value

# The widest access of a thread, in bytes. So no thread holds more neighbours, and no hint counts beyond it.
WIDEST = 16
_CASTS = frozenset({"arith.extsi", "arith.extui", "arith.trunci"})
_SPREADS = frozenset({"tt.splat", "tt.broadcast", "tt.expand_dims"})
_ADDITIVE = _CASTS | _SPREADS | {"tt.addptr", "arith.addi"}
_FOLDS_BACK = frozenset(f"arith.{name}" for name in ("remsi", "remui", "select", "minsi", "minui"))
_MAKES_CONSTANCY = frozenset({"arith.cmpi", "arith.divsi", "arith.divui"})
# From this Triton on, a load counts on from a neighbour's address even where it cannot join the two.
_LOADS_COUNT_ON = (3, 9)
_FADD, _GREATER = 5, 4  # of tt.atomic_rmw and arith.cmpi

Known = dict[Value, Belief]


@dataclass(frozen=True)
class Runs:
    """An axis, cut into runs of equal length."""

    axis: int
    length: int
    blamed: Callable[[], str]  # names the hints that it rests on


class Hints:
    def __init__(self, flow: Flow, specialised: Collection[int], triton: tuple[int, ...]) -> None:
        self._flow, self._specialised, self._triton = flow, specialised, triton
        self.ops = [op for op in flow.ops if any(hint(op, name) for name in HINTS)]

    @cached_property
    def _believed(self) -> Known:
        return beliefs(self._flow, self._specialised, self.ops)

    @cached_property
    def _proven(self) -> Known:
        return beliefs(self._flow, self._specialised, ())

    def vectors(self, access: Op) -> Runs | None:
        """The lanes that the compiler may join into one access, at the aligned address of the first."""
        pointers, mask = access.operands[0], mask_of(access)
        if access.name not in ("tt.load", "tt.store") and access.attributes.get("atomic_rmw_op") != _FADD:
            return None
        at, unit = self._main_axis(pointers), unit_of(pointers)

        def width(known: Known) -> int:
            axis = known[pointers][at]
            return min(axis.run, min(axis.divisor, WIDEST) // unit, known[mask][at].same if mask else WIDEST)

        return self._beyond_proof(at, width)

    def consecutive(self, access: Op) -> Runs | None:
        """The lanes that are said to be neighbours in memory.

        An index that is folded back into range is hinted as if it were not, by custom. That is left
        to `vectors` wherever the compiler has no other use for it.
        """
        pointers, at = access.operands[0], self._main_axis(access.operands[0])
        stated = [op for op in self._summed_into(pointers) if hint(op, CONTIGUOUS)]
        counts_on = access.name == "tt.load" and self._triton >= _LOADS_COUNT_ON
        if not counts_on and (not stated or any(map(_folds_back, stated))):
            return None
        return self._beyond_proof(at, lambda known: min(known[pointers][at].run, WIDEST))

    def multiples(self, access: Op) -> list[tuple[Op, int]]:
        """The scalars and vectors in its address whose first element is said to have a divisor."""
        found = []
        for op in self._summed_into(access.operands[0]):
            numbers = hint(op, MULTIPLE)
            if len(numbers) == 1 and math.gcd(*numbers, WIDEST) > self._proven[op.result][0].divisor:
                found.append((op, math.gcd(*numbers, WIDEST)))
        return found

    def equal(self, op: Op) -> list[Runs]:
        """The lanes of a result that the compiler may compute once, as it takes them to be the same."""
        if not (hint(op, CONSTANT) or op.name in _MAKES_CONSTANCY):
            return []

        def along(at: int) -> Runs | None:
            return self._beyond_proof(at, lambda known: min(known[op.result][at].same, WIDEST))

        return list(filter(None, map(along, range(len(op.result.type.shape)))))

    def _main_axis(self, pointers: Value) -> int:
        axes = self._believed[pointers]
        return max(range(len(axes)), key=lambda at: (axes[at].run, at))

    def _beyond_proof(self, axis: int, length: Callable[[Known], int]) -> Runs | None:
        believed = length(self._believed)
        if believed <= max(1, length(self._proven)):
            return None

        def blamed() -> str:
            needed = list(self.ops)
            for op in self.ops:
                others = [other for other in needed if other is not op]
                if length(beliefs(self._flow, self._specialised, others)) >= believed:
                    needed = others
            return " or ".join(map(describe, needed))

        return Runs(axis, believed, blamed)

    def _summed_into(self, pointers: Value) -> list[Op]:
        """The hinted terms of an address. They have all been computed by the time that it is."""

        def earlier(value: Value) -> Sequence[Value]:
            if value.producer:
                return value.producer.operands if value.producer.name in _ADDITIVE else ()
            return self._first_values.get(value, ())

        terms = closure([pointers], earlier)
        return [op for op in self.ops if op.result in terms]

    @cached_property
    def _first_values(self) -> dict[Value, list[Value]]:
        return {
            variable: [first]
            for op in self._flow.ops
            if op.name == "scf.for"
            for variable, first in zip(op.body().arguments, [op.operands[0], *op.operands[3:]], strict=True)
        }


def describe(op: Op) -> str:
    def call(name: str) -> str:
        numbers = hint(op, name)
        return f"{HINTS[name]}(..., {numbers[0] if len(numbers) == 1 else list(numbers)})"

    return f"{' with '.join(call(name) for name in HINTS if hint(op, name))} of the value from line {op.location.line}"


def _folds_back(op: Op) -> bool:
    """As `index % size` and `tl.where(index < size, index, 0)` do to the lanes past the end."""
    terms = closure(
        op.results, lambda v: v.producer.operands if v.producer and v.producer.name in _ADDITIVE else ()
    )
    return any(term.type.shape and term.producer and term.producer.name in _FOLDS_BACK for term in terms)


def positive_stride(flow: Flow, assumption: Op) -> Value | None:
    """The `stride` of `tl.assume(stride > 0)`, if all that it does is to scale offsets.

    There the compiler can use only its sign, so the 0 of a broadcast tensor does no harm.
    """
    test = assumption.operands[0].producer
    if test is None or test.name != "arith.cmpi" or test.attributes["predicate"] != _GREATER:
        return None
    stride, bound = test.operands[0], test.operands[1].producer
    if bound is None or bound.name != "arith.constant" or constant_value(bound).any():
        return None
    while stride.producer and stride.producer.name in _CASTS:
        stride = stride.producer.operands[0]

    def later(value: Value) -> list[Value]:
        return [user.result for user in value.users if user.name in _CASTS | _SPREADS]

    def is_harmless(user: Op) -> bool:
        if user.name == "arith.cmpi":
            return all(each.name == assumption.name for each in user.result.users)
        return user.name in _CASTS | _SPREADS or (user.name == "arith.muli" and user.result in flow.offsets)

    users = [user for value in closure([stride], later) for user in value.users]
    return stride if stride in flow.entry.body().arguments and all(map(is_harmless, users)) else None
