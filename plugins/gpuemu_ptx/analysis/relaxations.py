"""`d[i] = min(d[i], d[j] + w)`, which means `if (d[j] + w < d[i]) d[i] = d[j] + w`.

Floyd-Warshall puts the same bits back into the row and column that every other thread is reading.
"""

from __future__ import annotations

from collections.abc import Collection

from gpuemu_ptx.analysis.flow import Flow, address_of, registers_in, results_of
from gpuemu_ptx.syntax.model import BITS, Instruction, Register

_CHOICES = frozenset({"min", "max", "selp"})
_WRITING = frozenset({"st", "atom", "red", "call", "cp", "wmma"})
_ORDERING = frozenset({"bar", "barrier", "mbarrier", "membar", "fence", "shfl", "vote", "match", "redux"})


def value_kept_by(flow: Flow, store: Instruction, strong: Collection[Instruction]) -> Register | None:
    """For such a store, the register that holds what its address does."""
    value = store.operands[1]
    choice = flow.only_definition(value.name) if isinstance(value, Register) else None
    if choice is None or choice.name not in _CHOICES or store in strong:
        return None
    for register in registers_in(choice.operands[1:3]):
        load = flow.only_definition(register.name)
        if load and _still_holds(flow, load, store, strong):
            feeding = flow.feeding(registers_in(choice.operands[1:]), {flow.block_of[store]})
            reads_more = any(each.name == "ld" and "global" in each.modifiers for each in {*feeding} - {load})
            return register if reads_more else None
    return None


def _still_holds(flow: Flow, load: Instruction, store: Instruction, strong: Collection[Instruction]) -> bool:
    if (
        load.name != "ld"
        or flow.block_of[load] != flow.block_of[store]
        or address_of(load) != address_of(store)
    ):
        return False
    if not isinstance(load.operands[0], Register) or BITS.get(load.modifiers[-1]) != BITS.get(
        store.modifiers[-1]
    ):
        return False
    base = list(registers_in([address_of(store)]))
    return all(
        each.name not in _WRITING | _ORDERING
        and each not in strong
        and not any(map(base.__contains__, results_of(each)))
        for each in flow.body[flow.position[load] : flow.position[store]]
    )
