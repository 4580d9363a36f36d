"""Every kind of file, against what NVIDIA's tools print."""

import codecs
import os
import re
import shutil
import subprocess

import pytest

from gpuemu_lint import measure, tools
from gpuemu_lint.parsers import resources
from tests.lint.support import CUDA, HEADER, line_of, ptx_kernel, tool


def metrics(report):
    return {(kernel["arch"], kernel["kernel"]): kernel["metrics"] for kernel in report["kernels"]}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """An object with code for sm_80 and sm_90 and PTX for sm_90, and the files made on the way."""
    folder = tmp_path_factory.mktemp("built")
    (folder / "crowd.ptx").write_text(HEADER + ptx_kernel(most_registers=24))
    for arch in (80, 90):
        tool("ptxas", f"-arch=sm_{arch}", folder / "crowd.ptx", "-o", folder / f"{arch}.cubin")
    images = [f"--image3=kind=elf,sm={arch},file={folder}/{arch}.cubin" for arch in (80, 90)]
    images.append(f"--image3=kind=ptx,sm=80,file={folder}/crowd.ptx")
    fatbinary = os.path.join(os.path.dirname(tools.find_all("nvcc")[0].path), "fatbinary")
    subprocess.run([fatbinary, "-64", f"--create={folder}/crowd.fatbin", *images], check=True)
    return folder


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_figures_equal_those_of_ptxas(lint, cramped, arch):
    log = tool("ptxas", "-v", f"-arch={arch}", cramped, "-o", "own.cubin")
    expected = re.search(
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) .*Used (\d+) reg", log, re.S
    )
    (ours,) = metrics(lint(cramped, "--arch", arch)[1]).values()
    names = ("stack_bytes", "spill_store_bytes", "spill_load_bytes", "registers")
    assert [ours[name] for name in names] == list(map(int, expected.groups()))
    assert ours["spill_store_bytes"] > 0


def test_registers_are_physical_and_ptx_is_counted(lint, roomy):
    (ours,) = metrics(lint(roomy)[1]).values()
    assert 40 <= ours["registers"] < 64  # the PTX declares 900
    assert (ours["ptx.global_load_32"], ours["ptx.fma"], ours["ptx.instructions"]) == (40, 40, 126)
    assert (ours["sass.global_load_32"], ours["sass.fma"], ours["sass.global_store_32"]) == (40, 40, 40)


def test_a_cubin_alone_gives_spill_bytes_and_admits_it_has_no_ptx(lint, built):
    (binary,), (source,) = (metrics(lint(built / name)[1]).values() for name in ("80.cubin", "crowd.ptx"))
    assert binary == {name: None if name.startswith("ptx.") else value for name, value in source.items()}


def test_a_fat_binary_gives_every_architecture_and_assembles_its_ptx_for_others(lint, built, refusal):
    found = metrics(lint(built / "crowd.fatbin")[1])
    assert list(found) == [("sm_80", "crowd"), ("sm_90", "crowd")]
    assert found["sm_80", "crowd"] == metrics(lint(built / "crowd.ptx")[1])["sm_80", "crowd"]
    report = lint(built / "crowd.fatbin", "--arch", "8.9")[1]
    assert list(metrics(report)) == [("sm_89", "crowd")]
    assert "PTX was assembled" in report["targets"][0]["notes"][0]
    assert "no kernel for sm_75" in refusal(built / "crowd.fatbin", "--arch", "sm_75")


def test_a_static_library_keeps_members_of_the_same_name_apart(lint, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "k.cu").write_text(f"static __global__ void {name}(int* x) {{ *x = 1; }}\n")
        tool(
            "nvcc", "-c", "-rdc=true", "-arch=sm_80", tmp_path / name / "k.cu", "-o", tmp_path / name / "k.o"
        )
    subprocess.run(["ar", "q", "lib.a", "first/k.o", "second/k.o"], check=True, capture_output=True)
    assert [kernel["kernel"] for kernel in lint("lib.a")[1]["kernels"]] == ["first(int*)", "second(int*)"]


def test_look_alikes_raise_no_alarm(lint):
    status, report = lint(CUDA, "--strict")
    assert (status, report["findings"]) == (0, [])
    steady = metrics(report)["sm_90", "steady"]
    assert steady["stack_bytes"] >= 64 and steady["sass.local_store"] and not steady["spill_store_bytes"]
    assert (steady["shared_bytes"], steady["sass.barrier"], steady["ptx.barrier"]) == (1024, 1, 1)
    assert steady["sass.fp64"] == 3
    assert ("sm_90", "(anonymous namespace)::widen(float const*, double*, float*)") in metrics(report)


def test_each_regression_is_found_on_its_own_line(lint):
    assert lint(CUDA, "--save-baseline", "base.json")[0] == 0
    status, report = lint(CUDA, "--baseline", "base.json", "--nvcc-flags=-DWORSE")
    found = {f["rule"]: (f["file"], f["line"]) for f in report["findings"] if f["rule"] != "drift"}
    rules = ("spills", "lost-tensor-cores", "lost-vector-loads", "lost-vector-stores", "stray-fp64")
    assert (status, found) == (1, {rule: (str(CUDA), line_of(CUDA, rule)) for rule in rules})


