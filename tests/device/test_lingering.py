"""What a campaign's sessions leave in place for one another, and the short ways that they take."""

import pytest
import torch

import gpuemu
from gpuemu_core.base.lingering import many_calls
from gpuemu_device.patches import Patch
from tests.device.kernels import scale, session
from tests.device.test_sessions import state

pytestmark = pytest.mark.emulator


def test_patches_that_linger_do_nothing_between_calls_and_go_with_the_campaign():
    with session():
        scale(torch.ones(3, device="cuda"))
    before, is_available = state(), torch.cuda.is_available()
    with pytest.raises(ZeroDivisionError), many_calls():
        for _ in range(2):
            with many_calls(), session():
                assert torch.cuda.is_available() and scale(torch.ones(3, device="cuda")).is_cuda
            assert state() != before and torch.cuda.is_available() == is_available
        raise ZeroDivisionError
    assert state() == before


def test_what_one_call_puts_in_a_patchs_place_is_gone_in_the_next():
    with many_calls():
        with session():
            torch.cuda.device_count = lambda: 7
        with session():
            assert torch.cuda.device_count() == 1


def test_a_result_with_its_sign_kept_aside_is_read_with_that_sign():
    options = {"iterations": 4, "device": "emulated", "dtypes": ["float32"]}
    assert gpuemu.fuzz(lambda x: torch._neg_view(-x.relu()), "relu", framework="torch", **options).ok
    assert gpuemu.fuzz(lambda x: torch._neg_view(x.relu()), "relu", framework="torch", **options).failed


def test_no_patch_has_to_be_put_back_after_a_call_that_left_them_alone(monkeypatch):
    with many_calls():
        with session():
            scale(torch.ones(3, device="cuda"))
        renewed = []
        monkeypatch.setattr(Patch, "_set", lambda patch, value: renewed.append(patch.name))
        with session():
            monkeypatch.undo()
    assert renewed == []
