"""The calls that real code makes around its kernels."""

import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import gpuemu
from gpuemu_core.base.errors import Unsupported
from gpuemu_device.torch_cuda import cuda_api, placement
from tests.device.kernels import scale, scale_kernel
from tests.device.operators import cuda_only, twos, wrapped


@pytest.fixture(autouse=True)
def emulated():
    with gpuemu.emulate() as session:
        yield session


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


@pytest.mark.parametrize("capability", [75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121])
def test_torch_and_triton_describe_the_same_device(capability):
    with gpuemu.emulate(f"sm_{capability}"):
        properties, driver = torch.cuda.get_device_properties("cuda"), triton.runtime.driver.active
        assert properties.major * 10 + properties.minor == driver.get_current_target().arch == capability
        limits = driver.utils.get_device_properties(0)
        assert limits["max_shared_mem"] == properties.shared_memory_per_block_optin
        assert limits["multiprocessor_count"] == properties.multi_processor_count
        assert "emulated" in torch.cuda.get_device_name()
        assert scale(ones(3)).tolist() == [2] * 3


def test_there_is_one_device():
    assert torch.cuda.is_available() and torch.cuda.device_count() == torch.accelerator.device_count() == 1
    assert torch.accelerator.current_accelerator().type == "cuda" and torch.version.cuda
    assert torch.get_device_module() is torch.cuda
    x = ones(1)
    with torch.cuda.device(x.device), torch.cuda.device_of(x), torch.cuda.nvtx.range("step"):
        torch.cuda.synchronize()
        assert torch.cuda.current_device() == torch.accelerator.current_device_index() == 0
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(1)


def test_streams_and_events():
    side, start, end = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.cuda.Event(True)
    assert isinstance(side, torch.cuda.Stream)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() is side
        start.record()
        scale(ones(3)).record_stream(side)
        end.record()
    assert torch.cuda.current_stream() is torch.cuda.default_stream()
    with pytest.raises(RuntimeError, match="must be completed"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) > 0


def test_data_parallel_has_one_device():
    model, x = torch.nn.Linear(3, 2).cuda(), torch.ones(4, 3, requires_grad=True)
    y = torch.nn.DataParallel(model)(x)
    y.sum().backward()
    assert y.is_cuda and torch.equal(y, model(x.cuda()))
    torch.testing.assert_close(x.grad, model.weight.sum(0).cpu().expand(4, 3))


def test_a_graphs_native_handle_is_refused():
    with pytest.raises(Unsupported, match="native handles"):
        torch.cuda.CUDAGraph().raw_cuda_graph()


def test_what_has_no_stand_in_is_refused():
    def no_driver():
        raise RuntimeError("Found no NVIDIA driver on your system")

    with pytest.raises(Unsupported, match="needs the CUDA runtime"):
        cuda_api._initialise(no_driver)


def test_memory_statistics():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    x = ones(1 << 20)
    assert torch.cuda.memory_allocated() - before == 4 << 20
    del x
    assert torch.cuda.memory_allocated() <= before
    assert torch.cuda.max_memory_allocated() - before == 4 << 20


@pytest.mark.emulator
def test_do_bench():
    assert triton.testing.do_bench(lambda: scale(ones(3)), warmup=1, rep=2) > 0


@pytest.mark.emulator
def test_warmup_and_launching_the_compiled_kernel(emulated):
    x, out = ones(4), torch.empty(4, device="cuda")
    kernel = scale_kernel.warmup(x, out, 4, 3.0, BLOCK=16, num_warps=8, grid=(1,))
    kernel._init_handles()
    assert kernel.n_regs > 0 and kernel.metadata.num_warps == 8
    assert kernel.metadata.shared == 0  # the compiler's own figure: no warp needs another's values
    assert not emulated.launches
    kernel[(1, 1, 1)](x, out, 4, 3.0, 16)
    assert out.tolist() == [3] * 4
    assert ".target sm_90" in kernel.asm["ptx"]


@pytest.mark.emulator
def test_a_kernel_compiled_ahead_of_time():
    types = {"x": "*fp32", "out": "*fp32", "n": "i32", "factor": "fp32", "BLOCK": "constexpr"}
    kernel = triton.compile(triton.compiler.ASTSource(scale_kernel, types, {"BLOCK": 16}))
    out = torch.empty(4, device="cuda")
    kernel[(1, 1, 1)](ones(4), out, 4, 5.0, 16)
    assert out.tolist() == [5] * 4


