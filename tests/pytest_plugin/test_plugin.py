import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import project  # noqa: F401

TESTS = """
import gpuemu
from kernels import good, tail

def test_good():
    gpuemu.assert_valid(good)

def test_tail():
    gpuemu.assert_valid(tail)
"""


def run(folder, source, *options):
    folder.with_name("test_mine.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_it_costs_nothing_until_used(project):  # noqa: F811
    source = "import sys\ndef test(): assert not {'gpuemu', 'gpuemu_core', 'numpy'} & set(sys.modules)"
    assert run(project, source)[0] == 0


def test_one_line_fuzzes_and_fails_briefly(project):  # noqa: F811
    status, out = run(project, TESTS, "--gpuemu-iterations", "12", "--gpuemu-seed", "0x7")
    assert status == 1 and "1 failed, 1 passed" in out
    assert "/12 (cpu)" in out and "gpuemu reproduce 0x" in out and "assertions.py" not in out


def test_decorated_kernels_are_collected_under_xdist(project):  # noqa: F811
    status, out = run(project, "", "--gpuemu-kernels", "--gpuemu-iterations", "12", "-n", "2")
    assert status == 1 and "FAILED kernels.py::tail" in out and "1 failed, 1 passed" in out


def test_the_whole_run_can_be_emulated(project):  # noqa: F811
    project.with_name("conftest.py").write_text(
        "import torch\nassert torch.cuda.get_device_capability() == (8, 6)"
    )
    source = "import torch\ndef test(): assert torch.ones(2, device='cuda').is_cuda"
    assert run(project, source, "--gpuemu-emulate", "--gpuemu-arch", "sm_86")[0] == 0


def test_a_bad_option_is_one_line(project):  # noqa: F811
    status, out = run(project, TESTS, "--gpuemu-seed", "nope")
    assert status == 4 and "bad seed" in out and "Traceback" not in out


def test_skipping_every_kernel_is_not_a_pass(project):  # noqa: F811
    schemaless = "import gpuemu\n@gpuemu.validate(reference=abs)\ndef free(x): return abs(x)\n"
    project.write_text(schemaless)
    status, out = run(project, "def test(): pass", "--gpuemu-kernels")
    assert status == 1 and "checked nothing" in out
    project.write_text(schemaless + "@gpuemu.validate('relu')\ndef relu(x): return x * (x > 0)\n")
    status, out = run(project, "", "--gpuemu-kernels", "--gpuemu-iterations", "6")
    assert status == 0 and "1 passed, 1 skipped" in out


SWALLOWING = """
import threading, unittest
import pytest, torch, gpuemu
from tests.device.kernels import overrun, scale, swallow, unsupported

@pytest.fixture
def x():
    return torch.ones(4, device="cuda")

def falls_back(x):
    try:
        overrun(x)
    except gpuemu.KernelFault:
        pass

def test_bad_swallowed(x):
    swallow(overrun, x)

def test_good_after_a_bad_one(x):
    scale(x)

def test_bad_unsupported(x):
    swallow(unsupported, x)

def test_bad_wrapper_that_names_the_fault(x):
    falls_back(x)

def test_bad_thread(x):
    thread = threading.Thread(target=swallow, args=(overrun, x))
    thread.start()
    thread.join()

def test_bad_skipped(x):
    swallow(overrun, x)
    pytest.skip()

def test_good_raises(x):
    with pytest.raises(gpuemu.KernelFault):
        overrun(x)
    pytest.raises(gpuemu.KernelFault, overrun, x)
    with unittest.TestCase().assertRaises(gpuemu.KernelFault):
        overrun(x)

def test_good_except(x):
    with gpuemu.emulate():
        try:
            overrun(x)
        except gpuemu.KernelFault as fault:
            assert fault.kind == "out_of_bounds"

def test_good_campaign_that_should_fail():
    assert gpuemu.fuzz(overrun, "relu", iterations=2, framework="torch").failures
"""


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_swallowed_finding_fails_its_test(project, monkeypatch, workers):  # noqa: F811
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    status, out = run(project, SWALLOWING, "--gpuemu-emulate", "-n", workers)
    assert status == 1 and "5 failed, 4 passed" in out and "::test_good" not in out, out
    assert "out_of_bounds: the code caught this" in out
