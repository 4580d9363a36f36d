"""Faults in the use of wgmma, bulk copies and clusters, each beside the correct kernel."""

import functools
from pathlib import Path

import numpy as np
import pytest

from gpuemu import KernelFault
from gpuemu_cuda.toolchain import ptx_of
from gpuemu_device.buffers import TAINTED
from gpuemu_ptx.engine import tensor_maps
from gpuemu_ptx.engine.modules import LoadedModule
from gpuemu_ptx.engine.replicas import Replicas
from tests.ptx.conformance.hopper.unit import HOPPER
from tests.ptx.engine.bench import Array, run

LAUNCHES = {  # blocks, threads and the size of `out`
    "products": (1, 256, 256),
    "specialised": (1, 160, 128),
    "leaves_early": (3, 32, 16),
    "stores": (1, 64, 192),
    "boxes": (1, 32, 192),
    "pairs": (4, 64, 256),
    "multicast": (4, 64, 256),
}
FLOAT32 = 7


@functools.cache
def module():
    source = Path(__file__).with_name("hopper.cu").read_text().replace('#include "hopper.cuh"', "")
    # Without its time limit, a wait that never ends is a deadlock.
    prelude = HOPPER.prelude.replace("clock64()", "0")
    return LoadedModule(ptx_of(f'{prelude}\n#line 1 "hopper.cu"\n{source}', arch="sm_90a", name="hopper.cu"))


def launched(name, fault=0, **options):
    blocks, threads, size = LAUNCHES[name]
    out, more = Array(np.arange(size), dtype=np.float32), []
    if name in ("specialised", "multicast"):
        more = [Array(np.ones(256), dtype=np.float32)]
    elif name == "boxes":  # it claims 16 rows, and has 12
        more = [tensor_maps.encode(out.buffer.address, FLOAT32, [16, 16], [64], [16, 8], swizzle=2, fill=0)]
    run(module().kernel(name), blocks, threads, out, fault, *more, shared=4096, **options)
    return out


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("products", [4 * 4 * 8] * 256),
        ("specialised", [4 * 6 * 8] * 128),
        ("leaves_early", range(16)),
        ("stores", np.repeat([1, 2, 2], 64)),
        ("boxes", [*range(64), *[0] * 64, *range(64)]),
        ("pairs", np.repeat([1, 0, 3, 2], 64)),
        ("multicast", [2] * 256),
    ],
)
def test_the_correct_kernel_passes(name, expected):
    out = launched(name)
    assert out.values.tolist() == list(expected)
    assert out.buffer.defined


@pytest.mark.parametrize(
    ("name", "fault", "kind", "message"),
    [
        ("products", 2, "race", r"reads .*a\[0\].* with no fence.proxy.async"),
        ("products", 3, "race", r"with no barrier before the wgmma"),
        ("products", 4, "crash", r"other descriptors"),
        ("products", 5, "out_of_bounds", r"b\[128\], which has 128 elements"),
        ("products", 6, "race", r"writes shared a.* before the wgmma at line 11 is awaited"),
        ("products", 7, "race", r"writes shared a.*wgmma"),
        ("products", 8, "race", r"reads an accumulator before the wgmma at line 11"),
        ("specialised", 1, "race", r"reads shared full\[0\], which thread \(0,0,0\) writes"),
        ("specialised", 2, "timeout", r"deadlock"),
        ("specialised", 3, "timeout", r"full\[0\] expects 16 bytes more than were copied"),
        ("specialised", 4, "race", r"reads .* before the bulk copy that thread \(128,0,0\) began"),
        ("specialised", 5, "crash", r"1020 bytes"),
        ("specialised", 6, "race", r"thread \(96,0,0\).* no barrier after the wait for the bulk copy"),
        ("specialised", 7, "race", r"byte 0 of shared smem before the wgmma"),
        ("stores", 1, "race", r"no fence.proxy.async"),
        ("stores", 2, "race", r"no barrier before the bulk copy"),
        ("stores", 3, "crash", r"misaligned"),
        ("stores", 4, "out_of_bounds", r"byte 768 of .*\(768 bytes\)"),
        ("stores", 5, "race", r"writes shared smem\[0\] before the bulk copy"),
        ("stores", 6, "race", r"writes shared smem\[0\] before the bulk copy"),
        ("stores", 7, "race", r"shared smem.*bulk copy"),
        ("stores", 8, "race", r"reads argument 0.* before the bulk copy"),
        ("boxes", 1, "crash", r"multiple of 128"),
        ("boxes", 2, "crash", r"starts 4 bytes into a row.*illegal instruction"),
        ("boxes", 3, "race", r"before the TMA copy"),
        ("boxes", 4, "crash", r"no valid tensor map"),
        ("boxes", 5, "crash", r"coordinate -1"),
        ("boxes", 6, "out_of_bounds", r"byte 768"),
        ("boxes", 7, "crash", r"rank 2"),
        ("pairs", 1, "race", r"no barrier of the cluster"),
        ("pairs", 2, "crash", r"the cluster has 2 blocks"),
        ("pairs", 3, "crash", r"rank 1, which may have exited"),
        ("pairs", 4, "out_of_bounds", r"own\[64\]"),
        ("pairs", 5, "race", r"which block \(1,0,0\) thread \(63,0,0\) writes"),
        ("pairs", 6, "crash", r"may have exited"),
        ("multicast", 1, "race", r"before the bulk copy"),
        ("multicast", 2, "uninitialised_read", r"full\[0\], which was never written"),
        ("multicast", 3, "race", r"no barrier before the bulk copy"),
    ],
)
def test_its_fault_is_found(name, fault, kind, message):
    with pytest.raises(KernelFault, match=message) as caught:
        launched(name, fault)
    assert caught.value.kind == kind


