"""Row sums that mask only the last few elements: whole blocks, then whole quarters, then the rest."""

import triton
import triton.language as tl


@triton.jit
def _whole(x_ptr, COUNT: tl.constexpr):
    return tl.sum(tl.load(x_ptr + tl.arange(0, COUNT)).to(tl.float32))


@triton.jit
def _sum(x_ptr, y_ptr, width):
    x_ptr += tl.program_id(0).to(tl.int64) * width
    rest = width % 512
    sums = tl.zeros([512], tl.float32)
    for start in range(0, width - rest, 512):
        sums += tl.load(x_ptr + start + tl.arange(0, 512)).to(tl.float32)
    total, tail = tl.sum(sums), x_ptr + width - rest
    if rest > 384:
        total += _whole(tail, 256) + _whole(tail + 256, 128)
    elif rest >= 256:
        total += _whole(tail, 256)
    elif rest >= 128:
        total += _whole(tail, 128)
    columns = width // 128 * 128 + tl.arange(0, 128)
    total += tl.sum(tl.load(x_ptr + columns, mask=columns < width, other=0).to(tl.float32))
    tl.store(y_ptr + tl.program_id(0), total)


def kernel(x):
    x, y = x.contiguous(), x.new_empty(x.shape[:-1])
    _sum[(y.numel(),)](x, y, x.shape[-1])
    return y
