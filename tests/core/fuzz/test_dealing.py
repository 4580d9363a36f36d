"""Every campaign takes each axis to its largest size, unless the reference could not afford it."""

import numpy as np
import pytest
import torch

import gpuemu
from gpuemu_core.adapters import adapter_for
from gpuemu_core.inputs.plans import unpack
from gpuemu_core.ops import resolve_op
from gpuemu_core.run.dealing import campaign_seed


def largest(op, framework="numpy", seed=0, strategy="default"):
    op = resolve_op(op)
    seeds = [campaign_seed(op, adapter_for(framework), seed, index, strategy) for index in range(15, 100, 16)]
    sizes = [gpuemu.Case.from_seed(op, each).sizes for each in seeds]
    return {name: max(each.get(name, 0) for each in sizes) for name in set().union(*sizes)}


@pytest.mark.parametrize("seed", range(5))
def test_each_axis_reaches_its_top(seed):
    assert largest("softmax", seed=seed).items() >= {"...0": 65537, "H": 65537}.items()
    op = gpuemu.Op("x[B, H], y[B, H], w[H] -> [B, H]", lambda x, y, w: (x + y) * w)
    assert largest(op, seed=seed) == {"B": 65537, "H": 65537}
    op = gpuemu.Op(
        "x[B, H] -> [B]", lambda x: x.sum(-1), dims={"H": range(8, 3001)}, constraints=["B % 4 == 0"]
    )
    assert largest(op, seed=seed) == {"B": 65536, "H": 3000}


@pytest.mark.parametrize(
    ("framework", "reference"),
    [
        ("numpy", lambda x: (x @ x.T) @ x),
        ("numpy", lambda x: np.tril(np.ones((len(x), len(x)))) @ x),
        ("numpy", lambda x: np.stack([row * 2 for row in x])),
        ("torch", lambda x: torch.ones(len(x), len(x)).tril() @ x),
        ("torch", lambda x: torch.stack([row * 2 for row in x])),
    ],
)
def test_an_axis_that_the_reference_pairs_up_or_loops_over_stays_short(framework, reference):
    sizes = largest(gpuemu.Op("x[B, H] -> [B, H]", reference), framework)
    assert sizes["B"] <= 4097 and sizes["H"] == 65537


@pytest.mark.parametrize("seed", range(5))
def test_families_meet_the_dtypes_and_sizes_that_their_bugs_need(seed):
    op = resolve_op("softmax")
    plans = [unpack(campaign_seed(op, adapter_for("numpy"), seed, index, "default")) for index in range(100)]
    for family, dtype in [("large_mean", "float32"), ("spikes", "float16"), ("masked", None)]:
        met = [plan for plan in plans if plan.family == family and dtype in (None, plan.dtype)]
        assert sum(plan.shape_class in ("edges", "wide", "long") for plan in met) >= 3
    assert ("constant", "bfloat16", "long") in {(plan.family, plan.dtype, plan.shape_class) for plan in plans}


def test_aims_keep_to_the_ops_dtypes():
    op = gpuemu.Op("x[B, H] -> [B, H]", abs, dtypes=["bfloat16"], layouts=["padded"])
    plans = [unpack(campaign_seed(op, adapter_for("numpy"), 0, index, "default")) for index in range(60)]
    assert {(plan.dtype, plan.layout) for plan in plans} == {("bfloat16", "padded")}


def test_no_case_is_long_on_a_last_axis_that_the_reference_pairs_up():
    def lengths(reference):
        op = gpuemu.Op("x[N] -> [N]", reference)
        seeds = [campaign_seed(op, adapter_for("numpy"), 0, index, "default") for index in range(100)]
        return [gpuemu.Case.from_seed(op, seed).sizes["N"] for seed in seeds]

    assert max(lengths(lambda x: (x[:, None] > x).sum(1))) < 6000
    assert sum(length > 6000 for length in lengths(np.cumsum)) > 6


def test_a_kernel_that_stops_at_65536_meets_that_size():
    op = resolve_op("softmax")
    seeds = [campaign_seed(op, adapter_for("numpy"), 0, index, "default") for index in range(100)]
    assert sum(gpuemu.Case.from_seed(op, seed).sizes["H"] == 65536 for seed in seeds) >= 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kept", [slice(1, None), slice(None, -1)])
def test_one_element_lost_from_the_longest_softmax_is_caught(kept, seed):
    op = resolve_op("softmax")
    x = gpuemu.Case.from_seed(op, campaign_seed(op, adapter_for("numpy"), seed, 15, "default")).inputs["x"]
    weights = np.exp(x - x.max(-1, keepdims=True))
    assert gpuemu.check(op, x, weights / weights.sum(-1, keepdims=True)).ok
    assert gpuemu.check(op, x, weights / weights[:, kept].sum(-1, keepdims=True)).kind == "mismatch"


def test_regular_shapes_stay_regular():
    assert max(largest("softmax", strategy="regular").values()) <= 1024


@pytest.mark.parametrize("axis", [0, 1])
def test_a_kernel_that_stops_at_65535_is_caught(axis, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUEMU_DIR", str(tmp_path))

    def capped(x):
        y = np.zeros(x.shape, x.dtype)
        part = (slice(None),) * axis + (slice(65535),)
        y[part] = x[part] * 2
        return y

    result = gpuemu.fuzz(
        capped, gpuemu.Op("x[B, H] -> [B, H]", lambda x: x * 2), iterations=32, framework="numpy"
    )
    assert result.failed and all(each.shapes["x"][axis] == 65537 for each in result.failures)
