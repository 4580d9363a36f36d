"""Replays what a real GPU computed."""

import pytest
import torch
import triton

from tests.triton.engine.conformance import harness
from tests.triton.engine.conformance.cases import CASES, UNCOMPARED
from tests.triton.engine.direct import run

TRITON = tuple(map(int, triton.__version__.split(".")[:2]))
REPLAYED = [case for case in CASES if case.before > TRITON]


@pytest.fixture(scope="module")
def record():
    return harness.read_record(harness.RECORD)


def disagreements(case, ours, recorded):
    """Where the two differ by more than the case allows. NaNs are alike whatever their payload."""
    bits = getattr(torch, f"int{8 * ours.dtype.itemsize}")
    wrong = ours.view(bits) != recorded.view(bits)
    if not ours.dtype.is_floating_point:
        return wrong
    limits, ours, recorded = torch.finfo(ours.dtype), ours.double(), recorded.double()
    ulp = torch.exp2(recorded.abs().clamp(min=limits.tiny).log2().floor()) * limits.eps
    allowed = case.ulps * ulp + case.absolute + case.of_largest * recorded.nan_to_num(0, 0, 0).abs().max()
    close = ((ours - recorded).abs() <= allowed) & (allowed > 0) & recorded.isfinite()
    return wrong & ~close & ~(ours.isnan() & recorded.isnan())


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.emulator] * (n % 4 == 0)) for n, case in enumerate(REPLAYED)],
    ids=lambda case: case.name,
)
def test_the_emulator_computes_what_the_gpu_did(case, record, tmp_path):
    *inputs, ours = tensors = harness.arguments(case)
    run(harness.kernel(case, tmp_path), 1, *tensors, enable_fp_fusion=case.fuses)
    recorded = torch.from_numpy(record[case.name]).view(ours.dtype)
    compared = ~UNCOMPARED[case.unless](inputs[0]) if case.unless else True
    wrong = (disagreements(case, ours, recorded) & compared).nonzero().flatten().tolist()
    shown = [(i, [x[i].item() for x in inputs[:3]], ours[i].item(), recorded[i].item()) for i in wrong]
    assert not wrong, (
        f"{len(wrong)} differ; (index, inputs, emulated, GPU): {shown[:: max(1, len(shown) // 4)]}"
    )


def test_one_ulp_is_noticed(record):
    case = next(case for case in CASES if case.name == "float32 moderate: x * y + z")
    recorded = torch.from_numpy(record[case.name]).view(torch.float32)
    assert disagreements(case, recorded.nextafter(torch.tensor(1e9)), recorded).sum() > 200
