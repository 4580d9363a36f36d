"""What a rule writes its code with: operands, checked accesses to memory, and meetings of the warp."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

from gpuemu_device.llvm import builder
from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.analysis.branches import may_be_merged
from gpuemu_ptx.analysis.flow import address_of, registers_in
from gpuemu_ptx.analysis.graphs import closure
from gpuemu_ptx.analysis.provenance import Provenance, Root
from gpuemu_ptx.analysis.signals import Signals, find_signals
from gpuemu_ptx.arithmetic.contraction import fused_sums
from gpuemu_ptx.arithmetic.nans import registers_seen_as_bits
from gpuemu_ptx.engine import layout
from gpuemu_ptx.engine.accumulators import Accumulators
from gpuemu_ptx.engine.bits import Bits, defined
from gpuemu_ptx.engine.emitter import TICK, field, get_at, put_at
from gpuemu_ptx.engine.frames import FRAME_REGISTERS, call_area, signature
from gpuemu_ptx.engine.image import element_type
from gpuemu_ptx.engine.layout import LANE_SLOTS, Meeting, Space, Status, Trait
from gpuemu_ptx.engine.operands import BadOperand, Operands
from gpuemu_ptx.engine.registers import integer_type
from gpuemu_ptx.engine.sites import Pointer
from gpuemu_ptx.engine.unit import Unit
from gpuemu_ptx.syntax.model import BITS, Address, Function, Instruction, Operand, Register, Symbol

WINDOWS = {Space.SHARED: layout.SHARED_WINDOW, Space.LOCAL: layout.LOCAL_WINDOW}
MAX_ACCESS_BYTES = 16
_SPACES = {"global": Space.GLOBAL, "const": Space.GLOBAL, "shared": Space.SHARED, "local": Space.LOCAL}
_NEAR = 1 << layout.SHARED_SLOT_SHIFT - 1  # no array is this close to shared address 0
_WHOLE_WARP = 2**32 - 1
_MOVES = {"ld": 0, "st": 1, "mov": 1, "shfl": 1, "selp": 2, "prmt": 2}  # and how many of its sources are data


class Context(Operands):
    def __init__(self, unit: Unit, function: Function) -> None:
        super().__init__(unit, function)
        self.accumulators = Accumulators(self)

    @cached_property
    def signals(self) -> Signals:
        return find_signals(self.flow)

    @cached_property
    def fused(self) -> dict[Instruction, Instruction]:
        return {} if self.unit.image.linked.module_of[self.function].debug else fused_sums(self.flow)

    @cached_property
    def seen_as_bits(self) -> set[str]:
        return registers_seen_as_bits(self.flow)

    @cached_property
    def _provenance(self) -> Provenance:
        return Provenance(self.flow)

    @cached_property
    def _lane(self) -> Val:
        return self.fn.stack(2 * 8 * LANE_SLOTS)

    @cached_property
    def call_area(self) -> Val:
        """Large enough for any call that this function makes."""
        callees = self.unit.image.callees(self.function)
        return self.fn.stack(2 * max(call_area(signature(each))[1] for each in callees))

    def space_named(self, name: str) -> Space:
        """A kernel's parameters are in global memory. A function's are local once their address is taken."""
        name = name.partition("::")[0]
        if name == "param":
            return Space.GLOBAL if self.function.is_kernel else Space.LOCAL
        return _SPACES.get(name, Space.GENERIC)

    def space_of(self, instruction: Instruction) -> Space:
        if self._may_visit(instruction):
            return Space.GENERIC
        return next(filter(None, map(self.space_named, instruction.modifiers)), Space.GENERIC)

    def address(
        self, instruction: Instruction, operand: Operand, space: Space, *, checks: bool = True
    ) -> Val:
        if not isinstance(operand, Address):
            raise BadOperand
        base, offset = self.fn.word(0), operand.offset
        if isinstance(operand.base, Symbol):
            base = self.address_of(operand.base)
            if space is Space.GENERIC and (variable := self.variable(operand.base.name)):
                base += WINDOWS.get(self.space_named(variable.space), 0)
        elif isinstance(operand.base, Register):
            bits = self.registers.get(operand.base)
            base = self.checked(bits, instruction, Status.UNDEFINED_ADDRESS) if checks else bits.value
            offset = self.frame.from_depot(offset) if operand.base.name in FRAME_REGISTERS else offset
        address = base.to("i64") + offset
        image = self.unit.image
        if self.names_kernel_parameters(instruction):
            address = self.in_parameters(address)
        elif space is Space.SHARED and image.uses_clusters:  # it is this block's, whatever the rank in it
            address &= (1 << image.rank_shift) - 1
        elif space is Space.SHARED:  # 32 bits are enough, and the hardware drops the rest
            address &= 2**32 - 1
            self.registers.recent["parts", address.name] = base, offset
        elif self._may_visit(instruction):
            address = address & 2**32 - 1 | layout.SHARED_WINDOW
        return address

    def names_kernel_parameters(self, instruction: Instruction) -> bool:
        return self.function.is_kernel and not {"param", "param::entry"}.isdisjoint(instruction.modifiers)

    def in_parameters(self, address: Val) -> Val:
        """On a GPU their addresses fit 32 bits, so code may have dropped the rest."""
        return self.parameter_block + (address - self.parameter_block).to("i32").to("i64", signed=True)

    def in_cluster(self, instruction: Instruction, operand: Operand, space: str | None = None) -> Val:
        """A shared address with its block's rank. `space` is the operand's, where the instruction names several."""
        spaces = instruction.modifiers if space is None else (space,)
        if {"shared", "shared::cta"}.isdisjoint(spaces):
            return self.address(instruction, operand, Space.GENERIC) & 2**32 - 1
        address = self.address(instruction, operand, Space.SHARED)
        return address | self.own_rank() if self.unit.image.uses_clusters else address

    def access(
        self,
        instruction: Instruction,
        space: Space,
        size: int,
        traits: Trait = Trait.NONE,
        operand: Operand | None = None,
    ) -> Val:
        """A site for one."""
        if size > MAX_ACCESS_BYTES:
            raise BadOperand
        address = operand if isinstance(operand, Address) else address_of(instruction)
        roots = (
            self._provenance.roots(address.base)
            if address and space in (Space.GLOBAL, Space.GENERIC)
            else {None}
        )
        mask = 0 if None in roots else self.unit.roots([self._pointer(each) for each in roots])
        if Trait.WRITES in traits and instruction.places and not may_be_merged(self.flow, instruction):
            traits |= Trait.MAY_BE_SKIPPED_TO
        if instruction.name == "st" and space in (Space.GLOBAL, Space.GENERIC) and self._copies(instruction):
            traits |= Trait.COPIES
        element = min(size, max(1, BITS[element_type(instruction) or "b8"] // 8))
        return self.site(instruction, traits=traits, space=space, roots=mask, size=size, element=element)

    def load(self, instruction: Instruction, space: Space, address: Val, size: int) -> Bits:
        return self.load_each(instruction, space, address, f"i{8 * size}", 1)[0]

    def store(self, instruction: Instruction, space: Space, address: Val, bits: Bits) -> None:
        self.store_each(instruction, space, address, [bits])

    def load_each(
        self,
        instruction: Instruction,
        space: Space,
        address: Val,
        type: str,
        count: int,
        traits: Trait = Trait.NONE,
    ) -> list[Bits]:
        size = builder.size_of(type) * count
        site = self.access(instruction, space, size, traits)

        offsets = [at * builder.size_of(type) for at in range(count)]

        def checked() -> list[Bits]:
            self.call(f"load{size}", site, address)
            return self.take_back(type, count)

        if traits or space is Space.LOCAL:
            return checked()
        if space is Space.GENERIC:
            quick = _in_span(site, address, size)
            return self._either(
                quick, lambda: [defined((address + at).load(type)) for at in offsets], checked
            )

        def undefined() -> list[Bits]:
            self.call(f"load_{space.name.lower()}{size}", site, address)
            return [Bits(zero, each.undefined) for each in self.take_back(type, count)]

        zero = self.fn.constant(type, 0)
        quick, data = (
            self._in_shared(address, size)
            if space is Space.SHARED
            else (_in_span(site, address, size), address)
        )
        marks = self._either(quick, lambda: [defined(zero)] * count, undefined)
        return [Bits((data + at).load(type), mark.undefined) for at, mark in zip(offsets, marks, strict=True)]

    def store_each(
        self,
        instruction: Instruction,
        space: Space,
        address: Val,
        parts: Sequence[Bits],
        traits: Trait = Trait.NONE,
    ) -> None:
        size = builder.size_of(parts[0].value.type) * len(parts)
        site = self.access(instruction, space, size, traits | Trait.WRITES)
        self.hand_over(parts)
        has_shortcut = not traits and space in (Space.GLOBAL, Space.SHARED)
        self.call(f"store_{space.name.lower()}{size}" if has_shortcut else f"store{size}", site, address)

    def meet(
        self, instruction: Instruction, kind: Meeting = Meeting.SYNC, mask: builder.Operand = _WHOLE_WARP
    ) -> None:
        self.call("meet", self.site(instruction, kind=kind), mask)

    def exchange(
        self,
        instruction: Instruction,
        routine: str,
        given: Sequence[Bits],
        result_types: Sequence[str],
        constants: bytes,
    ) -> list[Bits]:
        """The whole warp meets, and a WarpRoutine of the runtime turns what its lanes give into their results."""
        for slot, bits in enumerate(given):
            put_at(self._lane, 8 * slot, bits.value.to("i64"))
            put_at(self._lane, 8 * (LANE_SLOTS + slot), bits.undefined.to("i64"))
        symbol = self.native(routine)
        self.fn.declarations.add(f"declare void @{symbol}(ptr, ptr)")
        code, lane = (
            each.cast("ptrtoint", "i64") for each in (Val(self.fn, "ptr", 0, f"@{symbol}"), self._lane)
        )
        self.call(
            "exchange",
            self.site(instruction, kind=Meeting.EXCHANGE),
            code,
            self.constant_bytes(constants),
            lane,
        )
        return [
            Bits(*(get_at(self._lane, 8 * at, integer_type(type)) for at in (slot, LANE_SLOTS + slot)))
            for slot, type in enumerate(result_types)
        ]

    def _may_visit(self, instruction: Instruction) -> bool:
        """The runtime looks for another block's shared memory behind generic addresses alone."""
        is_access = instruction.name in ("ld", "st", "atom", "red")
        return is_access and "shared::cluster" in instruction.modifiers and self.unit.image.uses_clusters

    def _copies(self, store: Instruction) -> bool:
        return all(each.name in _MOVES for each in closure(self._setting(store), self._setting))

    def _setting(self, move: Instruction) -> list[Instruction]:
        """What sets the data that it passes on."""
        data = move.operands[1 : 1 + _MOVES.get(move.name, 0)]
        return [
            each for register in registers_in(data) for each in self.flow.definitions.get(register.name, ())
        ]

    def _in_shared(self, address: Val, size: int) -> tuple[Val, Val]:
        """Whether `readable` allows the load, and where its data are. A wild address is looked up near 0."""
        image, recent = self.unit.image, self.registers.recent
        base, offset = recent.get(("parts", address.name), (address, 0))
        if offset % max(size, image.shared_granule) or not 0 <= offset < _NEAR - size:
            base, offset = address, 0
        granule, key = image.shared_granule, ("shared", base.name, size)
        if key not in recent:
            wide = base.to("i32").to("i64")
            safe = (wide & -image.shared_limit + size - 1).eq(0).select(wide, 0)
            recent[key] = self.shared + wide, self.shared + (safe & -granule) * (4 // granule)
        data, marks = recent[key]
        count = max(1, size // granule)
        found = (marks + (image.shared_limit + offset * (4 // granule))).load("i32", count * (count > 1))
        if TICK not in recent:
            recent[TICK] = self.of_thread("tick").load("i32")
        return ~found.ne(recent[TICK]).any(), data + offset

    def _either(self, is_quick: Val, *ways: Callable[[], list[Bits]]) -> list[Bits]:
        """The quick way and the checked one are each a single basic block."""
        quick, slow, end = (self.fn.new_name() for _ in range(3))
        self.branch(is_quick, quick, slow, likely=True)
        results = []
        for label, way in zip((quick, slow), ways, strict=True):
            self.begin(label)
            results.append(way())
            self.fn.lines.append(f"br label %{end}")
        self.begin(end)

        def merged(one: Val, other: Val) -> Val:
            text = f"phi {one.type} [{one.name}, %{quick}], [{other.name}, %{slow}]"
            return one if one is other else self.fn.emit(one.type, 0, text)

        return [Bits(*map(merged, *pair)) for pair in zip(*results, strict=True)]

    def _pointer(self, root: Root) -> Pointer:
        if isinstance(root, Address):
            assert isinstance(root.base, Symbol)
            return self.kernel_parameters[root.base.name] + root.offset
        assert root is not None
        if root.name in self.kernel_parameters:
            return "parameters"
        variable = self.variable(root.name)
        is_global = variable and variable.space in ("global", "const")
        return self.unit.image.linked.span(variable) if variable and is_global else "elsewhere"


def _in_span(site: Val, address: Val, size: int) -> Val:
    """Rotating makes a misaligned offset huge, so that one comparison checks both."""
    base, span = (field(site, layout.Site, name).load("i64") for name in ("base", "span"))
    offset = address - base
    return offset.intrinsic("fshr", offset, size.bit_length() - 1).below(span)
