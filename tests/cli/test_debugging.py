"""Breakpoints and prints in a kernel's Python: shown once by `reproduce`, and in nobody's way elsewhere."""

import contextlib
import io
import json
import os
import pty
import signal
import subprocess
import sys
import termios
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import gpuemu
from gpuemu_core.base import pauses
from gpuemu_core.store.failures import Store

KERNELS = """
import ctypes, logging, os, pdb, sys
import numpy as np
import gpuemu

def doubled(x):
    print("the reference has", x.dtype)
    IN_REFERENCE
    return 2 * x

double = gpuemu.Op("x[N] -> [N]", doubled, dims={"N": range(2, 9)}, dtypes=["float32"])

@gpuemu.validate(double)
def wrong(x):
    print("the kernel has", x.tolist())
    print("an aside", file=sys.stderr); logging.getLogger("mine").error("a log")
    os.write(1, b"native output\\n")
    y = 3 * x
    IN_KERNEL
    y = y + 0
    return y

class Layer:
    def plain(self, x):
        return 2 * x

    @gpuemu.validate(reference=plain)
    def forward(self, x):
        return wrong.__wrapped__(x)
"""
FIRST = """
import numpy as np
calls = []
def softmax(x):
    calls.append(print("call", len(calls)))
    e = np.exp(x.astype("float64") - x.max(-1, keepdims=True))
    return (e / e.sum(-1, keepdims=True) + (len(calls) == 1)).astype(x.dtype)
"""
MODULE = """
import torch
class {}(torch.nn.Module):
    def forward(self, x):
        breakpoint()
        return {}
"""
PROMPT = "(Pdb) "


def write(kernel="pass", reference="pass"):
    Path("kernels.py").write_text(KERNELS.replace("IN_KERNEL", kernel).replace("IN_REFERENCE", reference))


def stored():
    return {path: path.read_bytes() for path in Store().folder.rglob("*")}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    Path("pyproject.toml").write_text("")
    write()


@pytest.fixture
def failures():
    """By history, the seed of a stored failure."""
    kernel = gpuemu.load("kernels.py:wrong")
    return {case.history: hex(case.seed) for case in gpuemu.fuzz(kernel, iterations=12).failures}


@pytest.fixture
def typing(cli):
    """`reproduce`, with these commands piped in."""

    def run(commands, *arguments):
        Path("typed").write_text("".join(f"{command}\n" for command in commands))
        usual = os.dup(0)
        with open("typed") as typed:
            os.dup2(typed.fileno(), 0)
        try:
            return cli("reproduce", *arguments)
        finally:
            os.dup2(usual, 0)
            os.close(usual)

    return run


@pytest.mark.parametrize("history", ["primed", "repeated"])
def test_prints_come_once_from_the_cases_own_call(cli, failures, forked_workers, history):
    status, out, err = cli("reproduce", failures[history], "--json")
    own = gpuemu.Case.from_seed(gpuemu.load("kernels.py:double"), int(failures[history], 16)).inputs["x"]
    assert (status, json.loads(out)["kind"]) == (1, "mismatch")
    assert err.splitlines() == [
        f"the kernel has {own.tolist()}",
        "an aside",
        "a log",
        "native output",
        "the reference has float64",
    ]


def test_each_breakpoint_stops_once_and_the_verdict_is_the_kernels_own(typing, failures):
    write("breakpoint()", "pdb.set_trace()")
    commands = [
        "p (y == 3 * x).all()",
        "!y = 2 * x",
        "next",
        "where",
        "next",
        "next",
        "p x.dtype",
        "continue",
    ]
    status, out, err = typing(commands, failures["primed"], "--json")
    assert (status, json.loads(out)["kind"]) == (1, "mismatch")
    assert err.count(PROMPT) == len(commands) and "True" in err and "dtype('float64')" in err
    assert "-> return y" in err and "gpuemu_core" not in err
    assert "the verdict is of a run without the debugger; under it, the case gave pass" in err


@pytest.mark.parametrize("commands", [["quit"], []])
def test_quitting_is_no_verdict_and_stores_nothing(typing, commands):
    write("try:\n        breakpoint()\n        y += 0\n    except BaseException: print('caught')")
    status, out, err = typing(commands, "0x41a2b9578a2c9ab1", "--kernel", "kernels.py:wrong", "--json")
    assert (status, json.loads(out)["status"], stored()) == (3, "inconclusive", {})
    assert "Traceback" not in err and "(Pdb) caught" not in err


