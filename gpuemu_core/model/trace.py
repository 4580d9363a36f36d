"""What a traced call did, step by step, in terms that every engine shares.

A step is one operation of one program or thread. Its lanes are the elements of its tile, in row-major order;
a thread's step has one.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, Protocol

import numpy as np

Index = tuple[int, ...]
Key = tuple[str, int]
Memory = Hashable  # an allocation, or an array that one block shares
Action = Literal[
    "constant",
    "argument",  # of the kernel
    "index",  # a program's or thread's number, or a range
    "load",
    "store",
    "atomic",  # a load and a store
    "compare",  # its first two inputs are the operands
    "select",  # one of its inputs, by a condition; also what a branch or a loop left in a variable
    "branch",  # decides what runs next; it has only conditions
    "sum",  # of many values: a reduction, a scan or an accumulator
    "extreme",  # likewise their maximum or minimum
    "product",  # of matrices; its first two inputs pair up term by term, and a third is added
    "cast",
    "move",  # changes no value
    "compute",
    "unseen",  # work whose inside was not traced
]
Role = Literal["value", "address", "condition"]
NONE = -1  # in place of a lane
MOST_INPUT_LANES = 1 << 25  # A chain ends at an Input with more, which an engine should give as a broadcast.


class Place(NamedTuple):
    file: str
    line: int


@dataclass(frozen=True)
class Instruction:
    """What all the steps that run one piece of code have in common."""

    place: Place
    action: Action
    word: str  # as users know it: "exp", "<=", "threadIdx.x"
    dtype: str = ""  # of its result, such as "float16" or "int32"
    variable: str = ""  # the name that it is given, if the engine knows


@dataclass(frozen=True)
class Tensor:
    """`start` and `strides` count bytes."""

    name: str
    memory: Memory
    start: int
    shape: Index
    strides: Index
    itemsize: int

    def offset_of(self, index: Sequence[int]) -> int:
        return self.start + sum(at * stride for at, stride in zip(index, self.strides, strict=True))

    def offsets(self) -> np.ndarray:
        """Of every element, in row-major order."""
        offsets = np.array(self.start, np.int64)
        for size, stride in zip(self.shape, self.strides, strict=True):
            offsets = offsets[..., None] + np.arange(size) * stride
        return offsets.ravel()

    def indices_of(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A row of indices for each offset, and whether it is an element's at all."""
        rest, indices = offsets - self.start, np.zeros((len(offsets), len(self.shape)), np.int64)
        for axis in sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]):
            if self.shape[axis] > 1 and self.strides[axis]:
                indices[:, axis] = np.clip(rest // self.strides[axis], 0, self.shape[axis] - 1)
                rest = rest - indices[:, axis] * self.strides[axis]
        return indices, (rest == 0) & (math.prod(self.shape) > 0)


@dataclass(frozen=True)
class Access:
    """Where each lane of a load, store or atomic points. It may be outside `memory`."""

    memory: Memory
    offsets: np.ndarray  # in bytes
    active: np.ndarray  # False where a mask or a predicate is off
    size: int  # the bytes of one lane
    tensor: Tensor | None = None  # the argument or the shared array that it goes through
    is_shared: bool = False  # The memory is a block's own, and starts out unwritten.


class Input(NamedTuple):
    step: Step
    role: Role
    lanes: np.ndarray  # a row of the input's lanes for each lane that was asked about, with NONE for gaps


class Step:
    """Engines subclass this. The same step is always the same object."""

    instruction: Instruction
    work: Work
    time: int  # from `Work.time`. An input's is smaller.
    program: Index  # or block
    thread: Index | None = None
    shape: Index = ()
    # Flat. A store's are what it stores. None if they were not recorded, or the step did not end.
    values: np.ndarray | None = None
    access: Access | None = None
    is_followed = True  # False for a store of a program whose other steps were not recorded
    knows_its_lanes = True  # False if `inputs` gives all that it may have taken

    def inputs(self, lanes: np.ndarray) -> Iterable[Input]:
        """What these lanes were made from, and the conditions under which the step ran. Memory is left out."""
        return ()


@dataclass(frozen=True)
class Accesses:
    """A row for each lane of every load, store and atomic of one memory, masked lanes included."""

    times: np.ndarray
    lanes: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray
    active: np.ndarray
    writes: np.ndarray

    @classmethod
    def of(cls, steps: Sequence[Step]) -> Accesses:
        made = [step.access for step in steps if step.access]

        def each(values: Sequence[int]) -> np.ndarray:
            return np.repeat(np.array(values, np.int64), [len(access.offsets) for access in made])

        def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
            return np.concatenate([np.zeros(0, np.int64), *parts])

        return cls(
            each([step.time for step in steps]),
            joined([np.arange(len(access.offsets)) for access in made]),
            joined([access.offsets for access in made]),
            each([access.size for access in made]),
            joined([access.active for access in made]) != 0,
            each([step.instruction.action != "load" for step in steps]) != 0,
        )


class Log(Protocol):
    """An engine's record of one launch. It is complete up to the step that faulted, that one included."""

    def accesses(self, memory: Memory) -> Accesses:
        """Stores and atomics of every program, and loads of those that were followed."""

    def step(self, time: int) -> Step:
        """For a time that `accesses` gave."""

    def last_steps(self, program: Index, thread: Index | None) -> Iterable[Step]:
        """Its accesses and branches, the latest first."""

    def detours(self, memory: Memory) -> Iterable[Step]:
        """The branches that went round a store to this memory, and the ends of the loops that hold one."""


@dataclass
class PlainLog:
    """Of work that has no programs and no branches. A step's number is its place in the list."""

    steps: list[Step] = field(default_factory=list)

    def accesses(self, memory: Memory) -> Accesses:
        return Accesses.of([step for step in self.steps if step.access and step.access.memory is memory])

    def step(self, time: int) -> Step:
        return self.steps[Work.parts_of(time)[1]]

    def last_steps(self, program: Index, thread: Index | None) -> Iterable[Step]:
        return ()

    def detours(self, memory: Memory) -> Iterable[Step]:
        return ()


@dataclass(eq=False)
class Work:
    """A launch, or an operator of the framework."""

    SPAN: ClassVar[int] = 1 << 40  # of times

    number: int
    name: str
    place: Place  # the line that asked for it
    grid: Index = ()  # none for the framework's
    reads: Sequence[Tensor] = ()  # a launch's are all its tensor arguments
    # The lines that may have stored to each memory; none if the engine cannot tell.
    writes: dict[Memory, list[Place]] = field(default_factory=dict)
    only_copies: bool = False
    log: Log | None = None
    # The programs of which every step is wanted. None: all of them, as far as `room` goes.
    focus: frozenset[Index] | None = None
    room: int = 0  # for the log, in bytes
    is_cut: bool = False  # the room ran out, so the log lacks some stores
    turn: int = 0  # how many of its name came before it

    @property
    def key(self) -> Key:
        """It is the same in another call, where the framework may do more or less around it."""
        return self.name, self.turn

    def time(self, count: int) -> int:
        """Of its step with this number."""
        return self.number * self.SPAN + count

    @staticmethod
    def parts_of(time: int) -> tuple[int, int]:
        """The work's number, and the step's."""
        return divmod(time, Work.SPAN)


@dataclass(eq=False)
class Trace:
    """Asks a session to keep its work, and holds it."""

    room: int = 0  # for each work's log, in bytes. With none, only the lines that store are kept.
    # By a work's key, the programs to follow in a grid of more than `whole`.
    focus: dict[Key, frozenset[Index]] = field(default_factory=dict)
    whole: int = 0
    works: list[Work] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)  # the case's arguments and results
    # Allocated in the call, and not filled by that; with the line, if that is known.
    blank: dict[Memory, Place] = field(default_factory=dict)
    lost_at: Place | None = None  # where floats first went that a trace cannot follow, such as to the host
    _turns: Counter[str] = field(default_factory=Counter)

    def begin(self, name: str, place: Place, grid: Index, reads: Sequence[Tensor]) -> Work:
        work = Work(len(self.works), name, place, grid, reads, room=self.room, turn=self._turns[name])
        work.focus = None if math.prod(grid) <= self.whole else self.focus.get(work.key, frozenset())
        self._turns[name] += 1
        self.works.append(work)
        return work
