"""The cases next to a failing one, and whether another failure is the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from gpuemu_core.model.verdict import Verdict

EDGES = sorted({1, 2, 3, *(2**k + d for k in range(2, 17) for d in (0, 1))})
# A compiler folds a size of 1 into the code, and at 2 an index cannot be told from its neighbour's stride.
TELLING_SIZE = 3
SEARCH_SECONDS = 10.0  # for shrinking, and as long again for the neighbours
MOST_PASSING = 3  # neighbours that an explanation names
# Kinds that one fault moves between as its inputs change.
_SAME_FAULT = ({"mismatch", "non_finite"},)


def smaller_sizes(size: int, least: int = 1) -> Iterator[int]:
    """Where bugs begin, smallest first; then steps down from here."""
    yield from (edge for edge in EDGES if least <= edge < size)
    yield from (size - step for step in (size // 4, size // 16, 2, 1) if 0 < step <= size - least)


def nearby_sizes(sizes: Mapping[str, int]) -> list[list[dict[str, int]]]:
    """Those with one size changed: by one; and to a power of two, which fills its tiles."""

    def changed(*changes: Callable[[int], int]) -> list[dict[str, int]]:
        names = sorted(sizes, key=lambda name: -sizes[name])
        return [
            {**sizes, name: size} for change in changes for name in names if (size := change(sizes[name])) > 0
        ]

    by_one = changed(lambda size: size - 1, lambda size: size + 1)
    whole = changed(
        lambda size: 1 << (size - 1).bit_length() >> 1, lambda size: max(16, 1 << size.bit_length())
    )
    return [by_one, [each for each in whole if each not in by_one]]


def difference(failing: Mapping[str, object], passing: Mapping[str, object]) -> str:
    changed = [name for name in passing if passing[name] != failing.get(name)]
    before = " and ".join(dict.fromkeys(str(failing.get(name)) for name in changed))
    return " and ".join(f"{name}={passing[name]}" for name in changed) + f" in place of {before}" * bool(
        changed
    )


def is_same_kind(first: Verdict, other: Verdict) -> bool:
    return other.kind in next((group for group in _SAME_FAULT if first.kind in group), {first.kind})


def is_same_failure(first: Verdict, other: Verdict) -> bool:
    """A kernel may have two faults, and a smaller case the other one."""
    is_same_cause = None in (first.cause, other.cause) or first.cause == other.cause
    is_same_line = first.details.get("line") == other.details.get("line")
    return is_same_kind(first, other) and is_same_cause and is_same_line and first.output == other.output
