"""Any number of processes gives one result, and leaves nothing behind."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from gpuemu_core.fuzz import isolation
from gpuemu_core.fuzz.driver import drive
from gpuemu_core.fuzz.ledger import Ledger, left_of, ration_of
from gpuemu_core.fuzz.pool import Pool
from gpuemu_core.model.options import Job, Options
from gpuemu_core.model.steps import Step
from gpuemu_core.store import failures, tensors
from gpuemu_core.store.failures import Store

MORE = """
import os, pathlib
with open("imports", "a") as log:
    print(os.getpid(), file=log)

def noted(kernel):
    def call(x, w):
        with open("callers", "a") as log:
            print(os.getpid(), file=log)
        return kernel(x, w)
    return call

noted_tail, noted_segfaults = noted(tail), noted(segfaults)

def shares_a_file(x, w):
    mine = str(os.getpid())
    pathlib.Path("scratch").write_text(mine)
    time.sleep(0.01)
    return x * w * (pathlib.Path("scratch").read_text() == mine)

def slow_then_wrong(x, w):
    time.sleep(0.02)
    return x - w
"""
HELPER_THREAD = """
import concurrent.futures
helper = concurrent.futures.ThreadPoolExecutor(1)
helper.submit(int).result()

@noted
def uses_a_thread(x, w):
    time.sleep(0.02)
    return helper.submit(np.multiply, x, w).result()
"""


@pytest.fixture
def kernels(project):
    project.write_text(project.read_text() + MORE)
    # The narrow dtypes take a second to load.
    project.with_name("pyproject.toml").write_text("[tool.gpuemu]\ndtypes = 'float32'")
    return project


def pids(name):
    path = Path(name)
    found = set(path.read_text().split())
    path.unlink()
    return found


def is_gone(pid):
    try:
        return ") Z" in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


def taken_store():
    """Every file, but for the time at which it was made. The store is emptied."""
    found = {}
    for path in Store().folder.iterdir():
        document = json.loads(tensors.read_metadata(path)["gpuemu"])
        found[path.name] = {**document, "created": None}
        path.unlink()
    return found


@pytest.mark.parametrize("kernel", ["noted_tail", "noted_segfaults"])
def test_three_processes_give_what_one_does(cli, kernels, kernel):
    arguments = ("fuzz", f"kernels.py:{kernel}", "--op", "kernels.py:scaling", "-n", 24, "--json")
    status, alone, _ = cli(*arguments, "--jobs", 1)
    stored, _, _ = taken_store(), pids("callers"), pids("imports")
    assert status == 1 and 1 < len(stored) == json.loads(alone)["failed"] < 24
    assert cli(*arguments, "--jobs", 3)[:2] == (1, alone) and taken_store() == stored
    callers, imports = pids("callers"), pids("imports")
    assert len(callers) >= 3 and len(imports) == 1  # even after a crash
    assert not any(Path("/proc", pid).exists() for pid in callers | imports)


def test_a_case_that_only_ran_ahead_leaves_nothing(kernels):
    seen = []

    def stop():
        if len(seen) == 6:
            # By now the others have failed too.
            while len(list(Store().folder.glob(".*/*/0x*"))) < 2:
                time.sleep(0.01)
            return "enough"

    with Pool(jobs=3) as pool:
        pool.open(Job("kernels.py:slow_then_wrong", "kernels.py:scaling", Options(dtypes=("float32",))))
        result = drive(pool, seen.append, stop)
    assert result.failed == 6
    assert {str(path) for path in Store().folder.iterdir()} == {case.stored for case in result.failures}


def test_a_failure_that_is_being_stored_at_ctrl_c_is_shown(kernels, monkeypatch):
    monkeypatch.setattr(failures, "sync_folder", mock.Mock(side_effect=KeyboardInterrupt))
    with Pool(jobs=1) as pool:
        pool.open(Job("kernels.py:slow_then_wrong", "kernels.py:scaling", Options(dtypes=("float32",))))
        result = drive(pool)
    assert result.stopped == "interrupted"
    assert [str(path) for path in Store().paths()] == [case.stored for case in result.failures] != []


def test_a_right_kernel_is_not_blamed_for_a_file_that_processes_share(cli, kernels, caplog):
    status, out, _ = cli("fuzz", "shares_a_file", "--op", "scaling", "-n", 12, "--jobs", 3)
    assert status == 0 and "Passed" in out and not Store().paths()
    assert "starts again in one process" in caplog.text


def test_a_module_with_a_thread_is_imported_again_and_not_forked(cli, kernels):
    kernels.write_text(kernels.read_text() + HELPER_THREAD)
    arguments = ("--op", "kernels.py:scaling", "-n", 20, "--timeout", 5, "--jobs", 2)
    assert cli("fuzz", "kernels.py:uses_a_thread", *arguments)[0] == 0
    imports = pids("imports")
    assert pids("callers") <= imports and all(map(is_gone, imports))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interruption_leaves_no_process_and_no_unseen_failure(kernels, stop):
    code = "import signal, gpuemu.cli; signal.signal(signal.SIGINT, signal.default_int_handler); gpuemu.cli.main()"
    command = [sys.executable, "-c", code, "fuzz", "kernels.py:noted_tail", "--op", "kernels.py:scaling"]
    with subprocess.Popen([*command, "-n", "100000", "-j", "3", "--json"], stdout=subprocess.PIPE) as process:
        while len(Store().paths()) < 5 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(stop)
        out = process.stdout.read()
    workers, deadline = pids("callers") | pids("imports"), time.monotonic() + 20
    while not all(map(is_gone, workers)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert len(workers) > 3 and all(map(is_gone, workers))
    if stop == signal.SIGINT:
        shown = {case["stored"] for case in json.loads(out)["failures"]}
        assert process.returncode == 130 and shown == {str(path) for path in Store().folder.iterdir()}


IN_PYTHON = """
import json, os, sys, threading, warnings
import numpy as np
import gpuemu

