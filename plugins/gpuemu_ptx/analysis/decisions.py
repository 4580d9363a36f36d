"""The instructions that stand for a branch, loop, mask or select of the user's source."""

from __future__ import annotations

import linecache
import re
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuemu_core.sdk.kernels import Site, SiteKind
from gpuemu_ptx.analysis.flow import Flow
from gpuemu_ptx.syntax.model import Float, Instruction, Integer, Place, Register, Special
from gpuemu_ptx.syntax.names import is_library

# libdevice has no lines of its own, so only the source tells its tests, as in tanhf, from the user's.
_MACRO = r"\b[A-Z][A-Z_\d]{3,}\s*\("
_DECIDES = re.compile(rf"\b(if|elif|switch|case|where)\b|\?|&&|\|\||{_MACRO}")
_REPEATS = re.compile(rf"\b(for|while)\b|{_MACRO}")
_LEAVES = re.compile(r"\bif\b[^;{]*[):]\s*\{?\s*(return|break|continue)\b")
_GOES_ON = re.compile(r"[=,(&|+*-]$|\bif\b.*[):{]$")
_MOST_LINES = 4
_ACCESSES = ("ld", "st", "atom", "red")
_OPPOSITES = {"ne": "eq", "ge": "lt", "le": "gt"}


class Decision(NamedTuple):
    site: Site
    test: Register
    is_inverted: bool = False  # the source's test holds where the register is false


@dataclass
class Decisions:
    """Of one function."""

    tests: dict[Instruction, Decision] = field(default_factory=dict)
    loops: dict[int, Site] = field(default_factory=dict)  # by head
    # The edges that go round a loop, each with the trips that have been made by then.
    bypasses: dict[tuple[int, int], tuple[Site, int]] = field(default_factory=dict)
    peeled: dict[int, int] = field(default_factory=dict)  # the trips before each head
    unrolled: set[Site] = field(default_factory=set)  # loops whose trips are not the source's


def statement_at(place: Place) -> str | None:
    """Without comments. None if the source is not there."""
    lines = linecache.getlines(place.file)[place.line - 1 : place.line - 1 + _MOST_LINES]
    text = ""
    for line in (re.sub(r"//.*|#\s.*", "", line).strip() for line in lines):
        if text and not (_GOES_ON.search(text) or line.startswith(("?", ":", "&&", "||"))):
            break
        text = f"{text} {line}"
    return text if lines else None


def says(place: Place, pattern: re.Pattern[str]) -> bool:
    """Without the source, it may."""
    text = statement_at(place)
    return text is None or bool(pattern.search(text))


def decides(place: Place) -> bool:
    """Whether the statement has a branch, a choice or a loop."""
    return says(place, _DECIDES) or says(place, _REPEATS)


def find_decisions(flow: Flow) -> Decisions:
    found = Decisions()
    for head, blocks in flow.loops.items():
        ends = [flow.blocks[block][-1] for block in sorted(blocks, reverse=True)]
        places = (_own(end) for end in ends if _steers(flow, end, head))
        if place := next((place for place in places if place and says(place, _REPEATS)), None):
            if (site := Site(*place, "loop")) in found.loops.values():
                found.unrolled.add(site)
            found.loops[head] = site
    for each in flow.instructions:
        if place := _own(each):
            if each.name == "bra" and each.guard:
                _add_branch(flow, found, each, place)
            elif each.name in ("ret", "exit") and each.guard and says(place, _DECIDES):
                found.tests[each] = Decision(_site(flow, place, "branch", each.guard), each.guard)
            elif each.name == "selp" and isinstance(test := each.operands[-1], Register):
                if says(place, _DECIDES):
                    found.tests[each] = Decision(_site(flow, place, "select", test), test)
            elif each.name in _ACCESSES and each.guard and _is_mask(flow, each, each.guard):
                found.tests[each] = Decision(Site(*place, "mask", _ACCESSES.index(each.name)), each.guard)
    return found


def _own(instruction: Instruction) -> Place | None:
    return next((place for place in instruction.places[:1] if not is_library(place.file)), None)


