"""Calls, and jumps to computed places."""

from tests.ptx.conformance.threads.kernel import kernel

CASES = [
    kernel(
        "structs_by_value",
        """Mixed made = mix({char(x), x * 0.25, {short(x), short(tid), -3}}, x >> 9, x & 1, make_float4(1, 2, tid, 4));
        o[0] = made.tag, o[1] = made.weight, o[2] = made.parts[x % 3], o[3] = narrow(x, x >> 8);""",
        helpers="""struct Mixed { char tag; double weight; short parts[3]; };
        __device__ __noinline__ Mixed mix(Mixed given, unsigned char pick, bool twice, float4 more) {
          given.parts[pick % 3] += more.z, given.tag ^= pick, given.weight += twice ? more.y : more.w;
          return given;
        }
        __device__ __noinline__ signed char narrow(signed char a, short b) { return a * 3 + b / 5; }""",
    ),
    kernel(
        "recursion",
        "o[0] = fibonacci(x % 11), o[1] = is_even(x % 14), o[2] = deepest(x % 6, &x);",
        helpers="""\
__device__ __noinline__ unsigned fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
        __device__ __noinline__ int is_odd(int n);
        __device__ __noinline__ int is_even(int n) { return n ? 3 * is_odd(n - 1) + 1 : 1; }
        __device__ __noinline__ int is_odd(int n) { return n ? is_even(n - 1) ^ n : 0; }
        __device__ __noinline__ unsigned deepest(int n, unsigned* outer) {
          unsigned own[3] = {*outer + 1, *outer * 3, 7};
          *outer ^= n;
          unsigned inner = n ? deepest(n - 1, own + n % 3) : 0;
          return inner + own[0] + own[1] + own[2];
        }""",
    ),
    kernel(
        "function_pointers",
        """o[0] = steps[x % 3](x, tid);
        Step chosen = x & 8 ? step_add : step_turn;
        o[1] = twice(chosen, x), o[2] = chosen == steps[0];""",
        helpers="""typedef unsigned (*Step)(unsigned, unsigned);
        __device__ unsigned step_add(unsigned a, unsigned b) { return a + b; }
        __device__ unsigned step_times(unsigned a, unsigned b) { return a * b; }
        __device__ unsigned step_turn(unsigned a, unsigned b) { return __funnelshift_l(a, a, b); }
        __device__ Step steps[] = {step_add, step_times, step_turn};
        __device__ __noinline__ unsigned twice(Step step, unsigned a) { return step(step(a, 3), 5); }""",
    ),
    kernel(
        "virtual_calls",
        """Square square(x % 100);
        Box box(x % 50, tid);
        Shape* shapes[] = {&square, &box};
        o[0] = measure(shapes[x >> 31]), o[1] = measure(shapes[tid % 2]);""",
        helpers="""struct Shape {
          __device__ virtual unsigned area() const = 0;
          __device__ virtual unsigned sides() const { return 4; }
        };
        struct Square : Shape {
          unsigned side;
          __device__ Square(unsigned side) : side(side) {}
          __device__ unsigned area() const override { return side * side; }
        };
        struct Box : Square {
          unsigned height;
          __device__ Box(unsigned side, unsigned height) : Square(side), height(height) {}
          __device__ unsigned area() const override { return Square::area() * height; }
          __device__ unsigned sides() const override { return 6; }
        };
        __device__ __noinline__ unsigned measure(const Shape* shape) { return shape->area() + shape->sides(); }""",
    ),
    kernel(
        "switch_table",
        "for (int i = 0; i < 8; i++) { switch (in[8 * tid + i] % 14) {"
        + "".join(f"case {n}: x = x * {2 * n + 3} + in[{n}]; {'break;' * (n % 4 > 0)}" for n in range(12))
        + """default: continue; } o[i] = x; }
        asm volatile("{ targets: .branchtargets zero, one, two; brx.idx %1, targets;"
                     "zero: mov.u32 %0, 10; bra end; one: mov.u32 %0, 20; bra end; two: mov.u32 %0, 30; end: }"
                     : "=r"(o[8]) : "r"(x % 3));""",
    ),
    kernel(
        "loop_with_two_entries",
        """unsigned left = x % 9;
        if (x & 256) goto odd;
        even: x = 3 * x + in[left]; if (!left--) goto done;
        odd: x ^= x >> 7; o[left] = x; if (left--) goto even;
        done: o[15] = x;""",
    ),
    kernel(
        "barriers_and_exits_in_callees",
        "o[0] = block_sum(x); o[1] = block_sum(x >> 4); leave_if(x & 1); o[2] = 1;",
        helpers="""__device__ __noinline__ unsigned block_sum(unsigned x) {
          __shared__ unsigned sums[2];
          for (int step = 16; step; step /= 2) x += __shfl_xor_sync(ALL, x, step);
          __syncthreads();
          if (lane == 0) sums[tid / 32] = x;
          __syncthreads();
          return sums[0] + sums[1];
        }
        __device__ __noinline__ void leave_if(bool leave) { if (leave) asm volatile("exit;"); }""",
    ),
]
