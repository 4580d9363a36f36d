"""Sampling: every valid sampler passes, and wrong supports and wrong distributions fail."""

import bisect
import functools

import numpy as np
import pytest
from scipy import stats

import gpuemu
from gpuemu_core.base import dtypes
from gpuemu_core.ops import sampling_checks


def sampler(flaw=None, seed=0):
    """Sorts, cuts and inverts the CDF. A flaw is a fault, or another way to be right."""
    rng = np.random.default_rng(seed)

    def sample(logits, top_k=None, top_p=None, temperature=1.0):
        rows, width = logits.shape

        def rounded(values):
            return dtypes.round_to(values, logits.dtype.name if flaw == "narrow" else "float32").astype("f4")

        k = np.broadcast_to(width if top_k is None else top_k, rows)[:, None] + (flaw == "k_plus_one")
        p = np.broadcast_to(1.0 if top_p is None else top_p, rows)[:, None]
        scores = rounded(logits.astype("f4") / (1 if flaw == "no_temperature" else temperature))
        order = np.argsort(scores, kind="stable")[:, ::-1] if flaw else np.argsort(-scores, kind="stable")
        ranked = np.take_along_axis(scores, order, 1)
        weights = rounded(np.exp(rounded(ranked - ranked[:, :1])))
        kept = np.arange(width) < k
        if flaw == "keeps_ties":
            kept = ranked >= np.take_along_axis(ranked, k - 1, 1)
        total = (weights if flaw == "joint" else weights * kept).sum(1, keepdims=True)
        shares = rounded(weights / total)
        through = rounded(shares.cumsum(1))
        kept = kept & ((through <= p if flaw == "drops_boundary" else through - shares < p) | (p >= 1))
        kept[:, 0] = True
        if flaw == "keeps_ties":
            kept = ranked >= np.where(kept, ranked, np.inf).min(1, keepdims=True)
        weights = kept * {"uniform": weights > 0, "flatter": weights**0.7}.get(flaw, weights)
        cdf = weights.cumsum(1, dtype="f8")
        uniform = 0 if flaw == "greedy" else rng.random(1 if flaw == "one_number" else (rows, 1))
        columns = (cdf <= uniform * cdf[:, -1:]).sum(1)
        return columns if flaw == "returns_rank" else order[np.arange(rows), columns]

    return sample


fuzz = functools.partial(gpuemu.fuzz, framework="numpy")


@pytest.mark.parametrize("flaw", [None, "keeps_ties", "narrow"])
def test_valid_samplers_pass(flaw):
    result = fuzz(sampler(flaw), "sampling", 40)
    assert result.ok and result.passed >= 30, result


def test_per_row_filters_and_probabilities():
    sample = sampler()
    assert fuzz(sample, "sampling_per_row", 15).ok
    assert fuzz(lambda x, k, p: sample(x, k[0], p[0]), "sampling_per_row", 15).failed
    assert fuzz(
        lambda probs, k=None, p=None: sample(np.log(probs.astype("f4")), k, p), "sampling_from_probs", 15
    ).ok
    assert fuzz(lambda probs, k=None, p=None: sample(probs, k, p), "sampling_from_probs", 15).failed


FAULTS = [
    "greedy",
    "uniform",
    "flatter",
    "one_number",
    "no_temperature",
    "k_plus_one",
    "drops_boundary",
    "returns_rank",
]


@pytest.mark.parametrize("flaw", FAULTS)
def test_wrong_samplers_fail(flaw):
    result = fuzz(sampler(flaw), "sampling", 25)
    assert {failure.kind for failure in result.failures} == {"invariant"}


def test_joint_filters_are_a_convention():
    failures = fuzz(sampler("joint"), "sampling", 25).failures
    assert {failure.verdict.details["passes_as"] for failure in failures} == {"sampling(filters='joint')"}
    assert fuzz(sampler("joint"), "sampling(filters=joint)", 25).ok


def check(probabilities, counts, **filters):
    tokens = np.repeat(np.arange(len(counts)), counts)
    probs = np.tile(np.float32(probabilities), (len(tokens), 1))
    return gpuemu.check("sampling_from_probs", {"probs": probs, **filters}, tokens)


def test_a_token_exactly_at_the_top_p_boundary_may_go_either_way():
    probabilities = [0.45, 0.35, 0.15, 0.05]
    assert check(probabilities, [2250, 1750], top_p=0.8).ok
    assert check(probabilities, [1895, 1474, 631], top_p=0.8).ok
    assert "number 4 by probability" in check(probabilities, [1895, 1474, 630, 1], top_p=0.8).message
    assert check(probabilities, [2250, 1750], top_p=0.801).status == "fail"
    assert check(probabilities, [1895, 1474, 631], top_p=0.799).status == "fail"


def test_the_counts_that_fail_have_a_total_chance_below_the_promise():
    """With two tokens the count is binomial, so the chance of a false alarm can be summed exactly."""
    for rows, share in [(64, 0.3), (1000, 0.01), (8192, 0.45)]:

        def fails(count, rows=rows, share=share):
            return check([share, 1 - share], [count, rows - count]).status == "fail"

        middle = round(rows * share)
        above = middle + bisect.bisect(range(middle, rows + 1), False, key=fails)
        below = middle - bisect.bisect(range(middle, -1, -1), False, key=fails)
        chance = stats.binom.sf(above - 1, rows, share) + stats.binom.cdf(below, rows, share)
        assert 1e-15 < chance < sampling_checks.FALSE_ALARM_CHANCE


def test_one_row_with_every_token_allowed_proves_nothing():
    assert check([0.6, 0.4], [1]).status == "inconclusive"
    assert check([0.6, 0.4], [1], top_k=1).ok
    assert "not from 0 to 1" in check([0.6, 0.4], [0, 0, 1]).message


def test_temperature_zero_is_greedy_and_rows_with_nan_are_not_judged():
    logits = np.float32([[0.1, 0.9, 0.3], [np.nan, 0, 0], [-np.inf] * 3])
    assert gpuemu.check("sampling(temperature=0)", logits, np.array([1, 7, 7])).ok
    assert gpuemu.check("sampling(temperature=0)", logits, np.array([2, 0, 0])).status == "fail"
    assert gpuemu.check("sampling", logits[1:], np.array([0, 0])).status == "inconclusive"