np.ones((300, 300)) @ np.ones((300, 300))  # BLAS starts its threads
calls, width = [], 64
op = gpuemu.Op("x[B, H] -> [B, H]", lambda x: x * 2, dims={"H": range(1, 600), "B": range(1, 9)}, dtypes=["float32"])
kernel = lambda x: (calls.append(1), x + x * (x.shape[1] <= width))[1]

forked = gpuemu.fuzz(kernel, op, 20, jobs=2)
assert not calls and forked.failed
assert forked.to_json(every_case=True) == gpuemu.fuzz(kernel, op, 20).to_json(every_case=True) and calls
try:
    os.waitpid(-1, os.WNOHANG)
    sys.exit("a process is left")
except ChildProcessError:
    calls.clear()

threading.Thread(target=threading.Event().wait, daemon=True).start()
with warnings.catch_warnings(record=True) as said:
    assert gpuemu.fuzz(kernel, op, 5, jobs=2).cases and calls
assert "other threads" in str(said[0].message)
"""


def test_python_forks_only_when_asked_and_when_that_is_safe(tmp_path):
    variables = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    subprocess.run([sys.executable, "-c", IN_PYTHON], check=True, cwd=tmp_path, env=variables)


def test_a_worker_that_keeps_growing_is_replaced(kernels, monkeypatch):
    monkeypatch.setattr(isolation, "_WARM_STEPS", 2)
    monkeypatch.setattr(isolation, "_MOST_GROWTH", 40 << 20)
    hoards = "kept = []\n@noted\ndef hoards(x, w):\n    kept.append(b'x' * (4 << 20))\n    return x * w"
    kernels.write_text(kernels.read_text() + hoards)
    with Pool(jobs=1) as pool:
        pool.open(Job("kernels.py:hoards", "kernels.py:scaling", Options(16, dtypes=("float32",))))
        assert drive(pool).ok
    assert 2 <= len(pids("callers")) <= 4


def test_cases_that_are_settled_ahead_spend_what_one_purse_would():
    """The engine's part is played by one launch a case, which earns 0.01 and could be checked for 0.2."""
    ledger, window, checks, firsts = Ledger(), 8, 0, 0
    for number in range(1000):
        step, *_ = (ledger.allow(Step(at)) for at in range(number, number + window))
        ration = ration_of(step.allowance)
        ration.credit += 0.01
        if "owed" not in ration.checked:
            firsts += 1
            ration.checked.add("owed")
        elif ration.credit >= 0.2:
            checks, ration.credit = checks + 1, ration.credit - 0.2
        ledger.settle(step, left_of(ration, step.allowance))
    assert firsts == window and 0.9 * 11 < 0.2 * checks <= 11
