"""The shape that this suite's kernels share."""

import numpy as np

from tests.ptx.conformance.harness import Case, Unit

PRELUDE = """
#define tid (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z))
#define lane (tid % 32)
#define gid (blockIdx.x * blockDim.x * blockDim.y * blockDim.z + tid)
#define ALL 0xFFFFFFFFu
typedef unsigned long long u64;
__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
"""
PLAIN = Unit(PRELUDE)
RESULTS = 16


def kernel(name, body, threads=64, blocks=1, unit=PLAIN, **more):
    """`in` has 4096 random words. A thread has one of them in `x`, and RESULTS words of `out` at `o`."""
    block = threads if isinstance(threads, tuple) else (threads, 1, 1)
    return Case(
        name,
        f"unsigned x = in[gid], *o = out + {RESULTS} * gid;\n{body}",
        lambda seeded: seeded.bits(4096, np.uint32),
        RESULTS * blocks * int(np.prod(block)),
        grid=(blocks, 1, 1),
        block=block,
        unit=unit,
        **more,
    )
