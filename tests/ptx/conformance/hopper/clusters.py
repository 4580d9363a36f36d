"""Clusters: their special registers, and each way into another block's shared memory."""

from dataclasses import dataclass

import numpy as np

from tests.ptx.conformance.harness import Case
from tests.ptx.conformance.hopper.unit import HOPPER


@dataclass(frozen=True, eq=False)
class Clustered(Case):
    cluster: tuple[int, int, int] = (4, 1, 1)

    @property
    def source(self):
        return super().source.replace("void", f"void __cluster_dims__{self.cluster}", 1)


def kernel(name, body, grid=(8, 1, 1), **more):
    """`in` has 256 words for the block, and so has `out`."""
    start = """unsigned block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
    unsigned rank = SPECIAL("cluster_ctarank"), next = (rank + 1) % 4; in += 256 * block; out += 256 * block;"""
    words = 256 * int(np.prod(grid))
    launch = {"grid": grid, "block": (64, 1, 1), "shared_bytes": 2048, "unit": HOPPER}
    return Clustered(
        name, start + body, lambda seeded: seeded.bits(words, np.uint32), words, **launch, **more
    )


SPECIALS = [
    f"{name}.{axis}"
    for name in ("clusterid", "nclusterid", "cluster_ctaid", "cluster_nctaid")
    for axis in "xyz"
]
READY = "__shared__ u64 bar; if (!tid) init(&bar, 1); stage(in, 256); sync_cluster();"
CASES = [
    kernel(
        "cluster_registers",
        "if (tid) return;"
        + "".join(
            f'*out++ = SPECIAL("{each}");' for each in (*SPECIALS, "cluster_ctarank", "cluster_nctarank")
        )
        + "*out++ = at(smem) >> 24; *out++ = in_block(at(smem), 3) >> 24;"
        + 'asm("getctarank.shared::cluster.u32 %0, %1;" : "=r"(*out) : "r"(in_block(at(smem), next)));',
        grid=(4, 2, 4),
        cluster=(2, 2, 2),
    ),
    kernel(
        "cluster_loads_and_stores",
        """stage(in, 256); sync_cluster(); unsigned x, there = in_block(at(smem + tid), next);
        asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(x) : "r"(there) : "memory");
        asm volatile("st.shared::cluster.u32 [%0+256], %1;" :: "r"(there), "r"(x + rank) : "memory");
        asm volatile("red.shared::cluster.add.u32 [%0+512], %1;"
          :: "r"(in_block(at(smem + tid % 4), 0)), "r"(x) : "memory");
        unsigned* generic = (unsigned*)__cluster_map_shared_rank(smem, (rank + 2) % 4);
        generic[192 + tid] ^= x; atomicMax(generic + 140, x);
        sync_cluster(); copy(out, smem, 256);""",
    ),
    kernel(
        "cluster_multicast",
        READY
        + """if (!tid) {
          expect(&bar, rank == 2 ? 256 : 512);
          if (rank < 2) asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
            " [%0], [%1], 256, [%2], %3;" :: "r"(at(smem + 64 * rank)), "l"(in + 128), "r"(at(&bar)),
            "h"((unsigned short)(rank ? 11 : 15)) : "memory");
        }
        wait(&bar, 0); copy(out, smem, 256); sync_cluster();""",
    ),
    kernel(
        "cluster_copies",
        READY
        + """unsigned there = in_block(at(smem), next), signal = in_block(at(&bar), next);
        if (!tid) {
          expect(&bar, 256 + 512);
          asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];"
            :: "r"(there + 256), "r"(at(smem)), "r"(signal) : "memory");
        }
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];"
          :: "r"(there + 512 + 8 * tid), "r"(in[tid]), "r"(rank), "r"(signal) : "memory");
        wait(&bar, 0); copy(out, smem, 256); sync_cluster();""",
    ),
    kernel(
        "cluster_arrivals",
        READY
        + """for (int turn = 0; turn < 3; ++turn) {
          asm volatile("st.shared::cluster.u32 [%0], %1;"
            :: "r"(in_block(at(smem + 64 * turn + 64 + tid), next)), "r"(smem[64 * turn + 63 - tid] + turn) : "memory");
          __syncthreads();
          if (!tid) asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];"
            :: "r"(in_block(at(&bar), next)) : "memory");
          wait(&bar, turn % 2);
          asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
          out[64 * turn + tid] = smem[64 * turn + 64 + tid];
          asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
        }""",
    ),
]
