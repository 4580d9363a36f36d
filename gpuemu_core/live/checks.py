"""What the two kinds of check, against an op and against a plain function, have in common."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.infer.calls import BUFFERS
from gpuemu_core.live import frameworks
from gpuemu_core.live.worker import WORKER
from gpuemu_core.model.op import Op
from gpuemu_core.model.parameters import parameters_of
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.plugin.live import Fetch, Form, Function, LiveAdapter, Selection, Unchecked

# The oracle holds a dozen float64 copies of what it judges.
MOST_ELEMENTS = 2**23
TOO_LARGE, QUEUE_FULL = "too large", "queue full"
_BOOKKEEPING_BYTES = 16 << 10

_Parameter = inspect.Parameter
_ANYTHING = [_Parameter("args", _Parameter.VAR_POSITIONAL), _Parameter("kwargs", _Parameter.VAR_KEYWORD)]
RECEIVERS = ("self", "cls", "ctx")
# Parameters that change how a kernel runs, not what it computes.
_TUNING = re.compile(r"(?i).*(block|tile|warp|stage|chunk|split|stream|workspace|inplace|in_place|unroll).*")


class Retry(Unchecked):
    """This call was lost, but the next of its class may be checked."""


class Misfit(Unchecked):
    """The arguments are not what the op describes."""

    def __init__(self, detail: str) -> None:
        super().__init__("arguments do not fit the op")
        self.detail = detail


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    op: Op | None = None
    framework: str = "numpy"
    inputs: Mapping[str, Any] = field(default_factory=dict)  # as they were judged
    outputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    example: str | None = None  # the whole call as a signature, if its op was inferred from it
    # Of a call that is judged piece by piece: each is counted, logged and stored under its own name.
    parts: Sequence[tuple[str, Finding, Check]] = ()


class Check(Protocol):
    """One call. Making it copies the inputs, `finish` copies the outputs, and the worker calls `judge`."""

    @property
    def forms(self) -> Mapping[str, Form]: ...

    @property
    def scalars(self) -> Mapping[str, Any]: ...

    def finish(self, result: Any, current: Callable[[Any], Any]) -> None:
        """`current` gives an argument as it is now: inside a compiled graph, that is another tensor."""

    def judge(self) -> Finding: ...


class Copier:
    """Copies one call's arrays, and holds their room in the queue."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.held = self.wanted = 0

    def reserve(self, nbytes: int) -> None:
        nbytes += 0 if self.held else _BOOKKEEPING_BYTES
        if self.held + nbytes > self.limit:
            raise Unchecked(TOO_LARGE)
        self.wanted = self.held + nbytes
        if not WORKER.reserve(nbytes, self.limit):
            raise Retry(QUEUE_FULL)
        self.held += nbytes

    def copy(self, arrays: Mapping[str, tuple[Any, Selection]]) -> dict[str, Fetch]:
        """Python numbers are taken too."""
        owned = {name: _owned(array) for name, (array, _) in arrays.items()}
        forms = {name: adapter.form(array) for name, (array, adapter) in owned.items()}
        counts = {name: elements(form.shape, arrays[name][1]) for name, form in forms.items()}
        self.reserve(sum(counts[name] * dtypes.to_numpy(form.dtype).itemsize for name, form in forms.items()))
        return {name: adapter.snapshot(array, arrays[name][1]) for name, (array, adapter) in owned.items()}

    def release(self) -> None:
        WORKER.release(self.held)
        self.held = 0


@dataclass(frozen=True)
class Entry:
    """How a kernel is called."""

    signature: inspect.Signature  # without the receiver
    takes_receiver: bool  # as its first argument
    receiver: Any  # of a module or a bound method

    @classmethod
    def of(cls, kernel: Any) -> Entry:
        function = getattr(kernel, entry_point(kernel)) if isinstance(kernel, type) else kernel
        parameters = parameters_of(function)
        parameters = _ANYTHING if parameters is None else parameters
        takes_receiver = bool(parameters) and parameters[0].name in RECEIVERS
        receiver = function.__self__ if inspect.ismethod(function) else None
        if not inspect.isroutine(function) and hasattr(function, "__dict__"):
            receiver = function
        return cls(inspect.Signature(parameters[takes_receiver:]), takes_receiver, receiver)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, inspect.BoundArguments]:
        receiver = args[0] if self.takes_receiver and args else self.receiver
        try:
            bound = self.signature.bind(*args[self.takes_receiver :], **kwargs)
        except TypeError as error:
            raise Misfit(str(error)) from None
        bound.apply_defaults()
        return receiver, bound

    def unexplained(self, arguments: Mapping[str, Any]) -> list[str]:
        """Of arguments that the reference never sees, those that may well change the answer."""
        defaults = {name: parameter.default for name, parameter in self.signature.parameters.items()}
        return [
            name
            for name, value in arguments.items()
            if not (is_incidental(name) or value is None)
            and not _is_default(value, defaults.get(name, _Parameter.empty))
        ]


def is_incidental(parameter: str) -> bool:
    return (
        bool(_TUNING.fullmatch(parameter))
        or (parameter.isupper() and len(parameter) > 1)
        or parameter in BUFFERS
    )


def entry_point(kind: type) -> str:
    return next((name for name in ("forward", "call") if callable(getattr(kind, name, None))), "__call__")


def is_array(value: Any) -> bool:
    return frameworks.owner(type(value)) is not None


def form_of(array: Any) -> Form:
    array, adapter = _owned(array)
    return adapter.form(array)


def elements(shape: Sequence[int], selection: Selection | None = None) -> int:
    chosen = selection or {}
    return math.prod(len(chosen[axis]) if axis in chosen else size for axis, size in enumerate(shape))


def bytes_of(form: Form) -> int:
    return elements(form.shape) * dtypes.to_numpy(form.dtype).itemsize


def framework_of(values: Iterable[Any]) -> LiveAdapter:
    owners = (frameworks.owner(type(value)) for value in values)
    return (
        next((owner for owner in owners if owner not in (None, frameworks.NUMPY)), None) or frameworks.NUMPY
    )


def cancellable(reference: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        WORKER.stop_if_closed()
        return reference(*args, **kwargs)

    call.__wrapped__ = reference  # type: ignore[attr-defined]
    return call


def doubt_of(guarded: object) -> Callable[[], str | None]:
    """See `LiveAdapter.guarded`."""
    return lambda: getattr(guarded, "doubt", None)


def multiplies(guarded: object) -> Callable[[], bool]:
    """See `LiveAdapter.guarded`."""
    return lambda: getattr(guarded, "multiplies", True)


def with_number_dtype(value: Any, forms: Mapping[str, Form]) -> Any:
    """A Python float that a kernel returns is no more exact than the arrays that it came from."""
    floats = [form.dtype for form in forms.values() if dtypes.is_differentiable(form.dtype)]
    if type(value) is float and floats:
        return dtypes.round_to(np.array(value), max(floats, key=dtypes.unit))
    return value


def _owned(value: Any) -> tuple[Any, LiveAdapter]:
    if (adapter := frameworks.owner(type(value))) is not None:
        return value, adapter
    if isinstance(value, int | float | np.generic):
        return np.asarray(value), frameworks.NUMPY
    raise Misfit(f"a {type(value).__name__} stands where an array should")


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, int | float | str) and bool(value == default))
