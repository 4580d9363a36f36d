"""What a real GPU computed for Triton's conformance suite, replayed as compiled code."""

import pytest
import torch

import gpuemu
from tests.triton.engine.conformance import harness
from tests.triton.engine.conformance.cases import UNCOMPARED
from tests.triton.engine.test_conformance import REPLAYED, disagreements, record  # noqa: F401


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.emulator] * (n % 8 == 0)) for n, case in enumerate(REPLAYED)],
    ids=lambda case: case.name,
)
def test_the_ptx_engine_computes_what_the_gpu_did(case, record, tmp_path):  # noqa: F811
    given = harness.arguments(case)
    with gpuemu.emulate(engine="ptx") as session:
        tensors = [each.cuda() for each in given]
        harness.kernel(case, tmp_path)[(1,)](*tensors, enable_fp_fusion=case.fuses)
        ours = tensors[-1].cpu()
    assert [run.engine for run in session.record().engine_runs] == ["ptx"]
    recorded = torch.from_numpy(record[case.name]).view(ours.dtype)
    compared = ~UNCOMPARED[case.unless](given[0]) if case.unless else True
    wrong = (disagreements(case, ours, recorded) & compared).nonzero().flatten().tolist()
    shown = [(i, [x[i].item() for x in given[:3]], ours[i].item(), recorded[i].item()) for i in wrong[:4]]
    assert not wrong, f"{len(wrong)} differ; (index, inputs, emulated, GPU): {shown}"
