"""What saving a failed live call, and making it again, needs from a framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from gpuemu_core.base.errors import UsageError
from gpuemu_core.model.saved import (
    Call,
    Compiled,
    Constant,
    Graph,
    Input,
    Launch,
    Named,
    Program,
    Value,
    View,
)
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.plugin.live import Function

Own = Constant | Graph | Compiled | Launch | Program | View


class Unsaved(Exception):
    """The call cannot be saved in this way. The message says why, and holds none of its values."""


class Describes(Protocol):
    keeps_values: bool  # Snapshots are on.

    def describe(self, value: Any, path: str = "") -> Value:
        """Arrays among it become inputs that are named after `path`."""

    def name_of(self, value: Any) -> Named | None: ...


class Inputs(Protocol):
    """The arrays that a trace may use."""

    given: Sequence[Any]  # those of the call
    private: Sequence[Any]  # those of them that hold generated values. No other may be written to.

    is_reference: bool  # It is written for the CPU, and may make arrays without saying where.

    def index_of(self, array: Any) -> int:
        """Any other array that the code reaches becomes an input too."""


class Saver:
    """Offered through the `gpuemu_savers` hook. Override what the framework has."""

    can_trace = False
    has_twin_check = False  # Its compiled code is judged by `twin_check`, and refuses no index.

    def described(self, value: Any, describer: Describes, path: str) -> Value:
        """One of the framework's own values as data, or None to decline."""
        return None

    def state_of(self, value: Any) -> Mapping[str, Any] | None:
        """Those of an object's attributes that `initialise` does not give it, or None for all."""
        return None

    def initialise(self, value: Any) -> None:
        """Called on a bare object before it gets its attributes."""

    def admits(self, value: Any) -> bool:
        """Whether a record may name this part of a library. It must touch no file and start no program."""
        return False

    def built(self, value: Own, build: Callable[[Value], Any], device: str) -> Any:
        """Raises UsageError for anything that is not on the framework's list."""
        raise UsageError(f"{value.framework} has no saved {type(value).__name__.lower()}s")

    def as_weight(self, array: Any) -> Any:
        return array

    def running(self, mode: str | None, device: str) -> AbstractContextManager[object]:
        """In a process of gpuemu's own, the settings under which a kernel ran. `mode` is as in `Saved`."""
        return nullcontext()

    def aside(self, device: str, arrays: Sequence[Any]) -> AbstractContextManager[object]:
        """The context in which the worker thread may use the device of the program's arrays."""
        return nullcontext()

    def trace(self, run: Callable[[], Any], inputs: Inputs, mode: str | None) -> Call:
        """The operators that `run` calls, as a graph. It runs in the user's process, and must change nothing."""
        raise NotImplementedError

    def twin_check(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], observer: Any, request: Any
    ) -> Any:
        """The `Check` of a call of compiled code against its own source."""
        raise NotImplementedError

    def labelled_values(self, function: Function, args: Sequence[Any]) -> dict[str, Any]:
        """The array that each labelled node gives, of a graph that `built` made."""
        return {}

    def judged_launch(
        self, launch: Any, args: Sequence[Any], kwargs: Mapping[str, Any], request: Any
    ) -> Verdict:
        """Make a launch that `built` gave, and judge it as a live one with this `Request` is judged."""
        raise NotImplementedError

    def source(self, value: Own, spell: Callable[[Value], str], define: Callable[[str], str]) -> str:
        """A Python expression for a test. `define` takes an import or a statement that it needs.

        It replaces `NAME` in a definition, and returns what it has put there.
        """
        raise UsageError(f"no test can be written for {value.framework}'s {type(value).__name__.lower()}s")

    def array_source(self, values: str, given: Input, device: str, define: Callable[[str], str]) -> str:
        """An expression that makes an input from the numpy array that `values` spells."""
        define("import ml_dtypes  # noqa: F401" * ("float8" in given.dtype or given.dtype == "bfloat16"))
        return f"{values}.astype({given.dtype!r})"

    def backward_source(self, call: str) -> str:
        """Statements that make the call, and send gradients back to `arrays`."""
        raise UsageError("no test can be written for this framework's gradients")

    def mode_source(self, mode: str | None, device: str) -> str | None:
        """The context that `running` enters, if a test needs one."""
        return None
