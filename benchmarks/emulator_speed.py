"""The emulator, with all its default checks, beside Triton's interpreter and PyTorch's CPU ops.

    python -m benchmarks.emulator_speed [--skip-interpreter]

Everything runs on one thread and is timed in CPU seconds, after a first call that compiles.
Growth is the time at 30 times the size over the time at 3 times, and the working memory is the peak
beyond the tensors at 30 times, compiling included. Exits 1 if a target is missed.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

NAMES = ("softmax", "layernorm", "cumsum", "matmul", "attention")
FASTER_THAN_INTERPRETER = 100
SCALES = (3, 30)  # both past the caches and past the size from which malloc maps fresh pages
MAX_GROWTH = 15  # in time, for ten times the elements
MAX_WORKING_BYTES = 1 << 30


def workload(name, scale):
    import torch

    from benchmarks import speed_kernels

    torch.set_num_threads(1)
    torch.manual_seed(0)
    return getattr(speed_kernels, name)(scale)


def launch(work, inputs):
    output = inputs[0].new_empty(work.output_shape)
    work.kernel[work.grid](*inputs, output, *work.scalars)
    return output


def fastest(call, repeats):
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        call()
        seconds.append(time.process_time() - start)
    return min(seconds)


def resident_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def check(output, work):
    """A fast wrong answer is worth nothing. The allowance covers tf32 and float16."""
    expected = work.native(*(tensor.double() for tensor in work.inputs))
    error = (output.double() - expected).abs().max() / expected.abs().max()
    assert error < 2e-3, f"{work.label} is wrong by {error:.1e} of its largest element"


def interpreted(name):
    os.environ["TRITON_INTERPRET"] = "1"
    work = workload(name, 1)
    return fastest(lambda: launch(work, work.inputs), 1)


def emulated(name, scale):
    """The label, the emulator's and PyTorch's seconds, and the peak memory beyond the tensors."""
    import gpuemu

    work, repeats = workload(name, scale), 15 if scale == 1 else 3
    with gpuemu.emulate(engine="ttir") as session:
        inputs = [tensor.cuda() for tensor in work.inputs]
        Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
        before = resident_bytes("VmRSS")
        output = launch(work, inputs)
        working = resident_bytes("VmHWM") - before - output.nbytes
        session.check_written(output)
        seconds = fastest(lambda: launch(work, inputs), repeats)
    if scale == 1:
        check(output, work)
    return work.label, seconds, fastest(lambda: work.native(*work.inputs), repeats), working


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--skip-interpreter", action="store_true", help="it takes most of the time")
    skip = parser.parse_args().skip_interpreter
    print("| Kernel | Emulated | Faster than the interpreter | Time ÷ PyTorch's | Growth | Working memory |")
    print("|---|---|---|---|---|---|")
    speedups, ratios, met = [], [], True
    for name in NAMES:
        label, seconds, native, _ = in_a_new_process(emulated, name, 1)
        (_, smaller, *_), (_, larger, _, working) = (in_a_new_process(emulated, name, n) for n in SCALES)
        speedups.append(float("nan") if skip else in_a_new_process(interpreted, name) / seconds)
        ratios.append(seconds / native)
        met &= larger / smaller <= MAX_GROWTH and working <= MAX_WORKING_BYTES
        cells = (
            f"{speedups[-1]:.0f}× | {ratios[-1]:.1f}× | {larger / smaller:.1f}× | {working / 2**20:.0f} MiB"
        )
        print(f"| {label} | {seconds * 1e3:.1f} ms | {cells} |", flush=True)
    speedup, ratio = map(statistics.geometric_mean, (speedups, ratios))
    print(f"| Geometric mean | | **{speedup:.0f}×** | **{ratio:.1f}×** | | |")
    return 0 if met and (skip or speedup >= FASTER_THAN_INTERPRETER) else 1


if __name__ == "__main__":
    sys.exit(main())
