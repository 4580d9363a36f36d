"""Logging the instructions that pass values between the lanes of a warp: shuffles, votes and matrices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpuemu_core.sdk.traces import Action
from gpuemu_device.llvm import builder
from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.analysis.flow import address_of, registers_in, results_of
from gpuemu_ptx.engine.bits import Bits, split
from gpuemu_ptx.engine.image import element_type
from gpuemu_ptx.engine.layout import WARP, Mark, Space
from gpuemu_ptx.engine.matrices.layouts import WIDTHS, Step
from gpuemu_ptx.engine.matrices.moves import fragment_of
from gpuemu_ptx.engine.matrices.products import Fragment, Method, Product
from gpuemu_ptx.engine.matrices.rules import is_product, product_of
from gpuemu_ptx.engine.operands import members
from gpuemu_ptx.engine.tracing.accesses import MADE, Accesses
from gpuemu_ptx.engine.tracing.meanings import is_float
from gpuemu_ptx.engine.tracing.notes import ADDRESS, SAME_BITS, Asked, Kind, Link, Source, Spot
from gpuemu_ptx.engine.tracing.recorder import Recorder, Use, overlapping
from gpuemu_ptx.engine.tracing.values import Made
from gpuemu_ptx.engine.tracing.words import word_of
from gpuemu_ptx.syntax.model import BITS, Group, Instruction, Operand, Register

MEETINGS = ("shfl", "vote", "match", "redux", "mma", "wmma", "wgmma", "ldmatrix", "stmatrix", "movmatrix")
_REDUCTIONS: dict[str, Action] = {"add": "sum", "min": "extreme", "max": "extreme"}
_TILE_BITS = 16  # of the elements that ldmatrix and its like move


class Warps:
    def __init__(self, recorder: Recorder, accesses: Accesses) -> None:
        self._recorder, self._context, self._accesses = recorder, recorder.context, accesses
        self._moved: list[tuple[Val, int]] = []  # the rows and bits of the instruction's own accesses so far

    def begin(self, instruction: Instruction) -> None:
        """Logs what the lane brings, in rows that follow each other."""
        recorder, rows = self._recorder, []
        self._moved = []
        for operand, type in _offers(instruction):
            meaning = recorder.meaning(operand) or type
            note = recorder.describe(instruction, "move", "=", BITS[type], meaning, kind=Kind.OFFER)
            use = Use(operand, type, SAME_BITS)
            rows.append(recorder.log(note, self._context.read(operand, type).value, [use]))
        for first in rows[:1]:
            recorder.word("offer").store(first)

    def end(self, instruction: Instruction) -> Made:
        name, results = instruction.name, results_of(instruction)
        if name == "wgmma":
            return self._warpgroup_product(instruction)
        if name == "wmma" and not is_product(instruction):
            return self._fragment(instruction)
        action, word, links = _outcome(instruction)
        steering = Use(instruction.operands[2], "b32", ADDRESS) if name == "shfl" else None
        made = []
        for at, result in enumerate(members(instruction.operands[0]) if results else ()):
            if not isinstance(result, Register):
                continue
            if at and steering:  # whether the source is in range
                made.append((result, self._recorder.made(instruction, result, "compute", word, [steering])))
            else:
                made.append((result, self._linked(instruction, result, action, word, links(at), steering)))
        return made

    def loading(
        self, load: Instruction, space: Space, address: Val, size: int, run: Callable[[], list[Bits]]
    ) -> list[Bits]:
        """Around one of the loads that a lane makes for its warp."""
        rows = self._open(load, "load", space, address, size)
        if load.name == "ldmatrix":
            self._recorder.word("offer").store(rows[0])
        self._close(rows, parts := run())
        return parts

    def storing(
        self, store: Instruction, space: Space, address: Val, parts: Sequence[Bits], run: Callable[[], None]
    ) -> None:
        rows = self._open(store, "store", space, address, builder.size_of(parts[0].value.type) * len(parts))
        run()
        self._close(rows, parts)

    def _open(
        self, instruction: Instruction, action: Action, space: Space, address: Val, size: int
    ) -> list[Val]:
        """A row for each register's worth."""
        recorder, accesses, rows = self._recorder, self._accesses, []
        data = [each for each in instruction.operands if isinstance(each, Group | Register)][:1]
        pieces = [(each, BITS[each.type]) for each in registers_in(data)]
        bits = min(8 * size, pieces[0][1] if pieces else 32)
        type = recorder.meaning(pieces[0][0]) if pieces else None
        start, marks = accesses.generic(address, space), MADE | Mark.WRITES * (action == "store")
        for at in range(8 * size // bits):
            note, value = accesses.describe(instruction, action, bits, type), None
            if instruction.name == "stmatrix":
                note = replace(note, link=functools.partial(_tile_spots, instruction, at))
                value = self._meeting()
            elif action == "store":
                done = sum(each for _, each in self._moved)
                value = next(iter(overlapping(pieces, done, done + bits)), None)
            rows.append(accesses.open(note, address_of(instruction), start + at * bits // 8, marks, value))
            self._moved += [(rows[-1], bits)] * (action == "store" or "load" in instruction.modifiers)
        return rows

    def _close(self, rows: Sequence[Val], parts: Sequence[Bits]) -> None:
        pieces = [piece for part in parts for piece in split(part, len(rows) // len(parts))]
        for row, piece in zip(rows, pieces, strict=True):
            self._accesses.close(row, piece.value)

    def _meeting(self) -> Use:
        """It gives none of the bits itself, but the note's link reads it."""
        return Use(self._recorder.word("meeting").load("i64"), source=Source(stop=0))

    def _linked(
        self,
        instruction: Instruction,
        result: Register,
        action: Action,
        word: str,
        link: Link,
        other: Use | None,
    ) -> Val:
        return self._recorder.made(
            instruction, result, action, word, [self._meeting(), *filter(None, [other])], link=link
        )

    def _fragment(self, move: Instruction) -> Made:
        """Its runs are the last of its loads. A fragment may hold them twice."""
        fragment = fragment_of(move)[1]
        bits, made = BITS[fragment.register_type], []
        runs = self._moved[-(fragment.registers * bits // self._moved[-1][1]) :]
        for at, result in enumerate(results_of(move)):
            start = at % fragment.registers * bits
            made.append(
                (
                    result,
                    self._recorder.made(move, result, "move", "=", overlapping(runs, start, start + bits)),
                )
            )
        return made

    def _warpgroup_product(self, product: Instruction) -> Made:
        """Its reads of shared memory are not logged."""
        recorder, results = self._recorder, results_of(product)
        others = [Use(each) for each in registers_in(product.operands[1:])]
        shared = [recorder.merged(product, others)] if results else []
        return [
            (each, recorder.made(product, each, "unseen", "wgmma", [Use(each), *shared])) for each in results
        ]


def _offers(instruction: Instruction) -> list[tuple[Operand, str]]:
    name = instruction.name
    if is_product(instruction):
        product, sources = product_of(instruction)
        return [
            (each, fragment.register_type)
            for operand, fragment in zip(sources, product.sources, strict=True)
            for each in members(operand)[: fragment.registers]
        ]
    if name in ("wmma", "wgmma", "ldmatrix"):
        return []
    type = (
        "pred" if name == "vote" else "b32" if name.endswith("matrix") else element_type(instruction) or "b32"
    )
    return [(each, type) for each in members(instruction.operands[1])]


def _outcome(instruction: Instruction) -> tuple[Action, str, Callable[[int], Link]]:
    """With the link of each result."""
    name, count = instruction.name, len(_offers(instruction))
    if name == "shfl":
        return "move", word_of(instruction), lambda at: _partners_spot
    if name.endswith("matrix"):
        return "move", name, lambda at: functools.partial(_tile_spots, instruction, at)
    if is_product(instruction):
        product, _ = product_of(instruction)
        if is_float(product.a.type) and not (product.metadata or product.method is Method.FLOATS):
            return "product", "mma", lambda at: functools.partial(_terms, product, at)
        action: Action = "unseen"
    else:
        action = next((_REDUCTIONS[each] for each in instruction.modifiers if each in _REDUCTIONS), "compute")
    everything = [[Spot(lane, offer) for lane in range(WARP) for offer in range(count)]]
    return action, name, lambda at: lambda asked: everything


def _partners_spot(asked: Asked) -> list[list[Spot]]:
    return [[Spot(asked.partner, 0, asked.start, asked.stop)]]


def _tile_spots(move: Instruction, register: int, asked: Asked) -> list[list[Spot]]:
    """As `move` in native/matrices.cpp, backwards."""
    spots = []
    for half in range(asked.start // _TILE_BITS, -(-asked.stop // _TILE_BITS)):
        if move.name == "stmatrix":
            tile, row, column = *divmod(asked.lane, 8), 2 * register + half
        else:
            tile, row, column = register, asked.lane // 4, asked.lane % 4 * 2 + half
        row, column = (column, row) if "trans" in move.modifiers else (row, column)
        lane, offer = (
            (8 * tile + row, column // 2) if move.name == "ldmatrix" else (4 * row + column // 2, tile)
        )
        start, stop = max(asked.start, half * _TILE_BITS), min(asked.stop, (half + 1) * _TILE_BITS)
        shift = (column % 2 - half) * _TILE_BITS
        spots.append(Spot(lane, offer, start + shift, stop + shift))
    return [spots]


def _terms(product: Product, register: int, asked: Asked) -> list[list[Spot]]:
    """A row of A, a column of B and an element of C."""
    d = product.d
    element = (register * BITS[d.register_type] + asked.start) // WIDTHS[d.type]
    row, column = _place(d, asked.lane, element)
    a, b = _spots(product.a, 0), _spots(product.b, product.a.registers)
    c = _spots(product.c, product.a.registers + product.b.registers)
    depth = range(product.shape.k)
    return [[a[Step(row, k)] for k in depth], [b[Step(k, column)] for k in depth], [c[Step(row, column)]]]


def _place(fragment: Fragment, lane: int, element: int) -> Step:
    steps = [step for bit, step in enumerate(fragment.layout.lanes) if lane >> bit & 1]
    steps.append(fragment.layout.place(element))
    return Step(sum(each.rows for each in steps), sum(each.columns for each in steps))


@functools.cache
def _spots(fragment: Fragment, first_offer: int) -> dict[Step, Spot]:
    width, found = WIDTHS[fragment.type], {}
    for lane in range(WARP):
        for element in range(fragment.layout.held):
            offer, start = divmod(element * width, BITS[fragment.register_type])
            found[_place(fragment, lane, element)] = Spot(lane, first_offer + offer, start, start + width)
    return found
