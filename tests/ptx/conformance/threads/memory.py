"""State spaces, sizes of access, and asynchronous copies."""

from tests.ptx.conformance.threads.kernel import kernel

CASES = [
    kernel(
        "narrow_loads",
        """const char* bytes = (const char*)in;
        o[0] = ((const signed char*)in)[tid], o[1] = ((const unsigned char*)in)[tid];
        o[2] = ((const short*)in)[tid], o[3] = ((const unsigned short*)in)[tid];
        u64* wide = (u64*)o;
        asm("ld.s8 %0, [%1];" : "=l"(wide[2]) : "l"(bytes + tid));
        asm("ld.global.s32 %0, [%1];" : "=l"(wide[3]) : "l"(in + tid));
        asm("ld.global.u16 %0, [%1+-2];" : "=l"(wide[4]) : "l"(in + tid + 1));
        asm("ld.global.v2.s8 {%0, %1}, [%2];" : "=r"(o[10]), "=r"(o[11]) : "l"(in + tid));
        asm("ld.global.v4.s16 {%0, %1, %2, %3}, [%4];"
            : "=r"(o[12]), "=r"(o[13]), "=r"(o[14]), "=r"(o[15]) : "l"(in + 2 * tid));""",
    ),
    kernel(
        "narrow_stores",
        """((char*)o)[x % 8] = x, ((short*)o)[4 + x % 4] = x;
        ((uchar4*)o)[4] = make_uchar4(x, tid, x >> 3, 7), ((short2*)o)[5] = make_short2(tid, x);
        asm volatile("st.global.u8 [%0+25], %1;" :: "l"(o), "l"((u64)x) : "memory");
        asm volatile("st.v2.u16 [%0+28], {%1, %2};" :: "l"(o), "r"(x), "r"(~x) : "memory");
        asm volatile("st.global.v4.u8 [%0+32], {%1, 1, %1, 255};" :: "l"(o), "r"(x) : "memory");""",
    ),
    kernel(
        "vectors_through_shared",
        """__shared__ uint4 staged[64];
        staged[tid] = ((const uint4*)in)[tid];
        __syncthreads();
        ((double2*)o)[0] = ((double2*)staged)[63 - tid], ((uint2*)o)[2] = ((uint2*)staged)[x % 128];
        ((ushort4*)o)[3] = ((ushort4*)staged)[tid], o[8] = ((signed char*)staged)[x % 1024];
        asm volatile("{.reg .b128 q; ld.shared.b128 q, [%1]; st.global.b128 [%0+48], q;}"
                     :: "l"(o), "r"(shared_address(staged + tid / 2)) : "memory");""",
    ),
    kernel(
        "cache_hints",
        """o[0] = __ldg(in + 1), o[1] = __ldcg(in + 2), o[2] = __ldca(in + 3), o[3] = __ldcs(in + 4);
        o[4] = __ldlu(in + 5), o[5] = __ldcv(in + 6);
        __stwb(o + 6, x), __stcg(o + 7, x), __stcs(o + 8, x), __stwt(o + 9, x);
        u64 policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
        asm("ld.global.L2::cache_hint.u32 %0, [%1], %2;" : "=r"(o[10]) : "l"(in + tid), "l"(policy));
        asm("ld.global.nc.L1::no_allocate.L2::256B.u32 %0, [%1];" : "=r"(o[11]) : "l"(in + 7));
        asm("ldu.global.u32 %0, [%1];" : "=r"(o[12]) : "l"(in + 8));
        asm volatile("prefetch.global.L2 [%0]; prefetchu.L1 [%0];" :: "l"(in + tid));
        asm volatile("st.global.L2::cache_hint.u32 [%0], %1, %2;" :: "l"(o + 13), "r"(x), "l"(policy));""",
    ),
    kernel(
        "ordered_accesses",
        """asm volatile("st.release.gpu.u32 [%0], %1; fence.sc.sys; fence.acq_rel.cta; membar.gl;"
                     :: "l"(o), "r"(x) : "memory");
        asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(o[1]) : "l"(o) : "memory");
        asm volatile("ld.relaxed.cta.v2.u32 {%0, %1}, [%2];" : "=r"(o[2]), "=r"(o[3]) : "l"(o) : "memory");
        ((volatile unsigned*)o)[4] = ((volatile short*)o)[1];""",
    ),
    kernel(
        "generic_addresses",
        """__shared__ unsigned block[64];
        unsigned own[4] = {1, 2, 3, 4};
        block[tid] = 5;
        unsigned* places[] = {block + tid, own + x % 4, o + 15, spare + tid};
        for (int i = 0; i < 4; i++) {
          unsigned* place = places[(x + i) % 4];
          *place = x + i;
          o[i] = __isGlobal(place) | __isShared(place) << 1 | __isLocal(place) << 2 | __isConstant(place) << 3;
        }
        o[4] = block[tid], o[5] = own[x / 8 % 4], o[6] = spare[tid];
        const unsigned* read = x & 16 ? primes : in;
        o[7] = read[x % 4], o[8] = __isConstant(read);
        o[9] = *(unsigned*)__cvta_shared_to_generic(shared_address(block) + 4 * tid);""",
        helpers="__device__ unsigned spare[64]; __constant__ unsigned primes[] = {2, 3, 5, 7};",
    ),
    kernel(
        "initialised_variables",
        """const Row& row = rows[x % 3];
        o[0] = row.tag, o[1] = row.scale * 8, o[2] = row.name[x / 4 % 3], o[3] = *row.where;
        o[4] = grid[x % 2][x / 2 % 3], o[5] = __float_as_uint(halves[x % 4]), o[6] = blank[x % 9];""",
        helpers="""struct Row { char tag; double scale; const char* name; const short* where; };
        __device__ short grid[2][3] = {{-1, 2}, {3, -4, 5}};
        __device__ u64 blank[9];
        __constant__ float halves[4] = {0.5f, -1.5f};
        __device__ Row rows[] = {{'a', 1.25, "one", &grid[1][1]}, {'b', 7, "two", grid[0]}, {0, 0, "six", grid[1]}};""",
    ),
    kernel(
        "dynamic_and_static_shared",
        """extern __shared__ unsigned words[];
        extern __shared__ unsigned char bytes[];
        __shared__ short fixed[67];
        words[tid * 300] = x, fixed[tid] = x >> 7;
        __syncthreads();
        o[0] = bytes[(63 - tid) * 1200 + 1], o[1] = fixed[63 - tid];
        asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(o[2]));""",
        shared_bytes=80000,
    ),
    kernel(
        "local_arrays",
        """unsigned sorted[12];
        unsigned char counts[7] = {};
        for (int i = 0; i < 12; i++) {
          unsigned next = in[12 * tid + i];
          int at = i;
          for (; at && sorted[at - 1] > next; at--) sorted[at] = sorted[at - 1];
          sorted[at] = next, counts[next % 7]++;
        }
        for (int i = 0; i < 12; i++) o[i] = sorted[i];
        o[12] = counts[x % 7];""",
    ),
    kernel(
        "stack_allocation",
        """int count = 1 + x % 9;
        unsigned* cells = (unsigned*)alloca(4 * count);
        for (int i = 0; i < count; i++) cells[i] = in[i] * tid;
        o[0] = cells[x / 16 % count];""",
    ),
    kernel(
        "copies_of_each_size",
        """__shared__ uint4 staged[64][4];
        unsigned to = shared_address(staged[tid]);
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.ca.shared.global [%0+4], [%1+20], 4;"
                     "cp.async.ca.shared::cta.global.L2::128B [%0+8], [%1+8], 8; cp.async.commit_group;"
                     "cp.async.ca.shared.global [%0+16], [%1+32], 16; cp.async.commit_group;"
                     "cp.async.cg.shared.global [%0+32], [%1+64], 16; cp.async.wait_group 1;"
                     :: "r"(to), "l"(in + 4 * tid) : "memory");
        ((uint4*)o)[0] = staged[tid][0];
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
        ((uint4*)o)[1] = staged[63 - tid][1], ((uint4*)o)[2] = staged[63 - tid][2];""",
    ),
    kernel(
        "copies_with_zero_fill",
        """__shared__ uint4 staged[64][2];
        staged[tid][0] = staged[tid][1] = make_uint4(1, 2, 3, 4);
        asm volatile("{.reg .pred skip; setp.lt.s32 skip, %3, 0;"
                     "cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     "cp.async.ca.shared.global [%0+16], [%1], 8, skip;"
                     "cp.async.ca.shared.global [%0+24], [%1], 4, 3; cp.async.wait_all;}"
                     :: "r"(shared_address(staged[tid])), "l"(in + 4 * tid), "r"(tid % 17), "r"(x) : "memory");
        ((uint4*)o)[0] = staged[tid][0], ((uint4*)o)[1] = staged[tid][1];""",
    ),
    kernel(
        "mbarrier_phases",
        """__shared__ u64 barrier;
        __shared__ unsigned slots[2][64];
        unsigned at = shared_address(&barrier), done;
        if (tid == 0) asm volatile("mbarrier.init.shared.b64 [%0], 64;" :: "r"(at) : "memory");
        __syncthreads();
        for (int phase = 0; phase < 4; phase++) {
          u64 state;
          slots[phase % 2][tid] = x + phase;
          asm volatile("mbarrier.arrive.shared.b64 %0, [%1];" : "=l"(state) : "r"(at) : "memory");
          do {
            if (phase < 2)
              asm volatile("{.reg .pred p; mbarrier.test_wait.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                           : "=r"(done) : "r"(at), "l"(state) : "memory");
            else
              asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                           : "=r"(done) : "r"(at), "r"(phase % 2) : "memory");
          } while (!done);
          o[phase] = slots[phase % 2][63 - tid];
        }
        __syncthreads();
        if (tid == 0) asm volatile("mbarrier.inval.shared.b64 [%0];" :: "r"(at) : "memory");""",
    ),
    kernel(
        "mbarrier_counts",
        """__shared__ u64 barriers[32];
        u64 *barrier = barriers + tid, state;
        asm volatile("mbarrier.init.b64 [%0], 9;" :: "l"(barrier) : "memory");
        asm volatile("mbarrier.arrive.noComplete.b64 %0, [%1], 3;" : "=l"(state) : "l"(barrier) : "memory");
        asm volatile("mbarrier.pending_count.b64 %0, %1;" : "=r"(o[0]) : "l"(state));
        asm volatile("mbarrier.arrive_drop.noComplete.b64 %0, [%1], 5;" : "=l"(state) : "l"(barrier) : "memory");
        asm volatile("mbarrier.pending_count.b64 %0, %1;" : "=r"(o[1]) : "l"(state));
        for (int i = 0; i < 7; i++) {
          asm volatile("{.reg .pred p; mbarrier.test_wait.parity.b64 p, [%1], 0; selp.u32 %0, 1, 0, p;}"
                       : "=r"(o[2 + i]) : "l"(barrier) : "memory");
          asm volatile("mbarrier.arrive.b64 _, [%0];" :: "l"(barrier) : "memory");
        }""",
        threads=32,
    ),
]
