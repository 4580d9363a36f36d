import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuemu
from gpuemu_core.fuzz.guidance.fitting import fit
from gpuemu_core.fuzz.guidance.steered import steered
from gpuemu_core.fuzz.guidance.variables import holds, parsed, variables
from gpuemu_core.inputs.plans import case_seed
from gpuemu_core.model.steps import Steering

HEADS = gpuemu.Op(
    "q[..., Hq, D], k[..., Hkv, D] -> [..., Hq, D]",
    lambda q, k: q,
    dims={"Hq": range(1, 65), "Hkv": range(1, 65), "D": range(8, 4097, 8)},
    constraints=["Hq % Hkv == 0"],
)


def steer(op, index, *goals, **more):
    dealt = gpuemu.Case.from_seed(op, case_seed(op, 0, index))
    return steered(dealt, Steering("", goals, dtypes=op.dtypes, ranks=op.ranks, **more), index)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(1, 64), st.integers(1, 8), st.integers(2, 40))
def test_a_steered_case_meets_its_goals_and_the_ops_constraints(index, eighths, group, rows):
    goals = (f"D == {8 * eighths}", f"Hq // Hkv == {group}", f"_rows % {rows} == 1")
    case = steer(HEADS, index, *goals)
    assert all(holds(goal, variables(case.sizes, {}, case.dtype, "contiguous")) for goal in goals)
    assert case.sizes["Hq"] % case.sizes["Hkv"] == 0 and case.seed < 2**62
    assert case.inputs["q"].tobytes() == gpuemu.Case(HEADS, **case.recipe()).inputs["q"].tobytes()


@pytest.mark.parametrize(
    "goal", ["D == 2881", "Hq % Hkv == 1", "_rows * Hq * D > 2147483647", "unknown == 3"]
)
def test_what_the_op_or_the_limits_forbid_is_no_case(goal):
    assert steer(HEADS, 0, goal, may_be_large=True) is None


def test_only_some_cases_may_be_large():
    goal = "_rows * Hq * D > 1048576"
    assert steer(HEADS, 0, goal) is None
    assert 2**20 < np.prod(steer(HEADS, 0, goal, may_be_large=True).shapes["q"]) < 2**22


@pytest.mark.parametrize(
    "formula",
    [
        "N",
        "M * N",
        "2 * N + 1",
        "pow2(N)",
        "min(pow2(N), 1024)",
        "cdiv(N, 96)",
        "N % 32",
        "N // M",
        "cdiv(M, 16) * cdiv(N, 64)",
    ],
)
def test_a_number_in_the_code_is_fitted_to_the_case(formula):
    rng = np.random.default_rng(0)
    tables = [
        variables({"M": rng.integers(1, 99, 30), "N": rng.integers(1, 5000, 30)}, {}, "float32", "contiguous")
        for _ in range(2)
    ]
    seen, unseen = ({name: np.broadcast_to(value, 30) for name, value in table.items()} for table in tables)
    fitted = fit(parsed(formula)(seen), seen, ["N", "M"], [96])
    inside = unseen["N"] >= seen["N"].min()
    assert np.array_equal(parsed(fitted)(unseen)[inside], parsed(formula)(unseen)[inside])
    assert fit(rng.integers(0, 999, 30), seen, ["N", "M"], []) is None


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.floats(1e-3, 1e6), st.floats(-1e6, 1e6), st.sampled_from(["float32", "float16", "bfloat16"]))
def test_scaled_and_planted_values_stay_finite_and_in_their_domain(spread, planted, dtype):
    op = gpuemu.Op("x[B, H], y[B, H] -> [B, H]", np.add, domains={"x": (0.5, 70.0)})
    both = {"spread": dict.fromkeys("xy", spread), "planted": {name: [planted] for name in "xy"}}
    x, y = gpuemu.Case(op, sizes={"B": 9, "H": 9}, dtype=dtype, **both).inputs.values()
    assert x.min() >= 0.5 and x.max() <= 70 and np.isfinite(y.astype(np.float64)).all()
