"""Sums whose running total is rounded to a narrow format. They earn no allowance, so each must be sure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, reduce
from operator import or_
from typing import NamedTuple

from gpuemu_ptx.analysis.graphs import closure, components
from gpuemu_ptx.analysis.precision.roundings import Roundings, float_type, is_product_of_matrices, literal_of
from gpuemu_ptx.analysis.precision.steps import Step
from gpuemu_ptx.syntax.model import Integer

# Fewer narrow additions in a row are a formula, such as a 3 × 3 stencil, and not an unrolled loop.
_LONG_CHAIN = 12
_TREE_LEVEL = 4  # as a share of that
_ONES = (0x3F80, 0xBF80, 0x3F803F80, 0xBF80BF80)  # before sm_90, bfloat16 adds by multiplying with ±1
_NEGATIVE_ZEROS = (0x8000, 0x80008000)  # and multiplies by adding this
_EXCHANGED = 1  # among the bits of origins: it may come from another thread
_COPIES = frozenset({"", "mov", "selp", "ld", "st", "prmt"})


class Sum(NamedTuple):
    tree: bool
    looped: bool


class Sums:
    def __init__(self, roundings: Roundings) -> None:
        self._roundings = roundings
        # The additions, and the steps that round their results.
        self.members: dict[Step, Sum] = {}
        self._addition = {step: found for step in roundings.formats if (found := self._additions_under(step))}
        self._find_loops()
        self._find_chains()
        self._add_peeled_steps()

    def is_term(self, value: Step, user: Step) -> bool:
        """Whether one of these sums adds the value as it is."""
        return user in self.members and any(value in user.inputs[index] for index in _addends(user))

    def _copied(self, step: Step) -> Sequence[Step]:
        """What a copy or a cast takes its value from, within one thread."""
        if step.name == "ld":
            return self._roundings.memory.certain.get(step, ())
        is_cast = step.name == "cvt" or (step.name in ("shl", "shr") and literal_of(step, -1) == Integer(16))
        return self._roundings.operand_sources(step) if is_cast or step.name in _COPIES else ()

    def _carried(self, step: Step) -> Sequence[Step]:
        addends = _addends(step)
        return (
            [source for index in addends for source in step.inputs[index]] if addends else self._copied(step)
        )

    def _carried_or_scaled(self, step: Step) -> Sequence[Step]:
        scales = step.name in ("mul", "fma", "mad") and float_type(step)
        return self._roundings.operand_sources(step) if scales else self._carried(step)

    def _additions_under(self, rounding: Step) -> list[Step]:
        def earlier(step: Step) -> Sequence[Step]:
            return self._copied(step) if step is rounding or step not in self._roundings.formats else ()

        found = closure([rounding], earlier)
        return [
            each
            for each in found
            if _addends(each) and (each is rounding or each not in self._roundings.formats)
        ]

    def _find_loops(self) -> None:
        roundings = self._roundings

        def any_source(step: Step) -> Sequence[Step]:
            return self._copied(step) if step.name in ("ld", "shfl") else roundings.operand_sources(step)

        feedback = {
            step: index
            for index, group in enumerate(components(self._addition, any_source))
            for step in group
        }

        def fed_back(step: Step) -> list[bool]:
            return [any(feedback.get(each) == feedback[step] for each in sources) for sources in step.inputs]

        def takes_new_term(step: Step) -> bool:
            return any(
                not back and literal_of(step, index) is None for index, back in enumerate(fed_back(step))
            )

        for group in components(self._addition, self._carried_or_scaled):
            inside = set(group)
            rounded = [step for step in group if not inside.isdisjoint(self._addition.get(step, ()))]
            if len(group) == 1 or not rounded:
                continue
            additions = {each for step in rounded for each in self._addition[step]} & inside
            # A total that is multiplied by a function of itself is an iteration, and no sum.
            linear = not any(step.name in ("mul", "fma", "mad") and all(fed_back(step)[:2]) for step in group)
            if linear and any(map(takes_new_term, additions)):
                tree = all(map(self._joins_threads, additions))
                steps = additions | (inside & roundings.formats.keys())
                self.members.update(dict.fromkeys(steps, Sum(tree, looped=not tree)))

    def _find_chains(self) -> None:
        levels = {
            step: all(map(self._joins_threads, additions))
            for step, additions in self._addition.items()
            if step not in self.members
        }
        weights = {step: _TREE_LEVEL if level else 1 for step, level in levels.items()}
        groups = list(components(weights, self._carried))
        later: defaultdict[Step, list[Step]] = defaultdict(list)
        for step in (step for group in groups for step in group):
            for source in self._carried(step):
                later[source].append(step)
        behind = _heaviest_paths(groups, self._carried, weights)
        ahead = _heaviest_paths(reversed(groups), later.__getitem__, weights)
        for step, weight in weights.items():
            if behind[step] + ahead[step] - weight >= _LONG_CHAIN:
                self.members.update(
                    dict.fromkeys([step, *self._addition[step]], Sum(levels[step], looped=False))
                )

    def _add_peeled_steps(self) -> None:
        """The compiler puts the first or last few rounds of a loop outside it."""
        kinds = {step.places: kind for step, kind in self.members.items() if step.places and kind.looped}
        for step, additions in self._addition.items():
            if step not in self.members and step.places in kinds:
                self.members.update(dict.fromkeys([step, *additions], kinds[step.places]))

    def _joins_threads(self, addition: Step) -> bool:
        """Whether it adds another thread's copy of a value to its own."""
        addends = _addends(addition)
        if len(addends) != 2 or addition.name == "sub":
            return False
        own, other = (
            reduce(or_, map(self._origins.__getitem__, addition.inputs[index]), 0) for index in addends
        )
        return bool((own | other) & _EXCHANGED and own & other & ~_EXCHANGED)

    @cached_property
    def _origins(self) -> dict[Step, int]:
        """For each value that an addition may copy, a bit for each step that may have made it."""
        loads = self._roundings.memory.loads

        def earlier(step: Step) -> Sequence[Step]:
            return (
                self._roundings.sources(step) if step.name == "shfl" or step in loads else self._copied(step)
            )

        additions = (addition for additions in self._addition.values() for addition in additions)
        origins: dict[Step, int] = {}
        latest = _EXCHANGED
        for group in components(
            (each for step in additions for some in step.inputs for each in some), earlier
        ):
            bits = 0
            for step in group:
                sources = earlier(step)
                bits = reduce(or_, (origins.get(source, 0) for source in sources), bits)
                if not sources and step.name not in ("", "mov", "st"):
                    bits |= (latest := latest << 1)
                if step.name == "shfl" or (
                    step in loads and any(root.space == "shared" for root in loads[step].roots)
                ):
                    bits |= _EXCHANGED
            origins.update(dict.fromkeys(group, bits))
        return origins


