"""The words of one operand list or declaration, and the comments around them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

from gpuemu_ptx.syntax.model import Malformed

T = TypeVar("T")

# Of scopes, brackets and operators. It bounds both recursion and the cost of finding a name.
MAX_DEPTH = 64
NAME = r"[A-Za-z_$%][\w$]*+"
STRING = r'"(?:[^"\\\n]|\\[^\n])*+"'

_COMMENT_OR_STRING = re.compile(rf"//[^\n]*+|/\*.*?(?:\*/|\Z)|{STRING}?", re.DOTALL)
_WORD = re.compile(
    rf"""{NAME}(?:\.\w++)?
    | 0[xXfFdD]\w++ | (?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?\w*+
    | \.[\w:]++ | {STRING}? | << | >> | [<>=!]= | && | \|\| | \S""",
    re.VERBOSE | re.ASCII,
)
_NAME = re.compile(NAME, re.ASCII)


def without_comments(text: str) -> str:
    """The same lines with the comments blanked."""
    return _COMMENT_OR_STRING.sub(lambda m: m[0] if m[0][0] == '"' else " " + "\n" * m[0].count("\n"), text)


def is_name(word: str) -> bool:
    return word != "%" and _NAME.match(word) is not None


class Tokens:
    """A cursor. `next` is "" at the end."""

    def __init__(self, text: str) -> None:
        self._rest: list[str] = ["", *reversed(_WORD.findall(text))]
        self._depth = 0
        self.next = self._rest.pop()

    @property
    def after_next(self) -> str:
        return self._rest[-1] if self._rest else ""

    def take(self) -> str:
        if not self._rest:
            raise Malformed("the statement ends too early")
        word, self.next = self.next, self._rest.pop()
        return word

    def skip(self, word: str) -> bool:
        return self.next == word and bool(self.take())

    def expect(self, word: str) -> None:
        if not self.skip(word):
            raise self.unexpected(repr(word))

    def name(self) -> str:
        if not is_name(self.next):
            raise self.unexpected("a name")
        return self.take()

    def finish(self) -> None:
        if self.next:
            raise self.unexpected("the end of the statement")

    def unexpected(self, wanted: str) -> Malformed:
        return Malformed(f"expected {wanted}, not {repr(self.next[:40]) if self.next else 'its end'}")

    def nested(self, read: Callable[[], T]) -> T:
        if self._depth == MAX_DEPTH:
            raise Malformed(f"an expression is nested more than {MAX_DEPTH} deep")
        self._depth += 1
        result = read()
        self._depth -= 1
        return result

    def listed(self, read: Callable[[], T], end: str) -> list[T]:
        """Items between commas, up to and including `end`."""
        items = [] if self.next == end else [self.nested(read)]
        while self.skip(","):
            items.append(self.nested(read))
        self.expect(end) if end else self.finish()
        return items
