"""What live checking needs from a framework."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal, Protocol

import numpy as np

from gpuemu_core.base.errors import KernelFault
from gpuemu_core.model.observation import DeviceRecord, Observation

Function = Callable[..., Any]
Mode = Literal["warn", "raise", "off"]
# Waits for a snapshot and returns it. Normally called on the worker thread.
Fetch = Callable[[], np.ndarray]
# Keeps these indices, which ascend, along these axes. Empty for the whole array.
Selection = Mapping[int, Sequence[int]]
# Is told of a launch: its arguments, and whether it multiplies in tf32.
LaunchListener = Callable[[Sequence[Any], bool], None]


class Unchecked(Exception):
    """This call cannot be checked. The message is a short fixed phrase: it becomes a metric's label."""


class NotNow(Unchecked):
    """As Unchecked, but the next call of the same class may well be checked."""


@dataclass(frozen=True)
class Form:
    """All that is stored about an array unless snapshots are switched on."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None  # in elements; None where the framework has none
    device: str = "cpu"


@dataclass(frozen=True)
class Preset:
    """What `GPUEMU_WATCH=auto` does about a library. Offered through the `gpuemu_presets` hook."""

    module: str  # may hold wildcards
    install: Callable[
        [ModuleType], None
    ]  # runs once for each module that matches, when it is wholly imported


class Loan(Protocol):
    """A large weight that stays where it is. `np.asarray` copies it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self, selection: Selection) -> np.ndarray: ...

    def borrow(self, *, shaken: bool) -> Any:
        """Inside `Adapter.evaluate`: what the reference gets for it, and may only read.

        If `shaken`, its values err in a run with jitter, as those of an input do that the oracle varies.
        """


class GradientSink(Protocol):
    """Takes the gradients of one call as they come, by the names that its `Tracker` was given. Each is copied."""

    def upstream(self, name: str, gradient: Any, sign: int = 1) -> None:
        """Add this to the gradient of a result."""

    def gradient(self, name: str, gradient: Any) -> None:
        """Add this to the gradient that the call gives an input."""

    def drop(self, name: str) -> None:
        """This input's gradient is not computed, or cannot be seen."""

    def refuse(self, error: Exception) -> None: ...

    def refuse_if(self, flag: Any, reason: str) -> None:
        """`flag` is a 0-d array, which nobody waits for."""

    def watching(self) -> AbstractContextManager[object]:
        """Goes round a step of the backward pass that may launch kernels."""

    def arrived(self) -> None:
        """The pass is over. In `raise` mode this waits for the verdict, and raises ValidationError."""


class Tracker(Protocol):
    """Follows one call into its backward pass."""

    def takes_gradient(self, array: Any) -> bool: ...

    def before(self, inputs: Mapping[str, Any]) -> None:
        """Just before the kernel runs: the arrays whose gradients are wanted."""

    def attach(self, results: Mapping[str, Any], returned: Any, sink: GradientSink) -> bool:
        """`results` are arrays in `returned`. False if no gradient can come. It must keep no array alive."""


class Draws(Protocol):
    """The dropout masks that a kernel got, if it asked the framework for them as its reference does."""

    redrawn: int | None  # While this is set, that mask is a new one in each run.

    @property
    def sizes(self) -> Sequence[int]:
        """Of the masks that the reference has asked for."""

    def given(self, reference: Function) -> Function: ...


class Onlooker(Protocol):
    """What can be seen of one call's arithmetic on a real GPU."""

    saw_tf32: bool
    missed_some: bool  # Native code may have run.

    def watching(self) -> AbstractContextManager[object]: ...

    def launched(self, arguments: Sequence[Any]) -> None:
        """A kernel whose code is known ran on these."""

    def collect(self, results: Sequence[Any]) -> None: ...


class Witness(Protocol):
    """An emulated device's view of one call. One that cannot replay needs only `watching` and `record`."""

    @property
    def nbytes(self) -> int:
        """What it holds for a replay."""
        return 0

    def watching(self) -> AbstractContextManager[object]:
        """The context in which the kernel runs."""

    def record(self) -> DeviceRecord: ...

    def collect(self, results: Mapping[str, Any]) -> Mapping[str, KernelFault]:
        """Notes the arrays that a replay must give. Returns a fault for each that has undefined elements."""
        return {}

    def replay(self, names: Sequence[str], rounds_loop_sums: bool) -> Observation:
        """What the device did, again in float64, on private memory and without the kernel's Python."""
        return Observation()


