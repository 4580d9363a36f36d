"""A precision fault in a backward pass names that pass's lines."""

import inspect

import torch
import triton
import triton.language as tl

import gpuemu

SQUARE = gpuemu.Op("x[H] -> [H]", lambda x: x * x, dims={"H": [64]})


@triton.jit
def gradient(x_ptr, dy_ptr, dx_ptr):
    at = tl.arange(0, 64)
    x, dy = tl.load(x_ptr + at).to(tl.float32), tl.load(dy_ptr + at).to(tl.float32)
    shifted = (2 * x + 512).to(tl.float16)  # the fault
    tl.store(dx_ptr + at, (shifted.to(tl.float32) - 511 - 1) * dy)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x := x.contiguous())
        return x * x

    @staticmethod
    def backward(context, dy):
        (x,) = context.saved_tensors
        gradient[(1,)](x, dy.contiguous(), dx := torch.empty_like(x))
        return dx


def test_a_step_that_the_dtypes_allow_is_named_before_those_of_the_forward_pass():
    lines, first = inspect.getsourcelines(gradient.fn)
    line = first + next(at for at, text in enumerate(lines) if "the fault" in text)
    result = gpuemu.fuzz(Square, SQUARE, grad=True, dtypes=["float16"], iterations=3, device="emulated")
    verdict = result.groups[0].cases[0].verdict
    assert (verdict.kind, verdict.cause) == ("gradient", "precision")
    assert verdict.details["allowed_steps"][0] == f"float16 intermediate at test_precision_lines.py:{line}"
    assert f"test_precision_lines.py:{line}" in str(result) and str(result).count("gpuemu explain") == 1
