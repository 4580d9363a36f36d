"""Branches that mean less than they seem to: those that only choose values, and merged returns."""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable
from typing import NamedTuple

from gpuemu_ptx.analysis.flow import Flow, results_of, sources_of
from gpuemu_ptx.syntax.model import Instruction, Register

_MOST_BLOCKS = 64
_STORES = ("st", "atom", "red")


class Choice(NamedTuple):
    join: int  # the block where its arms meet again
    registers: list[Register]  # that they set


def choice_at(flow: Flow, block: int, only_computes: Callable[[Instruction], bool]) -> Choice | None:
    """If the branch that ends this block has arms of mere arithmetic, as those in tanhf and erff do."""
    arms: list[int] = []
    ahead = {block}
    while not arms or len(ahead) > 1:
        arm = min(ahead, key=flow.rank.__getitem__)
        following = flow.successors[arm]
        if len(arms) == _MOST_BLOCKS or not following or any(flow.goes_back(arm, each) for each in following):
            return None
        if arms and not all(each.name == "bra" or only_computes(each) for each in flow.blocks[arm]):
            return None
        arms.append(arm)
        ahead = ahead - {arm} | set(following)
    results = (register for arm in arms[1:] for each in flow.blocks[arm] for register in results_of(each))
    return Choice(
        ahead.pop(), [each for each in dict.fromkeys(results) if not flow.only_definition(each.name)]
    )


def may_be_merged(flow: Flow, store: Instruction) -> bool:
    """Whether it may stand both for `out[i] = 0; return;` and for a later `out[i] = x;`.

    The PTX is the same as if the first threads had gone around the code between, so only the source can tell.
    """
    block = flow.block_of[store]
    if len(flow.predecessors[block]) < 2:
        return False
    first = next((each for each in flow.blocks[block] if each.name in _STORES), store)
    steps = [first, *flow.feeding(sources_of(first), {block})]
    if all(len(flow.definitions.get(each.name, ())) < 2 for step in steps for each in sources_of(step)):
        return False
    start = flow.function.place
    if start is None or not store.places or not (lines := linecache.getlines(start.file)):
        return True
    return any(re.search(r"\breturn\b", line) for line in lines[start.line - 1 : store.places[-1].line])
