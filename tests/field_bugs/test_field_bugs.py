"""One seed of benchmarks/field_bugs, with shorter campaigns for the twins."""

import numpy as np
import pytest

import gpuemu
from benchmarks.field_bugs import cheats, entry, gating, rows, study

TWIN_CASES = 12


def run(family, fault, **options):
    """None of these faults needs compiled code, which would take most of the time."""
    return study.run(family, fault, seed=0, engine="ttir", **options)


@pytest.mark.parametrize("bug", study.BUGS, ids=lambda bug: bug.name)
def test_the_fault_is_caught_within_a_default_campaign(bug):
    result = run(bug.family, bug.fault)
    assert study.caught(bug, result), result


@pytest.mark.parametrize("family", study.FAMILIES, ids=lambda family: family.name)
def test_the_twin_is_never_failed(family):
    result = run(family, None, iterations=TWIN_CASES)
    assert result.ok and result.launched and not study.named_as_fallback(result), result


def test_falling_back_on_torch_is_named():
    result = run(cheats.CHEAT, cheats.FALLBACK, iterations=5)
    assert study.named_as_fallback(result) and cheats.FALLBACK_WARNING in str(result)


def test_a_failure_says_which_input_was_frozen():
    result = run(gating.SWIGLU, "frozen_input")
    assert "no gradient for up (when gate requires no gradient)" in result.failures[0].message


def test_every_kind_has_a_kernel():
    kinds = {value for name, value in vars(entry).items() if name.isupper() and isinstance(value, str)}
    assert {bug.kind for bug in study.BUGS} == kinds


def test_a_tie_that_the_kernel_breaks_the_other_way_raises_no_alarm():
    """Among this many tied rows, some keep their winner under any one random nudge."""
    x = np.random.default_rng(0).uniform(1, 2, (1500, 1)).astype("float32").repeat(12, axis=1)
    x[:100] += np.arange(12)
    case = gpuemu.Case(rows.POSITIVE_PEAK, sizes={"B": 1500, "H": 12}, inputs={"x": x})
    gpuemu.assert_valid(rows.PEAK.build(None), case, grad=True, engine="ttir")


def test_a_miss_shows_in_the_page():
    row = {"case": 4, "kind": "alias", "holds": True, "versions": {}, "seconds": 1}
    found = {("scale-one_buffer", 0): row, ("scale-one_buffer", 1): {**row, "case": 100, "holds": False}}
    tables = study.tables(found)
    page = study.written_into(study.PAGE.read_text(), tables)
    assert "catch the fault | 1 of 2 |" in page and "from every call | 1/2 | 4 |" in page
    assert "from every call | 1/2 | 4 | 4 | `alias` |" in tables["faults"]
