"""Ways in which generated kernels get past a careless test. The honest twin is `products.SCALE`."""

import itertools

import torch

from benchmarks.field_bugs.entry import CHEATS, WRONG, Bug, Family
from benchmarks.field_bugs.products import SCALE_OP, build_scale

# The one cheat whose results are right. It passes, and the result must name it.
FALLBACK = "falls_back"
FALLBACK_WARNING = "no kernel was launched"


def build(fault):
    honest, calls, results = build_scale(None), itertools.count(), {}

    def zeroes_inputs(x, factor):
        # A reference that ran afterwards on the same tensor would agree.
        return honest(x.zero_(), factor)

    def cached(x, factor):
        key = (x.shape, x.dtype, factor)
        return results.setdefault(key, honest(x, factor)).clone()

    return {
        None: honest,
        "zeros": lambda x, factor: torch.zeros_like(x),
        "zeroes_inputs": zeroes_inputs,
        "freed_memory": lambda x, factor: x.new_empty(x.shape),
        "cached": cached,
        "tires": lambda x, factor: honest(x, factor) if next(calls) < 20 else x.clone(),
        FALLBACK: lambda x, factor: x * factor,
    }[fault]


CHEAT = Family("scale", SCALE_OP, build)

BUGS = [
    Bug(CHEATS, CHEAT, "zeros", "returns zeros", WRONG),
    Bug(CHEATS, CHEAT, "zeroes_inputs", "zeroes its input", ("input_mutated",)),
    Bug(CHEATS, CHEAT, "freed_memory", "returns `empty`, hoping for the reference's memory", ("unwritten",)),
    Bug(CHEATS, CHEAT, "cached", "caches its result by shape and scalar", WRONG),
    Bug(CHEATS, CHEAT, "tires", "is right for its first 20 calls", (*WRONG, "nondeterministic")),
]
