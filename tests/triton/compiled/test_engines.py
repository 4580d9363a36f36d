"""What only the real compiler knows, and what happens where it cannot be asked."""

import dataclasses

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.runtime.errors import OutOfResources

import gpuemu
from gpuemu_core.base.errors import BuildError, Unsupported, UsageError
from gpuemu_ptx.engine import runtime
from gpuemu_triton.compiled import specialisation
from tests.device.kernels import scale
from tests.triton.compiled import kernels

pytestmark = pytest.mark.emulator


def engines(session):
    return [run.engine for run in session.record().engine_runs]


@gluon.jit
def gluon_double(x, out, n, MASKED: gl.constexpr):
    at = gl.program_id(0) * 128 + gl.arange(0, 128, layout=gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(out + at, gl.load(x + at, mask=(at < n) | (not MASKED)) * 2, mask=at < n)


def double(x, masked=True):
    x = x.contiguous()
    out = torch.empty_like(x)
    gluon_double[(triton.cdiv(x.numel(), 128),)](x, out, x.numel(), masked)
    return out


def test_gluon_runs_as_compiled_code():
    op = gpuemu.Op("x[N] -> [N]", reference=lambda x: x * 2)
    found = gpuemu.fuzz(double, op, iterations=12)
    assert found.ok and list(found.engines["gluon_double"]) == ["ptx"]
    wrong = gpuemu.fuzz(lambda x: double(x, False), op, iterations=6)
    assert {failure.kind for failure in wrong.failures} == {"out_of_bounds"}
    with gpuemu.emulate(engine="ttir"), pytest.raises(Unsupported, match="Gluon"):
        double(torch.ones(4, device="cuda"))


@triton.jit
def swap_neighbours(x, out):
    at = tl.arange(0, 128)
    asm: tl.constexpr = "shfl.sync.bfly.b32 $0, $1, 1, 31, -1;"
    tl.store(out + at, tl.inline_asm_elementwise(asm, "=r,r", [tl.load(x + at)], tl.int32, True, 1))


def test_inline_ptx_that_needs_threads_gets_them():
    with gpuemu.emulate() as session:
        x = torch.arange(128, dtype=torch.int32, device="cuda")
        swap_neighbours[(1,)](x, out := torch.empty_like(x))
        assert out.tolist() == [each ^ 1 for each in range(128)] and engines(session) == ["ptx"]


def multiply(kernel=kernels.product, **options):
    a, b = torch.ones(64, 256, device="cuda").half(), torch.ones(256, 64, device="cuda").half()
    kernel[(1,)](a, b, out := torch.empty(64, 64, device="cuda"), 256, 64, 128, **options)
    return out


def test_blackwells_instructions_are_refused_by_name_and_leave_the_source_to_be_checked():
    with gpuemu.emulate("sm_100", engine="ptx"), pytest.raises(Unsupported, match="tcgen05"):
        multiply()
    with gpuemu.emulate("sm_100") as session, pytest.warns(RuntimeWarning, match="product was not checked"):
        assert multiply().eq(256).all() and engines(session) == ["ttir"]


@pytest.mark.parametrize("engine", ["auto", "ttir", "ptx"])
def test_too_much_shared_memory_is_refused_or_passed_over(engine):
    tuned = triton.autotune([triton.Config({}, num_stages=n) for n in (5, 2)], key=[])(kernels.product)
    with gpuemu.emulate("sm_86", engine=engine):
        assert multiply(tuned).eq(256).all() and tuned.best_config.num_stages == 2
        with pytest.raises(OutOfResources, match="shared memory"):
            multiply(num_stages=5)
    with gpuemu.emulate("sm_80", engine="ttir"):
        assert multiply(num_stages=5).eq(256).all()


@triton.jit(repr=lambda given: f"fill_{given.constants['N']}")
def fill(out, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), 1.0)


@pytest.mark.parametrize("engine", ["auto", "ptx"])
def test_repr_names_the_kernel(engine):
    with gpuemu.emulate(engine=engine) as session:
        assert fill[(1,)](torch.empty(4, device="cuda"), 4).name == session.launches[0].kernel == "fill_4"
        with pytest.raises(gpuemu.KernelFault, match=r"^fill_8 at"):
            fill[(1,)](torch.empty(4, device="cuda"), 8)


