"""What is gathered during one call."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping

from gpuemu_core.coverage import terms
from gpuemu_core.coverage.outline import Outline, Statement
from gpuemu_core.coverage.terms import Term
from gpuemu_core.model.coverage import Condition, Constant, Site, Visit

_MOST_CONDITIONS = 1000


class Findings:
    def __init__(self) -> None:
        self.visits: list[Visit] = []
        self.tests: dict[tuple[str, int, str], Term] = {}
        self.statements: set[Statement] = set()  # those that were read, not followed
        self.constants: dict[Constant, None] = {}
        self.functions: dict[Outline, Mapping[str, object]] = {}  # those met, with their globals
        self.saved: dict[str, Term | None] = {}  # for a backward pass, by attribute
        self.expressed: set[ast.AST] = set()  # Their numbers are in a condition, so they are not constants.

    def visit(self, site: Site, outcomes: Iterable[str], excused: Iterable[str]) -> None:
        self.visits.append(Visit(site, frozenset(outcomes), frozenset(excused)))

    def condition(self, file: str, line: int, test: Term | None) -> None:
        if test is not None and test.leaves and len(self.tests) < _MOST_CONDITIONS:
            self.tests.setdefault((file, line, test.text), test)

    def conditions(self) -> tuple[Condition, ...]:
        spelt = ((file, line, terms.spelt(test)) for (file, line, _), test in self.tests.items())
        return tuple([Condition(file, line, *found) for file, line, found in spelt if found])