def test_an_unwritten_element_spoils_its_column_of_a_product():
    assert ((launched("products", 1).states == TAINTED) == (np.arange(256) % 4 == 1)).all()


def test_tritons_code_may_leave_the_wait_for_an_accumulator_to_ptxas():
    assert launched("products", 8, replicas=Replicas()).values.tolist() == [4 * 4 * 8] * 256


def test_tritons_code_may_read_its_own_blocks_store_once_the_source_is_free():
    assert launched("stores", 8, replicas=Replicas()).values[128:].tolist() == [2] * 64


def stored_row(room, size, adds=0):
    out = Array([2] * room, dtype=np.float32)
    tensor_map = tensor_maps.encode(out.buffer.address, FLOAT32, [size], [], [32], swizzle=0, fill=0)
    run(module().kernel("tail"), 1, 32, out, adds, tensor_map, shared=128)
    return out.values.tolist()


@pytest.mark.parametrize(("adds", "value"), [(0, 1), (1, 3)])
def test_a_tensor_store_runs_on_to_16_bytes_which_is_harmless_behind_an_allocation(adds, value):
    assert stored_row(24, 18, adds) == [value] * 20 + [2] * 4
    assert stored_row(18, 18, adds) == [value] * 18
    with pytest.raises(KernelFault, match="outside its allocation"):
        stored_row(18, 19, adds)


def test_a_size_that_the_driver_takes_and_the_gpu_does_not():
    assert stored_row(32, 2**31) == [1] * 32
    with pytest.raises(KernelFault, match="size of 2147483649, which is an illegal instruction"):
        stored_row(32, 2**31 + 1)


def test_a_store_that_a_fault_left_in_flight_is_forgotten():
    with pytest.raises(KernelFault):
        launched("stores", 8)
    launched("stores")


def test_the_address_of_a_parameter_survives_32_bits_as_triton_keeps_a_map_s():
    text = """.version 8.5 .target sm_90a .address_size 64
    .visible .entry k(.param .u64 out, .param .align 4 .b8 given[8]) { .reg .b32 %r<3>; .reg .b64 %d<2>;
    mov.b32 %r0, given; cvt.u64.u32 %d0, %r0; cvta.param.u64 %d0, %d0; ld.u32 %r1, [%d0]; ld.param.u32 %r2, [%r0+4];
    ld.param.u64 %d1, [out]; st.global.v2.u32 [%d1], {%r1, %r2}; ret; }"""
    out = Array(size=2)
    run(LoadedModule(text).kernel("k"), 1, 1, out, 5 | 7 << 32)
    assert out.values.tolist() == [5, 7]
