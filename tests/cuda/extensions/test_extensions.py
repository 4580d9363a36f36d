"""torch extensions on the emulated device. Everything that builds is in this one file, and so in one process."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from torch.utils.cpp_extension import load, load_inline

import gpuemu
from gpuemu import KernelFault
from gpuemu_core.sdk.basics import Unsupported
from gpuemu_cuda.extensions import building
from gpuemu_cuda.toolchain import CompileError, run_compiler, toolkit

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
DOUBLE = gpuemu.Op("x[..., H] -> [..., H]", lambda x: 2 * x)


def line_of(text, file=HERE / "workshop.py"):
    (number,) = [number for number, line in enumerate(file.read_text().splitlines(), 1) if text in line]
    return number


def numbers(*shape, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to("cuda", **options)


@pytest.mark.usefixtures("session")
class TestTensors:
    def test_native_code_sees_the_device(self, extension):
        assert extension.describe(numbers(2)) == "cuda:0 cuda:0 101 0 sm_9"
        assert extension.describe(torch.ones(2)) == "cpu cpu 010 -1 sm_9"
        with gpuemu.emulate("sm_80") as older:
            assert extension.describe(numbers(0)) == "cuda:0 cuda:0 101 0 sm_8"
        assert "was built for sm_90" in older.warnings[0]

    @pytest.mark.parametrize("how", ["index", "accessor", "new", "copy", "cudaMalloc"])
    def test_host_code_may_not_touch_device_memory(self, extension, how):
        x = numbers(4)
        for _ in range(2):
            with pytest.raises(
                KernelFault, match=r"host code at .*workshop\.py.* in device memory"
            ) as caught:
                extension.on_host(x, how)
        assert how != "index" or caught.value.details["line"] == line_of("// indexes")

    def test_host_code_may_touch_its_own_memory_even_where_a_device_tensor_was(self, extension):
        for size in range(2, 40):
            assert extension.on_host(torch.ones(size, device="cuda"), "fetch") == 2
            assert extension.on_host(torch.ones(size), "copy") == 1

    def test_new_tensors_go_where_they_would_on_a_gpu(self, extension):
        x = numbers(3, 4)
        made = extension.made_beside(x)
        assert {name: tensor.device.type for name, tensor in made.items()} == {
            name: name.split()[0] for name in made
        }
        assert made["cuda same"] is x and made["cpu copy"].data_ptr() != x.data_ptr()
        assert made["cuda moved and cast"].dtype == torch.float16 and made["cuda data"].tolist() == [1, 2]
        assert torch.equal(made["cuda matmul"], x @ x.T)

    def test_operators_in_native_code_follow_autocast(self, extension):
        with torch.autocast("cuda", torch.bfloat16):
            assert extension.made_beside(numbers(3, 4))["cuda matmul"].dtype == torch.bfloat16

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
    def test_dispatch_over_dtypes(self, extension, session, dtype):
        x = numbers(7, 31, dtype=dtype).T
        y = extension.double_some(x, 0)
        assert y.is_cuda and torch.equal(y, 2 * x) and len(session.launches) == 1

    @pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
    def test_accessors_and_atomics(self, extension, dtype):
        x = torch.arange(15, device="cuda", dtype=dtype).reshape(3, 5).T
        assert torch.equal(extension.sum_rows(x), x.sum(1))

    def test_constants_flags_and_another_stream(self, extension):
        assert extension.from_constants([1, 2, 3, 4]).tolist() == [10, 20, 30, 40]

    def test_torchs_cublas_handle(self, extension):
        a, b = numbers(3, 5), numbers(5, 4)
        torch.testing.assert_close(extension.product(a, b), a @ b)

    def test_a_kernel_may_read_pinned_memory(self, extension):
        y = extension.double_into(torch.ones(4).pin_memory(), torch.empty(4, device="cuda"), 4)
        assert y.tolist() == [2] * 4


class TestStreams:
    @pytest.mark.parametrize(
        ("waits", "options"),
        [((False, False), {}), ((True, False), {"iterations": 3}), ((False, True), {"iterations": 3})],
    )
    def test_a_campaign_finds_a_launch_on_a_pool_stream(self, extension, waits, options):
        result = gpuemu.fuzz(lambda x: extension.double_aside(x.contiguous(), *waits), DOUBLE, **options)
        assert {failure.kind for failure in result.failures} == {"race"}
        other = "the caller" if waits[0] else "on the default stream"
        assert "on side stream 1" in result.failures[0].message and other in result.failures[0].message

    def test_a_campaign_passes_a_pool_stream_with_both_waits(self, extension):
        result = gpuemu.fuzz(lambda x: extension.double_aside(x.contiguous(), True, True), DOUBLE)
        zeros = sum("zeros_would_pass" in case.verdict.rules for case in result.cases)
        assert result.ok and result.passed + zeros == 100

    def test_native_code_launches_on_torchs_current_stream(self, extension, session):
        x, side = numbers(4), torch.cuda.Stream()
        with torch.cuda.stream(side):
            y, z = extension.double_some(x, 0), extension.product(x[:, None], x[None])
        for result in (y, z):
            with pytest.raises(KernelFault, match="on side stream 1, writes"):
                result.sum()
        side.synchronize()
        assert torch.equal(y, 2 * x)

    def test_host_code_must_wait_for_a_copy(self, extension, session):
        x = torch.ones(4, device="cuda")
        assert extension.fetch_first(x, True) == 1
        with pytest.raises(KernelFault, match="the host has not waited") as caught:
            extension.fetch_first(x, False)
        assert caught.value.details["line"] == line_of("// fetches")

    def test_a_graph_replays_launches_and_cublas_in_a_later_session(self, extension):
        with gpuemu.emulate() as session:
            x, graph = numbers(3, 3), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                y = extension.product(extension.double_aside(x, True, True), x)
            assert not session.launches
        with gpuemu.emulate() as session:
            x.add_(1)
            graph.replay()
            torch.testing.assert_close(y, 2 * x @ x)
            assert len(session.launches) == 2
            del x
            with pytest.raises(KernelFault, match="has since been freed"):
                graph.replay()

    def test_a_launch_on_stream_0_is_left_out_of_a_graph(self, extension, session):
        x, graph = torch.ones(2, 3, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            sums = extension.sum_rows(x)
        graph.replay()
        assert sums.tolist() == [0, 0]


@pytest.mark.usefixtures("session")
class TestFindings:
    def test_a_finding_names_the_python_file_and_is_on_record(self, extension, session):
        with pytest.raises(
            KernelFault, match=rf"doubled<float> at \S*workshop.py:{line_of('// doubles')}"
        ) as caught:
            extension.double_some(numbers(10), 1)
        assert caught.value.kind == "out_of_bounds" and session.raised == [caught.value]
        assert extension.double_some(numbers(10), 0).isfinite().all()

    def test_a_fault_that_is_kept_does_not_keep_its_tensors_addresses(self, extension):
        kept = []
        for size in range(1, 17):
            assert len(extension.double_some(torch.ones(size, device="cuda"), 0)) == size
            with pytest.raises(KernelFault) as caught:
                extension.Holder(numbers(size)).doubled(1)
            kept.append(caught)

    def test_empty_is_unwritten(self, extension, session):
        with pytest.raises(KernelFault, match="1 of 10 elements of the result were never written"):
            session.check_written(extension.double_some(numbers(10), -1))

    def test_a_cpu_tensors_pointer(self, extension):
        with pytest.raises(KernelFault, match="host"):
            extension.double_into(torch.ones(4), numbers(4), 4)

    def test_a_failed_launch_that_nobody_looked_at(self, extension):
        with pytest.raises(KernelFault, match="never looked") as caught:
            extension.through_shared(False)
        assert caught.value.details["line"] == line_of("staged<<<")
        assert extension.through_shared(True).tolist() == [3, 2, 1, 0]

    def test_a_class_holds_its_tensor(self, extension):
        holder = extension.Holder(numbers(5))
        assert torch.equal(holder.doubled(0), 2 * numbers(5))
        with pytest.raises(KernelFault):
            holder.doubled(1)


def test_a_launch_outside_emulation_says_so(extension):
    with pytest.raises(gpuemu.UsageError, match=r"run only in gpuemu\.emulate"):
        extension.double_into(torch.ones(4), torch.ones(4), 4)


@triton.jit
def add_one(pointer, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(pointer + at, tl.load(pointer + at, at < count) + 1, at < count)


def test_triton_and_cuda_share_memory_and_what_is_known_of_it(extension, session):
    y = extension.double_some(numbers(8), 0)
    add_one[(1,)](y, 8, 8)
    assert torch.equal(extension.double_some(y, 0), 2 * (2 * numbers(8) + 1))
    partial = extension.double_some(numbers(8), -1)
    add_one[(1,)](partial, 8, 8)
    with pytest.raises(KernelFault, match="add_one") as caught:
        session.check_written(extension.double_some(partial, 0))
    assert caught.value.kind == "uninitialised_read"


def test_a_live_call_is_not_replayed_without_its_cuda_launches(extension, session):
    @gpuemu.validate(gpuemu.Op("x[H] -> [H]", lambda x: 2 * (x + 1)), mode="raise")
    def mixed(x):
        y = x.clone()
        add_one[(1,)](y, 8, 8)
        return extension.double_into(y, y, 8)

    mixed(numbers(8))
    assert [each.passed for name, each in gpuemu.stats().items() if name.endswith("mixed")] == [1]


@pytest.mark.usefixtures("workshop", "session")
class TestOperators:
    @pytest.mark.parametrize("name", ["double_some", "composite"])
    def test_cuda_tensors_reach_the_kernel(self, session, name):
        operator = getattr(torch.ops.workshop, name)
        assert torch.equal(operator(numbers(9), 0), 2 * numbers(9)) and session.narrowings is not None
        with pytest.raises(KernelFault):
            operator(numbers(9), 1)

    def test_each_device_has_its_own_kernel(self):
        assert torch.ops.workshop.either(torch.ones(1, device="cuda")).item() == 2
        assert torch.ops.workshop.either(torch.ones(1)).item() == 3

    @pytest.mark.parametrize("through", ["binding", "operator", "python"])
    def test_backward(self, extension, through):
        class Doubling(torch.autograd.Function):
            @staticmethod
            def forward(context, x, extra):
                context.extra = extra
                return extension.double_some(x, 0)

            @staticmethod
            def backward(context, gradient):
                return extension.double_some(gradient, context.extra), None

        ways = {"binding": extension.differentiable, "operator": torch.ops.workshop.tracked}
        double, x = ways.get(through, Doubling.apply), numbers(6).requires_grad_()
        double(x, 0).square().sum().backward()
        assert x.grad.is_cuda and torch.equal(x.grad, 8 * x)
        with pytest.raises(KernelFault, match="doubled"):
            double(x, 1).sum().backward()


class TestCampaigns:
    def test_a_scan_that_refills_shared_memory_too_early(self, extension):
        def reference(x, steps):
            rows = [0]
            for row, step in zip(x, steps, strict=True):
                rows.append(0.5 * rows[-1] + step * row)
            return torch.stack(rows[1:])

        def campaign(wait):
            op = gpuemu.Op(
                "x[T, D], steps[T] -> [T, D]", reference, dtypes=["float32"], dims={"T": range(1, 40)}
            )
            scan = lambda x, steps: extension.run_scan(x.contiguous(), steps.contiguous(), wait)  # noqa: E731
            return gpuemu.fuzz(scan, op, iterations=12, device="emulated")

        assert campaign(True).ok
        failures = campaign(False).failures
        assert {each.kind for each in failures} == {"race"}
        assert all(str(line_of("// refills")) in each.message for each in failures)

    def test_gradients(self, extension):
        result = gpuemu.fuzz(
            lambda x: extension.differentiable(x, 0), DOUBLE, 10, device="emulated", grad=True
        )
        assert result.ok and result.launched

    def test_a_check_before_any_launch_is_a_refusal(self, workshop):
        for kernel in (
            lambda x: vars(workshop)["extension"].double_floats(x),
            lambda x: torch.ops.workshop.either(x),
        ):
            result = gpuemu.fuzz(kernel, DOUBLE, 15, device="emulated")
            assert result.passed and not result.failures and "only float32" in str(result)

    def test_a_crash_in_host_code_costs_one_case(self, workshop, cli, tmp_path, monkeypatch):
        monkeypatch.chdir(ROOT)
        (tmp_path / "kernels.py").write_text(
            "import itertools, os, torch\n"
            "def silu(x):\n"
            "    from tests.cuda.extensions.workshop import extension\n"
            "    if x.dtype == torch.bfloat16:\n"
            "        extension.crash()\n"
            "    return torch.nn.functional.silu(extension.double_some(x.double(), 0) / 2).to(x.dtype)\n"
        )
        status, out, _ = cli("fuzz", f"{tmp_path}/kernels.py:silu", "-n", 3, "--device", "emulated", "--json")
        result = json.loads(out)
        assert status == 1 and result["passed"] == 2
        assert [(each["dtype"], each["verdict"]["kind"]) for each in result["failures"]] == [
            ("bfloat16", "crash")
        ]

    def test_the_demo(self, cli, monkeypatch):
        monkeypatch.chdir(ROOT)
        example, options = (
            Path("examples/cuda_rmsnorm.py"),
            ("-n", 10, "--device", "emulated", "--op", "rmsnorm"),
        )
        assert cli("fuzz", f"{example}:rmsnorm", *options)[0] == 0
        status, out, _ = cli("fuzz", f"{example}:rmsnorm_buggy", *options)
        read, written = line_of("total += partial", example), line_of("] = squares", example)
        assert status == 1
        assert re.search(
            rf"race: row_norm<false> at {example}:{read}, .* partial\[\d\], .* line {written} ", out
        )


def test_a_script_runs_from_the_cache_without_a_compiler(workshop, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch\n"
        "from gpuemu_cuda.extensions import building\n"
        "building._compile = lambda *_: sys.exit('it compiled')\n"
        f"sys.path.insert(0, {str(ROOT)!r})\n"
        "from tests.cuda.extensions.workshop import extension\n"
        "print(extension.double_some(torch.ones(2, device='cuda'), 0).tolist())\n"
    )
    done = subprocess.run([sys.executable, "-m", "gpuemu", "run", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[2.0, 2.0]\n"), done.stderr


def test_load_compiles_whole_what_it_cannot_split(session):
    folder = HERE / "operators"
    load("shifting", [str(folder / "library.cpp"), str(folder / "shift.cu")], is_python_module=False)
    x = numbers(8)
    assert torch.equal(torch.ops.shifting.shift(x, 2, 6), x[2:])
    with pytest.raises(KernelFault, match=rf"shift.cuh:{line_of('+ by]', folder / 'shift.cuh')}"):
        torch.ops.shifting.shift(x, 3, 6)


PLAIN_MODULE = """
#include <Python.h>
static PyObject* answer(PyObject*, PyObject*) { return PyLong_FromLong(ANSWER); }
__global__ void idle() {}
static PyMethodDef methods[] = {{"answer", answer, METH_VARARGS}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "plain", nullptr, 0, methods};
PyMODINIT_FUNC PyInit_plain() { return PyModuleDef_Init(&module); }
"""
MISSPELT = """
__global__ void copy(float* y) {
  y[threadIdx.x] = misspelt;
}
"""


def plain(source, *flags):
    """It takes a second to build, having nothing of torch's in it."""
    return load_inline("plain", "", source, extra_cuda_cflags=list(flags), no_implicit_headers=True)


