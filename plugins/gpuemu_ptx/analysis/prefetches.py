"""A pipelined loop loads one tile too many from shared memory, and drops it. A store may race with that load."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpuemu_ptx.analysis.flow import Flow, results_of, sources_of
from gpuemu_ptx.analysis.graphs import closure
from gpuemu_ptx.syntax.model import Instruction, Integer, Register

_READERS = frozenset({"ld", "ldmatrix", "wmma", "atom", "red", "mbarrier", "call"})
_NOT_SHARED = frozenset({"global", "const", "local", "param"})


def dropped_loads(
    flow: Flow, store: Instruction, only_computes: Callable[[Instruction], bool]
) -> set[Instruction]:
    """The loads that may run between the same barriers as the store, if no value of any of them is ever used.

    It must be all of them, since memory does not remember every reader. It holds only if all the threads
    go on to the same barrier, which the caller must see to.
    """
    following = _following(flow)
    preceding: dict[Instruction, list[Instruction]] = defaultdict(list)
    for each, others in following.items():
        for other in others:
            preceding[other].append(each)

    def until_barriers(
        starts: Iterable[Instruction], steps: dict[Instruction, list[Instruction]]
    ) -> set[Instruction]:
        return set(closure(starts, lambda each: () if _is_barrier(each) else steps[each]))

    before = until_barriers([store], preceding)
    starts = [other for each in before if _is_barrier(each) for other in following[each]]
    reached = until_barriers([*starts, *before.intersection(flow.body[:1])], following)
    ends = until_barriers([store], following)
    if not any(_may_end(flow, each) for each in ends):
        ends = set(filter(_is_barrier, ends))
        leaving = (each for each in reached if _may_end(flow, each))
        last = [*leaving, *(other for each in ends for other in preceding[each])]
        reached &= {each for each in until_barriers(last, preceding) if not _is_barrier(each)} | ends
    loads = {each for each in reached if each.name in _READERS and _NOT_SHARED.isdisjoint(each.modifiers)}
    if any(each.name not in ("ld", "ldmatrix") for each in loads):
        return set()
    return set() if _is_used(flow, loads, reached, following, only_computes) else loads


class _Known(NamedTuple):
    loaded: frozenset[str] = frozenset()  # the registers that may hold something of the loads
    zeros: frozenset[str] = frozenset()  # those that must be zero: a spent counter keeps its loop shut


def _is_used(
    flow: Flow,
    loads: set[Instruction],
    between: set[Instruction],
    following: dict[Instruction, list[Instruction]],
    only_computes: Callable[[Instruction], bool],
) -> bool:
    """On a path that stays in `between` until its first barrier."""
    known = {(each, False): _Known() for each in loads}  # before each, by whether that barrier is behind
    waiting = list(known)
    while waiting:
        each, is_past = state = waiting.pop()
        (loaded, zeros), results = known[state], _names(results_of(each))
        if not loaded.isdisjoint(_names(sources_of(each))):
            if not only_computes(each):
                return True
            loaded |= results
        elif each in loads and not is_past:
            loaded |= results
        elif not each.guard:
            loaded -= results
        source = each.operands[-1] if each.name == "mov" and not each.guard else None
        is_zero = source == Integer(0) or (isinstance(source, Register) and source.name in zeros)
        zeros = zeros | results if is_zero else zeros - results
        is_past |= _is_barrier(each)
        for other, after in _ways_on(flow, each, following[each], zeros) if loaded else ():
            old = known.get((other, is_past))
            new = _Known(loaded | old.loaded, after & old.zeros) if old else _Known(loaded, after)
            if new != old and (is_past or other in between):
                known[other, is_past] = new
                waiting.append((other, is_past))
    return False


def _ways_on(
    flow: Flow, jump: Instruction, ways: list[Instruction], zeros: frozenset[str]
) -> list[tuple[Instruction, frozenset[str]]]:
    """Where it may go on to, with the registers that are zero there."""
    test = flow.body[flow.position[jump] - 1]
    if (
        jump.name == "bra"
        and jump.guard
        and len(ways) == 2
        and flow.block_of[test] == flow.block_of[jump]
        and re.fullmatch(r"setp\.(eq|ne)\.[sub]\d+", test.opcode)
        and not test.guard
        and _names(results_of(test)) == {jump.guard.name}
        and isinstance(counter := test.operands[1], Register)
        and test.operands[2] == Integer(0)
    ):
        if_zero, otherwise = ways if ("eq" in test.modifiers) != jump.guard.negated else ways[::-1]
        return [(if_zero, zeros | {counter.name}), *[(otherwise, zeros)] * (counter.name not in zeros)]
    return [(way, zeros) for way in ways]


def _following(flow: Flow) -> dict[Instruction, list[Instruction]]:
    found = {each: list(flow.body[at + 1 : at + 2]) for each, at in flow.position.items()}
    for block, successors in zip(flow.blocks, flow.successors, strict=True):
        if block:
            found[block[-1]] = [first for number in successors for first in flow.blocks[number][:1]]
    return found


def _is_barrier(instruction: Instruction) -> bool:
    """For the whole block."""
    is_plain = instruction.name in ("bar", "barrier") and "warp" not in instruction.modifiers
    return is_plain and len(instruction.operands) == 1 and not instruction.guard


def _may_end(flow: Flow, instruction: Instruction) -> bool:
    return instruction.name in ("ret", "exit") or (instruction is flow.body[-1] and instruction.name != "bra")


def _names(registers: Iterable[Register]) -> frozenset[str]:
    return frozenset(each.name for each in registers)
