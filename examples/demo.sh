#!/bin/sh
# Three layer norms get their verdicts.
# A correct kernel passes, its buggy twin is caught, and the failure replays from its seed and is explained.
# Then the same pair in CUDA C++, whose first build on a machine takes a minute.
set -eu
cd "$(dirname "$0")/.."

# Runs a command and insists on its exit status: 0 is a pass, 1 a fault found.
expect() {
    wanted=$1
    shift
    printf '\n$ %s\n' "$*"
    status=0
    output=$("$@") || status=$?
    printf '%s\n' "$output"
    [ "$status" -eq "$wanted" ] || { echo "demo: expected exit status $wanted, got $status" >&2; exit 1; }
}

expect 0 gpuemu judge examples/judge/problem.py examples/judge/two_pass.py
expect 1 gpuemu judge examples/judge/problem.py examples/judge/one_pass.py examples/judge/overrun.py
expect 0 gpuemu fuzz flash_attention --iterations "${ITERATIONS:-100}"
expect 1 gpuemu fuzz flash_attention_buggy --iterations "${ITERATIONS:-100}"
seed=$(printf '%s\n' "$output" | sed -n 's/^FAIL seed=\(0x[0-9a-f]*\).*/\1/p' | head -n 1)
expect 1 gpuemu reproduce "$seed"
expect 1 gpuemu explain "$seed"
expect 0 gpuemu fuzz examples/cuda_rmsnorm.py:rmsnorm --iterations "${ITERATIONS:-100}"
expect 1 gpuemu fuzz examples/cuda_rmsnorm.py:rmsnorm_buggy --op rmsnorm --iterations "${ITERATIONS:-100}"
