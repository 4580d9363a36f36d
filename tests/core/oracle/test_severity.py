"""How bad a failure is said to be, and how near to failing a pass."""

from dataclasses import replace

import numpy as np
import pytest

from gpuemu_core.model.calling import name_inputs
from gpuemu_core.model.observation import DeviceRecord, Narrowing, Observation
from gpuemu_core.model.op import Op
from gpuemu_core.model.verdict import Verdict, failed
from gpuemu_core.ops import resolve_op
from gpuemu_core.oracle.caveats import Caveats
from gpuemu_core.oracle.compare import Tolerance
from gpuemu_core.oracle.judge import judge
from tests.core.oracle.test_budget import BFLOAT16, NUMPY, normal

TRIPLE = Op("x[B, H] -> [B, H]", lambda x: 3 * x)
ONE_PERCENT = Tolerance(atol=0, rtol=0.01)
X = (2 + np.abs(normal(16, 64))).astype(np.float32)
SCATTERED = (np.arange(10) * 5 % 16, np.arange(10) * 27 % 64)
DTYPES = [np.float32, np.float16, BFLOAT16]


def judged(op, x, output, tolerance=None, *, gauges=False, narrowings=None, replay=None):
    seen = Observation([output], device=DeviceRecord(narrowings=narrowings), replay=replay)
    return judge(op, {"x": x}, seen, NUMPY, tolerance, caveats=Caveats(gauges=gauges))


@pytest.mark.parametrize(
    ("place", "factor", "severity"),
    [
        ((3, 5), 1.012, "marginal"),
        (SCATTERED, 1 + 0.012 * (-1) ** np.arange(10), "marginal"),
        (SCATTERED, 1.012, "systematic"),  # all too large
        (..., 1 + 0.012 * np.sign(normal(16, 64)), "systematic"),  # everywhere
        ((slice(0, 16, 3), -1), 1.012, "systematic"),  # in one column
        ((3, 5), 1.03, "clear"),
        ((3, 5), 0, "gross"),
        (..., np.nan, "gross"),
    ],
)
def test_a_wrong_value_is_rated_by_its_size_and_pattern(place, factor, severity):
    output = 3 * X
    output[place] *= factor
    verdict = judged(TRIPLE, X, output, ONE_PERCENT)
    assert (verdict.status, verdict.severity) == ("fail", severity)
    assert verdict.headline.startswith(f"[{severity}] {verdict.kind}: ")
    assert verdict.to_json()["severity"] == Verdict.from_json(verdict.to_json()).severity == severity


def test_a_small_error_with_a_known_cause_is_not_marginal():
    output = 3 * X
    output[3, 5] *= 1.012
    verdict = judged(TRIPLE, X, output, ONE_PERCENT)
    causes = (
        replace(verdict, cause="logic"),
        verdict.noting(drift="..."),
        verdict.noting(narrow_steps=["..."]),
    )
    assert {each.severity for each in causes} == {"systematic"}


def test_an_element_near_zero_is_measured_against_the_others():
    x = X.copy()
    x[3, 5] = 1e-6
    output = 3 * x
    output[3, 5] *= 2
    verdict = judged(TRIPLE, x, output, ONE_PERCENT)
    assert verdict.severity == "clear"
    # A record of an earlier release has only its worst element.
    assert replace(verdict, details={}).severity == "gross"


def test_only_failures_have_a_severity_and_none_is_mild_for_want_of_numbers():
    assert Verdict("pass", score=0.99).severity is Verdict("inconclusive").severity is None
    kinds = {"timeout": "fatal", "race": "unsafe", "shape": "gross", "mismatch": "clear", "dtype": "clear"}
    assert {kind: failed(kind, "").severity for kind in kinds} == kinds


@pytest.mark.parametrize("details", [{"stored_at": 5}, {"stored_at": [5]}, {"relative_error": "x"}])
def test_stored_details_of_a_wrong_type_are_refused(details):
    with pytest.raises(ValueError, match=next(iter(details))):
        Verdict.from_json(failed("mismatch", "", details=details).to_json())


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([Narrowing("intermediate", "float16", "/a/k.py", 7)], "allow: float16 intermediate at k.py:7"),
        ([Narrowing("intermediate", "bfloat16", "k.py", n) for n in range(1, 6)], "at k.py:5 (if that is"),
        ([], "no step is narrower than float32"),
        (None, "`gpuemu explain SEED`"),
    ],
)
def test_a_precision_fault_names_its_steps_or_says_that_it_has_none(steps, words):
    x = X.astype(np.float16)
    wide = 3 * x.astype(np.float64)
    verdict = judged(TRIPLE, x, (wide * 1.1).astype(x.dtype), narrowings=steps, replay=Observation([wide]))
    text = "; ".join(verdict.diagnosis)
    assert verdict.cause == "precision" and words in text
    assert ("no step is narrower" in text) == (steps == [])


def softmax(x, error=0.0):
    weights = np.exp(x.astype(np.float64))
    noise = np.random.default_rng(1).uniform(-1, 1, x.shape)
    return (weights / weights.sum(-1, keepdims=True) * (1 + error * noise)).astype(x.dtype)


def least_that_does_not_pass(verdict_at):
    passes, fails = 2.0**-24, 1.0
    while fails > 1.03 * passes:
        middle = (passes * fails) ** 0.5
        passes, fails = (middle, fails) if verdict_at(middle, False).ok else (passes, middle)
    return fails


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_budget_used_goes_from_nothing_to_all_of_it(dtype):
    x, op = normal(8, 64).astype(dtype), resolve_op("softmax")

    def verdict_at(error, gauges=True):
        inputs = name_inputs(op, [x])
        return judge(op, inputs, Observation([softmax(x, error)]), NUMPY, caveats=Caveats(gauges=gauges))

    assert verdict_at(0).budget_used == 0 and (dtype is np.float32 or verdict_at(0).score > 0.9)
    limit = least_that_does_not_pass(verdict_at)
    assert verdict_at(limit / 5).budget_used < 0.4
    near = verdict_at(0.93 * limit)
    assert 0.8 < near.budget_used <= 1 < verdict_at(4 * limit).budget_used
    assert replace(near, details={}) == verdict_at(0.93 * limit, False)


def test_a_lean_or_a_logic_fault_that_nearly_fails_is_near_the_line():
    x = X.astype(BFLOAT16)

    def leaning(error, gauges=True):
        return judged(TRIPLE, X, (3 * X.astype(np.float64) * (1 + error)).astype(X.dtype), gauges=gauges)

    def replayed(error, gauges=True):
        wide = 3 * x.astype(np.float64)
        replay = Observation([wide * (1 + error)])
        return judged(TRIPLE, x, wide.astype(x.dtype), gauges=gauges, narrowings=(), replay=replay)

    for verdict_at in (leaning, replayed):
        assert 0.85 < verdict_at(0.93 * least_that_does_not_pass(verdict_at)).budget_used <= 1


def test_a_given_tolerance_is_what_is_used():
    verdict = judged(TRIPLE, X, 3 * X * np.float32(1.004), ONE_PERCENT, gauges=True)
    assert verdict.budget_used == pytest.approx(0.4, abs=0.001)


def test_a_pass_stands_if_its_figure_runs_out_of_memory():
    def triple(x):
        if not np.array_equal(x, X):
            raise MemoryError
        return 3 * x

    op, output = Op("x[B, H] -> [B, H]", triple), 3 * X * np.float32(1 + 2**-20)
    assert judged(op, X, output).ok and judged(op, X, output, gauges=True) == judged(op, X, output)
