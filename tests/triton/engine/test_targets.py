"""Arithmetic follows the GPU and the compile options. The record is of code compiled for each, run on an H200."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from gpuemu_triton.signatures import TRITON
from tests.triton.engine.conformance import harness, targets
from tests.triton.engine.direct import program, run
from tests.triton.engine.test_conformance import disagreements

RECORD = harness.read_record(targets.RECORD)
RECORD |= {f"sm_90 {name}": output for name, output in harness.read_record(harness.RECORD).items()}
# Most results are the same as sm_90's, which are replayed anyway.
TELLING = [
    pytest.param(name, case, id=key)
    for name, case in targets.PAIRS
    if (key := f"{name} {case.name}") in RECORD
    and case.before > TRITON
    and (name == "sm_90" or not np.array_equal(RECORD[key], RECORD.get(f"sm_90 {case.name}")))
]


@pytest.mark.parametrize(("name", "case"), TELLING)
def test_the_emulator_computes_what_the_gpu_did(name, case, tmp_path):
    (arch, options), tensors = targets.TARGETS[name], harness.arguments(case)
    run(harness.kernel(case, tmp_path), 1, *tensors, arch=arch, enable_fp_fusion=case.fuses, **options)
    if TRITON >= (3, 9) and case.result.startswith("float8"):
        name = "sm_90"  # the record is of Triton 3.6, and these casts have since been made alike
    recorded = torch.from_numpy(RECORD[f"{name} {case.name}"]).view(tensors[-1].dtype)
    wrong = disagreements(case, tensors[-1], recorded).nonzero().flatten()[:4].tolist()
    assert not wrong, [[each[i].item() for each in (*tensors[:2], tensors[-1], recorded)] for i in wrong]


@triton.jit
def square(x, out, LIMIT: tl.constexpr):
    i = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + i, tl.dot(tl.load(x + i), tl.load(x + i), max_num_imprecise_acc=LIMIT))


@pytest.mark.parametrize(
    ("dtype", "limit", "archs"),
    [
        (torch.float32, None, [80, 89, 90, 100]),
        (torch.float8_e5m2, None, [89, 90]),
        (torch.float8_e5m2, 0, [89]),
    ],
)
def test_only_a_gpu_that_narrows_a_dot_earns_the_allowance(dtype, limit, archs):
    arguments = (square, torch.zeros(64, 64).to(dtype), torch.zeros(64, 64), limit)
    assert [arch for arch in (75, 80, 89, 90, 100) if program(*arguments, arch=arch).narrowings] == archs
