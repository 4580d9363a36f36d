"""The exceptions that cross package boundaries."""

from __future__ import annotations

import contextlib
import difflib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from gpuemu_core.base.text import inert_lines

Kind = Literal[
    "mismatch",
    "non_finite",
    "shape",
    "dtype",
    "unwritten",
    "out_of_bounds",
    "uninitialised_read",
    "race",
    "input_mutated",
    "alias",
    "gradient",
    "nondeterministic",
    "invariant",
    "crash",
    "timeout",
]

# Part of the message for a kernel that is checked live but cannot be fuzzed, which is no error in a whole project.
NO_SCHEMA = "no schema to fuzz from"

_NEED_LINUX = {"triton": "Triton", "cuda": "CUDA C++", "lint": "lint"}  # by extra

EXIT_PASSED = 0
EXIT_FAULT = 1
EXIT_USAGE = 2
EXIT_UNJUDGED = 3
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141  # as a shell reports SIGPIPE


class UsageError(ValueError):
    """Bad input. The command line prints the message as one line and exits 2."""


class BrokenReference(UsageError):
    """The reference raised, or returned something that its schema does not describe."""


class BuildError(UsageError):
    """A kernel's source does not compile, or its compiler is missing. That is so whichever case finds out."""


class Undefined(ValueError):
    """Raised by a built-in reference for inputs on which conventions differ. The case is not judged."""


class Unsupported(NotImplementedError):
    """The emulator cannot run this code. It says nothing about the kernel, so the case is not judged."""


class KernelFault(RuntimeError):
    """A defect seen while a kernel ran.

    `details` is JSON data: `kernel`, `file`, `line`, `program`, `argument` and `offset` where known.
    """

    def __init__(self, kind: Kind, message: str, details: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.details = dict(details or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kind, str(self), self.details)


class ValidationError(AssertionError):
    """A kernel was judged and did not pass. `verdict` holds the evidence, where there is one."""

    def __init__(self, message: str, verdict: Any = None) -> None:
        super().__init__(inert_lines(message))  # A test runner prints it into a CI log.
        self.verdict = verdict

    @property
    def kind(self) -> Kind | None:
        return getattr(self.verdict, "kind", None)


def unknown(what: str, given: object, valid: Iterable[str]) -> UsageError:
    """An error for a mistyped name, with the nearest valid spelling."""
    names = sorted(set(valid))
    lowered = {name.lower(): name for name in names}
    near = difflib.get_close_matches(str(given).lower(), lowered, n=1, cutoff=0.5)
    if near:
        return UsageError(f"unknown {what} {given!r}; did you mean {lowered[near[0]]!r}?")
    listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
    return UsageError(f"unknown {what} {given!r}" + (f"; choose from {listed}" if names else ""))


@contextlib.contextmanager
def located(where: object) -> Iterator[None]:
    """Puts a file, a key or the like before the message of a `UsageError`."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{where}: {error}" if where else str(error)) from None


def can_emulate_here() -> bool:
    return sys.platform == "linux"


def missing_extra(need: str, extra: str) -> UsageError:
    """An error for an optional dependency that is not installed."""
    if extra in _NEED_LINUX and not can_emulate_here():
        return UsageError(
            f"{_NEED_LINUX[extra]} works only on Linux, and this is {sys.platform}; use a container"
        )
    return UsageError(f"{need} is not installed; in a gpuemu checkout, run: pip install '.[{extra}]'")


def one_line(error: BaseException) -> str:
    """An exception as `Type: message` on one line."""
    text = " ".join(str(error).split())
    text = text if len(text) <= 400 else f"{text[:150]} ... {text[-245:]}"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
