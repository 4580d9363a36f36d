"""The narrow steps that the analysis finds are those that the comments of data/precision.cu name."""

import functools
import re
from pathlib import Path

import pytest

from gpuemu_cuda.toolchain import ptx_of
from gpuemu_ptx.analysis.precision import analyse
from gpuemu_ptx.syntax.model import Register, Symbol
from gpuemu_ptx.syntax.parser import parse

SOURCE = (Path(__file__).with_name("data") / "precision.cu").read_text()
SUMS = ("accumulator", "looped", "tree")


def marked():
    kernels = {}
    for number, line in enumerate(SOURCE.splitlines(), 1):
        if found := re.match(r"KERNEL (\w+)", line):
            steps = kernels[found[1]] = set()
        if found := re.search(r"  // (\w+) (\w+)$", line):
            steps.add((found[1], found[2], number))
    return kernels


MARKED = marked()


@functools.cache
def module(arch, *flags):
    return parse(ptx_of(SOURCE, arch=arch, flags=flags))


def analysed(module, name):
    functions = [module.functions[name]]
    for function in functions:
        calls = (each for each in function.body or () if each.name == "call")
        for target in (operand for call in calls for operand in call.operands[:2]):
            if isinstance(target, Symbol | Register):
                callee = module.functions["_Z6scaled6__half" if isinstance(target, Register) else target.name]
                functions += [callee] * (callee not in functions)
    precision = analyse(functions)
    steps = {
        ("tree" if step.tree else "looped" if step.looped else step.role, step.dtype, step.line)
        for step in precision.narrowings
    }
    return steps, {("stored", step.dtype, step.line) for step in precision.rounded_stores.values()}


def narrowings_marked(name):
    return {step for step in MARKED[name] if step[0] != "stored"}


@pytest.mark.parametrize(
    ("arch", "name"),
    # Before sm_89 a cast to fp8 is integer code, which is not recognised.
    [
        (arch, name)
        for arch in ("sm_80", "sm_90")
        for name in MARKED
        if (arch, name) != ("sm_80", "through_fp8")
    ],
)
def test_optimised_code_has_exactly_the_marked_steps(arch, name):
    steps, stored = analysed(module(arch), name)
    assert steps == narrowings_marked(name)
    assert stored == MARKED[name] - steps if not steps else stored >= MARKED[name] - steps


@pytest.mark.parametrize("name", MARKED)
def test_debug_code_has_them_too_and_no_other_sum(name):
    steps, stored = analysed(module("sm_90", "-G"), name)
    wanted = narrowings_marked(name)
    assert {step[1:] for step in steps if step[0] in SUMS} == {step[1:] for step in wanted if step[0] in SUMS}
    assert steps >= {step for step in wanted if step[0] not in SUMS}
    assert stored >= MARKED[name] - wanted
    assert bool(steps) == bool(wanted)


def test_a_recursive_function_that_rounds_is_reported():
    text = """.version 8.0 .target sm_90
        .func again() { .reg .b16 h; .reg .f32 f; ld.global.f32 f, [0]; cvt.rn.f16.f32 h, f; call again; }
        .entry k() { call again; }"""
    assert analysed(parse(text), "k")[0] == {("intermediate", "float16", 0)}


def test_a_register_that_is_used_twice_makes_no_sum():
    text = """.version 8.0 .target sm_90
        .entry k() { .reg .b16 a, b; .reg .pred p;
        top: ld.global.b16 a, [0]; ld.global.b16 b, [2]; add.f16 a, a, b; @p add.f16 a, a, b;
        st.shared.b16 [0], a; @p bra top; }"""
    assert analysed(parse(text), "k")[0] == {("intermediate", "float16", 0)}
    carried = text.replace("top: ld.global.b16 a, [0];", "ld.global.b16 a, [0]; top:")
    assert analysed(parse(carried), "k")[0] == {("looped", "float16", 0)}


def test_instructions_without_operands_are_left_for_the_engine_to_refuse():
    names = ["st", "ld.u64", "mov.b32", "shr.u32", "cvt.f16.s32", "fma.bf16", "add.f16", "shfl", "atom", "cp"]
    text = f".version 8.0 .target sm_90 .entry k() {{ {'; '.join(names)}; }}"
    assert analysed(parse(text), "k") == (set(), set())
