"""Problems and candidates, as text."""

import textwrap

HEAD = """import torch, triton
import triton.language as tl
import torch.nn.functional as F
from torch import nn
"""


def problem(forward, inputs="torch.rand(rows, width)", init="pass", rows=16, width=256, takes="x"):
    return f"""{HEAD}
rows, width = {rows}, {width}

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        {init}

    def forward(self, {takes}):
        return {forward}

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return [width]
"""


def candidate(forward, init="pass", value="v", top="", takes="x", mask="at < n", index="tl.int64"):
    """`each(x)` is a kernel that gives `value` for each element `v` of x."""
    return f"""{HEAD}
@triton.jit
def kernel(x, y, n):
    at = tl.program_id(0).to({index}) * 1024 + tl.arange(0, 1024)
    v = tl.load(x + at, {mask})
    tl.store(y + at, {value}, {mask})

def each(x, y=None):
    x = x.contiguous()
    y = torch.empty_like(x) if y is None else y
    kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel())
    return y

{textwrap.dedent(top)}

class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
{textwrap.indent(textwrap.dedent(init), " " * 8)}

    def forward(self, {takes}):
{textwrap.indent(textwrap.dedent(forward), " " * 8)}
"""


DOUBLE = problem("2 * x")
HUGE = problem("2 * x", rows=8192, width=393216)  # 13 GB


def doubler(forward="return each(x)", **more):
    return candidate(forward, **{"value": "2 * v", **more})
