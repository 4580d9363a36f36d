"""The PTX engine, with all its checks, beside Numba's CUDA simulator and PyTorch's CPU ops.

    python -m benchmarks.cuda_speed [KERNEL ...] [--skip-simulator] [--skip-growth]

Everything runs on one thread and is timed in CPU seconds, after a first launch that compiles. The simulator
(`pip install numba`) would take many minutes, so it runs the first few blocks and its time is extrapolated.
Growth is the time at ten times the size over the time at the size. Working memory is the peak beyond the
tensors. Exits 1 if a target is missed.
"""

import argparse
import ctypes
import importlib.util
import math
import multiprocessing
import os
import statistics
import struct
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

from benchmarks.emulator_speed import fastest, resident_bytes

NAMES = ("add", "matmul", "softmax", "conv2d")
FASTER_THAN_SIMULATOR, SLOWER_THAN_TORCH = 1000, 100
MAX_GROWTH = 15  # in time or memory, for ten times the work
SIMULATED_BLOCKS = {"add": 64, "matmul": 4, "conv2d": 8}
_NOISE_BYTES = 4 << 20  # smaller peaks say more about the allocator than about the launch
_EMPTY = ".version 8.0 .target sm_90 .entry empty(.param .u64 out) { ret; }"


@dataclass
class Work:
    label: str
    inputs: list
    native: Callable
    grid: tuple
    block: tuple
    scalars: tuple


@dataclass
class Figures:
    label: str
    seconds: float
    compiling: float
    native: float
    memory: int


