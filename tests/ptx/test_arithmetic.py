"""What the conformance record cannot show: refusals, other processors, and approximations everywhere."""

import ctypes
import math
import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from gpuemu_device.llvm import floats
from gpuemu_device.llvm.builder import Function
from gpuemu_device.llvm.jit import Routine
from gpuemu_ptx.arithmetic import reals, shortcuts
from gpuemu_ptx.arithmetic.table import operation, operation_of
from gpuemu_ptx.syntax.model import BITS
from gpuemu_ptx.syntax.parser import parse_statements
from tests.ptx.conformance.inputs import Seeded
from tests.ptx.conformance.scalar.operands import operands


def write_loop(fn, opcode, arity):
    """Rows of operands at the first argument, results at the second, and their number in the third."""
    found, (sources, results, count) = operation_of(opcode, arity + 1), fn.arguments
    with fn.loop(count) as index:
        values = [
            (sources + (count * row + index) * 8).load(f"i{BITS[each]}")
            for row, each in enumerate(found.sources)
        ]
        (results + index * 8).store(found.compute(*values).to("i64"))
    fn.give(0)


def compute(opcode, rows):
    # A new function each time, so that the routine is written again.
    address = Routine(lambda fn: write_loop(fn, opcode, len(rows)), 3).address()
    rows, results = np.ascontiguousarray(rows, np.uint64), np.zeros(len(rows[0]), np.uint64)
    ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(address)(rows.ctypes.data, results.ctypes.data, len(results))
    return results


def without_avx512(monkeypatch):
    monkeypatch.setattr(shortcuts, "vector_registers", lambda: (16, 32))


def without_f16c(monkeypatch):
    for module in (floats, reals):
        monkeypatch.setattr(module, "converts_halves", lambda: False)


@pytest.mark.parametrize(
    "statement",
    [
        "add.rn.s32 d, a, b",
        "add.s32 d, a",
        "add.s32 d, a, b, c",
        "add.sat.u32 d, a, b",
        "add.rn.rz.f32 d, a, b",
        "add.ftz.f64 d, a, b",
        "add.approx.f32 d, a, b",
        "add.rz.f16 d, a, b",
        "add.f32x2 d, a, b",
        "add.s32 d, a.b0, b",
        "fma.f32 d, a, b, c",
        "fma.rn.oob.f16 d, a, b, c",
        "max.f32 d, a, b, c",
        "mul.wide.s64 d, a, b",
        "setp.lo.s32 p, a, b",
        "sin.approx.f64 d, a",
        "cvt.f16.f32 d, a",
        "cvt.rn.s32.f32 d, a",
        "cvt.rs.f16x2.f32 d, a, b, c",
        "cvt.rn.satfinite.e2m1x2.f32 d, a, b",
        "vadd.u32.u32.u32.sat d, a, b",
        "vadd.s32.s32.s32.min d, a, b, c",
        "vadd.s32.s32.s32 d, -a, b",
        "vadd4.u32.u32.u32 d, a.b9210, b, c",
        "vmad.u32.u32.u32 d, a, b, c",
        "mov.b32 d, a",
    ],
)
def test_a_form_that_is_not_implemented_is_not_taken_for_another(statement):
    known, unknown = parse_statements(f".reg .b32 a, b, c, d; .reg .pred p; add.s32 d, a, b; {statement};")
    assert operation(known) is not None
    assert operation(unknown) is None


ON_HALVES = {
    "cvt.rn.f16.f32": ["f32"],
    "cvt.rm.f16.f32": ["f32"],
    "cvt.rz.f16.f64": ["f64"],
    "cvt.rp.f16.s64": ["i64"],
    "cvt.f32.f16": ["f16"],
    "cvt.rn.satfinite.e4m3x2.f32": ["f32"] * 2,
    "cvt.rn.f16x2.e4m3x2": ["i16"],
    "fma.rn.ftz.f16x2": ["f16x2"] * 3,
    "mul.f16": ["f16"] * 2,
}


@pytest.mark.parametrize("opcode", ON_HALVES)
def test_halves_are_the_same_on_a_processor_that_cannot_convert_them(opcode, monkeypatch):
    rows = operands(Seeded(opcode), 20_000, ON_HALVES[opcode])
    native = compute(opcode, rows)
    without_f16c(monkeypatch)
    np.testing.assert_array_equal(compute(opcode, rows), native)


@pytest.mark.parametrize("name", ["add", "mul", "fma", "div", "sqrt"])
@pytest.mark.parametrize("modifiers", ["rz", "rm", "rp", "rn.ftz"])
def test_a_shortcut_gives_what_the_long_way_does(name, modifiers, monkeypatch):
    opcode = f"{name}.{modifiers}.f32"
    rows = operands(Seeded(opcode), 100_000, ["f32"] * {"fma": 3, "sqrt": 1}.get(name, 2))
    native = compute(opcode, rows)
    without_avx512(monkeypatch)
    portable = compute(opcode, rows)
    monkeypatch.setattr(shortcuts, "rarely", lambda condition, usual, otherwise: otherwise())
    long = compute(opcode, rows)
    np.testing.assert_array_equal(portable, native)
    np.testing.assert_array_equal(long, native)


def test_the_oldest_processor_needs_nothing_beyond_the_c_library(monkeypatch):
    without_avx512(monkeypatch)
    without_f16c(monkeypatch)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=1)
    arities = {opcode: len(kinds) for opcode, kinds in ON_HALVES.items()}
    arities |= {
        "mul.hi.s64": 2,
        "div.s64": 2,
        "fma.rm.f64": 3,
        "fma.rn.bf16": 3,
        "cvt.rni.u64.f32": 1,
        "popc.b64": 1,
        "fma.rm.f32": 3,
    }
    called = set()
    for opcode, arity in arities.items():
        fn = Function(3)
        write_loop(fn, opcode, arity)
        called |= set(
            re.findall(r"\t(?:callq|bl)\t(\w+)", machine.emit_assembly(llvm.parse_assembly(fn.text("f"))))
        )
    assert called <= {"fma", "fmaf", "rintf"}


@pytest.mark.parametrize(
    ("name", "truth", "span", "relative", "absolute"),
    [
        ("ex2", np.exp2, (-126, 127), 2**-22, 0),
        ("lg2", np.log2, (0, 4), 2**-23, 0),
        ("lg2", np.log2, (0, 1e-38), 2**-23, 0),
        ("rsqrt", lambda x: x**-0.5, (0, 4), 2**-23, 0),
        ("sin", np.sin, (-math.tau, math.tau), 0, 2**-20.5),
        ("cos", np.cos, (-math.tau, math.tau), 0, 2**-20.5),
        ("tanh", np.tanh, (-12, 12), 2**-20, 0),
    ],
)
def test_an_approximation_is_within_the_manuals_bound_of_the_truth(name, truth, span, relative, absolute):
    x = Seeded(name).uniform(200_000, *span)
    found = compute(f"{name}.approx.f32", [x.view(np.uint32)]).astype(np.uint32).view(np.float32)
    np.testing.assert_allclose(found, truth(x.astype(np.float64)), rtol=relative, atol=absolute)
