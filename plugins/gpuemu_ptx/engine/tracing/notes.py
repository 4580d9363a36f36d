"""What is known before a launch about the entries that one piece of its code will log."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuemu_core.sdk import traces
from gpuemu_core.sdk.traces import Role
from gpuemu_device.formats import numpy_dtype
from gpuemu_ptx.syntax.model import Instruction

SLOTS = 4  # for the rows of an entry's inputs
_ALL_BITS = 128


class Kind(Enum):
    VALUE = auto()
    LOGIC = auto()  # of two predicates, where one that differs from the result has not decided it
    ACCESS = auto()
    BRANCH = auto()  # its value is the number of the way that it went
    GUARD = auto()  # of one instruction
    OFFER = auto()  # what a lane brings to a meeting


class Literal(NamedTuple):
    note: Note
    value: int


class Source(NamedTuple):
    """What gives the bits of a result from `start` to `stop`: the entry in a slot, or else a literal."""

    role: Role = "value"
    start: int = 0
    stop: int = _ALL_BITS
    shift: int | None = None  # from a bit of the result to the one that it comes from; None if all count
    slot: int = 0
    literal: Literal | None = None


SAME_BITS, ADDRESS, CONDITION = Source(shift=0), Source("address"), Source("condition")


class Spot(NamedTuple):
    """Some bits of one of a lane's offers."""

    lane: int
    offer: int = 0
    start: int = 0
    stop: int = _ALL_BITS


class Asked(NamedTuple):
    """Some bits of a lane's result. `partner` is the lane that its shuffle names."""

    lane: int
    partner: int
    start: int
    stop: int


# Where a meeting's result comes from. A product has three groups, and anything else one.
Link = Callable[[Asked], Sequence[Sequence[Spot]]]


@dataclass(frozen=True, eq=False)
class Note:
    """An entry's value has `parts` elements of `size` bytes, such as two halves. Each is a step."""

    origin: Instruction
    instruction: traces.Instruction
    size: int
    parts: int = 1
    has_value: bool = True
    kind: Kind = Kind.VALUE
    sources: Sequence[Source] = ()
    is_inverted: bool = False  # the source's test holds where the predicate is false
    link: Link | None = None
    arrays: Collection[int] = ()  # an access's shared arrays, by slot, as far as they are known
    skipped: Callable[[int], Collection[Instruction]] | None = None  # by a branch that goes this way

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.instruction.dtype)

    @cached_property
    def as_move(self) -> traces.Instruction:
        """Memory that only its thread sees is as good as a register."""
        return replace(self.instruction, action="move")

    @cached_property
    def as_pointer(self) -> traces.Instruction:
        return replace(self.instruction, dtype="pointer")