def workload(name, scale):
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    row = (256, 1, 1)
    if name == "add":
        n = scale << 20
        return Work("Add, 1M", [torch.randn(n), torch.randn(n)], torch.add, (n // 256, 1, 1), row, (n,))
    if name == "matmul":
        m = 256 * scale
        inputs = [torch.randn(m, 256), torch.randn(256, 256)]
        return Work("Tiled matmul, 256³", inputs, torch.mm, (16, m // 16, 1), (16, 16, 1), (m, 256, 256))
    if name == "softmax":
        rows = 4096 * scale
        label, inputs = "Shuffle softmax, 4096 × 256", [torch.randn(rows, 256)]
        return Work(label, inputs, lambda x: x.softmax(1), (rows // 8, 1, 1), row, (rows, 256))
    inputs = [torch.randn(4 * scale, 16, 32, 32), torch.randn(16, 16, 3, 3)]
    native = lambda x, w: torch.nn.functional.conv2d(x, w, padding=1)  # noqa: E731
    return Work("Conv2d, 4 × 16 × 32 × 32", inputs, native, (256 * scale, 1, 1), row, (4 * scale, 16, 32))


def check(work, output, expected):
    """A fast wrong answer is worth nothing."""
    error = (output - expected).abs().max() / expected.abs().max()
    assert error < 1e-5, f"{work.label} is wrong by {error:.1e} of its largest element"


def emulate(kernel, work, output):
    """Each launch gets memory that the sanitizer has not seen, and an output that counts as unwritten."""
    from gpuemu_device.archs import find_arch
    from gpuemu_device.buffers import Buffer
    from gpuemu_ptx.engine.launch import Configuration, launch
    from gpuemu_ptx.engine.spans import Span

    tensors = [*work.inputs, output]
    spans = [Span(Buffer(each.data_ptr(), each.nbytes, written=each is not output)) for each in tensors]
    values = [*(each.data_ptr() for each in tensors), *work.scalars]
    parameters = struct.pack(f"{len(tensors)}Q{len(work.scalars)}i", *values)

    def find(address):
        return next((span for span in spans if 0 <= address - span.buffer.address < span.buffer.nbytes), None)

    launch(kernel, Configuration(work.grid, work.block), parameters, find=find, arch=find_arch("sm_90"))


def peak_of(call):
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    call()
    return resident_bytes("VmHWM") - before


def measure(name, ptx, scale):
    from gpuemu_ptx.engine.modules import LoadedModule

    work = workload(name, scale)
    expected = work.native(*work.inputs)
    output = expected.new_full(expected.shape, math.nan)
    one_block = replace(work, grid=(1, 1, 1))
    # An empty kernel pays for the imports and the engine's own library.
    emulate(LoadedModule(_EMPTY).kernel("empty"), replace(one_block, inputs=[], scalars=()), output)
    kernel = LoadedModule(ptx).kernel(name)
    with mock.patch.dict(os.environ, TRITON_ALWAYS_COMPILE="1"):
        compiling = fastest(lambda: emulate(kernel, one_block, output), 1)
    memory = peak_of(lambda: emulate(kernel, work, output))
    check(work, output, expected)
    seconds = fastest(lambda: emulate(kernel, work, output), 9 if scale == 1 else 3)
    return Figures(work.label, seconds, compiling, fastest(lambda: work.native(*work.inputs), 30), memory)


def simulate(name):
    from benchmarks import cuda_speed_numba

    work, blocks = workload(name, 1), SIMULATED_BLOCKS[name]
    expected = work.native(*work.inputs)
    output = expected.new_full(expected.shape, math.nan)
    # Copying the arrays in and out is paid once, so a launch of one block is taken off.
    arrays = [each.numpy() for each in (*work.inputs, output)]
    kernel = getattr(cuda_speed_numba, name)
    one, more = (
        fastest(lambda n=n: kernel[n, work.block](*arrays, *work.scalars), 1) for n in (1, 1 + blocks)
    )
    written = ~output.isnan()
    assert written.sum() == (1 + blocks) * math.prod(work.block)
    check(work, output[written], expected[written])
    return (more - one) / blocks * math.prod(work.grid)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    from gpuemu_cuda.toolchain import ptx_of

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=NAMES, metavar="KERNEL")
    parser.add_argument("--skip-simulator", action="store_true")
    parser.add_argument("--skip-growth", action="store_true")
    given = parser.parse_args()
    if unknown := set(given.kernels) - set(NAMES):
        parser.error(f"no kernel is called {unknown.pop()}; there are {', '.join(NAMES)}")
    if not given.skip_simulator and importlib.util.find_spec("numba") is None:
        parser.error("the simulator needs `pip install numba`; or give --skip-simulator")
    os.environ["OMP_NUM_THREADS"] = "1"
    ptx = ptx_of(Path(__file__).with_suffix(".cu").read_text(), name="cuda_speed.cu")
    slower, faster, growths = [], [], []
    print("| Kernel | gpuemu | JIT | PyTorch | Simulator, extrapolated | Growth | Memory, 1× and 10× |")
    print("|---|---|---|---|---|---|---|")
    for name in given.kernels:
        small = in_new_process(measure, name, ptx, 1)
        slower.append(small.seconds / small.native)
        cells = [small.label, f"{small.seconds * 1e3:.1f} ms", f"{small.compiling * 1e3:.0f} ms"]
        cells += [f"{small.native * 1e3:.2f} ms", "–", "–", "–"]
        if name in SIMULATED_BLOCKS and not given.skip_simulator:
            simulated = in_new_process(simulate, name)
            faster.append(simulated / small.seconds)
            cells[4] = f"{simulated:.0f} s"
        if not given.skip_growth:
            large = in_new_process(measure, name, ptx, 10)
            growths += [large.seconds / small.seconds, large.memory / max(small.memory, _NOISE_BYTES)]
            cells[5:] = f"{growths[-2]:.1f}×", f"{small.memory / 1e6:.0f} and {large.memory / 1e6:.0f} MB"
        print(f"| {' | '.join(cells)} |", flush=True)
    against_torch = statistics.geometric_mean(slower)
    print(f"\nGeometric mean: {against_torch:.0f} times PyTorch's time (target: at most {SLOWER_THAN_TORCH})")
    missed = against_torch > SLOWER_THAN_TORCH or max(growths, default=0) > MAX_GROWTH
    if faster:
        against_simulator = statistics.geometric_mean(faster)
        print(f"and {against_simulator:,.0f} times the simulator's speed (target: {FASTER_THAN_SIMULATOR:,})")
        missed |= against_simulator < FASTER_THAN_SIMULATOR
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
