"""The text of an extension: where its lines came from, and its halves for g++ and nvcc."""

import re
from pathlib import Path

import pytest

from gpuemu_cuda.extensions.halves import host_flags
from gpuemu_cuda.extensions.lines import located
from gpuemu_cuda.extensions.scanning import Unsure
from gpuemu_cuda.extensions.splitting import only_declares, split


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize(
    ("declaration", "on_host", "on_device"),
    [
        ("int f(int x) { return x; }", True, False),
        ("torch::Tensor f(torch::Tensor x, int n = 1);", True, False),
        ("static torch::Tensor cache;", True, False),
        ("struct F : torch::autograd::Function<F> { int f() { return 1; } };", True, False),
        ('PYBIND11_MODULE(name, m) { m.def("}", f); }', True, False),
        ("template <class T, int N = (1 > 2)> __device__ T f(T x) { return '}'; }", False, True),
        ("DEVICE float4 operator+(float4 a, float4 b) { return a; }", False, True),
        ("extern __shared__ float stage[];", False, True),
        ("__host__ __device__ int f() { return 1'000; }", True, True),
        ("constexpr int f(int x) { return x; }", True, True),
        ("struct alignas(16) Pair { float a, b; __device__ float sum() { return a + b; } };", True, True),
        ("__constant__ float table[2] = {1, 2};", True, True),
        ("const int size = sizeof(float);", True, True),
    ],
)
def test_each_half_keeps_what_it_may_use(declaration, on_host, on_device):
    halves = split(
        f'#define DEVICE __device__ inline\nnamespace a {{ extern "C" {{\n{declaration} /* }} */\n}} }}'
    )
    assert (declaration in halves.host, declaration in halves.device) == (on_host, on_device)


def test_a_kernel_becomes_a_stub_and_its_macros_stay():
    host = split(
        "template <class... R> __global__ void __launch_bounds__(f(1), 2)\n"
        "k(Pair<1, 2> p, const float* __restrict__ x, int a[3], int n = g(1, 2), R... rest) {\n"
        "#define WIDTH 4\n#pragma unroll\n  threadIdx.x;\n}"
    ).host
    assert "gpuemu_this_kernel, p, x, a, n, rest...); } #define WIDTH 4" in words(host)
    assert "threadIdx" not in host and "unroll" not in host


@pytest.mark.parametrize("callee", ["k", "::a::k<T, Pair<1, 2>>", "k_##T", "(*chosen)", "table[i]"])
def test_a_launch(callee):
    host = split(f"void f() {{ if (x) {callee} <<<dim3(n >> 1, 2), size<T>>>> (x); }}").host
    assert f"if (x) __cudaPushCallConfiguration(dim3(n >> 1, 2), size<T>) ? (void)0 : {callee} (x);" in words(
        host
    )


def test_lines_keep_their_numbers():
    source = "__global__ void k(int a,\n int b) {\n}\nvoid f() {\n k<<<1, // grid\n 2>>>(1, 2);\n}\nint end;"
    halves = split(source)
    assert halves.host.count("\n") - 1 == halves.device.count("\n") == source.count("\n")


@pytest.mark.parametrize(
    "source",
    [
        "#define KERNEL __global__ void\nKERNEL k() {}",
        "#define INSTANCE(T) template void f<T>();\nINSTANCE(float)\nint g() { return 1; }",
        "#ifdef __CUDACC__\nint x;\n#endif",
        "#if TORCH_VERSION_MINOR > 3\nint x;\n#endif",
        "#if A\nvoid f() {\n#else\nvoid g() {\n#endif\n}",
        "#if A\n__device__\n#endif\nint f() { return 1; }",
        "static __device__ int counter;",
        "namespace { __constant__ int table[2]; }",
        "__managed__ int x;",
        "void f() { run([] __device__ (int i) {}); }",
        'void f() {\n#include "body.h"\n}',
        "void f() { object.k<<<1, 1>>>(); }",
        "void f() {",
    ],
)
def test_what_could_change_meaning_is_left_to_nvcc(source):
    with pytest.raises(Unsure):
        split(source)


def test_only_known_flags_take_the_fast_path():
    given = [
        "-O3",
        "-D",
        "A=1",
        "-Iinclude",
        "--use_fast_math",
        "-Xptxas",
        "-v",
        "-gencode",
        "arch=compute_80",
    ]
    assert list(host_flags([*given, "-Xcompiler", "-O3,-fPIC", "--std=c++17"])) == [
        *("-D", "A=1", "-Iinclude", "-std=c++17")
    ]
    for flags in (["-Xcompiler", "-ffast-math"], ["-rdc=true"], ["--default-stream", "per-thread"]):
        with pytest.raises(Unsure):
            list(host_flags(flags))


def test_only_mere_bindings_share_a_compilation():
    assert only_declares(
        '#include <vector>\nint f(int);\nPYBIND11_MODULE(n, m) { m.def("f", [] { return 1; }); }'
    )
    for source in ("#define N 3", "using namespace std;", "int f() { return 1; }", "int f(int n = 1);"):
        assert not only_declares(source)


PYTHON = r'''import textwrap
size = 4
FIRST = """__global__ void first(int* out) {
  *out = 1;
}"""
SECOND = textwrap.dedent(f"""
    #define SET(value) \\
      *out = value
    __global__ void second(int* out) {{
      SET({size});
      printf("second is done\\n");
    }}
""")
text = "\n".join(["#include <made_up_" + "header.h>", SECOND, FIRST, "void declared_on_one_line();"])
'''


def test_strings_are_found_in_the_file_that_wrote_them(tmp_path):
    path, names = tmp_path / "kernels.py", {}
    path.write_text(PYTHON)
    exec(PYTHON, names)
    places, file, number = {}, None, 0
    text = located(names["text"], Path("cuda.cu"), [str(path)])
    for line in text.splitlines():
        if directive := re.fullmatch(r'#line (\d+) "(.*)"', line):
            number, file = int(directive[1]) - 1, Path(directive[2]).name
        else:
            places[line.strip()] = f"{file}:{(number := number + 1)}"
    assert places["#include <made_up_header.h>"] == "cuda.cu:1"
    assert places["SET(4);"] == "kernels.py:10" and places["*out = 1;"] == "kernels.py:4"
    assert places["void declared_on_one_line();"] == "kernels.py:14"
    assert re.sub(r"#line .*\n", "", text) == names["text"] + "\n" and "\\\n#line" not in text
