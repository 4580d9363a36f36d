"""One case of a campaign, as the process that schedules it tells the one that runs it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec


@dataclass(frozen=True)
class Steering:
    """How a dealt case is changed, so that it does what the kernel's code has not yet done."""

    reason: str  # the line or the number that it is aimed at
    goals: tuple[str, ...] = ()  # all must hold; fuzz/guidance/variables.py has their names
    wishes: tuple[str, ...] = ()  # as many as can, the first before all the rest
    dtypes: tuple[str, ...] = ()  # that the kernel takes
    ranks: tuple[int, ...] = ()
    is_needed: bool = True  # Otherwise the search for it soon gives up.
    may_be_large: bool = False
    # For the values of one input, counted among those that may hold any number.
    operand: int = 0
    family: str | None = None
    spread: float | None = None
    planted: tuple[float, ...] = ()
    position: int | None = None  # to plant, with its neighbours, among lengths or indices
    scaled_to: Literal["cap", "slope"] | None = (
        None  # In place of `spread`, one that suits such a scalar of the op.
    )


@dataclass(frozen=True)
class RecordedCase:
    """A call that a live check recorded, as a campaign can afford to make it."""

    sizes: Mapping[str, int]
    dtype: str
    strides: Mapping[str, tuple[int, ...]]  # of the arrays that are not dense
    cut_from: Mapping[str, int]  # the recorded sizes that were cut
    slowness: int = 1  # It is so many times the largest dealt case.
    values: str = "gaussian"
    notes: tuple[str, ...] = ()  # The first case says what became of them all.


@dataclass(frozen=True)
class Allowance:
    """For running launches a second time, as compiled code: what a case may spend, or what it has left."""

    credit: float = 0.0
    checked: tuple[str, ...] = ()  # by earlier cases, or by this one
    put_off: tuple[str, ...] = ()  # checks that are owed, once for each launch that passed them on


@dataclass(frozen=True)
class Step:
    """With the job, this settles the case and its verdict, whichever process runs it and whatever ran there."""

    number: int
    steering: Steering | None = None
    rank: int | None = None  # in place of a built-in's usual one
    records_coverage: bool = False
    seed: int | None = None  # of a case that is run in place of the one that the number deals
    recorded: RecordedCase | None = None  # likewise
    is_last: bool = False  # of those that were asked for: it may give way to a wrong first call
    # The rest tell of earlier cases.
    allowance: Allowance = Allowance()  # the driver fills it in
    has_failed: bool = False
    mixes_up_shapes: bool = False  # One crashed or returned a wrong shape.
    named_sizes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # in refusals, by dtype

    def to_json(self) -> Any:
        return msgspec.to_builtins(self, enc_hook=lambda number: number.item())  # Guidance counts in numpy.

    @classmethod
    def from_json(cls, data: Any) -> Step:
        return msgspec.convert(data, cls)
