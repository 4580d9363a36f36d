"""Replays what a real GPU computed for each conformance kernel."""

import pytest

from tests.ptx.conformance import emulated, harness, records

CASES = [
    pytest.param(suite, case, id=f"{suite}-{case.name}")
    for suite in harness.SUITES
    for case in harness.cases_of(suite)
]


@pytest.mark.parametrize(("suite", "case"), CASES)
def test_the_emulator_computes_what_the_gpu_did(suite, case):
    recorded = records.read(suite).get(case.name)
    assert recorded, f"not recorded yet: run python -m tests.ptx.conformance.record {suite} on a GPU"
    assert records.differences(case, emulated.run(suite, case), recorded) == []
