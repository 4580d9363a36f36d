"""A narrow sum in a loop is judged by itself, so that steps which are rightly rounded do not shelter it."""

import pytest
import torch
import triton
import triton.language as tl

import gpuemu

pytestmark = pytest.mark.emulator


@triton.jit
def weighted_kernel(x, v, out, steps, NARROW: tl.constexpr):
    rows = tl.arange(0, 16)
    tile = rows[:, None] * 16 + rows
    total = tl.zeros((16, 16), v.dtype.element_ty if NARROW else tl.float32)
    for step in range(steps):
        weights = tl.sigmoid(tl.load(x + step * 256 + tile).to(tl.float32)).to(v.dtype.element_ty)
        total += tl.dot(weights, tl.load(v + step * 256 + tile)).to(total.dtype)
    tl.store(out + tile, total)


def check(narrow, steps, **settings):
    def weighted(x, v):
        out = torch.empty(16, 16, device=x.device)
        weighted_kernel[(1,)](x, v, out, len(x), narrow)
        return out.to(x.dtype)

    op = gpuemu.Op(
        "x[S, 16, 16], v[S, 16, 16] -> [16, 16]", lambda x, v: (x.sigmoid() @ v).sum(0), **settings
    )
    case = gpuemu.Case(op, sizes={"S": steps}, dtype="bfloat16")
    gpuemu.assert_valid(weighted, case, framework="torch", device="emulated")


def test_a_narrow_sum_of_two_steps_fails_and_is_named():
    check(narrow=False, steps=2)
    with pytest.raises(
        gpuemu.ValidationError, match=r"(?s)only the kernel's narrow sums.*test_loop_sums.py:\d+"
    ):
        check(narrow=True, steps=2)


def test_it_passes_where_it_is_only_the_results_own_rounding():
    check(narrow=True, steps=1)


def test_it_passes_where_it_is_declared():
    check(narrow=True, steps=2, precision="bfloat16")
