"""Floating-point instructions. The bounds of the approximate ones are those that the PTX manual states."""

import math

from tests.ptx.conformance.harness import Bound
from tests.ptx.conformance.scalar.kernels import assembly, instruction, kernel, same_type, spell

_ROUNDED = "{.rn,.rz,.rm,.rp}"
_TESTS = "{eq,ne,lt,le,gt,ge,equ,neu,ltu,leu,gtu,geu,num,nan}"
_HALVES = ("f16", "f16x2", "bf16", "bf16x2")


def _family(name, type, arity, *patterns):
    opcodes = [f"{each}.{type}" for pattern in patterns for each in spell(pattern)]
    return kernel(f"{name}_{type}", [type] * arity, same_type(arity, *opcodes))


def _arithmetic():
    for name, arity in (("add", 2), ("sub", 2), ("mul", 2), ("fma", 3), ("div", 2), ("rcp", 1), ("sqrt", 1)):
        yield _family(name, "f64", arity, name + _ROUNDED)
        yield _family(name, "f32", arity, name + _ROUNDED)
        yield _family(f"{name}_ftz", "f32", arity, f"{name}{_ROUNDED}.ftz")
    for name, arity in (("add", 2), ("sub", 2), ("mul", 2), ("fma", 3)):
        yield _family(f"{name}_sat", "f32", arity, f"{name}{{.rn,.rm}}{{,.ftz}}.sat")
        for type in _HALVES:
            extra = "" if type[0] == "b" else "{,.ftz}{,.sat}"
            rectified = ["fma.rn.relu", *["fma.rn.ftz.relu"] * (type[0] == "f")] * (name == "fma")
            yield _family(name, type, arity, f"{name}.rn{extra}", *rectified)
    for type in ("f32", "f64"):
        yield _family("mad", type, 3, "mad{.rn,.rz}")
        yield _family("unrounded", type, 2, "{add,sub,mul,copysign}")
        classes = spell(f"testp.{{finite,infinite,number,notanumber,normal,subnormal}}.{type}")
        yield kernel(f"testp_{type}", [type], [instruction(each, "pred", type) for each in classes])
    for type in ("f32", "f64", *_HALVES):
        ftz = "{,.ftz}" if type[:3] in ("f16", "f32") else ""
        yield _family("sign", type, 1, f"{{abs,neg}}{ftz}")
        yield _family("extreme", type, 2, f"{{min,max}}{ftz}" + "{,.NaN}{,.xorsign.abs}" * (type != "f64"))


def _comparisons():
    for type in ("f32", "f64", *_HALVES):
        result = "pred" if type in ("f16", "bf16") else "pred|pred"
        tests = spell(f"setp.{_TESTS}.{type}") + spell(f"setp.{{eq,ltu}}.ftz.{type}") * (
            type[:3] in ("f16", "f32")
        )
        steps = [instruction(each, result, type, type) for each in tests]
        steps += [
            instruction(each, result, type, type, "pred") for each in spell(f"setp.gt.{{and,or,xor}}.{type}")
        ]
        yield kernel(f"setp_{type}", [type, type, "i32"], steps)
    targets = {
        "f32": "u32 s32 f32 f16 bf16",
        "f64": "u32 f32 f16",
        "f16": "f16 bf16 u16 s32",
        "bf16": "s16 u32",
        "f16x2": "f16x2 u32",
        "bf16x2": "bf16x2 s32",
    }
    for type, results in targets.items():
        steps = [instruction(f"set.leu.{each}.{type}", each, type, type) for each in results.split()]
        first = results.split()[0]
        steps.append(instruction(f"set.gt.or.{first}.{type}", first, type, type, "pred"))
        if type[:3] in ("f16", "f32"):
            steps.append(instruction(f"set.eq.ftz.{first}.{type}", first, type, type))
        yield kernel(f"set_{type}", [type, type, "i32"], steps)
    steps = same_type(3, *spell("slct{,.ftz}.f32.f32"))
    steps.append(instruction("selp.f32", "f32", "f32", "f32", "pred"))
    yield kernel("slct_f32", "f32 f32 f32", steps)


