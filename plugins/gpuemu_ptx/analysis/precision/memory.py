"""Which stores a load may read, and which it certainly reads when they run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpuemu_ptx.analysis.precision.graphs import closure, components
from gpuemu_ptx.analysis.precision.steps import Block, Program, Step, leaves
from gpuemu_ptx.syntax.model import BITS, Address, Integer, Symbol

_READS = frozenset({"ld", "ldu", "ldmatrix", "atom"})
_WRITES = frozenset({"st", "stmatrix", "atom", "red"})
_SPACES = ("global", "shared", "local", "param", "const")
# Scaling an index ends the trail, so an integer argument is not taken for a pointer.
_KEEPS_POINTER = frozenset(
    {"", "mov", "cvta", "cvt", "add", "sub", "selp", "or", "and", "xor", "mad", "shfl"}
)
_SLOT = 2  # bytes
_MAX_HOPS = 256


class Root(NamedTuple):
    """What a pointer points into."""

    space: str
    name: Hashable = None  # None for anything in the space


_ANYWHERE = frozenset(Root(space) for space in ("global", "shared", "local"))


@dataclass(frozen=True)
class Access:
    roots: frozenset[Root]
    base: Hashable  # a variable, or the step that computes the address
    slots: range  # from the base; empty if the instruction does not say

    @property
    def keys(self) -> list[Hashable]:
        return [(self.base, slot) for slot in self.slots]


class Memory:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.loads: dict[Step, Access] = {}
        self.stores: dict[Step, Access] = {}
        self.certain: dict[Step, list[Step]] = {}  # for a load, the stores at the very same address
        self.possible: dict[Step, list[Step]] = {}  # all that it may read, outside global memory
        self.arguments: set[Step] = set()  # loads of the kernel's own parameters
        self._link_parameters()
        self._roots = self._trace_pointers()
        for step in program.steps:
            self._find_accesses(step)
        self._link_certain()
        self._link_possible()

    def is_global(self, store: Step) -> bool:
        return any(root.space == "global" for root in self.stores[store].roots)

    def leaves_sight(self, store: Step) -> bool:
        """Whether it passes a value to a call that was not unfolded."""
        return store in self.stores and self.stores[store].base in self._passed_unseen

    @cached_property
    def _passed_unseen(self) -> set[Hashable]:
        calls = (step for step in self._program.steps if step.name == "call")
        return {
            _named_base(call, leaf)
            for call in calls
            for operand in call.operands
            for leaf in leaves(operand)
            if isinstance(leaf, Symbol)
        }

    def may_be_reloaded(self, store: Step) -> bool:
        """Whether the same launch can read back what this puts in global memory."""
        access = self.stores[store]
        for load, seen in self._global_loads:
            if not any(_overlap(mine, other) for mine in access.roots for other in seen.roots):
                continue
            if store in self._read_back:
                return True
            # An update in place reads each element before it writes it, also in a loop.
            if access.slots and access.base == seen.base and load.position < store.position:
                continue
            if not self._runs_only_before(load, store):
                return True
        return False

    @cached_property
    def _global_loads(self) -> list[tuple[Step, Access]]:
        return [
            (load, access)
            for load, access in self.loads.items()
            if "nc" not in load.modifiers and any(root.space == "global" for root in access.roots)
        ]

    @cached_property
    def _read_back(self) -> set[Step]:
        starts = (step for stores in self.certain.values() for step in stores)
        return closure(starts, lambda step: () if step.name else step.inputs[0])

    @cached_property
    def _order(self) -> dict[Block | None, tuple[int, int, bool]]:
        """For each block: its loop's bit, the bits of all that can run before it, and whether it repeats."""
        order: dict[Block | None, tuple[int, int, bool]] = {}
        for number, members in enumerate(components(self._program.blocks, lambda block: block.before)):
            earlier = 0
            for bit, bits, _ in (order[each] for block in members for each in block.before if each in order):
                earlier |= bit | bits
            repeats = len(members) > 1 or members[0] in members[0].before
            order.update(dict.fromkeys(members, (1 << number, earlier, repeats)))
        return order

    def _runs_only_before(self, first: Step, second: Step) -> bool:
        (bit, _, repeats), earlier = self._order[first.block], self._order[second.block][1]
        return bool(bit & earlier) or (
            first.block is second.block and not repeats and first.position < second.position
        )

    def _link_parameters(self) -> None:
        """Pointers are traced through calls, so these come first. Each call has variables of its own."""
        written: defaultdict[Hashable, list[Step]] = defaultdict(list)
        named = [(step, keys) for step in self._program.steps if (keys := _parameter_slots(step))]
        for step, keys in named:
            for key in keys if step.name == "st" else ():
                written[key].append(step)
        for step, keys in named:
            if step.name == "ld":
                stores = list(dict.fromkeys(store for key in keys for store in written[key]))
                self.certain[step] = stores
                if step.frame and step.frame.function.is_kernel and not stores:
                    self.arguments.add(step)

    def _pointer_sources(self, step: Step) -> Sequence[Step]:
        if step in self.certain:
            return self.certain[step]
        if step.name == "st":
            return step.inputs[-1]
        chosen = {"sub": step.inputs[:1], "shfl": step.inputs[:1], "mad": step.inputs[2:]}.get(
            step.name, step.inputs
        )
        return [source for sources in chosen for source in sources] if step.name in _KEEPS_POINTER else ()

    def _trace_pointers(self) -> dict[Step, frozenset[Root]]:
        roots: dict[Step, frozenset[Root]] = {}
        for members in components(self._program.steps, self._pointer_sources):
            found: set[Root] = set()
            for step in members:
                found.update(self._own_roots(step))
                for source in self._pointer_sources(step):
                    found.update(roots.get(source, ()))
            roots.update(dict.fromkeys(members, frozenset(found)))
        return roots

    def _own_roots(self, step: Step) -> Iterator[Root]:
        if step.name == "ld" and BITS.get(step.modifiers[-1] if step.modifiers else "") == 64:
            if step in self.arguments:
                yield Root("global", _parameter_slots(step)[0]) if _size(step) == 8 else Root("global")
            elif not self.certain.get(step):
                yield from _ANYWHERE
        elif step.name in _KEEPS_POINTER:
            for operand in step.operands:
                yield from _roots_of(step, operand) if isinstance(operand, Symbol) else ()

    def _find_accesses(self, step: Step) -> None:
        addresses = [index for index, operand in enumerate(step.operands) if isinstance(operand, Address)]
        if not addresses or (step.name == "ld" and step in self.certain):
            return
        copies = step.name == "cp" and len(addresses) > 1
        matrix = step.modifiers[0] if step.name == "wmma" and step.modifiers else ""
        if step.name in _WRITES or copies or matrix == "store":
            self.stores[step] = self._access(step, addresses[0])
        if step.name in _READS or copies or matrix == "load":
            self.loads[step] = self._access(step, addresses[copies])

    def _access(self, step: Step, index: int) -> Access:
        address = step.operands[index]
        assert isinstance(address, Address)
        if isinstance(address.base, Symbol):
            roots, base, offset = frozenset(_roots_of(step, address.base)), _named_base(step, address.base), 0
        else:
            roots = frozenset(root for source in step.inputs[index] for root in self._roots.get(source, ()))
            base, offset = self._base(step.inputs[index])
        spaces = {_storage(each.partition("::")[0]) for each in step.modifiers if each.startswith(_SPACES)}
        if spaces:
            roots = frozenset(root for root in roots if root.space in spaces) or frozenset(map(Root, spaces))
        start, size = offset + address.offset, _size(step) if base else 0
        return Access(
            roots or _ANYWHERE, base, range(start // _SLOT, -(-(start + size) // _SLOT)) if size else range(0)
        )

    def _base(self, sources: Sequence[Step]) -> tuple[Hashable, int]:
        """An address as a constant distance from a variable, or from a computed value."""
        step, offset = None, 0
        for _ in range(_MAX_HOPS):
            if len(sources) != 1:
                break
            step = sources[0]
            first, second = (*step.operands, None, None)[:2]
            if step.name in ("mov", "cvta") and isinstance(first, Symbol):
                return _named_base(step, first), offset + first.offset
            if step.name in ("add", "or") and isinstance(second, Integer) and len(step.inputs[0]) == 1:
                offset += second.value
            elif step.name not in ("", "mov", "cvta", "st") and step not in self.certain:
                break
            sources = self._pointer_sources(step)
        return step, offset

    def _link_certain(self) -> None:
        written = set()
        for store, access in self.stores.items():
            assert store.block
            for key in access.keys if store.name == "st" else ():
                store.block.writes.setdefault(key, []).append(store)
                written.add(key)
        for load, access in self.loads.items():
            until = access.base if isinstance(access.base, Step) else None
            keys = [key for key in access.keys if key in written and load.name == "ld"]
            if keys:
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
            for root in (root for root in access.roots if root.space != "global"):
                slots = [*access.slots, "somewhere"] if access.base == root and access.slots else ["all"]
                keys += [root.space] if root.name is None else [(root, slot) for slot in slots]
                keys.append((Root(root.space), "all"))
            self.possible[load] = [joins[key] for key in keys if key in joins]


def _overlap(one: Root, other: Root) -> bool:
    return one.space == other.space == "global" and (one.name == other.name or None in (one.name, other.name))


def _storage(space: str) -> str:
    return {"param": "local", "const": "global"}.get(space, space)


def _roots_of(step: Step, symbol: Symbol) -> list[Root]:
    assert step.frame
    variable = step.frame.variable(symbol.name)
    if isinstance(variable, tuple):
        return [Root("local", variable)]
    if symbol.name in step.frame.function.variables:
        return [Root("shared", variable)]
    # A module's variable does not show its space here, and all `extern __shared__` arrays are one.
    return [Root("shared", "the module's"), Root("global", variable)]


def _named_base(step: Step, symbol: Symbol) -> Hashable:
    roots = _roots_of(step, symbol)
    return roots[0] if len(roots) == 1 else symbol.name


def _parameter_slots(step: Step) -> list[Hashable]:
    address = step.operands[0] if step.name in ("ld", "st") and step.operands else None
    if not (isinstance(address, Address) and isinstance(address.base, Symbol) and step.frame):
        return []
    if not any(each.startswith("param") for each in step.modifiers):
        return []
    variable = step.frame.variable(address.base.name)
    return [(variable, byte) for byte in range(address.offset, address.offset + _size(step))]


def _size(step: Step) -> int:
    if step.name not in ("ld", "st") or not step.modifiers:
        return 0
    lanes = next((int(each[1]) for each in step.modifiers if each in ("v2", "v4", "v8")), 1)
    return lanes * BITS.get(step.modifiers[-1], 0) // 8
