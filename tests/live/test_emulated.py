"""Under emulation a live call gets the verdict of a campaign, and its replay leaves the program alone."""

import contextlib
import ctypes

import pytest
import torch
import triton
import triton.language as tl

import gpuemu
from gpuemu_core.live.tallies import TALLIES
from gpuemu_torch.arrays import to_numpy
from tests.live.support import counts, outcome
from tests.live.test_torch import PASSED, randn
from tests.verdicts import wrong_kernels
from tests.verdicts.launchers import in_torch, silu, silu_kernel

AGAINST = [{"op": "silu"}, {"reference": torch.nn.functional.silu}]


@pytest.fixture(autouse=True)
def session():
    with gpuemu.emulate() as opened:
        yield opened


def activations(dtype=torch.bfloat16):
    return randn(8, 250).to(dtype).cuda()


def in_two_steps(x):
    return (silu(x.float()[None], gain=1.001) * 1).to(x.dtype)[0]


def changes_its_input(x):
    y = silu(x)
    x.zero_()
    return y


KERNELS = {
    "right": (lambda x: silu(x), None),
    "truncating cast": (lambda x: silu(x, fault="truncates"), "mismatch"),
    "gain below rounding": (lambda x: silu(x, gain=1.001), "mismatch"),
    "gain between torch ops": (in_two_steps, "mismatch"),
    "caught finding": (wrong_kernels.catches_a_finding, "out_of_bounds"),
    "finding": (lambda x: silu(x, fault="races"), "race"),
    "unwritten": (lambda x: silu(x, fault="leaves_the_last"), "unwritten"),
    "unsupported": (wrong_kernels.catches_unsupported, "unjudged"),
    "failed launch": (wrong_kernels.never_compiles, "unjudged"),
}


def live_kind(kernel, x, **against):
    with contextlib.suppress(gpuemu.KernelFault):
        gpuemu.validate(**against, name="kernel")(kernel)(x)
    found = counts("kernel")
    assert found.calls == found.checked + found.inconclusive == 1, found
    return "unjudged" if found.inconclusive else found.last_failure.kind if found.failed else None


def asserted_kind(kernel, x):
    case = gpuemu.Case("silu", inputs={"x": to_numpy(x)})
    try:
        gpuemu.assert_valid(kernel, case, framework="torch", device="emulated")
    except gpuemu.ValidationError as error:
        return error.kind or "unjudged"
    return None


@pytest.mark.filterwarnings("ignore:gpuemu")
@pytest.mark.parametrize("name", KERNELS)
def test_the_same_call_gets_the_same_verdict(name):
    kernel, kind = KERNELS[name]
    assert asserted_kind(kernel, activations()) == kind
    for against in AGAINST:
        assert live_kind(kernel, activations(), **against) == kind
        TALLIES.clear()


@pytest.mark.parametrize(
    ("kernel", "kind"), [(changes_its_input, "input_mutated"), (lambda x: x.copy_(silu(x)), "input_mutated")]
)
def test_an_op_allows_no_side_effect(kernel, kind):
    assert live_kind(kernel, activations(), op="silu") == asserted_kind(kernel, activations()) == kind


def test_a_caller_may_ask_for_work_in_place():
    gpuemu.validate("silu")(lambda x, inplace=False: x.copy_(silu(x)))(activations(), inplace=True)
    assert outcome() == PASSED


def test_a_replay_repeats_no_side_effect(session):
    calls, total = [], torch.zeros(8, 250, device="cuda")

    def kernel(x):
        calls.append(torch.rand(1, device="cuda"))
        total.add_(x)
        return silu(x, gain=1.001)

    x, state = activations(), torch.get_rng_state()
    expected, after = kernel(x), torch.get_rng_state()
    torch.set_rng_state(state)
    result = gpuemu.validate("silu")(kernel)(x)
    assert counts().last_failure.cause == "logic"
    assert (
        torch.equal(result, expected) and torch.equal(x, activations()) and torch.equal(total, 2 * x.float())
    )
    assert len(calls) == len(session.record().launches) == 2 and torch.equal(torch.get_rng_state(), after)


@triton.jit
def count_through(table):
    tl.atomic_add(tl.load(table).to(tl.pointer_type(tl.int32)), 1)


def test_a_raw_address_is_not_followed_twice():
    count = torch.zeros(1, dtype=torch.int32, device="cuda")

    @gpuemu.validate("silu")
    def kernel(x):
        count_through[(1,)](torch.tensor([count.data_ptr()], device="cuda"))
        return silu(x)

    kernel(activations())
    assert outcome() == PASSED and count.item() == 1


def test_a_write_that_no_replay_sees_is_no_false_alarm():
    @gpuemu.validate("silu")
    def kernel(x):
        y, right = silu(x, gain=2.0), in_torch(x)
        ctypes.memmove(y.data_ptr(), right.data_ptr(), y.nbytes)
        return y

    kernel(activations())
    assert outcome() == PASSED


def test_a_rounded_table_and_an_inner_check_are_no_false_alarm():
    inner = gpuemu.validate("silu", name="inner")(silu)
    third = torch.full((250,), 1 / 3, device="cuda").bfloat16()
    gpuemu.validate("silu", name="outer")(lambda x: inner(x) * third * 3)(activations())
    assert outcome("inner") == outcome("outer") == PASSED


@pytest.mark.filterwarnings("ignore:gpuemu")
@pytest.mark.parametrize(
    ("gain", "fault", "kind"), [(1.001, "", "mismatch"), (1.0, "unmasked", "out_of_bounds")]
)
def test_a_decorated_launch_is_judged_alike(gain, fault, kind):
    kernel, x = gpuemu.validate("silu")(triton.jit(silu_kernel.fn)), activations()
    with contextlib.suppress(gpuemu.KernelFault):
        kernel[(32,)](x, torch.empty_like(x), x.numel(), gain, fault)
    assert counts().last_failure.kind == kind
