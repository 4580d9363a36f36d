"""Recording one call: each frame of the kernel's own code, and each Triton kernel that it launches."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import FrameType, FunctionType
from typing import Any

from gpuemu_core.coverage import constants, objects
from gpuemu_core.coverage.findings import Findings
from gpuemu_core.coverage.following import Follower, lasting
from gpuemu_core.coverage.launches import record_launch
from gpuemu_core.coverage.objects import Value
from gpuemu_core.coverage.outline import Outline, outline_of
from gpuemu_core.coverage.ownership import memoised_source, role_of, triton_source
from gpuemu_core.coverage.reading import Reader
from gpuemu_core.coverage.scope import parameters_of
from gpuemu_core.coverage.tracing import watching
from gpuemu_core.model.coverage import OUTCOMES, Coverage

# These bound the cost of a kernel that loops in Python.
MOST_INSTRUCTIONS = 5000  # of each function in one call
_MOST_LAUNCHES = 256

_log = logging.getLogger("gpuemu.coverage")


class Recorder:
    def __init__(self) -> None:
        self._findings = Findings()
        self._followers: list[Follower] = []
        self._running: dict[int, Follower] = {}  # by the id of the frame: holding that would hold its arrays
        self._left: dict[Outline, int] = {}
        self._launches = 0
        self._root = 0
        self._has_gaps = False

    def call(self, function: Callable[..., Any], /, *positional: Any, **keywords: Any) -> Any:
        self._root = id(sys._getframe())
        try:
            self._read_entry(function, positional, keywords)
        except Exception:  # noqa: BLE001
            self.failed()
        with watching(self):
            return function(*positional, **keywords)

    def coverage(self) -> Coverage:
        findings = self._findings
        try:
            numbers = (*findings.constants, *constants.remaining(findings))
        except Exception:  # noqa: BLE001
            self.failed()
            numbers = ()
        visits = list(findings.visits)
        if self._has_gaps:
            visits = [replace(each, excused=frozenset(OUTCOMES["branch"])) for each in visits]
        for each in self._followers:
            visits += each.layout.visits(
                tuple(each.path), self._left[each.outline] > 0 and not self._has_gaps
            )
        return Coverage.merged([Coverage(tuple(visits), findings.conditions(), numbers)])

    def started(self, frame: FrameType) -> bool:
        """Whether to be told of each instruction of this frame, which is the kernel's own."""
        self._running.pop(id(frame), None)
        outline = outline_of(frame.f_code)
        if outline is None or self._left.setdefault(outline, MOST_INSTRUCTIONS) <= 0:
            return False
        is_recorded, caller, at = self._caller_of(frame)
        if not is_recorded or _is_memoised(frame):
            return False
        follower = Follower(outline, frame, self._findings)
        if caller and at and (call := caller.call_at(at, frame.f_code.co_name)):
            caller.called, follower.is_awaited = (call, follower), True
            given = caller.arguments(at, call, parameters_of(frame.f_code))
            follower.bound |= {name: lasting(value) for name, value in given.items()}
        self._running[id(frame)] = follower
        self._followers += [follower] * bool(outline.branches)
        self._left[outline] -= 1
        return follower.needs_steps

    def stepped(self, frame: FrameType, offset: int) -> bool:
        """An instruction is about to run. Returns whether to go on with this code."""
        if (follower := self._running.get(id(frame))) is None:
            return True
        follower.path.append(offset)
        statement = follower.layout.statements.get(offset, follower.statement)
        if statement is not follower.statement:
            follower.statement = statement
            if statement is not None:
                follower.enter(statement, frame)
        left = self._left[follower.outline] = self._left[follower.outline] - 1
        return left > 0

    def launched(self, frame: FrameType) -> None:
        variables = frame.f_locals
        kernel = variables.get("self")
        is_direct = frame.f_code.co_name != "run"
        kernel = kernel.src.fn if is_direct else kernel  # type: ignore[union-attr]
        function = triton_source(kernel)
        self._launches += 1
        if function is None or variables.get("warmup"):
            return
        if self._launches > _MOST_LAUNCHES:
            return self.missed_some()
        is_recorded, caller, at = self._caller_of(frame)
        if not is_recorded and caller:  # A library that keeps compiled kernels launches them either way.
            is_recorded, caller = True, None
        names = parameters_of(function.__code__)

        def formulas() -> Mapping[str, Value]:
            call = caller.call_at(at, None) if caller and at else None
            return caller.arguments(at, call, names) if caller and at and call else {}

        if is_recorded:
            positional = variables.get("args") or variables.get("arguments", ())
            given = dict(zip(names, positional, strict=False)) | variables.get("kwargs", {})
            record_launch(function, kernel, given, formulas, self._findings)

    def missed_some(self) -> None:
        self._has_gaps = True

    def failed(self) -> None:
        """A fault of the recording must not reach the kernel."""
        _log.debug("part of a call was not recorded", exc_info=True)
        self.missed_some()

    def _caller_of(self, frame: FrameType) -> tuple[bool, Follower | None, FrameType | None]:
        """Whether the frame is recorded, and the nearest followed frame above it."""
        at = frame.f_back
        while at is not None and id(at) != self._root:
            role = role_of(at)
            if role == "opaque":
                return False, None, None
            if role == "own":
                follower = self._running.get(id(at))
                if follower and follower.outline.code is at.f_code:
                    return not (follower.statement and follower.statement.is_muted), follower, at
                if _is_memoised(at):
                    return False, None, None
            at = at.f_back
        return at is not None, None, None  # Another thread has no root.

    def _read_entry(self, kernel: Any, positional: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        while type(kernel) is functools.partial:
            kernel, positional, keywords = (
                kernel.func,
                (*kernel.args, *positional),
                kernel.keywords | dict(keywords),
            )
        function: FunctionType | None = memoised_source(kernel)
        if function and (outline := outline_of(function.__code__)):
            given = dict(zip(parameters_of(outline.code), positional, strict=False)) | dict(keywords)
            line = outline.function.lineno
            arguments = {name: objects.wrapped(value, f"{line}@{name}") for name, value in given.items()}
            Reader(outline, function.__globals__, self._findings).given(function, arguments).read()


def _is_memoised(frame: FrameType) -> bool:
    """`lru_cache` is written in C, and leaves no frame to tell by."""
    code = frame.f_code
    if (outline := outline_of(code)) and outline.is_memoised:
        return True
    named = frame.f_globals.get(code.co_name)
    is_itself = type(named) is FunctionType and named.__code__ is code
    return not is_itself and getattr(memoised_source(named), "__code__", None) is code
