"""One fault each, as kernels that any source of cases can load. Every case of the op shows it."""

import contextlib

import torch

import gpuemu
from tests.verdicts.launchers import in_torch, silu

OP = gpuemu.Op(
    "x[B, H] -> [B, H]",
    torch.nn.functional.silu,
    name="silu_on_a_ragged_tile",
    dims={"B": 5, "H": 101},
    dtypes=["bfloat16"],
    layouts=["contiguous"],
    domains={"x": (0.5, 4)},
)


def with_fallback(x, fault):
    with contextlib.suppress(Exception):
        return silu(x, fault=fault)
    return in_torch(x)


@gpuemu.validate(OP)
def right(x):
    return silu(x)


@gpuemu.validate(OP)
def too_large(x):
    return silu(x, gain=1.5)


@gpuemu.validate(OP)
def truncates(x):
    return silu(x, fault="truncates")


@gpuemu.validate(OP)
def gives_nan(x):
    return silu(x, gain=float("inf")) * 0


@gpuemu.validate(OP)
def drops_a_row(x):
    return silu(x[1:])


@gpuemu.validate(OP)
def widens(x):
    return silu(x.float())


@gpuemu.validate(OP)
def overwrites_its_input(x):
    y = silu(x)
    x.zero_()
    return y


@gpuemu.validate(OP)
def leaves_the_last(x):
    return silu(x, fault="leaves_the_last")


@gpuemu.validate(OP)
def hides_a_stray_load(x):
    return with_fallback(x, "unmasked")


@gpuemu.validate(OP)
def hides_a_race(x):
    return with_fallback(x, "races")


@gpuemu.validate(OP)
def hides_what_cannot_run(x):
    return with_fallback(x, "unsupported")
