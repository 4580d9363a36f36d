"""What is gathered during one call."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping

from gpuemu_core.coverage import terms
from gpuemu_core.coverage.outline import Outline
from gpuemu_core.coverage.terms import Term
from gpuemu_core.model.coverage import Condition, Constant, Site, Visit

_MOST_CONDITIONS = 1000


class Findings:
    def __init__(self) -> None:
        self.visits: list[Visit] = []
        self.conditions: dict[tuple[str, int, str], Condition] = {}
        self.constants: dict[Constant, None] = {}
        self.functions: dict[Outline, Mapping[str, object]] = {}  # those met, with their globals
        self.saved: dict[str, Term | None] = {}  # for a backward pass, by attribute
        self.expressed: set[ast.AST] = set()  # Their numbers are in a condition, so they are not constants.

    def visit(self, site: Site, outcomes: Iterable[str], excused: Iterable[str]) -> None:
        self.visits.append(Visit(site, frozenset(outcomes), frozenset(excused)))

    def condition(self, file: str, line: int, test: Term | None) -> None:
        key = (file, line, test.text if test else "")
        if test is None or not test.leaves or key in self.conditions:
            return
        if len(self.conditions) < _MOST_CONDITIONS and (spelt := terms.spelt(test)):
            self.conditions[key] = Condition(file, line, *spelt)
