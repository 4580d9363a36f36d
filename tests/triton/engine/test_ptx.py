"""Inline PTX on packed registers, against ml_dtypes and the definitions in NVIDIA's PTX manual."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from gpuemu_core.base.errors import Unsupported
from tests.triton.engine.direct import empty, run, view


@triton.jit
def snippet(a, b, out, TEXT: tl.constexpr, REGISTERS: tl.constexpr, PACK: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    operands = [tl.load(a + at), tl.load(b + at)]
    tl.store(out + at, tl.inline_asm_elementwise(TEXT, REGISTERS, operands, out.dtype.element_ty, True, PACK))


def apply(text, a, b=None, dtype=None, registers="=r,r,r", pack=1, **options):
    out = torch.zeros(len(a), dtype=dtype or a.dtype)
    run(snippet, 1, a, a if b is None else b, out, text, registers, pack, len(a), **options)
    return out


def words(*numbers):
    return torch.tensor(numbers).to(torch.int32)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("prmt.b32 $0, $1, $2, 0x7B40;", 0x44FF11A1),
        ("lop3.b32 $0, $1, $2, 0x0F0F0F0F, 0xEA;", 0xD4C3B2A1 & 0x44332211 | 0x0F0F0F0F),
        ("shf.r.wrap.b32 $0, $1, $2, 40;", 0x11D4C3B2),
        ("shf.l.clamp.b32 $0, $1, $2, 40;", 0xD4C3B2A1),
        ("bfe.u32 $0, $1, 4, 4;", 0xA),
        ("bfe.s32 $0, $1, 4, 4;", -6),
        ("bfi.b32 $0, $1, $2, 8, 8;", 0x4433A111),
        ("mul.hi.u32 $0, $1, $2;", 0xD4C3B2A1 * 0x44332211 >> 32),
        ("{ .reg .pred p; setp.gt.u32 p, $1, $2; selp.b32 $0, 1, 2, p; }", 1),
        ("{ .reg .pred p; mov.b32 $0, 5; setp.gt.s32 p, $1, $2; @p popc.b32 $0, $1; }", 5),
        ("{ .reg .b8 a, b, c, d; mov.b32 {a, b, c, d}, $1; mov.b32 $0, {d, a, a, b}; }", 0xB2A1A1D4),
        ("cvt.s32.s8 $0, $1;", 0xA1 - 256),
        ("cvt.sat.s8.s32 $0, $2;", 127),
        ("fence.sc.sys; /* a; comment */ mov.b32 $0, $2;", 0x44332211),
    ],
)
def test_bits(text, expected):
    assert apply(text, words(0xD4C3B2A1), words(0x44332211)) == words(expected)


@pytest.mark.parametrize(
    ("name", "dtype", "largest"),
    [("e2m1x2", ml_dtypes.float4_e2m1fn, 6), ("e4m3x2", ml_dtypes.float8_e4m3fn, 448)],
)
def test_packing_to_a_small_float_rounds_to_even_and_saturates(name, dtype, largest):
    x = torch.cat(
        [torch.arange(-124, 124) / 16, torch.tensor([1e-3, 17, 19, 460, 1e9, math.inf, -1e9, -0.0])]
    )
    rounded = np.clip(x.numpy(), -largest, largest).astype(dtype)
    codes = torch.from_numpy(rounded.view(np.uint8)).int()
    pack = f"cvt.rn.satfinite.{name}.f32 q, $1, $2;"
    packed = apply(f"{pack} cvt.u32.u16 $0, q;", x, x.flip(0), torch.int32)
    assert torch.equal(packed, codes << ml_dtypes.finfo(dtype).bits | codes.flip(0))
    back = apply(f"{pack} cvt.rn.f16x2.{name} h, q; mov.b32 {{_, high}}, h; cvt.f32.f16 $0, high;", x, -x)
    assert np.array_equal(back.numpy(), rounded.astype(np.float32))


def test_a_scale_rounds_up_to_a_power_of_two():
    x = torch.tensor([0, 2.0**-127, 1.5 * 2.0**-127, 1, 1.01, 3e38, math.inf, math.nan])
    codes = apply("cvt.rp.satfinite.ue8m0x2.f32 $0, 0.0, $1;", x, dtype=torch.int16, registers="=h,r,r")
    assert codes.tolist() == [0, 0, 1, 127, 128, 254, 254, 255]


@pytest.mark.parametrize(
    ("text", "dtype", "expected"),
    [
        ("cvt.rni.s32.f32 $0, $1;", torch.int32, [2, -4, 300, 0]),
        ("cvt.rzi.sat.s8.f32 $0, $1;", torch.int8, [2, -3, 127, 0]),
        ("cvt.rpi.f32.f32 $0, $1;", torch.float32, [3, -3, 301, 1]),
        ("cvt.rn.relu.bf16.f32 $0, $1;", torch.bfloat16, [2.5, 0, 300, 0.25]),
    ],
)
def test_rounding_modes(text, dtype, expected):
    assert apply(text, torch.tensor([2.5, -3.5, 300.25, 0.25]), dtype=dtype).tolist() == expected


@pytest.mark.parametrize("exact", [False, True])
def test_four_bytes_share_a_register_and_four_halves_take_two(exact):
    text = """{
        prmt.b32 $0, $2, 0x64646464, 0x4140;  // 0x6400 | n is 1024 + n
        prmt.b32 $1, $2, 0x64646464, 0x4342;
        mov.b32 k, 0x64006400;
        sub.f16x2 $0, $0, k; mul.f16x2 $0, $0, $3;
        sub.f16x2 $1, $1, k; mul.f16x2 $1, $1, $4;
    }"""
    codes, scales = torch.arange(32, dtype=torch.uint8) * 7, torch.arange(32).half() / 8
    out = apply(text, codes, scales, torch.float16, "=r,=r,r,r,r", 4, exact=exact)
    assert torch.equal(out, codes.half() * scales)


def test_an_unwritten_element_does_not_taint_its_neighbour_in_a_register():
    x, out = empty(4, dtype=torch.float16), torch.zeros(4, dtype=torch.float16)
    view(x[:3]).mark_written()
    run(snippet, 1, x, x, out, "add.f16x2 $0, $1, $2;", "=r,r,r", 2, 4)
    assert (view(out).states() != 0).tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    "text",
    [
        "cvt.rs.f16x2.f32 $0, $1, $2, $1;",
        "vmad.u32.u32.u32 $0, $1, $2, $1;",
        "ld.global.b32 $0, [$1];",
        "trap;",
    ],
)
def test_the_rest_is_refused(text):
    with pytest.raises(Unsupported, match=text.split()[0]):
        apply(text, torch.ones(2))


@triton.jit
def through_e4b15(x):
    at = x + tl.arange(0, 8)
    tl.store(at, tl.load(at).to(tl.float8e4b15).to(tl.float16))


def test_tritons_own_ptx_for_float8e4b15():
    x = torch.tensor([0, 1, -1.75, 0.375, 0.13, 2.0**-10, -0.5, 9]).half()
    run(through_e4b15, 1, x)
    assert x.tolist() == [0, 1, -1.75, 0.375, 0.125, 2.0**-10, -0.5, 1.75]
