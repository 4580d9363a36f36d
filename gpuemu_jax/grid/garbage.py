"""What a kernel gets when it reads memory that the device promises nothing about.

Such a read is no fault in itself: `where(is_first, 0, total[...])` is right. So a launch that makes one runs
again with other values there, and only a difference in its results counts.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from gpuemu_core.sdk.basics import KernelFault, Kind
from gpuemu_jax.grid.cursor import Cursor

# The state of an element is one of these, or the number of the worker that holds it.
UNWRITTEN, PADDING, NOT_LOADED, LEFT, IN_FLIGHT, FOREIGN = 0, -1, -2, -3, -4, -5

# With a kind, the element has a value that a sequential loop would give, and to rely on it is a fault.
_CAUSES: dict[int, tuple[Kind | None, str]] = {
    UNWRITTEN: (None, "{} before anything is written there"),
    PADDING: (None, "the part of {} that lies past the edge of its array"),
    NOT_LOADED: (None, "{} where it has not written it: the block of an aliased output is not loaded"),
    LEFT: (
        "uninitialised_read",
        "{} where it has not written it since it came back to this block. An output block that is left is "
        "never read back, so all visits to it must be consecutive",
    ),
    IN_FLIGHT: ("race", "{}, which was fetched while an aliased output was still on its way to that place"),
    FOREIGN: (
        "race",
        "what an earlier program left in {} across a parallel axis, along which another core may have run it",
    ),
}
_LARGE = 3e4  # fits float16

Key = tuple[int, str, str]  # a cause, a reference, and a place in the source


@dataclass(frozen=True)
class Doubt:
    fault: KernelFault | None  # if the results depend on it
    text: str


@dataclass
class Garbage:
    is_poison: Callable[[Key], bool] = lambda key: True
    doubts: dict[Key, Doubt] = field(default_factory=dict)

    def fill(
        self, cursor: Cursor, name: str, cause: int, dtype: Any, at: np.ndarray, held: np.ndarray
    ) -> np.ndarray:
        """The values at these addresses, where memory has `held`."""
        key, (kind, words) = (cause, name, cursor.place()), _CAUSES[cause]
        if key not in self.doubts:
            what = f"{'reads' if cursor.equation else 'writes back'} {words.format(name)}"
            self.doubts[key] = Doubt(kind and cursor.fault(kind, what), f"{cursor.kernel} {what}{key[2]}")
        if self.is_poison(key):
            return poison(dtype)
        return held if kind else _other(dtype, at)


def poison(dtype: Any) -> np.ndarray:
    if jnp.issubdtype(dtype, np.inexact):
        return np.array(np.nan)
    if not jnp.issubdtype(dtype, np.integer):
        return np.zeros((), dtype)
    limits = jnp.iinfo(dtype)
    return np.array(limits.min + 1 if limits.min else limits.max - 1, dtype)


def differs(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.asarray((one != other) & ((one == one) | (other == other)))


def _other(dtype: Any, at: np.ndarray) -> np.ndarray:
    """A comparison swallows NaN, and a maximum the least integer. Neither swallows this."""
    if jnp.issubdtype(dtype, np.inexact):
        return np.asarray(np.where(at % 2, -1, 1) * min(_LARGE, float(jnp.finfo(dtype).max)))
    if not jnp.issubdtype(dtype, np.integer):
        return np.ones((), dtype)
    limits = jnp.iinfo(dtype)
    return np.array(limits.max if limits.min else 1, dtype)
