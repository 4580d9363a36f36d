"""SwiGLU with fixed launches for the batch sizes that a server captures as CUDA graphs."""

import torch
import triton
import triton.language as tl

# tokens: (rows for each program, programs)
CAPTURED = {24: (8, 3), 48: (8, 6), 80: (8, 10), 112: (16, 7), 144: (16, 9), 176: (16, 10), 208: (16, 13)}


@triton.jit
def _swiglu(gate_ptr, up_ptr, y_ptr, tokens, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    for start in range(0, width, BLOCK):
        columns = (start + tl.arange(0, BLOCK))[None, :]
        at, inside = rows * width + columns, (rows < tokens) & (columns < width)
        gate = tl.load(gate_ptr + at, mask=inside).to(tl.float32)
        up = tl.load(up_ptr + at, mask=inside).to(tl.float32)
        tl.store(y_ptr + at, gate * tl.sigmoid(gate) * up, mask=inside)


def kernel(gate, up):
    gate, up = gate.contiguous(), up.contiguous()
    width = gate.shape[-1]
    tokens = gate.numel() // width
    rows, programs = CAPTURED.get(tokens, (4, triton.cdiv(tokens, 4)))
    y = torch.empty_like(gate)
    _swiglu[(programs,)](gate, up, y, tokens, width, rows, 64)
    return y
