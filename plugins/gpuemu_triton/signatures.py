"""Which of a kernel's arguments are passed at run time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import triton

TRITON = tuple(int(part) for part in triton.__version__.split(".")[:2])
# In a descriptor that is passed as plain values: whether it pads with NaN, and whether it rounds to tf32.
DESCRIPTOR_FLAGS = 2 if TRITON >= (3, 7) else 1

Passed = tuple[str, tuple[int, ...], str]


def passed_arguments(source: Any) -> Iterator[Passed]:
    """The name of each, its position among all the arguments and then inside tuples, and its type."""

    def leaves(name: str, path: tuple[int, ...], type: Any) -> Iterator[Passed]:
        if path in source.constants or type == "constexpr":
            return
        if isinstance(type, tuple):
            for index, item in enumerate(type):
                yield from leaves(f"{name}[{index}]", (*path, index), item)
        else:
            yield name, path, type

    for index, name in enumerate(source.fn.arg_names):
        yield from leaves(name, (index,), source.signature.get(name, "constexpr"))
