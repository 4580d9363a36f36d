"""Where the address of each access points."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuemu_ptx.analysis.graphs import components
from gpuemu_ptx.analysis.precision.steps import Program, Step
from gpuemu_ptx.syntax.model import BITS, Address, Integer, Symbol

_SPACES = ("global", "shared", "local", "param", "const")
# Scaling an index ends the trail, so an integer argument is not taken for a pointer.
_KEEPS_POINTER = frozenset(
    {"", "mov", "cvta", "cvt", "add", "sub", "selp", "or", "and", "xor", "mad", "shfl"}
)
_SLOT = 2  # bytes
_MAX_HOPS = 256
_MAX_INDIRECTIONS = 4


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


class Pointers:
    def __init__(self, program: Program) -> None:
        self._program = program
        # Loads of a parameter, or of a pointer that `-G` keeps in a local variable, with their stores.
        self.passed: dict[Step, list[Step]] = {}
        self.arguments: set[Step] = set()  # loads of the kernel's own parameters
        self._link_parameters()
        for _ in range(_MAX_INDIRECTIONS):
            self._link_spilled()
        self._roots = self._trace_pointers()

    def access(self, step: Step, index: int) -> Access:
        address = step.operands[index]
        assert isinstance(address, Address)
        if isinstance(address.base, Symbol):
            roots, base, offset = frozenset(_roots_of(step, address.base)), named_base(step, address.base), 0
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
                return named_base(step, first), offset + first.offset
            if step.name in ("add", "or") and isinstance(second, Integer) and len(step.inputs[0]) == 1:
                offset += second.value
            elif step.name not in ("", "mov", "cvta", "st") and step not in self.passed:
                break
            sources = self._pointer_sources(step)
        return step, offset

    def _link_parameters(self) -> None:
        """Pointers are traced through calls, so these come first. Each call has variables of its own."""
        written: defaultdict[Hashable, list[Step]] = defaultdict(list)
        named = [(step, keys) for step in self._program.steps if (keys := parameter_slots(step))]
        for step, keys in named:
            for key in keys if step.name == "st" else ():
                written[key].append(step)
        for step, keys in named:
            if step.name == "ld":
                stores = list(dict.fromkeys(store for key in keys for store in written[key]))
                self.passed[step] = stores
                if step.frame and step.frame.function.is_kernel and not stores:
                    self.arguments.add(step)

    def _link_spilled(self) -> None:
        written: defaultdict[Hashable, list[Step]] = defaultdict(list)
        loads = []
        for step in self._program.steps:
            if _size(step) == 8 and step.operands and isinstance(address := step.operands[0], Address):
                base, offset = self._base(step.inputs[0])
                if isinstance(base, Root) and base.space == "local":
                    stores = written[base, offset + address.offset]
                    if step.name == "st":
                        stores.append(step)
                    else:
                        loads.append((step, stores))
        self.passed.update((load, stores) for load, stores in loads if stores)

    def _pointer_sources(self, step: Step) -> Sequence[Step]:
        if step in self.passed:
            return self.passed[step]
        if step.name == "st":
            return step.inputs[-1] if step.inputs else ()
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
                yield Root("global", parameter_slots(step)[0]) if _size(step) == 8 else Root("global")
            elif not self.passed.get(step):
                yield from _ANYWHERE
        elif step.name in _KEEPS_POINTER:
            for operand in step.operands:
                yield from _roots_of(step, operand) if isinstance(operand, Symbol) else ()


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


def named_base(step: Step, symbol: Symbol) -> Hashable:
    roots = _roots_of(step, symbol)
    return roots[0] if len(roots) == 1 else symbol.name


def parameter_slots(step: Step) -> list[Hashable]:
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
