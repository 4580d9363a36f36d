"""Generated code, in the form that Inductor saves it."""

import pytest
import torch

import gpuemu
from tests.device.kernels import session

KERNEL = """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties
triton_helpers.set_driver_to_gpu()

@triton_heuristics.pointwise(
    size_hints={'x': 1024},
    filename=__file__,
    triton_meta={
        'signature': {'ids': '*i64', 'table': '*fp32', 'out': '*fp32', 'xnumel': 'i32', 'XBLOCK': 'constexpr'},
        'device': DeviceProperties(type='cuda', index=0, multi_processor_count=132, cc=90, warp_size=32),
        'constants': {},
        'configs': [{(0,): [['tt.divisibility', 16]]}],
    },
    inductor_meta={'grid_type': 'Grid1D', 'kernel_name': 'lookup', 'mutated_arg_names': []},
)
@triton.jit
def lookup(ids, table, out, xnumel, XBLOCK: tl.constexpr):
    x = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:]
    xmask = x < xnumel
    at = tl.load(ids + x, xmask)
    tl.device_assert((at < 5) | ~xmask, "index out of bounds")
    tl.store(out + x, triton_helpers.maximum(tl.load(table + at, xmask), 2.0), xmask)
"""


def test_generated_code_runs_and_is_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with session(config=1) as seen:
        from torch._C import _cuda_getCurrentRawStream as get_raw_stream
        from torch._inductor.async_compile import AsyncCompile

        kernel = AsyncCompile().triton("lookup", KERNEL, device_str="cuda")
        ids, table = torch.arange(300, device="cuda") % 5, torch.arange(5.0, device="cuda")
        out = torch._C._dynamo.guards._empty_strided_cuda((300,), (1,), torch.float32)
        kernel.run(ids, table, out, 300, stream=get_raw_stream(0))
        assert out.tolist() == [2, 2, 2, 3, 4] * 60
        assert seen.launches[0].constants == kernel.configs[1].kwargs
        with pytest.raises(gpuemu.KernelFault, match="index out of bounds"):
            kernel.run(ids + 1, table, out, 300, stream=0)
        with pytest.raises(gpuemu.KernelFault, match="loads ids at offset 300"):
            kernel.run(ids, table, out, 301, stream=0)
