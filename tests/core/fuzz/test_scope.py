import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuemu
from gpuemu_core.model.options import Options, parse_dims

PICKY = """
import numpy as np

def relu(x):
    assert x.dtype != "bfloat16", "no bfloat16"
    assert x.shape[-1] % 2 == 0, "odd"
    return np.maximum(x, x.dtype.type(0))

def tiled(x):
    return np.maximum(x.reshape(len(x), -1, 8), x.dtype.type(0)).reshape(x.shape)
"""


@pytest.fixture
def fuzz(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "picky.py").write_text(PICKY)
    return lambda name, *more: cli("fuzz", f"picky.py:{name}", "--op", "relu", "-n", 30, *more)


def test_a_pass_says_what_was_judged_and_what_was_refused(fuzz):
    status, text, _ = fuzz("relu")
    assert (
        status == 0
        and "Judged: float16, float32; rank 1, 2, 3, 4;" in text
        and "Refused: bfloat16; H: 1, odd" in text
    )
    scope = json.loads(fuzz("relu", "--json")[1])["scope"]
    assert scope["judged"]["dtypes"] == ["float16", "float32"] and scope["judged"]["ranks"] == [1, 2, 3, 4]
    assert "powers of two" in scope["judged"]["sizes"]["H"] and "odd" not in scope["judged"]["sizes"]["H"]
    assert scope["refused"]["dtypes"] == ["bfloat16"] and scope["missing"] == []


@pytest.mark.parametrize(
    ("flags", "missing"),
    [
        (["--dtype", "fp32,bf16"], "bfloat16 was never judged"),
        (["--dim", "H=64,65"], "H=65 was never judged"),
    ],
)
def test_what_was_asked_for_and_never_judged_is_no_pass(fuzz, flags, missing):
    status, text, _ = fuzz("relu", *flags)
    assert status == 3 and f"NOT A PASS: {missing}" in text


def test_narrowing_the_op_turns_a_crash_into_a_pass(fuzz, cli):
    assert fuzz("tiled")[0] == 1
    assert fuzz("tiled", "--constraint", "H % 8 == 0")[0] == 0
    assert fuzz("tiled", "--dim", "H=16..4096:8")[0] == 0
    status, out, _ = fuzz("tiled", "--dim", "H=64,100", "--json")
    failures = json.loads(out)["failures"]
    assert status == 1 and {failure["sizes"]["H"] for failure in failures} == {100}
    status, text, _ = cli("reproduce", failures[0]["seed"])
    assert status == 1 and ",100]" in text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--dim", "W=4"], "dimension 'W'"),
        (["--dim", "H=big"], "cannot read the sizes"),
        (["--dim", "H=9..3"], "is empty"),
        (["--dim", "H=8", "--dim", "H=16"], "given twice"),
        (["--dim", "H=7", "--constraint", "H % 2 == 0"], "H % 2 == 0"),
        (["--constraint", "__import__('os')"], "__import__"),
    ],
)
def test_a_bad_narrowing_names_its_cause(fuzz, flags, cause):
    status, _, error = fuzz("relu", *flags)
    assert status == 2 and cause in error


sizes = st.integers(1, 10**6)


@given(
    st.lists(sizes, min_size=1, max_size=5)
    | st.builds(lambda a, n, s: range(a, a + n, s), sizes, sizes, sizes)
)
def test_sizes_survive_being_stored(allowed):
    stored = Options.parse({"dims": {"H": allowed}}).to_json()
    assert list(parse_dims(Options.parse(stored).dims)["H"]) == list(allowed)


def test_a_result_counts_the_rules_that_its_passes_needed():
    def rough(x):
        return np.maximum(x, x.dtype.type(0)) + x.dtype.type(0.01)

    result = gpuemu.fuzz(rough, "relu", iterations=5, dtypes=["float32"], strategy="uniform", atol=0.02)
    assert result.rules == result.to_json()["rules"] == {"given_tolerance": 5}
    assert "Rules needed: given_tolerance (5)" in str(result)


def test_a_listed_size_whose_answer_is_zero_is_covered_by_matching_it():
    op = gpuemu.Op("x[B, H] -> [B, H]", lambda x: x - x[:, :1], dims={"H": [1, 7]}, dtypes=["float32"])
    assert gpuemu.fuzz(lambda x: x - x[:, :1], op, iterations=10).ok
    assert gpuemu.fuzz(lambda x: x - x[:, :1] * (x.shape[1] > 1), op, iterations=10).failed


def test_an_op_cannot_be_changed():
    op = gpuemu.Op("x[N] -> [N]", np.negative, dims={"N": [4, 8]})
    with pytest.raises(AttributeError):
        op.dtypes = ("float16",)
    with pytest.raises(TypeError):
        op.dims["N"] = [16]
    assert list(op.narrowed({"N": 16}).sizes["N"]) == [16] and list(op.sizes["N"]) == [4, 8]
