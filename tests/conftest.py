import functools
import sys

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@functools.cache
def has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA GPU")


def pytest_sessionfinish():
    """The tests' kernels go unjudged on purpose, and need no report at exit."""
    if tallies := sys.modules.get("gpuemu_core.live.tallies"):
        tallies.TALLIES.clear()


@pytest.fixture(autouse=True)
def private_store(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUEMU_DIR", str(tmp_path / ".gpuemu"))


@pytest.fixture(autouse=True)
def private_imports(tmp_path):
    """One test's kernels.py must not be found by the next, or by a library that looks for that name."""
    yield
    sys.path[:] = [entry for entry in sys.path if not str(entry).startswith(str(tmp_path))]
    for name, module in list(sys.modules.items()):
        if type(module) is type(sys) and str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def cli(capfd):
    """Run the command line in this process; returns (status, stdout, stderr)."""
    from gpuemu.cli import run

    def call(*arguments):
        capfd.readouterr()
        status = run([str(argument) for argument in arguments])
        return (status, *capfd.readouterr())

    return call