class LiveAdapter:
    """Offered through the `gpuemu_live_adapters` hook. Override what the framework has.

    A `site` is the `LiveSite` of one decorated kernel.
    """

    framework = "numpy"  # the adapter that runs references

    def eager_twin(self, kernel: Any) -> Function | None:
        """For a compiled object, the function that it was compiled from, with the same arguments."""
        return None

    def bind_reference(self, twin: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Function:
        """The twin for one call. Called in the caller's thread, before the kernel runs.

        If it comes back unchanged, the core copies the globals, closure and objects that it refers to.
        Otherwise its attribute `precision`, if it has one, takes the place of what `prepare` returned.
        """
        return twin

    def twin_check(
        self, twin: Function, args: Sequence[Any], kwargs: Mapping[str, Any], attempt: Any
    ) -> Any | None:
        """A `Check` of the adapter's own for a call of compiled code, or None to have the core run the twin."""
        return None

    def wrap(self, kernel: Any, site: Any) -> Any:
        """What the decorator returns for a kernel that is not a plain function, or None to decline.

        A decorated class comes here too. If all decline, a function becomes `site.checked(function)`, and any
        other callable a proxy that forwards its attributes.
        """
        return None

    def owns(self, kind: type) -> bool:
        """Whether this is a type of array, tracers included. Asked once for each type."""
        return False

    def is_tracer(self, kind: type) -> bool:
        """Whether arrays of this type have no values yet. A call that has one goes to `call_traced`."""
        return False

    def call_traced(
        self, site: Any, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Return `function(*args, **kwargs)`, and arrange whatever checks the framework allows."""
        site.skip("traced")
        return function(*args, **kwargs)

    def key_function(self, kind: type) -> Callable[[Any], Hashable]:
        """From an array to its shape, strides and dtype. It runs on every call, so nothing may be slow."""
        return lambda array: (array.shape, array.dtype)

    def form(self, array: Any) -> Form:
        """Raises Unchecked for an array that cannot be judged, such as a sparse or complex one."""
        raise NotImplementedError

    def prepare(self, arrays: Sequence[Any]) -> str | None:
        """Called in the caller's thread before a check. Raises NotNow if now is no time to copy.

        Returns the format, such as tf32, in which the framework's settings let float32 be computed.
        """
        return None

    def narrow_precision(
        self, allowed: str | None, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> str | None:
        """What `prepare` returned, or None where the kernel is seen to have no use for it."""
        return allowed

    def witness(self, inputs: Sequence[Any], limit: float) -> Witness | None:
        """None unless gpuemu itself runs the kernels. The witness may copy `limit` bytes."""
        return None

    def onlooker(self, inputs: Sequence[Any]) -> Onlooker | None:
        """None unless some of these are the framework's own float32 arrays, on a real GPU."""
        return None

    def launches(self, launched: LaunchListener) -> AbstractContextManager[object]:
        """A context in which this thread's launches on a real GPU are told of."""
        return nullcontext()

    def track(self, args: Sequence[Any], arrays: Sequence[Any], *, has_state: bool) -> Tracker | None:
        """None if no gradient can come. `has_state` says that the kernel may have weights beside its `arrays`."""
        return None

    def draws(self, arrays: Sequence[Any]) -> Draws | None:
        """Called in the caller's thread, before the kernel runs."""
        return None

    def snapshot(self, array: Any, selection: Selection) -> Fetch:
        """Start a private copy without waiting for the device. The array may be overwritten next."""
        raise NotImplementedError

    def is_weight(self, array: Any) -> bool:
        """Whether this is a model's parameter, which the kernel only reads. Large ones are lent."""
        return False

    def lend(self, array: Any) -> Loan:
        """For a weight, or a snapshot of one."""
        raise NotImplementedError

    def memory_of(self, array: Any) -> Hashable | None:
        """Equal for arrays that are views of the same memory. None where arrays cannot be written to."""
        return None

    def revision(self, array: Any) -> Hashable | None:
        """Differs after a write, where the framework keeps count. None for an array that cannot change."""
        return None

    def as_real(self, array: Any) -> Any:
        """A complex array as a view with a last axis of two, which `as_complex` undoes. None for any other."""
        return None

    def as_complex(self, pairs: Any) -> Any:
        raise NotImplementedError

    def as_called(self, twin: Function, arrays: Mapping[str, Any]) -> Function:
        """Called in the caller's thread. `twin` takes a mapping of dense arrays, and so does the result.

        It gives the twin whatever else the kernel could see: the strides of `arrays`, and the thread's
        modes. The result's attribute `sharing`, if it has one, names the arrays that share memory as they did.
        """
        return twin

    def expand(self, value: Any) -> tuple[Mapping[str, Any], Callable[[Mapping[str, Any]], Any]] | None:
        """For an object that holds arrays, such as a module: its parts by name, and how to build a stand-in.

        The core opens containers and plain Python objects itself, but not those of JAX, Keras or TensorFlow.
        """
        return None

    def weight_of(self, layer: Any, name: str) -> Any | None:
        """The array that a layer keeps under this name, if `getattr` would not give it."""
        return None

    def is_compiling(self) -> bool:
        """Whether another thread is compiling, so that more kernels are about to be found. It must not wait."""
        return False

    def drain(self) -> None:
        """Called by `gpuemu.flush()`: wait until every call that has been made is submitted."""

    def guarded(self, reference: Function) -> Function:
        """The reference, raising Unchecked where it would draw random numbers or change the program.

        After a call, the result's attribute `precision` may name a narrow format that the code asked for, and
        its `doubt` a reason why a correct kernel could differ, which makes a failure inconclusive. Its `is_strict`
        says that the framework promises the dtypes and NaNs of this run to a compiled one, and its `multiplies`,
        if False, that no step could be a matrix product.
        """
        return reference
