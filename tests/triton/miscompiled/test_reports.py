import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

import gpuemu
from tests.triton.miscompiled.reports import REPORTS, is_right

each_report = pytest.mark.parametrize("report", REPORTS, ids=str)


@pytest.mark.emulator
@each_report
def test_it_is_a_finding_exactly_where_it_is_live(report):
    with gpuemu.emulate():
        if not report.is_live:
            assert is_right(report.launch, twin=False)
            return
        with pytest.raises(gpuemu.KernelFault, match="the compiled code differs from the source") as caught:
            report.launch(twin=False)
    assert caught.value.kind == report.kind


@pytest.mark.emulator
@each_report
def test_the_source_is_right(report):
    with gpuemu.emulate(engine="ttir"):
        assert is_right(report.launch, twin=False)


@pytest.mark.emulator
@pytest.mark.parametrize("engine", ["auto", "ptx"])
@each_report
def test_the_twin_passes(report, engine):
    with gpuemu.emulate(engine=engine):
        assert is_right(report.launch, twin=True)


@pytest.mark.gpu
@each_report
def test_a_gpu_agrees(report):
    # A bad address ends the process's CUDA context.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        assert process.submit(is_right, report.launch, twin=True).result()
        faulty = process.submit(is_right, report.launch, twin=False)
        if not report.is_live:
            assert faulty.result()
        elif report.kind == "mismatch":
            assert not faulty.result()
        elif report.kind != "race":  # which a GPU may win
            assert "CUDA error" in str(faulty.exception())
