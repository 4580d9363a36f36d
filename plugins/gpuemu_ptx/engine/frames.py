"""Where a function's parameters and local arrays lie."""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from dataclasses import dataclass

from gpuemu_ptx.analysis.flow import Flow
from gpuemu_ptx.engine.layout import LOCAL_SLOT_SHIFT
from gpuemu_ptx.syntax.model import Function, Instruction, Integer, Register, Symbol, Variable

_DEPOT = "__local_depot"
FRAME_REGISTERS = ("%SP", "%SPL")


def aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def packed(variables: Iterable[Variable]) -> tuple[dict[str, int], int]:
    """The offset of each, and the size of all."""
    offsets, end = {}, 0
    for variable in variables:
        offsets[variable.name] = aligned(end, variable.alignment)
        end = offsets[variable.name] + variable.size
    return offsets, end


def call_area(sizes: Iterable[int]) -> tuple[list[int], int]:
    """Offsets for a call's results and then arguments, and the distance from each to its undefined bits."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + aligned(size, 16))
    return offsets[:-1], offsets[-1]


def signature(function: Function) -> tuple[int, ...]:
    return tuple(each.size for each in (*function.results, *function.parameters))


@dataclass(frozen=True)
class Frame:
    """Local memory. An address is the first array's, plus `displacement`."""

    offsets: dict[str, int]
    starts: list[int]  # of the arrays
    size: int
    depot: int | None

    def displacement(self, offset: int) -> int:
        return (max(0, bisect.bisect(self.starts, offset) - 1) << LOCAL_SLOT_SHIFT) + offset

    def from_depot(self, offset: int) -> int:
        """What to add to a frame register in place of `offset`."""
        return (
            offset
            if self.depot is None
            else self.displacement(self.depot + offset) - self.displacement(self.depot)
        )


def array_in_depot(instruction: Instruction) -> int | None:
    """nvcc puts all of a function's arrays in one, and takes each one's address as `add.u64 x, %SP, offset`."""
    match instruction.operands:
        case (_, Register(name), Integer(offset)) if (
            instruction.opcode == "add.u64" and name in FRAME_REGISTERS
        ):
            return offset
    return None


def frame_of(flow: Flow) -> Frame:
    function = flow.function
    as_values = {
        each.name
        for step in flow.instructions
        if step.name != "call"
        for each in step.operands
        if isinstance(each, Symbol)
    }
    variables = [each for each in function.variables.values() if each.space == "local"]
    if not function.is_kernel:  # a parameter whose address is taken is copied to local memory
        variables += [each for each in (*function.results, *function.parameters) if each.name in as_values]
    offsets, size = packed(variables)
    starts = set(offsets.values())
    depot = next((each for each in variables if each.name.startswith(_DEPOT)), None)
    if depot is None:
        return Frame(offsets, sorted(starts), size, None)
    inner = (array_in_depot(each) for each in flow.instructions)
    starts |= {offsets[depot.name] + each for each in inner if each and 0 < each < depot.size}
    return Frame(offsets, sorted(starts), size, offsets[depot.name])
