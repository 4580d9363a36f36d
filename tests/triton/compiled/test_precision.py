"""Gluon has no TTIR, so its narrow steps are read from its PTX. Plain Triton shows whether that finds them."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import gpuemu
from gpuemu_triton.compiled.specialisation import Specialisation


@triton.jit
def products(x, out, HOW: tl.constexpr):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    tile = tl.load(x + at)
    if HOW == "rounded on the left":
        result = tl.dot((tile.to(tl.float32) * 1.1).to(tile.dtype), tile)
    elif HOW == "rounded on the right":
        result = tl.dot(tile, (tile.to(tl.float32) * 1.1).to(tile.dtype))
    elif HOW == "narrow sum":
        result = tl.dot(tile, tile, out_dtype=tl.float16)
    else:
        result = tl.dot(tile, tile)
    tl.store(out + at, result)


@triton.jit
def round_into(x, out):
    out.store([0, 0], (tl.load(x + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)) * 1.1).to(tl.float16))


@pytest.fixture(autouse=True)
def as_if_gluon(monkeypatch):
    monkeypatch.setattr(Specialisation, "beyond_ttir", "so that only its PTX is read")


@pytest.mark.parametrize(
    ("how", "dtype", "steps"),
    [
        ("plain", torch.float16, set()),
        ("plain", torch.float32, {("dot_operand", "tf32")}),
        ("rounded on the left", torch.bfloat16, {("dot_operand", "bfloat16")}),
        ("rounded on the right", torch.bfloat16, {("dot_operand", "bfloat16")}),
        ("narrow sum", torch.float16, {("accumulator", "float16")}),
    ],
)
def test_wgmma(how, dtype, steps):
    with gpuemu.emulate() as session:
        products[(1,)](
            torch.ones(64, 64, device="cuda", dtype=dtype), torch.empty(64, 64, device="cuda"), how
        )
    found = {(step.role, step.dtype) for step in session.narrowings}
    # Triton has one shared array, so a rounded tile may also seem to reach any later load from it.
    assert steps <= found <= steps | {("intermediate", "bfloat16")} if "left" in how else found == steps


def test_a_rounded_tile_that_tma_stores_counts_once_it_is_read():
    with gpuemu.emulate() as session:
        out = torch.empty(64, 64, device="cuda", dtype=torch.float16)
        round_into[(1,)](torch.ones(64, 64, device="cuda"), TensorDescriptor.from_tensor(out, [64, 64]))
        assert not session.narrowings
        products[(1,)](out, torch.empty(64, 64, device="cuda"), "plain")
        assert [step.dtype for step in session.narrowings] == ["float16"]
