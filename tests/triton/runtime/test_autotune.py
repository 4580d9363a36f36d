"""Autotuners: every config on demand, and the trials of a first call."""

import pytest
import torch
import triton
import triton.language as tl

from tests.device.kernels import session


@triton.jit
def add_kernel(out, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 32)
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(out + at, mask=at < n, other=0) + BLOCK, mask=at < n)


def tuned(blocks=(4, 8, 16), **options):
    return triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], key=["n"], **options)(
        add_kernel
    )


def call(kernel, n=4, **settings):
    with session(**settings) as seen:
        out = torch.ones(n, device="cuda")
        kernel[(1,)](out, n)
        (launch,) = seen.launches
        return out[0].item() - 1, launch


@pytest.mark.emulator
def test_a_campaign_can_walk_the_configs():
    kernel = tuned()
    added, launches = zip(*(call(kernel, config=index) for index in range(4)), strict=True)
    assert added == (4, 8, 16, 4)
    assert [launch.configs for launch in launches] == [3] * 4
    assert launches[1].config.startswith("BLOCK=8, num_warps=4") and launches[1].constants == {"BLOCK": 8}
    assert not kernel.cache


@pytest.mark.emulator
def test_a_cold_call_repeats_an_in_place_kernel_unless_its_buffer_is_restored():
    assert call(tuned(), config=1, cold=True)[0] == 16
    assert call(tuned(restore_value=["out"]), config=1, cold=True)[0] == 8
    assert call(tuned(reset_to_zero=["out"]), config=1, cold=True)[0] == 7
    assert call(tuned(blocks=[8]), config=0, cold=True)[0] == 8


def test_a_script_sees_trials_once_for_each_key():
    kernel = tuned()
    assert [call(kernel, n)[0] for n in (4, 4, 3)] == [8, 4, 8]
    assert kernel.best_config.kwargs == {"BLOCK": 4} and not kernel.cache


@pytest.mark.emulator
@pytest.mark.parametrize("settings", [{"config": 0}, {"config": 0, "cold": True}, {}])
def test_a_config_that_fails_a_static_assertion_is_passed_over(settings):
    assert call(tuned((32, 8), restore_value=["out"]), **settings)[0] == 8
    with pytest.raises(triton.CompilationError):
        call(tuned((32, 32)), **settings)


def test_pruning_heuristics_and_hooks_apply():
    prune = {
        "early_config_prune": lambda configs, named, **_: [
            c for c in configs if c.kwargs["BLOCK"] > named["n"]
        ]
    }
    added, launch = call(tuned(prune_configs_by=prune), config=0)
    assert (added, launch.configs) == (8, 2)
    assert call(triton.heuristics({"BLOCK": lambda named: named["n"] * 2})(add_kernel))[0] == 8
    hooked = triton.Config({"BLOCK": 4}, pre_hook=lambda named: named["out"].fill_(11))
    assert call(triton.autotune([hooked], key=[])(add_kernel), config=0)[0] == 14


@pytest.mark.emulator
def test_a_tuner_with_a_run_of_its_own_tries_each_config_once():
    class Tuner(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            self.nargs = dict(zip(self.arg_names, args, strict=False))
            return [self._bench(*args, config=config, **kwargs)[0] for config in self.configs]

    configs = [triton.Config({"BLOCK": block}) for block in (4, 32, 8)]
    with session():
        out = torch.zeros(4, device="cuda")
        times = Tuner(add_kernel, add_kernel.arg_names, configs, ["n"], None, None)[(1,)](out, 4)
        assert out.tolist() == [12] * 4
    assert times[0] == times[2] < times[1]