@pytest.mark.usefixtures("session")
class TestBuilds:
    def test_two_builds_of_one_name_stay_apart(self):
        assert [plain(PLAIN_MODULE, f"-DANSWER={answer}").answer() for answer in (1, 2, 1)] == [1, 2, 1]

    def test_a_damaged_library_is_built_again(self, monkeypatch):
        monkeypatch.setattr("gpuemu_cuda.extensions.loading.load", lambda library, *_: library)
        library = plain(PLAIN_MODULE, "-DANSWER=3")
        library.write_bytes(b"damaged")
        monkeypatch.undo()
        assert plain(PLAIN_MODULE, "-DANSWER=3").answer() == 3

    def test_a_missing_function_is_bad_input(self):
        with pytest.raises(CompileError, match=r"undefined reference to absent\(int\)"):
            plain(f"int absent(int);{PLAIN_MODULE}", "'-DANSWER=absent(1)'")

    def test_a_part_of_torch_that_is_not_emulated_is_named(self):
        declared = "namespace at::cuda { int getCurrentCUDASparseHandle(); }"
        with pytest.raises(Unsupported, match="getCurrentCUDASparseHandle"):
            plain(declared + PLAIN_MODULE, "'-DANSWER=at::cuda::getCurrentCUDASparseHandle()'")

    def test_too_much_shared_memory_does_not_build(self):
        greedy = "__global__ void greedy(int* y) { __shared__ int s[13000]; s[*y] = 1; *y = s[y[1]]; }"
        with pytest.raises(CompileError, match="too much shared data"):
            plain(greedy + PLAIN_MODULE, "-DANSWER=1")


