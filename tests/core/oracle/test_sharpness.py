"""Small leans in float32, float32 results of half inputs, and verdicts that take short cuts."""

import numpy as np
import pytest

import gpuemu
from gpuemu_core.adapters import adapter_for
from gpuemu_core.model.calling import name_inputs
from gpuemu_core.model.observation import DeviceRecord, Narrowing, Observation
from gpuemu_core.ops import resolve_op
from gpuemu_core.oracle.caveats import Caveats
from gpuemu_core.oracle.judge import judge
from gpuemu_core.oracle.references import forward_problem

F32, F16 = np.float32, np.float16
NUMPY = adapter_for("numpy")


def normal(*shape, dtype=F32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def exact(op, *inputs):
    op = resolve_op(op)
    return forward_problem(op, name_inputs(op, inputs), NUMPY).expected[0]


@pytest.mark.parametrize("op", ["silu", "gelu", "tanh", "sigmoid", "softmax", "rmsnorm", "layernorm"])
@pytest.mark.parametrize("factor", [1 + 1e-5, 1 - 1e-5])
def test_a_float32_result_may_not_lean(op, factor):
    x = normal(128, 16)
    assert gpuemu.check(op, x, exact(op, x).astype(F32)).ok
    assert gpuemu.check(op, x, (exact(op, x) * factor).astype(F32)).kind == "mismatch"


def test_a_lean_is_named_and_found_on_part_of_the_domain():
    x = normal(4096)
    verdict = gpuemu.check("silu", x, (exact("silu", x) * (1 + 1e-5 * (x > -0.5))).astype(F32))
    assert verdict.diagnosis[-1] == "as if the result were 1e-05 too large"


@pytest.mark.parametrize("spread", [(0, 1), (2, 0.3), (-1.5, 0.5)])
def test_constants_to_five_decimals_are_no_lean(spread):
    x = F32(spread[0]) + F32(spread[1]) * normal(4096)
    exp = gpuemu.Op("x[N] -> [N]", lambda x: np.exp(x))
    log = gpuemu.Op("x[N] -> [N]", lambda x: np.log(1 + x * x))
    assert gpuemu.check(exp, x, np.exp2(x * F32(1.44269))).ok
    assert gpuemu.check(log, x, np.log2(1 + x * x) * F32(0.69315)).ok


def test_serial_sums_may_lean():
    x = np.repeat(np.linspace(0.1, 1, 200, dtype=F32)[:, None], 4096, 1)
    assert gpuemu.check("sum", x, x.cumsum(-1)[:, -1]).ok


@pytest.mark.parametrize("shape", [(5, 40), (5, 1), (3, 2), (6, 6)])
def test_sums_and_products_of_halves_may_be_float32(shape):
    x, w = normal(*shape, dtype=F16), normal(shape[1], shape[1], dtype=F16, seed=1)
    mean = gpuemu.Op("x[B, H] -> [B]", lambda x: x.mean(-1))
    for op, inputs, right in [
        ("sum", x, x.sum(-1, dtype=F32)),
        ("sum", x, x.sum(-1).astype(F32)),
        (mean, x, x.mean(-1, dtype=F32)),
        ("cumsum", x, x.cumsum(-1, dtype=F32)),
        ("matmul", (x, w), x.astype(F32) @ w.astype(F32)),
        ("matmul", (x, w), (x[:, :, None] * w).sum(1, dtype=F32)),
    ]:
        assert gpuemu.check(op, inputs, right).ok
        assert gpuemu.check(op, inputs, right * F32(1.05)).kind == "mismatch"


def test_a_float32_sum_is_judged_beyond_the_range_of_half():
    x = np.full((2, 1000), 300, F16)
    assert gpuemu.check("sum", x, F32([3e5, 3e5])).ok
    assert gpuemu.check("sum", x, F32([3e5, 2e5])).kind == "mismatch"


@pytest.mark.parametrize("op", ["relu", "silu", "softmax", "layernorm"])
@pytest.mark.parametrize("shape", [(1, 64), (8, 64)])
def test_other_results_still_need_their_last_cast(op, shape):
    x = normal(*shape, dtype=F16)
    assert gpuemu.check(op, x, exact(op, x).astype(F32)).kind == "dtype"


def test_half_products_may_make_a_float32_loss_unless_float32_is_declared():
    x, y = normal(64, dtype=F16), normal(64, dtype=F16, seed=1)
    half_products = np.asarray((x * y).sum(dtype=F32))
    loss = gpuemu.Op("x[H], y[H] -> []", lambda x, y: (x * y).sum())
    declared = gpuemu.Op("x[H], y[H] -> []: float32", lambda x, y: (x * y).sum())

    def verdict(op):
        device = DeviceRecord(narrowings=[Narrowing("intermediate", "float16")])
        return judge(op, {"x": x, "y": y}, Observation([half_products], device=device), NUMPY)

    assert verdict(loss).ok and "promoted_output" in verdict(loss).rules
    assert verdict(declared).kind == "mismatch"


@pytest.mark.parametrize("op", ["softmax", "log_softmax", "layernorm", "rmsnorm", "cumsum", "silu"])
@pytest.mark.parametrize("shape", [(3, 0), (0, 3)])
def test_an_empty_axis_is_inconclusive(op, shape):
    assert gpuemu.check(op, np.ones(shape, F32), np.ones(shape, F32)).status == "inconclusive"


def test_a_product_has_no_transform_to_hide_a_small_row_in():
    a, b = normal(8, 64), normal(64, 8, seed=1)
    a[0] *= F32(1e-7)
    assert gpuemu.check("matmul", (a, b), (a @ b) * (np.arange(8) > 0)[:, None]).kind == "mismatch"


def test_a_decay_earns_no_allowance_by_growing_on_random_gates():
    x, g, start = normal(4, 200), -np.abs(normal(4, 200, seed=1)), normal(4, seed=2)

    def recurrence(x, g, state):
        return np.stack([state := state * np.exp(g[:, t]) + x[:, t] for t in range(x.shape[1])], 1)

    op = gpuemu.Op("x[B, T], g[B, T], start[B] -> [B, T]", recurrence)
    wrong = recurrence(x, g, start) + F32(0.01) * (np.arange(200) == 150)
    assert gpuemu.check(op, (x, g, start), wrong).kind == "mismatch"


@pytest.mark.parametrize("brief", [False, True])
def test_a_brief_verdict_takes_fewer_probes_and_fails_only_what_is_wrong(brief):
    calls, x = [], normal(2**15)
    op = gpuemu.Op("x[N] -> [N]", lambda x: calls.append(1) or np.floor(x) + np.tanh(x))
    x[:100] = 1  # A float64 run with a rounded constant falls on the other side of this jump.
    right = np.floor(x.astype(float) * (1 - 1e-8)) + np.tanh(x.astype(float))

    def verdict(y):
        seen = Observation([y.astype(F32)], device=DeviceRecord(narrowings=()), replay=Observation([y]))
        return judge(op, {"x": x}, seen, NUMPY, caveats=Caveats(is_brief=brief))

    assert verdict(right).ok
    calls.clear()
    assert verdict(right + 20).cause == "logic"
    assert (len(calls) < 16) == brief


def test_what_one_case_learns_of_a_reference_does_not_reach_the_next():
    op = gpuemu.Op("x[N] -> [N]", lambda x: np.clip(x, -5, 5))
    assert [forward_problem(op, {"x": normal(n)}, NUMPY).curved for n in (2, 4096, 2)] == [[], [0], []]


@pytest.mark.parametrize("causal", [False, True])
def test_attention_in_blocks_of_queries_is_attention(causal):
    q, k, v = (normal(2, 700, 8, dtype=float, seed=seed) for seed in range(3))
    weights = np.exp(q @ k.swapaxes(1, 2) / 8**0.5) * (np.tri(700) if causal else 1)
    found = resolve_op("attention").reference(q, k, v, scale=None, causal=causal)
    np.testing.assert_allclose(found, weights @ v / weights.sum(-1, keepdims=True), atol=1e-12)


def test_a_float16_product_that_underflows_and_is_then_magnified_accuses_nobody():
    op = gpuemu.Op("x[H], w[H] -> [H]", lambda x, w: x.astype(np.float64) * w * 64)
    rng = np.random.default_rng(0)
    x, w = (rng.normal(0, 0.01, 4096).astype(np.float16) for _ in range(2))
    right = (x * w) * np.float16(64)
    assert gpuemu.check(op, (x, w), right).status != "fail"
    assert gpuemu.check(op, (x, w), right + np.float16(2e-5)).status == "fail"


def test_a_transform_may_take_two_rows_at_once():
    op = gpuemu.Op(
        "x[B, L], w[K] -> [B, L]", lambda x, w: np.stack([np.convolve(row, w)[: len(row)] for row in x])
    )
    rng = np.random.default_rng(0)
    x, w = (
        (rng.normal(size=(2, 200)) * [[1], [1e-4]]).astype(np.float32),
        rng.normal(size=4).astype(np.float32),
    )
    both = np.fft.ifft(np.fft.fft(x[0] + 1j * x[1], 256) * np.fft.fft(w, 256))[:200]
    right = np.stack([both.real, both.imag]).astype(np.float32)
    assert gpuemu.check(op, (x, w), right).ok
    assert not gpuemu.check(op, (x, w), right * np.float32([[1], [1.2]])).ok


@pytest.mark.parametrize("x", [-2.9e-4, -5.25e-4, -1e-5])
def test_one_element_does_not_make_a_function_look_straight(x):
    x = np.array([x], np.float32)
    assert gpuemu.check("elu", x, np.exp(x) - 1 - np.float32(2.0**-24)).status != "fail"
    assert gpuemu.check("elu", x, np.exp(x) - np.float32(1.001)).status == "fail"


def test_a_library_may_round_the_parts_of_a_split_half_product():
    sizes = {"M": 72, "K": 1312, "N": 100}
    a, b = gpuemu.Case("matmul", sizes=sizes, dtype="bfloat16", values="sorted").inputs.values()

    def in_parts(count, total):
        for x, y in zip(np.split(a, count, 1), np.split(b, count), strict=True):
            total = total + (x.astype(np.float32) @ y.astype(np.float32)).astype(a.dtype)
        return total.astype(a.dtype)

    assert "partial_sums" in gpuemu.check("matmul", (a, b), in_parts(2, np.float32(0))).rules
    assert gpuemu.check("matmul", (a, b), in_parts(328, a.dtype.type(0))).status == "fail"


def test_a_near_miss_proves_nothing_where_rounding_picks_a_softmaxs_winner():
    import torch

    def attention(q, k, v):
        scores = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5
        return torch.softmax(scores, -1, dtype=torch.float32).to(v.dtype) @ v

    values = {"q": "large_mean", "k": "large_mean"}
    layouts, sizes = {"k": "broadcast"}, {"...": [31], "M": 63, "N": 63, "D": 32}
    case = gpuemu.Case(
        "attention", sizes=sizes, dtype="bf16", values=values, layouts=layouts, seed=0x763FE54EA822DB37
    )
    with pytest.raises(gpuemu.ValidationError, match="nothing was checked"):
        gpuemu.assert_valid(attention, case, framework="torch", device="cpu")
