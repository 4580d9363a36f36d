"""Which accesses are meant to meet those of other threads, and which loops only wait for them."""

from __future__ import annotations

import graphlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpuemu_ptx.analysis.flow import JUMPS, Flow, address_of, registers_in, results_of, sources_of
from gpuemu_ptx.analysis.graphs import closure
from gpuemu_ptx.syntax.model import Address, Instruction, Integer, Operand, Register, Special, Symbol
from gpuemu_ptx.syntax.names import short_name

_ORDERED = frozenset({"relaxed", "acquire", "release", "mmio"})
_UNCACHED = frozenset({"volatile", "cv", "cg"})
_ATOMICS = ("atom", "red")
_SELECTIVE = frozenset({"fence", "membar", "mbarrier", "activemask"})
_NARROW_FENCES = frozenset({"proxy", "mbarrier_init"})


@dataclass(frozen=True)
class Signals:
    strong: frozenset[Instruction]  # these do not race with each other
    guesses: frozenset[Instruction]  # of those, plain loads that an atomic then confirms
    waiting_loops: frozenset[int]  # by head: with memory unchanged, each turn would repeat the last
    may_spin: bool  # some loop has no counter


def find_signals(flow: Flow) -> Signals:
    exits = {head: _deciding_exit(flow, blocks) for head, blocks in flow.loops.items()}
    polled = {each for deciding in exits.values() for each in deciding}
    accesses = [each for each in flow.instructions if each.name in ("ld", "st", *_ATOMICS)]
    strong = {each for each in accesses if each.name in _ATOMICS or not _ORDERED.isdisjoint(each.modifiers)}
    strong |= {each for each in polled if each.name == "mbarrier"}
    guesses: set[Instruction] = set()
    uncached = [each for each in accesses if not _UNCACHED.isdisjoint(each.modifiers)]
    if strong or uncached or any(_atomics(flow)):
        tested = set(flow.feeding(_tests_and_results(flow)))
        strong |= {each for each in uncached if each.name == "ld" and _is_flag(each, polled, tested)}
        # The compiler peels the first turn off a loop, and a ticket lock is released by `++*serving`.
        flags = {_location(flow, address_of(each)) for each in uncached if each in strong and each in polled}
        strong |= {
            each for each in uncached if each.name == "ld" and _location(flow, address_of(each)) in flags
        }
        strong |= set(_flag_stores(flow, uncached, strong))
        guesses = set(_guesses(flow, accesses, tested)) - strong
    strong |= guesses
    if not flow.function.is_kernel or any(each.name != "st" for each in strong) or _calls(flow):
        strong |= set(_stores_after_fences(flow))  # else nothing could be waiting for them
    waiting = (
        head
        for head, deciding in exits.items()
        if _only_waits(flow, deciding, strong)
        and _only_waits(flow, deciding + _deciding_signals(flow, flow.loops[head], deciding, strong), strong)
    )
    may_spin = not all(_has_counter(flow, deciding) for deciding in exits.values())
    return Signals(frozenset(strong), frozenset(guesses), frozenset(waiting), may_spin)


def _calls(flow: Flow) -> bool:
    return any(each.name == "call" for each in flow.instructions)


def orders_some_threads(flow: Flow) -> bool:
    """Whether it has any way to order threads, or make them wait, but barriers and meetings of whole warps."""
    for each in flow.instructions:
        if "proxy" in each.modifiers or each.name == "tensormap":  # these order no threads
            continue
        if each.name in _SELECTIVE or not {"release", "acq_rel"}.isdisjoint(each.modifiers):
            return True
        if each.name in ("shfl", "vote", "match", "redux") or "warp" in each.modifiers:
            if not each.operands or not _is_whole_warp(flow, each.operands[-1]):
                return True
        elif each.name in ("bar", "barrier") and len(each.operands) > (3 if "red" in each.modifiers else 1):
            return True
    return False


def _is_whole_warp(flow: Flow, mask: Operand) -> bool:
    while isinstance(mask, Register) and (step := flow.only_definition(mask.name)) and step.name == "mov":
        mask = step.operands[-1]
    return isinstance(mask, Integer) and mask.value % 2**32 == 2**32 - 1


def _is_flag(load: Instruction, polled: set[Instruction], tested: set[Instruction]) -> bool:
    """`volatile` also marks data, as in the old reduction that counts on a warp running in step."""
    return load in (polled if "shared" in load.opcode or "cg" in load.modifiers else tested)


def _flag_stores(flow: Flow, uncached: list[Instruction], strong: set[Instruction]) -> Iterator[Instruction]:
    """A volatile store to shared memory is mere data, unless the block polls or its lanes keep in step."""
    polls_l2 = any("cg" in each.modifiers for each in strong)
    watches_shared = (
        not flow.function.is_kernel
        or any(each.name in ("call", "shfl", "vote") for each in flow.instructions)
        or any(each.name != "st" and "global" not in each.modifiers for each in strong)
    )
    for each in uncached:
        is_watched = watches_shared if "shared" in each.opcode else polls_l2 or "cg" not in each.modifiers
        if each.name == "st" and is_watched:
            yield each


def _tests_and_results(flow: Flow) -> Iterator[Register]:
    results = {each.name for each in flow.function.results}
    for each in flow.instructions:
        address = address_of(each)
        if each.name == "setp" or (address and getattr(address.base, "name", None) in results):
            yield from sources_of(each)


