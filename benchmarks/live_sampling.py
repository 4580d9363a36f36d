"""How many faults that show only at rare sizes does live checking find, with default settings?

    python -m benchmarks.live_sampling [WORKLOAD]

Each workload runs in a process of its own, and calls a kernel 30 times at each of 1,000 steps. A fault counts
as found if a call that it would have spoilt was judged. Only faults that spoil 1 to 30 of the steps are counted.
"""

import itertools
import random
import subprocess
import sys
import time

import numpy as np

import gpuemu

_draw = random.Random(0)
WORKLOADS = {
    "length grows": [(9, n) for n in range(20, 1020)],
    "rows grow": [(n, 9) for n in range(20, 1020)],
    "length grows, large": [(128, n) for n in range(20, 1020)],
    "length grows from 3,000": [(9, n) for n in range(3000, 4000)],
    "random batch and length": [(_draw.randint(1, 48), _draw.randint(20, 1020)) for _ in range(1000)],
}


def faults():
    """Each kind of fault, with a test of one size."""
    for modulus, past in itertools.product((32, 48, 64, 100, 128, 256), (0, 100, 256, 512, 700, 3500)):
        for rest in range(modulus):
            yield "remainder", lambda n, m=modulus, t=past, r=rest: n > t and n % m == r
    for tile, count in itertools.product((8, 16, 32, 64), range(1, 256)):
        yield "tile count", lambda n, b=tile, k=count: -(-n // b) == k and n % b != 0
        yield "tile count", lambda n, b=tile, k=count: n == b * k
    for size in range(1, 65):
        yield "one small size", lambda n, k=size: n == k


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def run(name):
    shapes, judged = WORKLOADS[name], set()

    def reference(x):
        judged.add(x.shape)
        return softmax(x)

    kernel, rng = gpuemu.validate("x[B, H] -> [B, H]", reference=reference)(softmax), np.random.default_rng(0)
    for shape in shapes:
        x = rng.standard_normal(shape, dtype=np.float32)
        for _ in range(30):
            kernel(x)
        time.sleep(0.01)
    gpuemu.flush()
    found = {}
    for (kind, is_wrong), axis in itertools.product(faults(), (0, 1)):
        if 0 < sum(is_wrong(shape[axis]) for shape in shapes) <= 30:
            found.setdefault(kind, []).append(any(is_wrong(shape[axis]) for shape in judged & set(shapes)))
    counts = gpuemu.stats()["softmax"]
    shares = ", ".join(f"{kind} {np.mean(each):.0%} of {len(each)}" for kind, each in found.items())
    print(f"{name}: {counts.checked} checks in {counts.seconds:.1f} s; {shares}")


if __name__ == "__main__":
    if sys.argv[1:]:
        run(sys.argv[1])
    else:
        for workload in WORKLOADS:
            subprocess.run([sys.executable, "-m", __spec__.name, workload], check=True)
