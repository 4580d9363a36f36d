"""A right layer norm."""

import torch
import triton
import triton.language as tl


@triton.jit
def layer_norm(x, weight, bias, y, width, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    at = tl.program_id(0).to(tl.int64) * width + columns
    values = tl.load(x + at, inside, other=0.0)
    mean = tl.sum(values) / width
    centred = tl.where(inside, values - mean, 0.0)
    variance = tl.sum(centred * centred) / width
    scaled = centred * tl.rsqrt(variance + eps) * tl.load(weight + columns, inside)
    tl.store(y + at, scaled + tl.load(bias + columns, inside), inside)


class ModelNew(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.gamma = torch.nn.Parameter(torch.ones(features))
        self.beta = torch.nn.Parameter(torch.zeros(features))

    def forward(self, x):
        x = x.contiguous()
        y, (rows, width) = torch.empty_like(x), x.shape
        layer_norm[(rows,)](x, self.gamma, self.beta, y, width, 1e-5, triton.next_power_of_2(width))
        return y
