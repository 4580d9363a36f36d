"""wgmma.sp, whose A leaves out half of its elements."""

import numpy as np

from tests.ptx.conformance.harness import Case
from tests.ptx.conformance.hopper.products import SWIZZLES
from tests.ptx.conformance.hopper.unit import HOPPER
from tests.ptx.conformance.matrices.operands import WIDTHS, elements

WORDS = 4096


def sparse(d, type, selector=0, tail=", 1, 1"):
    """Each block has another swizzle for B."""
    width = WIDTHS[type]

    def inputs(seeded):
        values = elements(seeded, type, "a", WORDS * 32 // width)[2].astype(f"u{width // 8}")
        positions = seeded.choice(128 * 8, [4, 14] if type == "tf32" else [4, 8, 9, 12, 13, 14])
        metadata = (positions.reshape(128, 8) << 4 * np.arange(8)).sum(axis=1).astype(np.uint32)
        return np.concatenate([values.view(np.uint32), metadata])

    body = f"""stage(in, {WORDS}); unsigned d[4] = {{}};
    u64 a = descriptor(at(smem), 128, 256), b = descriptor(at(smem) + 4096, 2048, 1024, blockIdx.x);
    asm volatile("wgmma.fence.sync.aligned;"
      "wgmma.mma_async.sp.sync.aligned.m64n8k{512 // width}.{d}.{type}.{type} {{%0, %1, %2, %3}}, %4, %5, %6,"
      " {selector}, 1{tail}; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "l"(a), "l"(b), "r"(in[{WORDS} + tid]) : "memory");
    for (int i = 0; i < 4; ++i) out[(blockIdx.x * 128 + tid) * 4 + i] = d[i];"""
    parts = tuple(f"swizzle {SWIZZLES[mode]}" for mode in range(4))
    launch = {"grid": (4, 1, 1), "block": (128, 1, 1), "shared_bytes": 4 * WORDS}
    return Case(f"wgmma_sparse_{type}_{selector}", body, inputs, 2048, unit=HOPPER, parts=parts, **launch)


CASES = [
    sparse("f32", "f16", 0, ", 1, 1, 0, 0"),
    sparse("f32", "bf16", 1, ", 1, 1, 0, 1"),
    sparse("f32", "tf32", 1),
    sparse("f32", "e4m3"),
    sparse("s32", "s8", tail=""),
]
