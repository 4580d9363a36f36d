"""Which branches decide whether a block runs, and what each of their ways leaves out."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator

from gpuemu_ptx.analysis.flow import JUMPS, Flow, results_of, sources_of
from gpuemu_ptx.analysis.graphs import closure
from gpuemu_ptx.syntax.model import Instruction, Register

Way = tuple[int, int]  # a block that ends in a branch, and the number of one of its ways


def is_branch(instruction: Instruction) -> bool:
    return instruction.name == "brx" or (instruction.name in JUMPS and instruction.guard is not None)


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _members(bits: int) -> Iterator[int]:
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


class Control:
    """Sets of blocks and of registers are the bits of integers."""

    def __init__(self, flow: Flow) -> None:
        self._flow, self._end = flow, len(flow.blocks) - 1
        self._ways = {block: self._ways_from(block) for block in flow.order}
        self.branches = [
            block for block in flow.order if flow.blocks[block] and is_branch(flow.blocks[block][-1])
        ]
        self.governors: dict[int, list[int]] = defaultdict(list)  # by block
        self._arms: dict[int, list[int]] = {}  # by branch, the blocks on each way until they meet again
        self._joining: dict[int, list[int]] = defaultdict(list)
        after = self._postdominators()
        joins = {bits: block for block, bits in after.items() if bits >= 0}
        for branch in self.branches:
            certain, ways = after[branch] & ~(1 << branch), self._ways[branch]
            join = joins.get(certain, self._end)
            self._joining[join].append(branch)
            self._arms[branch] = arms = [self._arm(way, join) for way in ways]
            governed = _union(after.get(way, 0) & arm for way, arm in zip(ways, arms, strict=True))
            for block in _members(governed):
                self.governors[block].append(branch)

    def skipped(self, branch: int, way: int) -> list[Instruction]:
        return [each for block in _members(self._left_out(branch, way)) for each in self._flow.blocks[block]]

    def kept_at(self, join: int) -> dict[Register, list[Way]]:
        """The registers still to be read that another way to this block would have set, and after which ways."""
        found: dict[Register, list[Way]] = defaultdict(list)
        for branch in self._joining.get(join, ()):
            for way, own in enumerate(self._arms[branch]):
                others = _union(arm for arm in self._arms[branch] if arm != own)
                for number in _members(
                    _union(map(self._set.__getitem__, _members(others))) & self._live[join]
                ):
                    found[self._registers[number]].append((branch, way))
        return found

    def copies_on(self, branch: int, way: int) -> list[Instruction]:
        """Its moves, if it has nothing else. A compiler makes such an `else` for what an `if` leaves alone."""
        arm = [each for block in _members(self._arms[branch][way]) for each in self._flow.blocks[block]]
        return arm if all(each.name in ("mov", "bra") and not each.guard for each in arm) else []

    def ways(self) -> Iterator[Way]:
        return ((branch, way) for branch, arms in self._arms.items() for way in range(len(arms)))

    def ends_a_loop(self, branch: int) -> bool:
        ways = self._ways[branch]
        return any(branch in loop and not loop.issuperset(ways) for loop in self._flow.loops.values())

    def _left_out(self, branch: int, way: int) -> int:
        """A way that the branch does not have, as a wild jump's, leaves out all."""
        return _union(self._arms[branch]) & ~_union(self._arms[branch][way : way + 1])

    def _ways_from(self, block: int) -> list[int]:
        """A return leads to the end."""
        leaves = any(each.name in ("ret", "exit", "trap") for each in self._flow.blocks[block][-1:])
        is_fatal = (
            leaves and self._flow.blocks[block][-1].opcode == "trap" and not self._flow.successors[block]
        )
        return [self._end] * (leaves and not is_fatal) + self._flow.successors[block]

    def _arm(self, start: int, join: int) -> int:
        reached = closure([start], lambda block: () if block == join else self._ways.get(block, ()))
        return _union(1 << block for block in reached if block not in (join, self._end))

    def _postdominators(self) -> dict[int, int]:
        """A block that never gets to the end has all, so that the code after an assertion does not hang on it."""
        found = dict.fromkeys(self._flow.order, -1) | {self._end: 1 << self._end}
        before = None
        while found != before:
            before = found.copy()
            for block in (each for each in reversed(self._flow.order) if each != self._end):
                found[block] = 1 << block | functools.reduce(
                    operator.and_, map(found.__getitem__, self._ways[block]), -1
                )
        return found

    @functools.cached_property
    def _registers(self) -> list[Register]:
        return list(dict.fromkeys(each for step in self._flow.instructions for each in results_of(step)))

    @functools.cached_property
    def _bits(self) -> dict[str, int]:
        return {register.name: 1 << number for number, register in enumerate(self._registers)}

    def _bits_of(self, registers: Iterable[Register]) -> int:
        return _union(self._bits.get(each.name, 0) for each in registers)

    @functools.cached_property
    def _set(self) -> list[int]:
        return [
            self._bits_of(each for step in block for each in results_of(step)) for block in self._flow.blocks
        ]

    @functools.cached_property
    def _live(self) -> list[int]:
        """At the start of each block."""
        flow = self._flow
        found, overwritten = [0] * len(flow.blocks), [0] * len(flow.blocks)
        for block in flow.order:
            for step in flow.blocks[block]:
                found[block] |= self._bits_of(sources_of(step)) & ~overwritten[block]
                overwritten[block] |= 0 if step.guard else self._bits_of(results_of(step))
        before = None
        while found != before:
            before = found.copy()
            for block in reversed(flow.order):
                found[block] |= _union(found[each] for each in flow.successors[block]) & ~overwritten[block]
        return found
