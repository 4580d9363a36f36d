"""The instructions that the runtime carries out or may blame, with what is known of each."""

from __future__ import annotations

from dataclasses import dataclass

from gpuemu_ptx.engine.layout import Space, Trait
from gpuemu_ptx.engine.spans import Span
from gpuemu_ptx.syntax.model import Function, Instruction, Place
from gpuemu_ptx.syntax.names import is_library, users_place

# The offset of a word of the parameters, a variable, or "parameters" or "elsewhere" (shared or local).
Pointer = int | Span | str


def own_place(instruction: Instruction) -> Place | None:
    return next((place for place in instruction.places if not is_library(place.file)), None)


@dataclass(frozen=True)
class SiteInfo:
    instruction: Instruction
    function: Function
    node: int  # its basic block, among those of all functions
    traits: Trait = Trait.NONE
    space: Space = Space.GLOBAL
    kind: int = 0
    roots: int = 0
    size: int = 0  # of an access, in bytes
    element: int = 1  # the bytes in which its offsets are given
    called_from: Place | None = None

    @property
    def may_write_global(self) -> bool:
        return Trait.WRITES in self.traits and self.space in (Space.GLOBAL, Space.GENERIC)

    @property
    def place(self) -> Place:
        instruction = self.instruction
        found = own_place(instruction) or self.called_from or users_place(instruction.places)
        return found or self.function.place or Place("PTX", instruction.line)
