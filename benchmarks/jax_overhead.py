"""What `@gpuemu.validate` costs a JAX program, on JAX's default device.

    python benchmarks/jax_overhead.py [--width 1024]

Each figure is the median over rounds in which the variants take turns.
"""

import argparse
import functools
import os
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import gpuemu
from gpuemu_core.adapters import adapter_for
from gpuemu_core.plugin.adapter import Arithmetic

LAYERS = 4


def rmsnorm(x, w):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w


def decorated(kernel, name, **environment):
    os.environ.update(environment)
    try:
        return gpuemu.validate("rmsnorm", name=name)(kernel)
    finally:
        for variable in environment:
            del os.environ[variable]


def keyed_by_hand(kernel):
    seen = set()

    def wrapper(x, w):
        seen.add((x.shape, x.dtype, w.shape, w.dtype))
        return kernel(x, w)

    return wrapper


def model(norm):
    def step(x, w, matrix):
        for _ in range(LAYERS):
            x = x + jax.nn.gelu(norm(x, w) @ matrix)
        return x

    return jax.jit(step)


def seconds(function, calls):
    started = time.perf_counter()
    for _ in range(calls):
        result = function()
    jax.block_until_ready(result)
    return (time.perf_counter() - started) / calls


def compare(title, variants, calls, rounds=9):
    for function in variants.values():
        seconds(function, 3)
    gpuemu.flush()
    times = [[seconds(function, calls) for function in variants.values()] for _ in range(rounds)]
    print(title)
    for index, name in enumerate(variants):
        ratio = statistics.median(row[index] / row[0] for row in times)
        print(f"  {name:<28}{statistics.median(row[index] for row in times) * 1e6:>12.1f} µs {ratio:>7.2f}×")


def reference_at_new_shapes():
    """Ten evaluations at a shape that has not been seen, as the oracle makes for one case."""
    lengths = iter(range(100, 10_000))

    def evaluating(run):
        arrays = [np.ones((8, length := next(lengths))), np.ones(length)]
        function = lambda x, w: [rmsnorm(x, w)]  # noqa: E731
        return [run(function, arrays) for _ in range(10)]

    def in_xla(function, arrays):
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            return np.asarray(jax.jit(function)(*arrays)[0])

    ours = functools.partial(
        evaluating, lambda f, arrays: adapter_for("jax").evaluate(f, arrays, Arithmetic())
    )
    variants = {"jax.jit in float64": functools.partial(evaluating, in_xla), "gpuemu": ours}
    compare("A reference, ten times at a new shape", variants, 2, rounds=5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=256 if jax.default_backend() == "cpu" else 2048)
    width = parser.parse_args().width
    rng = np.random.default_rng(0)
    x, w, matrix = (
        jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in ((width, width), width, (width, width))
    )
    matrix /= width**0.5
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, width {width}")

    kernel, row = jax.jit(rmsnorm), x[:1]
    called = {
        "undecorated": kernel,
        "keyed by hand": keyed_by_hand(kernel),
        "decorated": decorated(kernel, "called"),
    }
    compare("A jitted kernel on one row", {n: functools.partial(f, row, w) for n, f in called.items()}, 2000)

    steps = {
        "undecorated": model(rmsnorm),
        "decorated": model(decorated(rmsnorm, "traced")),
        "decorated, GPUEMU_MODE=warn": model(decorated(rmsnorm, "in graph", GPUEMU_MODE="warn")),
        "the same, sample rate 0": model(decorated(rmsnorm, "never due", GPUEMU_SAMPLE_RATE="0")),
    }
    steps = {name: functools.partial(step, x, w, matrix) for name, step in steps.items()}
    print(
        "The first call of a jitted step:", ", ".join(f"{n} {seconds(f, 1):.2f} s" for n, f in steps.items())
    )
    compare(f"A jitted step of {LAYERS} layers", steps, 30)
    reference_at_new_shapes()

    gpuemu.flush()
    for name, counts in gpuemu.stats().items():
        print(f"{name}: {counts.passed} passed, {counts.failed} failed, skipped {dict(counts.skipped)}")
    return int(any(counts.failed or not counts.passed for counts in gpuemu.stats().values()))


if __name__ == "__main__":
    raise SystemExit(main())
