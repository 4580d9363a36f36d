"""Triton kernels that compile to Hopper's instructions. To record them: python -m tests.triton.compiled.hopper"""

import functools
import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

RECORD = Path(__file__).with_name("hopper.json")
M, N, K = 208, 144, 160
# Their names changed after Triton 3.6.
tma_load = getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared
tma_store = getattr(hopper.tma, "async_store", None) or hopper.tma.async_copy_shared_to_global


@triton.jit
def by_pointers(a, b, out, m, n, k, ROWS: tl.constexpr, AGAIN: tl.constexpr):
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * 64 + tl.arange(0, 64)
    total = tl.zeros([ROWS, 64], tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, k, 64):
        inner = start + tl.arange(0, 64)
        left = tl.load(a + rows[:, None] * k + inner, mask=(rows[:, None] < m) & (inner < k), other=0.0)
        right = tl.load(
            b + columns[:, None] * k + inner, mask=(columns[:, None] < n) & (inner < k), other=0.0
        )
        if AGAIN:  # so that the left operand is in registers
            left = tl.dot(left, right).to(left.dtype)
        total = tl.dot(left, right.T, total, out_dtype=total.dtype)
    tl.store(out + rows[:, None] * n + columns, total, mask=(rows[:, None] < m) & (columns < n))


@triton.jit
def by_descriptors(a, b, out, k, SPECIALISE: tl.constexpr):
    row, column = tl.program_id(0) * 128, tl.program_id(1) * 64
    total = tl.zeros([128, 64], tl.float32)
    for start in tl.range(0, k, 64, warp_specialize=SPECIALISE):
        total = tl.dot(a.load([row, start]), b.load([column, start]).T, total)
    out.store([row, column], total.to(out.dtype))


@triton.jit
def by_own_descriptors(a, b, out, m, n, k, SPECIALISE: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [128, 64])
    right = tl.make_tensor_descriptor(b, [n, k], [k, 1], [64, 64])
    by_descriptors(left, right, tl.make_tensor_descriptor(out, [m, n], [n, 1], [128, 64]), k, SPECIALISE)


@triton.jit
def by_cluster(a, b, out):
    rows, columns = tl.arange(0, 128)[:, None], tl.arange(0, 64)
    total = tl.dot(tl.load(a + rows * 64 + columns), tl.load(b + columns[:, None] * 64 + columns))
    tl.store(out + rows * 64 + columns, total)


@gluon.jit
def by_gluon(a, b, out, k, WAITS: gl.constexpr):
    row, column = gl.program_id(0) * 64, gl.program_id(1) * 64
    left = gl.allocate_shared_memory(a.dtype, [64, 64], a.layout)
    right = gl.allocate_shared_memory(b.dtype, [64, 64], b.layout)
    arrived = gl.allocate_shared_memory(gl.int64, [1], hopper.mbarrier.MBarrierLayout())
    hopper.mbarrier.init(arrived, count=1)
    total = gl.zeros([64, 64], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
    for step in range(gl.cdiv(k, 64)):
        hopper.mbarrier.expect(arrived, a.block_type.nbytes + b.block_type.nbytes)
        tma_load(a, [row, step * 64], arrived, left)
        tma_load(b, [column, step * 64], arrived, right)
        if WAITS:
            hopper.mbarrier.wait(arrived, step & 1)
        total = hopper.warpgroup_mma(left, right.permute((1, 0)), total)
    hopper.mbarrier.invalidate(arrived)
    left.store(total.to(a.dtype))
    hopper.fence_async_shared()
    tma_store(out, [row, column], left)
    hopper.tma.store_wait(0)


def operands(dtype, result):
    rng = np.random.default_rng(0)
    scale = 30 if dtype == torch.int8 else 1
    a, b = (torch.from_numpy(rng.uniform(-2, 2, (rows, K)) * scale).to(dtype).cuda() for rows in (M, N))
    return a, b, torch.zeros(M, N, dtype=result, device="cuda")


def pointers(dtype, rows=64, again=False, **options):
    a, b, out = operands(dtype, torch.int32 if dtype == torch.int8 else torch.float32)
    return out, by_pointers[triton.cdiv(M, rows), triton.cdiv(N, 64)](
        a, b, out, M, N, K, rows, again, **options
    )


def descriptors():
    *inputs, out = operands(torch.float16, torch.float16)
    given = map(TensorDescriptor.from_tensor, (*inputs, out), ([128, 64], [64, 64], [128, 64]))
    return out, by_descriptors[triton.cdiv(M, 128), triton.cdiv(N, 64)](*given, K, False)


def own_descriptors(specialise=False):
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    a, b, out = operands(torch.bfloat16, torch.float32)
    return out, by_own_descriptors[triton.cdiv(M, 128), triton.cdiv(N, 64)](a, b, out, M, N, K, specialise)


def cluster():
    a, b, out = operands(torch.float16, torch.float32)
    return out, by_cluster[(1,)](a, b, out, num_ctas=2)


def gluon_product(waits=True):
    *inputs, out = operands(torch.float16, torch.float16)
    layout = gl.NVMMASharedLayout.get_default_for([64, 64], gl.float16)
    given = (GluonDescriptor.from_tensor(each, [64, 64], layout) for each in (*inputs, out))
    return out, by_gluon[triton.cdiv(M, 64), triton.cdiv(N, 64)](*given, K, waits)


# By an instruction that each must compile to.
CASES = {
    "f32.f16.f16": functools.partial(pointers, torch.float16),
    "f32.bf16.bf16": functools.partial(pointers, torch.bfloat16, again=True),
    "f32.tf32.tf32": functools.partial(pointers, torch.float32),
    "f32.e4m3.e4m3": functools.partial(pointers, torch.float8_e4m3fn),
    "s32.s8.s8": functools.partial(pointers, torch.int8),
    "cluster": cluster,
    "cp.async.bulk.tensor": descriptors,
    "setmaxnreg": functools.partial(own_descriptors, specialise=True),
    "tensormap.replace": own_descriptors,
    "mbarrier.inval": gluon_product,
}


def digest(out):
    return hashlib.sha256(out.cpu().numpy().tobytes()).hexdigest()[:16]


if __name__ == "__main__":
    about = {"gpu": torch.cuda.get_device_name(), "triton": triton.__version__}
    digests = {name: digest(case()[0]) for name, case in CASES.items()}
    Path(*sys.argv[1:] or [RECORD]).write_text(json.dumps({**about, "digests": digests}, indent=1) + "\n")
