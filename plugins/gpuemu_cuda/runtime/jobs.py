"""Work for a stream. It is done at once, or if the stream is being captured, at each launch of the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpuemu_core.sdk.basics import KernelFault, Unsupported
from gpuemu_cuda.runtime import sites
from gpuemu_cuda.runtime.calls import HEAP, LOCK, Call, Failure, native_call, open_visit
from gpuemu_cuda.runtime.visits import Visit
from gpuemu_device.streams.clocks import Stream
from gpuemu_device.streams.graphs import Step


@dataclass(frozen=True)
class Job:
    """All that `run` takes from the caller's memory has been copied. It gets a call on the right stream."""

    kind: str  # of its node, as in cudaGraphNodeType
    run: Callable[[Call], None]
    pointers: Sequence[int] = ()  # words that may point into tensors
    name: str | None = None  # if not the call's


def submit(call: Call, stream: Stream, job: Job) -> bool:
    """Whether it was done."""
    if capture := call.timeline.capture_of(stream):
        capture.add(stream, job.kind, step_of(call, job))
        return False
    job.run(Call(job.name or call.name, call.frames, call.visit, stream))
    return True


def step_of(call: Call, job: Job) -> Step:
    name, frames = job.name or call.name, call.frames
    launcher = Call(name, frames, call.visit).launcher
    for pointer in filter(None, job.pointers):
        if HEAP.around(pointer) is None:
            launcher.resolve(pointer)
    require_alive = launcher.watch_frees()

    def run(visit: Visit, stream: Stream) -> None:
        require_alive()
        try:
            job.run(Call(name, frames, visit, stream))
        except Failure as failure:  # no call is left that could return it
            place = sites.place_of(frames)
            text = f"a graph replays {name} at {sites.mark(frames)}, and {failure.reason or failure.error}"
            raise KernelFault(failure.defect or "crash", text, place._asdict() if place else {}) from None

    def step(_: object, stream: Stream) -> None:
        if (visit := open_visit()) and visit.doing:
            return run(visit, stream)
        with native_call() as visit, LOCK:  # torch has launched the graph
            try:
                run(visit, stream)
            except (KernelFault, Unsupported) as error:
                visit.stop(error)
            finally:
                HEAP.hide()

    return step
