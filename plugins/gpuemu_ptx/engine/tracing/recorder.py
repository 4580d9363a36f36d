"""The code that appends entries to the log, and that remembers which entry made each register."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gpuemu_core.sdk import traces
from gpuemu_core.sdk.traces import Action
from gpuemu_device.llvm import builder
from gpuemu_device.llvm.builder import Val, Variable
from gpuemu_ptx.engine import layout
from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.engine.emitter import field
from gpuemu_ptx.engine.linking import bits_of
from gpuemu_ptx.engine.tracing.libraries import has_only_librarys_tests
from gpuemu_ptx.engine.tracing.meanings import DTYPES, POINTER, Meanings, element_of, literal_in
from gpuemu_ptx.engine.tracing.notes import SLOTS, Literal, Note, Source
from gpuemu_ptx.engine.tracing.words import special_named
from gpuemu_ptx.syntax.model import BITS, Instruction, Operand, Register, Special

_VALUE_BITS = 64  # of an entry


class Use(NamedTuple):
    """An input: an operand, or the row of an entry. `type` is how a literal is read."""

    given: Operand | Val
    type: str = "b32"
    source: Source = Source()


def overlapping(
    pieces: Sequence[tuple[Operand | Val, int]], start: int, stop: int, type: str = ""
) -> list[Use]:
    """Of pieces of so many bits that lie end to end, those that give the bits from `start` to `stop`."""
    uses, first = [], 0
    for piece, bits in pieces:
        if first < stop and start < first + bits:
            source = Source("value", max(0, first - start), first + bits - start, start - first)
            uses.append(Use(piece, type or f"b{bits}", source))
        first += bits
    return uses


class Recorder:
    """Make it at the start of a function."""

    def __init__(self, context: Context, meanings: Meanings, notes: list[Note]) -> None:
        self.context, self.meanings, self._notes = context, meanings, notes
        self._rows: dict[str, Variable] = {}
        self.placed_at: dict[Instruction, Instruction] = {}  # those that take another's line
        self._own = self.call("trace_begin", context.function.is_kernel)

    def call(self, name: str, *arguments: builder.Operand) -> Val:
        """The runtime's books know nothing of these calls, so that threads take their turns as ever."""
        context = self.context
        words = [context.thread, *map(context.fn.word, arguments)]
        return context.fn.declared(context.native(f"gpuemu_{name}"), "i64", 0, words)

    def word(self, name: str) -> Val:
        """The address of one of the thread's `Tracing`."""
        return field(self._own, layout.Tracing, name)

    def row_of(self, register: Register) -> Variable:
        if register.name not in self._rows:
            self._rows[register.name] = self.context.registers.variable(self.context.fn.word(0))
        return self._rows[register.name]

    def meaning(self, operand: Operand) -> str | None:
        return self.meanings.of(self.context.function, operand) if isinstance(operand, Register) else None

    def describe(
        self, origin: Instruction, action: Action, word: str, bits: int, type: str | None, **more: Any
    ) -> Note:
        """Of a value of so many bits, whose elements have this type if it fits. `more` are fields of Note."""
        element = "pred" if bits == 1 else element_of(type)
        if element is None or not 1 < BITS[element] <= bits <= _VALUE_BITS:
            element = "pred" if bits == 1 else f"s{min(bits, _VALUE_BITS)}"
        elif element[0] in "su" and not (type or "").endswith("x2"):  # a narrow integer fills its register
            element = f"{element[0]}{bits}"
        place = self.context.place_of(self.placed_at.get(origin, origin))
        if action in ("compare", "select") and has_only_librarys_tests(place):
            action = "compute"
        dtype = POINTER if type == POINTER else DTYPES[element]
        instruction = traces.Instruction(
            traces.Place(*place), action, word, dtype, word * (action == "argument")
        )
        note = Note(origin, instruction, -(-BITS[element] // 8), min(bits, _VALUE_BITS) // BITS[element])
        return replace(note, **{"has_value": type != POINTER and bits <= _VALUE_BITS, **more})

    def number(self, note: Note) -> int:
        self._notes.append(note)
        return len(self._notes)  # 0 is for the rows of a meeting

    def bind(self, note: Note, uses: Sequence[Use], rows: list[Val]) -> int:
        """Numbers the note with these as its sources, and adds the rows that they need."""
        return self.number(replace(note, sources=list(self._sources(note, uses, rows))))

    def append(self, number: builder.Operand, value: builder.Operand, rows: Sequence[Val]) -> Val:
        return self.call("trace", number, value, *rows, *[0] * (SLOTS - len(rows)))

    def log(self, note: Note, value: builder.Operand, uses: Sequence[Use] = ()) -> Val:
        """Gives the row."""
        while len(uses) > SLOTS:
            uses = [self.merged(note.origin, uses[:SLOTS]), *uses[SLOTS:]]
        rows: list[Val] = []
        return self.append(self.bind(note, uses, rows), value, rows)

    def made(
        self,
        origin: Instruction,
        result: Register,
        action: Action,
        word: str,
        uses: Sequence[Use],
        **more: Any,
    ) -> Val:
        """Logs what a register now holds."""
        note = self.describe(origin, action, word, BITS[result.type], self.meaning(result), **more)
        return self.log(note, self.context.registers.get(result).value, uses)

    def merged(self, origin: Instruction, uses: Sequence[Use], role: traces.Role = "value") -> Use:
        """One input that stands for several."""
        note = self.describe(origin, "move", origin.name, _VALUE_BITS, None, has_value=False)
        return Use(
            self.log(note, 0, [each._replace(source=Source(each.source.role)) for each in uses]),
            source=Source(role),
        )

    def _sources(self, note: Note, uses: Sequence[Use], rows: list[Val]) -> Iterator[Source]:
        context = self.context
        for given, type, source in uses:
            if not isinstance(given, Val) and (literal := literal_in(context.flow, given)):
                value = bits_of(literal, given.type if isinstance(given, Register) else type)
                yield source._replace(literal=Literal(self._constant(note, type, source), value))
                continue
            if isinstance(given, Special) and "clock" not in given.name and "timer" not in given.name:
                special = self.describe(note.origin, *special_named(given.name), 32, None)
                given = self.log(special, context.special(given.name))
            if isinstance(given, Register | Val):
                rows.append(given if isinstance(given, Val) else self.row_of(given).get())
                yield source._replace(slot=len(rows) - 1)

    def _constant(self, user: Note, type: str, source: Source) -> Note:
        """One that is only moved means what it becomes. A mask does not."""
        is_moved = source.shift is not None and user.instruction.action != "compute"
        becomes = next((name for name, each in DTYPES.items() if each == user.instruction.dtype), None)
        return self.describe(user.origin, "constant", "constant", BITS[type], becomes if is_moved else type)