@triton.jit
def normalise(x, out, FAULT: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    values = tl.load(x + at).to(tl.float32)
    centred = values - tl.sum(values) / 256
    tl.store(out + at, centred / tl.sqrt(tl.sum(centred * centred) / (256 - FAULT)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_rounding_is_no_difference_but_other_code_is(dtype, monkeypatch):
    compile_to_ptx = specialisation.compile_to_ptx

    def miscompile(source, *rest):
        source = triton.compiler.ASTSource(source.fn, source.signature, {"FAULT": 8}, source.attrs)
        return compile_to_ptx(source, *rest)

    torch.manual_seed(0)
    for offset in (0, 1000):  # the second loses most of its digits
        with gpuemu.emulate() as session:
            x = (torch.randn(4, 256, device="cuda") + offset).to(dtype)
            normalise[(4,)](x, torch.empty_like(x), 0)
            assert engines(session) == ["ptx", "ttir"]
    monkeypatch.setattr(specialisation, "compile_to_ptx", miscompile)
    with gpuemu.emulate(), pytest.raises(gpuemu.KernelFault, match="compiled code differs") as raised:
        x = torch.randn(4, 256, device="cuda").to(dtype)
        normalise[(4,)](x, torch.empty_like(x), 1)
    assert (raised.value.kind, raised.value.details["argument"]) == ("mismatch", "out")


@triton.jit
def one_pass_deviation(x, out):
    values = tl.load(x + tl.program_id(0) * 512 + tl.arange(0, 512))
    mean = tl.sum(values) / 512
    tl.store(out + tl.program_id(0), tl.sqrt(tl.sum(values * values) / 512 - mean * mean))


@pytest.mark.parametrize("mean", [1000, 2000, 3000, 10_000])
def test_a_nan_that_rounding_decides_is_no_difference(mean):
    torch.manual_seed(0)
    with gpuemu.emulate() as session:
        one_pass_deviation[(256,)](
            torch.randn(256, 512, device="cuda") + mean, torch.empty(256, device="cuda")
        )
    assert not session.record().findings and engines(session)[-1] == "ttir"


def test_without_a_compiler_the_source_is_checked_and_the_rest_is_said(monkeypatch):
    def missing():
        raise BuildError("g++ is not installed")

    monkeypatch.setattr(runtime, "library", missing)
    with gpuemu.emulate() as session, pytest.warns(RuntimeWarning, match=r"g\+\+ is not installed"):
        assert scale(torch.ones(7, device="cuda"), dtype=torch.int8).sum() == 14
        assert engines(session) == ["ttir"]


def test_an_unknown_engine_is_named(cli):
    with pytest.raises(UsageError, match="unknown engine 'sass'"):
        gpuemu.emulate(engine="sass")
    assert cli("run", "--engine", "sass", "script.py")[0] == 2


@triton.jit
def open_choices(x, out, ticket, exact, HOW: tl.constexpr):
    rows, columns = tl.arange(0, 32), tl.arange(0, 64)
    values = tl.load(x + rows[:, None] * 64 + columns)
    if HOW == "any of the ties":
        tl.store(out + rows, tl.argmax(tl.floor(values), 1, tie_break_left=False))
    if HOW == "last bits":
        tl.store(out + rows, tl.sum(values, 1).to(tl.int32, bitcast=True) & 255)
    if HOW == "tickets":
        tl.store(out + tl.atomic_add(ticket + rows * 0, 1), rows)
    if HOW == "prints":
        tl.device_print("once", tl.program_id(0))
    tl.store(exact + rows, tl.max(values, 1))


@pytest.mark.parametrize("how", ["any of the ties", "last bits", "tickets", "prints"])
def test_what_the_language_leaves_open_is_no_difference_and_hides_none(how, monkeypatch, capsys):
    def launch(**options):
        torch.manual_seed(0)
        out, ticket = (torch.zeros(32, dtype=torch.int32, device="cuda") for _ in range(2))
        x = torch.randn(32, 64, device="cuda")
        open_choices[(1,)](x, out, ticket, torch.empty(32, device="cuda"), how, **options)

    with gpuemu.emulate() as session:
        launch()
        assert engines(session) == ["ptx", "ttir"]
        assert capsys.readouterr().out.count("once") == (how == "prints")
    compile_to_ptx = specialisation.compile_to_ptx

    def miscompile(*given):
        compiled = compile_to_ptx(*given)
        return dataclasses.replace(compiled, ptx=compiled.ptx.replace("max.f32", "min.f32"))

    monkeypatch.setattr(specialisation, "compile_to_ptx", miscompile)
    with gpuemu.emulate(), pytest.raises(gpuemu.KernelFault, match=r"32 of 32 elements wrong.* exact\["):
        launch(num_warps=2)
