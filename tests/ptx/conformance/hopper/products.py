"""wgmma: its rounding in each type, and where descriptors find the operands."""

import itertools

import numpy as np

from tests.ptx.conformance.harness import Case
from tests.ptx.conformance.hopper.unit import HOPPER
from tests.ptx.conformance.matrices.operands import WARPS as KINDS
from tests.ptx.conformance.matrices.operands import WIDTHS, elements

SHARED_WORDS = 12 << 10
SWIZZLES = {0: 16, 3: 32, 2: 64, 1: 128}  # by the descriptor's mode


def product(d, a, b, n, *, in_registers=False, adds="1", scales=(1, 1), transposes=(0, 0), more=""):
    """`d += a * b`, where `a` is a descriptor or four registers."""
    count, k = n * WIDTHS[d] // 64, 256 // WIDTHS[a]
    sums = ", ".join(f"%{at}" for at in range(count))
    first = f"{{%{count + 2}, %{count + 3}, %{count + 4}, %{count + 5}}}" if in_registers else f"%{count + 2}"
    tail = [*(scales if d != "s32" else ()), *(transposes[in_registers:] if WIDTHS[a] == 16 else ())]
    outputs = ", ".join(f'"+r"(d[{at}])' for at in range(count))
    given = ", ".join(f'"r"(a[{at}])' for at in range(4)) if in_registers else '"l"(a)'
    return f"""asm volatile("{{.reg .pred p; setp.ne.u32 p, %{count}, 0; wgmma.fence.sync.aligned;"
      "wgmma.mma_async.sync.aligned.m64n{n}k{k}{more}.{d}.{a}.{b} {{{sums}}}, {first}, %{count + 1}, p"
      "{"".join(f", {each}" for each in tail)}; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;}}"
      : {outputs} : "r"({adds}), "l"(b), {given} : "memory");"""


def rounding(d, a, b, *, in_registers=False, more="", **options):
    """Each block gets another kind of value."""
    n, count = 16, 16 * WIDTHS[d] // 64
    sizes = {"a": 512, "b": 8 * n, "c": 128 * count}  # in words

    def inputs(seeded):
        columns = [
            np.array(elements(seeded, type, operand, words * 32 // WIDTHS[type]))
            .astype(f"u{WIDTHS[type] // 8}")
            .view(np.uint32)
            for (operand, words), type in zip(sizes.items(), (a, b, d), strict=True)
        ]
        return np.hstack(columns)

    first = "const unsigned* a = in + 4 * tid;" if in_registers else "u64 a = descriptor(at(smem), 128, 256);"
    body = f"""in += blockIdx.x * {sum(sizes.values())}; stage(in, 640);
    unsigned d[{count}]; for (int i = 0; i < {count}; ++i) d[i] = in[640 + {count} * tid + i];
    {first} u64 b = descriptor(at(smem + 512), 128, 256);
    {product(d, a, b, n, in_registers=in_registers, more=more, **options)}
    for (int i = 0; i < {count}; ++i) out[(blockIdx.x * 128 + tid) * {count} + i] = d[i];"""
    suffixes = [more.strip("."), "registers" * in_registers, *options]
    name = "_".join(filter(None, ["wgmma", d, a, b, *suffixes]))
    parts = tuple(f"kind {kind}" for kind in range(KINDS))
    launch = {"grid": (KINDS, 1, 1), "block": (128, 1, 1), "shared_bytes": 4096}
    return Case(name, body, inputs, KINDS * 128 * count, unit=HOPPER, parts=parts, **launch)


def layouts(d, type, n, transposes=(0, 0)):
    """Each block has another swizzle, start and phase. The two warpgroups share B."""
    count = n * WIDTHS[d] // 64
    rows = [
        (start, 128 * 11 if span == 16 else 2048, 1024 if span > 32 else 512, mode, phase)
        for (mode, span), (start, phase) in itertools.product(
            SWIZZLES.items(), ((0, 0), (32, 0), (384, 0), (384, 3), (1024 + 128, 5))
        )
    ]
    table = ", ".join("{{{}, {}, {}, {}, {}}}".format(*row) for row in rows)

    def inputs(seeded):
        width = WIDTHS[type] // 8
        if width == 1:
            return seeded.integers(4 * SHARED_WORDS, 0x28, 0x48, np.uint8)
        return seeded.integers(4 * SHARED_WORDS // width, -8, 8, f"f{width}")

    body = f"""static const unsigned table[][5] = {{{table}}}; const unsigned* row = table[blockIdx.x];
    stage(in, {SHARED_WORDS}); unsigned d[{count}];
    u64 a = descriptor(at(smem) + 4096 + tid / 128 * 1024 + row[0], row[1], row[2], row[3], row[4]);
    u64 b = descriptor(at(smem) + row[0], row[1], row[2], row[3], row[4]);
    {product(d, type, type, n, adds="0", transposes=transposes)}
    for (int i = 0; i < {count}; ++i) out[(blockIdx.x * 256 + tid) * {count} + i] = d[i];"""
    name = f"wgmma_layouts_{d}_{type}_n{n}_{transposes[0]}{transposes[1]}"
    parts = tuple(f"swizzle {SWIZZLES[row[3]]} from {row[0]} in phase {row[4]}" for row in rows)
    launch = {"grid": (len(rows), 1, 1), "block": (256, 1, 1), "shared_bytes": 4 * SHARED_WORDS}
    return Case(name, body, inputs, len(rows) * 256 * count, unit=HOPPER, parts=parts, **launch)


CASES = [
    *(rounding(d, "f16", "f16") for d in ("f16", "f32")),
    *(rounding("f32", type, type) for type in ("bf16", "tf32")),
    *(rounding(d, a, b) for d in ("f16", "f32") for a in ("e4m3", "e5m2") for b in ("e4m3", "e5m2")),
    rounding("s32", "s8", "s8"),
    rounding("s32", "u8", "s8", more=".satfinite"),
    rounding("s32", "s8", "u8", in_registers=True),
    *(rounding("f32", type, type, in_registers=True) for type in ("f16", "tf32", "e4m3")),
    rounding("f32", "f16", "f16", scales=(-1, 1)),
    rounding("f32", "bf16", "bf16", scales=(-1, -1)),
    rounding("f32", "e5m2", "e5m2", scales=(1, -1)),
    rounding("f32", "f16", "f16", adds="blockIdx.x % 2"),
    rounding("f32", "bf16", "bf16", in_registers=True, transposes=(0, 1)),
    layouts("f32", "f16", 24),
    layouts("f32", "f16", 256, (0, 1)),
    layouts("f16", "f16", 72, (1, 1)),
    layouts("f32", "tf32", 8),
    layouts("f32", "e4m3", 16),
    layouts("s32", "s8", 32),
]
