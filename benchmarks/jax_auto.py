"""What `GPUEMU_WATCH=auto` costs a jitted decoder: time on an unsampled call, and memory for a check.

GPUEMU_WATCH=auto python -m benchmarks.jax_auto [--width 1024] [--layers 24]
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
import tracemalloc
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import gpuemu
from gpuemu_jax.jitted import unwatched

_VOCABULARY = 8192


def decoder(params: dict[str, Any], ids: Any) -> Any:
    def normed(x: Any) -> Any:
        wide = x.astype(jnp.float32)
        return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)

    x = params["embedding"][ids]
    for number, layer in enumerate(params["layers"]):
        with jax.named_scope(f"layer{number}"):
            q, k, v = (
                part.reshape(*ids.shape, -1, 64) for part in jnp.split(normed(x) @ layer["qkv"], 3, -1)
            )
            x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ layer["out"]
            x += jax.nn.silu(normed(x) @ layer["up"]) @ layer["down"]
    return normed(x) @ params["embedding"].T


def make_weights(width: int, layers: int) -> dict[str, Any]:
    keys = iter(jax.random.split(jax.random.key(0), 4 * layers + 1))

    def matrix(rows: int, columns: int) -> Any:
        return jax.random.normal(next(keys), (rows, columns), jnp.bfloat16) / (2 * rows**0.5)

    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    blocks = [{name: matrix(a * width, b * width) for name, (a, b) in shapes.items()} for _ in range(layers)]
    return {"embedding": matrix(_VOCABULARY, width) * _VOCABULARY**0.5, "layers": blocks}


def microseconds_a_call(functions: Sequence[Callable[[Any], Any]], argument: Any, calls: int) -> list[float]:
    """The median of batches that take turns."""

    def batch(function: Callable[[Any], Any]) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            result = function(argument)
        result.block_until_ready()
        return (time.perf_counter() - started) / calls * 1e6

    rounds = [list(map(batch, functions)) for _ in range(60)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=24)
    given = parser.parse_args()
    if unwatched(model := jax.jit(decoder)) is model:
        parser.error("set GPUEMU_WATCH=auto")

    def total(arrays: list[Any]) -> Any:
        return sum(arrays) * 2

    for count, calls in ((1, 10_000), (300, 300)):
        arrays = [jnp.ones(8) + at for at in range(count)]
        watched = jax.jit(functools.partial(total))
        plain = unwatched(watched)
        watched(arrays)
        gpuemu.flush()
        times = microseconds_a_call([plain, watched], arrays, calls)
        print(f"a call with {count} arrays: {times[0]:.1f} µs plain, {times[1]:.1f} µs watched")

    params, ids = make_weights(given.width, given.layers), jnp.arange(16)[None] * 37
    unwatched(model)(params, ids).block_until_ready()
    started = time.perf_counter()
    tracemalloc.start()
    model(params, ids)
    gpuemu.flush()
    extra = tracemalloc.get_traced_memory()[1]
    counts, size = gpuemu.stats()["decoder"], sum(each.size for each in jax.tree.leaves(params))
    print(f"{size / 1e6:.0f}M parameters on {jax.devices()[0].device_kind}: {counts.passed} passed, ", end="")
    print(f"{counts.failed} failed, {counts.inconclusive} inconclusive, skipped {dict(counts.skipped)}")
    print(
        f"in {time.perf_counter() - started:.0f} s, with {extra / 2**20:.0f} MiB of host arrays at most; ",
        end="",
    )
    print(f"a layer is {12 * given.width**2 * 8 / 2**20:.0f} MiB in float64")


if __name__ == "__main__":
    main()
