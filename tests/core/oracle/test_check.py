import ml_dtypes
import numpy as np
import pytest

import gpuemu

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(6, 100)).astype(np.float32)
DOUBLE = gpuemu.Op("x[B, H] -> [B, H]", lambda x: 2 * x)


def softmax(x):
    wide = x.astype(np.float32)
    with np.errstate(all="ignore"):
        weights = np.exp(wide - wide.max(-1, keepdims=True))
        return (weights / weights.sum(-1, keepdims=True)).astype(x.dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_right_passes_and_one_wrong_element_is_named(dtype):
    x = X.astype(dtype)
    y = softmax(x)
    assert gpuemu.check("softmax", inputs=(x,), output=y).ok
    at = np.unravel_index(np.argmax(y), y.shape)
    y[at] *= 1.5
    verdict = gpuemu.check("softmax", inputs=(x,), output=y)
    assert (verdict.status, verdict.kind, verdict.wrong, verdict.worst.index) == ("fail", "mismatch", 1, at)
    assert not verdict


def test_shape_dtype_and_nan_have_their_own_kinds():
    assert gpuemu.check(DOUBLE, X, 2 * X[:, :-1]).kind == "shape"
    assert gpuemu.check(DOUBLE, X, (2 * X).astype(np.float64)).kind == "dtype"
    assert gpuemu.check(DOUBLE, X, None).kind == "shape"
    assert gpuemu.check(DOUBLE, X, np.where(X > 2, np.nan, 2 * X)).kind == "non_finite"
    assert gpuemu.check(DOUBLE, X, np.where(X > 2, np.inf, 2 * X)).kind == "non_finite"


def test_overflow_is_legitimate_only_where_the_reference_overflows():
    x = np.array([[60000, 1, -40000]], np.float16)
    assert gpuemu.check(DOUBLE, x, np.array([[np.inf, 2, -np.inf]], np.float16)).ok
    assert not gpuemu.check(DOUBLE, x, np.array([[np.inf, 2, np.inf]], np.float16)).ok


def test_rows_beside_a_nan_are_still_judged():
    x = X.copy()
    x[0, 3] = np.nan
    y = softmax(x)
    assert gpuemu.check("softmax", x, y).judged == 500
    assert gpuemu.check("softmax", x, np.nan_to_num(y)).warnings
    y[1] = np.nan
    assert gpuemu.check("softmax", x, y).kind == "non_finite"


def test_masked_logits_are_judged():
    x = np.where(X > 0, -np.inf, X)
    assert gpuemu.check("softmax", x, softmax(x)).judged == x.size
    assert gpuemu.check("softmax", x, softmax(np.where(X > 0, 0, X))).kind == "mismatch"


@pytest.mark.parametrize(
    ("op", "x"), [("softmax", np.full((2, 3), np.nan)), ("relu", -np.abs(X)), ("relu", np.zeros((0, 4)))]
)
def test_nothing_checked_is_not_a_pass(op, x):
    x = x.astype(np.float32)
    verdict = gpuemu.check(op, x, np.zeros_like(x))
    assert verdict.status == "inconclusive" and not verdict.ok


def test_integers_compare_exactly_even_past_float64():
    op = gpuemu.Op("x[N]: int64 -> [N]: int64", lambda x: x + 1)
    x = np.array([2**60, 5])
    assert gpuemu.check(op, x, x + 1).ok
    assert gpuemu.check(op, x, x + np.array([2, 1])).wrong == 1


def test_an_integer_on_a_rounding_boundary_may_fall_either_way():
    op = gpuemu.Op("x[N] -> [N]: int8", lambda x: np.floor(x / 0.1).astype(np.int8))
    x = (np.arange(1, 100) * 0.1).astype(np.float32)
    in_float32 = np.floor(x / np.float32(0.1)).astype(np.int8)
    assert not np.array_equal(in_float32, op.reference(x.astype(np.float64)))
    assert gpuemu.check(op, x, in_float32).ok
    assert not gpuemu.check(op, x, in_float32 + 2).ok


def test_explicit_tolerances_replace_the_budget():
    off = 2 * X + np.float32(0.01)
    assert not gpuemu.check(DOUBLE, X, off).ok
    assert gpuemu.check(DOUBLE, X, off, atol=0.02).ok
    assert not gpuemu.check(DOUBLE, X, off, atol={"fp32": 0.005}, rtol=1e-6).ok


def test_a_declared_precision_catches_a_truncating_cast():
    op = gpuemu.Op("x[B, H] -> [B, H]", lambda x: x * 1.2345)
    x = X.astype(ml_dtypes.bfloat16)
    exact = x.astype(np.float32) * np.float32(1.2345)
    truncated = (exact.view(np.uint32) & 0xFFFF0000).view(np.float32).astype(x.dtype)
    assert gpuemu.check(op, x, exact.astype(x.dtype), precision="float32").ok
    assert gpuemu.check(op, x, truncated, precision="float32").kind == "mismatch"


def test_layernorm_over_one_element_may_cancel():
    x, w, b = np.full((4, 1), 3.3, np.float32), np.ones(1, np.float32), np.ones(1, np.float32)
    one_ulp_through_rstd = np.spacing(x) * np.float32(1e-5**-0.5)
    assert gpuemu.check("layernorm", (x, w, b), b + one_ulp_through_rstd).ok


def test_a_serial_sum_of_65536_constants_passes():
    x = np.full((1, 65536), 0.7, np.float32)
    assert gpuemu.check("sum", x, np.cumsum(x, axis=-1, dtype=np.float32)[:, -1]).ok


def test_a_numpy_reference_that_narrows_still_runs_in_float64():
    seen = []

    def reference(x):
        seen.append(np.sum(x.astype(np.float32), axis=-1, dtype=np.float16).dtype)
        return x

    assert gpuemu.check(gpuemu.Op("x[B, H] -> [B, H]", reference), X, X).ok
    assert set(seen) == {np.dtype(np.float64)}


def test_a_reference_cannot_harm_the_inputs():
    def doubling(x):
        x *= 2
        return x

    x = X.astype(np.float64)
    assert gpuemu.check(gpuemu.Op("x[B, H] -> [B, H]", doubling), x, 2 * x * (1 + 1e-15)).ok


@pytest.mark.parametrize("reference", [lambda x: 1 / 0, lambda x: x[0], lambda x: None, lambda x: "text"])
def test_a_broken_reference_is_blamed_not_the_kernel(reference):
    with pytest.raises(gpuemu.UsageError, match=r"reference of op .* not the kernel"):
        gpuemu.check(gpuemu.Op("x[B, H] -> [B, H]", reference), X, X)


def test_inputs_that_do_not_fit_are_bad_input():
    with pytest.raises(gpuemu.UsageError, match=r"w has shape \[7\], but H is 100"):
        gpuemu.check("rmsnorm", (X, np.ones(7, np.float32)), X)


def test_an_invariant_over_an_empty_output_is_not_a_pass():
    op = gpuemu.Op("x[B, H] -> [B, H]", invariants=[lambda inputs, y: y > 0])
    assert gpuemu.check(op, X[:0], X[:0]).status == "inconclusive"


def test_invariants():
    def op(reference, **invariants):
        return gpuemu.Op("x[B, H] -> [B, H]", reference, invariants=invariants)

    positive = {"positive": lambda inputs, y: y > 0}
    assert gpuemu.check(op(np.abs, **positive), X, np.abs(X)).ok
    assert gpuemu.check(op(lambda x: x, **positive), X, X).kind == "invariant"
    assert gpuemu.check(op(None, **positive), X, np.abs(X)).ok
    assert gpuemu.check(op(None, silent=lambda inputs, y: None), X, X).status == "inconclusive"
