"""The forms of mma and wmma.mma, each described for the routine in native/matrices.cpp."""

from __future__ import annotations

import enum
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpuemu_ptx.engine.matrices import layouts
from gpuemu_ptx.engine.matrices.layouts import WIDTHS, Layout, Shape
from gpuemu_ptx.engine.operands import BadOperand

# The next three are in the order of their enums in floats.h and matrices.cpp.
_FORMATS = ("f16", "bf16", "tf32", "f32", "e4m3", "e5m2", "f64", "signed", "unsigned")
_ROUNDINGS = ("rn", "rz", "rm", "rp")
Method = enum.IntEnum("Method", "ALIGNED ALIGNED_THEN_ADD FLOATS DOUBLES WRAPPING CLAMPING XOR", start=0)

_FP8 = ("e4m3", "e5m2")
_WIDE = (Shape(16, 16, 16), Shape(32, 8, 16), Shape(8, 32, 16))
WMMA_SHAPES = {
    **dict.fromkeys(("f16", "bf16", "s8", "u8"), _WIDE),
    **dict.fromkeys(("s4", "u4"), (Shape(8, 8, 32),)),
    "tf32": (Shape(16, 16, 8),),
    "f64": (Shape(8, 8, 4),),
    "b1": (Shape(8, 8, 128),),
}


def format_number(type: str) -> int:
    return _FORMATS.index(type if type in _FORMATS else "signed" if type[0] == "s" else "unsigned")


@dataclass(frozen=True)
class Fragment:
    layout: Layout
    type: str

    @property
    def registers(self) -> int:
        width = WIDTHS[self.type]
        return self.layout.held * width // max(width, 32)

    @property
    def register_type(self) -> str:
        return "b64" if self.type == "f64" else "b32"

    def packed(self, slot: int) -> bytes:
        layout = self.layout
        steps = [step.rows * layout.columns + step.columns for step in layout.lanes + layout.elements]
        head = format_number(self.type), WIDTHS[self.type], slot, layout.held
        return struct.pack("16H", *head, *steps, *[0] * (12 - len(steps)))


@dataclass(frozen=True)
class Product:
    a: Fragment
    b: Fragment
    c: Fragment
    d: Fragment
    shape: Shape  # of a sparse A, k counts only what is stored
    method: Method
    second_pass: int = 0  # terms whose index has this bit are added after the others have been rounded
    rounding: str = "rn"
    metadata: Fragment | None = None
    selector: int = 0

    @property
    def sources(self) -> list[Fragment]:
        return [self.a, self.b, self.c, *([self.metadata] if self.metadata else [])]

    def packed(self) -> bytes:
        """A `Product` of matrices.cpp."""
        fragments, slot = self.d.packed(0), 0
        for source in self.sources:
            fragments += source.packed(slot)
            slot += source.registers
        first_lane = self.selector * (2 if self.metadata and any(self.metadata.layout.lanes[0]) else 1)
        rest = *self.shape, self.method, self.second_pass, _ROUNDINGS.index(self.rounding), first_lane
        return fragments.ljust(5 * 32, b"\0") + struct.pack("7H", *rest)


def shape_in(modifiers: Sequence[str]) -> Shape:
    for modifier in modifiers:
        if match := re.fullmatch(r"m(\d+)n(\d+)k(\d+)", modifier):
            return Shape(*map(int, match.groups()))
    raise BadOperand


def accumulators_of(type: str) -> tuple[str, ...]:
    if type in ("f16", *_FP8):
        return ("f16", "f32")
    return ({"bf16": "f32", "tf32": "f32", "f64": "f64"}.get(type, "s32"),)


def _require(condition: object) -> None:
    if not condition:
        raise BadOperand


def _method(a: str, modifiers: Sequence[str]) -> Method:
    if a in _FP8:
        return Method.ALIGNED_THEN_ADD
    if accumulators_of(a) == ("s32",):
        return (
            Method.XOR
            if "xor" in modifiers
            else Method.CLAMPING
            if "satfinite" in modifiers
            else Method.WRAPPING
        )
    _require("satfinite" not in modifiers)
    return Method.DOUBLES if a == "f64" else Method.ALIGNED


def _read(modifiers: Sequence[str]) -> tuple[Shape, list[str], list[str], str]:
    """The shape, the types of A, B, C and D, the orders of A and B, and the rounding."""
    shape = shape_in(modifiers)
    types = [each for each in modifiers if each in WIDTHS]
    orders = [each for each in modifiers if each in ("row", "col")]
    others = {"mma", "sync", "aligned", "satfinite", "xor", "and", "popc", "sp", "sp::ordered_metadata"}
    _require(len(set(modifiers) - {*types, *orders, *others, *_ROUNDINGS}) == 1)
    if len(types) == 2:
        types[1:1] = ["f16", "f16"]
    _require(len(types) == 4 and len(orders) == 2)
    d, a, b, c = types
    _require(WIDTHS[a] == WIDTHS[b] and {c, d} <= set(accumulators_of(a)) & set(accumulators_of(b)))
    return shape, [a, b, c, d], orders, next((each for each in modifiers if each in _ROUNDINGS), "rn")


def of_wmma(modifiers: Sequence[str]) -> Product:
    shape, types, _, rounding = _read(modifiers)
    _require(shape in WMMA_SHAPES.get(types[0], ()))
    a, b, c, d = (
        Fragment(layouts.of_wmma(x, shape, type), type) for x, type in zip("abcd", types, strict=True)
    )
    return Product(a, b, c, d, shape, _method(a.type, modifiers), 4 if a.type == "tf32" else 0, rounding)


def of_mma(modifiers: Sequence[str], selector: int | None = None) -> Product:
    """`selector` is a sparse product's last operand."""
    shape, types, orders, rounding = _read(modifiers)
    if shape == (8, 8, 4) and types[0] == "f16" and selector is None:
        a, b, c, d = (
            Fragment(layouts.of_quad_pairs(operand, order, type), type)
            for operand, order, type in zip("abcd", orders * 2, types, strict=True)
        )
        return Product(a, b, c, d, Shape(32, 8, 4), Method.FLOATS)
    stored = shape if selector is None else shape._replace(k=shape.k // 2)
    _require(orders == ["row", "col"] and stored in _shapes_of_mma(types[0]))
    a, b, c, d = (
        Fragment(layouts.of_mma(operand, stored if operand == "a" else shape, type), type)
        for operand, type in zip("abcd", types, strict=True)
    )
    # sm_90 widens 8-bit floats to halves, and takes the low halves of its registers first.
    product = Product(a, b, c, d, stored, _method(a.type, modifiers), 2 if a.type in _FP8 else 0, rounding)
    if selector is None:
        return product
    metadata = layouts.of_metadata(shape.k, a.type)
    _require(shape.m == 16 and 4 <= WIDTHS[a.type] <= 32)
    _require(0 <= selector < 1 << metadata.lanes.count(layouts.Step(0, 0)))
    return replace(product, metadata=Fragment(metadata, "b2"), selector=selector)


def _shapes_of_mma(type: str) -> list[Shape]:
    if type in ("f32", "s32", "b2"):
        return []
    k = max(4, 128 // WIDTHS[type])
    shapes = [Shape(16, 8, k), Shape(16, 8, 2 * k)]
    if type == "f64":
        return [*shapes, Shape(16, 8, 16), Shape(8, 8, 4)]
    return [*shapes, Shape(8, 8, k)] if accumulators_of(type) == ("s32",) else shapes
