"""Unmodified kernels from PyPI. benchmarks/third_party.py runs the rest."""

import dataclasses

import pytest

from benchmarks.third_party import measure
from benchmarks.third_party_cases import CASES

BY_NAME = {(case.library, case.name): case for case in CASES}
QUICK = [
    ("Liger-Kernel", "rms_norm", "bfloat16"),
    ("Liger-Kernel", "layer_norm", "float32"),
    ("Liger-Kernel", "geglu", "float32"),
    ("Liger-Kernel", "rope", "bfloat16"),
    ("Liger-Kernel", "fused_linear_cross_entropy", "bfloat16"),
    ("fla-core", "chunk_simple_gla", "bfloat16"),
    ("fla-core", "fused_recurrent_hgrn", "float32"),
]


@pytest.mark.parametrize(("library", "name", "dtype"), QUICK)
def test_forward_and_backward_match_float64(library, name, dtype):
    outcome = measure(BY_NAME[library, name], dtype)
    assert outcome.passed, outcome.text


def test_a_wrong_gradient_would_be_noticed():
    case = BY_NAME["Liger-Kernel", "geglu"]
    skewed = dataclasses.replace(case, reference=lambda a, b: case.reference(a, b) + (b - b.detach()) / 100)
    assert "WRONG" in measure(skewed, "float32").text
