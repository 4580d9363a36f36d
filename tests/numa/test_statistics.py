"""All latencies here are seeded and synthetic."""

import math
from dataclasses import replace

import pytest
import scipy.stats

from gpuemu_numa import stats
from gpuemu_numa.advice import analyse
from gpuemu_numa.latencies import Percentile, summarise
from tests.numa.synthetic import EXPERIMENT, SHAPES, calls_different, runs

SLOW_WHEN_REMOTE = {"as-is": 1.2, "remote": 1.4, "interleaved": 1.2}


def advise(*arguments, **options):
    return analyse(EXPERIMENT, runs(0, *arguments, **options)).recommendation


@pytest.mark.parametrize("count", [3, 4, 10, 200])
def test_intervals_agree_with_scipy(count):
    logs = [math.sin(n) for n in range(count)]
    expected = scipy.stats.ttest_1samp(logs, 0).confidence_interval()
    found = stats.estimate([Percentile(math.exp(log), 0) for log in logs])
    assert (math.log(found.low), math.log(found.high)) == pytest.approx(tuple(expected))
    change = stats.compare([(Percentile(1, 0), Percentile(math.exp(log), 0)) for log in logs], 0.05, 0.1)
    assert change.p_value == pytest.approx(scipy.stats.ttest_1samp(logs, 0).pvalue)


def test_a_20_percent_shift_of_p99_is_found():
    reports = [analyse(EXPERIMENT, runs(seed, SLOW_WHEN_REMOTE)) for seed in range(100)]
    assert sum(report.recommendation.placement == "local" for report in reports) >= 95
    assert not any(report.recommendation.verdict == "not_placement" for report in reports)


@pytest.mark.parametrize("shape", SHAPES)
def test_equal_distributions_are_called_different_in_at_most_5_percent_of_trials(shape):
    # A margin this thin hides nothing, so the tests alone must hold the rate.
    strict = replace(EXPERIMENT, settings=replace(EXPERIMENT.settings, margin=0.1))
    trials = (runs(seed, shape=SHAPES[shape], rounds=5, samples=1000) for seed in range(200))
    assert sum(calls_different(analyse(strict, trial)) for trial in trials) <= 10


def test_the_recommendation_is_an_exact_command_tied_to_remote_memory():
    advice = advise(SLOW_WHEN_REMOTE)
    assert advice.command == "numactl --physcpubind=0-1 --membind=0 serve --name 'a b'"
    assert (advice.verdict, advice.cause) == ("change_placement", "remote_memory")


@pytest.mark.parametrize(
    ("tails", "placement", "cause"),
    [
        ({}, None, "not_remote_memory"),
        ({"remote": 1.5}, None, "not_remote_memory"),
        ({"local": 1.5, "remote": 1.5}, None, "not_remote_memory"),
        ({"as-is": 1.3, "interleaved": 1.3}, "local", "not_remote_memory"),
        ({"interleaved": 0.7}, "interleaved", "not_remote_memory"),
        ({"remote": 0.7}, "remote", "not_remote_memory"),
    ],
)
def test_other_causes_are_told_from_remote_memory(tails, placement, cause):
    advice = advise(tails, noise=0.02)
    assert advice.verdict == ("change_placement" if placement else "not_placement")
    assert (advice.placement, advice.cause) == (placement, cause)


def test_counted_loads_outrank_page_placement():
    def counted(run):
        return replace(run, evidence=replace(run.evidence, counters={"node-load-misses": 5e6}))

    advice = analyse(EXPERIMENT, list(map(counted, runs(0, SLOW_WHEN_REMOTE)))).recommendation
    assert advice.cause == "not_remote_memory"
    assert "Remote loads per request: 1,000 as it is, 1,000 local." in advice.evidence


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"rounds": 0}, "3 whole rounds"),
        ({"rounds": 2}, "3 whole rounds"),
        ({"samples": 400}, "500 samples"),
        ({"noise": 0.5}, "--rounds 30"),
        ({"busy": 0.0}, "almost no CPU"),
        ({"shares": dict.fromkeys(["as-is", "local", "remote", "interleaved"], 0.1)}, "did not take effect"),
        ({"shares": dict.fromkeys(["as-is", "local", "remote", "interleaved"])}, "could not be read"),
    ],
)
def test_placement_is_never_cleared_without_evidence(options, reason):
    advice = advise(**options)
    assert advice.verdict == "not_enough_data"
    assert reason in advice.summary


@pytest.mark.parametrize(("counts", "reason"), [({1.0: 900, 2.0: 100}, "more digits"), ({0.0: 999}, "zero")])
def test_coarse_latencies_do_not_clear_placement(counts, reason):
    coarse = [replace(run, latencies=summarise(counts)) for run in runs(0)]
    advice = analyse(EXPERIMENT, coarse).recommendation
    assert advice.verdict == "not_enough_data"
    assert reason in advice.summary


def test_each_round_is_a_seeded_shuffle_of_all_four():
    order = [placement.name for _, placement in EXPERIMENT.schedule()]
    rounds = [tuple(order[start : start + 4]) for start in range(0, 40, 4)]
    assert all(len(set(names)) == 4 for names in rounds)
    assert len(set(rounds)) > 5
    assert order == [placement.name for _, placement in EXPERIMENT.schedule()]
