"""The table of the C functions that Python implements, and how their arguments are passed."""

from __future__ import annotations

import ctypes
import functools
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from gpuemu_device.launches import Grid


@dataclass(frozen=True)
class Passed:
    """How many 64-bit words an argument takes, and what makes its value of them."""

    words: int
    value: Callable[..., Any]


# A plain `int` is a pointer, a handle or a size.
_WORD = Passed(1, int)
_LOW = 0xFFFFFFFF
Int = Annotated[int, Passed(1, lambda word: ctypes.c_int32(word).value)]
Long = Annotated[int, Passed(1, lambda word: ctypes.c_int64(word).value)]
Dim3 = Annotated[Grid, Passed(2, lambda xy, z: (xy & _LOW, xy >> 32, z & _LOW))]
Extent = Annotated[tuple[int, int, int], Passed(3, lambda *words: words)]
Pitched = Annotated[tuple[int, int, int, int], Passed(4, lambda *words: words)]

# Once the device has faulted: return that error and do nothing; do the call and return that error; or go on.
AfterFault = Literal["skipped", "fails", "works"]
_Function = TypeVar("_Function", bound=Callable[..., "int | None"])


@dataclass(frozen=True)
class Export:
    """`function` takes a `Call`, then as many of the C arguments as it needs. None is success."""

    function: Callable[..., int | None]
    after_fault: AfterFault

    @functools.cached_property
    def passed(self) -> list[Passed]:
        hints = typing.get_type_hints(self.function, include_extras=True)
        given = [hint for name, hint in hints.items() if name != "return"][1:]
        return [getattr(hint, "__metadata__", [_WORD])[0] for hint in given]

    def arguments(self, words: Any) -> list[Any]:
        values, start = [], 0
        for passed in self.passed:
            values.append(passed.value(*words[start : start + passed.words]))
            start += passed.words
        return values


_EXPORTS: dict[str, Export] = {}
# Versions, the per-thread default stream, and the name of a file that was compiled with -rdc.
_SUFFIX = re.compile(r"(_v\d|_ptds|_ptsz)+$|(?<=^__cudaRegisterLinkedBinary).*")


def exports(*names: str, after_fault: AfterFault = "fails") -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        _EXPORTS.update(dict.fromkeys(names, Export(function, after_fault)))
        return function

    return register


@functools.cache
def plain_name(symbol: str) -> str:
    return _SUFFIX.sub("", symbol)


def export_of(name: str) -> Export | None:
    return _EXPORTS.get(name)
