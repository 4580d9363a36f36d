"""`--executor ray`: as many lanes, or benches, as the cluster has room for."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from gpuemu_core.sdk.basics import UsageError, one_line
from gpuemu_core.sdk.campaigns import BenchFactory, ExecutorRequest, LaneFactory, cores
from gpuemu_ray import cluster
from gpuemu_ray.actor import BenchActor, NodeActor

if TYPE_CHECKING:
    from gpuemu_ray.seat import Seat

# A cluster that scales itself may have to boot a node. Once one seat is there, the rest get less time.
_FIRST_SEAT_SECONDS, _OTHER_SEATS_SECONDS = 600, 30


@contextlib.contextmanager
def lanes(request: ExecutorRequest) -> Iterator[Sequence[LaneFactory]]:
    with _seats(request, NodeActor) as seats:
        from gpuemu_ray.lane import RayLane

        yield [functools.partial(RayLane, seat) for seat in seats]


@contextlib.contextmanager
def benches(request: ExecutorRequest) -> Iterator[Sequence[BenchFactory]]:
    with _seats(request, BenchActor) as seats:
        from gpuemu_ray.bench import RayBench

        yield [functools.partial(RayBench, seat) for seat in seats]


@contextlib.contextmanager
def _seats(request: ExecutorRequest, kind: type) -> Iterator[Sequence[Seat]]:
    cpus = min(request.jobs or cores(), request.most)
    with (
        cluster.joined(request.address)
        if request.address
        else cluster.private(cpus, None if request.gpus else 0)
    ):
        # Only now, since `cluster` decides the variables that Ray reads as it is imported.
        import ray

        from gpuemu_ray.seat import Seat

        seats = [Seat(request, kind) for _ in range(_count(request, ray.cluster_resources()))]
        starting = {seat.occupy().version.remote(): seat for seat in seats}
        try:
            if not ray.wait(list(starting), timeout=_FIRST_SEAT_SECONDS)[0]:
                raise UsageError(f"the Ray cluster had no room for a worker within {_FIRST_SEAT_SECONDS} s")
            ready, late = ray.wait(list(starting), num_returns=len(starting), timeout=_OTHER_SEATS_SECONDS)
            for reference in late:
                starting[reference].vacate()
            try:
                ray.get(ready)
            except ray.exceptions.RayError as error:
                why = f"a Ray worker did not start; is gpuemu installed on every node? {one_line(error)}"
                raise UsageError(why) from None
            yield [starting[reference] for reference in ready]
        finally:
            for seat in seats:
                if seat.is_prepared:
                    seat.tell("finish")
                seat.vacate()


def _count(request: ExecutorRequest, resources: dict[str, float]) -> int:
    cpus, gpus = resources.get("CPU", 0), resources.get("GPU", 0)
    room = int(min(cpus, gpus / request.gpus + 1e-9) if request.gpus else cpus)
    if request.address and request.jobs:
        return min(request.jobs, request.most)  # The cluster may grow to meet it.
    if not room:
        has = f"Ray has {cpus:g} CPUs and {gpus:g} GPUs, and a job needs 1 and {request.gpus:g}"
        raise UsageError(has + "; if the cluster scales itself, give --jobs" * bool(request.address))
    return min(room, request.most)