def _deciding_exit(flow: Flow, blocks: set[int]) -> list[Instruction]:
    """The instructions in a loop that decide whether it goes on."""
    jumps = {block: flow.blocks[block][-1] for block in blocks if len(flow.successors[block]) > 1}
    leaving = [jump for block, jump in jumps.items() if not blocks.issuperset(flow.successors[block])]
    leaving += [flow.blocks[block][-1] for block in blocks if flow.blocks[block][-1].name in ("ret", "exit")]
    deciding = flow.feeding((each for jump in leaving for each in sources_of(jump)), blocks)
    # A register that is set in two places in the loop depends on the branches between them.
    names = [register.name for each in deciding for register in results_of(each)]
    if len(set(names)) < len(names):
        return flow.feeding(
            (each for jump in (*leaving, *jumps.values()) for each in sources_of(jump)), blocks
        )
    return deciding


def _deciding_signals(
    flow: Flow, blocks: set[int], deciding: list[Instruction], strong: set[Instruction]
) -> list[Instruction]:
    """What decides whether a loop sets a flag, as a solver does once it has converged."""
    inside = [each for block in blocks for each in flow.blocks[block]]
    signals = [
        each
        for each in inside
        if each not in deciding and (each.name == "call" or (each in strong and each.name != "ld"))
    ]
    jumps = [each for each in inside if signals and each.name in JUMPS]
    return flow.feeding((source for each in (*signals, *jumps) for source in sources_of(each)), blocks)


def _only_waits(flow: Flow, deciding: list[Instruction], strong: set[Instruction]) -> bool:
    inside = set(deciding)
    if inside.isdisjoint(strong):
        return False
    for each in inside - strong:
        clocks = (
            o for o in each.operands if isinstance(o, Special) and o.name.startswith(("%clock", "%globalt"))
        )
        if each.name in ("ld", "ldu", "call") or any(clocks):
            return False
    return not _has_counter(flow, deciding)


def _has_counter(flow: Flow, deciding: list[Instruction]) -> bool:
    inside = set(deciding)
    needs = {
        each: [
            other
            for source in sources_of(each)
            for other in flow.definitions.get(source.name, ())
            if other in inside
        ]
        for each in deciding
    }
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError:
        return True
    return False


def _guesses(flow: Flow, accesses: list[Instruction], tested: set[Instruction]) -> Iterator[Instruction]:
    """`old = *p` before a compare-and-swap loop, or `if (*p < x)` before atomicMax."""
    atomics: dict[object, list[tuple[Instruction, Sequence[Operand]]]] = {}
    for atomic, address, compared in _atomics(flow):
        atomics.setdefault(_location(flow, address), []).append((atomic, compared))
    for load in (each for each in accesses if each.name == "ld"):
        for atomic, compared in atomics.get(_location(flow, address_of(load)), ()):
            is_compared = load in flow.feeding(registers_in(compared))
            is_skipped = load in tested and flow.block_of[load] != flow.block_of[atomic]
            if "add" in atomic.modifiers and _places_a_store(flow, load):  # `out[*count] = x`, then the add
                continue
            if is_compared or (
                is_skipped and flow.precedes(load, atomic) and not _has_barrier(flow, load, atomic)
            ):
                yield load


def _places_a_store(flow: Flow, load: Instruction) -> bool:
    def setting(registers: Iterable[Register]) -> Iterator[Instruction]:
        return filter(None, (flow.only_definition(each.name) for each in registers))

    bases = registers_in(address_of(each) for each in flow.instructions if each.name == "st")
    return load in closure(setting(bases), lambda each: setting(sources_of(each)))


def _atomics(flow: Flow) -> Iterator[tuple[Instruction, Address | None, Sequence[Operand]]]:
    """Each with its address, and what a compare-and-swap expects. Under -G they are calls."""
    passed: list[Operand] = []
    for each in flow.instructions:
        if each.name in _ATOMICS:
            yield each, address_of(each), each.operands[2:3] if "cas" in each.modifiers else ()
        elif each.name == "st" and "param" in each.modifiers:
            passed.append(each.operands[-1])
        elif each.name == "call":
            callee = next((short_name(o.name) for o in each.operands if isinstance(o, Symbol)), "")
            if re.search(r"\batomic[A-Z]", callee) and passed and isinstance(passed[0], Register):
                yield each, Address(passed[0]), passed[1:2] if "CAS" in callee else ()
            passed = []


def _has_barrier(flow: Flow, first: Instruction, second: Instruction) -> bool:
    return any(
        each.name in ("bar", "barrier") for each in flow.body[flow.position[first] : flow.position[second]]
    )


def _location(flow: Flow, address: Address | None) -> object:
    """Equal for two addresses that are computed alike."""

    def spelt(operand: object, depth: int) -> object:
        source = flow.only_definition(operand.name) if isinstance(operand, Register) and depth else None
        if source is None or source.name not in ("mov", "cvta", "add", "mul", "shl", "cvt"):
            return operand
        if source.name in ("mov", "cvta"):
            return spelt(source.operands[1], depth)
        return source.opcode, *(spelt(each, depth - 1) for each in source.operands[1:])

    if address is None:
        return None
    base: object = address.base
    offset = address.offset
    # The compiler folds a field's offset into a load, and not into an atomic.
    while isinstance(base, Register) and (step := flow.only_definition(base.name)):
        if step.name == "add" and isinstance(step.operands[2], Integer):
            offset += step.operands[2].value
        elif step.name not in ("mov", "cvta"):
            break
        base = step.operands[1]
    return spelt(base, 3), offset


def _stores_after_fences(flow: Flow) -> Iterator[Instruction]:
    """`__threadfence(); *lock = 0;` works on a GPU, volatile or not."""
    for block in flow.order:
        is_fenced = False
        for each in flow.blocks[block]:
            if is_fenced and each.name == "st":
                yield each
            if each.name in ("membar", "fence", "st", "ld", *_ATOMICS) and "param" not in each.modifiers:
                is_fenced = each.name in ("membar", "fence") and _NARROW_FENCES.isdisjoint(each.modifiers)