def test_a_compile_error_in_a_campaign_is_bad_input_with_the_users_line():
    line = line_of("= misspelt" + ";", Path(__file__))
    with pytest.raises(
        gpuemu.UsageError, match=rf'test_extensions.py\({line}\): error: identifier "misspelt"'
    ):
        gpuemu.fuzz(lambda x: plain(MISSPELT), DOUBLE, device="emulated")


def test_code_that_falls_back_on_torch_does_not_pass():
    def double(x):
        with contextlib.suppress(Exception):
            plain(MISSPELT)
        return 2 * x

    with pytest.raises(gpuemu.UsageError, match=r"went on without an extension .*misspelt"):
        gpuemu.fuzz(double, DOUBLE, device="emulated")
    with pytest.warns(RuntimeWarning, match="went on without an extension"), gpuemu.emulate():
        double(1)


@pytest.mark.parametrize("tries_again", [False, True])
@pytest.mark.parametrize(
    ("command", "status"),
    [(["gpuemu", "run"], 3), (["pytest", "--gpuemu-emulate"], 1)],
    ids=["run", "pytest"],
)
def test_a_program_that_goes_on_after_a_failed_build_passes_only_if_it_builds_again(
    command, status, tries_again, tmp_path
):
    sources = [MISSPELT, PLAIN_MODULE] if tries_again else [MISSPELT]
    (tmp_path / "fallback.py").write_text(
        "import contextlib\n"
        "from torch.utils.cpp_extension import load_inline\n"
        "def test_builds():\n"
        f"    for source in {sources!r}:\n"
        "        with contextlib.suppress(Exception):\n"
        "            load_inline('plain', '', source, extra_cuda_cflags=['-DANSWER=1'], no_implicit_headers=True)\n"
        "if __name__ == '__main__':\n"
        "    test_builds()\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", *command, "fallback.py"], cwd=tmp_path, capture_output=True, text=True
    )
    said = done.stdout + done.stderr
    assert done.returncode == (0 if tries_again else status), said
    assert bool(re.search("not checked: .*misspelt", said)) != tries_again


