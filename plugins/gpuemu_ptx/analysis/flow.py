"""A function's basic blocks and loops, and which instructions set each register."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from gpuemu_ptx.analysis.graphs import closure
from gpuemu_ptx.syntax.model import (
    Address,
    Function,
    Group,
    Instruction,
    Malformed,
    Operand,
    Register,
    Symbol,
)

JUMPS = frozenset({"bra", "brx", "ret", "exit", "trap"})
_ONLY_READ = frozenset({"brx", "nanosleep", "stackrestore", "cp"})


def registers_in(operands: Iterable[Operand | None]) -> Iterator[Register]:
    for operand in operands:
        if isinstance(operand, Register):
            yield operand
        elif isinstance(operand, Address):
            yield from registers_in([operand.base])
        elif isinstance(operand, Group):
            yield from registers_in(operand.members)


def _has_result(instruction: Instruction) -> bool:
    if not instruction.operands or instruction.name in _ONLY_READ:
        return False
    if instruction.name in ("bar", "barrier"):
        return "red" in instruction.modifiers
    return isinstance(instruction.operands[0], Group if instruction.name == "call" else (Register, Group))


def results_of(instruction: Instruction) -> list[Register]:
    return list(registers_in(instruction.operands[: _has_result(instruction)]))


def sources_of(instruction: Instruction) -> list[Register]:
    first = _has_result(instruction) and instruction.name != "wgmma"  # which adds to its result
    return list(registers_in([instruction.guard, *instruction.operands[first:]]))


def address_of(instruction: Instruction) -> Address | None:
    return next((each for each in instruction.operands if isinstance(each, Address)), None)


class Flow:
    """Blocks are numbered as in the text. The last is empty, and stands for running off the end."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.body = body = function.body or ()
        after_jumps = (index + 1 for index, each in enumerate(body) if each.name in JUMPS)
        starts = sorted({0, len(body), *function.labels.values(), *after_jumps})
        self._numbers = {start: number for number, start in enumerate(starts)}
        self.blocks = [body[start:end] for start, end in itertools.pairwise([*starts, len(body)])]
        self.block_of = {each: number for number, block in enumerate(self.blocks) for each in block}
        self.position = {each: index for index, each in enumerate(body)}
        self.successors = [self._successors(number) for number in range(len(self.blocks))]
        self.order = self._reverse_postorder()
        self.rank = {block: rank for rank, block in enumerate(self.order)}
        self.predecessors: dict[int, list[int]] = defaultdict(list)
        self.instructions = [
            each for block in self.order for each in self.blocks[block]
        ]  # those that can run
        self.definitions: dict[str, list[Instruction]] = defaultdict(list)
        self.uses: dict[str, list[Instruction]] = defaultdict(list)
        for block in self.order:
            for following in self.successors[block]:
                self.predecessors[following].append(block)
        for each in self.instructions:
            for register in results_of(each):
                self.definitions[register.name].append(each)
            for register in sources_of(each):
                self.uses[register.name].append(each)

    def targets(self, jump: Instruction) -> list[int]:
        """The blocks that a `bra` or `brx` names."""
        label = jump.operands[-1] if jump.operands else None
        name = label.name if isinstance(label, Symbol) else ""
        labels = self.function.branch_targets.get(name, ("",)) if jump.name == "brx" else (name,)
        if not all(each in self.function.labels for each in labels):
            raise Malformed(f"line {jump.line} jumps to a label that {self.function.name} does not have")
        return [self._numbers[self.function.labels[each]] for each in labels]

    def goes_back(self, block: int, following: int) -> bool:
        return self.rank[following] <= self.rank[block]

    def precedes(self, first: Instruction, second: Instruction) -> bool:
        """Whether every path to `second` goes through `first`."""
        outer, inner = self.block_of[first], self.block_of[second]
        if outer == inner:
            return self.position[first] < self.position[second]
        return bool(self._dominators[inner] >> outer & 1)

    def nearest_dominator(self, block: int) -> int:
        """The last block that every path to this one goes through. The first has none."""
        earlier = (self.order[rank] for rank in range(self.rank[block] - 1, -1, -1))
        return next(each for each in earlier if self._dominators[block] >> each & 1)

    def only_definition(self, name: str) -> Instruction | None:
        """The instruction that sets a register before each use, if no other does."""
        found = self.definitions.get(name, ())
        if len(found) != 1 or found[0].guard:
            return None
        return found[0] if all(self.precedes(found[0], use) for use in self.uses.get(name, ())) else None

    def feeding(self, registers: Iterable[Register], within: set[int] | None = None) -> list[Instruction]:
        """The instructions whose results may flow into these registers."""

        def setting(wanted: Iterable[Register]) -> Iterator[Instruction]:
            for register in wanted:
                found = self.definitions.get(register.name, ())
                yield from (each for each in found if within is None or self.block_of[each] in within)

        return list(closure(setting(registers), lambda each: setting(sources_of(each))))

    @cached_property
    def loops(self) -> dict[int, set[int]]:
        """The blocks of each loop, by its head."""
        found: dict[int, set[int]] = {}
        for head in self.order:
            if ends := [block for block in self.predecessors[head] if self.goes_back(block, head)]:
                found[head] = self._between(head, ends)
        return found

    def _between(self, head: int, ends: list[int]) -> set[int]:
        return {head, *closure(ends, lambda block: () if block == head else self.predecessors[block])}

    @cached_property
    def reaches(self) -> list[int]:
        """For each block, a bit for each that may run after it."""
        found = [0] * len(self.blocks)
        before = None
        while found != before:
            before = found.copy()
            for block in reversed(self.order):
                for following in self.successors[block]:
                    found[block] |= found[following] | 1 << following
        return found

    @cached_property
    def _dominators(self) -> list[int]:
        found = [1, *[-1] * (len(self.blocks) - 1)]
        before = None
        while found != before:
            before = found.copy()
            for block in self.order[1:]:
                for earlier in self.predecessors[block]:
                    found[block] &= found[earlier] | 1 << block
        return found

    def _successors(self, number: int) -> list[int]:
        if not self.blocks[number]:
            return []
        last = self.blocks[number][-1]
        named = self.targets(last) if last.name in ("bra", "brx") else []
        return named if last.name in JUMPS and not last.guard else [*named, number + 1]

    def _reverse_postorder(self) -> list[int]:
        finished, seen, path = [], {0}, [(0, iter(self.successors[0]))]
        while path:
            rest = path[-1][1]
            following = next((each for each in rest if each not in seen), None)
            if following is None:
                finished.append(path.pop()[0])
            else:
                seen.add(following)
                path.append((following, iter(self.successors[following])))
        return finished[::-1]
