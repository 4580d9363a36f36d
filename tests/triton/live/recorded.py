"""What a real GPU wrote in small launches. To record again there: python -m tests.triton.live.recorded FILE"""

import sys
from pathlib import Path
from unittest import mock

import torch

import gpuemu
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.store import tensors
from gpuemu_triton.live import adapter, roles
from tests.triton.live import kernels

FILE = Path(__file__).with_name("hopper.safetensors")
_HALF = ("attention", "int8", "fp8")
_ROWS = {"matmul": 64, "attention": 128, "atomic sum": 64, "rotary table": 32, "variance": 32}


def captured(function, launch):
    """One launch as the worker would be handed it, and its analysis."""
    seen = []

    def keep(request, dependent, launched):
        seen.append((launched, roles.analyse(launched)))
        return Verdict("pass")

    with mock.patch.object(adapter, "judge_launch", keep):
        launch(gpuemu.validate(mode="raise")(kernels.fresh(function)))
    return seen[0]


def small_launch(name):
    function, launch = kernels.CORRECT[name]
    dtype = torch.bfloat16 if name in _HALF else torch.float32
    return captured(function, lambda kernel: launch(kernel, dtype, _ROWS.get(name, 4)))


if __name__ == "__main__":
    results = {}
    for name in kernels.CORRECT:
        launched, analysis = small_launch(name)
        results |= {f"{name}/{place.name}": place.over(launched.after) for place in analysis.written}
    Path(sys.argv[1]).write_bytes(tensors.encode(results, {"device": torch.cuda.get_device_name()}))
