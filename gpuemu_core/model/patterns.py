"""Finding what separates a campaign's failing cases from its passing ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from gpuemu_core.model.cases import CaseResult
from gpuemu_core.model.signature import LEADING, leading_rank

Condition = tuple[str, Callable[[CaseResult], bool]]

# The chance, over all the conditions tried, of stating one that is a coincidence.
_CHANCE = 0.01
_POWERS = tuple(2**exponent for exponent in range(17))


def separate(cases: Sequence[CaseResult]) -> str | None:
    """Up to two conditions that hold for every failure and rule out more passes than luck would."""
    failing = [case for case in cases if case.status == "fail"]
    passing = [case for case in cases if case.status == "pass"]
    if not failing:
        return None
    tried = list(_conditions(failing))
    # For each condition that all failures share, the passing cases that it fails to rule out.
    shared = {
        text: frozenset(index for index, case in enumerate(passing) if holds(case))
        for text, holds in tried
        if all(map(holds, failing))
    }

    def significant(before: int, after: int) -> bool:
        count = len(failing)
        return math.comb(count + after, count) * len(tried) / math.comb(count + before, count) <= _CHANCE

    claims = {text: inside for text, inside in shared.items() if significant(len(passing), len(inside))}
    for first, inside in list(claims.items()):
        for second, other in shared.items():
            if significant(len(inside), len(inside & other)):
                claims[f"{first} and {second}"] = inside & other
    return f"where {min(claims, key=lambda text: len(claims[text]))}" if claims else None


def _conditions(failing: Sequence[CaseResult]) -> Iterator[Condition]:
    first = failing[0]
    # Of two dimensions that always agree, the later is usually the one reduced over.
    for name in reversed(list(first.sizes)):
        yield from _size_conditions(name, [case.sizes.get(name, 1) for case in failing])
    yield from _one_of(
        "the number of leading axes is", lambda case: str(leading_rank(case.sizes)), failing, 3
    )
    yield from _one_of("dtype is", lambda case: case.dtype, failing, 2)
    yield from _one_of("the autotune config is", lambda case: case.config, failing, 2)
    for name in first.scalars.keys() - first.sizes.keys():
        yield from _one_of(f"{name} is", lambda case, name=name: repr(case.scalars.get(name)), failing, 1)  # type: ignore[misc]
    for name in first.shapes:
        yield from _one_of(f"the layout of {name} is", _layout_of(name), failing, 2)
        yield f"{name} is not contiguous", lambda case, name=name: _layout_of(name)(case) != "contiguous"  # type: ignore[misc]
    yield "an argument is not contiguous", lambda case: bool(case.layouts)
    yield from _one_of("the layout is", lambda case: "+".join(sorted(set(case.layouts.values()))), failing, 2)
    yield from _one_of("the values are", _family, failing, 3)
    yield "earlier calls had the same shapes", lambda case: case.history == "primed"
    yield "autotune runs its trials", lambda case: case.history == "cold" and bool(case.configs)


def _size_conditions(name: str, sizes: Sequence[int]) -> Iterator[Condition]:
    label = f"axis {name.removeprefix(LEADING)}" if name.startswith(LEADING) else name

    def holds(test: Callable[[int, int], bool], number: int) -> Callable[[CaseResult], bool]:
        return lambda case: test(case.sizes.get(name, 1), number)

    # Weaker claims come first, and win where the cases cannot tell two apart.
    # Bounds are powers of two, since those are what kernels are built from.
    for bound in (power for power in _POWERS if power < min(sizes)):
        yield f"{label} > {bound}", holds(lambda size, bound: size > bound, bound)
    yield f"{label} is not a power of two", holds(lambda size, _: size & (size - 1) != 0, 0)
    for tile in _POWERS[10:0:-1]:
        yield f"{label} is not a multiple of {tile}", holds(lambda size, tile: size % tile != 0, tile)
    for bound in (power for power in _POWERS[::-1] if power >= max(sizes)):
        yield f"{label} ≤ {bound}", holds(lambda size, bound: size <= bound, bound)
    if len(set(sizes)) == 1:
        yield f"{label} is {sizes[0]}", holds(lambda size, only: size == only, sizes[0])


def _one_of(
    label: str, feature: Callable[[CaseResult], str | None], failing: Sequence[CaseResult], most: int
) -> Iterator[Condition]:
    seen = {feature(case) for case in failing}
    if len(seen) <= most and all(seen):
        yield f"{label} {' or '.join(sorted(map(str, seen)))}", lambda case: feature(case) in seen


def _layout_of(name: str) -> Callable[[CaseResult], str]:
    return lambda case: case.layouts.get(name, "contiguous")


def _family(case: CaseResult) -> str:
    return "+".join(sorted(set(case.values.values()) - {"gaussian"})) or "gaussian"
