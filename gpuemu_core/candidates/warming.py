"""Doing once, in a bench's process, the importing and compiling that every task would begin with."""

from __future__ import annotations

import functools
import importlib.util

from gpuemu_core.candidates.loading import load
from gpuemu_core.candidates.problems import Problem
from gpuemu_core.candidates.remote import options_of
from gpuemu_core.candidates.sitting import Sitting
from gpuemu_core.candidates.stage import LocalStage
from gpuemu_core.candidates.syllabus import Syllabus
from gpuemu_core.candidates.tasks import Source, Task
from gpuemu_core.plugin.device import SessionRequest
from gpuemu_core.plugin.emulation import require_session

_PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.layer_norm(x, x.shape) * x

def get_inputs():
    return [torch.rand(64)]
"""
_CANDIDATE = """
import torch, triton, triton.language as tl

@triton.jit
def warm(x, y, n):
    at = tl.arange(0, 64)
    tl.store(y + at, tl.load(y + at, at < n) * tl.load(x + at, at < n), at < n)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.nn.functional.layer_norm(x, x.shape)
        warm[(1,)](x, y, x.numel())
        return y
"""


@functools.cache
def warm_up(with_triton: bool) -> None:
    with require_session(SessionRequest()):
        importlib.import_module("torch.utils.cpp_extension")
    task = Task(Source("warm-up problem", _PROBLEM), Source("warm-up", _CANDIDATE))
    syllabus, options = Syllabus(Problem(task.problem), 0), options_of(task)
    if with_triton and importlib.util.find_spec("triton"):
        stage = LocalStage(load(task), syllabus.family.adapter, "emulated", options)
        Sitting(syllabus.script, syllabus.true_size, stage, options).run(
            syllabus.plan.step(syllabus.plan.own)
        )
