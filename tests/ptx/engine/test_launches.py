"""What a launch does beside arithmetic and findings, which the conformance and fault suites cover."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpuemu import KernelFault
from gpuemu_core.base.errors import BuildError, Unsupported
from gpuemu_device.buffers import DEFINED, TAINTED, UNWRITTEN
from gpuemu_ptx.engine import runtime
from gpuemu_ptx.engine.modules import LoadedModule
from tests.ptx.engine.bench import Array, module_of, run

HEAD = ".version 8.0\n.target sm_80\n.address_size 64\n"


def kernel(name):
    return module_of("launches.cu").kernel(name)


def line_of(text):
    lines = Path(__file__).with_name("launches.cu").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def written(body):
    """A kernel with the pointer %out, and some registers."""
    registers = ".reg .b64 %out, %d<4>; .reg .b32 %r<4>; .reg .pred %p;"
    text = (
        f"{HEAD}.visible .entry k(.param .u64 out) {{ {registers} ld.param.u64 %out, [out];\n{body}\nret; }}"
    )
    return LoadedModule(text).kernel("k")


def test_printf_formats_as_c_does():
    lines = []
    run(kernel("formats"), 1, 2, Array(list(b"xyz"), dtype=np.uint8), output=lines.append)
    assert lines == [
        f"-1|    7|ff  |-1099511627776|q|1.50|1.234e+03|word|{own}|xy|  9|1|100%\n".encode()
        for own in ("ab", "ac")
    ]


def test_printing_an_undefined_value_is_a_finding():
    with pytest.raises(KernelFault, match="undefined value is printed"):
        run(kernel("print_unwritten"), 1, 1, Array(size=1))


@pytest.mark.parametrize(
    ("index", "frees", "message"),
    [
        (3, 0, None),
        (4, 0, "outside its allocation|no device allocation"),
        (0, 1, "after it was freed"),
        (0, 2, "frees .* again"),
    ],
)
def test_the_devices_heap_outlives_a_launch_and_is_checked(index, frees, message):
    table, out = Array(size=8, dtype=np.int64), Array(size=8)
    run(kernel("allocate"), 1, 8, table)
    if message:
        with pytest.raises(KernelFault, match=message):
            run(kernel("consume"), 1, 8, table, out, index, frees)
    else:
        run(kernel("consume"), 1, 8, table, out, index, frees)
        assert out.values.tolist() == list(range(3, 11))


def test_an_endless_kernel_times_out_and_the_next_launch_is_unharmed():
    with pytest.raises(
        KernelFault, match=r"endless at .*launches.cu:\d+.*still running after 0.05 s"
    ) as caught:
        run(kernel("endless"), 1, 64, Array([0] * 64), timeout=0.05)
    assert caught.value.kind == "timeout"
    out = Array([1, 1, 0])
    run(kernel("recurse"), 1, 1, out, 500)
    assert out.values[2] == 500


def test_endless_recursion_is_a_crash_of_the_kernel_alone():
    with pytest.raises(KernelFault, match="nest too deeply"):
        run(kernel("recurse"), 1, 1, Array([1, 1, 0]), -1)


def test_a_last_block_may_read_the_parts_of_very_many_blocks():
    total = Array([0])
    run(kernel("last_block"), 100_000, 32, Array(size=100_000), Array([0]), total)
    assert total.values[0] == 100_000


def test_blocks_can_wait_for_each_other_only_if_they_all_fit_the_device():
    count = Array([0])
    run(kernel("rendezvous"), 640, 32, count, arch="sm_75")
    assert count.values[0] == 640
    with pytest.raises(KernelFault, match=r"deadlock.*1 more blocks cannot start until one of the 640"):
        run(kernel("rendezvous"), 641, 32, Array([0]), arch="sm_75")


def test_a_loop_that_works_while_it_watches_a_flag_is_no_deadlock():
    out = Array(size=64)
    run(kernel("search"), 2, 32, Array([0]), out, 50_000)
    assert out.values[0] == np.int64((pow(5, 50_000, 2**34) - 1) // 4).astype(np.int32)


def test_a_launch_says_what_it_read_and_wrote_and_keeps_the_states():
    source, target, unused = Array(size=8), Array(size=8), Array([0])
    run(kernel("copy"), 1, 32, Array([1, 2]), source, unused, 2)
    result = run(kernel("copy"), 1, 32, source, target, unused, 3)
    assert (result.read, result.written) == ((source.buffer,), (target.buffer,))
    assert target.states.tolist() == [DEFINED] * 2 + [TAINTED] + [UNWRITTEN] * 5
    assert target.buffer.origin["line"] == line_of("= from[")
    run(kernel("copy"), 1, 32, Array(range(8)), target, unused, 8)
    assert target.buffer.defined


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("sample", f"launches.cu:{line_of('tex1Dfetch')} uses tex.1d"),
    ],
)
def test_what_cannot_be_run_is_refused_before_anything_runs(name, message):
    out = Array([0, 0])
    with pytest.raises(Unsupported, match=re.escape(message)):
        run(kernel(name), 2, 1, *[0] * (name == "sample"), out)
    assert not out.values.any()


@pytest.mark.parametrize(
    "statement",
    [
        "ld.global.novel.u32 %r0, [%out];",
        "ld.global.u32 %r0;",
        "ld.global.v4.u64 {%d0, %d1, %d2, %d3}, [%out];",
        "st.async.global.u32 [%out], 1;",
        "st.global.v2.u32 [%out], {%r0, %r1, %r2};",
        "atom.global.mul.u32 %r0, [%out], 2;",
        "add.s32 %r0, %r1;",
        "mov.u32 %r0, %pm0;",
        "mov.u64 %d0, nowhere;",
        "shfl.down.b32 %r0, %r1, 1, 31;",
        "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%r0], 32;",
        "tcgen05.fence::before_thread_sync;",
        "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [%r0], [%r1];",
        "cp.async.bulk.tensor.2d.shared::cta.global.tile::gather4 [%r0], [%d0, {0, 0}], [%r1];",
        "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group.cta_group::2 [%d0, {0}], [%r0];",
        "mbarrier.novel.shared.b64 [%r0], 16;",
        "call nowhere;",
        "bra nowhere;",
        "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0, %r1}, %d0, %d1, 1, 1, 1, 0, 0;",
    ],
)
def test_an_unknown_form_is_refused_and_never_ignored(statement):
    with pytest.raises(Unsupported):
        run(written(statement), 1, 1, Array([0] * 8))


def test_modules_are_linked_by_name_and_keep_their_own_variables():
    caller = f"""{HEAD}.extern .func (.param .b32 r) other(); .extern .global .u32 common; .global .u32 own = 1;
    .visible .entry k(.param .u64 out) {{ .reg .b64 %d; .reg .b32 %r<3>; .param .b32 got; ld.param.u64 %d, [out];
    call (got), other, (); ld.param.b32 %r0, [got]; ld.global.u32 %r1, [own]; ld.global.u32 %r2, [common];
    st.global.v2.u32 [%d], {{%r0, %r1}}; st.global.u32 [%d+8], %r2; ret; }}"""
    callee = f"""{HEAD}.visible .global .u32 common = 3; .global .u32 own = 2;
    .visible .func (.param .b32 r) other() {{ .reg .b32 %r; ld.global.u32 %r, [own]; st.param.b32 [r], %r; ret; }}"""
    out = Array(size=3)
    run(LoadedModule(caller, callee).kernel("k"), 1, 1, out)
    assert out.values.tolist() == [2, 1, 3]
    with pytest.raises(Unsupported, match="external function other"):
        run(LoadedModule(caller).kernel("k"), 1, 1, out)


def test_threads_also_switch_on_processors_other_than_x86():
    script = (
        "from gpuemu_ptx.engine import runtime; runtime.FLAGS += ('-O0', '-DGPUEMU_PORTABLE_FIBRES')\n"
        "from tests.ptx.engine.test_launches import *\n"
        "test_blocks_can_wait_for_each_other_only_if_they_all_fit_the_device()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[3])


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with pytest.raises(BuildError, match=r"g\+\+.*not installed"):
        runtime.library.__wrapped__()
