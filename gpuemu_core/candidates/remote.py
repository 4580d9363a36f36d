"""A stage in a process of its own, which the reference's values never enter."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import msgspec
import numpy as np

from gpuemu_core.adapters import adapter_for
from gpuemu_core.base import dtypes
from gpuemu_core.base.children import Ended
from gpuemu_core.base.errors import KernelFault, UsageError, one_line
from gpuemu_core.base.forks import Fork
from gpuemu_core.base.workers import COMPILER_POLL, LONGEST_COMPILE, is_compiling
from gpuemu_core.candidates.loading import failed_build, load
from gpuemu_core.candidates.requests import Request
from gpuemu_core.candidates.stage import LocalStage, Shown
from gpuemu_core.candidates.tasks import Settled, Task, Word
from gpuemu_core.infer.families import Sizes
from gpuemu_core.model.observation import Observation
from gpuemu_core.model.options import Options

# Each is forked before the problem is read. One is used until the candidate kills it.
_LIVES = 3
_GRACE = 1.25  # The emulator times its own launches, with a better message.
_LARGEST_FILE = 4 << 30
_STILL_WORKING = b""
_ARGUMENTS: dict[str, Any] = {
    "load": None,
    "build": dict[str, int],
    "show": Request,
    "again": None,
    "repeat": int,
}
T = TypeVar("T")


class _Reply(msgspec.Struct):
    answer: msgspec.Raw = msgspec.Raw()
    settled: tuple[Word, str, str] | None = None
    lacks_memory: str | None = None


class RemoteStage:
    """A call that ends the process raises KernelFault or MemoryError, and the next call has a new process."""

    rebuilds = True

    def __init__(self, task: Task, scratch: str) -> None:
        self._settings = task.settings
        self._forks = [Fork(functools.partial(_serve, task, scratch)) for _ in range(_LIVES)]
        self._lives, self._is_loaded = list(self._forks), False
        self.build_seconds = 0.0

    @property
    def peak(self) -> int:
        return max(each.peak for each in self._forks)

    def load(self) -> None:
        if not self._lives:
            raise Settled("broken", "crash", f"it ended its process {_LIVES} times")
        started, self._is_loaded = time.monotonic(), True
        try:
            self._ask("load", None, type(None))
        except (KernelFault, MemoryError) as error:
            raise Settled("broken", getattr(error, "kind", "memory"), f"as it is imported, {error}") from None
        finally:
            self.build_seconds += time.monotonic() - started

    def build(self, sizes: Sizes) -> Shown:
        return self._ask("build", sizes, Shown)

    def show(self, request: Request) -> Shown:
        return self._ask("show", request, Shown)

    def again(self) -> Observation:
        return self._ask("again", None, Observation)

    def repeat(self, calls: int) -> Observation:
        return self._ask("repeat", calls, Observation)

    def close(self) -> None:
        while self._lives:
            self._lives.pop().close()

    def _ask(self, action: str, argument: object, kind: type[T]) -> T:
        if not self._is_loaded:
            self.load()
        fork, seconds = self._lives[0], self._settings.timeout
        fork.send(_encode((action, argument)))
        try:
            while (message := fork.receive(seconds * _GRACE + 1, self._settings.memory)) == _STILL_WORKING:
                pass
            reply = msgspec.msgpack.decode(message, type=_Reply)
        except (Ended, MemoryError, msgspec.DecodeError) as error:
            self._lives.pop(0).close()
            self._is_loaded = False
            if isinstance(error, MemoryError):
                raise
            if isinstance(error, Ended) and error.status is None:
                raise KernelFault("timeout", f"it was still running after {seconds:g} s") from None
            raise KernelFault("crash", f"its process {error}") from None
        if reply.settled:
            raise Settled(*reply.settled)
        if reply.lacks_memory:
            raise MemoryError(reply.lacks_memory)
        return _decode(reply.answer, kind)


def _serve(task: Task, scratch: str, pipe: Connection) -> None:
    message = pipe.recv_bytes()
    move_into(scratch)
    clock, stage = _Clock(pipe), None
    while True:
        action, given = msgspec.msgpack.decode(message, type=tuple[str, msgspec.Raw])
        argument = _decode(given, _ARGUMENTS[action])
        del message, given
        try:
            with clock.watch():
                if stage is None:
                    stage, answer = (
                        LocalStage(
                            load(task), adapter_for("torch"), "emulated", options_of(task), clock.watch
                        ),
                        None,
                    )
                else:
                    answer = getattr(stage, action)(*[argument] * (argument is not None))
            reply = _Reply(msgspec.Raw(_encode(answer)))
        except MemoryError as error:
            reply = _Reply(msgspec.Raw(_encode(None)), lacks_memory=one_line(error))
        except (Settled, UsageError) as error:
            settled = error if isinstance(error, Settled) else failed_build(error)
            reply = _Reply(msgspec.Raw(_encode(None)), (settled.verdict, settled.cause, settled.reason))
        except Exception as error:  # noqa: BLE001 - ours, or of the candidate's doing: nobody can tell which
            reply = _Reply(
                msgspec.Raw(_encode(None)), ("unjudged", "error", f"gpuemu failed: {one_line(error)}")
            )
        clock.send(_encode(reply))
        message = pipe.recv_bytes()


def options_of(task: Task) -> Options:
    given = task.settings
    return Options(
        seed=given.seed,
        device="emulated",
        arch=given.arch,
        grad=given.grad,
        timeout=given.timeout,
        precision=given.precision,
    )


def move_into(scratch: str) -> None:
    os.chdir(scratch)
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (_LARGEST_FILE if hard < 0 else min(hard, _LARGEST_FILE), hard))
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


class _Clock:
    """Restarts the examiner's clock at each call of the candidate, and while it waits for a compiler."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._lock, self._since = pipe, threading.Lock(), time.monotonic()
        threading.Thread(target=self._excuse_compiling, name="gpuemu clock", daemon=True).start()

    def send(self, message: bytes) -> None:
        with self._lock:
            self._pipe.send_bytes(message)

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        self._since = time.monotonic()
        self.send(_STILL_WORKING)
        yield

    def _excuse_compiling(self) -> None:
        while True:
            time.sleep(COMPILER_POLL)
            if time.monotonic() - self._since < LONGEST_COMPILE and is_compiling():
                self.send(_STILL_WORKING)


def _encode(value: object) -> bytes:
    def plain(value: object) -> object:
        if isinstance(value, KernelFault):
            return value.kind, str(value), value.details
        if isinstance(value, np.ndarray):
            return value.dtype.name, value.shape, np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        return value.item() if isinstance(value, np.generic) else str(value)

    return msgspec.msgpack.encode(value, enc_hook=plain)


def _decode(data: msgspec.Raw, kind: type[T]) -> T:
    def rich(wanted: type, parts: Any) -> object:
        if wanted is KernelFault:
            return KernelFault(*parts)
        dtype, shape, content = parts
        return np.frombuffer(content, dtypes.to_numpy(dtype)).reshape(shape)

    return msgspec.msgpack.decode(data, type=kind, dec_hook=rich)