def _immediates():
    """Both ptxas and LLVM simplify these."""
    texts = [
        f"{name}.f32 %0, %1, {number}"
        for name in ("mul.rn", "add.rn", "max", "div.rn")
        for number in ("0f80000000", "0f3F000000", "0f7F800000", "2.5")
    ]
    texts += ["fma.rm.f32 %0, %1, 0f437C0000, 0f4B400001", "fma.rn.f32 %0, %1, 0f3F800000, %1"]
    yield kernel("immediates_f32", "f32", [assembly(text, "f32", "f32") for text in texts])
    texts = [
        f"{name}.f64 %0, %1, {number}"
        for name in ("mul.rn", "sub.rz", "min")
        for number in ("0.1", "0dFFF0000000000000")
    ]
    yield kernel("immediates_f64", "f64", [assembly(text, "f64", "f64") for text in texts])
    texts = [
        f"{name} %0, %1, {number}"
        for name in ("div.s32", "rem.u32", "mul.hi.s32", "shr.s32", "shl.b32")
        for number in (-1, 7, 32)
    ]
    yield kernel("immediates_s32", "i32", [assembly(text, "s32", "s32") for text in texts])


def _approximate(name, pattern, kinds, bound):
    opcodes = spell(pattern)
    type = opcodes[0].rsplit(".", 1)[1]
    steps, element = same_type(len(kinds), *opcodes), type.removesuffix("x2")
    return kernel(name, kinds, steps, bound=bound, out_type=element, words=1 + (element != type))


def _approximations():
    for name, bound in {
        "rcp": Bound(ulps=1),
        "sqrt": Bound(relative=2**-23, ulps=1),
        "rsqrt": Bound(relative=2**-22.9, ulps=1),
        "ex2": Bound(ulps=2),
        "lg2": Bound(relative=2**-22, absolute=2**-22),
    }.items():
        yield _approximate(f"{name}_approx", f"{name}.approx{{,.ftz}}.f32", ["f32"], bound)
    yield _approximate("ex2_range", "ex2.approx{,.ftz}.f32", [("f32", -155, 130)], Bound(ulps=2))
    for name in ("sin", "cos"):
        for turns, error in ((1, 2**-20.5), (50, 2**-14.7)):
            angles = ("f32", -turns * math.tau, turns * math.tau)
            yield _approximate(
                f"{name}_approx_{turns}", f"{name}.approx{{,.ftz}}.f32", [angles], Bound(absolute=error)
            )
    yield _approximate("tanh_approx", "tanh.approx.f32", ["f32"], Bound(relative=2**-11))
    for name in ("approx", "full"):
        yield _approximate(f"div_{name}", f"div.{name}.f32", ["f32", "f32"], Bound(ulps=2))
        # An error of 2 ulp decides whether a quotient next to the smallest normal number is flushed.
        bound = Bound(ulps=2, absolute=2**-126 * (1 + 2**-22))
        yield _approximate(f"div_{name}_ftz", f"div.{name}.ftz.f32", ["f32", "f32"], bound)
    for type in _HALVES:
        brain = type[0] == "b"
        bound = Bound(relative=2**-7 if brain else 2**-9.9, ulps=1)
        yield _approximate(f"ex2_{type}", f"ex2.approx{'.ftz' * brain}.{type}", [type], bound)
        yield _approximate(
            f"tanh_{type}", f"tanh.approx.{type}", [type], Bound(absolute=2**-8 if brain else 2**-10.987)
        )
    # The manual gives no bound for these. The seeds have 20 bits of mantissa, and may differ in the last.
    yield _approximate("seeds_f64", "{rcp,rsqrt}.approx.ftz.f64", ["f64"], Bound(ulps=2**32))
    yield _approximate("rsqrt_approx_f64", "rsqrt.approx.f64", ["f64"], Bound(ulps=1))


CASES = [*_arithmetic(), *_comparisons(), *_immediates(), *_approximations()]
