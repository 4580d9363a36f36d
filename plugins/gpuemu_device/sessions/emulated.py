"""The session in which "cuda" works without a GPU."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
from torch.utils.data._utils.pin_memory import _pin_memory_loop

from gpuemu_core.sdk.basics import KernelFault, UsageError, one_line
from gpuemu_core.sdk.kernels import SessionRequest, caught_by_name
from gpuemu_core.sdk.traces import Tensor
from gpuemu_device.archs import find_arch
from gpuemu_device.buffers import Buffer
from gpuemu_device.patches import PatchSet, around
from gpuemu_device.recording import Recording, Seat, emulating, this_thread
from gpuemu_device.sessions.opening import opened
from gpuemu_device.streams import clocks
from gpuemu_device.torch_cuda import (
    assert_close,
    backward_streams,
    coverage,
    cuda_api,
    default_device,
    definedness,
    exactness,
    graphs,
    native_classes,
    ordering,
    overrides,
    placement,
    streams,
    traced,
    unknowns,
    waits,
)
from gpuemu_device.torch_cuda.modes import Unwatched
from gpuemu_device.torch_cuda.storage import (
    allocation_of,
    has_memory,
    known,
    on_device,
    place,
    unobserved,
    view_of,
)

_PARTS = (
    native_classes,
    assert_close,
    backward_streams,
    cuda_api,
    default_device,
    exactness,
    graphs,
    overrides,
    placement,
    waits,
)


def _following(work: Callable[..., Any], session: Recording | None = None) -> Callable[..., Any]:
    """`work`, for another thread to do in `session`, or else in whichever this one shares at the time."""
    parent = this_thread.seat

    def follow(*args: Any, **kwargs: Any) -> Any:
        own, this_thread.seat = this_thread.seat, Seat(session, parent)
        try:
            with placement.emulated_torch():
                return work(*args, **kwargs)
        finally:
            this_thread.seat = own

    return follow


def _is_sharing() -> bool:
    return bool(emulating() and this_thread.seat.shared())


def _start_thread(original: Callable[[Any], None], thread: Any) -> None:
    """A new thread follows its parent from session to session, since it may outlive the call that made it."""
    # A DataLoader's thread needs the device even in a block, which is otherwise for one thread.
    pins_batches = getattr(thread, "_target", None) is _pin_memory_loop
    block = emulating() if pins_batches and not _is_sharing() else None
    work = _following(thread.run, block)

    def run() -> None:
        del thread.run
        work()

    # gpuemu's own threads judge, and what they do is no part of any kernel.
    if block or (_is_sharing() and not thread.name.startswith("gpuemu")):
        thread.run = run
    original(thread)


def _submit(original: Callable[..., Any], pool: Any, work: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A pool's threads may be older than the session."""
    return original(pool, _following(work) if _is_sharing() else work, *args, **kwargs)


_PATCHES = PatchSet(
    [
        around(threading.Thread, "start", _start_thread),
        around(ThreadPoolExecutor, "submit", _submit),
        *(patch for part in _PARTS for patch in part.patches()),
    ],
    may_linger=True,
)


class EmulatedSession(Recording):
    def run_op(self, call: Any, cuda: bool, run: Callable[[], Any]) -> Any:
        if self.trace:
            run = functools.partial(traced.run_op, self, call, run)
        return ordering.run_op(self, call, cuda, run)

    def to_device(self, tensor: Any) -> Any:
        with unobserved():
            if not (has_memory(tensor) and tensor.is_cpu):
                raise UsageError("only a dense CPU tensor can be put on the emulated device")
            place(tensor)
            allocation = allocation_of(tensor)
            allocation.buffer = Buffer(allocation.buffer.address, allocation.buffer.nbytes)
            allocation.rounded = None
            ordering.handed_in(self, tensor)
        return tensor

    def check_written(self, tensor: Any) -> None:
        with unobserved():
            ordering.handed_back(self, tensor)
            definedness.require_defined(self, tensor)
            if self.request.exact:
                self.results.append(known(tensor))

    def collecting(self, tensor: Any) -> AbstractContextManager[object]:
        with unobserved():
            if not (definedness.is_plain_result(self, tensor) and ordering.has_one_stream(self)):
                return nullcontext()
        self.timeline.drain(clocks.DEFAULT_STREAM)  # all that the copy would do besides copying
        return Unwatched()

    def check_covered(self, tensor: Any) -> None:
        with unobserved():
            ordering.handed_back(self, tensor)
            coverage.require_covered(self, tensor)

    def check_read(self, name: str, tensor: Any) -> None:
        with unobserved():
            coverage.require_read(self, name, tensor)

    def unknown(self, tensor: Any) -> np.ndarray:
        with unobserved():
            mask = unknowns.mask_of(tensor)
            if mask is None:
                return np.zeros(tensor.shape, bool)
            view_of(tensor).mark_written()
            return mask

    def traced(self, name: str, tensor: Any) -> Tensor | None:
        with unobserved():
            return view_of(tensor).traced(name) if on_device(tensor) and has_memory(tensor) else None

    def exact_values(self, tensor: Any) -> np.ndarray | None:
        with unobserved():
            if (
                self.unseen
                or self.request.sample
                or not (self.request.exact and on_device(tensor))
                or tensor.is_complex()
            ):
                return None
            return view_of(tensor).exact_values()


@contextmanager
def _own_streams(session: Recording) -> Iterator[None]:
    """A session that shares no device with the one around it starts on the default stream, and ends idle."""
    if session.outer and session.outer.timeline is session.timeline:
        yield
        return
    outer, steer, clocks.current.steer = clocks.current.stream, clocks.current.steer, None
    streams.make_current(clocks.DEFAULT_STREAM)
    try:
        yield
    except BaseException:
        session.timeline.loans.forgive()
        raise
    finally:
        backward_streams.note_switch(outer)
        clocks.current.stream, clocks.current.steer = outer, steer
    # Only a block has no verdict or summary to take what is on record.
    with nullcontext() if session.request.spans == "block" else suppress(KernelFault):
        session.timeline.finish()


@contextmanager
def emulated_session(request: SessionRequest) -> Iterator[EmulatedSession]:
    session = EmulatedSession(request, find_arch(request.arch))
    with (
        default_device.default_device_restored(),
        _PATCHES,
        opened(session),
        placement.emulated_torch(),
        _own_streams(session),
    ):
        yield session
    for error in session.raised if request.spans == "block" else ():
        if not caught_by_name(error):
            # A finding's text has offsets, which may be a live tensor's indices.
            what = _placed(error) if isinstance(error, KernelFault) else one_line(error)
            session.warn(f"the code in this block went on after {what}")


def _placed(fault: KernelFault) -> str:
    details = fault.details
    place = (
        f" in {details.get('kernel')} at {details.get('file')}:{details['line']}" if "line" in details else ""
    )
    return f"KernelFault: {fault.kind}{place}"
