"""`gpuemu run`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HEADER = """
import sys, torch
from tests.device.kernels import overrun, scale, scale_kernel, swallow, unsupported
x = torch.ones(4, device="cuda")
"""
OVERRUN = "scale_kernel[(1,)](x, x, 9, 2.0, BLOCK=16)"


@pytest.fixture
def script(tmp_path):
    def write(body, name="script.py", **options):
        path = tmp_path / name
        path.write_text(HEADER + body, **options)
        return path

    return write


@pytest.mark.emulator
def test_a_script_gets_its_own_flags_and_its_neighbours(cli, script):
    script("value = 7", "neighbour_of_script.py")
    path = script(
        "import neighbour_of_script as n\n"
        "print(__name__, n.value, sys.argv[1:], torch.cuda.get_device_capability(), scale(x).tolist())"
    )
    status, out, err = cli("run", "--arch", "sm_80", path, "--arch", "x", "-m", "--", "--help")
    assert out == "__main__ 7 ['--arch', 'x', '-m', '--', '--help'] (8, 0) [2.0, 2.0, 2.0, 2.0]\n"
    assert (status, err) == (
        0,
        "gpuemu: engines: ttir ran 1 launch; ptx ran 1 launch\n"
        "gpuemu: emulated sm_80: 1 launch of 1 kernel, 0 findings\n",
    )


def test_a_script_saved_on_windows(cli, script):
    assert cli("run", script("print(x.is_cuda)", encoding="utf-8-sig", newline="\r\n"))[:2] == (0, "True\n")


@pytest.mark.parametrize(
    ("body", "status", "shown"),
    [
        ("sys.exit(7)", 7, "launched no kernel"),
        ("sys.exit('gave up')", 1, "gave up"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("import nothing_of_that_name", 1, "ModuleNotFoundError"),
        ("def broken(:", 1, "SyntaxError"),
        ("torch.cuda.CUDAGraph().raw_cuda_graph()", 3, "native handles"),
        (OVERRUN, 1, "finding: out_of_bounds"),
        (f"try: {OVERRUN}\nexcept Exception: pass", 1, "finding: out_of_bounds"),
        ("swallow(overrun, x); sys.exit(256)", 1, "finding: out_of_bounds"),
        ("swallow(unsupported, x)", 3, "not checked: unsupported_kernel at"),
        ("swallow(overrun, x); unsupported(x)", 1, "finding: out_of_bounds"),
        ("import gpuemu\nwith gpuemu.emulate(): swallow(overrun, x)", 1, "finding: out_of_bounds"),
        ("print(scale(x, skip=1).sum().item())", 1, "finding: uninitialised_read"),
    ],
)
def test_exit_status(cli, script, body, status, shown):
    result = cli("run", script(body))
    assert result[0] == status and shown in result[2]
    assert "gpuemu_triton" not in result[2] and "gpuemu_device" not in result[2]


def test_threads_of_the_script_are_emulated(cli, script):
    path = script(
        "import threading, concurrent.futures as futures\n"
        "threading.Timer(0.05, scale, [x]).start()\n"
        "pool = futures.ThreadPoolExecutor(1)\n"
        "print(pool.submit(lambda: scale(x).device).result())\n"
        "pool.shutdown()"
    )
    status, out, err = cli("run", path)
    assert (status, out) == (0, "cuda:0\n") and "2 launches" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["scirpt.py"], "did you mean 'script.py'"),
        (["-m", "pytets"], "did you mean 'pytest'"),
        (["-m", "json.nothing"], "No module named json.nothing"),
        (["pytest"], "gpuemu run -m pytest"),
        (["--arch", "sm90x", "script.py"], "did you mean 'sm_90'"),
        ([], "Missing argument"),
    ],
)
def test_bad_usage(cli, script, monkeypatch, arguments, message):
    monkeypatch.chdir(script("").parent)
    status, _, err = cli("run", *arguments)
    assert status == 2 and message in err and err.count("\n") == 1


def test_a_cuda_only_test_suite_and_its_child_processes(tmp_path):
    (tmp_path / "test_cuda.py").write_text(
        """
import subprocess, sys
import pytest, torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

def test_here():
    assert torch.ones(1).cuda().is_cuda

def test_in_a_child():
    code = "import torch; assert torch.cuda.get_device_capability(torch.ones(1).cuda().device) == (8, 6)"
    subprocess.run([sys.executable, "-c", code], check=True)
"""
    )
    command = [sys.executable, "-m", "gpuemu", "run", "--arch", "sm_86", "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "2 passed" in done.stdout, done.stdout + done.stderr


CHILDREN = """
import multiprocessing, os, subprocess, sys, time
from concurrent.futures import ThreadPoolExecutor

def work(number, wait=0):
    import torch
    from tests.device.kernels import scale_kernel, swallow
    time.sleep(wait)
    x = torch.ones(number, device="cuda")
    swallow(lambda: scale_kernel[(1,)](x, x, 16, 2.0, BLOCK=16))

def in_a_block(number):
    import gpuemu
    with gpuemu.emulate():
        work(number)
"""


def run_program(tmp_path, *arguments):
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-m", "gpuemu", "run", *arguments]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert not list(tmp_path.glob("gpuemu-run-*"))
    return done


def test_a_finding_in_any_child_is_counted(tmp_path):
    main = """
if __name__ == "__main__":
    for number, method in ((1, "fork"), (2, "spawn")):
        child = multiprocessing.get_context(method).Process(target=work, args=(number,))
        child.start()
        child.join()
        assert child.exitcode == 0
    own = {"PYTHONPATH": os.environ["PYTHONPATH"].rpartition(os.pathsep)[2]}
    subprocess.run([sys.executable, "-c", "import main, os; main.in_a_block(3); os._exit(0)"], check=True, env=own)
    if not os.fork():
        work(4)
        sys.exit()
    assert os.wait()[1] == 0
    ThreadPoolExecutor(1).submit(work, 5, 0.2)
"""
    (tmp_path / "main.py").write_text(CHILDREN + main)
    done = run_program(tmp_path, "main.py")
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert done.stderr.count("5 findings") == done.stderr.count("gpuemu: emulated") == 1
    assert all(f"loads x at offset {number}," in done.stderr for number in range(1, 6))


@pytest.mark.parametrize(
    "ending",
    ["work(1); os._exit(0)", "multiprocessing.get_context('fork').Process(target=work, args=(1, 1)).start()"],
)
def test_a_finding_counts_however_the_script_ends(tmp_path, ending):
    (tmp_path / "main.py").write_text(CHILDREN + ending)
    done = run_program(tmp_path, "main.py")
    assert done.returncode == 1 and "finding: out_of_bounds" in done.stderr


def test_a_finding_in_an_xdist_worker_is_counted(tmp_path):
    (tmp_path / "test_it.py").write_text(CHILDREN + "def test(): work(1)")
    done = run_program(tmp_path, "-m", "pytest", "-n", "1", "-p", "no:hypothesispytest")
    assert done.returncode == 1 and "1 passed" in done.stdout and "finding: out_of_bounds" in done.stderr
