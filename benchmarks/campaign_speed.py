"""The demo campaign against Triton's interpreter, and its memory at two lengths.

    python benchmarks/campaign_speed.py [--long 1000]

Each side is a whole process, timed from start to exit. The interpreter only runs the kernel, once on each
of the campaign's cases, and judges nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
KERNELS = "examples/flash_attention.py"


def interpret(iterations):
    import torch
    import triton

    import gpuemu
    from gpuemu_core.adapters import adapter_for
    from gpuemu_core.model.calling import fit
    from gpuemu_core.ops import resolve_op
    from gpuemu_core.run.dealing import campaign_seed
    from gpuemu_torch.arrays import from_numpy

    sys.path.insert(0, str(ROOT / "examples"))
    import flash_attention as demo

    op = fit(resolve_op("flash_attention"), demo.flash_attention_buggy)
    for index in range(iterations):
        inputs = gpuemu.Case.from_seed(
            op, campaign_seed(op, adapter_for("torch"), 0, index, "default")
        ).inputs
        q, k, v = (from_numpy(inputs[name]) for name in "qkv")
        heads, length, features = q.shape
        launch = demo.attend[triton.cdiv(length, demo.BLOCK), heads]
        launch(
            q,
            k,
            v,
            torch.empty_like(q),
            length,
            features**-0.5,
            features,
            demo.BLOCK,
            inputs["causal"],
            False,
        )


def campaign(kernel, iterations):
    """In this process, whose memory is then the campaign's."""
    import gpuemu

    result = gpuemu.fuzz(gpuemu.load(f"{KERNELS}:{kernel}"), iterations=iterations)
    print(json.dumps({"passed": result.passed, "failed": result.failed}))


def measure(arguments, **environment):
    """Seconds, peak resident MB and standard output."""
    with tempfile.TemporaryDirectory() as store:
        env = {
            **os.environ,
            "GPUEMU_DIR": store,
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            **environment,
        }
        started = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True
        )
        out = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    if os.waitstatus_to_exitcode(status) not in ((0, 1) if "Passed" in out else (0,)):
        sys.exit(f"{arguments} failed")
    return seconds, usage.ru_maxrss / 1024, out.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", type=int, default=1000, help="length of the long campaign; 0 skips it")
    parser.add_argument("--interpret", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--campaign", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.interpret:
        return interpret(given.interpret)
    if given.campaign:
        return campaign(given.campaign[0], int(given.campaign[1]))

    slow, _, _ = measure([__file__, "--interpret", "100"], TRITON_INTERPRET="1", PYTHONWARNINGS="ignore")
    print(f"Triton's interpreter, 100 cases: {slow:.1f} s")
    with tempfile.TemporaryDirectory() as cache:
        runs = [
            ("flash_attention_buggy", "empty"),
            ("flash_attention_buggy", "warm"),
            ("flash_attention", "warm"),
        ]
        for kernel, state in runs:
            seconds, _, out = measure(["-m", "gpuemu", "fuzz", kernel], TRITON_CACHE_DIR=cache)
            print(
                f"{kernel}, {state} cache: {seconds:.1f} s, {slow / seconds:.1f}× as fast; {out.splitlines()[-1]}"
            )
        for iterations in (100, given.long) if given.long else ():
            seconds, peak, out = measure(
                [__file__, "--campaign", "flash_attention", str(iterations)], TRITON_CACHE_DIR=cache
            )
            print(f"flash_attention, {iterations} cases: {peak:.0f} MB at peak, {seconds:.0f} s, {out}")
    return None


if __name__ == "__main__":
    main()
