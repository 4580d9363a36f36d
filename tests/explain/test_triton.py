"""What `explain` says of Triton kernels with known bugs."""

import functools
import re
import weakref

import pytest
import torch

import gpuemu
from gpuemu_core.run import tracing
from tests.explain import kernels, support
from tests.explain.kernels import DOUBLE, GAIN, ROW_MAX, ROW_SUM, SOFTMAX
from tests.explain.support import explained, failure, suspects

line = functools.partial(support.line_with, kernels.__file__)


def test_the_store_the_chain_and_the_nearest_pass():
    found = explained(kernels.row_sum("tail"), ROW_SUM, sizes={"B": 20, "H": 100})
    assert found.found.sizes == {"B": 20, "H": 100} and found.shrunk.sizes == {"B": 3, "H": 3}
    assert found.passes == ["H=16 in place of 3"]
    (event,) = found.traced.causes.events
    (row,) = found.shrunk.verdict.worst.index
    assert (event.what, event.who) == (f"stored output[{row}]", f"program ({row}, 0, 0)")
    assert event.line.line == line("the sum's store") and event.line.text.startswith("tl.store(y + row")
    assert "range(0, 0, 16)" in suspects(found)[line("the loop")]


def test_trips_are_folded_and_values_are_the_kernels_own():
    op = ROW_SUM.narrowed({"B": [1], "H": [40]}, ())
    found = explained(kernels.row_sum("short"), op, sizes={"B": 1, "H": 40}, values="ones")
    chain = {each.line.line: each for each in found.traced.causes.chain}
    total, loop = chain[line("the running sum")], chain[line("the loop")]
    assert (total.variable, total.trips, total.role) == ("total", 3, "value")
    assert (loop.variable, loop.value, loop.trips) == ("start", "32", 3)
    assert chain[line("one short")].value == "true in 7 of 16 lanes"
    assert float(chain[line("the sum's store")].value) == pytest.approx(
        found.shrunk.verdict.worst.actual, 1e-5
    )
    assert found.passes == []


def test_an_element_that_a_mask_leaves_out():
    found = suspects(explained(kernels.row_sum("short"), ROW_SUM, sizes={"B": 5, "H": 40}))
    assert next(iter(found)) == line("one short") and "2 < 2 is false" in found[line("one short")]
    assert re.search(r"x\[\d, 2\] never reaches this element", found[line("the load")])


def test_an_element_of_the_next_row_is_followed_through_torch():
    found = explained(kernels.row_sum("long", spare_row=True), ROW_SUM, sizes={"B": 5, "H": 40})
    assert "3 <= 3 is true" in suspects(found)[line("one long")]
    assert any(each.kernel == "torch's cat" for each in found.traced.causes.chain)


def test_padding_that_wins_a_maximum():
    found = explained(kernels.row_max, ROW_MAX, sizes={"B": 4, "H": 50}, values="negative")
    reasons, load = suspects(found), line("pads with zero")
    assert f"1 padding lane from line {load} entered the max as 0" in reasons[line("the maximum")]
    assert "pads with 0" in reasons[load]
    whole = next(each.line for each in found.traced.causes.suspects if each.line.line == load)
    assert str(whole) == f"kernels.py:{load}-{load + 4}" and whole.text.endswith("other=0.0)")


def test_harmless_padding_is_not_accused():
    found = explained(kernels.row_sum("short"), ROW_SUM, sizes={"B": 5, "H": 40})
    assert not [r for each in found.traced.causes.suspects for r in each.reasons if "padding" in r]


def test_the_first_nan_and_the_overflow_behind_it():
    found = explained(kernels.softmax, SOFTMAX, sizes={"B": 4, "H": 50}, values="large_mean")
    reasons = suspects(found)
    assert list(reasons)[:2] == [line("overflows"), line("divides")]
    assert re.search(r"first infinity: exp\([\d.]+\) is inf in float32", reasons[line("overflows")])
    assert "first NaN: inf / inf" in reasons[line("divides")]
    assert "gaussian values" in found.passes


def test_the_step_at_which_the_float64_run_parts():
    found = explained(kernels.row_sum("narrow"), ROW_SUM, sizes={"B": 4, "H": 500})
    first = found.traced.causes.suspects[0]
    assert first.line.line == line("narrow") and found.shrunk.verdict.cause == "precision"
    assert any("parts from the float64 run: its float16 cast" in each for each in first.reasons)


@pytest.mark.parametrize(
    ("bug", "comment", "reason"),
    [
        ("unmasked", "unmasked", "it has no mask"),
        ("strides", "swapped", "by row_stride"),
        ("skipped", "skips a row", "1 != 1 is false"),
        ("grid", "the launch", "on the grid"),
    ],
)
def test_findings_of_the_sanitizer(bug, comment, reason):
    op = DOUBLE.narrowed({"B": [3], "H": [20]}, ())
    assert reason in suspects(explained(kernels.double(bug), op, sizes={"B": 3, "H": 20}))[line(comment)]


def test_both_accesses_of_a_race():
    found = explained(kernels.racy_double, DOUBLE, sizes={"B": 4, "H": 10})
    assert [(each.what, each.who, each.line.line) for each in found.traced.causes.events] == [
        ("loads scratch[0]", "program (1, 0, 0)", line("the reader")),
        ("stores scratch[0]", "program (0, 0, 0)", line("the writer")),
    ]
    assert {line("the reader"), line("the writer")} <= suspects(found).keys()


