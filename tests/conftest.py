import functools
import gc
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# With three frameworks loaded, each search for cycles goes through millions of objects.
gc.set_threshold(20_000)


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
    before = dict(sys.modules)
    yield
    sys.path[:] = [entry for entry in sys.path if not str(entry).startswith(str(tmp_path))]
    if sys.modules != before:  # Looking at every module would take longer than most tests do.
        for name, module in list(sys.modules.items()):
            is_new = before.get(name) is not module and type(module) is type(sys)
            if is_new and str(vars(module).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]


@pytest.fixture(autouse=True)
def one_cache():
    """Inductor sets this variable for good, and later tests would build everything again in its folder."""
    was_set = "TRITON_CACHE_DIR" in os.environ
    yield
    if not was_set:
        os.environ.pop("TRITON_CACHE_DIR", None)


@pytest.fixture
def cli(capfd):
    """Run the command line in this process; returns (status, stdout, stderr)."""
    from gpuemu.cli import run

    def call(*arguments):
        capfd.readouterr()
        status = run([str(argument) for argument in arguments])
        return (status, *capfd.readouterr())

    return call
