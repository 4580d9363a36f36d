"""A tiny real problem, and a bench that does what a comment in the candidate says, without torch."""

import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import ClassVar

import pytest

from gpuemu.cli import main
from gpuemu_core.base.errors import UsageError
from gpuemu_core.candidates.batch import executors
from gpuemu_core.candidates.tasks import Report

PROBLEM = "class Model: pass\ndef get_inputs(): return []\ndef get_init_inputs(): return []\n"
DOUBLE = """import torch
class Model(torch.nn.Module):
    def forward(self, x): return x * 2
def get_inputs(): return [torch.randn(100)]
def get_init_inputs(): return []
"""


def doubler(factor):
    return f"""import torch, triton, triton.language as tl
@triton.jit
def scale(x, y, n):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(y + at, tl.load(x + at, at < n) * {factor}, at < n)
class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        scale[(triton.cdiv(x.numel(), 64),)](x, y, x.numel())
        return y
"""


def candidate(says="correct"):
    return f"class ModelNew: pass  # is {says}\n"


class FakeBench:
    made: ClassVar[list["FakeBench"]] = []
    tasks: ClassVar[list] = []

    def __init__(self, store, heartbeat):
        self.heartbeat, self.thread, self.is_closed = heartbeat, threading.current_thread(), False
        self.made.append(self)

    def judge(self, task):
        assert threading.current_thread() is self.thread and not self.is_closed
        self.tasks.append(task)
        if "# raises" in task.problem.text:
            raise UsageError(f"{task.problem.name}: get_inputs raised")
        says = re.search(r"# is (\w+)", task.candidate.text)[1]
        if says == "fatal":
            raise RuntimeError("a defect")
        while says == "endless" or (says == "late" and "# is wrong" not in self.tasks[-1].candidate.text):
            self.heartbeat()
            time.sleep(0.01)
        if says == "late":
            time.sleep(0.1)
        return Report(
            verdict="correct" if says == "late" else says,
            reason=f"it is {says}",
            feedback=("mind the tail\x1b[2J",),
            sizes=("x[4, 8]",),
            replay="gpuemu reproduce 0x1" if says == "wrong" else None,
        )

    def close(self):
        self.is_closed = threading.current_thread() is self.thread


@pytest.fixture
def bench(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(executors, "Bench", FakeBench)
    FakeBench.made.clear()
    FakeBench.tasks.clear()
    write({"p.py": PROBLEM})
    yield FakeBench
    assert all(each.is_closed for each in FakeBench.made)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def start(*arguments):
    """The command, with the fake bench, in a process of its own."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-P", __file__, "judge", *arguments], text=True, **pipes)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
    executors.Bench = FakeBench
    main()
