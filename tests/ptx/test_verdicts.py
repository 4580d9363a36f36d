"""With no float64 replay, the precision read from PTX must excuse right kernels and still expose wrong ones."""

import functools
import re
from pathlib import Path

import pytest
import torch
from torch.utils.cpp_extension import load

import gpuemu

SOURCE = Path(__file__).with_name("data") / "verdicts.cu"
NAMES = re.findall(r"^  (\w+__\w+),$", SOURCE.read_text(), re.MULTILINE)
RIGHT = [name for name in NAMES if "wrong" not in name]
REFERENCES = {
    "softplus": lambda x: torch.nn.functional.softplus(x),
    "sine": lambda x: x.sin(),
    "cosine": lambda x: x.cos(),
    "logarithm": lambda x: (x.abs() + 1e-3).log(),
    "power": lambda x: x.abs() ** 2.5,
}


@functools.cache
def extension(*flags):
    return load("verdicts", [str(SOURCE)], extra_cuda_cflags=list(flags))


def fuzz(name, *flags, **options):
    op = name.partition("__")[0]

    def kernel(x):
        rows = x.contiguous().view(-1, x.shape[-1])
        y = x.new_empty(x.shape[:-1] if op == "sum" else x.shape)
        extension(*flags).run(NAMES.index(name), rows, y, rows.new_zeros(len(rows), dtype=torch.float32))
        return y

    extension(*flags)
    chosen = gpuemu.Op("x[B, H] -> [B, H]", REFERENCES[op], name=op) if op in REFERENCES else op
    return gpuemu.fuzz(kernel, chosen, framework="torch", device="emulated", **options)


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_passes(name):
    result = fuzz(name, iterations=9, dims={"H": range(1, 2100)})
    assert result.ok, result


@pytest.mark.parametrize(
    ("name", "dtype", "named"),
    [
        ("silu__wrong_cast", "bfloat16", ""),
        ("gelu__wrong_formula", "float16", ""),
        ("sum__wrong_accumulator", "float16", "float16 accumulator at verdicts.cu"),
    ],
)
def test_a_fault_within_the_rounding_of_half_arithmetic_is_caught(name, dtype, named):
    options = {"iterations": 4, "dtypes": [dtype], "dims": {"H": 512}, "strategy": "regular,uniform"}
    result = fuzz(name, **options)
    assert not result.ok and "mismatch" in str(result) and named in str(result)
    assert fuzz(name, precision=dtype, **options).ok