def test_pythonbreakpoint_is_obeyed(typing, failures, forked_workers, monkeypatch):
    write("breakpoint()")
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    status, _, err = typing([], failures["primed"])
    assert status == 1 and PROMPT not in err and "breakpoint" not in err
    Path("spy.py").write_text(
        "import sys\ndef hook():\n    print('stopped in', sys._getframe(1).f_code.co_name)"
    )
    monkeypatch.setenv("PYTHONBREAKPOINT", "spy.hook")
    status, _, err = typing([], failures["primed"])
    assert status == 1 and err.count("stopped in wrong") == 1


def test_a_breakpoint_that_only_an_earlier_call_reaches_stops_there(typing, failures):
    write("if not vars(wrong).setdefault('seen', []): wrong.seen.append(1); breakpoint()")
    status, _, err = typing(["continue"], failures["primed"])
    assert status == 1 and err.count(PROMPT) == 1 and "only gpuemu's other calls reached" in err


def test_a_kernel_that_then_dies_has_stopped_and_printed(typing, failures):
    write("breakpoint()\n    ctypes.string_at(0)")
    status, out, err = typing(["continue"], failures["repeated"])
    assert status == 1 and "SIGSEGV" in out
    assert err.count(PROMPT) == err.count("the kernel has") == 1


@pytest.mark.parametrize("name", ["wrong", "layer"])
def test_a_live_call_stops_once(typing, name):
    kernels = gpuemu.load("kernels.py:__dict__")
    (kernels["wrong"] if name == "wrong" else kernels["Layer"]().forward)(np.ones(5, "float32"))
    gpuemu.flush()
    (record,) = Store().listing().records
    write("breakpoint()")
    status, _, err = typing(["p x.shape", "continue"], hex(record.case.seed))
    assert status == 1 and "(5,)" in err and (err.count(PROMPT), err.count("the kernel has")) == (2, 1)


def test_a_fault_of_the_first_call_shows_that_call(cli, forked_workers):
    Path("first.py").write_text(FIRST)
    assert "on the kernel's first call" in cli("fuzz", "first.py:softmax", "-n", 1)[1]
    status, _, err = cli("reproduce", Store().paths()[0])
    assert (status, err) == (1, "call 0\n")


def test_a_candidate_and_its_problem_each_stop_once(cli, typing):
    Path("problem.py").write_text(
        MODULE.format("Model", "x + x") + "def get_inputs(): return [torch.ones(4)]"
    )
    Path("a.py").write_text(MODULE.format("ModelNew", "x + x + x"))
    _, out, err = cli("judge", "problem.py", "a.py", "--json")
    result = json.loads(out)
    assert result["cause"] != "crash" and err.count("was skipped") == len(err.splitlines()) == 2
    status, _, err = typing(["p x.device.type", "continue", "p x.dtype", "quit"], result["seed"])
    assert status == 3 and err.count(PROMPT) == 4 and "'cuda'" in err and "torch.float64" in err


def test_a_terminal_gets_a_prompt_that_no_timeout_or_ctrl_c_ends(cli):
    cli("fuzz", "kernels.py:wrong", "-n", 1, "--timeout", 0.5)
    write("breakpoint()")
    ours, theirs = pty.openpty()
    code = "import signal, gpuemu.cli; signal.signal(signal.SIGINT, signal.default_int_handler); gpuemu.cli.main()"
    command = [sys.executable, "-c", code, "reproduce", Store().paths()[0]]
    modes = termios.tcgetattr(theirs)

    def read_past(text):
        seen = ""
        while text not in seen:
            seen += os.read(ours, 4096).decode()
        return seen

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        read_past(PROMPT)
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in read_past(PROMPT)
        os.write(ours, b"continue\n")
        assert "timeout" not in read_past("mismatch")
        assert process.wait() == 1 and termios.tcgetattr(ours) == modes
    os.close(ours)