def _addends(step: Step) -> Sequence[int]:
    """The operands that a floating-point step adds as they are."""
    if is_product_of_matrices(step):
        return (2,) if len(step.inputs) > 2 else ()
    if step.name in ("add", "sub") and len(step.inputs) == 2 and float_type(step):
        return 0, 1
    if step.name not in ("fma", "mad") or len(step.inputs) != 3 or not float_type(step):
        return ()
    if float_type(step) != "bf16":
        return (2,)
    literals = (literal_of(step, index) for index in range(3))
    numbers = [each.value % 2**32 if isinstance(each, Integer) else 0 for each in literals]
    if numbers[2] in _NEGATIVE_ZEROS:
        return ()
    return (0, 2) if numbers[1] in _ONES else (2,)


def _heaviest_paths(
    groups: Iterable[list[Step]], following: Callable[[Step], Iterable[Step]], weights: dict[Step, int]
) -> dict[Step, int]:
    """`groups` come after those that they lead to. A cycle weighs nothing."""
    totals: dict[Step, int] = {}
    for group in groups:
        beyond = max((totals.get(each, 0) for step in group for each in following(step)), default=0)
        totals.update(dict.fromkeys(group, beyond + (weights.get(group[0], 0) if len(group) == 1 else 0)))
    return totals
