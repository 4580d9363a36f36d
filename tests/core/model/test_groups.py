"""Failures grouped by their cause."""

from gpuemu_core.model.cases import CaseResult
from gpuemu_core.model.groups import by_cause, described
from gpuemu_core.model.verdict import Element, failed


def case(verdict, size=10, **more):
    return CaseResult(size, "fail", verdict, "float32", {"x": (size,)}, **more)


def wrong(*stores, cause="logic", output="y", score=5.0):
    worst = Element((0,), 1.0, 1.001, 0.001 / score)
    details = {"stored_at": list(stores)} if stores else {}
    return failed("mismatch", "", score=score, worst=worst, cause=cause, output=output, details=details)


def test_each_difference_that_a_run_shows_makes_a_group_and_the_worst_comes_first():
    verdicts = [
        *[wrong("k.py:9", cause="precision", score=1.2)] * 3,
        *[wrong("k.py:9")] * 2,
        wrong("k.py:12"),
        wrong("k.py:9", output="z"),
        failed("race", "", details={"file": "/a/k.py", "line": 4}),
        failed("crash", "IndexError: 7 (k.py:30); if such inputs are not meant to work, ..."),
        failed("crash", "IndexError: 8 (k.py:30)"),
        failed("crash", "the process was killed by SIGSEGV"),
    ]
    groups = by_cause(map(case, verdicts))
    assert list(map(str, groups)) == [
        "[fatal] crash at k.py:30: 2 failures",
        "[fatal] crash: 1 failure",
        "[unsafe] race at k.py:4: 1 failure",
        "[clear] mismatch in y at k.py:9 (logic): 2 failures",
        "[clear] mismatch in y at k.py:12 (logic): 1 failure",
        "[clear] mismatch in z at k.py:9 (logic): 1 failure",
        "[marginal] mismatch in y at k.py:9 (precision): 3 failures",
    ]
    lines = described(groups)
    assert sum(line.startswith("FAIL") for line in lines) == 3 and str(groups[-1]) in lines[-1]


def test_a_failure_that_shows_less_joins_the_cause_that_it_fits():
    verdicts = [wrong(), wrong("k.py:12", "k.py:9"), wrong(cause=None), wrong("k.py:9")]
    (group,) = by_cause(map(case, verdicts))
    assert str(group) == "[clear] mismatch in y at k.py:9 (logic): 4 failures"
    assert "stored at k.py:12 or k.py:9" in verdicts[1].diagnosis


def test_the_case_shown_is_the_plainest_of_the_worst():
    cases = [
        case(wrong(score=1.2), 1),
        case(wrong(), 2, layouts={"x": "padded"}),
        case(wrong(), 900),
        case(wrong(), 30),
    ]
    (group,) = by_cause(cases)
    assert [each.seed for each in group.cases] == [30, 900, 2, 1]
    assert group.tally == "4 failures (3 clear, 1 systematic)"