def test_campaigns_skip_a_breakpoint_and_hide_prints_and_say_so_once(cli, forked_workers):
    write("pdb.set_trace(); y = 2 * x", "breakpoint()")
    status, _, err = cli("fuzz", "kernels.py:wrong", "-n", 40, "--jobs", 2)
    assert (status, stored()) == (0, {})
    assert sorted(line.partition(";")[0] for line in err.splitlines()) == [
        'gpuemu: kernels.py:7 prints "the reference has", and a campaign hides prints',
        "gpuemu: the breakpoint at kernels.py:19 was skipped",
        "gpuemu: the breakpoint at kernels.py:8 was skipped",
    ]


def test_minimize_skips_a_breakpoint(cli, failures, forked_workers):
    write("breakpoint()")
    status, out, err = cli("minimize", failures["primed"])
    assert status == 1 and "mismatch" in out and len(err.splitlines()) == 1 and "was skipped" in err


def test_a_campaign_from_python_leaves_its_process_as_it_was(capsys):
    write("breakpoint(); y = 2 * x")
    before = sys.stdout, sys.stderr, sys.breakpointhook
    assert gpuemu.fuzz(gpuemu.load("kernels.py:wrong"), iterations=5).ok
    out, err = capsys.readouterr()
    assert out == "" and err.count("was skipped") == 1 and "an aside" not in err
    assert before == (sys.stdout, sys.stderr, sys.breakpointhook)


@contextlib.contextmanager
def campaign_in_a_call():
    """In another thread. Its kernel returns when the block ends."""
    entered, released = threading.Event(), threading.Event()

    def waits(x):
        entered.set()
        released.wait()
        return 2 * x

    op = gpuemu.Op("x[N] -> [N]", lambda x: 2 * x, dims={"N": 4}, dtypes=["float32"])
    thread = threading.Thread(target=lambda: gpuemu.fuzz(waits, op, iterations=1))
    thread.start()
    entered.wait()
    try:
        yield
    finally:
        released.set()
        thread.join()


def test_a_campaign_hides_no_print_of_the_programs_other_threads(capsys):
    with campaign_in_a_call():
        gpuemu.fuzz(gpuemu.load("kernels.py:wrong"), iterations=1)
        print("after its own campaign")
        later = threading.Thread(target=lambda: print("from a new thread"))
        later.start()
        later.join()
    assert capsys.readouterr().out == "after its own campaign\nfrom a new thread\n"


def test_a_campaign_brings_back_no_stream_that_the_program_has_left(capsys):
    with contextlib.ExitStack() as campaign, contextlib.redirect_stdout(io.StringIO()):
        campaign.enter_context(campaign_in_a_call())
    print("seen")
    assert capsys.readouterr().out == "seen\n"


def test_a_test_of_one_case_keeps_its_prints_and_breakpoints(capsys, monkeypatch):
    write("breakpoint(); y = 2 * x")
    monkeypatch.setattr(sys, "breakpointhook", lambda: print("stopped"))
    case = gpuemu.Case.from_seed(gpuemu.load("kernels.py:double"), 0x41A2B9578A2C9AB1)
    gpuemu.assert_valid(gpuemu.load("kernels.py:wrong"), case)
    out = capsys.readouterr().out
    assert all(words in out for words in ("the kernel has", "stopped", "the reference has"))


def test_a_kernels_words_are_no_commands_to_a_terminal_or_a_runner(cli, forked_workers):
    Path("::error::k.py").write_text(FIRST.replace('"call"', r'"##[error]\x1b[2J"'))
    status, out, err = cli("fuzz", "./::error::k.py:softmax", "-n", 1)
    assert status == 1 and r"# #[error]\x1b[2J" in err
    assert not any(line.lstrip().startswith("::") for line in (out + err).splitlines())


@pytest.mark.parametrize("given", ["", "-1", "1,2,3,4", "x", "1,,2", "²"])
def test_a_bad_program_is_refused(cli, given):
    status, _, err = cli("reproduce", "0x1", "--kernel", "kernels.py:wrong", f"--program={given}")
    assert status == 2 and "X, X,Y or X,Y,Z" in err


def test_the_clock_stands_still_in_a_pause(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(pauses, "time", type("Time", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(pauses._Clock, "state", [0.0])
    with pauses.paused():
        now[0] += 50
        assert pauses.running_time() == 100
    now[0] += 1
    assert pauses.running_time() == 101
