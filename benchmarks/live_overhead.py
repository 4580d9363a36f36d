"""What live checking costs: per call, in memory, and in the example server's throughput.

    python -m benchmarks.live_overhead [--model distilbert/distilgpt2] [--seconds 40]

Each figure is a ratio of two things measured in turn, in one process. Exits 1 if one misses its target.
"""

import argparse
import gc
import itertools
import logging
import math
import os
import random
import statistics
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import gpuemu
from tests.live.staging import serving


def one(x):
    return x


def three(x, w, eps=1e-6):
    return x


def by_hand(seen):
    """What somebody would write for each kernel, to check only new shapes."""
    is_recording = torch.is_grad_enabled

    def numpy_one(x):
        if (x.shape, x.strides, x.dtype) not in seen:
            seen.add((x.shape, x.strides, x.dtype))
        return one(x)

    def torch_one(x):
        key = (x.shape, x.stride(), x.dtype, x.requires_grad, is_recording())
        if key not in seen:
            seen.add(key)
        return one(x)

    def torch_three(x, w, eps=1e-6):
        key = (
            x.shape,
            x.stride(),
            x.dtype,
            w.shape,
            w.stride(),
            w.dtype,
            eps,
            x.requires_grad,
            w.requires_grad,
            is_recording(),
        )
        if key not in seen:
            seen.add(key)
        return three(x, w, eps)

    return numpy_one, torch_one, torch_three


def per_call(device="cpu"):
    x, w = torch.randn(8, 64, device=device), torch.randn(64, device=device)
    cases = {"numpy, one array": (one, [x.cpu().numpy()]), "torch, one tensor": (one, [x])}
    cases["torch, two tensors and a float"] = (three, [x, w, 1e-5])
    ratios = []
    for (label, (kernel, arguments)), manual in zip(cases.items(), by_hand(set()), strict=True):
        checked = gpuemu.validate(reference=kernel, sample_rate=0)(kernel)
        checked(*arguments)
        gpuemu.flush()
        scope = {"manual": manual, "checked": checked, **dict(zip("abc", arguments, strict=False))}
        call = ", ".join("abc"[: len(arguments)])
        timers = [timeit.Timer(f"{name}({call})", globals=scope) for name in ("manual", "checked")]
        rounds = [[timer.timeit(2000) * 5e5 for timer in timers] for _ in range(100)]
        theirs, ours = map(min, zip(*rounds, strict=True))
        print(f"unsampled call ({label}): {ours:.0f} ns, by hand {theirs:.0f} ns, {ours / theirs:.2f}×")
        ratios.append(ours / theirs)
    return max(ratios) <= 2


def resident_mib():
    gpuemu.flush()
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def memory():
    kernel = gpuemu.validate(reference=lambda x, step: x, name="endless")(lambda x, step: x)
    values, steps, sizes = np.random.default_rng(0).standard_normal(5000), itertools.count(), []
    for _ in range(6):
        for step in itertools.islice(steps, 200_000):
            # One call in twenty has a class never seen before.
            kernel(values[: step % 4999 + 1], step) if step % 20 == 0 else kernel(values, 0)
        sizes.append(resident_mib())
    checks = gpuemu.stats()["endless"].checked
    print(f"memory over a million calls ({checks} checks): {sizes[0]:.1f} MiB, then {sizes[-1]:.1f} MiB")
    return sizes[-1] - sizes[0] < 5


def throughput(model, seconds):
    lengths = list(range(28, 40))
    with serving(model) as (module, ask), ThreadPoolExecutor(2) as clients:
        kernels = {"on": module.causal_attention, "off": module.causal_attention.__wrapped__}

        def batch(mode):
            module.causal_attention = kernels[mode]
            wall, cpu = time.perf_counter(), time.process_time()
            replies = list(clients.map(ask, lengths))
            gpuemu.flush()
            return time.perf_counter() - wall, time.process_time() - cpu, replies

        assert batch("on")[2] == batch("off")[2], "the replies differ"
        warm, rounds, end = gpuemu.stats()["causal_attention"], [], time.monotonic() + seconds
        while time.monotonic() < end or len(rounds) < 5:
            rounds.append({mode: batch(mode)[:2] for mode in random.sample(list(kernels), 2)})
    found = gpuemu.stats()["causal_attention"]
    print(
        f"server ({model}): {len(rounds) * len(lengths)} requests each way, {found.checked - warm.checked} samples"
    )
    losses = []
    for at, clock in enumerate(("throughput", "requests per CPU second")):
        on, off = ([each[mode][at] for each in rounds] for mode in kernels)
        error = statistics.stdev(np.subtract(on, off)) * math.sqrt(len(on)) / sum(on)
        losses.append(1 - sum(off) / sum(on))
        print(f"  {clock} lost: {losses[-1]:.1%} ± {error:.1%}")
    # The budget is earned during the other turns too, so this is up to twice what a busy server would spend.
    spent = (found.seconds - warm.seconds) / sum(each["on"][0] for each in rounds)
    print(f"  time spent copying and judging: {spent:.1%}; wrong calls found: {found.failed}")
    return losses[0] <= 0.02 and found.failed > 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--seconds", type=float, default=40)
    arguments = parser.parse_args()
    logging.getLogger("gpuemu").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as store:
        os.environ["GPUEMU_DIR"] = store
        return not all([per_call(), memory(), throughput(arguments.model, arguments.seconds)])


if __name__ == "__main__":
    sys.exit(main())
