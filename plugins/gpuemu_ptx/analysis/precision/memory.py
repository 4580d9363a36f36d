"""Which stores a load may read, and which it certainly reads when they run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property, partial

from gpuemu_ptx.analysis.precision.pointers import Access, Pointers, Root, named_base, parameter_slots
from gpuemu_ptx.analysis.precision.steps import Block, Program, Step, leaves
from gpuemu_ptx.syntax.model import Address, Instruction, Symbol

_READS = frozenset({"ld", "ldu", "ldmatrix", "atom"})
_WRITES = frozenset({"st", "stmatrix", "atom", "red"})


class Memory:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.loads: dict[Step, Access] = {}
        self.stores: dict[Step, Access] = {}
        self._pointers = Pointers(program)
        self.certain = dict(self._pointers.passed)  # for a load, the stores at the very same address
        self.possible: dict[Step, list[Step]] = {}  # all that it may read, outside global memory
        self.arguments = self._pointers.arguments
        for step in program.steps:
            self._find_accesses(step)
        self._link_certain()
        self._link_possible()

    def is_global(self, store: Step) -> bool:
        return any(root.space == "global" for root in self.stores[store].roots)

    def is_shared(self, store: Step) -> bool:
        return store in self.stores and any(root.space == "shared" for root in self.stores[store].roots)

    @cached_property
    def feeds_tensor_cores(self) -> bool:
        """Whether shared memory is read through descriptors, whose addresses are not followed."""
        return any("mma_async" in step.modifiers for step in self._program.steps)

    @cached_property
    def bulk_stores(self) -> list[Instruction]:
        """Copies from shared to global memory, likewise."""
        copies = (step.instruction for step in self._program.steps if step.instruction and step.name == "cp")
        return [each for each in copies if ".global.shared" in each.opcode]

    def leaves_sight(self, store: Step) -> bool:
        """Whether it passes a value to a call that was not unfolded."""
        return store in self.stores and self.stores[store].base in self._passed_unseen

    @cached_property
    def _passed_unseen(self) -> set[Hashable]:
        calls = (step for step in self._program.steps if step.name == "call")
        return {
            named_base(call, leaf)
            for call in calls
            for operand in call.operands
            for leaf in leaves(operand)
            if isinstance(leaf, Symbol)
        }

    def _find_accesses(self, step: Step) -> None:
        addresses = [index for index, operand in enumerate(step.operands) if isinstance(operand, Address)]
        if not addresses or (step.name == "ld" and parameter_slots(step)):
            return
        copies = step.name == "cp" and len(addresses) > 1
        matrix = step.modifiers[0] if step.name == "wmma" and step.modifiers else ""
        if step.name in _WRITES or copies or matrix == "store":
            self.stores[step] = self._pointers.access(step, addresses[0])
        if step.name in _READS or copies or matrix == "load":
            self.loads[step] = self._pointers.access(step, addresses[copies])

    def _link_certain(self) -> None:
        written = set()
        in_block: defaultdict[Block, list[Step]] = defaultdict(list)
        for store, access in self.stores.items():
            assert store.block
            in_block[store.block].append(store)
            for key in access.keys if store.name == "st" else ():
                store.block.writes.setdefault(key, []).append(store)
                written.add(key)

        def ends(access: Access, block: Block) -> Iterator[Step]:
            """A computed address is new where it is computed, and a store by another route may reach it."""
            if isinstance(access.base, Step):
                if access.base.block is block:
                    yield access.base
                for store in in_block.get(block, ()):
                    other = self.stores[store]
                    if (other.base != access.base or not other.slots) and other.roots & access.roots:
                        yield store

        for load, access in self.loads.items():
            keys = [key for key in access.keys if key in written and load.name == "ld"]
            if keys and len(self.certain.get(load, ())) != 1:
                until = partial(ends, access)
                self.certain[load] = [
                    each for key in keys for each in self._program.reaching(key, load, until)
                ]

    def _link_possible(self) -> None:
        """Through joins, so that the edges do not number loads times stores."""
        joins: defaultdict[Hashable, Step] = defaultdict(lambda: self._program.join([]))
        for store, access in self.stores.items():
            for root in access.roots:
                slots = access.slots if access.base == root and access.slots else ["somewhere"]
                for key in [root.space, (root, "all"), *((root, slot) for slot in slots)]:
                    joins[key].inputs[0].append(store)
        for load, access in self.loads.items():
            keys: list[Hashable] = []
            # No other thread writes a local variable, so its latest store hides the earlier ones.
            private = isinstance(access.base, Root) and access.base.space == "local"
            latest = self.certain.get(load, []) if private else []
            for root in (root for root in access.roots if root.space != "global"):
                slots = (
                    [*(() if latest else access.slots), "somewhere"]
                    if access.base == root and access.slots
                    else ["all"]
                )
                keys += [root.space] if root.name is None else [(root, slot) for slot in slots]
                keys.append((Root(root.space), "all"))
            self.possible[load] = latest + [joins[key] for key in keys if key in joins]
