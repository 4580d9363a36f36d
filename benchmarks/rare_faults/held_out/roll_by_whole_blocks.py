"""Rolling each row, as a ring buffer does. A shift by whole blocks needs no modulo for each element."""

import triton
import triton.language as tl

BLOCK = 512


@triton.jit(do_not_specialize=["shift"])
def _roll(x_ptr, y_ptr, width, shift, BY_BLOCKS: tl.constexpr, BLOCK: tl.constexpr):
    blocks = tl.cdiv(width, BLOCK)
    row, block = tl.program_id(0).to(tl.int64) // blocks * width, tl.program_id(0) % blocks
    lanes = tl.arange(0, BLOCK)
    source = block * BLOCK + lanes
    target = (block + shift // BLOCK) % blocks * BLOCK + lanes if BY_BLOCKS else (source + shift) % width
    inside = (source < width) & (target < width)
    tl.store(y_ptr + row + target, tl.load(x_ptr + row + source, mask=inside), mask=inside)


def kernel(x, shift):
    rows, width = x.shape
    y = x.new_empty(rows, width)
    by_blocks = shift % BLOCK == 0
    _roll[(rows * triton.cdiv(width, BLOCK),)](x.contiguous(), y, width, shift, by_blocks, BLOCK)
    return y
