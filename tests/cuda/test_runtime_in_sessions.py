"""The runtime on torch's memory, as an extension uses it."""

import ctypes
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gpuemu
from gpuemu_core.causes.memory import Memories
from gpuemu_core.causes.storing import before_copies, last_store
from gpuemu_core.model.trace import Trace
from gpuemu_core.plugin.device import SessionRequest
from gpuemu_core.plugin.emulation import require_session
from gpuemu_cuda.programs.building import build
from gpuemu_cuda.runtime.calls import native_call
from gpuemu_device.archs import find_arch

FLOAT, HALF = 0, 2
COMPUTE_16F, COMPUTE_32F, COMPUTE_32F_PEDANTIC, COMPUTE_TF32 = 64, 68, 69, 77
TF32_MATH = 3


@pytest.fixture(scope="module")
def call():
    library = ctypes.CDLL(build(Path(__file__).with_name("programs") / "library.cu", [], find_arch("sm_90")))

    def call(name, *arguments):
        words = [ctypes.c_void_p(each.data_ptr()) if torch.is_tensor(each) else each for each in arguments]
        with native_call():
            return getattr(library, name)(*words)

    return call


def test_values_and_their_states_pass_between_tensors_and_the_runtimes_memory(call):
    with gpuemu.emulate() as session:
        x, y = torch.arange(8.0, device="cuda"), torch.empty(8, device="cuda")
        call("through_scratch", y, x, 8, 0)
        session.check_written(y)
        assert y.tolist() == list(range(0, 16, 2))
        assert [launch.kernel for launch in session.record().launches] == ["twice"]
        call("through_scratch", y, torch.empty(8, device="cuda"), 8, 0)
        with pytest.raises(gpuemu.KernelFault, match=r"never written.*twice"):
            session.check_written(y)


def test_a_trace_follows_an_element_through_copies_and_names_the_librarys_line(call):
    def line_of(text):
        lines = Path(__file__).with_name("programs").joinpath("library.cu").read_text().splitlines()
        return next(number for number, line in enumerate(lines, 1) if text in line)

    def stored(index):
        store = before_copies(memories, *last_store(memories, session.traced("y", y), index))[0]
        return store.work.name, store.instruction.place.line, store.thread

    trace = Trace(room=1 << 20, whole=1)
    with require_session(SessionRequest(trace=trace)) as session:
        x, y = torch.arange(8.0, device="cuda"), torch.empty(8, device="cuda")
        call("through_scratch", y, x, 8, 0)
        call("clear", y[6:], 8)
        memories = Memories(trace)
        assert stored([5]) == ("twice", line_of("void twice"), (5, 0, 0))
        assert stored([6]) == ("cudaMemset", line_of("cudaMemset"), None)
        call("square", y, x, 2, FLOAT, COMPUTE_32F, 0)
        ((place,),) = trace.works[-1].writes.values()
        assert (trace.works[-1].name, place.line) == ("cublasGemmEx", line_of("cublasGemmEx"))


def test_a_copy_of_unwritten_memory_writes_nothing(call):
    with gpuemu.emulate() as session:
        call("copy_fresh", y := torch.empty(8, device="cuda"))
        with pytest.raises(gpuemu.KernelFault, match="8 of 8 elements of the result were never written"):
            session.check_written(y)


def test_a_finding_is_raised_on_return_and_does_not_outlast_the_call(call):
    with gpuemu.emulate() as session:
        x, y = torch.ones(8, device="cuda"), torch.zeros(16, device="cuda")
        with pytest.raises(gpuemu.KernelFault, match=r"twice at .*library.cu:4") as caught:
            call("through_scratch", y, x, 16, 1)
        assert session.record().findings == (caught.value,)
        assert call("through_scratch", y, x, 8, 1) == 0
        assert y.sum() == 16


def test_a_failed_launch_is_never_a_pass(call):
    with gpuemu.emulate() as session:
        x = torch.ones(8, device="cuda")
        assert call("through_scratch", x, x, 2048, 1) == 1
        assert (list(session.record().failed_launches), session.record().findings) == (["twice"], ())
        with pytest.raises(gpuemu.KernelFault, match=r"library.cu:10 .* never looked"):
            call("through_scratch", x, x, 2048, 0)


def test_a_loop_that_ignores_a_fault_is_thrown_out(call):
    with gpuemu.emulate(), pytest.raises(gpuemu.KernelFault, match="outside its allocation"):
        call("until_done", torch.ones(8, device="cuda"))


@pytest.mark.parametrize(
    ("data", "compute", "math", "narrowings", "error"),
    [
        (FLOAT, COMPUTE_32F, 0, [], (0, 1e-6)),
        (FLOAT, COMPUTE_32F_PEDANTIC, TF32_MATH, [], (0, 1e-6)),
        (FLOAT, COMPUTE_32F, TF32_MATH, [("dot_operand", "tf32")], (1e-5, 1e-3)),
        (FLOAT, COMPUTE_TF32, 0, [("dot_operand", "tf32")], (1e-5, 1e-3)),
        (HALF, COMPUTE_32F, 0, [], (1e-5, 3e-4)),
        (HALF, COMPUTE_16F, 0, [("accumulator", "float16")], (3e-4, 2e-3)),
    ],
)
def test_a_product_is_as_narrow_as_it_says(call, data, compute, math, narrowings, error):
    a = torch.randn(128, 128, generator=torch.manual_seed(0)).to(torch.half if data == HALF else torch.float)
    exact, c = a.double() @ a.double(), torch.zeros_like(a)
    with gpuemu.emulate() as session:
        assert call("square", session.to_device(c), session.to_device(a), 128, data, compute, math) == 0
        assert [(each.role, each.dtype) for each in session.record().narrowings] == narrowings
    assert error[0] < (c.double() - exact).norm() / exact.norm() < error[1]


def test_a_session_needs_no_triton_and_loads_no_runtime():
    script = """if True:
        import sys
        sys.modules["triton"] = None
        import gpuemu, torch
        with gpuemu.emulate():
            print(torch.ones(3, device="cuda").sum().item())
        print([name for name in sys.modules if name.startswith(("gpuemu_cuda.runtime", "gpuemu_ptx.engine"))])
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout == "3.0\n[]\n", done.stderr


def test_the_doctor_runs_a_kernel():
    from gpuemu_cuda.plugin import gpuemu_doctor

    [line] = gpuemu_doctor()
    assert line.works
    assert "nvcc 1" in line.detail


def test_the_bus_id_is_cut_to_its_buffer(call):
    text = ctypes.create_string_buffer(b"x" * 15)
    with gpuemu.emulate():
        assert (call("bus_id", text, 5, 0), text.raw[:6]) == (0, b"0000\0x")
        assert (call("bus_id", text, 16, 0), text.value) == (0, b"0000:00:00.0")
        assert call("bus_id", text, 16, 1) == 101
