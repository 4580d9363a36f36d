"""Cooperative groups, libcu++, CUB and the C++ interface of the tensor cores."""

from tests.ptx.conformance.harness import Unit
from tests.ptx.conformance.threads.kernel import PRELUDE, kernel

HEADERS = (
    "cooperative_groups.h",
    "cooperative_groups/memcpy_async.h",
    "cooperative_groups/reduce.h",
    "cooperative_groups/scan.h",
    "cuda/atomic",
    "cuda/barrier",
    "cuda/pipeline",
    "mma.h",
    *(f"cub/block/block_{name}.cuh" for name in ("histogram", "load", "radix_sort", "reduce", "scan")),
    *(f"cub/warp/warp_{name}.cuh" for name in ("merge_sort", "reduce", "scan")),
)
# For sm_90, libcu++ copies with Hopper's bulk instructions.
LIBRARIES = Unit(
    "".join(f"#include <{header}>\n" for header in HEADERS)
    + "#pragma nv_diag_suppress static_var_with_dynamic_init\nnamespace cg = cooperative_groups;"
    + PRELUDE,
    arch="sm_80",
)


def library(name, body, **more):
    return kernel(name, body, unit=LIBRARIES, **more)


CASES = [
    library(
        "tiles",
        """auto warp = cg::tiled_partition<32>(cg::this_thread_block());
        auto tile = cg::tiled_partition<4>(warp);
        o[0] = tile.shfl(x, 2), o[1] = tile.ballot(x & 1), o[2] = tile.match_any(x & 1), o[3] = tile.meta_group_rank();
        o[4] = cg::reduce(tile, x, cg::plus<unsigned>()), o[5] = cg::reduce(warp, float(x), cg::greater<float>());
        o[6] = cg::inclusive_scan(warp, x), o[7] = cg::exclusive_scan(tile, x);""",
    ),
    library(
        "tiles_of_several_warps",
        """auto tile = cg::tiled_partition<64>(cg::this_thread_block());
        o[0] = cg::reduce(tile, x, cg::plus<unsigned>());
        tile.sync();
        o[1] = tile.shfl(x, 40), o[2] = tile.any(tid == 3);""",
        threads=128,
    ),
    library(
        "partitions",
        """auto warp = cg::tiled_partition<32>(cg::this_thread_block());
        auto peers = cg::labeled_partition(warp, x % 3), halves = cg::binary_partition(warp, x & 8);
        o[0] = peers.size(), o[1] = peers.thread_rank(), o[2] = peers.shfl(x, 0), o[3] = halves.shfl_up(x, 1);
        o[4] = cg::reduce(peers, x, cg::bit_xor<unsigned>()), o[5] = cg::inclusive_scan(halves, x);
        warp.sync();
        if (x & 4) {
          auto active = cg::coalesced_threads();
          o[6] = active.size(), o[7] = active.ballot(x & 16);
        }""",
    ),
    library(
        "grid_sync",
        """cg::grid_group grid = cg::this_grid();
        for (int round = 0; round < 4; round++) {
          o[round] = x;
          grid.sync();
          x = 5 * x + out[16 * ((gid + 77) % grid.size()) + round];
        }""",
        blocks=6,
        cooperative=True,
    ),
    library(
        "group_copy",
        """__shared__ __align__(16) unsigned staged[300];
        auto block = cg::this_thread_block();
        cg::memcpy_async(block, staged, in + 4, 300 * sizeof(unsigned));
        cg::wait(block);
        o[0] = staged[x % 300];""",
    ),
    library(
        "barrier_with_copies",
        """__shared__ cuda::barrier<cuda::thread_scope_block> barrier;
        __shared__ __align__(16) unsigned staged[256];
        auto block = cg::this_thread_block();
        if (tid == 0) init(&barrier, 64);
        block.sync();
        for (int round = 0; round < 3; round++) {
          cuda::memcpy_async(block, staged, in + 256 * round, cuda::aligned_size_t<16>(1024), barrier);
          barrier.arrive_and_wait();
          o[round] = staged[x % 256];
          if (round == 2 && tid % 2) return barrier.arrive_and_drop();
          barrier.wait(barrier.arrive());
        }""",
    ),
    library(
        "pipeline_of_a_block",
        """__shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
        __shared__ unsigned staged[2][64];
        auto block = cg::this_thread_block();
        auto pipeline = cuda::make_pipeline(block, &state);
        for (int used = 0, fetched = 0; used < 5; used++) {
          for (; fetched < 5 && fetched < used + 2; fetched++) {
            pipeline.producer_acquire();
            cuda::memcpy_async(block, staged[fetched % 2], in + 64 * fetched, 256, pipeline);
            pipeline.producer_commit();
          }
          pipeline.consumer_wait();
          o[used] = staged[used % 2][63 - tid];
          pipeline.consumer_release();
        }""",
    ),
    library(
        "pipeline_of_a_thread",
        """__shared__ unsigned staged[3][64];
        auto pipeline = cuda::make_pipeline();
        for (int i = 0; i < 3; i++) {
          pipeline.producer_acquire();
          cuda::memcpy_async(&staged[i][tid], in + x % 999 + i, 4, pipeline);
          pipeline.producer_commit();
        }
        for (int i = 0; i < 3; i++) pipeline.consumer_wait(), o[i] = staged[i][tid], pipeline.consumer_release();""",
    ),
    library(
        "atomic_refs",
        """using cuda::atomic_ref;
        atomic_ref<unsigned, cuda::thread_scope_device>(out[0]).fetch_add(x, cuda::memory_order_relaxed);
        atomic_ref<float, cuda::thread_scope_device>(((float*)out)[1]).fetch_max(x % 999);
        atomic_ref<unsigned char, cuda::thread_scope_device>(((unsigned char*)out)[8 + x % 4]).fetch_add(x >> 8);
        atomic_ref<unsigned> product(out[3]);
        unsigned seen = product.load();
        while (!product.compare_exchange_weak(seen, (seen + 1) * (x | 1) - 1)) {}""",
        blocks=2,
    ),
    library(
        "cub_block_reduce",
        """using Warps = cub::BlockReduce<float, 96>;
        using Raking = cub::BlockReduce<unsigned, 96, cub::BLOCK_REDUCE_RAKING>;
        __shared__ Warps::TempStorage one;
        __shared__ Raking::TempStorage two;
        float sum = Warps(one).Sum(x * 1e-3f, 70);
        unsigned largest = Raking(two).Reduce(x, cuda::maximum<>());
        if (tid == 0) o[0] = __float_as_uint(sum), o[1] = largest;""",
        threads=96,
    ),
    library(
        "cub_block_scan",
        """using Load = cub::BlockLoad<unsigned, 128, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
        using Raking = cub::BlockScan<unsigned, 128>;
        using Warps = cub::BlockScan<unsigned, 128, cub::BLOCK_SCAN_WARP_SCANS>;
        __shared__ union { Load::TempStorage load; Raking::TempStorage raking; Warps::TempStorage warps; } room;
        unsigned items[4];
        Load(room.load).Load(in, items, 500, 0);
        __syncthreads();
        Raking(room.raking).ExclusiveSum(items, items, o[4]);
        __syncthreads();
        Warps(room.warps).InclusiveScan(x, o[5], cuda::maximum<>());
        for (int i = 0; i < 4; i++) o[i] = items[i];""",
        threads=128,
    ),
    library(
        "cub_block_radix_sort",
        """using Sort = cub::BlockRadixSort<unsigned, 64, 2, unsigned>;
        __shared__ Sort::TempStorage room;
        unsigned keys[] = {x % 4096, x >> 20}, values[] = {2 * tid, 2 * tid + 1};
        Sort(room).Sort(keys, values, 0, 12);
        o[0] = keys[0], o[1] = keys[1], o[2] = values[0], o[3] = values[1];""",
    ),
    library(
        "cub_block_histogram",
        """using Histogram = cub::BlockHistogram<unsigned char, 64, 2, 64, cub::BLOCK_HISTO_ATOMIC>;
        __shared__ Histogram::TempStorage room;
        __shared__ unsigned bins[64];
        unsigned char samples[] = {(unsigned char)(x % 64), (unsigned char)(x >> 26)};
        Histogram(room).Histogram(samples, bins);
        __syncthreads();
        o[0] = bins[tid];""",
    ),
    library(
        "cub_warps",
        """using Reduce = cub::WarpReduce<unsigned>;
        using Odd = cub::WarpScan<unsigned, 7>;
        using Sort = cub::WarpMergeSort<unsigned, 2, 16>;
        __shared__ Reduce::TempStorage reduce[2];
        __shared__ Odd::TempStorage odd[2];
        __shared__ Sort::TempStorage sort[4];
        bool head = lane == 0 || x % 5 == 0;
        unsigned sum = Reduce(reduce[tid / 32]).HeadSegmentedSum(x, head), keys[] = {x, x * x};
        if (head) o[0] = sum;
        if (lane < 7) Odd(odd[tid / 32]).InclusiveSum(x, o[1]);
        Sort(sort[tid / 16]).Sort(keys, cuda::std::less<>());
        o[2] = keys[0], o[3] = keys[1];""",
    ),
    library(
        "tiled_product_of_halves",
        """using namespace nvcuda::wmma;
        __shared__ __align__(32) half a[32][72], b[64][40];
        for (int i = tid; i < 2048; i += 128)
          a[i / 64][i % 64] = (int)in[i] * 1e-9f, b[i / 32][i % 32] = (int)in[2048 + i] * 1e-9f;
        __syncthreads();
        fragment<matrix_a, 16, 16, 16, half, row_major> left;
        fragment<matrix_b, 16, 16, 16, half, row_major> right;
        fragment<accumulator, 16, 16, 16, float> sums;
        fill_fragment(sums, 0.1f);
        int row = tid / 64 * 16, column = tid / 32 % 2 * 16;
        for (int k = 0; k < 64; k += 16) {
          load_matrix_sync(left, &a[row][k], 72), load_matrix_sync(right, &b[k][column], 40);
          mma_sync(sums, left, right, sums);
        }
        for (int i = 0; i < sums.num_elements; i++) sums.x[i] *= i + lane;
        store_matrix_sync((float*)out + 32 * row + column, sums, 32, mem_row_major);""",
        threads=128,
    ),
]
