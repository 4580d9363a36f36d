"""Puts torch's ops and copies on their streams, and checks the host's use of what they touch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gpuemu_device.recording import Recording, here
from gpuemu_device.streams.clocks import DEFAULT_STREAM, Locator, Stream, Work, current_stream
from gpuemu_device.streams.footprints import Touch
from gpuemu_device.streams.graphs import Capture
from gpuemu_device.streams.races import Access
from gpuemu_device.torch_cuda import frozen, touches, waits
from gpuemu_device.torch_cuda.aten import ALLOCATORS, Call, Effect
from gpuemu_device.torch_cuda.storage import (
    Allocation,
    known,
    on_device,
    pin_in_place,
    storage_of,
    view_of,
)
from gpuemu_device.torch_cuda.tracking import destination

_NAMES = {"_local_scalar_dense": "item", "_to_copy": "copy"}
_NOT_PLAIN = waits.MAY_WAIT | touches.SELECTING | ALLOCATORS


def run_op(session: Recording, call: Call, cuda: bool, run: Callable[[], Any]) -> Any:
    timeline = session.timeline
    is_plain = cuda and call.effect is not Effect.COPY and call.operator.name not in _NOT_PLAIN
    if not is_plain or timeline.is_shared or timeline.captures or current_stream() != DEFAULT_STREAM:
        return _run_on_stream(session, call, cuda, run)
    result = run()
    with timeline.lock:
        work = timeline.clocks.issue(_name(call), here(), DEFAULT_STREAM)
        timeline.backlog.add(work, touches.notes_on(call, result), touches.read_note)
    return result


def has_one_stream(session: Recording) -> bool:
    """Whether the host can wait for the default stream with nothing to report or refuse."""
    timeline = session.timeline
    is_busy = timeline.is_shared or timeline.captures or waits.debug_mode()
    return not is_busy and current_stream() == DEFAULT_STREAM


def _run_on_stream(session: Recording, call: Call, cuda: bool, run: Callable[[], Any]) -> Any:
    named = _named_device(call)
    is_copy = call.effect is Effect.COPY
    if not ((cuda or named) if is_copy or named is None else named) and not (cuda and call.read):
        _on_host(session, call)
        return run()
    stream, timeline = current_stream(), session.timeline
    downloads = is_copy and (not on_device(call.mutated[0]) if call.mutated else named is False)
    crosses = downloads or (is_copy and not on_device(call.read[0]))
    blocks = _copy_blocks(session, stream, call, downloads) if crosses else _op_blocks(session, stream, call)
    if blocks and not (crosses and _is_non_blocking(call)):  # then it is the driver that waits, not torch
        waits.announce(session, stream)
    capture, locate = timeline.capture_of(stream), here()
    node_of = None if call.operator.name in ALLOCATORS else capture
    result = frozen.rehearse(session, node_of, call, cuda) if node_of else run()
    made = call.written(result)[len(call.mutated) :]
    if downloads and made and _is_non_blocking(call):
        pin_in_place(made[0])
    if capture is not None:
        frozen.keep(capture, made)
        if node_of:
            _capture(node_of, stream, locate, call, cuda, made)
        return result
    if timeline.is_shared:
        for allocation in filter(None, map(known, made)):
            with timeline.lock:
                timeline.recycling.allocated(allocation, stream, allocation.buffer.nbytes)
    _issue_op(session, call, made, locate, stream, lasting=crosses and not blocks)
    if blocks:
        timeline.drain(stream)
    return result


def issue(session: Recording, name: str, locate: Locator, stream: Stream, accesses: Sequence[Access]) -> Work:
    timeline = session.timeline
    work, race = timeline.issue(name, locate, stream, accesses)
    for owner in (each.owner for each in accesses) if timeline.is_shared else ():
        if isinstance(owner, Allocation) and owner.on_device and (storage := owner.storage()) is not None:
            with timeline.lock:
                timeline.recycling.used(owner, storage, owner.buffer.nbytes)
    if race:
        raise session.found(race)
    return work


def handed_in(session: Recording, tensor: Any) -> None:
    """In a model, the op that makes a kernel's input has only been queued when the kernel is called."""
    if access := touches.whole(tensor, Touch.WRITE):
        session.timeline.has_late_inputs = True
        issue(session, "the op that makes the input", lambda: None, current_stream(), [access])


def handed_back(session: Recording, tensor: Any) -> None:
    """The caller goes on with a result at once: on its stream, or on the host."""
    access, stream = touches.whole(tensor, Touch.READ), current_stream() if on_device(tensor) else None
    if access:
        _check(session, "the caller", lambda: None, stream, access._replace(label="the result"))


