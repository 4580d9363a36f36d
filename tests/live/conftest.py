import os

import pytest

import gpuemu
from gpuemu_core.live import exits
from gpuemu_core.live.budget import BUDGET
from gpuemu_core.live.tallies import TALLIES


@pytest.fixture(autouse=True)
def fresh_counts(monkeypatch):
    for name in [name for name in os.environ if name.startswith("GPUEMU_") and name != "GPUEMU_DIR"]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(exits, "is_command", lambda: False)  # Other tests import the command line.
    TALLIES.clear()
    BUDGET.reset()
    yield
    assert gpuemu.flush(60)
