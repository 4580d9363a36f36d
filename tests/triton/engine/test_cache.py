"""The cache on disk never serves a stale or damaged entry."""

import subprocess
import sys
import types

import pytest
import triton
import triton.language as tl
from triton.compiler import ASTSource

from gpuemu_device import cache
from gpuemu_triton.frontend import compile_program
from tests.triton.engine.direct import TARGET

pytestmark = pytest.mark.emulator
settings = types.ModuleType("settings")
settings.EPSILON = 0.25


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def test_a_damaged_entry_is_a_miss():
    assert cache.cached("key", lambda: b"first") == cache.cached("key", lambda: b"unused") == b"first"
    (path,) = cache.folder().iterdir()
    for damage, made in ((path.read_bytes()[:-1], b"second"), (b"", b"third")):
        path.write_bytes(damage)
        assert cache.cached("key", lambda made=made: made) == made


def test_a_folder_that_cannot_be_made_is_no_error(tmp_path):
    (tmp_path / "gpuemu").write_text("in the way")
    assert cache.cached("key", lambda: b"made") == b"made"


@triton.jit
def shift(x):
    return x + settings.EPSILON


@triton.jit
def shifted(x, BY: tl.constexpr):
    tl.store(x, shift(tl.load(x) * BY))


def ttir(by=3):
    return compile_program(ASTSource(shifted, {"x": "*fp32", "BY": "constexpr"}, {"BY": by}), TARGET).ttir


def test_ttir_is_reused_until_anything_it_depends_on_changes(monkeypatch):
    first = ttir()
    with monkeypatch.context() as patch:
        patch.delattr(ASTSource, "make_ir")
        assert ttir() == first
    assert ttir(by=5) != first
    monkeypatch.setattr(settings, "EPSILON", 0.75)
    assert "7.500000e-01" in ttir()


def test_another_process_runs_the_cached_machine_code():
    script = """
import ctypes, llvmlite.binding, sys
from gpuemu_device.llvm import floats
from gpuemu_device.llvm import jit
if sys.argv[1] == "warm":
    del llvmlite.binding.TargetMachine.emit_object
cbrt = lambda word: floats.libm("cbrt", word.to("double")).cast("fptosi", "i64")
root = jit.Routine(lambda fn: fn.give(cbrt(*fn.arguments)), 1)
outer = jit.Routine(lambda fn: fn.give(root(fn, *fn.arguments) + 1), 1)
print(ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(outer.address())(1001))
"""
    for state in ("cold", "warm"):
        assert subprocess.check_output([sys.executable, "-c", script, state], text=True) == "11\n"
