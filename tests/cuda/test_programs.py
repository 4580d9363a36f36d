"""`gpuemu run PROGRAM.cu`. The files `*.h200.txt` are what the same programs printed on an H200."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
MISUSE = PROGRAMS / "misuse.cu"
REDUCE = Path(__file__).parents[2] / "examples" / "reduce.cu"


def at(mark):
    lines = MISUSE.read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if line.endswith(f"// {mark}")]
    return f"misuse.cu:{number}"


def recorded(name):
    return (PROGRAMS / f"{name}.h200.txt").read_text()


def test_the_example(cli):
    assert cli("run", REDUCE, 1000) == (
        0,
        "sum of 1 to 1000: 500500\n",
        "gpuemu: emulated sm_90: 1 launch of 1 kernel, 0 findings\n",
    )


def test_the_runtime_answers_as_a_gpu_does(cli):
    # sm_90 is emulated as an H100, whose memory differs. The stars are cuBLAS's own words for a status.
    apart = ("p.l2CacheSize", "p.memoryBusWidth", "p.persistingL2CacheMaxSize", " ** On entry")
    status, out, err = cli("run", PROGRAMS / "probe.cu")
    ours, theirs = (
        [line for line in text.splitlines() if not line.startswith(apart)]
        for text in (out, recorded("probe"))
    )
    assert ours == theirs
    assert status == 0, err  # it looked at every error


def test_a_fault_is_sticky_as_on_a_gpu_and_is_a_finding(cli):
    status, out, err = cli("run", PROGRAMS / "probe.cu", "trap")
    assert (status, out) == (1, recorded("trap"))
    assert "finding: crash: failing at" in err


def test_correct_work_gives_a_gpus_results_and_no_word_of_warning(cli):
    status, out, err = cli("run", "--nvcc", "-arch=sm_90 -lcublas", PROGRAMS / "work.cu")
    assert (status, out) == (0, recorded("work")), err
    assert len(err.splitlines()) == 1


def test_thrust_and_cub(cli):
    status, out, err = cli("run", PROGRAMS / "algorithms.cu")
    assert (status, out) == (0, "reduce 1\nsort 1\nintersection 1\nscan 1\n"), err


FINDINGS = {
    "unseen_launch": ["crash: the launch of fill", at("unseen_launch"), "(2048, 1, 1)", "never looked"],
    "unseen_shared": [at("unseen_shared"), "65536 bytes", "cudaFuncSetAttribute", "never looked"],
    "double_free": [at("double_free"), "double free", at("x")],
    "long_copy": ["out_of_bounds: cudaMemcpy", at("long_copy"), "writes 256 bytes", "128 bytes", at("x")],
    "after_free": ["out_of_bounds: fill", at("fill"), "freed", at("x")],
    "host_pointer": ["out_of_bounds: fill", "host memory"],
    "segfault": ["crash: the host code", at("segfault"), "SIGSEGV"],
    "wild_copy": ["crash: cudaMemcpy", at("wild_copy"), "SIGSEGV"],
    "reads_late": [at("reads_late"), "touches byte 0 of device memory"],
    "abort": ["crash: the host code", at("abort"), "SIGABRT"],
    "tainted": ["uninitialised_read: 128 of 128 bytes", at("tainted"), "read by twice"],
    "managed_unset": ["uninitialised_read: 8 of 128 bytes of managed memory"],
    "blas_bounds": ["out_of_bounds: cublasSgemm", at("blas_bounds"), "A (4 x 9)"],
    "blas_beta": ["uninitialised_read: 64 of 64 bytes", "read by cublasSgemm", at("blas_beta")],
}


@pytest.mark.parametrize("case", FINDINGS)
def test_a_defect_is_a_finding_with_its_line(cli, case):
    status, out, err = cli("run", MISUSE, case)
    assert (status, out) == (1, ""), err
    [finding] = [line for line in err.splitlines() if line.startswith("gpuemu: finding")]
    assert [part for part in FINDINGS[case] if part not in finding] == [], finding


def test_the_host_cannot_read_device_memory(cli):
    status, out, err = cli("run", MISUSE, "host_reads")
    assert (status, out) == (1, "before")
    assert f"{at('host_reads')} touches byte 12 of device memory" in err


def test_a_failed_launch_that_was_handled_is_a_warning(cli):
    status, _, err = cli("run", MISUSE, "seen_launch")
    assert status == 0
    assert "warning: the launch of fill" in err


def test_unwritten_bytes_reach_the_host_as_nans_with_a_warning(cli):
    status, out, err = cli("run", MISUSE, "half_written")
    assert (status, out) == (0, "1 1")
    assert "warning: cudaMemcpy" in err


def test_static_shared_memory_that_no_gpu_build_would_take(cli):
    status, _, err = cli("run", MISUSE, "oversized")
    assert status == 2
    assert "too much shared data" in err


def test_an_endless_kernel_times_out(cli):
    status, _, err = cli("run", "--timeout", 0.2, MISUSE, "endless")
    assert status == 1
    assert "finding: timeout: endless" in err


def test_a_program_that_ignores_a_fault_is_ended(cli):
    status, out, err = cli("run", MISUSE, "deaf")
    assert (status, out) == (1, "cudaErrorAssert")
    assert "n == 1" in err


@pytest.mark.parametrize(
    ("case", "name"), [("graph", "this part of CUDA graphs"), ("driver", "this part of the CUDA driver API")]
)
def test_what_is_not_emulated_is_refused_when_called(cli, case, name):
    status, _, err = cli("run", MISUSE, case)
    assert status == 3
    assert f"{at(case)}: gpuemu does not emulate {name}" in err


def test_arguments_input_and_status_pass_through_without_torch():
    command = [sys.executable, "-X", "importtime", "-c", "from gpuemu.cli import main; main()"]
    arguments = ["run", MISUSE, "echo", "--arch", "a b;$x", ""]
    done = subprocess.run([*command, *arguments], input="typed", capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (7, "[--arch][a b;$x][]typed")
    assert "gpuemu_cuda" in done.stderr
    assert " torch\n" not in done.stderr


def test_more_sources_with_relocatable_code(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my headers").mkdir()
    Path("my headers/step.h").write_text("#define STEP 5")
    Path("host.cpp").write_text('#include "step.h"\nint steps() { return STEP; }')
    Path("far.cu").write_text("__device__ int base = BASE; __device__ int far(int n) { return base + n; }")
    Path("main.cu").write_text("""#include <cstdio>
        extern __device__ int far(int); int steps();
        __global__ void near(int n) { printf("%d %d", far(n), __CUDA_ARCH_LIST__); }
        int main() { near<<<1, 1>>>(steps()); return cudaDeviceSynchronize(); }
    """)
    command = [
        "run",
        "--nvcc",
        "-rdc=true -G -arch sm_80 -I 'my headers' -DBASE=30 far.cu host.cpp",
        "main.cu",
    ]
    assert cli(*command)[:2] == (0, "35 800")
    Path("my headers/step.h").write_text("#define STEP 6")
    assert cli(*command)[:2] == (0, "36 800")


@pytest.mark.parametrize(
    ("source", "status", "said"),
    [
        (
            "int main() {\n  int unused;\n  first;\n  second;\n}",
            2,
            'bad.cu(3): error: identifier "first" is undefined',
        ),
        ("int helper();\nint main() { return helper(); }", 2, "undefined reference to `helper()'"),
        ("int helper() { return 0; }", 2, "has no main()"),
        ("#include <cudnn.h>\nint main() { cudnnHandle_t h; }", 3, "bad.cu:2: gpuemu does not emulate cuDNN"),
    ],
)
def test_code_that_does_not_build_gets_one_line(cli, tmp_path, source, status, said):
    (tmp_path / "bad.cu").write_text(source)
    result = cli("run", tmp_path / "bad.cu")
    assert result[:2] == (status, "")
    [line] = result[2].splitlines()
    assert said in line


@pytest.mark.parametrize("name", ["`touch ran`.cu", "$(touch ran)/a.cu", 'a";touch ran;".cu'])
def test_a_files_name_is_never_a_command(cli, tmp_path, monkeypatch, name):
    source = tmp_path / name
    source.parent.mkdir(exist_ok=True)
    source.write_text("int main() {}")
    monkeypatch.chdir(source.parent)
    status, _, err = cli("run", source.name)
    assert (status, list(tmp_path.rglob("ran"))) == (2, [])
    assert "would let a shell interpret" in err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([REDUCE.with_name("reduse.cu")], "reduce.cu'?"),
        (["--nvcc", "'-G", REDUCE], "cannot split"),
        (["--nvcc", "--frobnicate", REDUCE], "Unknown option '--frobnicate'"),
        (["--nvcc", "-ptx", REDUCE], "nothing that can be run"),
        (["--nvcc", "-arch=sm_100", REDUCE], "--arch sm_100"),
        ([sys.executable], "is a compiled program"),
        ([REDUCE, "--nvcc", "-ptx", 5], "nothing that can be run"),
        (["--nvcc", "-G", __file__], "--nvcc is for a .cu program"),
    ],
)
def test_bad_command_lines(cli, arguments, said):
    status, _, err = cli("run", *arguments)
    assert status == 2
    assert said in err


def test_a_script_whose_kernel_does_not_compile_is_bad_input(cli, tmp_path):
    (tmp_path / "script.py").write_text("from gpuemu_cuda.toolchain import ptx_of\nptx_of('int a = b;')")
    assert cli("run", tmp_path / "script.py") == (
        2,
        "",
        'gpuemu: kernel.cu(1): error: identifier "b" is undefined\n',
    )
