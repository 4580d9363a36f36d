"""Hearing of the frames and instructions of the kernel's own code, at little cost to all other code."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol

from gpuemu_core.coverage.ownership import is_compiled, role_of


class Listener(Protocol):
    def started(self, frame: FrameType) -> bool: ...
    def stepped(self, frame: FrameType, offset: int) -> bool: ...
    def launched(self, frame: FrameType) -> None: ...
    def missed_some(self) -> None: ...
    def failed(self) -> None: ...


def watching(listener: Listener) -> contextlib.AbstractContextManager[object]:
    return _Monitor(listener) if sys.version_info >= (3, 12) else _Tracer(listener)


class _Tracer:
    """For Python 3.11, where all code is slow while a trace function is set.

    So it is unset for as long as an opaque frame runs. Only that frame's death can tell of its end.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._on_call = self._called  # one object, to know it again by
        self._other: Any = None  # a debugger's, or that of coverage.py. It is told of everything as before.
        self._is_active = self._is_paused = False

    def __enter__(self) -> None:
        self._other, self._is_active = sys.gettrace(), True
        sys.settrace(self._on_call)

    def __exit__(self, kind: object, *_: object) -> None:
        if self._is_paused and kind is None:
            self._listener.missed_some()
        if self._is_active and (self._is_paused or sys.gettrace() is self._on_call):
            sys.settrace(self._other)
        self._is_active = False

    def _called(self, frame: FrameType, event: str, argument: object) -> Any:
        theirs = self._tell_other(frame) if self._other else None
        try:
            role = role_of(frame)
            if role == "library":
                return theirs
            if role == "own":
                is_resumed = frame.f_trace_opcodes
                if is_resumed or self._listener.started(frame):
                    frame.f_trace_opcodes, frame.f_trace_lines = True, theirs is not None
                    return self._stepped if theirs is None else _Both(self._stepped, theirs)
            elif role == "launch":
                self._listener.launched(frame)
            elif role == "debugger" and not self._other:
                self._give_way(frame)
            elif is_compiled(frame.f_code) and self._other:
                _hide_from_dynamo(_Tracer._called, _Tracer._stepped, _Both.__call__)
            elif not self._other and frame.f_code is not _EXIT:
                return self._pause(frame)
        except Exception:  # noqa: BLE001
            self._listener.failed()
        return theirs

    def _stepped(self, frame: FrameType, event: str, argument: object) -> Any:
        try:
            if event == "opcode" and self._is_active and not self._listener.stepped(frame, frame.f_lasti):
                frame.f_trace_opcodes = False
        except Exception:  # noqa: BLE001
            self._listener.failed()
        return None  # It stays as it is.

    def _tell_other(self, frame: FrameType) -> Any:
        theirs = self._other(frame, "call", None)
        if sys.gettrace() is not self._on_call:  # coverage.py puts itself back, and a debugger may leave.
            self._other = sys.gettrace()
            sys.settrace(self._on_call)
        return theirs

    def _pause(self, frame: FrameType) -> _Pause:
        self._is_paused = True
        sys.settrace(None)
        return _Pause(self, frame.f_back)

    def resume(self, is_on_time: bool) -> None:
        if not self._is_active:
            return
        self._is_paused = False
        if not is_on_time:
            self._listener.missed_some()
        if sys.gettrace() is None:
            sys.settrace(self._on_call)

    def _give_way(self, frame: FrameType | None) -> None:
        """A breakpoint was reached, and pdb knows no events of instructions."""
        self._is_active = False
        self._listener.missed_some()
        sys.settrace(None)
        while frame := frame and frame.f_back:
            frame.f_trace_opcodes, frame.f_trace_lines = False, True


_EXIT = _Tracer.__exit__.__code__


