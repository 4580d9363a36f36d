"""A case that is larger than any dealt one gets longer, in whichever process times it."""

from pathlib import Path

from gpuemu_core.base.children import Link
from gpuemu_core.fuzz.isolation import Worker
from gpuemu_core.model.options import Job, Options
from gpuemu_core.model.steps import Steering, Step

KERNEL = "import numpy as np\ndef relu(x):\n    return np.abs(x) if x.size > 2**21 else np.maximum(x, 0)\n"


def test_a_large_steered_case_gets_more_timeouts_and_so_does_its_replay(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("large.py").write_text(KERNEL)
    waits, ask = [], Link.ask

    def noting(link, request, on_note):
        return ask(link, request, lambda note: waits.append(on_note(note)) or waits[-1])

    def wait_for(action, argument):
        waits.clear()
        return action(argument), min(waits)

    monkeypatch.setattr(Link, "ask", noting)
    goals = ("H == 2500", "_rows == 1000")
    steering = Steering("a test", goals, dtypes=("float32",), ranks=(1,), may_be_large=True)
    with Worker() as worker:
        worker.open(Job("large.py:relu", "relu", Options(timeout=20)))
        case, wait = wait_for(worker.run, Step(2**40 + 30, steering))
        assert (case.kind, case.shapes["x"], wait) == (
            "mismatch",
            (1000, 2500),
            100,
        )  # 5 million with the output
        assert wait_for(worker.replay, case.stored)[1] == 100
        assert wait_for(worker.run, Step(0))[1] == 20
