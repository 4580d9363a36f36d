"""A compiled language model under GPUEMU_WATCH=auto: the layers that are judged, alarms, and memory.

    GPUEMU_WATCH=auto python -m benchmarks.live_model [--model 7b] [--device cuda] [--plant layers.17.mlp=scaled]

Exits 1 unless every layer is judged and exactly the planted ones are wrong. Without the variable it prints only the
tokens and the peak memory, to compare with.
"""

import argparse
import re
import sys
import threading
import time
from pathlib import Path

import torch

import gpuemu
from benchmarks import decoders
from benchmarks.planted import planting
from gpuemu_core.live.site import SITES

MIB = 1 << 20


class Peak(threading.Thread):
    """Of the process's anonymous and pinned memory, which leaves out the libraries' files."""

    def __init__(self):
        super().__init__(daemon=True)
        self.most = self.now()
        self.start()

    def now(self):
        return 1024 * sum(
            map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", Path("/proc/self/status").read_text()))
        )

    def run(self):
        while True:
            self.most = max(self.most, self.now())
            time.sleep(0.005)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--model", default=decoders.SMOLLM2, help=f"a name, or one of {list(decoders.SHAPES)}"
    )
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--plant", nargs="*", default=[], metavar="LAYER=FAULT")
    arguments = parser.parse_args()
    faults = dict(each.split("=") for each in arguments.plant)
    if faults:
        torch._inductor.config.post_grad_custom_post_pass = planting(faults)
    model = decoders.load(arguments.model, arguments.dtype, arguments.device)
    print(f"{sum(weight.numel() for weight in model.parameters()) / 1e9:.2f} billion parameters")
    decode, on_gpu = decoders.Decoder(model, 96), arguments.device == "cuda"
    prompt = list(range(100, 124))
    peak, started = Peak(), time.monotonic()
    print("tokens", decode(prompt, 8), flush=True)
    for _ in range(4):
        gpuemu.flush()
        decode(prompt, 16)
    gpuemu.flush()
    used = f"host {peak.most / MIB:.0f} MiB"
    used += f", GPU {torch.cuda.max_memory_reserved() / MIB:.0f} MiB" if on_gpu else ""
    print(f"{time.monotonic() - started:.0f} s; peak memory: {used}")
    print(f"the largest layer in float64: {decoders.largest_layer(model) / MIB:.0f} MiB")
    if on_gpu:
        print("CUDA graphs skipped:", torch._dynamo.utils.counters["inductor"]["cudagraph_skips"])
    found, gaps = gpuemu.stats(), {}
    for site in list(SITES.values()):
        gaps |= site.gaps()
        if sweep := getattr(getattr(site.gaps, "__self__", None), "sweep", None):
            counts = found[site.name]
            print(
                f"{site.name}: {len(sweep.parts) - len(sweep.gaps())} of {len(sweep.parts)} parts judged; "
                f"{counts.passed} calls passed, {counts.failed} failed, skipped {dict(counts.skipped)}"
            )
    unjudged = [name for name, counts in found.items() if not counts.checked]
    wrong = sorted(name for name, counts in found.items() if counts.failed and "[" not in name)
    print(f"{len(found)} names; unjudged: {unjudged}, {gaps}; wrong: {wrong}")
    is_as_planted = [name.removeprefix("model.") for name in wrong] == sorted(faults)
    return bool(found) and not (is_as_planted and not unjudged and not gaps)


if __name__ == "__main__":
    sys.exit(main())
