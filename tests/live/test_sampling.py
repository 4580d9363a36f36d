import numpy as np
import pytest

import gpuemu
from gpuemu_core.live.sampler import Sampler
from gpuemu_core.live.site import SITES
from tests.live.support import counts, normal, outcome, right_softmax


def decide(sampler, key):
    next(sampler.counter)
    return sampler.decide(key)


def test_each_new_class_is_checked_once():
    @gpuemu.validate(reference=lambda x, gain: x * gain, sample_rate=0)
    def kernel(x, gain):
        return x * gain

    x = normal(4, 4)
    calls = [(x, 2.0), (x, 3.0), (x.T, 2.0), (x[:2], 2.0), (x.astype("float16"), 2.0)]
    for arguments in calls * 20:
        kernel(*arguments)
    assert outcome() == (5, 0, 0, {})
    assert (counts().calls, counts().unsampled) == (100, 95)


def test_endless_lengths_are_bounded_but_a_new_dtype_still_counts():
    sampler = Sampler(0.0, 0.01)
    checked = [n for n in range(1, 50_000) if decide(sampler, (((4, n), (n, 1), "float32"),))]
    assert len(checked) < 150 and len(sampler.seen) <= 4096
    assert {1, 63, 64, 128, 129, 1024, 4097, 32768} <= set(checked)
    for n in range(3000):
        decide(sampler, (((n * 7, n * 13 % 1001), 1.07**n if n < 2000 else 0.5, "float32"),))
    assert decide(sampler, (((4, 999), (999, 1), "bfloat16"),))


@pytest.mark.parametrize(("rate", "low", "high"), [(0, 0, 0), (0.1, 1700, 2300), (1, 20_000, 20_000)])
def test_the_rate_is_the_share_of_later_calls(rate, low, high):
    sampler = Sampler(rate, 0.01)
    decide(sampler, "key")
    assert low <= sum(bool(decide(sampler, "key")) for _ in range(20_000)) <= high


def test_the_variable_sets_the_rate(monkeypatch):
    monkeypatch.setenv("GPUEMU_SAMPLE_RATE", "1")
    kernel = gpuemu.validate("softmax", sample_rate=0)(right_softmax)
    for _ in range(7):
        kernel(normal(2, 4))
    assert outcome() == (7, 0, 0, {})


def test_a_fault_that_starts_later_is_sampled():
    broken = []
    kernel, x = gpuemu.validate("softmax")(lambda x: right_softmax(x) + len(broken)), normal(2, 4)
    kernel(x)
    assert outcome() == (1, 0, 0, {})
    broken.append(True)
    for _ in range(5000):
        kernel(x)
    assert 0 < counts().failed < 100


def test_a_dear_check_is_not_repeated_for_every_length():
    sampler = Sampler(None, 0.01)
    sampler.note_cost(30.0, 30.0)
    assert decide(sampler, ((1,),)) and decide(sampler, ((1.5,),)) and decide(sampler, ((1.6,),))
    sampler.note_cost(30.0, 30.0)
    assert [n for n in range(34, 48) for _ in range(200) if decide(sampler, ((n,),))] == [34, 35]


def test_a_warm_up_on_zeros_does_not_use_up_the_first_check():
    kernel = gpuemu.validate("relu", sample_rate=0)(lambda x: x * 0)
    kernel(np.zeros((2, 4), "float32"))
    assert outcome() == (0, 0, 1, {})
    kernel(normal(2, 4))
    assert outcome() == (0, 1, 1, {})


def test_kernels_made_again_and_again_leave_nothing_behind():
    import gc

    before = len(SITES)
    for _ in range(50):
        gpuemu.validate("softmax")(lambda x: right_softmax(x))(normal(1, 3))
    assert counts().calls == 50
    gc.collect()
    assert len(SITES) <= before and counts().calls == 50
