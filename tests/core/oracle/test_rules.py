"""Each rule, by a correct result that needs it and a wrong one that it does not excuse."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gpuemu
from gpuemu_core.adapters import adapter_for
from gpuemu_core.model.calling import name_inputs
from gpuemu_core.model.observation import DeviceRecord, Narrowing, Observation
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.ops import resolve_op
from gpuemu_core.oracle.agreement import Emulation
from gpuemu_core.oracle.caveats import Caveats
from gpuemu_core.oracle.compare import Tolerance
from gpuemu_core.oracle.judge import judge
from gpuemu_core.oracle.rules import RULES

F32, F16 = np.float32, np.float16


def normal(*shape, dtype=F32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def judged(op, inputs, output, tolerance=None, narrowings=None, caveats=None, **observed):
    op = resolve_op(op)
    seen = Observation([output], device=DeviceRecord(narrowings=narrowings), **observed)
    return judge(
        op, name_inputs(op, inputs), seen, adapter_for("numpy"), tolerance, caveats=caveats or Caveats()
    )


def cut_sums(a, b):
    """As a tensor core adds: sixteen products at a time, and then towards zero."""
    total = F32(0)
    for part in (a[0].astype(float) * b[:, 0]).reshape(-1, 16).sum(1):
        exact = float(total) + part
        total = F32(exact) if abs(float(F32(exact))) <= abs(exact) else np.nextafter(F32(exact), F32(0))
    return np.full((1, 1), total)


def pointwise(reference, dtype=""):
    return gpuemu.Op(f"x[N] -> [N]{dtype}", reference)


def spoilt(values, at, value):
    values = values.copy()
    values[at] = value
    return values


def half_silu(x):
    return x * (1 / (1 + np.exp(-x))).astype(x.dtype)


def layernorm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + F32(1e-5))


class Examples:
    """For each rule: how to judge a result, a right one that needs the rule, and a wrong one."""

    def declared_precision():
        x = normal(500)
        right = half_silu(x.astype(F16)).astype(F32)
        return lambda y: gpuemu.check("silu", x, y, precision="float16"), right, right * 1.02

    def output_only():
        x = normal(500, dtype=F16)
        return lambda y: judged("silu", x, y), half_silu(x), half_silu(x) * F16(1.02)

    def narrow_steps():
        x, steps = normal(500, dtype=F16), [Narrowing("intermediate", "float16")]
        return lambda y: judged("silu", x, y, narrowings=steps), half_silu(x), half_silu(x) * F16(1.02)

    def framework_matmul():
        a, b = normal(8, 64), normal(64, 8, seed=1)
        tf32, bf16 = (a.astype(t).astype(F32) @ b.astype(t).astype(F32) for t in (F16, ml_dtypes.float8_e5m2))
        return lambda y: judged("matmul", (a, b), y, framework_precision="tf32"), tf32, bf16

    def promoted_output():
        x, w = normal(500, dtype=F16), normal(500, seed=1)
        op, right = gpuemu.Op("x[N], w[N]: float32 -> [N]: float32", lambda x, w: x * x * w), x * x * w
        return lambda y: judged(op, (x, w), y), right, right * 1.02

    def wide_sum():
        x = normal(8, 300, dtype=F16)
        return lambda y: judged("sum", x, y), x.sum(-1, dtype=F32), x[:, 1:].sum(-1, dtype=F32)

    def closed_gate():
        x = np.linspace(-9, -2, 4000).astype(F16)
        right = x / 2 * (1 + np.tanh(x / 2))
        return lambda y: judged("silu", x, y), right, right * (x > -5)

    def log_domain():
        x = spoilt(np.full((40, 3), 280, F16), (..., 0), 300)
        x[:, 1] = 300 - np.linspace(2, 4, 40)
        right = np.exp(x - np.logaddexp.reduce(x.astype(F32), -1, keepdims=True).astype(F16))
        return lambda y: judged("softmax", x, y), right, right * F16(1.3)

    def through_transform():
        x, w = spoilt(normal(512), 400, 1e4), normal(4, seed=1)
        op = gpuemu.Op("x[L], w[K] -> [L]", lambda x, w: np.convolve(x, w)[: len(x)])
        right = np.fft.irfft(np.fft.rfft(x, 1024) * np.fft.rfft(w, 1024))[:512].astype(F32)
        return lambda y: judged(op, (x, w), y), right, np.fft.irfft(np.fft.rfft(x) * np.fft.rfft(w, 512))

    def partial_sums():
        a, b = np.sort(normal(1, 65536)) * 2, np.full((65536, 1), 2, F32)
        right = cut_sums(a, b)
        return lambda y: judged("matmul", (a, b), y), right, right - 200

    def narrow_reference():
        x, op = normal(500), pointwise(lambda x: np.array(np.tanh(x), F16))
        return lambda y: judged(op, x, y), np.tanh(x), np.tanh(x) * 1.02

    def long_sum():
        x = np.full((1, 65536), 0.1, F32)
        right = np.cumsum(x, -1)[:, -1]
        return lambda y: judged("sum", x, y), right, right * 1.01

    def input_rounding():
        x = 100 * normal(500)
        right = np.exp2(x / 8 * F32(np.log2(np.e)) * F32(1.0000002))
        return lambda y: judged(pointwise(lambda x: np.exp(x / 8)), x, y), right, right * 1.01

    def far_slope():
        x = F32([[300, 290.5]])
        right = np.exp(x - np.logaddexp(x[:, :1], x[:, 1:]))
        return lambda y: judged("softmax", x, y), right, right * 1.01

    def ordinary_size():
        x = 1e-4 * normal(500)
        return lambda y: judged(pointwise(lambda x: np.expm1(x)), x, y), np.exp(x) - 1, np.exp(x) - 1.0001

    def plateau():
        x = 1e-2 * normal(4096)
        right = 500 * (2 / (1 + np.exp(-x / 250)) - 1)
        return lambda y: judged(pointwise(lambda x: 500 * np.tanh(x / 500)), x, y), right, right + 0.01

    def step_rounding():
        x, op = (
            (np.arange(1, 2000) * 0.1).astype(F32),
            pointwise(lambda x: (x / 0.1).astype(np.int32), ": int32"),
        )
        right = (x * F32(10)).astype(np.int32)
        return lambda y: judged(op, x, y), right, right + 1

    def overflow():
        x, right = F16([1, 2, 300]), F16([1, 4, np.inf])
        return lambda y: judged(pointwise(lambda x: x * x), x, y), right, spoilt(right, 2, 60000)

    def given_tolerance():
        x = normal(50)
        return lambda y: gpuemu.check("tanh", x, y, atol=0.01), np.tanh(x) + 0.005, np.tanh(x) + 0.02

    def calibrated():
        x = normal(50)
        return lambda y: judged("tanh", x, y, Tolerance(scale=1e3)), np.tanh(x) * 1.001, np.tanh(x) * 1.2

    def near_miss():
        x = F16([1, 1.25, 1.5, 1.75, *np.linspace(2, 3, 500)])
        exact = np.exp(3 * x.astype(np.float64))
        right, wrong = ((exact * (1 + size * 2.0**-11 * x)).astype(F16) for size in (12, 80))
        return lambda y: judged(pointwise(lambda x: np.exp(3 * x)), x, y), right, wrong

    def like_the_reference():
        # As written, it takes coarser steps than the probes can see.
        x = np.linspace(1, 2, 8).astype(F16)
        op = pointwise(lambda x: x * (1.002 if x.dtype == F16 else 1))
        return lambda y: judged(op, x, y), x * F16(1.005), x * F16(1.05)

    def extreme_inputs():
        x, right = F32([1, 2, 1e30]), F32([1, 2, np.inf])
        return lambda y: judged(pointwise(lambda x: np.sqrt(x * x)), x, y), right, spoilt(right, 0, np.inf)

    def reference_nan():
        x, right = F32([1, 4, -1]), F32([1, 2, 0])
        return lambda y: judged(pointwise(lambda x: np.sqrt(x)), x, y), right, spoilt(right, 0, np.nan)

    def reference_overflow():
        x, op = F32([-3, 2, 1000]), pointwise(lambda x: np.log(1 + np.exp(x)))
        return lambda y: judged(op, x, y), np.logaddexp(x, 0), x

    def ties():
        x, op = F32([3, 1, 2, 2]), pointwise(lambda x: np.argsort(x), ": int64")
        return lambda y: judged(op, x, y), np.array([1, 3, 2, 0]), np.array([1, 3, 3, 0])

    def subgradient():
        x, dy, op = np.ones((2, 3000), F32), F32([1, 2]), resolve_op("topk")
        x[1, 5] = 2
        inputs, outputs = name_inputs(op, (x, 1)), [F32([[1], [2]]), np.array([[77], [5]])]
        right = spoilt(np.zeros_like(x), ([0, 1], [77, 5]), dy)

        def verdict(gradient):
            seen = Observation(outputs, [dy[:, None], None], {"x": gradient})
            return judge(op, inputs, seen, adapter_for("numpy"))

        return verdict, right, spoilt(right, (0, 77), 100)

    def residue():
        x, op = normal(8), pointwise(lambda x: x - x)
        return lambda y: judged(op, x, y), np.full(8, 7e-8, F32), np.full(8, 1e-3, F32)

    def reference_breaks():
        x, op = F32([1, 2, 100]), pointwise(lambda x: np.exp(x) / (1 + np.exp(x)))
        right = op.reference(x)
        return lambda y: judged(op, x, y), right, spoilt(right, 0, np.nan)

    def rounded_integer():
        x, op = F16([1000, 1001, 1003]), pointwise(lambda x: (x * 3).astype(np.int32), ": int32")
        return lambda y: judged(op, x, y), op.reference(x), op.reference(x) + 2

    def sensitive_gradient():
        x, dy = 2000 + normal(4, 50), normal(4, 50, seed=1)
        wide = x.astype(np.float64)
        dx = resolve_op("layernorm").builtin.vjp((dy.astype(np.float64),), wide, None, None, eps=1e-5)["x"]
        right = (1.05 * dx).astype(F32)
        y = layernorm(wide).astype(F32)
        return lambda g: judged("layernorm", x, y, upstream=[dy], gradients={"x": g}), right, right + 100

    def nan_after_overflow():
        x = F16([2, 300, 0])
        op = pointwise(lambda x: np.cumprod(x * x))
        right = np.cumprod(x * x)
        return lambda y: judged(op, x, y), right, spoilt(right, 0, 5)

    def float16_underflow():
        x = spoilt(0.02 * normal(500, dtype=F16), 0, 1)
        right = np.where(np.abs(x / 1024) < 2.0**-14, F16(0), x / 1024)
        return lambda y: judged(pointwise(lambda x: x / 1024), x, y), right, right * 3

    def reference_misses():
        x, op = np.full(4000, 0.7, F16), pointwise(lambda x: np.cumsum(x))
        return lambda y: judged(op, x, y), np.cumsum(x), np.cumsum(x) * -3

    def overflowed_forward():
        gate, up, dy = F16([1, 300]), F16([1, 300]), F16([1, 1])
        op, wide = resolve_op("swiglu"), np.float64([1, 300])
        right = spoilt(op.builtin.vjp((dy.astype(np.float64),), wide, wide)["gate"].astype(F16), 1, np.nan)
        y = op.reference(wide, wide).astype(F16)
        return lambda g: judged(op, (gate, up), y, upstream=[dy], gradients={"gate": g}), right, F16([5, 300])

    def zeros_would_pass():
        x = -np.abs(normal(8))
        return lambda y: judged("relu", x, y), 0 * x, x

    def random_reference():
        rng, x = np.random.default_rng(0), normal(16)
        op = pointwise(lambda x: x + 0.1 * rng.uniform(size=x.shape))
        return lambda call: gpuemu.check(op, x, call[0], atol=call[1]), (x + 0.05, None), (x + 50, 0.2)

    def untried_ties():
        x, y = np.ones((2, 40), np.int32), normal(2, 40)
        x[1] = -np.arange(40)
        op = gpuemu.Op(
            "x[B, N]: int32, y[B, N] -> [B]: float32",
            lambda x, y: np.take_along_axis(y, np.argsort(-x)[:, :10], -1).sum(-1),
        )
        right = F32([np.sort(y[0])[:10].sum(), y[1, :10].sum()])
        return lambda out: judged(op, (x, y), out), right, spoilt(right, 1, right[1] + 0.1)

    def like_the_emulator():
        x = 1 + np.abs(normal(4000))
        emulation = Emulation(
            [np.cumsum(x)], lambda _, arrays: [np.cumsum([*arrays, x][0], dtype=float)], False
        )
        op, right = pointwise(np.cumsum), np.cumsum(x, dtype=float).astype(F32)
        return lambda y: judged(op, x, y, caveats=Caveats(emulation=emulation)), right, right * 1.01

    def unsteady():
        x = F32([[3, 1.5], [2.5, 6.5]])

        def pack(x):
            return np.floor(x).astype(np.int32) @ np.int32([256, 1])

        emulation = Emulation([pack(x)], lambda _, arrays: [pack([*arrays, x][0])], True)
        op, caveats = gpuemu.Op("x[B, 2] -> [B]: int32", pack), Caveats(emulation=emulation)
        return lambda y: judged(op, x, y, caveats=caveats), pack(x) - [256, 0], pack(x) - [0, 256]

    def not_sampled():
        x = normal(16)
        op, skipped = pointwise(lambda x: 2 * x), [np.arange(16) == 3]
        return lambda y: judged(op, x, y, skipped=skipped), spoilt(2 * x, 3, 0), spoilt(2 * x, 4, 0)

    def unrepeatable_reference():
        rng, x = np.random.default_rng(0), normal(16)
        op = pointwise(lambda x: x + 0.1 * rng.uniform(size=x.shape))
        return lambda atol: gpuemu.check(op, x, x + 5, atol=atol), 1e-3, 0.2

    def tf32_operands():
        a, b = normal(8, 64), normal(64, 8, seed=1)
        cut = [(x.view("u4") >> 13 << 13).view(F32) for x in (a, b)]
        right = cut[0] @ cut[1]
        return lambda y: judged("matmul", (a, b), y, caveats=Caveats(on_gpu=True)), right, right * 1.2

    def float16_gradient():
        x, upstream = normal(64, dtype=F16), np.full(64, 2.0**14, F16)
        right, live = np.where(x > 0, upstream, 0), Caveats(is_live=True)

        def verdict_on(dx):
            return judged("relu", x, x.clip(0), caveats=live, upstream=[upstream], gradients={"x": dx})

        return verdict_on, spoilt(right, x.argmax(), np.inf), spoilt(right, x.argmax(), 1)

    def unseen_tf32():
        a, b = normal(8, 64), normal(64, 8, seed=1)
        right = a.astype(F16).astype(F32) @ b
        return lambda y: judged("matmul", (a, b), y, caveats=Caveats(on_gpu=True)), right, right * 1.2

    def unexplained_argument():
        x = normal(16)
        return lambda names: judged("relu", x, 2 * x, caveats=Caveats(unexplained=names)), ["gain"], []

    def open_answer():
        x = normal(16)
        return lambda why: judged("relu", x, 2 * x, caveats=Caveats(doubt=lambda: why)), "it met a tie", None

    def size_from_rounding():
        op, inferred = gpuemu.Op("x[N] -> [M]", lambda x: x[x >= 1]), Caveats(is_inferred=True)
        return lambda x: judged(op, x, F32([3]), caveats=inferred), F32([1, 3]), F32([2, 3])


@pytest.mark.parametrize("name", RULES)
def test_a_right_result_needs_the_rule_and_a_wrong_one_is_not_excused(name):
    with np.errstate(all="ignore"):
        verdict_on, right, wrong = getattr(Examples, name)()
    verdict = verdict_on(right)
    assert verdict.status != "fail" and name in verdict.rules, verdict.rules or verdict
    assert verdict_on(wrong).status == "fail"


def test_a_rule_that_applied_but_was_not_needed_is_not_named():
    x = F16([1, 2, -np.inf, 4])
    verdict = judged(pointwise(lambda x: 2 * x), x, 2 * x, Tolerance(scale=8), framework_precision="tf32")
    assert (verdict.ok, verdict.judged, verdict.rules) == (True, 3, ())


def test_the_docs_list_exactly_the_table():
    page = (Path(__file__).parents[3] / "docs" / "oracle.md").read_text(encoding="utf-8")
    section = page.partition("## Rules")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \| (.+) \|$", section, re.M) == [(r.name, r.why) for r in RULES.values()]


def test_an_ordinary_pass_needs_no_rule_and_no_probe():
    calls = []
    op = gpuemu.Op("x[N] -> [N]", lambda x: calls.append(1) or np.tanh(x))
    x = np.linspace(-3, 3, 100).astype(np.float16)
    y = np.tanh(x.astype(np.float32)).astype(np.float16)
    gpuemu.check(op, x, y)
    calls.clear()
    verdict = gpuemu.check(op, x, y)
    assert (verdict.ok, verdict.rules, len(calls)) == (True, (), 1)


def test_rules_are_stored_and_older_records_have_none():
    stored = Verdict("pass", rules=("ties",)).to_json()
    assert stored["rules"] == ["ties"]
    assert Verdict.from_json(stored).rules == ("ties",)
    del stored["rules"]
    assert Verdict.from_json(stored) == Verdict("pass")