def uploaded(session: Recording, tensor: Any) -> None:
    """The tensor was made from the host's data."""
    if tensor.numel():
        waits.require_pinned(session, stream := current_stream())
        waits.announce(session, stream)
        if session.timeline.is_shared and (allocation := known(tensor)):
            session.timeline.recycling.allocated(allocation, stream, allocation.buffer.nbytes)
        if access := touches.whole(tensor, Touch.WRITE):
            issue(session, "torch's tensor", here(), stream, [access])
        session.timeline.drain(stream)


def read_by_host(session: Recording, name: str, tensor: Any) -> None:
    if tensor.numel() and (access := touches.whole(tensor, Touch.READ)):
        stream = current_stream() if on_device(tensor) else None
        if stream is not None:
            waits.require_pinned(session, stream)
            waits.announce(session, stream)
        _check(session, name.strip("_"), here(), stream, access)
        if stream is not None:
            session.timeline.drain(stream)


def lent_to_numpy(session: Recording, tensor: Any, array: Any) -> None:
    if waits.is_pinned(tensor) and (access := touches.whole(tensor, Touch.READ)):
        with session.timeline.lock:
            session.timeline.loans.lend(array, access, here(), session.found)


def _named_device(call: Call) -> bool | None:
    """True for "cuda". Native code names a device with its index."""
    device = call.kwargs.get("device")
    if isinstance(device, torch.device) and (device.type == "cuda" or device.index == 0):
        return bool(device.type == "cuda")
    return destination.named


def _name(call: Call) -> str:
    return f"torch's {_NAMES.get(call.operator.name, call.operator.name)}"


def _is_non_blocking(call: Call) -> bool:
    return bool(call.named.get("non_blocking"))


def _copy_blocks(session: Recording, stream: Stream, call: Call, downloads: bool) -> bool:
    source = call.read[0]
    if not source.numel():
        return False
    if not downloads:
        waits.require_pinned(session, stream, source)
        return not _is_non_blocking(call)
    if not call.mutated and _is_non_blocking(call):  # its result will be pinned
        return False
    target = call.mutated[0] if call.mutated else None
    waits.require_pinned(session, stream, target)
    return not (_is_non_blocking(call) and _is_direct(target))


def _is_direct(tensor: Any) -> bool:
    """Any other tensor of the host's is copied by way of a temporary, before the call returns."""
    return waits.is_pinned(tensor) and bool(torch.ops.aten.is_non_overlapping_and_dense(tensor))


def _op_blocks(session: Recording, stream: Stream, call: Call) -> bool:
    uploads = waits.uploads(call)
    for tensor in uploads:
        waits.require_pinned(session, stream, tensor)
    return bool(uploads) or waits.needs_values(call)


def _issue_op(
    session: Recording, call: Call, made: Sequence[Any], locate: Locator, stream: Stream, *, lasting: bool
) -> None:
    """`lasting`: it is a copy between the host and the device that goes on after its call."""
    if call.operator.name in touches.SELECTING and session.lost:
        return  # under a sample, its indices may be unknown, and they may be far too many
    accesses = list(touches.of_call(call, made, exactly=_follows_indices(session, call)))
    source = call.read[0] if lasting else None
    is_borrowed = lasting and _is_direct(source)
    if call.effect is not Effect.COPY or (lasting and not (is_borrowed or on_device(source))):
        for access in (each for each in accesses if each.host_address is not None):
            _check(session, _name(call), locate, None, access)
        accesses = [each for each in accesses if each.host_address is None]
    work = issue(session, _name(call), locate, stream, accesses)
    if is_borrowed and not source.is_complex():  # type: ignore[union-attr]
        with session.timeline.lock:
            loans = session.timeline.loans
            loans.copying_from(known(source), storage_of(source), view_of(source), work, session.found)


def _follows_indices(session: Recording, call: Call) -> bool:
    is_selecting = call.operator.name in touches.SELECTING and not call.args[0].is_sparse
    return is_selecting and call.args[0].nbytes <= session.timeline.traced_bytes(
        call.operator.name, current_stream()
    )


def _capture(
    capture: Capture, stream: Stream, locate: Locator, call: Call, cuda: bool, made: Sequence[Any]
) -> None:
    op = frozen.Op(_name(call), locate, call, cuda, made)
    lasting = call.effect is Effect.COPY and not all(map(on_device, (*call.tensors, *made)))

    def step(_: object, branch: Stream) -> None:
        session = frozen.replaying()
        with frozen.unwatched():
            again, results = op.run(session)
            _issue_op(session, again, results, locate, branch, lasting=lasting)

    capture.add(stream, "Kernel", step)


def _on_host(session: Recording, call: Call) -> None:
    if any(map(waits.is_pinned, call.tensors)):
        for access in touches.of_call(call, (), exactly=True):
            _check(session, _name(call), here(), None, access)


def _check(session: Recording, name: str, locate: Locator, stream: Stream | None, access: Access) -> None:
    if race := session.timeline.check(name, locate, stream, access):
        raise session.found(race)
