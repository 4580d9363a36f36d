"""All that one kernel may run and name, and where its shared arrays lie."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from gpuemu_ptx.analysis.flow import Flow
from gpuemu_ptx.analysis.graphs import closure
from gpuemu_ptx.analysis.signals import orders_some_threads
from gpuemu_ptx.engine.frames import aligned, packed
from gpuemu_ptx.engine.layout import DESCRIBED_BYTES, SHARED_SLOT_SHIFT
from gpuemu_ptx.engine.linking import Linked
from gpuemu_ptx.engine.sites import own_place
from gpuemu_ptx.syntax.model import (
    BITS,
    Address,
    Function,
    Group,
    Instruction,
    Operand,
    Place,
    Special,
    Symbol,
    Variable,
)

_ARRAY_ALIGNMENT = 1024  # the period of the widest swizzle
_RANK_SHIFT = 24  # as on the hardware
_WIDEST_GRANULE = 4
# What the driver sets aside in each block. Cooperative groups use it for tiles of several warps.
RESERVED = Variable("(reserved)", "shared", "b8", 1024, 16)
RESERVED_STARTS = tuple(f"%reserved_smem_offset_{name}" for name in ("0", "1", "begin"))


@dataclass(frozen=True)
class SharedSlot:
    variable: Variable  # every `extern` array is the one of the launch's size
    start: int

    @property
    def is_dynamic(self) -> bool:
        return self.variable.linkage == "extern"


def callee_of(call: Instruction) -> Operand | None:
    return next((each for each in call.operands if not isinstance(each, Group)), None)


def element_type(instruction: Instruction) -> str | None:
    return next((each for each in reversed(instruction.modifiers) if each in BITS), None)


def vector_length(instruction: Instruction) -> int:
    return next((int(each[1]) for each in instruction.modifiers if each in ("v2", "v4", "v8")), 1)


class Image:
    def __init__(self, linked: Linked, kernel: Function) -> None:
        self.linked, self.kernel = linked, kernel
        self.functions = list(closure([kernel], self.callees))
        self.slots: list[SharedSlot] = []  # slot 0 stays empty, for null pointers
        self._shared_starts: dict[int, int] = {}
        variables, offset = self._shared_variables(), _ARRAY_ALIGNMENT
        for variable in sorted(variables, key=lambda each: each.linkage == "extern"):
            if not (self.slots and self.slots[-1].is_dynamic):
                # Within their slots they follow each other, so that the low bits of an address tell the array.
                offset = aligned(offset, variable.alignment) % DESCRIBED_BYTES
                self.slots.append(SharedSlot(variable, (len(self.slots) + 1 << SHARED_SLOT_SHIFT) + offset))
                offset += aligned(variable.size, _ARRAY_ALIGNMENT)
            self._shared_starts[id(variable)] = self.slots[-1].start
        self.static_shared = packed(
            each.variable for each in self.slots if not each.is_dynamic and each.variable is not RESERVED
        )[1]
        self.shared_limit = 1 << (len(self.slots) + 1).bit_length() + SHARED_SLOT_SHIFT
        self.rank_shift = max(
            _RANK_SHIFT, self.shared_limit.bit_length() - 1
        )  # of a block, in a shared address

    @cached_property
    def uses_clusters(self) -> bool:
        """If not, it runs the same in clusters of any size."""
        return any(_is_about_clusters(each) for function in self.functions for each in function.body or ())

    @cached_property
    def flows(self) -> dict[Function, Flow]:
        return {function: Flow(function) for function in self.functions}

    @cached_property
    def shared_granule(self) -> int:
        """The narrowest store that may reach shared memory: races are told apart down to this size."""
        sizes = [_WIDEST_GRANULE]
        for each in (step for function in self.functions for step in function.body or ()):
            is_elsewhere = any(word.startswith(("global", "local", "param")) for word in each.modifiers)
            type = element_type(each)
            if (
                type
                and not is_elsewhere
                and (each.name in ("st", "atom", "red") or "store" in each.modifiers)
            ):
                sizes.append(max(1, BITS[type] // 8) * vector_length(each))
        return min(sizes)

    @cached_property
    def orders_some_threads(self) -> bool:
        return any(map(orders_some_threads, self.flows.values()))

    def shared_start(self, variable: Variable) -> int:
        return self._shared_starts[id(variable)]

    def variable(self, function: Function, name: str) -> Variable | None:
        own = function.variables.get(name) or next(
            (each for each in (*function.parameters, *function.results) if each.name == name), None
        )
        return own or self.linked.variable(self.linked.module_of[function], name)

    def callees(self, function: Function) -> Iterator[Function]:
        return (callee for _, callee in self._calls(function))

    @cached_property
    def calls(self) -> dict[Function, list[tuple[Instruction, Function]]]:
        """Each function's, with every callee that has a body."""
        return {function: list(self._calls(function)) for function in self.functions}

    @cached_property
    def called_from(self) -> dict[Function, Place]:
        """For a function that only one line of the user's leads to, that line. -G inlines little."""
        lines: dict[Function, set[Place]] = defaultdict(set)
        for caller in self.functions:
            for call, callee in self._calls(caller):
                if place := own_place(call):
                    for each in closure([callee], self._callees_from_libraries):
                        lines[each].add(place)
        return {function: places.pop() for function, places in lines.items() if len(places) == 1}

    def _callees_from_libraries(self, function: Function) -> Iterator[Function]:
        return (callee for call, callee in self._calls(function) if not own_place(call))

    def _calls(self, function: Function) -> Iterator[tuple[Instruction, Function]]:
        for call in (each for each in function.body or () if each.name == "call"):
            callee = callee_of(call)
            if isinstance(callee, Symbol):
                found = [self.linked.function(self.linked.module_of[function], callee.name)]
            else:
                found = list(self.linked.pointed_to)
            yield from ((call, each) for each in found if each and each.body is not None)

    def _shared_variables(self) -> Iterable[Variable]:
        found: dict[int, Variable] = {}
        for function in self.functions:
            operands = [each for step in function.body or () for each in step.operands]
            if any(isinstance(each, Special) and each.name in RESERVED_STARTS for each in operands):
                found[id(RESERVED)] = RESERVED
            bases = (each.base if isinstance(each, Address) else each for each in operands)
            for name in dict.fromkeys(each.name for each in bases if isinstance(each, Symbol)):
                variable = None if name in function.labels else self.variable(function, name)
                if variable and variable.space == "shared":
                    found[id(variable)] = variable
        return found.values()


def _is_about_clusters(instruction: Instruction) -> bool:
    if instruction.name in ("mapa", "getctarank") or "multicast::cluster" in instruction.modifiers:
        return True
    if instruction.name == "barrier":
        return "cluster" in instruction.modifiers
    return any(isinstance(each, Special) and "cluster" in each.name for each in instruction.operands)
