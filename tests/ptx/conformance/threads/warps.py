"""What the lanes of a warp and the warps of a block do together."""

from tests.ptx.conformance.threads.kernel import kernel

MODES = ("up", "down", "bfly", "idx")

CASES = [
    kernel(
        "shuffle_widths",
        """for (int i = 0; i < 4; i++) {
          int width = 32 >> (i + i / 3), by = in[100 + i] % 7 + 1;
          o[4 * i] = __shfl_sync(ALL, x, x >> 8, width);
          o[4 * i + 1] = __shfl_up_sync(ALL, x, by, width);
          o[4 * i + 2] = __shfl_down_sync(ALL, x, by, width);
          o[4 * i + 3] = __shfl_xor_sync(ALL, x, 3 * by, width);
        }""",
    ),
    kernel(
        "shuffle_any_operands",
        "\n".join(
            f"""asm volatile("{{.reg .pred p; shfl.sync.{mode}.b32 %0|p, %2, %3, %4, -1; selp.u32 %1, 1, 0, p;}}"
                : "=r"(o[{2 * i}]), "=r"(o[{2 * i + 1}]) : "r"(x), "r"(in[gid + 512]), "r"(in[gid + 1024]));"""
            for i, mode in enumerate(MODES)
        ),
        threads=256,
    ),
    kernel(
        "shuffle_wide_values",
        """u64 both = __shfl_xor_sync(ALL, (u64)x << 32 | lane, 5);
        o[0] = both, o[1] = both >> 32, o[2] = __shfl_down_sync(ALL, x * 0.5, 3);""",
    ),
    kernel(
        "shuffle_in_groups",
        """unsigned mask = 0xFFu << (lane & 24);
        for (int round = 0; round <= lane / 8; round++) x = 3 * x + __shfl_xor_sync(mask, x, round + 1);
        o[0] = x;""",
    ),
    kernel(
        "shuffle_across_branches",
        """if (in[gid + 64] & 1) o[0] = __shfl_xor_sync(ALL, x, 1);
        else o[1] = 3 * __shfl_xor_sync(ALL, ~x, 2);""",
    ),
    kernel(
        "partial_warp",
        """unsigned mask = __activemask();
        o[0] = mask, o[1] = __ballot_sync(ALL, x & 1), o[2] = __all_sync(ALL, 1);
        o[3] = __shfl_sync(mask, x, 4), o[4] = __reduce_add_sync(mask, x), o[5] = __match_any_sync(mask, x & 3);""",
        threads=45,
    ),
    kernel(
        "lanes_of_a_block_in_three_dimensions",
        r"""o[0] = __shfl_xor_sync(ALL, threadIdx.x | threadIdx.y << 8 | threadIdx.z << 16, 21);
        asm("mov.u32 %0, %%laneid; mov.u32 %1, %%lanemask_lt; mov.u32 %2, %%lanemask_le;"
            "mov.u32 %3, %%lanemask_eq; mov.u32 %4, %%lanemask_ge; mov.u32 %5, %%lanemask_gt;"
            : "=r"(o[1]), "=r"(o[2]), "=r"(o[3]), "=r"(o[4]), "=r"(o[5]), "=r"(o[6]));
        o[7] = warpSize;""",
        threads=(3, 8, 4),
    ),
    kernel(
        "votes",
        """for (int i = 0; i < 3; i++) {
          bool yes = i == 0 ? x & 1 : i == 1 ? tid < 32 : tid == 40;
          o[4 * i] = __ballot_sync(ALL, yes), o[4 * i + 1] = __any_sync(ALL, yes);
          o[4 * i + 2] = __all_sync(ALL, yes), o[4 * i + 3] = __uni_sync(ALL, yes);
        }
        asm volatile("{.reg .pred p; setp.lt.s32 p, %1, 0; vote.sync.ballot.b32 %0, !p, -1;}" \
: "=r"(o[12]) : "r"(x));""",
    ),
    kernel(
        "votes_under_divergence",
        """unsigned odd = __ballot_sync(ALL, x & 1);
        if (x & 1) o[0] = __ballot_sync(odd, x & 2), o[1] = __all_sync(odd, x & 1);
        else o[2] = __any_sync(~odd, x & 1), o[3] = __ballot_sync(~odd, x & 4);""",
    ),
    kernel(
        "votes_after_exits",
        """if (x % 3 == 0) return;
        o[0] = __ballot_sync(ALL, 1), o[1] = __all_sync(ALL, x % 3), o[2] = __uni_sync(ALL, x % 3);
        __syncwarp();""",
    ),
    kernel(
        "matches",
        """int same;
        o[0] = __match_any_sync(ALL, x % 5), o[1] = __match_any_sync(ALL, (u64)(x % 3) << 40 | x >> 31);
        o[2] = __match_all_sync(ALL, tid < 40, &same), o[3] = same;
        o[4] = __match_all_sync(ALL, (u64)(tid < 8) << 32, &same), o[5] = same;
        unsigned peers = o[0];
        o[6] = __match_all_sync(peers, x % 5, &same), o[7] = __shfl_sync(peers, x, __ffs(peers) - 1);""",
    ),
    kernel(
        "redux",
        """unsigned half = lane < 16 ? 0xFFFF : 0xFFFF0000;
        o[0] = __reduce_add_sync(ALL, x), o[1] = __reduce_min_sync(ALL, x), o[2] = __reduce_max_sync(ALL, x);
        o[3] = __reduce_min_sync(ALL, (int)x), o[4] = __reduce_max_sync(half, (int)x);
        o[5] = __reduce_and_sync(half, x | in[7]), o[6] = __reduce_or_sync(half, x & in[9]);
        o[7] = __reduce_xor_sync(__match_any_sync(ALL, x % 3), x);""",
    ),
    kernel(
        "active_masks",
        """o[0] = __activemask();
        if (x & 1) {
          o[1] = __activemask();
          if (x & 2) o[2] = __activemask();
        }
        __syncwarp();
        o[3] = __activemask();""",
    ),
    kernel(
        "active_masks_in_a_loop",
        """#pragma unroll 1
        for (int round = 0; round < x % 8; round++) o[round] = __activemask();""",
    ),
    kernel(
        "barrier_reductions",
        """o[0] = __syncthreads_count(x & 1), o[1] = __syncthreads_and(x), o[2] = __syncthreads_and(tid != 70);
        o[3] = __syncthreads_or(tid == 70), o[4] = __syncthreads_or(!x);
        asm volatile("{.reg .pred p; setp.lt.s32 p, %1, 0; barrier.red.popc.u32 %0, 3, !p;}" : "=r"(o[5]) : "r"(x));""",
        threads=100,
    ),
    kernel(
        "barriers_of_warp_pairs",
        """__shared__ unsigned slots[128];
        int name = 1 + tid / 64;
        slots[tid] = x;
        asm volatile("bar.sync %0, 64;" :: "r"(name) : "memory");
        o[0] = slots[tid ^ 63];
        asm volatile("{.reg .pred p; setp.lt.s32 p, %1, 0; bar.red.popc.u32 %0, %2, 64, p;}"
                     : "=r"(o[1]) : "r"(x), "r"(name) : "memory");""",
        threads=128,
    ),
    kernel(
        "barrier_arrive",
        """__shared__ unsigned slots[64];
        if (tid < 64) {
          slots[tid] = x;
          asm volatile("barrier.cta.arrive.aligned 15, 96;" ::: "memory");
        } else {
          asm volatile("barrier.cta.sync.aligned 15, 96;" ::: "memory");
          o[0] = slots[lane] + slots[63 - lane];
        }""",
        threads=96,
    ),
    kernel(
        "barrier_from_two_branches",
        """__shared__ unsigned slots[64];
        if (x & 1) {
          slots[tid] = x;
          asm volatile("barrier.sync 0; // odd" ::: "memory");
          o[0] = slots[63 - tid];
        } else {
          slots[tid] = in[tid + 64];
          asm volatile("barrier.sync 0; // even" ::: "memory");
          o[1] = slots[tid ^ 1];
        }""",
    ),
    kernel(
        "barrier_after_exits",
        """__shared__ unsigned slots[40];
        if (tid >= 40) return;
        slots[tid] = x;
        __syncthreads();
        o[0] = slots[39 - tid], o[1] = __syncthreads_count(x & 1);""",
        threads=128,
    ),
]
