"""Naming hundreds of kernels in one line."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

_INDEX = re.compile(r"(?<=\.)\d{1,9}(?=\.|$)|^\d{1,9}(?=\.)")
_MOST_NAMED, _LONGEST_NAME = 6, 100


def family_of(name: str) -> str:
    """The same for `layers.3.mlp` and `layers.17.mlp`."""
    return _INDEX.sub("*", name)


def listed(names: Iterable[str]) -> str:
    """As in `layers.0..29.mlp, norm and 4 more`."""
    groups: dict[tuple[str, str], list[int]] = {}
    for name in dict.fromkeys(names):
        if (index := _INDEX.search(name)) is None:
            groups[name, "\n"] = []
        else:
            groups.setdefault((name[: index.start()], name[index.end() :]), []).append(int(index[0]))
    shown, rest = list(groups.items())[:_MOST_NAMED], list(groups.values())[_MOST_NAMED:]
    texts = [head + _ranges(numbers) + tail if numbers else head for (head, tail), numbers in shown]
    text = ", ".join(each if len(each) <= _LONGEST_NAME else each[:_LONGEST_NAME] + "…" for each in texts)
    return text + f" and {sum(len(numbers) or 1 for numbers in rest)} more" * bool(rest)


def _ranges(numbers: list[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    ends = [[number for _, number in run] for _, run in runs]
    texts = [f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in ends]
    return texts[0] if len(texts) == 1 else "{" + ",".join(texts) + "}"