class _Pause:
    """Stands as a frame's trace function, and dies with the frame. A traceback can make that late."""

    def __init__(self, tracer: _Tracer, caller: FrameType | None) -> None:
        self._tracer, self._thread = tracer, threading.get_ident()
        self._place = id(caller), caller and caller.f_lasti

    def __call__(self, *_: object) -> None:
        return None

    def __del__(self) -> None:
        if threading.get_ident() == self._thread:
            caller = sys._getframe().f_back
            self._tracer.resume((id(caller), caller and caller.f_lasti) == self._place)


class _Both:
    def __init__(self, ours: Callable[..., Any], theirs: Callable[..., Any]) -> None:
        self._ours, self._theirs = ours, theirs

    def __call__(self, frame: FrameType, event: str, argument: object) -> _Both:
        if event == "opcode":
            self._ours(frame, event, argument)
        else:
            self._theirs = self._theirs(frame, event, argument) or self._theirs
        return self


class _Monitor:
    """For later versions. A library's function is heard of once, and then runs at full speed."""

    _tool: int | None = None
    _lock = threading.Lock()  # One thread has the tool at a time.

    def __init__(self, listener: Listener) -> None:
        self._listener, self._thread = listener, threading.get_ident()
        self._monitoring: Any = sys.monitoring  # type: ignore[attr-defined]
        self._codes: list[CodeType] = []
        self._is_active = False

    def __enter__(self) -> None:
        self._is_active = self._take_tool() and self._lock.acquire(blocking=False)
        if self._is_active:
            self._register(self._started, self._stepped)

    def __exit__(self, *_: object) -> None:
        if self._is_active:
            self._register(None, None)
            for code in self._codes:
                self._monitoring.set_local_events(self._tool, code, 0)
            self._lock.release()

    def _take_tool(self) -> bool:
        """It is kept: turning the event on again would undo what was learnt of every function."""
        if _Monitor._tool is None:
            # Python names 0, 1, 2 and 5 for debuggers, coverage, profilers and optimisers.
            _Monitor._tool = next((tool for tool in (4, 3) if self._monitoring.get_tool(tool) is None), None)
            if _Monitor._tool is not None:
                self._monitoring.use_tool_id(_Monitor._tool, "gpuemu")
                self._monitoring.set_events(_Monitor._tool, self._monitoring.events.PY_START)
        return _Monitor._tool is not None

    def _register(self, started: object, stepped: object) -> None:
        self._monitoring.register_callback(self._tool, self._monitoring.events.PY_START, started)
        self._monitoring.register_callback(self._tool, self._monitoring.events.INSTRUCTION, stepped)

    def _started(self, code: CodeType, offset: int) -> object:
        frame = sys._getframe(1)
        try:
            role = role_of(frame)
            if role not in ("own", "launch"):
                if is_compiled(code):
                    _hide_from_dynamo(_Monitor._started, _Monitor._stepped)
                return self._monitoring.DISABLE
            if threading.get_ident() != self._thread:
                return None
            if role == "launch":
                self._listener.launched(frame)
            elif self._listener.started(frame):
                self._codes.append(code)
                self._monitoring.set_local_events(self._tool, code, self._monitoring.events.INSTRUCTION)
        except Exception:  # noqa: BLE001
            self._listener.failed()
        return None

    def _stepped(self, code: CodeType, offset: int) -> None:
        try:
            if threading.get_ident() == self._thread and not self._listener.stepped(sys._getframe(1), offset):
                self._monitoring.set_local_events(self._tool, code, 0)
        except Exception:  # noqa: BLE001
            self._listener.failed()


def _hide_from_dynamo(*callbacks: Callable[..., Any]) -> None:
    """Inside a compiled function it would try to compile these too."""
    dynamo = sys.modules["torch"]._C._dynamo.eval_frame
    skipped = dynamo._FrameExecStrategy(dynamo._FrameAction.SKIP, dynamo._FrameAction.SKIP)
    for callback in callbacks:
        dynamo.set_code_exec_strategy(callback.__code__, skipped)
