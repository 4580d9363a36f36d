"""Finding sizes that meet an op's constraints, as near as possible to the ones wished for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from gpuemu_core.base.errors import UsageError
from gpuemu_core.model.expressions import Expression

_MAX_STEPS = 400
_NEAREST_TRIED = 3


def solve(
    allowed: Mapping[str, np.ndarray], constraints: Sequence[Expression], wishes: Mapping[str, int]
) -> dict[str, int] | None:
    """Earlier names in `wishes` give way last. None if a bounded search finds nothing."""
    order = list(wishes)
    sizes: dict[str, int] = {}
    steps = _MAX_STEPS

    def assign(depth: int) -> bool:
        nonlocal steps
        if depth == len(order):
            return True
        steps -= 1
        name = order[depth]
        options = allowed[name]
        for constraint in constraints:
            if name in constraint.names and constraint.names <= {*order[: depth + 1]}:
                options = options[np.asarray(constraint({**sizes, name: options}), dtype=bool)]
        bound = any(name in constraint.names for constraint in constraints)
        for size in _candidates(options, wishes[name]) if bound else [nearest(options, wishes[name])]:
            sizes[name] = size
            if assign(depth + 1):
                return True
            if steps <= 0:
                break
        return False

    return sizes if assign(0) else None


def nearest(options: np.ndarray, wish: int) -> int:
    """The entry of a sorted array that is closest to `wish`; the smaller one on a tie."""
    at = int(np.searchsorted(options, wish))
    return min(map(int, options[max(at - 1, 0) : at + 1]), key=lambda size: abs(size - wish))


def smallest_solution(allowed: Mapping[str, np.ndarray], constraints: Sequence[Expression]) -> dict[str, int]:
    """Small sizes that meet every constraint, or an error that names the first that cannot be met."""

    def attempt(some: Sequence[Expression]) -> dict[str, int] | None:
        names = list(allowed)
        for turn in range(max(1, len(names))):
            for order in (names[turn:] + names[:turn], (names[turn:] + names[:turn])[::-1]):
                if (found := solve(allowed, some, dict.fromkeys(order, 1))) is not None:
                    return found
        return None

    if (found := attempt(constraints)) is not None:
        return found
    count = next(n for n in range(1, len(constraints) + 1) if attempt(constraints[:n]) is None)
    culprit = constraints[count - 1]
    rivals = [repr(other.text) for other in constraints[: count - 1] if other.names & culprit.names]
    together = f" together with {' and '.join(rivals)}" if rivals and attempt([culprit]) else ""
    spans = ", ".join(
        f"{name} from {allowed[name][0]} to {allowed[name][-1]}" for name in sorted(culprit.names)
    )
    raise UsageError(f"constraint {culprit.text!r} cannot be met{together} ({spans})")


def _candidates(options: np.ndarray, wish: int) -> list[int]:
    """The sizes nearest to the wish, then round numbers, then both ends: what constraints tend to need."""
    if not len(options):
        return []
    at = int(np.searchsorted(options, wish))
    around = sorted(map(int, options[max(at - _NEAREST_TRIED, 0) : at + _NEAREST_TRIED]))
    round_numbers = [nearest(options, max(step, wish - wish % step)) for step in (4, 8, 16, 64, 256)]
    near = sorted(around, key=lambda size: abs(size - wish))[:_NEAREST_TRIED]
    return list(dict.fromkeys([*near, *round_numbers, *map(int, options[:8]), int(options[-1])]))
