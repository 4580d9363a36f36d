"""From the instructions that a frame ran to the outcomes of its branches.

Only their places in the source are used, never their opcodes, which change with each Python.
"""

from __future__ import annotations

import ast
import dis
import functools
from collections.abc import Iterator, Sequence

from gpuemu_core.coverage.outline import Branch, Outline, Statement
from gpuemu_core.coverage.syntax import Span, contains, span_of
from gpuemu_core.model.coverage import OUTCOMES, Visit

_TRIPS = OUTCOMES["loop"][:4]
_HANDLER = ((0, 0), (0, 0))  # An exception was caught, perhaps in the middle of a test.


class Layout:
    """Where the instructions of one code object lie in its outline."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._spans: dict[int, Span] = {}
        self._returns: set[int] = set()
        # Instructions that lie in no statement's head map to None; those with no place at all are left out.
        self.statements: dict[int, Statement | None] = {}
        self.calls: dict[int, ast.Call] = {}  # by each offset that a frame may have while it makes them
        heads: dict[int, list[tuple[Span, Statement]]] = {}
        for statement in outline.statements.values():
            for part in statement.header if isinstance(statement.node, ast.With) else statement.header[:1]:
                span = span_of(part)
                for line in range(span[0][0], span[1][0] + 1):
                    heads.setdefault(line, []).append((span, statement))
        for each in dis.get_instructions(outline.code):
            first, last, start, end = each.positions or (None,) * 4
            if each.opname.startswith("RETURN_"):
                self._returns.add(each.offset)
            if each.opname == "PUSH_EXC_INFO":
                self._spans[each.offset] = _HANDLER
            elif first and last and start is not None and end:
                self._spans[each.offset] = span = (first, start), (last, end)
                found = (statement for head, statement in heads.get(first, ()) if contains(head, span))
                self.statements[each.offset] = next(found, None)
        for at, (_, last, _, end) in enumerate(outline.code.co_positions()):
            if call := outline.calls.get((last, end)):
                self.calls[2 * at] = call
        # A branch has no instruction if the compiler folded it, or if the file has changed since.
        places = set(self._spans.values())
        self._branches = [b for b in outline.branches.values() if any(contains(b.test, at) for at in places)]
        self._begun = {at: [b for b in self._branches if contains(b.test, at)] for at in places}
        self.visits = functools.lru_cache(32)(self._visits)

    def _visits(self, path: tuple[int, ...], is_whole: bool) -> list[Visit]:
        """Unless it `is_whole`, the frame ran more than is in `path`."""
        outcomes: dict[Branch, set[str]] = {branch: set() for branch in self._branches}
        for branch, outcome in self._outcomes(path):
            outcomes[branch].add(outcome)
        return [
            Visit(b.site, frozenset(seen), b.excused if is_whole else frozenset(OUTCOMES[b.site.kind]))
            for b, seen in outcomes.items()
        ]

    def _outcomes(self, path: Sequence[int]) -> Iterator[tuple[Branch, str]]:
        testing: dict[Branch, None] = {}
        trips: dict[Branch, int] = {}
        loops = [branch for branch in self._branches if branch.site.kind == "loop"]
        before: Sequence[Branch] = ()
        for offset in path:
            if (span := self._spans.get(offset)) is None:
                continue
            if span is _HANDLER:
                testing.clear()
                continue
            begun = self._begun[span]
            for branch in [each for each in testing if each not in begun and span != each.whole]:
                del testing[branch]
                yield branch, "true" if contains(branch.arm, span) else "false"
            for loop in loops:
                if contains(loop.whole, span):
                    trips[loop] = trips.get(loop, 0) + (loop in begun and loop not in before)
                elif loop in trips:
                    yield loop, _TRIPS[min(trips.pop(loop), 3)]
            testing |= dict.fromkeys(each for each in begun if each.site.kind == "branch")
            before = begun
        has_returned = bool(path) and path[-1] in self._returns
        yield from ((branch, "false") for branch in testing if has_returned)
        yield from (
            (loop, _TRIPS[min(count, 3)]) for loop, count in trips.items() if has_returned or count > 2
        )


@functools.lru_cache(4096)
def layout_of(outline: Outline) -> Layout:
    return Layout(outline)
