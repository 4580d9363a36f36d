"""What the core needs to know of a traced program: flat inputs, flat outputs, and how to run it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuemu_core.live.observer import select
from gpuemu_core.plugin.adapter import Arithmetic
from gpuemu_core.plugin.live import Form, Selection

# Elements beyond which an input stays in its own dtype until a step reads it.
DEFERRED_BEYOND = 2**12


@dataclass(frozen=True, eq=False)
class Deferred:
    """An input that is fetched and widened for each step that reads it, and then let go."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[Selection], np.ndarray]
    lent: Callable[[], Any] = lambda: None  # the program's own array, where it was borrowed

    @classmethod
    def of(cls, array: np.ndarray) -> Deferred:
        return cls(array.shape, array.dtype, lambda rows: select(array, rows) if rows else array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Value = np.ndarray | Deferred
# From the number of an output and its values to those that are wanted.
Keep = Callable[[int, np.ndarray], np.ndarray]


def loaded(value: Value, selection: Selection | None = None) -> np.ndarray:
    return (value if isinstance(value, Deferred) else Deferred.of(value)).load(selection or {})


@dataclass(frozen=True)
class Part:
    """Some of a program's steps, with what the compiled code gave them and made of it."""

    label: str
    program: Program
    inputs: Sequence[Value]
    outputs: Sequence[np.ndarray]


class Program:
    """It keeps no array of a call, so it serves every call of its class."""

    framework: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    precision: str | None = None  # the narrowest format that it computes in
    weights: Collection[int] = ()  # the inputs that look like a model's state, not like its data
    # Outputs that are an input plus a small step, as trained weights are. `run` gives only the step.
    updates: Mapping[int, int] = {}
    unjudged: Sequence[str] = ()  # the user's own native operations, which `run` can only run as they are

    def __init__(self) -> None:
        self.fleeting: set[int] = set()  # inputs that were seen to be gone before their check
        self.culprit: str | None = None  # the part that a failure was traced to; empty if to none

    def run(self, inputs: Sequence[Value], arithmetic: Arithmetic, keep: Keep) -> list[np.ndarray]:
        """What `keep` leaves of each output, as soon as that is made. Jitter applies to a Deferred input too."""
        raise NotImplementedError

    def peak(self, shapes: Sequence[Sequence[int]]) -> int:
        """The most elements that `run` holds at once, its inputs apart."""
        raise NotImplementedError

    def lend(self, array: Any) -> Callable[[], Any]:
        """A way back to a large input as it is now, which gives None once that is gone."""
        return weakref.ref(array)

    def parts(self, inputs: Sequence[Value], most_elements: int) -> Iterator[Part]:
        """Compiles the program again so that it shows what passes between its layers, and runs it."""
        return iter(())

    def document(self, forms: Sequence[Form]) -> tuple[dict[str, Any], Sequence[Form]]:
        """Its steps as JSON, and the forms of the constants that were made into further inputs.

        Raises Unsaved for a step that has no such form.
        """
        raise NotImplementedError

    def is_saved_as_weight(self, place: int) -> bool:
        return place in self.weights
