"""Every form of atom and red. A thread has a cell to itself, or the order cannot matter."""

import numpy as np

from tests.ptx.conformance.harness import Case
from tests.ptx.conformance.threads.kernel import PLAIN, kernel

THREADS = 256
REGISTERS = {16: ("unsigned short", "h"), 32: ("unsigned", "r"), 64: ("u64", "l")}
# Zeros, subnormals, the ends of the range, infinities and NaN.
EDGES = {
    "f16": [0, 1, 0x3FF, 0x400, 0x401, 0x3C00, 0x3C01, 0x1000, 0x7BFF, 0x7C00, 0x7E01],
    "bf16": [0, 1, 0x7F, 0x80, 0x81, 0x3F80, 0x3F81, 0x3B80, 0x7F7F, 0x7F80, 0x7FC1],
    "f32": [0, 1, 0x7FFFFF, 0x800000, 0x800001, 0x3F800001, 0x33800000, 0x7F7FFFFF, 0x7F800000, 0x7FC00001],
    "f64": [0, 1, 1 << 52, (1 << 52) + 1, (0x3FF << 52) + 1, 0x3CA << 52, (0x7FF << 52) - 1, 0x7FF << 52],
}


def operands(element, bits):
    def draw(seeded):
        count, dtype = 3 * THREADS * 128 // bits, f"u{bits // 8}"
        edges = seeded.choice(count, np.array(EDGES.get(element, [0, 1, 2, 2 ** (bits - 1) - 1]), dtype))
        edges |= seeded.bits(count, dtype) >> (bits - 1) << (bits - 1)
        return np.where(seeded.integers(count, 0, 4) > 0, edges, seeded.bits(count, dtype))

    return draw


def own_cells(name, element, element_bits, bits, forms, spaces=("global", "shared", "")):
    """Each form gives the cell as it is left, and what atom returned. `bits` is the size of a register."""
    type, letter = REGISTERS[bits]
    lines = [
        f"__shared__ uint4 cells[{THREADS}]; const uint4* given = (const uint4*)in + 3 * tid;",
        f"union Cell {{ uint4 whole; {type} r[{128 // bits}]; }} first{{given[0]}}, b{{given[1]}}, c{{given[2]}}, old;",
        "uint4 *kept, *cell;",
    ]
    parts = []
    for number, form in enumerate(forms):
        name_of, _, rest = form.partition(".")
        count = next((int(word[1:]) for word in rest.split(".") if word in ("v2", "v4", "v8")), 1)
        for space in spaces if element in EDGES else [spaces[number % len(spaces)]]:
            where = f"kept = (uint4*)out + {2 * THREADS * len(parts)} + 2 * tid;"
            in_shared = space == "shared" or (not space and len(spaces) == 3 and number % 2)
            lines.append(f"{where} cell = {'cells + tid' if in_shared else 'kept'};")
            lines.append("*cell = first.whole; old.whole = uint4{};")
            parts.append(".".join(filter(None, (name_of, space, rest))))
            results = count if name_of == "atom" else 0

            def listed(start, count=count):
                names = ",".join(f"%{start + index}" for index in range(count))
                return f"{{{names}}}" if count > 1 else names

            texts = [listed(0)] * bool(results) + [f"[%{results}]", listed(results + 1)]
            inputs = ['"r"(shared_address(cell))' if space == "shared" else '"l"(cell)']
            inputs += [f'"{letter}"(b.r[{index}])' for index in range(count)]
            if "cas" in form:
                texts.append(listed(results + 2))
                inputs[1:] = [f'"{letter}"(tid % 2 ? first.r[0] : b.r[0])', f'"{letter}"(c.r[0])']
            outputs = ", ".join(f'"={letter}"(old.r[{index}])' for index in range(results))
            text = f"{parts[-1]} {', '.join(texts)};"
            lines.append(f'asm volatile("{text}" : {outputs} : {", ".join(inputs)} : "memory");')
            lines.append("kept[0] = *cell, kept[1] = old.whole;")
    return Case(
        f"atomic_{name}",
        "\n".join(lines),
        operands(element, element_bits),
        8 * THREADS * len(parts),
        block=(THREADS, 1, 1),
        unit=PLAIN,
        parts=tuple(parts),
    )


