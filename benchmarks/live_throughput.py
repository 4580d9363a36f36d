"""The throughput that a compiled language model loses under GPUEMU_WATCH=auto.

    GPUEMU_WATCH=auto python -m benchmarks.live_throughput [--model 135m] [--device cuda] [--seconds 300]

One process compiles the model twice, watched and plain, and serves the same requests with both in turn. A plain
request starts only while no check is running, so the watched ones bear all the cost. The time budget is earned during
plain requests too, which overstates that cost by their share of the time.
"""

import argparse
import contextlib
import random
import statistics
import time

import scipy.stats
import torch

import gpuemu
from benchmarks import decoders
from gpuemu_core.live.worker import WORKER
from gpuemu_core.model.registration import suspended

BATCHES = 10
PLAIN_SHARE = 0.3


def timed(decode, prompt, count):
    started = time.perf_counter()
    tokens = decode(prompt, count)
    return time.perf_counter() - started, tokens


@contextlib.contextmanager
def unwatched(model):
    """The layers' classes are as their library made them, so a plain request pays for no wrapper."""
    kinds = {type(layer) for layer in model.modules()}
    wrappers = {kind: vars(kind).get("_compiled_call_impl") for kind in kinds}
    wrappers = {kind: wrapper for kind, wrapper in wrappers.items() if wrapper}
    for kind in wrappers:
        kind._compiled_call_impl = None
    with suspended():
        yield
    for kind, wrapper in wrappers.items():
        kind._compiled_call_impl = wrapper


def serve(watched, plain, requests, seconds, rng):
    """For each request: whether it was watched, which it was, and its time."""
    served, ends = [], time.monotonic() + seconds
    while time.monotonic() < ends:
        at = rng.randrange(len(requests))
        is_plain = rng.random() < PLAIN_SHARE and WORKER._working.acquire(blocking=False)
        if is_plain:
            with unwatched(plain.model):
                served.append((False, at, timed(plain, *requests[at])[0]))
            WORKER._working.release()
        else:
            served.append((True, at, timed(watched, *requests[at])[0]))
    return served


def loss(served, usual):
    """Each time counts relative to the usual one of its request."""
    watched, plain = (
        statistics.fmean(
            [seconds / usual[at] for is_watched, at, seconds in served if is_watched is side] or [1]
        )
        for side in (True, False)
    )
    return 1 - plain / watched


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="135m")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=300, help="after the first minute")
    parser.add_argument("--static", action="store_true", help="a static cache on a CPU too")
    arguments = parser.parse_args()
    model, rng = decoders.load(arguments.model, arguments.dtype, arguments.device), random.Random(0)
    count = 32 if arguments.device == "cuda" else 4
    requests = [([rng.randrange(1000) for _ in range(length)], count) for length in range(5, 60, 7)]
    watched, plain = (decoders.Decoder(model, 96, is_static=arguments.static) for _ in range(2))
    with unwatched(model):
        expected = [plain(*request) for request in requests]
    print("same replies:", [watched(*request) for request in requests] == expected, flush=True)
    first = serve(watched, plain, requests, 60, rng)
    gpuemu.flush()
    spent = sum(found.seconds for found in gpuemu.stats().values())
    warm = serve(watched, plain, requests, arguments.seconds, rng)
    usual = {
        at: statistics.median(s for is_watched, which, s in warm if which == at and not is_watched)
        for at in range(len(requests))
    }
    size = len(warm) // BATCHES
    losses = [loss(warm[at * size : (at + 1) * size], usual) for at in range(BATCHES)]
    margin = scipy.stats.t.ppf(0.975, BATCHES - 1) * statistics.stdev(losses) / BATCHES**0.5
    found = gpuemu.stats().values()
    print(
        f"{torch.get_num_threads()} threads; {count / statistics.fmean(usual.values()):.0f} tokens a second, plain"
    )
    print(f"first minute: {loss(first, usual):.1%} lost; the first checks took {spent:.1f} s")
    print(
        f"once warm: {loss(warm, usual):.2%} ± {margin:.2%} lost (95%, {len(warm)} requests in {BATCHES} batches)"
    )
    print("by batch:", *(f"{each:.1%}" for each in losses))
    print(f"checks took {sum(each.seconds for each in found) - spent:.1f} s more")
    print({name: sum(getattr(each, name) for each in found) for name in ("passed", "failed", "pending")})


if __name__ == "__main__":
    main()
