import pytest

import gpuemu
from tests.verdicts.launchers import silu
from tests.verdicts.wrong_kernels import UNJUDGED, WRONG


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_kernel_earns_no_pass(name):
    kernel, op, outcome, options = WRONG[name]
    result = gpuemu.fuzz(kernel, op, **{"iterations": 26, "seed": 2, **options})
    if outcome == UNJUDGED:
        assert result.exit_status == 3 and "NOT A PASS" in str(result), result
    else:
        assert result.exit_status == 1 and outcome in {failure.kind for failure in result.failures}, result
    assert not result.ok and result.to_json()["ok"] is False


@pytest.mark.parametrize("seed", range(3, 8))
def test_a_dtype_that_is_mostly_refused_is_judged_on_every_seed(seed):
    kernel, op, _, options = WRONG["wrong_in_bfloat16"]
    failures = gpuemu.fuzz(kernel, op, iterations=9, seed=seed, **options).failures
    assert {(failure.kind, failure.dtype) for failure in failures} == {("mismatch", "bfloat16")}


def test_a_crash_says_where_it_is_and_how_to_narrow_the_op():
    kernel, op, _, options = WRONG["forgets_the_tail"]
    message = gpuemu.fuzz(kernel, op, iterations=8, **options).failures[0].message
    assert "(wrong_kernels.py:" in message and "--dim or --constraint" in message
    assert gpuemu.fuzz(kernel, op, iterations=8, constraints=["H % 16 == 0"], **options).ok


def test_a_case_whose_float64_replay_crashes_is_no_pass():
    calls = []

    def breaks_when_replayed(x):
        calls.append(x)
        return silu(x.reshape(-1, 7919) if len(calls) > 1 else x, gain=1.00002)

    case = gpuemu.Case("silu", sizes={"H": 64}, dtype="bfloat16")
    with pytest.raises(gpuemu.ValidationError, match="could not be replayed in float64: RuntimeError"):
        gpuemu.assert_valid(breaks_when_replayed, case, framework="torch")
