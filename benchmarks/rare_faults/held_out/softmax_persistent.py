"""A persistent softmax: one program for each processor, which takes a row in each wave."""

import torch
import triton
import triton.language as tl


@triton.jit
def _logits(x_ptr, columns, width):
    return tl.load(x_ptr + columns, mask=columns < width, other=-float("inf")).to(tl.float32)


@triton.jit
def _row(x_ptr, y_ptr, width, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    tops, sums = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        tops = tl.maximum(tops, _logits(x_ptr, start + lanes, width))
    top = tl.max(tops)
    for start in range(0, width, BLOCK):
        sums += tl.exp(_logits(x_ptr, start + lanes, width) - top)
    total = tl.sum(sums)
    for start in range(0, width, BLOCK):
        y = tl.exp(_logits(x_ptr, start + lanes, width) - top) / total
        tl.store(y_ptr + start + lanes, y, mask=start + lanes < width)


@triton.jit
def _softmax(x_ptr, y_ptr, rows, width, BLOCK: tl.constexpr):
    program, programs = tl.program_id(0), tl.num_programs(0)
    last_wave = rows % programs
    waves = tl.cdiv(rows, programs) - (program >= last_wave).to(tl.int32)
    for wave in range(waves):
        start = (wave * programs + program).to(tl.int64) * width
        _row(x_ptr + start, y_ptr + start, width, BLOCK)


def kernel(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    processors = torch.cuda.get_device_properties(x.device).multi_processor_count
    _softmax[(processors,)](x, y, x.numel() // x.shape[-1], x.shape[-1], 128)
    return y
