"""The toolchain and the cache of builds."""

import ctypes
import subprocess
import sys
from pathlib import Path

import pytest

from gpuemu_core.base.errors import Unsupported, UsageError
from gpuemu_cuda import toolchain
from gpuemu_cuda.builds import built
from gpuemu_cuda.nvcc_flags import split_flags
from gpuemu_cuda.runtime.fatbins import image_in
from gpuemu_device.archs import find_arch


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Copier:
    """A compiler that copies its one input."""

    def __init__(self, folder):
        self.input, self.runs = folder / "input", 0
        self.input.write_text("one")

    def __call__(self, folder):
        self.runs += 1
        (folder / "product").write_text(self.input.read_text())
        return [self.input]

    def product(self, key="key"):
        return (built([key], self) / "product").read_text(), self.runs


def test_a_build_follows_its_key_and_the_content_of_its_inputs(cache, tmp_path):
    copier = Copier(tmp_path)
    assert copier.product() == copier.product() == ("one", 1)
    first = built(["key"], copier)
    copier.input.write_text("one")
    assert copier.product() == ("one", 1)
    copier.input.write_text("two")
    assert copier.product() == ("two", 2)
    assert built(["key"], copier) != first
    assert copier.product("other") == ("two", 3)


@pytest.mark.parametrize("pattern", ["product", "*.json"])
@pytest.mark.parametrize("damage", [None, b"", b"\xff\xfe", b"[{}, {}]", b"[1, 2]"])
def test_a_damaged_entry_is_rebuilt(cache, tmp_path, pattern, damage):
    copier = Copier(tmp_path)
    copier.product()
    [path] = cache.rglob(pattern)
    path.unlink() if damage is None else path.write_bytes(damage)
    assert copier.product() == copier.product() == ("one", 2)


def test_a_cache_that_cannot_be_written_only_costs_time(cache, tmp_path):
    cache.write_text("a file where the folder would be")
    assert Copier(tmp_path).product() == ("one", 1)


def test_processes_share_one_build(cache, tmp_path):
    script = """if True:
        import sys, time
        from gpuemu_cuda.builds import built
        def make(folder):
            open(sys.argv[1], "a").write("built ")
            time.sleep(0.5)
            (folder / "product").write_text("whole")
            return []
        print((built(["key"], make) / "product").read_text())
    """
    command = [sys.executable, "-c", script, tmp_path / "log"]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [child.communicate()[0] for child in children] == ["whole\n"] * 3
    assert (tmp_path / "log").read_text() == "built "


def test_ptx_names_the_file_as_asked(cache):
    assert '.file\t1 "dir/mine.cu"' in toolchain.ptx_of(
        "__global__ void k(int* x) { *x = 1; }", name="dir/mine.cu"
    )
    with pytest.raises(toolchain.CompileError, match=r"^mine.cu:2:\d+: fatal error: absent.h: No such file"):
        toolchain.ptx_of('#warning an error: not\n#include "absent.h"', name="mine.cu")


def test_a_missing_compiler_names_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match=r"apt install g\+\+"):
        toolchain.toolkit.__wrapped__()
    monkeypatch.setattr(toolchain, "_nvcc_candidates", lambda: [tmp_path / "nvcc"])
    with pytest.raises(UsageError, match=r"nvcc.*pip install '.\[cuda\]'"):
        toolchain.toolkit.__wrapped__()


def test_a_binary_without_ptx_is_refused_with_the_way_out(tmp_path):
    (tmp_path / "k.cu").write_text("__global__ void k() {}")
    toolchain.run_compiler(
        [toolchain.toolkit().nvcc, "-fatbin", "-gencode=arch=compute_90,code=sm_90", "k.cu"], cwd=tmp_path
    )
    data = ctypes.create_string_buffer((tmp_path / "k.fatbin").read_bytes())
    wrapper = (ctypes.c_uint64 * 2)(0x1466243B1, ctypes.addressof(data))
    with pytest.raises(Unsupported, match=r"holds no PTX.*give gpuemu its source"):
        image_in(ctypes.addressof(wrapper))


def test_flags_are_sorted_into_their_steps():
    given = "-O3 -include a.cu -gencode arch=compute_80,code=sm_80 -gencode=arch=compute_100,code=sm_100 b.cu -o out"
    flags = split_flags(
        [*given.split(), "-lcublas,m", "-lineinfo", "-Xcompiler", "-fopenmp", "c.o"], find_arch("90")
    )
    assert flags.compile[:6] == (
        "-O3",
        "-include",
        "a.cu",
        "-Xcompiler",
        "-fopenmp",
        "-gencode=arch=compute_80,code=compute_80",
    )
    assert (flags.link, flags.sources, flags.objects) == (
        ("-lm", "-fopenmp"),
        (Path("b.cu"),),
        (Path("c.o"),),
    )
