"""Builds a case's kernel and inputs, the same way for the GPU and for the emulator."""

import hashlib
import importlib.util
import itertools
import json
import math
from pathlib import Path

import numpy as np
import torch

COUNT = 256
RECORD = Path(__file__).with_name("h200.npz")
FORMAT = 1
_PREAMBLE = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
"""
_KERNEL = """\
def kernel(first, second, third, s, out):
    i = tl.arange(0, 256)
    x, y, z = tl.load(first + i), tl.load(second + i), tl.load(third + i)
    X, Y, Z = x.reshape(16, 16), y.reshape(16, 16), z.reshape(16, 16)
    {setup}
    result = {expression}
    tl.store(out + tl.arange(0, result.numel), result.reshape(result.numel))
"""
_SPECIAL = [0.0, -0.0, 1.0, -2.5, math.inf, -math.inf, math.nan]
_LIMITS = [
    448,
    464,
    465,
    57344,
    61440,
    65504,
    65519,
    65520,
    127.5,
    128,
    255.5,
    256,
    300,
    2**31,
    2**32,
    2**63,
    1e30,
]


def read_record(path):
    """The bytes of each output, by name."""
    with np.load(path, allow_pickle=False) as file:
        about, outputs = json.loads(file["about"].item()), file["outputs"]
    assert about["format"] == FORMAT, "the record is from a newer gpuemu"
    pieces = np.split(outputs, np.cumsum(list(about["sizes"].values()))[:-1])
    return dict(zip(about["sizes"], pieces, strict=True))


def kernel(case, folder):
    return load_kernel(_KERNEL.format(setup=case.setup, expression=case.expression), folder)


def load_kernel(source, folder):
    """Triton reads a kernel's source from its file."""
    path = Path(folder, f"kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py")
    path.write_text(_PREAMBLE + source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.kernel


def _words(label):
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(8 * COUNT), np.uint64).copy()


def _floats(case, position):
    words = _words(f"{case.values} {position}")
    unit = (words >> 11).astype(np.float64) * 2.0**-52 - 1
    if case.values == "finite":
        return 2 * unit
    if case.values == "casts":  # near and exactly on the ties of each narrow format
        bits = np.resize([2, 3, 7, 10, 23, 40], COUNT) + 2
        ties = np.round(np.ldexp(unit, bits)) + np.resize([0, 0, 2.0**-12, 0, -(2.0**-30)], COUNT)
        values = np.ldexp(ties, (words % 44).astype(int) - 26 - bits)
        special = [*_SPECIAL, 0.5, 1.5, 1e-40, *_LIMITS, *(-limit for limit in _LIMITS)]
    else:
        edges = case.values == "edges"
        values = np.ldexp(unit, (words % 24).astype(int) - 12) if edges else unit * np.resize([10, 1], COUNT)
        corners = [*_SPECIAL, *([1e-40, 3e38, 6e-8, 6e4] if edges else [])]
        special = [(a, b, a)[position] for a, b in itertools.product(corners, corners)]
    values[: len(special)] = special
    return values


def _input(case, position):
    dtype = getattr(torch, case.dtype)
    if dtype.is_floating_point and not (dtype.itemsize == 1 and case.values == "casts"):
        return torch.from_numpy(_floats(case, position)).to(dtype)
    bits = 8 * dtype.itemsize
    words = _words(f"integers {position}") >> np.resize(np.uint64([0, 0, 40, 58]), COUNT)
    corners = [0, 1, 7, 2**bits - 1, 2**bits - 7, 2 ** (bits - 1), 2 ** (bits - 1) - 1]
    special = [(a, b, a)[position] for a, b in itertools.product(corners, corners)]
    words[: len(special)] = np.array(special, np.uint64)
    if dtype.is_floating_point:
        words = np.arange(COUNT)
    return torch.from_numpy(words.astype(f"u{dtype.itemsize}").view(np.uint8)).view(dtype)


def arguments(case):
    """Three inputs, scratch, and the output."""
    zeros = [
        torch.zeros(COUNT, dtype=getattr(torch, name)) for name in (case.dtype, case.result or case.dtype)
    ]
    return [*(_input(case, position) for position in range(3)), *zeros]
