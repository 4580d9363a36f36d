"""What a device plugin tells the core about one call of a kernel.

A session spans one call. On the `emulated` device it also makes "cuda" work; on a real
`cuda` device it only watches launches and picks autotune configs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from gpuemu_core.base.errors import BuildError, KernelFault, Unsupported
from gpuemu_core.model.observation import DeviceRecord
from gpuemu_core.model.options import DEFAULT_ARCH
from gpuemu_core.model.trace import Tensor, Trace

SHORT_GRID = "by the blocks that ran, the whole grid"  # how such a doubt begins


@dataclass(frozen=True)
class Sample:
    """How to run code whose tensors are too large to hold: only the ends of its batch are computed.

    Every value that the session then calls known is the one that a whole run would give.
    """

    rows: int  # in the batch
    kept: int  # rows at each end of it
    whole: int  # A torch op on tensors of no more elements than this is run whole.
    seconds: float  # After about so long, a launch starts no more of its blocks.


@dataclass(eq=False)
class Ration:
    """What the engine `auto` may spend on running launches a second time, as compiled code.

    The sessions of one case share one. It counts work, never time, so that a campaign repeats exactly.
    """

    # Of the launches. "new" is "some", and every one with a dtype, constexpr or option that is new to its kernel.
    covers: Literal["none", "some", "new", "all"] = "new"
    credit: float = 1.0  # in rough seconds
    checked: set[str] = field(default_factory=set)  # named alike in every process
    put_off: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class SessionRequest:
    device: Literal["emulated", "cuda"] = "emulated"
    arch: str = DEFAULT_ARCH
    engine: str = "auto"  # one of model.options.ENGINES
    ration: Ration = field(default_factory=Ration, compare=False)
    # A `case` and a `program` take in the threads that they start; an `emulate()` block is one thread's.
    # A case has a verdict of its own. What the other two see also counts in the session around them.
    spans: Literal["case", "block", "program"] = "case"
    # Each autotuner takes this entry of its pruned configs, modulo their number, and caches nothing.
    # None behaves as a script would see it: trials on the first call with a key, then a cached choice.
    config: int | None = None
    # With `config`: run autotune's trials on the caller's buffers first, as a first call on a GPU does.
    cold: bool = False
    # Keep every float in float64, through memory too, so that only faults of logic remain.
    exact: bool = False
    # With `exact`: still round the narrow sums that loops carry, so that their error shows by itself.
    rounds_loop_sums: bool = False
    # Seconds that one launch may take before it raises KernelFault("timeout").
    timeout: float = 60.0
    sample: Sample | None = None
    # Launches are recorded and do nothing, and `empty` gives zeros: what is left is the framework's work.
    muted: bool = False
    records_coverage: bool = False
    trace: Trace | None = field(default=None, compare=False)


class Session(Protocol):
    # By the device, in order, whatever then became of them. Only a program's session has failed builds here.
    raised: list[KernelFault | Unsupported | BuildError]

    def record(self) -> DeviceRecord:
        """All that has happened so far."""

    def to_device(self, tensor: Any) -> Any:
        """Emulated only: make a CPU tensor's storage "cuda", with no copy, and count it as written."""

    def check_written(self, tensor: Any) -> None:
        """Raise KernelFault("unwritten" or "uninitialised_read") if a result holds undefined elements."""

    def collecting(self, tensor: Any) -> AbstractContextManager[object]:
        """Goes round the copy to the host of a result that `check_written` has passed, and may make it cheaper."""

    def check_covered(self, tensor: Any) -> None:
        """Under a `sample`, the same for a result of any size, as far as the blocks that ran can show it."""

    def check_read(self, name: str, tensor: Any) -> None:
        """Under a `sample`, raise Unsupported if the whole grids would read little of a large, blank input."""

    def unknown(self, tensor: Any) -> np.ndarray:
        """Under a `sample`, which elements of a small result were not computed. It may then go to the host."""

    def traced(self, name: str, tensor: Any) -> Tensor | None:
        """Emulated only: where a tensor lies, as a trace knows it. None if it is not on the device."""

    def exact_values(self, tensor: Any) -> np.ndarray | None:
        """In an `exact` session, a result in float64; None if anything rounded it on the way."""


@dataclass(frozen=True)
class Engine:
    """What brings a kernel language to the device. Every installed one is attached to every session."""

    name: str
    # Given a `gpuemu_device.recording.Recording`: a context in which the language's launches reach it.
    attach: Callable[[Any], AbstractContextManager[object]]
    # Packages between the user's code and a launch. Their lines are never blamed.
    packages: tuple[str, ...] = ()
    # Environment variables that would take launches past the engine. `gpuemu run` unsets them.
    bypasses: tuple[str, ...] = ()
    # By a source's suffix, how `gpuemu run` builds and runs it, given its arguments and the compiler's flags.
    # Each returns the exit status.
    programs: Mapping[str, Callable[[Path, Sequence[str], str, SessionRequest], int]] = field(
        default_factory=dict
    )
