"""Reads from a function what it compares, divides and narrows."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gpuemu_device.coverage import terms
from gpuemu_device.coverage.clues import Survey
from gpuemu_device.coverage.sums import Sum
from gpuemu_device.coverage.terms import Test
from gpuemu_ptx.analysis.decisions import says
from gpuemu_ptx.analysis.flow import Flow, results_of
from gpuemu_ptx.analysis.symbolic import Namer, Scaled, Symbolic, is_float, type_of
from gpuemu_ptx.syntax.model import BITS, Instruction, Integer, Place
from gpuemu_ptx.syntax.names import is_library

# Functions such as tanhf compare too, on the line that calls them.
_COMPARES = re.compile(r"[<>]|[=!]=|min|max|clamp|relu|\b[A-Z][A-Z_\d]{3,}\s*\(")
# Compilers also use 16 bits for numbers that they know to fit.
_NARROWS = re.compile(r"short|char|int(8|16)|\b[iu](8|16)\b")
_MOST_GUARDS = 3
_FURTHEST_GUARD = 24  # in blocks


def read_function(survey: Survey, flow: Flow, name: Namer, called_from: Place | None) -> None:
    values = Symbolic(flow, name)
    for step in flow.instructions:
        place = next((place for place in step.places if not is_library(place.file)), called_from)
        if place is None:
            continue
        if step.name == "bra" and step.guard:
            if _is_users(flow.only_definition(step.guard.name), place):
                # A branch jumps over what the source does if its test holds.
                survey.tests(place, terms.negated(values.term(step.guard)), _guards(flow, values, step))
        elif step.name == "setp" or (step.name in ("and", "or") and type_of(step) == "pred"):
            if _is_users(step, place) and _is_last_test(flow, step):
                survey.tests(place, values.term(results_of(step)[0]))
        elif step.name in ("min", "max") and _is_users(step, place):
            survey.clamps(place, *values.sources(step)[:2])
        elif step.name == "cvt":
            _cast(survey, values, step, place)
        elif not is_float(step) and (step.name in ("div", "rem", "shr", "and") or "hi" in step.modifiers):
            _division(survey, flow, values, step, place)


def _is_users(step: Instruction | None, place: Place) -> bool:
    return step is None or not is_float(step) or says(place, _COMPARES)


def _is_last_test(flow: Flow, step: Instruction) -> bool:
    uses = (use for result in results_of(step) for use in flow.uses.get(result.name, ()))
    return any(use.name not in ("bra", "and", "or") for use in uses)


def _guards(flow: Flow, values: Symbolic, jump: Instruction) -> list[Test | None]:
    """The tests of the nearest branches that lead to it."""

    def earlier(block: int) -> Iterator[Test | None]:
        for _ in range(_FURTHEST_GUARD):
            if not block:
                return
            sources = [each for each in flow.predecessors[block] if not flow.goes_back(each, block)]
            end = flow.blocks[sources[0]][-1]
            if len(sources) == 1 and end.name == "bra" and end.guard:
                test = terms.as_test(values.term(end.guard))
                yield test if block == flow.successors[sources[0]][0] else terms.negated(test)
            block = flow.nearest_dominator(block)

    # Those such as `i < n` and `n > 0` only keep threads in range.
    found = [test for test in earlier(flow.block_of[jump]) if any(map(_is_narrow, terms.comparisons(test)))]
    return found[:_MOST_GUARDS][::-1]


def _is_narrow(test: terms.Comparison) -> bool:
    bound = terms.number_in(test.right)
    return test.operation == "==" or (test.operation != "!=" and isinstance(bound, int) and bound > 3)


def _cast(survey: Survey, values: Symbolic, step: Instruction, place: Place) -> None:
    types = [each for each in step.modifiers if each in BITS]
    narrowest = min(types, key=BITS.__getitem__, default="b32")
    if len(types) != 2 or BITS[narrowest] > 16 or not isinstance(whole := values.sources(step)[0], Sum):
        return
    if narrowest[0] in "su" and says(place, _NARROWS):
        survey.narrows(place, whole, f"i{BITS[narrowest]}")
    elif narrowest == types[0]:
        survey.narrows(place, whole, narrowest)


def _division(survey: Survey, flow: Flow, values: Symbolic, step: Instruction, place: Place) -> None:
    results = results_of(step)
    held = values.held(results[0]) if results else None
    if isinstance(held, Scaled):
        if held.divisor and _is_quotient(flow, values, step, held):
            survey.divides(place, held.dividend, Sum(held.divisor))
    elif step.name in ("div", "rem"):
        survey.divides(place, *values.sources(step)[:2])
    elif isinstance(held, Sum) and isinstance(step.operands[-1], Integer):
        survey.takes_apart(place, held)


def _is_quotient(flow: Flow, values: Symbolic, step: Instruction, scaled: Scaled) -> bool:
    """Whether no later step scales it further."""
    for use in flow.uses.get(results_of(step)[0].name, ()):
        later = values.held(result[0]) if (result := results_of(use)) else None
        is_once = bool(result) and flow.only_definition(result[0].name) is use
        if (
            is_once
            and isinstance(later, Scaled)
            and not (later == scaled and _is_quotient(flow, values, use, scaled))
        ):
            return False
    return True