def test_a_changed_header_is_not_served_from_the_cache(lint, tmp_path):
    (tmp_path / "my headers").mkdir()
    (tmp_path / "k.cu").write_text('#include "size.h"\n__global__ void __launch_bounds__(SIZE) k() {}\n')
    seen = []
    for size in (64, 64, 128):
        (tmp_path / "my headers" / "size.h").write_text(f"#define SIZE {size}\n")
        report = lint("k.cu", "--nvcc-flags", "-I'my headers'")[1]
        seen.append((report["kernels"][0]["metrics"]["threads"], report["targets"][0]["cached"]))
    assert seen == [(64, 0), (64, 1), (128, 0)]


def test_an_unchanged_file_runs_no_tool_and_a_damaged_entry_is_rebuilt(lint, roomy, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUEMU_DIR", str(tmp_path / "own"))
    first = lint(roomy)[1]
    with monkeypatch.context() as patched:
        patched.setattr(tools.Tool, "run", lambda *_, **__: pytest.fail("a tool was run"))
        again = lint(roomy)[1]
    assert again["kernels"] == first["kernels"]
    assert [report["targets"][0]["cached"] for report in (first, again)] == [0, 1]
    (entry,) = (tmp_path / "own" / "lint").iterdir()
    entry.write_text(entry.read_text()[:100])
    assert lint(roomy)[1] == first


def test_cubins_that_do_not_mark_spills_say_so(lint, built, monkeypatch):
    """Before CUDA 12.8, only ptxas's log tells a spill from a local array."""
    expected = lint(built / "crowd.ptx")[1]["kernels"][0]["metrics"]["spill_store_bytes"]
    monkeypatch.setattr(resources, "_SPILL", re.compile("(?!)"))
    monkeypatch.setattr(measure, "MARKS_SPILLS", (99, 0))
    assert (
        lint(built / "crowd.ptx", "--no-cache")[1]["kernels"][0]["metrics"]["spill_store_bytes"] == expected
    )
    status, report = lint(built / "80.cubin", "--no-cache", "--max", "spill_store_bytes=0")
    assert (status, report["kernels"][0]["metrics"]["spill_store_bytes"]) == (3, None)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode() + b"\0",
        lambda text: text.replace("ret;", "ret; /* größer; { .entry */").encode(),
    ],
)
def test_ptx_as_people_save_it(lint, roomy, tmp_path, save):
    (tmp_path / "saved.PTX").write_bytes(save(roomy.read_text()))
    assert metrics(lint("saved.PTX")[1]) == metrics(lint(roomy)[1])


@pytest.mark.parametrize("name", ["80.cubin", "crowd.fatbin", "crowd.ptx"])
@pytest.mark.parametrize("kept", [0.01, 0.5, 0.99])
def test_a_truncated_file_is_refused(refusal, built, tmp_path, name, kept):
    data = (built / name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(len(data) * kept)])
    assert re.match(f"gpuemu: {name}: .*truncated", refusal(name))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("empty.cubin", b"", "empty"),
        ("picture.cubin", b"\x89PNG\r\n\x1a\n" + bytes(99), "not PTX, CUDA source"),
        ("essay.ptx", b"Dear reader;\n", "not PTX"),
        ("noise.ptx", bytes(range(128, 256)), "not UTF-8"),
        ("big.cubin", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("wrong.ptx", f"{HEADER}.entry k() {{\n frobnicate; }}".encode(), "line 5; error"),
        (
            "future.ptx",
            HEADER.replace("8.0", "99.0").encode() + b".entry k() { ret; }",
            "Unsupported .version",
        ),
        ("wrong.cu", b"__global__ void k() { oops; }", '"oops" is undefined'),
    ],
)
def test_a_foreign_file_is_refused(refusal, tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    message = refusal(name)
    assert name in message and cause in message


def test_other_wrong_targets_are_refused(refusal, built, roomy):
    assert "no CUDA device code" in refusal(shutil.which("ls"))
    assert "no such file" in refusal("gone.cubin")
    assert "not a Triton cache" in refusal(built)
    assert "no kernel for sm_90" in refusal(built / "80.cubin", "--arch", "sm_90")
    assert "cannot be assembled for sm_75" in refusal(roomy, "--arch", "sm_75")
    assert "did you mean 'sm_90'" in refusal(roomy, "--arch", "sm_9O")
    assert "did you mean 'crowd'" in refusal(roomy, "--kernel", "crwd")
    assert "--arch" in refusal(CUDA, "--nvcc-flags=-arch=sm_80")


@pytest.mark.parametrize("missing", ["ptxas", "cuobjdump", "nvdisasm", "nvcc"])
def test_a_missing_tool_is_named(refusal, roomy, tmp_path, monkeypatch, missing):
    for name in {"ptxas", "cuobjdump", "nvdisasm", "nvcc"} - {missing}:
        (tmp_path / name).symlink_to(tools.find_all(name)[0].path)
    monkeypatch.setenv(tools.FOLDERS_VARIABLE, str(tmp_path))
    assert f"no working {missing}" in refusal(CUDA if missing == "nvcc" else roomy)


def test_a_file_without_kernels_is_not_a_pass(lint, tmp_path):
    (tmp_path / "helpers.ptx").write_text(HEADER + ".visible .func helper() { ret; }\n")
    status, report = lint("helpers.ptx", "--save-baseline", "base.json")
    assert (status, report["ok"], (tmp_path / "base.json").exists()) == (3, False, False)