def integer_forms(bits):
    both = [f"{operation}.b{bits}" for operation in ("and", "or", "xor")]
    both += [f"{operation}.{sign}{bits}" for operation in ("min", "max") for sign in "us"]
    both += ["add.u64"] if bits == 64 else ["add.u32", "add.s32", "inc.u32", "dec.u32"]
    only_atom = [f"exch.b{bits}", f"cas.b{bits}", f"acq_rel.gpu.cas.b{bits}", f"relaxed.cta.exch.b{bits}"]
    return [f"atom.{form}" for form in both + only_atom] + [f"red.{form}" for form in both]


def half_cases(half):
    yield own_cells(
        half, half, 16, 16, [f"atom.add.noftz.{half}", f"red.add.noftz.{half}"], ("global", "shared")
    )
    yield own_cells(f"{half}x2", half, 16, 32, [f"atom.add.noftz.{half}x2", f"red.add.noftz.{half}x2"])
    forms = [f"atom.add.noftz.v8.{half}", f"atom.min.noftz.v2.{half}", f"red.max.noftz.v4.{half}"]
    yield own_cells(f"vectors_of_{half}", half, 16, 16, forms, ("global",))
    forms = [f"red.add.noftz.v4.{half}x2", f"atom.max.noftz.v2.{half}x2", f"red.min.noftz.v2.{half}x2"]
    yield own_cells(f"vectors_of_{half}x2", half, 16, 32, forms, ("global",))


CASES = [
    own_cells("32_bits", "", 32, 32, integer_forms(32)),
    own_cells("64_bits", "", 64, 64, integer_forms(64)),
    own_cells("16_bits", "", 16, 16, ["atom.cas.b16", "atom.acquire.sys.cas.b16"]),
    own_cells("f32", "f32", 32, 32, ["atom.add.f32", "red.add.f32"]),
    own_cells("f64", "f64", 64, 64, ["atom.add.f64", "red.add.f64"]),
    own_cells("vectors_of_f32", "f32", 32, 32, ["atom.add.v2.f32", "red.add.v4.f32"], ("global",)),
    *half_cases("f16"),
    *half_cases("bf16"),
    kernel(
        "atomic_128_bits",
        """uint4 *cell = (uint4*)o, mine = ((const uint4*)in)[tid], other = ((const uint4*)in)[tid + 64];
        cell[1] = atomicExch(cell, mine);
        uint4 guess = mine;
        guess.w ^= x & 1;
        cell[2] = atomicCAS(cell, guess, other);""",
    ),
    kernel(
        "atomics_under_contention",
        """__shared__ unsigned bins[8];
        if (tid < 8) bins[tid] = 0;
        __syncthreads();
        atomicAdd(bins + x % 8, x), atomicMax(out + 8, x), atomicXor(out + 9, x), atomicInc(out + 10, 100);
        atomicDec(out + 11, 77), atomicAdd((float*)out + 12, float(x % 64)), atomicAdd((u64*)out + 7, (u64)x);
        atomicAdd((double*)out + 8, double(x)), atomicMin_system((int*)out + 18, (int)x);
        __syncthreads();
        if (tid < 8) atomicSub(out + tid, bins[tid]);""",
        threads=96,
        blocks=5,
    ),
    kernel(
        "spin_lock",
        """while (atomicCAS(out, 0, 1)) {}
        __threadfence();
        out[1 + x % 4] += x;
        __threadfence();
        atomicExch(out, 0);""",
        threads=40,
        blocks=3,
    ),
]
