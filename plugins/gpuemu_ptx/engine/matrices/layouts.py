"""Which lane holds which element of a matrix. Those of wmma, which PTX leaves open, were measured on sm_90."""

from __future__ import annotations

from typing import NamedTuple

WIDTHS = {
    "b1": 1,
    "b2": 2,
    "s4": 4,
    "u4": 4,
    "f64": 64,
    **dict.fromkeys(("s8", "u8", "e4m3", "e5m2"), 8),
    **dict.fromkeys(("f16", "bf16"), 16),
    **dict.fromkeys(("tf32", "f32", "s32"), 32),
}


class Shape(NamedTuple):
    m: int
    n: int
    k: int


class Step(NamedTuple):
    rows: int
    columns: int


class Layout(NamedTuple):
    """Each set bit of a lane's number, and of an element's place in that lane's registers, is one step."""

    lanes: tuple[Step, ...]
    elements: tuple[Step, ...]

    @property
    def held(self) -> int:
        return 1 << len(self.elements)

    @property
    def columns(self) -> int:
        return 1 + sum(step.columns for step in self.lanes + self.elements)

    def place(self, element: int) -> Step:
        """In lane 0."""
        taken = [step for bit, step in enumerate(self.elements) if element >> bit & 1]
        return Step(sum(step.rows for step in taken), sum(step.columns for step in taken))

    def transposed(self) -> Layout:
        return Layout(*(tuple(Step(step.columns, step.rows) for step in steps) for steps in self))


def _steps(text: str) -> tuple[Step, ...]:
    """`r8` is eight rows down, `c2` two columns on, and `r0` nowhere."""
    return tuple(Step(int(w[1:]), 0) if w[0] == "r" else Step(0, int(w[1:])) for w in text.split())


def _layout(lanes: str, elements: str) -> Layout:
    return Layout(_steps(lanes), _steps(elements))


def _doublings(letter: str, start: int, stop: int) -> str:
    return "".join(f" {letter}{1 << bit}" for bit in range(start.bit_length() - 1, stop.bit_length() - 1))


def _tiles(rows: int, columns: int, run: int) -> Layout:
    """Four lanes share a row, with `run` elements each. More registers go down, then across, then down again."""
    return _layout(
        f"c{run} c{2 * run} r1 r2 r4",
        _doublings("c", 1, run)
        + _doublings("r", 8, min(rows, 16))
        + _doublings("c", 4 * run, columns)
        + _doublings("r", 16, rows),
    )


def _run(type: str) -> int:
    return max(1, 32 // WIDTHS[type])


def of_mma(operand: str, shape: Shape, type: str) -> Layout:
    if operand == "a":
        return _tiles(shape.m, shape.k, _run(type))
    if operand == "b":
        return _tiles(shape.n, shape.k, _run(type)).transposed()
    return _tiles(shape.m, shape.n, 2)


def of_wmma(operand: str, shape: Shape, type: str) -> Layout:
    """The hardware computes m8n32k16 transposed."""
    if shape == (8, 32, 16):
        return of_wmma({"a": "b", "b": "a"}.get(operand, operand), Shape(32, 8, 16), type).transposed()
    if operand == "b" and shape.n == 16:  # two of mma's side by side
        half = of_mma("b", shape._replace(n=8), type)
        return half._replace(elements=half.elements + _steps("c8"))
    return of_mma(operand, shape, type)


def of_quad_pairs(operand: str, order: str, type: str) -> Layout:
    """mma.m8n8k4 of halves is four products, here stacked one below the other."""
    lanes, elements = {
        "a row": ("r1 r2 r8 r16 r4", "c1 c2"),
        "a col": ("c1 c2 r8 r16 r4", "r1 r2"),
        "b row": ("r1 r2 r4 r8 c4", "c1 c2"),
        "b col": ("c1 c2 r4 r8 c4", "r1 r2"),
        "f16": ("r1 r2 r8 r16 r4", "c1 c2 c4"),
        "f32": ("r1 c2 r8 r16 r4", "c1 r2 c4"),
    }[f"{operand} {order}" if operand in "ab" else type]
    return _layout(lanes, elements)


def of_metadata(k: int, type: str) -> Layout:
    """The two-bit positions of a sparse A's elements. The selector chooses among lanes that go nowhere."""
    bits = k * WIDTHS[type]
    if WIDTHS[type] >= 16:
        return _layout(f"{'c8' if bits == 512 else 'r0'} r0 r1 r2 r4", "c1 c2 c4 r8")
    return _layout(f"r8 {'c16' if bits == 512 else 'r0'} r1 r2 r4", "c1 c2 c4 c8")
