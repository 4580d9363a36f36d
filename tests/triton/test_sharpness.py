"""What only the float64 runs can show: a sum that leaves float32 for a moment, and a lean in a long row."""

import pytest
import torch
import triton
import triton.language as tl

import gpuemu

CENTRED = gpuemu.Op(
    "x[B, H], y[B, H] -> [B, H]",
    lambda x, y: x - (x * y).mean(-1, keepdim=True),
    dims={"B": [16], "H": [256]},
)


@triton.jit
def centre(x_ptr, y_ptr, out_ptr, HOW: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    x, y = tl.load(x_ptr + at), tl.load(y_ptr + at)
    if HOW == "demoted":
        total = tl.sum((x.to(tl.float32) * y.to(tl.float32)).to(x.dtype), 0)
    elif HOW == "in half":
        total = tl.sum(x * y, 0)
    else:
        total = tl.sum(x.to(tl.float32) * y.to(tl.float32), 0)
    # The rounded mean earns the real run an allowance, in which the sum's error would hide.
    result = x.to(tl.float32) - (total.to(tl.float32) / 256).to(x.dtype).to(tl.float32)
    tl.store(out_ptr + at, result * (1.00001 if HOW == "leaning" else 1.0))


@pytest.mark.parametrize(
    ("how", "dtype", "cause"),
    [
        ("in float32", "bfloat16", None),
        ("in half", "bfloat16", None),
        ("demoted", "bfloat16", "precision"),
        ("leaning", "float32", "logic"),
    ],
)
def test_causes(how, dtype, cause):
    def kernel(x, y):
        x, y = x.contiguous(), y.contiguous()
        out = torch.empty_like(x)
        centre[(len(x),)](x, y, out, how)
        return out

    result = gpuemu.fuzz(
        kernel,
        CENTRED,
        iterations=3,
        dtypes=dtype,
        strategy="mixed,uniform",
        device="emulated",
        engine="ttir",
    )
    assert {failure.verdict.cause for failure in result.failures} == ({cause} if cause else set())
    assert result.ok == (cause is None)
