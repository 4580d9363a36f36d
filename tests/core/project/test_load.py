import numpy as np
import pytest

import gpuemu

SOURCE = """
import numpy as np
built = []

class Relu:
    def __init__(self):
        built.append(self)

    def __call__(self, x):
        return np.maximum(x, x.dtype.type(0))

class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return self.factor * x

class Broken:
    def __init__(self):
        raise TypeError("no weights")
"""


@pytest.fixture(autouse=True)
def layers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "layers.py").write_text(SOURCE)


def test_a_class_is_called_only_if_that_is_wanted():
    kind = gpuemu.load("layers.py:Relu", instantiate=False)
    assert isinstance(kind, type) and gpuemu.load("layers.py:built") == []
    assert isinstance(kernel := gpuemu.load("layers.py:Relu"), kind)
    assert gpuemu.fuzz(kernel, "relu", iterations=10).ok


def test_a_class_that_needs_arguments_is_returned_and_is_no_kernel(cli):
    kind = gpuemu.load("layers.py:Scale")
    assert kind(3)(np.ones(1)) == 3
    with pytest.raises(gpuemu.UsageError, match="Scale is a class"):
        gpuemu.fuzz(kind, "relu")
    status, _, err = cli("fuzz", "layers.py:Scale", "--op", "relu")
    assert status == 2 and "cannot be built" in err


def test_a_constructors_own_error_is_reported():
    with pytest.raises(gpuemu.UsageError, match="no weights"):
        gpuemu.load("layers.py:Broken")
