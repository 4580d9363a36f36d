"""Types, values, operations and blocks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gpuemu_device.formats import FLOATS


@dataclass(frozen=True)
class Type:
    element: str  # "f32", "i1", "!tt.ptr<f16>", ...
    shape: tuple[int, ...] = ()

    @property
    def is_pointer(self) -> bool:
        return self.element.startswith("!tt.ptr<")

    @property
    def is_float(self) -> bool:
        return self.element in FLOATS

    @property
    def is_narrow(self) -> bool:
        return self.is_float and self.bits < 32

    @property
    def pointee(self) -> Type:
        inner = self.element.removeprefix("!tt.ptr<")[:-1]
        return Type(inner if inner.endswith(">") else inner.split(",")[0])

    @property
    def bits(self) -> int:
        if self.is_float:
            return FLOATS[self.element].bits
        return 64 if self.is_pointer else int(self.element[1:])

    @property
    def itemsize(self) -> int:
        return (self.bits + 7) // 8


@dataclass(frozen=True)
class Location:
    file: str = ""
    line: int = 0
    column: int = field(default=0, compare=False)
    is_in_library: bool = field(
        default=False, compare=False
    )  # in a function of Triton's that this line calls
    variable: str = field(default="", compare=False)  # that its statement assigns
    caller: Location | None = field(default=None, compare=False)  # if it is in a function that was inlined

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "an unknown line"


@dataclass(eq=False, repr=False)
class Value:
    type: Type
    producer: Op | None = None  # None for a block's argument
    users: list[Op] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Block:
    parent: Op | None
    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Op:
    name: str
    block: Block
    operands: list[Value]
    attributes: dict[str, Any]
    successors: list[Block]
    results: list[Value] = field(default_factory=list)
    regions: list[list[Block]] = field(default_factory=list)
    location: Location = Location()

    @property
    def result(self) -> Value:
        return self.results[0]

    def body(self, region: int = 0) -> Block:
        return self.regions[region][0]

    def walk(self) -> Iterator[Op]:
        """This op, then all the ops inside it, in the order of the text."""
        yield self
        for region in self.regions:
            for block in region:
                for op in block.ops:
                    yield from op.walk()

    def ancestors(self) -> Iterator[Op]:
        op = self.block.parent
        while op is not None:
            yield op
            op = op.block.parent

    def segments(self) -> list[list[Value]]:
        """The operands, split into the groups of an op that has optional ones."""
        operands = iter(self.operands)
        return [[next(operands) for _ in range(size)] for size in self.attributes["operandSegmentSizes"]]
