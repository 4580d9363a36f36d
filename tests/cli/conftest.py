import pytest

from tests.ci.forking import fork_workers

KERNELS = """
import ctypes, time
import numpy as np
import gpuemu

scaling = gpuemu.Op("x[B, H], w[H] -> [B, H]", lambda x, w: x * w, dims={"H": range(1, 600), "B": range(1, 9)})

@gpuemu.validate(scaling)
def good(x, w):
    print("a kernel's own output")
    return x * w

@gpuemu.validate(scaling)
def tail(x, w):
    y = x * w
    y[:, 64:] = 0  # the bug
    return y

def segfaults(x, w):
    if x.shape[1] > 400:
        ctypes.string_at(0)
    return x * w

def hangs(x, w):
    while x.shape[1] > 400:
        time.sleep(1)
    return x * w

def refuses(x, w):
    raise ValueError("needs a multiple of 8192")
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder, made current. Returns its kernels' file."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernels.py").write_text(KERNELS)
    return tmp_path / "kernels.py"


@pytest.fixture
def forked_workers(monkeypatch):
    fork_workers(monkeypatch)
