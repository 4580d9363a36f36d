"""Makes kernels in which each thread applies a few instructions or expressions to its own operands."""

import functools
import re

from tests.ptx.conformance.harness import Case, Unit
from tests.ptx.conformance.scalar.operands import operands

THREADS = 4096
APPROXIMATE_THREADS = 96  # their results are kept in full
_BLOCK = 32
_PRELUDE = """
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
typedef int s32; typedef long long s64; typedef unsigned __int128 u128; typedef __int128 s128;
template <class T> __device__ T as(u64 bits) { T value; memcpy(&value, &bits, sizeof value); return value; }
template <class T> __device__ u64 bits(T value) { u64 bits = 0; memcpy(&bits, &value, sizeof value); return bits; }
"""
HOPPER = Unit(_PRELUDE)
TURING = Unit(_PRELUDE, arch="sm_75")
DEBUG = Unit(_PRELUDE, flags=("-G",))
FAST_MATH = Unit(_PRELUDE, flags=("--use_fast_math",))
_C_TYPES = {
    "f32": "float",
    "f64": "double",
    "f16": "__half",
    "bf16": "__nv_bfloat16",
    "f16x2": "__half2",
    "bf16x2": "__nv_bfloat162",
    "i16": "u16",
    "i64": "u64",
}
_CONSTRAINTS = {16: "h", 32: "r", 64: "l"}


def width(type):
    """Of the register that holds a PTX type."""
    if type in ("e4m3x2", "e5m2x2"):
        return 16
    return 32 if type.endswith("x2") or type == "pred" else max(16, int(re.search(r"\d+", type)[0]))


def assembly(text, result, *sources):
    """A label and C++ for PTX in which %0 is the result and %1 and on are the thread's operands."""
    listed = ", ".join(
        f'"{_CONSTRAINTS[width(each)]}"((u{width(each)}){name})'
        for each, name in zip(sources, "ABCD", strict=False)
    )
    statement = f'asm("{{ {text}; }}" : "={_CONSTRAINTS[width(result)]}"(r) : {listed});'
    return text, f"u{width(result)} r; {statement}"


def instruction(opcode, result, *sources):
    """A result is "pred" or "pred|pred" for predicates. A source "pred" is its operand's lowest bit."""
    names = [f"s{index}" if each == "pred" else f"%{index}" for index, each in enumerate(sources, 1)]
    before = "".join(
        f".reg .pred {name}; .reg .b32 t{name}; and.b32 t{name}, %{name[1]}, 1; setp.ne.b32 {name}, t{name}, 0; "
        for name in names
        if name[0] == "s"
    )
    target, after = "%0", ""
    if result.startswith("pred"):
        before, target, after = before + ".reg .pred p, q; ", "p", "; selp.u32 %0, 1, 0, p"
        if "|" in result:
            target, after = "p|q", after + "; @q add.u32 %0, %0, 2"
        result = "u32"
    return opcode, assembly(f"{before}{opcode} {target}, {', '.join(names)}{after}", result, *sources)[1]


def same_type(arity, *opcodes):
    """Instructions whose operands and result all have the type that the opcode ends in."""
    return [instruction(opcode, *[opcode.rsplit(".", 1)[1]] * (arity + 1)) for opcode in opcodes]


def spell(pattern):
    """Every opcode that braces stand for, as in a shell: "add{,.ftz}.f32"."""
    found = re.search(r"\{([^}]*)\}", pattern)
    if not found:
        return [pattern]
    before, after = pattern[: found.start()], pattern[found.end() :]
    return [each for option in found[1].split(",") for each in spell(before + option + after)]


def expressions(*texts):
    """C++ on the operands, which are a, b, c and d by their types and A, B, C and D as bits."""
    return [(text, f"u64 r = bits({text});") for text in texts]


def kernel(name, kinds, steps, *, bound=None, out_type="u64", unit=HOPPER, words=1):
    """`kinds` are the operands' (see operands.py). `words` is how many elements of `out_type` a result has."""
    kinds = kinds.split() if isinstance(kinds, str) else kinds
    threads = APPROXIMATE_THREADS if bound else THREADS
    lines = ["int i = blockIdx.x * blockDim.x + threadIdx.x;"]
    for row, (kind, letter) in enumerate(zip(kinds, "abcd", strict=False)):
        type = _C_TYPES.get(kind if isinstance(kind, str) else kind[0], "u32")
        lines.append(
            f"u64 {letter.upper()} = in[{row * threads} + i]; auto {letter} = as<{type}>({letter.upper()});"
        )
    for index, (_, code) in enumerate(steps):
        value = {"f32": "as<float>(r)", "f64": "as<double>(r)"}.get(out_type, "r")
        stores = [
            f"out[{(index * words + word) * threads} + i] = {value}{' >> 16' * word};"
            for word in range(words)
        ]
        lines.append(f"{{ {code} {' '.join(stores)} }}")
    return Case(
        re.sub(r"\W+", "_", name),
        "\n".join(lines),
        functools.partial(operands, count=threads, kinds=kinds),
        threads * len(steps) * words,
        in_type="u64",
        out_type=out_type,
        grid=(threads // _BLOCK, 1, 1),
        block=(_BLOCK, 1, 1),
        unit=unit,
        bound=bound,
        parts=tuple(label for label, _ in steps),
    )