def _steers(flow: Flow, end: Instruction, head: int) -> bool:
    following = flow.successors[flow.block_of[end]]
    return end.name == "bra" and (head in following or not flow.loops[head].issuperset(following))


def _is_mask(flow: Flow, access: Instruction, guard: Register) -> bool:
    """Not if it only picks the same threads in every launch, as Triton does to store a scalar once."""
    if any(word.startswith(("shared", "local", "param")) for word in access.modifiers):
        return False
    return any(
        step.name in _ACCESSES
        or any(isinstance(each, Special) and "ctaid" in each.name for each in step.operands)
        for step in flow.feeding([guard])
    )


def _add_branch(flow: Flow, found: Decisions, jump: Instruction, place: Place) -> None:
    assert jump.guard is not None
    block, loop = flow.block_of[jump], Site(*place, "loop")
    taken, following = flow.successors[block]
    if heads := [head for head, site in found.loops.items() if site == loop]:
        around = [head for head in heads if block in flow.loops[head]]
        if not around:
            return _add_loop_test(flow, found, jump, heads)
        if any(_steers(flow, jump, head) for head in around):
            return None
    if says(place, _DECIDES):
        # The arm that comes first in the source is the true one, unless that only leaves and so has no code.
        is_taken_first = _order(flow, taken, place) < _order(flow, following, place)
        only_leaves = bool(_LEAVES.search(statement_at(place) or ""))
        site = _site(flow, place, "branch", jump.guard)
        found.tests[jump] = Decision(site, jump.guard, is_taken_first == only_leaves)


def _add_loop_test(flow: Flow, found: Decisions, jump: Instruction, heads: list[int]) -> None:
    """One outside the loop. The first says whether it runs at all, and more may end trips that were peeled off."""
    block, loop, first = flow.block_of[jump], found.loops[heads[0]], flow.blocks[heads[0]][0]
    skipping = [
        arm for arm in flow.successors[block] if not (flow.blocks[arm] and _leads_to(flow, arm, first))
    ]
    ends = [end for (_, end), (site, _) in found.bypasses.items() if site == loop]
    is_alike = all(
        set(_straight_on(flow, end)) & set(_straight_on(flow, arm)) for end in ends[:1] for arm in skipping
    )
    if len(skipping) == 1 and (not ends or (len(heads) == 1 and is_alike)):
        found.bypasses[block, skipping[0]] = loop, len(ends)
        found.peeled[heads[0]] = len(ends)
    else:
        found.unrolled.add(loop)


def _leads_to(flow: Flow, arm: int, instruction: Instruction) -> bool:
    return arm == flow.block_of[instruction] or flow.precedes(flow.blocks[arm][0], instruction)


def _straight_on(flow: Flow, block: int) -> list[int]:
    """It, and the first few blocks that must follow."""
    blocks = [block]
    while len(following := flow.successors[blocks[-1]]) == 1 and len(blocks) < _MOST_LINES:
        blocks += following
    return blocks


def _order(flow: Flow, arm: int, after: Place) -> tuple[float, int]:
    """In the source, and then in the PTX."""
    blocks = _straight_on(flow, arm)
    block = next(
        (each for each in blocks if any(step.name != "bra" for step in flow.blocks[each])), blocks[-1]
    )
    lines = (place.line for step in flow.blocks[block] for place in step.places if place.file == after.file)
    return min((line for line in lines if line >= after.line), default=float("inf")), block


def _site(flow: Flow, place: Place, kind: SiteKind, test: Register) -> Site:
    """It is numbered by how it compares, so that the copies in an unrolled loop or a template's instances are one."""
    setter = flow.only_definition(test.name)
    words: list[object] = []
    if setter:
        relation = setter.modifiers[0].removesuffix("u") if setter.name == "setp" else setter.name
        numbers = [each for each in setter.operands if isinstance(each, Integer | Float)]
        words = [_OPPOSITES.get(relation, relation), *numbers]
    return Site(*place, kind, zlib.crc32(repr(words).encode()) & 0xFFFF)
