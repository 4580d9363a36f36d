"""What a name means at one point of a function."""

from __future__ import annotations

from gpuemu_ptx.syntax.declarations import Declared
from gpuemu_ptx.syntax.model import Group, Malformed, Operand, Register, Sink, Special, Symbol

_LANES = {letter: index for letters in ("xyzw", "rgba") for index, letter in enumerate(letters)}
_MAX_DIGITS = 10


class Scope:
    """Whatever an inner scope declares gets the scope's number after a `#`, which no name can hold."""

    def __init__(self, outer: Scope | None = None, number: int = 0) -> None:
        self.outer = outer
        self.operands: dict[str, Operand] = {}  # by their text
        self._suffix = f"#{number}" if outer else ""
        self._names: dict[str, Declared | None] = {}  # None for what is not a register
        self._ranges: dict[str, Declared] = {}

    def declare_symbol(self, name: str) -> str:
        self._names[name] = None
        self.operands.clear()
        return name + self._suffix

    def declare_register(self, declared: Declared) -> None:
        if declared.copies is None:
            self._names[declared.variable.name] = declared
        else:
            self._ranges[declared.variable.name] = declared
        self.operands.clear()

    def unique(self, name: str) -> str:
        found = self._find(name)
        return found[0] if found else name

    def meaning(self, word: str) -> Operand:
        """Of `name` or `name.selector`. What nothing declares is left to the module, or is special."""
        name, _, selector = word.partition(".")
        found = self._find(name)
        if found is None:
            return Sink() if word == "_" else Special(word) if word[0] == "%" else Symbol(word)
        unique, register = found
        if register is None:
            return Symbol(f"{unique}.{selector}" if selector else unique)
        type = register.variable.type
        if register.lanes == 1:
            return Register(unique, type, selector=selector)
        lanes = tuple(Register(f"{unique}.{index}", type) for index in range(register.lanes))
        if not selector:
            return Group(lanes, "{")
        if _LANES.get(selector, len(lanes)) >= len(lanes):
            raise Malformed(f"the vector {name} has no element {selector}")
        return lanes[_LANES[selector]]

    def _find(self, name: str) -> tuple[str, Declared | None] | None:
        scope: Scope | None = self
        while scope:
            if name in scope._names:
                return name + scope._suffix, scope._names[name]
            if scope._ranges and (declared := scope._in_range(name)):
                return name + scope._suffix, declared
            scope = scope.outer
        return None

    def _in_range(self, name: str) -> Declared | None:
        # The stem may itself end in a digit.
        for cut in range(max(len(name.rstrip("0123456789")), len(name) - _MAX_DIGITS), len(name)):
            declared = self._ranges.get(name[:cut])
            if declared and int(name[cut:]) < (declared.copies or 0):
                return declared
        return None