class TestPrebuilt:
    def build(self, folder, *libraries):
        (folder / "plain.cu").write_text(PLAIN_MODULE)
        flags = ["-shared", "-Xcompiler=-fPIC", "-DANSWER=1", f"-I{building.headers.PYTHON}"]
        flags += [
            f"-L{toolkit().root / 'lib'}",
            f"-L{building.headers.TORCH / 'lib'}",
            "-Xlinker=--no-as-needed",
        ]
        run_compiler(
            [toolkit().nvcc, *flags, folder / "plain.cu", "-lc10", *libraries, "-o", folder / "plain.so"]
        )

    def test_it_may_be_imported_but_not_given_a_tensor(self, tmp_path, monkeypatch, session):
        self.build(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        from plain import answer

        assert answer() == 1
        with pytest.raises(Unsupported, match=r"plain\.answer .* build its sources with .*load_inline"):
            answer(numbers(2))
        assert session.record().unchecked

    def test_one_that_cannot_be_opened_gives_the_way_out(self, tmp_path, session):
        (tmp_path / "empty.cpp").touch()
        missing = tmp_path / "libcudart.so.1"
        run_compiler([toolkit().gxx, "-shared", tmp_path / "empty.cpp", "-o", missing])
        self.build(tmp_path, f"-L{tmp_path}", "-Xlinker=-l:libcudart.so.1")
        with pytest.raises(OSError, match=r"build its sources .*libcudart\.so\.1"):
            torch.ops.load_library(tmp_path / "plain.so")


@pytest.mark.gpu
def test_a_real_gpu_keeps_torchs_own_build():
    assert "torch_extensions" in plain(PLAIN_MODULE, "-DANSWER=4").__file__