def test_a_gradient_is_followed_from_torch_into_the_kernel():
    found = explained(kernels.Gain, GAIN, grad=True, sizes={"B": 4, "H": 10})
    (event,) = found.traced.causes.events
    assert (event.kernel, event.line.line) == ("torch's sum", line("sums the parts"))
    assert event.what.startswith("stored grad of w[")
    assert "0 > 0 is false" in suspects(found)[line("leaves out the first row")]


def test_of_a_large_grid_only_the_program_in_question_is_followed():
    op = DOUBLE.narrowed({"B": [150], "H": [40]}, ())
    found = explained(kernels.double("tail"), op, sizes={"B": 150, "H": 40})
    causes, (row, _) = found.traced.causes, found.shrunk.verdict.worst.index
    assert (causes.events[0].who, causes.unknown) == (f"program ({row}, 1, 0)", [])
    assert causes.events[0].line.line == line("the second tile's store")
    assert line("the mask") in [each.line.line for each in causes.chain]
    assert list(causes.tile) == [1, 16]


def test_a_launch_that_is_too_large_to_follow_says_so(monkeypatch):
    monkeypatch.setattr(tracing, "_ROOM", 20_000)
    op = ROW_SUM.narrowed({"B": [1], "H": [500]}, ())
    causes = explained(kernels.row_sum("short"), op, sizes={"B": 1, "H": 500}).traced.causes
    assert "the chain stops in summed" in causes.unknown[0]
    assert not [reason for each in causes.suspects for reason in each.reasons if "never reaches" in reason]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_campaign_names_the_one_store_among_several(dtype):
    _, result = failure(kernels.double("tail"), DOUBLE, sizes={"B": 3, "H": 40}, dtype=dtype)
    place = "kernels.py:{}".format(line("the second tile's store"))
    assert result.verdict.details["stored_at"] == [place] and f"stored at {place}" in str(result)


def reasons_of(found):
    return " ".join(reason for each in found.traced.causes.suspects for reason in each.reasons)


def test_a_mask_that_lets_the_future_through():
    found = suspects(explained(kernels.causal("sees_next"), kernels.CAUSAL, sizes={"B": 3, "H": 9}))
    assert re.search(r"let through: (\d) <= \1 is true", found[line("the causal mask")])
    assert "lets through a value made from x[" in found[line("hides the future")]


def test_an_element_with_a_weight_of_zero_is_not_accused():
    op = kernels.CAUSAL.narrowed({"B": [1], "H": [3]}, ())
    found = explained(kernels.causal("halved"), op, sizes={"B": 1, "H": 3}, inputs={"x": [[-9.0, -8.0, 1.0]]})
    assert found.shrunk.verdict.worst.index != (0, 2)
    assert line("halves") in suspects(found) and "not depend" not in reasons_of(found)


@pytest.mark.parametrize(
    ("bug", "comment", "reason"),
    [
        ("overwrites", "the total", "an earlier trip loads it"),
        ("unfilled", "allocates", "and does not fill it"),
        ("kept", "adds up", "as it was before this call"),
    ],
)
def test_a_sum_that_starts_from_the_wrong_value(bug, comment, reason):
    found = suspects(explained(kernels.atomic_sum(bug), ROW_SUM, sizes={"B": 3, "H": 40}, history="primed"))
    assert next(iter(found)) == line(comment) and reason in found[line(comment)]


@pytest.mark.parametrize(
    ("detour", "is_followed"),
    [
        (lambda y: y.cpu().cuda(), False),
        (lambda y: y.to_sparse().to_dense(), False),
        (lambda y: torch.complex(y, y).real + 0, False),
        (lambda y: y.view(torch.bits8).clone().view(y.dtype) + 0, False),
        (lambda y: torch.eye(len(y), device="cuda") @ y, True),
    ],
    ids=["host", "sparse", "complex", "bits", "product"],
)
def test_nothing_is_claimed_of_elements_that_torch_takes_out_of_sight(detour, is_followed):
    found = explained(lambda x: detour(kernels.causal("halved")(x)), kernels.CAUSAL, sizes={"B": 3, "H": 9})
    assert found.shrunk.kind == "mismatch" and "depend" not in reasons_of(found)
    assert (not found.traced.causes.unknown) == is_followed


def test_the_traced_call_comes_after_the_earlier_calls_too():
    kept = weakref.WeakKeyDictionary()

    def kernel(x):
        return kernels.atomic_sum("")(kept.setdefault(x.untyped_storage(), x.clone()))

    found = explained(kernel, ROW_SUM, sizes={"B": 3, "H": 40}, history="primed")
    assert found.passes[0] == "no earlier calls" and not found.traced.causes.unknown
    assert "as it was before this call" in found.traced.causes.suspects[0].reasons[0]


def test_a_traced_call_that_comes_out_right_says_so():
    def kernel(x):
        with gpuemu.emulate() as session:
            return x * (2 if session.trace and session.trace.room else 3)

    (doubt,) = explained(kernel, DOUBLE, sizes={"B": 3, "H": 3}).traced.causes.unknown
    assert "came out right in the call that was traced" in doubt
