"""The statements between a function's braces."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gpuemu_ptx.syntax.declarations import Declared, declaration
from gpuemu_ptx.syntax.model import Instruction, Malformed, Place, Variable
from gpuemu_ptx.syntax.names import is_library
from gpuemu_ptx.syntax.operands import guard_of, operands_of
from gpuemu_ptx.syntax.scopes import Scope
from gpuemu_ptx.syntax.tokens import MAX_DEPTH, NAME, STRING, Tokens

_POSITION = r"\d{1,9}+\s++\d{1,9}+\s++\d{1,9}+"
# Possessive repeats never backtrack, and a failed match ends the parse, so the time is linear.
_STATEMENT = re.compile(
    rf"""\s*+(?:
      (?P<label>(?P<name>{NAME})\s*+:(?!:)
        (?:\s*+\.(?P<table>branchtargets|calltargets|callprototype)\b(?P<entries>[^;]*+);)?)
    | (?P<instruction>(?:@\s*+(?P<not>!?)\s*+(?P<guard>{NAME})\s*+)?
        (?P<opcode>[a-z]\w*+(?:\s*+\.[\w:]++)*+)(?P<operands>[^;]*+);)
    | (?P<loc>\.loc\s++(?P<at>{_POSITION})
        (?:\s*+,\s*+function_name[^,;]*+,\s*+inlined_at\s++(?P<caller>{_POSITION}))?)
    | (?P<open>\{{)
    | (?P<close>\}})
    | (?P<nothing>;|\.pragma\b(?:\s*+{STRING}\s*+,?)++;|\.target\s++\w++)
    | (?P<declaration>\.[^;]*+);
    | (?P<end>\Z)
    )""",
    re.VERBOSE | re.ASCII,
)
_MAX_FRAMES = 64


class Body:
    """Reads `text`, which has no comments and starts on `line`."""

    def __init__(
        self,
        text: str,
        line: int,
        parameters: Sequence[Declared],
        files: Mapping[int, str],
        debug: bool = False,
    ) -> None:
        self.instructions: list[Instruction] = []
        self.labels: dict[str, int] = {}
        self.branch_targets: dict[str, tuple[str, ...]] = {}
        self.variables: dict[str, Variable] = {}
        self.place: Place | None = None
        self._files, self._line, self._debug = files, line, debug
        self._places: tuple[Place, ...] = ()
        self._frames: dict[tuple[str, ...], tuple[Place, ...]] = {}
        outermost = Scope()
        for declared in parameters:
            if declared.variable.space == "reg":
                outermost.declare_register(declared)
            else:
                outermost.declare_symbol(declared.variable.name)
        try:
            # A branch may name a label further down, so all are found first.
            statements = list(self._split(text, outermost))
            for found, scope, self._line in statements:
                self._read(found, scope)
        except Malformed as problem:
            raise Malformed(f"line {self._line}: {problem}") from None

    def _split(self, text: str, outermost: Scope) -> Iterator[tuple[re.Match[str], Scope, int]]:
        scopes, opened, offset, counted = [outermost], 0, 0, 0
        while found := _STATEMENT.match(text, offset):
            kind = found.lastgroup or ""
            start, offset = found.start(kind), found.end()
            self._line += text.count("\n", counted, start)
            counted = start
            if kind == "open":
                if len(scopes) > MAX_DEPTH:
                    raise Malformed(f"scopes are nested more than {MAX_DEPTH} deep")
                opened += 1
                scopes.append(Scope(scopes[-1], opened))
            elif kind == "close":
                if scopes.pop() is outermost:
                    raise Malformed("a brace closes nothing")
            elif kind == "end":
                return
            elif kind != "nothing":
                if kind == "label":
                    scopes[-1].declare_symbol(found["name"])
                yield found, scopes[-1], self._line
        rest = text[offset:].lstrip()
        self._line += text.count("\n", counted, len(text) - len(rest))
        raise Malformed(f"the PTX is truncated or damaged at {rest[:40]!r}")

    def _read(self, found: re.Match[str], scope: Scope) -> None:
        kind = found.lastgroup
        if kind == "instruction":
            negated, guard, spelling, operands = found.group("not", "guard", "opcode", "operands")
            opcode, name, modifiers = _opcode(spelling)
            self.instructions.append(
                Instruction(
                    opcode,
                    name,
                    modifiers,
                    operands_of(operands, scope, name == "call"),
                    guard_of(guard, bool(negated), scope) if guard else None,
                    self._line,
                    self._places,
                )
            )
        elif kind == "loc":
            self._locate(tuple(found["at"].split()), tuple((found["caller"] or "").split()))
        elif kind == "declaration":
            self._declare(found[kind], scope)
        elif found["table"] is None:
            self.labels[scope.unique(found["name"])] = len(self.instructions)
        elif found["table"] == "branchtargets":
            self.branch_targets[scope.unique(found["name"])] = _targets(found["entries"], scope)

    def _declare(self, text: str, scope: Scope) -> None:
        for declared in declaration(text, scope.unique) if "=" in text else _without_initialiser(text):
            if declared.variable.space == "reg":
                scope.declare_register(declared)
                continue
            for variable in declared.variables():
                name = scope.declare_symbol(variable.name)
                self.variables[name] = replace(variable, name=name)

    def _locate(self, at: tuple[str, ...], caller: tuple[str, ...]) -> None:
        """`inlined_at` names the latest `.loc` of that position, which has callers of its own."""
        own = self._frame(at)
        callers = (self._frames.get(caller) or self._frame(caller)) if caller else ()
        if self._debug and own and not callers and is_library(own[0].file):
            # -G does not say where a header's function was inlined, but it keeps the order of the source.
            callers = tuple(place for place in self._places[-1:] if not is_library(place.file))
        frames = self._frames[at] = own + callers[-_MAX_FRAMES:]
        if own:
            self._places = frames
            self.place = self.place or frames[-1]

    def _frame(self, position: tuple[str, ...]) -> tuple[Place, ...]:
        line = int(position[1])  # 0 marks code that the compiler made up
        return (Place(self._files.get(int(position[0]), ""), line),) if line else ()


_without_initialiser = functools.lru_cache(maxsize=1024)(declaration)


@functools.lru_cache(maxsize=4096)
def _opcode(spelling: str) -> tuple[str, str, tuple[str, ...]]:
    opcode = "".join(spelling.split())
    name, *modifiers = opcode.split(".")
    return opcode, name, tuple(modifiers)


def _targets(text: str, scope: Scope) -> tuple[str, ...]:
    tokens = Tokens(text)
    return tuple(map(scope.unique, tokens.listed(tokens.name, "")))
