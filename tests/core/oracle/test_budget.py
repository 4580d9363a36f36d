"""Each part of the budget, by a correct result that needs it and a wrong one that it must not hide."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuemu
from gpuemu_core.adapters import adapter_for
from gpuemu_core.model.calling import name_inputs
from gpuemu_core.model.observation import DeviceRecord, Narrowing, Observation
from gpuemu_core.model.values import ADVERSARIAL
from gpuemu_core.ops import resolve_op
from gpuemu_core.oracle.judge import judge
from gpuemu_core.oracle.precision import working_precision
from gpuemu_core.oracle.references import forward_problem

BFLOAT16 = ml_dtypes.bfloat16
NUMPY = adapter_for("numpy")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def judged(op, inputs, outputs, **observed):
    op = resolve_op(op)
    device = DeviceRecord(observed.pop("launches", ()), observed.pop("narrowings", None))
    return judge(op, name_inputs(op, inputs), Observation(outputs, device=device, **observed), NUMPY)


def gelu_by_tanh(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def layernorm(x, one_pass=False):
    mean = x.mean(-1, keepdims=True)
    variance = (x * x).mean(-1, keepdims=True) - mean * mean if one_pass else x.var(-1, keepdims=True)
    return (x - mean) / np.sqrt(np.maximum(variance, 0) + 1e-5)


def softmax_by_logsumexp(x):
    top = x.max(-1, keepdims=True)
    return np.exp(x - (top + np.log(np.exp(x - top).sum(-1, keepdims=True))))


CORRECT = {
    "gelu_tanh": gelu_by_tanh,
    "elu": lambda x: np.where(x > 0, x, np.exp(x) - 1),
    "tanh": lambda x: 2 / (1 + np.exp(-2 * x)) - 1,
    "layernorm": layernorm,
    "softmax": softmax_by_logsumexp,
    "sum": lambda x: np.cumsum(x, -1)[:, -1],
}


@settings(max_examples=150)
@given(
    st.sampled_from(sorted(CORRECT)),
    st.sampled_from(ADVERSARIAL),
    st.sampled_from(["float32", "float16", "bfloat16"]),
    st.sampled_from([1, 2, 3, 33, 1000]),
    st.integers(0, 2**32),
)
def test_other_formulas_in_float32_never_fail(name, family, dtype, width, seed):
    x = gpuemu.Case(name, sizes={"...": [5], "H": width}, dtype=dtype, values=family, seed=seed).inputs["x"]
    with np.errstate(all="ignore"):
        y = CORRECT[name](x.astype(np.float32)).astype(x.dtype)
    assert gpuemu.check(name, x, y, precision="float32").status != "fail"


def test_a_one_pass_variance_is_not_hidden_by_the_far_probe():
    x = (300 + normal(8, 100)).astype(np.float32)
    assert gpuemu.check("layernorm", x, layernorm(x)).ok
    assert gpuemu.check("layernorm", x, layernorm(x, one_pass=True)).kind == "mismatch"


def test_an_elementwise_op_gets_no_room_for_sums_or_for_tf32():
    x = normal(1, 60000).astype(np.float32)
    assert judged("gelu", x, [gelu_by_tanh(x)], framework_precision="tf32").kind == "mismatch"


@pytest.mark.parametrize(
    ("reference", "elementwise"),
    [(np.tanh, True), (np.cumsum, False), (lambda x: x - x.mean(), False), (lambda x: x[::-1], False)],
)
def test_which_references_are_elementwise(reference, elementwise):
    op = gpuemu.Op("x[N] -> [N]", lambda x: reference(x))
    assert forward_problem(op, {"x": normal(100)}, NUMPY).is_elementwise == elementwise


def test_a_cancellation_is_allowed_for_in_proportion_to_its_factor():
    op = gpuemu.Op("x[N], w[N] -> [N]", lambda x, w: np.expm1(x) * w)
    x, w = (1e-4 * normal(500)).astype(np.float32), np.full(500, 3e4, np.float32)
    assert gpuemu.check(op, (x, w), (np.exp(x) - 1) * w).ok


def test_floats_computed_from_integers_alone_get_a_budget():
    op = gpuemu.Op("at[N]: int32 -> [N]: float32", lambda at: np.sin(at * 0.37))
    at = np.arange(5000, dtype=np.int32)
    assert gpuemu.check(op, at, np.sin(at.astype(np.float32) * np.float32(0.37))).ok
    assert not gpuemu.check(op, at, np.sin(at.astype(np.float32) * np.float32(0.3701))).ok


def test_the_short_cut_does_not_convict_at_a_jump():
    op = gpuemu.Op("x[N] -> [N]", lambda x: np.floor(x / 0.1))
    x = (np.arange(1, 2000) * 0.1).astype(np.float32)
    assert gpuemu.check(op, x, np.floor(x * np.float32(10))).ok


def test_the_replay_shows_logic_that_rounding_hides():
    x = normal(4, 200).astype(BFLOAT16)
    wide = gelu_by_tanh(x.astype(np.float64))
    assert judged("gelu", x, [wide.astype(BFLOAT16)]).ok
    verdict = judged("gelu", x, [wide.astype(BFLOAT16)], narrowings=(), replay=Observation([wide]))
    assert (verdict.kind, verdict.cause) == ("mismatch", "logic")


def test_what_only_the_real_run_gets_wrong_is_precision_and_names_its_line():
    x = np.full((2, 1000), 0.7, BFLOAT16)
    steps = [Narrowing("accumulator", "bfloat16", "sum.py", 12)]
    replay = Observation([x.astype(np.float64).sum(-1)])
    verdict = judged("sum", x, [np.cumsum(x, -1)[:, -1]], narrowings=steps, replay=replay)
    assert verdict.cause == "precision"
    assert verdict.details["narrow_steps"] == ["bfloat16 accumulator at sum.py:12"]


def test_a_gradient_without_a_replay_is_not_held_to_the_replays_budget():
    gate, up, dy = (normal(3, 50, seed=seed).astype(BFLOAT16) for seed in range(3))
    op, wide = resolve_op("swiglu"), [each.astype(np.float64) for each in (gate, up)]
    y, exact = op.reference(*wide), op.builtin.vjp((dy.astype(np.float64),), *wide)

    def verdict(of_gate):
        rounded = {name: values.astype(BFLOAT16) for name, values in exact.items()}
        replay = Observation([y], gradients={"gate": of_gate, "up": None})
        seen = {"upstream": [dy], "gradients": rounded, "narrowings": (), "replay": replay}
        return judged(op, (gate, up), [y.astype(BFLOAT16)], **seen)

    assert verdict(exact["gate"]).ok
    assert verdict(exact["gate"] * 1.003).cause == "logic"


def test_a_gradient_is_unjudged_only_where_it_magnifies_rounding():
    def verdict(mean):
        x, dy = (mean + normal(4, 50)).astype(np.float32), normal(4, 50, seed=1).astype(np.float32)
        wide = x.astype(np.float64)
        dx = resolve_op("layernorm").builtin.vjp((dy.astype(np.float64),), wide, None, None, eps=1e-5)["x"]
        off = {"x": (dx * 1.05).astype(np.float32)}
        return judged("layernorm", x, [layernorm(wide).astype(np.float32)], upstream=[dy], gradients=off)

    assert verdict(0).kind == "gradient"
    assert "too sensitive" in verdict(2000).message


def test_only_an_accumulator_that_grows_costs_other_steps_their_allowance():
    def unit(*more):
        steps = [Narrowing("intermediate", "float16"), *more]
        return working_precision(["float16"], ["float16"], narrowings=steps).unit

    assert unit(Narrowing("accumulator", "float16")) < unit() == 2**-11
    assert unit(Narrowing("accumulator", "float16", tree=True)) == unit()


def test_a_softmax_row_with_an_infinite_logit_is_not_judged():
    x = normal(3, 20).astype(np.float32)
    x[1, 4] = np.inf
    with np.errstate(invalid="ignore"):
        verdict = gpuemu.check("softmax", x, softmax_by_logsumexp(x))
    assert verdict.ok and verdict.judged == 40


@pytest.mark.parametrize("cap", [30, 50])
def test_a_soft_cap_may_take_its_tanh_from_a_sigmoid(cap):
    op = gpuemu.Op("x[N] -> [N]", lambda x: cap * np.tanh(x / cap))
    x = normal(4096).astype(np.float32)
    capped = cap * (2 / (1 + np.exp(-2 * x / cap)) - 1)
    assert gpuemu.check(op, x, capped).ok
    assert gpuemu.check(op, x, capped + np.float32(1e-4)).kind == "mismatch"


def test_a_random_reference_passes_nothing():
    rng = np.random.default_rng(0)
    op = gpuemu.Op("x[N] -> [N]", lambda x: x + 0.1 * rng.uniform(size=x.shape))
    x = normal(16).astype(np.float32)
    verdict = gpuemu.check(op, x, x + np.float32(0.05))
    assert (verdict.status, verdict.message) == (
        "inconclusive",
        "the reference gives other results on a second call",
    )


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def test_a_loss_may_cancel_at_the_level_of_its_logits():
    op = gpuemu.Op("x[B, V] -> [B]", lambda x: -(np.exp(log_softmax(x)) * log_softmax(x)).sum(-1))
    x = normal(64, 8).astype(np.float32)
    x[:32, 0] = 300
    entropy = op.reference(x.astype(np.float64)).astype(np.float32)
    assert gpuemu.check(op, x, entropy + np.spacing(np.float32(300))).ok
    assert gpuemu.check(op, x, entropy + np.float32(1e-3)).kind == "mismatch"


def test_a_function_that_is_zero_everywhere_may_leave_a_residue():
    op = gpuemu.Op("x[B, V] -> [B, V]", lambda x: np.exp(log_softmax(x)) * log_softmax(x))
    x = normal(8, 1).astype(np.float32)
    assert gpuemu.check(op, x, np.full_like(x, 7e-8)).status == "inconclusive"
    assert gpuemu.check(op, x, np.full_like(x, 1e-3)).kind == "mismatch"


def test_half_steps_before_a_float32_result_are_allowed_if_the_reference_takes_them():
    x, y = (normal(64, 50, seed=seed).astype(BFLOAT16) for seed in (0, 1))
    rounded = (x * y).astype(np.float32).sum(-1)
    signature = "x[B, H], y[B, H] -> [B]: float32"
    assert gpuemu.check(
        gpuemu.Op(signature, lambda x, y: (x * y).astype(np.float32).sum(-1)), (x, y), rounded
    ).ok
    wide = gpuemu.Op(signature, lambda x, y: (x.astype(np.float32) * y.astype(np.float32)).sum(-1))
    assert gpuemu.check(wide, (x, y), rounded).kind == "mismatch"


def test_integers_that_pass_through_floats_may_round():
    i = np.random.default_rng(0).integers(0, 2**30, 300).astype(np.int32)
    by_reciprocal = (i.astype(np.float32) * np.float32(1 / 7)).astype(np.int32)
    assert gpuemu.check(
        gpuemu.Op("i[N]: int32 -> [N]: int32", lambda i: (i / 7).astype(np.int32)), i, by_reciprocal
    ).ok
    assert (
        gpuemu.check(gpuemu.Op("i[N]: int32 -> [N]: int32", lambda i: i // 7), i, by_reciprocal).kind
        == "mismatch"
    )


def test_float16_steps_may_underflow_where_the_result_is_subnormal():
    x = normal(2, 40000).astype(np.float16)
    exact = np.exp(log_softmax(x.astype(np.float64)))
    flushed = np.where(exact < 2.0**-14, 0, exact).astype(np.float16)
    assert gpuemu.check("softmax", x, flushed).status == "inconclusive"
    assert gpuemu.check("softmax", x, flushed, precision="float32").kind == "mismatch"
    assert gpuemu.check("softmax", x, (1.5 * exact).astype(np.float16)).kind == "mismatch"


def test_log_softmax_may_subtract_a_rounded_logsumexp():
    x = normal(64, 96).astype(np.float16)
    x[:, 0] = 17
    x[:, 1] = np.linspace(10, 13, 64)
    total = np.log(np.exp(x.astype(np.float64)).sum(-1, keepdims=True)).astype(np.float16)
    assert gpuemu.check("log_softmax", x, x - total).ok


def test_a_float32_weight_does_not_make_half_steps_a_fault():
    x, w = normal(8, 64).astype(BFLOAT16), normal(64, seed=1).astype(np.float32)
    wide = x.astype(np.float32)
    normalised = wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + np.float32(1e-6))
    assert gpuemu.check("rmsnorm", (x, w), w * normalised.astype(BFLOAT16)).ok
    assert gpuemu.check("rmsnorm", (wide, w), w * normalised.astype(BFLOAT16)).kind == "mismatch"


def test_float16_steps_may_give_nan_where_the_result_overflows():
    op = gpuemu.Op("x[N] -> [N]", lambda x: x * x * x)
    for top, status in [(300, "inconclusive"), (30, "fail")]:
        x = np.linspace(1, top, 64).astype(np.float16)
        spoilt = np.where(x > 20, np.nan, x.astype(np.float32) ** 3).astype(np.float16)
        assert gpuemu.check(op, x, spoilt).status == status
        assert gpuemu.check(op, x, spoilt, precision="float32").status == "fail"


def test_a_reference_that_overflows_float64_does_not_fail_a_stable_kernel():
    x = np.array([-3, 0, 2, 1000], np.float32)
    softplus = gpuemu.Op("x[N] -> [N]", lambda x: np.log(1 + np.exp(x)))
    verdict = gpuemu.check(softplus, x, np.logaddexp(x, 0))
    assert (verdict.ok, verdict.judged) == (True, 3)
    masked = gpuemu.Op("x[N] -> [N]", lambda x: np.where(x < 0, -np.inf, x))
    assert gpuemu.check(masked, x, x).kind == "mismatch"


def test_float32_steps_may_give_nan_where_the_result_overflows():
    op = gpuemu.Op("x[N] -> [N]", np.cumprod)
    for factor, status in [(10, "inconclusive"), (2, "fail")]:
        x = np.full(64, factor, np.float32)
        spoilt = np.where(np.arange(64) > 30, np.nan, np.cumprod(x.astype(np.float64))).astype(np.float32)
        assert gpuemu.check(op, x, spoilt).status == status
