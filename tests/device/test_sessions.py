"""Opening, nesting and leaving sessions, and what they report."""

import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.driver import DriverConfig

import gpuemu
from gpuemu_core.base.errors import UsageError
from gpuemu_core.model.observation import Launch
from gpuemu_device.archs import find_arch
from gpuemu_triton import plugin
from gpuemu_triton.compiled import specialisation
from gpuemu_triton.runtime import versions
from tests.device.kernels import scale, scale_kernel, session

PATCHED = [
    torch,
    torch._C,
    torch.cuda,
    torch.cuda.memory,
    torch.cuda.Stream,
    torch.accelerator,
    torch.autograd,
]
PATCHED += [DriverConfig, triton.JITFunction, triton.runtime.Autotuner]


def state():
    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    attributes = [
        {k: id(v) for k, v in vars(owner).items() if type(v) is not type(torch)} for owner in PATCHED
    ]
    return modes, attributes, torch.version.cuda, torch.get_default_device()


@pytest.mark.emulator
def test_leaving_restores_everything_even_after_an_error():
    with gpuemu.emulate():
        scale(torch.ones(3, device="cuda"))
    before = state()
    with pytest.raises(ZeroDivisionError), gpuemu.emulate():
        assert state() != before
        torch.set_default_device("cuda")
        x = scale(torch.ones(3))
        raise ZeroDivisionError
    assert state() == before
    assert not x.is_cuda and not scale_kernel.device_caches


@pytest.mark.emulator
def test_launches_are_recorded_and_a_specialisation_compiles_once(monkeypatch):
    with session():
        scale(torch.ones(40, device="cuda"))
    monkeypatch.setattr(specialisation, "compile_program", None)
    with session() as seen:
        assert scale(torch.ones(40, device="cuda")).tolist() == [2] * 40
        scale(torch.zeros(40, device="cuda"))
    assert seen.launches == [Launch("scale_kernel", (3,), {"BLOCK": 16})] * 2


def test_the_inner_session_rules_and_keeps_its_own_launches():
    with gpuemu.emulate("sm_80") as outer:
        x = torch.ones(3, device="cuda")
        with gpuemu.emulate("sm_100") as inner:
            assert torch.cuda.get_device_capability() == (10, 0)
            scale(scale(x))
        assert torch.cuda.get_device_capability() == (8, 0)
        scale(x)
    assert (len(outer.launches), len(inner.launches)) == (1, 2)


def test_what_a_module_captures_in_one_session_works_in_the_next():
    with gpuemu.emulate("sm_80"):
        from torch import Generator
        from torch.cuda import get_device_capability, is_available

        driver, weight = triton.runtime.driver.active, torch.ones(3, device="cuda")
    assert is_available() == torch.cuda.is_available()
    with gpuemu.emulate("sm_89"):
        assert get_device_capability() == (8, 9) and driver.get_current_target().arch == 89
        assert Generator("cuda").device.type == "cuda"
        assert scale(weight).tolist() == [2] * 3


def test_two_threads_emulate_at_once_while_a_third_sees_plain_torch():
    barrier, real = threading.Barrier(3, timeout=60), torch.cuda.is_available()

    def emulate(arch):
        with gpuemu.emulate(arch) as seen:
            barrier.wait()
            total = sum(scale(torch.ones(5, device="cuda")).sum().item() for _ in range(20))
            barrier.wait()
            return total, len(seen.launches), triton.runtime.driver.active.get_current_target().arch

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(emulate, ["sm_80", "sm_90"])
        barrier.wait()
        bystander = torch.cuda.is_available(), torch.Generator, torch.ones(1).device.type
        barrier.wait()
        assert list(results) == [(200, 20, 80), (200, 20, 90)]
    assert bystander == (real, torch._C.Generator, "cpu")


def test_to_device_shares_memory_and_never_touches_a_huge_storage():
    base = torch.empty(2**31 + 16, dtype=torch.uint8)
    rows = base.as_strided((2, 4), (2**31, 1)).fill_(3)
    with session() as seen:
        assert seen.to_device(rows) is rows and rows.is_cuda
        out = scale(rows)
        seen.check_written(out)
        seen.check_written(rows)
        assert out.tolist() == [[6] * 4] * 2
    from gpuemu_device.torch_cuda.storage import known

    assert known(rows).buffer.states is None


@pytest.mark.parametrize("spelling", ["sm_90", "SM90", "sm_90a", "90", "9.0", " sm_90 "])
def test_arch_spellings(spelling):
    assert find_arch(spelling).name == "sm_90"


def test_bad_requests_are_refused():
    with pytest.raises(UsageError, match="unknown arch 'sm_91'; did you mean 'sm_90'"):
        gpuemu.emulate("sm_91")
    with pytest.raises(UsageError, match="timeout must be a positive number"):
        gpuemu.emulate(timeout=0)


def test_the_interpreter_is_refused(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(UsageError, match="TRITON_INTERPRET"), gpuemu.emulate():
        pass


def test_the_interpreter_cannot_be_switched_on_inside_a_session(monkeypatch):
    with gpuemu.emulate():
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        assert isinstance(triton.jit(scale_kernel.fn), triton.JITFunction)


def test_without_the_frameworks_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(plugin, "_frameworks_installed", lambda *_: False)
    monkeypatch.setattr("gpuemu_cuda.plugin._installed", lambda: False)
    with pytest.raises(UsageError, match=r"\.\[triton\]"):
        gpuemu.emulate()
    assert [line.works for line in plugin.gpuemu_doctor()] == [False]


def test_an_untested_triton_is_warned_of(monkeypatch):
    with warnings.catch_warnings(action="error"), gpuemu.emulate():
        pass
    monkeypatch.setattr(triton, "__version__", "3.10.0+git1")
    with pytest.warns(RuntimeWarning, match="Triton 3.10.0.* is untested.* 3.6 to 3.9"), gpuemu.emulate():
        pass
    assert versions.untested("3.5.1", "2.13.0") and versions.untested("3.6.0", "2.9.1")


@pytest.mark.emulator
def test_doctor_runs_a_kernel():
    working = {line.name for line in plugin.gpuemu_doctor() if line.works}
    assert working == {"Triton", "emulator", "Triton's compiled code"}


@triton.jit
def arch_kernel(out):
    tl.store(out, 1 if tl.target_info.cuda_capability_geq(9, 0) else 0)


def test_each_arch_gets_its_own_specialisation():
    for arch, expected in [("sm_90", 1), ("sm_86", 0)]:
        with gpuemu.emulate(arch):
            out = torch.empty(1, device="cuda")
            arch_kernel[(1,)](out)
            assert out.item() == expected


def test_a_default_device_set_at_import_holds_for_that_module_only():
    module = {"__name__": "sets_default_device", "torch": torch}
    with gpuemu.emulate():
        exec("torch.set_default_device('cuda')\ndef make(): return torch.ones(1)", module)
    assert not module["make"]().is_cuda
    with gpuemu.emulate():
        assert module["make"]().is_cuda and not torch.ones(1).is_cuda


def test_a_compiler_first_loaded_inside_a_session_works_as_usual_afterwards():
    code = """
import torch, gpuemu
with gpuemu.emulate():
    torch.compile(lambda x: x + 1)(torch.ones(1, device="cuda"))
ask = torch.compile(lambda x: x + torch.cuda.is_available(), fullgraph=True, backend="eager")
assert ask(torch.zeros(1)).item() == torch.cuda.is_available()
assert torch.utils._triton.has_triton() == torch.cuda.is_available()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