def test_launch_limits(emulated):
    x = ones(4)
    scale_kernel[[0]](x, x, 4, 2.0, BLOCK=16)
    assert not emulated.launches
    with pytest.raises(RuntimeError, match="invalid argument"):
        scale_kernel[(1, 65536)](x, x, 4, 2.0, BLOCK=16)
    with pytest.raises(triton.OutOfResources, match="threads"):
        scale_kernel[(1,)](x, x, 4, 2.0, BLOCK=16, num_warps=64)


def test_reinterpreted_arguments():
    out = torch.empty(4, device="cuda")
    bits = ones(4, dtype=torch.half).view(torch.int16)
    scale_kernel[(1,)](triton.reinterpret(bits, tl.float16), out, 4, 2.0, BLOCK=16)
    assert out.tolist() == [2] * 4


@triton.jit
def indirect_kernel(table, pair, source):
    first = tl.load(tl.load(table).to(tl.pointer_type(tl.float32)))
    tl.store(pair[0], first + pair[1] + tl.sum(source.load([0, 0])))


@pytest.mark.emulator
def test_pointer_tables_tuples_and_descriptors():
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    hidden, out = ones(1), torch.empty(1, device="cuda")
    table = torch.tensor([hidden.data_ptr()], device="cuda")
    indirect_kernel[(1,)](table, (out, 10), TensorDescriptor.from_tensor(ones(4, 4), [4, 4]))
    assert out.item() == 1 + 10 + 16


@pytest.mark.emulator
@pytest.mark.parametrize("op", [wrapped, cuda_only])
def test_custom_operators_forward_and_backward(op, emulated):
    x = ones(4, requires_grad=True)
    y = op(x)
    y.sum().backward()
    assert y.is_cuda and y.tolist() == x.grad.tolist() == [2] * 4
    assert len(emulated.launches) == 2 and emulated.narrowings == ()


@pytest.mark.parametrize("older_torch", [False, True])
@pytest.mark.parametrize("name", ["registered", "composite"])
def test_operators_registered_with_a_library(name, older_torch, monkeypatch):
    if older_torch:
        monkeypatch.setattr(placement, "redispatch_function", None)
    assert getattr(torch.ops.gpuemu_tests, name)(ones(4)).tolist() == [2] * 4


def test_an_operator_that_takes_only_a_device():
    assert twos(3, torch.device("cuda")).tolist() == [2] * 3


def test_a_cuda_only_operator_refuses_a_cpu_tensor():
    with pytest.raises(NotImplementedError, match="CPU"):
        cuda_only(torch.ones(4))


def test_device_neutral_streams_and_events():
    with torch.Stream(device="cuda") as side:
        assert torch.accelerator.current_stream() is side and isinstance(side, torch.Stream)
        assert side.record_event(torch.Event(enable_timing=True)).query()
    assert torch.Stream("cpu").device.type == "cpu"


def test_operators_that_torch_has_only_for_cuda():
    x = ones(2, 2049, dtype=torch.half)
    assert torch.mm(x, x.T, out_dtype=torch.float32).tolist() == [[2049] * 2] * 2
    total = ones(2, 2)
    torch.addmm(total, x, x.T, out_dtype=torch.float32, out=total)
    assert total[0, 0].item() == 2050
    assert torch.histc(torch.arange(4, device="cuda"), 2).tolist() == [2, 2]
    with pytest.raises(Unsupported, match="multi_margin_loss"):
        torch.nn.functional.multi_margin_loss(x, x.new_zeros(2, dtype=torch.long))


def test_higher_order_operators_give_cuda_results(emulated):
    assert torch.cond(ones(()) > 0, torch.sin, torch.cos, (ones(3),)).is_cuda


def test_a_recurrent_layer_moves_to_the_device_in_a_build_with_cudnn():
    script = """
import torch.backends.cudnn.rnn, gpuemu
torch.backends.cudnn.is_acceptable = torch._use_cudnn_rnn_flatten_weight = lambda *given: True
torch.backends.cudnn.rnn.get_cudnn_mode = lambda mode: 2
with gpuemu.emulate():
    print(torch.nn.LSTM(4, 3).cuda()(torch.ones(2, 4, device="cuda"))[0].device)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "cuda:0\n", done.stderr
