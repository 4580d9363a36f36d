"""A device's prints, and breakpoints inside a Triton kernel, as a worker with an audience has them."""

import io
import itertools
import os
import re
import sys

import pytest
import torch
import triton
import triton.language as tl

import gpuemu
from gpuemu.cli.attending import attended
from gpuemu_core.base import audience, breakpoints, showing
from gpuemu_core.base.errors import Unsupported, UsageError
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.inputs.case import plain_case
from gpuemu_core.model.options import Options
from gpuemu_triton.engine.lowering import prompt

DOUBLE = gpuemu.Op("x[N] -> [N]", lambda x: 2 * x, dims={"N": 8}, dtypes=["float32"])


@triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 4}, num_warps=2)], key=[])
@triton.jit
def printing(x, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    print("first", tl.min(at))
    tl.store(y + at, 3 * tl.load(x + at))


@triton.jit
def stopping(x, y, FACTOR: tl.constexpr, STOPS: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    source, odd = x + at, at % 2 == 1
    if STOPS:
        breakpoint()
    scaled = FACTOR * tl.load(source, odd | ~odd)
    tl.store(y + at, scaled)


@triton.jit
def importing(x, y, BLOCK: tl.constexpr):
    import pdb

    pdb.set_trace()
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at))


def wrapper(kernel, *constants):
    def double(x):
        y = torch.empty(8, device=x.device)
        kernel[(2,)](x.contiguous(), y, *constants)
        return y

    return double


@pytest.fixture
def attempt(monkeypatch, capfd):
    """One case's result and all that it printed. With `typed`, its own call is shown."""

    def run(kernel, typed=None, *, program=None, history="single", engine="auto"):
        options = Options.parse({"device": "emulated", "framework": "torch", "engine": engine})
        campaign = Campaign(kernel, DOUBLE, options)
        if typed is not None:
            monkeypatch.setattr(showing, "_state", showing._State({1: terminal}, {showing.KERNEL}, program))
            monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in typed)))
        result = campaign.attempt(plain_case(campaign.subject.op).changed(history=history))
        return result, "".join(capfd.readouterr())

    terminal = os.dup(2)
    prompt._debugger.cache_clear()
    monkeypatch.setattr(audience, "_advised", set())
    monkeypatch.setattr(breakpoints, "_skipped", set())
    monkeypatch.setattr(os, "_exit", lambda status: pytest.fail("the debugger wanted more input"))
    yield run
    os.close(terminal)


@pytest.mark.parametrize("history", ["cold", "primed", "repeated"])
def test_a_print_appears_once_with_its_label(attempt, history):
    result, printed = attempt(wrapper(printing), [], history=history)
    label = r"printing at \S*test_debugging.py:\d+, program"
    assert result.kind == "mismatch"
    assert re.fullmatch(rf"{label} \(0, 0, 0\): first: 0\n{label} \(1, 0, 0\): first: 4\n", printed)


def test_prints_can_be_limited_to_a_program_and_are_otherwise_hidden(attempt):
    assert attempt(wrapper(printing))[1] == ""
    (line,) = attempt(wrapper(printing), [], program=(1, 0, 0))[1].splitlines()
    assert line.endswith("program (1, 0, 0): first: 4")


def test_printf_is_labelled_with_its_block_and_thread(attempt):
    lines = attempt(wrapper(printing), [], program=(1, 0, 0), engine="ptx")[1].splitlines()
    assert lines and len(set(lines)) == len(lines)
    assert all(
        re.match(r"printing at \S+:\d+, block \(1, 0, 0\) thread \(\d+, 0, 0\): .*4$", x) for x in lines
    )


def test_a_line_that_printf_leaves_open_keeps_one_label(capsys):
    for label, text in [("a", "1 "), ("a", "2\n3"), ("b\x1b", "4\r##[error]\n")]:
        showing.show_labelled(label, [text])
    assert capsys.readouterr().out == "a: 1 2\na: 3\nb\\x1b: 4\\r# #[error]\n"


def test_a_program_outside_every_grid_is_refused():
    def replay(worker):
        worker.audience.hear("launched", "wide", [4, 1, 1])
        worker.audience.hear("launched", "tall", [1, 4, 1])

    attended(replay, (0, 3, 0))
    with pytest.raises(UsageError, match=r"\(1, 1, 0\) is outside every grid.* wide has \(4, 1, 1\); tall"):
        attended(replay, (1, 1, 0))


@pytest.mark.parametrize(("program", "first"), [(None, 0), ((1, 0, 0), 4)])
def test_a_breakpoint_in_a_kernel_stops_in_one_program(attempt, program, first):
    typed = ["p at.tolist(), odd.tolist(), FACTOR", "p source", "next", "next", "p scaled.shape", "up", "c"]
    result, printed = attempt(wrapper(stopping, 3, True, 4), typed, program=program, history="primed")
    at = list(range(first, first + 4))
    assert result.kind == "mismatch" and printed.count("(Pdb)") == len(typed)
    assert f"({at}, [False, True, False, True], 3)" in printed and f"x + array({at})" in printed
    assert "-> tl.store(y + at, scaled)" in printed and "(4,)" in printed and "double()" in printed


@pytest.mark.parametrize("kernel", [wrapper(stopping, 2, True, 4), wrapper(importing, 4)])
def test_a_forgotten_breakpoint_is_neither_a_failure_nor_a_pass(attempt, kernel):
    result, printed = attempt(kernel)
    assert result.status == "inconclusive" and "Triton cannot compile for a GPU" in result.message
    assert printed.count("was skipped") == 1
    with pytest.raises(Unsupported, match="gpuemu reproduce"), gpuemu.emulate():
        kernel(torch.ones(8, device="cuda"))


def test_a_breakpoint_that_a_constexpr_turns_off_is_none(attempt):
    result, printed = attempt(wrapper(stopping, 2, False, 4), [])
    assert (result.status, printed) == ("pass", "")


@pytest.mark.parametrize("stopping_calls", [range(1), range(8, 12)])
def test_a_breakpoint_that_only_some_calls_compile_keeps_a_campaign_from_passing(stopping_calls):
    calls = itertools.count()

    def double(x):
        return wrapper(stopping, 2, next(calls) in stopping_calls, 4)(x)

    found = gpuemu.fuzz(double, DOUBLE, iterations=12, device="emulated", framework="torch")
    assert found.passed >= found.needed and not (found.failed or found.ok)
