"""The comparison with a record can fail."""

from dataclasses import replace

import numpy as np
import pytest

from tests.ptx.conformance import harness, records

EXACT = harness.Case("k", "", lambda seeded: seeded.bits(1), 4, out_type="f32", parts=("low", "high"))
BOUNDED = replace(EXACT, bound=harness.Bound(ulps=2))
OUTPUT = np.array([1, 0, np.inf, np.nan], np.float32)


def differences(case, index, value, recorded_as=None):
    output = OUTPUT.copy()
    output[index] = value
    return records.differences(case, output, records.line_of(recorded_as or case, OUTPUT).split()[1:])


def test_one_bit_is_found_and_its_part_named():
    assert differences(EXACT, 1, 0.0) == []
    assert differences(EXACT, 1, -0.0) == ["low differs"]


@pytest.mark.parametrize(
    ("index", "value", "agrees"),
    [
        (0, 1 + 2**-22, True),
        (0, 1 + 3 * 2**-23, False),
        (0, np.nan, False),
        (1, 1e-44, False),
        (2, 3e38, False),
        (3, 0, False),
    ],
)
def test_an_approximation_is_held_to_its_bound(index, value, agrees):
    assert (differences(BOUNDED, index, value) == []) == agrees


@pytest.mark.parametrize(
    "change", [{"body": ";"}, {"inputs": lambda seeded: seeded.bits(2)}, {"grid": (2, 1, 1)}]
)
def test_the_record_of_another_kernel_does_not_count(change):
    (said,) = differences(replace(EXACT, **change), 0, 1, recorded_as=EXACT)
    assert "changed since it was recorded" in said
