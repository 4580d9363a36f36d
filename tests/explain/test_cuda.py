"""What `explain` says of CUDA kernels that give wrong values."""

import re
from pathlib import Path

import pytest
from torch.utils import cpp_extension

import gpuemu
from tests.explain import support
from tests.explain.kernels import DOUBLE, ROW_MAX, ROW_SUM, SOFTMAX
from tests.explain.support import suspects

SOURCE = Path(__file__).with_name("bugs.cu")


def line(comment):
    return support.line_with(SOURCE, comment)


@pytest.fixture(scope="module")
def explained():
    with gpuemu.emulate():
        extension = cpp_extension.load("explained", [str(SOURCE)])

    def explain(bug, op, **recipe):
        def kernel(x):
            y = x.new_empty(x.shape if op in (DOUBLE, SOFTMAX) else x.shape[:1])
            extension.launch(bug, x.contiguous(), y)
            return y

        return support.explained(kernel, op, sizes={"B": 4, "H": 71}, **recipe)

    return explain


def test_a_shuffle_that_leaves_half_a_warp_out(explained):
    found = explained("shuffle", ROW_SUM)
    assert found.shrunk.sizes["H"] == 17 and found.passes == ["H=16 in place of 17"]
    (event,) = found.traced.causes.events
    (row,) = found.shrunk.verdict.worst.index
    assert (event.line.line, event.who) == (line("the sum's store"), f"block ({row}, 0, 0) thread (0, 0, 0)")
    reasons = suspects(found)
    assert list(reasons)[:2] == [line("the shuffle"), line("the steps")]
    assert re.search(
        rf"x\[{row}, 16\] never reaches.*thread \(16, 0, 0\) loads it", reasons[line("the shuffle")]
    )


@pytest.mark.parametrize(
    ("bug", "op", "values", "comment", "reason"),
    [
        ("tail", ROW_SUM, "gaussian", "the bound", "goes into the condition"),
        ("stride", ROW_SUM, "gaussian", "the row", "into the address"),
        ("tree", ROW_SUM, "gaussian", "stops early", "is the loop around the exchange"),
        ("narrow", ROW_SUM, "gaussian", "narrow", "rounds 3 values to float16"),
        ("start", ROW_MAX, "negative", "starts at zero", "the constant 0 enters the max"),
        ("pairs", DOUBLE, "gaussian", "whole pairs", "3 < 3 is false"),
        ("unchecked", DOUBLE, "gaussian", "always true", "is the `if` around that"),
        ("axis", DOUBLE, "gaussian", "the wrong axis", "takes threadIdx.y = 0 into"),
        ("overflow", SOFTMAX, "large_mean", "divides", "first NaN: inf / inf"),
    ],
)
def test_the_line_at_fault_is_a_suspect(explained, bug, op, values, comment, reason):
    reasons = suspects(explained(bug, op, values=values))
    assert reason in reasons[line(comment)]
    # An unrolled loop has tests that its source lacks.
    assert not re.search("[!=]= ", " ".join(reasons.values()))
