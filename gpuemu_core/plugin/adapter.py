"""What the core needs from a framework."""

from __future__ import annotations

import platform
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from gpuemu_core.base.errors import KernelFault, Unsupported
from gpuemu_core.model.layouts import Layout
from gpuemu_core.plugin.device import Session
from gpuemu_core.plugin.modules import Modules

# From a framework's arrays to a flat list of its arrays.
FlatFunction = Callable[..., Sequence[Any]]
# From one upstream gradient per output (None to leave it out) to one gradient per primal (None if missing).
Pullback = Callable[[Sequence[Any]], Sequence[Any]]
# Takes what the framework's own checks saw during a call, which the kernel may catch or never be told of.
Report = Callable[[KernelFault | Unsupported | Warning], None]
Jitter = Callable[[tuple[int, ...]], np.ndarray]
Shuffle = Callable[[int, int], np.ndarray]


@dataclass(frozen=True)
class Arithmetic:
    """How to run a reference."""

    # Compute in float64 whatever dtypes the code asks for: `.float()` and `.half()` do not round.
    # Casts to fp8 and to integers stay. False runs the code as written, on the dtypes that it is given.
    widened: bool = True
    # Stands in for rounding: multiply the result of every inexact float operation by `jitter(its shape)`.
    # Selecting, moving, negating and comparing are exact. A sum or matrix product is one operation.
    jitter: Jitter | None = None
    # With `jitter`: the error of one float32 step, for an adapter that can also let long sums, the operands
    # of products and formulas such as exp(x) − 1 err as they do in a kernel.
    summing: float = 0.0
    # A sort or top-k that leaves ties unspecified reads its axis in the order `shuffle(length, results)`.
    shuffle: Shuffle | None = None
    underflow: float = 0.0  # With `shuffle`: such a sort takes floats below this for zero.
    # Is told how many elements an operation handles, exact ones too, where the adapter can see that.
    sees: Callable[[int], None] | None = None
    # The dtypes that the last arrays had before they were widened. Random numbers may be drawn in them.
    formats: tuple[str, ...] = ()


def backward_sum_error(jitter: Jitter, sizes: np.ndarray) -> np.ndarray:
    """The error of a sum in a backward pass, given the sums of its terms' sizes.

    Flash attention takes softmax's centre from its rounded output, so the error does not shrink with the sum.
    """
    typical = np.sqrt(np.square(sizes).mean(where=np.isfinite(sizes))) if np.isfinite(sizes).any() else 0.0
    return np.asarray(typical * (jitter(sizes.shape) - 1))


class Placed(Protocol):
    """One argument, on its device and in its layout."""

    array: Any

    def write(self, values: np.ndarray) -> None:
        """New values; in the same array and memory where the framework allows."""

    def read(self) -> np.ndarray:
        """The values that it holds now."""

    def gaps_intact(self) -> bool: ...

    def shares_memory(self, other: Any) -> bool: ...


class Adapter(Protocol):
    """A subclass inherits those methods that have a body."""

    name: str
    strided: bool  # Its arrays have strides and can be written in place.

    def owns(self, value: object) -> bool: ...

    def versions(self) -> dict[str, str]: ...

    def choose_device(self, requested: str) -> str:
        """`cuda`, `emulated` or `cpu` for one of those or `auto`; UsageError if it cannot be had."""

    def describe_device(self, device: str) -> str:
        """The name of a real device, such as the GPU's model."""
        return platform.machine()

    def default_precision(self, device: str, call: Callable[[], object] | None = None) -> str | None:
        """The format, such as tf32, in which the framework may multiply float32 on this device.

        `call` runs the kernel again, for an adapter that can trace it to see whether it multiplies at all.
        """
        return None

    def to_numpy(self, array: Any) -> np.ndarray:
        """A private copy on the host, in the same dtype."""
        return np.array(array, order="C")

    def place(self, values: np.ndarray, layout: Layout, device: str, session: Session | None) -> Placed: ...

    def calling(self, device: str, dtypes: Sequence[str], report: Report) -> AbstractContextManager[object]:
        """The context in which arguments of these dtypes are placed, and the kernel is called."""

    def modules(self) -> Modules | None:
        """None if the framework has no modules, or their state is not followed."""
        return None

    def zeroing_allocations(self) -> AbstractContextManager[object]:
        """A context in which `empty` and its like give zeros."""
        return nullcontext()

    def vjp(self, function: FlatFunction, primals: Sequence[Any]) -> tuple[Sequence[Any], Pullback]:
        """Call `function(*primals)` once, recording what its gradient needs. Works inside `evaluate` too."""

    def evaluate(
        self, function: FlatFunction, arrays: Sequence[np.ndarray], arithmetic: Arithmetic, /
    ) -> list[np.ndarray | None]:
        """Call `function` on private CPU copies of the arrays, and return its results in numpy."""
