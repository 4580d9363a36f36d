import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis.database import InMemoryExampleDatabase
from hypothesis.errors import FailedHealthCheck, Unsatisfiable

import gpuemu
from tests.core.fuzz.test_fuzz import scale, tail_bug

OP = gpuemu.Op("x[B, H], w[H] -> [B, H]", lambda x, w: x * w)


def failing_cases(kernel, **options):
    seen = []

    @settings(report_multiple_bugs=False, **options)
    @given(gpuemu.strategies.cases(OP))
    def check(case):
        seen.append(case)
        gpuemu.assert_valid(kernel, case)

    with pytest.raises(gpuemu.ValidationError) as raised:
        check()
    return seen, raised.value


@settings(max_examples=30)
@given(gpuemu.strategies.cases(OP))
@example(gpuemu.Case(OP, sizes={"B": 2, "H": 33}, dtype="bf16", layouts={"x": "transposed"}))
def test_a_correct_kernel_passes(case):
    gpuemu.assert_valid(scale, case)


def test_a_tail_bug_shrinks_to_its_smallest_shape():
    seen, error = failing_cases(tail_bug)
    assert (seen[-1].sizes, seen[-1].dtype) == ({"B": 1, "H": 33}, "float32")
    assert error.kind == "mismatch" and "gpuemu.Case(op, sizes={'B': 1, 'H': 33}" in str(error)


def test_shrinking_goes_between_the_edges_and_the_database_remembers():
    def from_300(x, w):
        return x * w if x.shape[1] < 300 else np.zeros_like(x * w)

    options = {"database": InMemoryExampleDatabase(), "derandomize": False}
    assert failing_cases(from_300, **options)[0][-1].sizes["H"] == 300
    assert failing_cases(from_300, **options)[0][0].sizes["H"] == 300


def test_a_slow_check_is_not_a_missed_deadline():
    strict = settings(deadline=0.001, max_examples=3)

    @strict
    @given(gpuemu.strategies.cases(OP))
    def check(case):
        gpuemu.assert_valid(scale, case)

    check()
    assert strict.deadline is not None


def refuses(x, w):
    raise ValueError("unsupported")


def test_a_kernel_that_refuses_everything_does_not_pass():
    @given(gpuemu.strategies.cases(OP))
    def check(case):
        gpuemu.assert_valid(refuses, case)

    with pytest.raises((FailedHealthCheck, Unsatisfiable)):
        check()
    with pytest.raises(gpuemu.ValidationError, match="nothing was checked"):
        gpuemu.assert_valid(refuses, gpuemu.Case(OP))


def whole_tiles_in_three_axes(x):
    assert x.ndim == 3 and x.flags.c_contiguous and x.shape[-1] % 16 == 0
    return np.maximum(x, x.dtype.type(0))


def test_a_picky_kernel_is_given_cases_that_it_takes():
    @settings(max_examples=15, phases=[Phase.generate])
    @given(gpuemu.strategies.cases("relu"))
    def check(kernel, case):
        gpuemu.assert_valid(kernel, case)

    check(whole_tiles_in_three_axes)
    with pytest.raises(gpuemu.ValidationError, match=r"replay with: .*'\.\.\.': \[1, "):
        check(lambda x: whole_tiles_in_three_axes(np.negative(x)))
