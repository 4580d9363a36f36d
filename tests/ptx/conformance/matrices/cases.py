"""The tensor cores, on raw registers: every layout and every rounding shows in the bits."""

import functools
from itertools import product

import numpy as np

from tests.ptx.conformance.harness import Case
from tests.ptx.conformance.matrices.operands import SLOTS, WARPS, WIDTHS, registers

ORDERS = ("row", "col")
WIDE_SHAPES = ((16, 16, 16), (32, 8, 16), (8, 32, 16))
WMMA_SHAPES = {
    **dict.fromkeys(("f16", "bf16", "s8", "u8"), WIDE_SHAPES),
    **dict.fromkeys(("s4", "u4"), ((8, 8, 32),)),
    "tf32": ((16, 16, 8),),
    "f64": ((8, 8, 4),),
    "b1": ((8, 8, 128),),
}


def held(type, elements):
    """How many registers of each lane hold that many elements of the warp."""
    return elements // 32 * WIDTHS[type] // max(32, WIDTHS[type])


def held_by_wmma(type, elements):
    return 8 if type == "f16" else held(type, elements)


def assembly(opcode, results, *operands, wide=False):
    """An operand is text, a list of expressions for a vector, or a pair of a constraint and an address."""
    letter = "l" if wide else "r"
    bound, texts = [f'"={letter}"(d[{index}])' for index in range(results)], []
    if results:
        texts.append("{" + ",".join(f"%{index}" for index in range(results)) + "}")
    for operand in operands:
        if isinstance(operand, list):
            texts.append("{" + ",".join(f"%{len(bound) + index}" for index in range(len(operand))) + "}")
            bound += [f'"{letter}"({expression})' for expression in operand]
        elif isinstance(operand, tuple):
            texts.append(f"[%{len(bound)}]" if operand[0] == "[" else f"%{len(bound)}")
            bound.append(operand[1])
        else:
            texts.append(operand)
    outputs, inputs = ", ".join(bound[:results]), ", ".join(bound[results:])
    return f'asm volatile("{opcode} {", ".join(texts)};" : {outputs} : {inputs} : "memory");'


def vector(first, count):
    return [f"r[{first + index}]" for index in range(count)]


def mma(shape, a, b, c, d=None, orders="row.col", before="", after="", selector=None):
    (m, n, k), d, sparse = shape, d or c, selector is not None
    products = 4 if (m, k, a) == (8, 4, "f16") else 1
    sizes = m * k // (1 + sparse), k * n, m * n, m * n
    counts = [held(type, size * products) for type, size in zip((a, b, c, d), sizes, strict=True)]
    kind = (".sp::ordered_metadata" if selector else ".sp") if sparse else ""
    opcode = f"mma{kind}.sync.aligned.m{m}n{n}k{k}.{orders}{before}.{d}.{a}.{b}.{c}{after}"
    return opcode, counts, [("", f'"r"(r[{3 * SLOTS}])'), str(selector)] if sparse else []


def wmma(shape, a, c, d=None, orders="row.col", operation="", rounding="", after=""):
    (m, n, k), d = shape, d or c
    types = f"{d}.{c}" if a == "f16" else f"{d}.{a}.{a}.{c}"
    opcode = f"wmma.mma{operation}.sync.aligned.{orders}.m{m}n{n}k{k}{rounding}.{types}{after}"
    return opcode, [held_by_wmma(a, m * k), held_by_wmma(a, k * n), held(c, m * n), held(d, m * n)], []


def products(name, types, forms):
    """All forms work on the same registers."""
    wide, per_thread, part = types[0] == "f64", 3 * SLOTS + 1, WARPS * 32 * SLOTS
    lines = [
        f"int thread = blockIdx.x * 32 + threadIdx.x; decltype(+*in) r[{per_thread}], d[8];",
        f"for (int i = 0; i < {per_thread}; i++) r[i] = in[thread * {per_thread} + i];",
    ]
    for index, (opcode, (*sources, results), rest) in enumerate(forms):
        vectors = [vector(SLOTS * position, count) for position, count in enumerate(sources)]
        lines.append(assembly(opcode, results, *vectors, *rest, wide=wide))
        lines.append(
            f"for (int i = 0; i < {results}; i++) out[{index * part} + thread * {SLOTS} + i] = d[i];"
        )
    word = "u64" if wide else "u32"
    inputs = functools.partial(registers, **dict(zip("abc", types, strict=True)))
    parts = tuple(" ".join([opcode, *rest[1:]]) for opcode, _, rest in forms)
    return Case(name, "\n".join(lines), inputs, part * len(forms), word, word, (WARPS, 1, 1), parts=parts)


def dense_products():
    for c, results in (("f16", ("f16", "f32")), ("f32", ("f32",))):
        yield products(f"mma_f16_{c}", ("f16", "f16", c), [mma((16, 8, k), "f16", "f16", c) for k in (8, 16)])
        forms = [
            mma((8, 8, 4), "f16", "f16", c, d, f"{left}.{right}")
            for d, left, right in product(results, ORDERS, ORDERS)
        ]
        yield products(f"mma_quad_pairs_{c}", ("f16", "f16", c), forms)
    for type, depths in (("bf16", (8, 16)), ("tf32", (4, 8))):
        yield products(
            f"mma_{type}", (type, type, "f32"), [mma((16, 8, k), type, type, "f32") for k in depths]
        )
    forms = [mma((16, 8, k), "f64", "f64", "f64") for k in (4, 8, 16)]
    forms += [mma((8, 8, 4), "f64", "f64", "f64", after=mode) for mode in ("", ".rn", ".rz", ".rm", ".rp")]
    yield products("mma_f64", ("f64",) * 3, forms)
    for width, k in ((8, 16), (4, 32)):
        forms = [
            mma(shape, f"{a}{width}", f"{b}{width}", "s32", before=clamp)
            for shape in ((8, 8, k), (16, 8, k), (16, 8, 2 * k))
            for a, b, clamp in (
                ("s", "s", ".satfinite"),
                ("u", "u", ".satfinite"),
                ("s", "u", ""),
                ("u", "s", ""),
            )
        ]
        yield products(f"mma_int{width}", (f"u{width}", f"u{width}", "s32"), forms)
    forms = [
        mma(shape, "b1", "b1", "s32", after=f".{operation}.popc")
        for shape, operation in product(((8, 8, 128), (16, 8, 128), (16, 8, 256)), ("xor", "and"))
    ]
    yield products("mma_b1", ("b1", "b1", "s32"), forms)
    for a, b, c in (("e4m3", "e4m3", "f32"), ("e5m2", "e4m3", "f32"), ("e4m3", "e5m2", "f16")):
        yield products(f"mma_{a}_{b}_{c}", (a, b, c), [mma((16, 8, k), a, b, c) for k in (16, 32)])


def sparse_products():
    for type, c, selectors in (
        ("f16", "f32", {16: 4, 32: 2}),
        ("f16", "f16", {16: 1, 32: 1}),
        ("bf16", "f32", {16: 1, 32: 1}),
        ("tf32", "f32", {8: 4, 16: 2}),
        ("s8", "s32", {32: 2, 64: 1}),
        ("u4", "s32", {64: 2, 128: 1}),
        ("e4m3", "f32", {64: 1}),
    ):
        forms = [
            mma((16, 8, k), type, type, c, selector=selector)
            for k, count in selectors.items()
            for selector in range(count)
        ]
        yield products(f"mma_sparse_{type}_{c}", (type, type, c), forms)


def wmma_products():
    for c in ("f16", "f32"):
        forms = [wmma(shape, "f16", c, d) for shape, d in product(WIDE_SHAPES, ("f16", "f32"))]
        forms += [wmma(shape, "f16", c, orders="col.row") for shape in WIDE_SHAPES]
        yield products(f"wmma_f16_{c}", ("f16", "f16", c), forms)
    for type in ("bf16", "tf32"):
        forms = [
            wmma(shape, type, "f32", orders=orders)
            for shape, orders in product(WMMA_SHAPES[type], ("row.col", "col.row"))
        ]
        yield products(f"wmma_{type}", (type, type, "f32"), forms)
    forms = [wmma((8, 8, 4), "f64", "f64"), wmma((8, 8, 4), "f64", "f64", orders="col.row", rounding=".rz")]
    yield products("wmma_f64", ("f64",) * 3, forms)
    forms = [
        wmma(shape, type, "s32", after=".satfinite" if type[0] == "s" else "")
        for type in ("s8", "u8", "s4", "u4")
        for shape in WMMA_SHAPES[type]
    ]
    forms += [wmma(shape, "u8", "s32", orders="col.row") for shape in WIDE_SHAPES]
    forms += [wmma((8, 8, 128), "b1", "s32", operation=f".{name}.popc") for name in ("xor", "and")]
    yield products("wmma_integers", ("u8", "u8", "s32"), forms)


TILE_BYTES = 8192
STAGE = f"""__shared__ __align__(128) uint4 tile[{TILE_BYTES // 16}];
for (int i = threadIdx.x; i < {TILE_BYTES // 16}; i += 32) tile[i] = ((const uint4*)in)[i];
__syncwarp();
unsigned shared = __cvta_generic_to_shared(tile);"""


def noise(seeded):
    return seeded.bits(TILE_BYTES, np.uint8)


def wmma_loads(name, fragments):
    """The forms take turns at the state spaces, and at having a stride."""
    wide, lines, parts = name == "f64", [], []
    places = (".global", '"l"(in)'), (".shared", '"r"(shared)'), ("", '"l"(tile)'), ("", '"l"(in)')
    for index, (operand, order, (m, n, k), type) in enumerate(fragments):
        rows, columns = {"a": (m, k), "b": (k, n), "c": (m, n)}[operand]
        count = (held if operand == "c" else held_by_wmma)(type, rows * columns)
        space, address = places[index % 4]
        stride = (columns if order == "row" else rows) + 256 // WIDTHS[type]
        parts.append(f"wmma.load.{operand}.sync.aligned.{order}.m{m}n{n}k{k}{space}.{type}")
        strides = [("", f'"r"({stride})')] if index % 5 else []
        lines.append(assembly(parts[-1], count, ("[", address), *strides, wide=wide))
        lines.append(f"for (int i = 0; i < {count}; i++) out[{256 * index} + threadIdx.x * 8 + i] = d[i];")
    body = "\n".join([STAGE, "decltype(+*in) d[8];", *lines])
    word = "u64" if wide else "u32"
    return Case(f"wmma_load_{name}", body, noise, 256 * len(parts), word, word, parts=tuple(parts))


def wmma_stores(type, shapes):
    wide, lines, parts = type == "f64", [], []
    for index, ((m, n, k), order) in enumerate(product(shapes, ORDERS)):
        stride = (n if order == "row" else m) + 8
        parts.append(f"wmma.store.d.sync.aligned.{order}.m{m}n{n}k{k}{'.global' if index % 2 else ''}.{type}")
        strides = [("", f'"r"({stride})')] if index % 3 else []
        address = "[", f'"l"(out + {512 * index})'
        lines.append(assembly(parts[-1], 0, address, vector(0, held(type, m * n)), *strides, wide=wide))
    body = "\n".join(
        ["decltype(+*in) r[8]; for (int i = 0; i < 8; i++) r[i] = in[threadIdx.x * 8 + i];", *lines]
    )
    word = "u64" if wide else "u32"
    return Case(f"wmma_store_{type}", body, noise, 512 * len(parts), word, word, parts=tuple(parts))


def wmma_moves():
    for type in ("f16", "bf16", "tf32", "s8"):
        forms = product("ab", ORDERS, WMMA_SHAPES[type], [type])
        yield wmma_loads(type, forms)
    yield wmma_loads("f64", product("abc", ORDERS, WMMA_SHAPES["f64"], ["f64"]))
    packed = [
        (operand, order, WMMA_SHAPES[type][0], type)
        for type in ("u4", "b1")
        for operand, order in zip("ab", ORDERS, strict=True)
    ]
    yield wmma_loads("packed", [*packed, *product("c", ORDERS, WMMA_SHAPES["u4"], ["s32"])])
    yield wmma_loads("sums", product("c", ORDERS, WIDE_SHAPES, ("f16", "f32")))
    yield wmma_stores("f16", WIDE_SHAPES)
    yield wmma_stores("f32", (*WIDE_SHAPES, (16, 16, 8)))
    yield wmma_stores("s32", ((16, 16, 16), (8, 8, 32), (8, 8, 128)))
    yield wmma_stores("f64", WMMA_SHAPES["f64"])


def row_moves():
    forms = list(product((1, 2, 4), ("", ".trans")))
    rows = "int row = (threadIdx.x * 37 + 5) % 64; unsigned d[4], r[4];"
    loads, stores, parts = [STAGE, rows], [STAGE, rows], tuple(f"x{count}{turn}" for count, turn in forms)
    stores.append("for (int i = 0; i < 4; i++) r[i] = in[1024 + threadIdx.x * 4 + i];")
    for index, (count, turn) in enumerate(forms):
        space, address = ("", '"l"(tile + row)') if count == 2 else (".shared", '"r"(shared + 16 * row)')
        suffix = f"sync.aligned.m8n8.x{count}{turn}{space}.b16"
        loads.append(assembly(f"ldmatrix.{suffix}", count, ("[", address)))
        loads.append(f"for (int i = 0; i < {count}; i++) out[{128 * index} + threadIdx.x * 4 + i] = d[i];")
        stores.append(assembly(f"stmatrix.{suffix}", 0, ("[", address), vector(0, count)))
        stores.append(
            f"__syncwarp(); ((uint4*)out)[{32 * index} + threadIdx.x] = tile[(row + 37) % 64]; __syncwarp();"
        )
    yield Case("ldmatrix", "\n".join(loads), noise, 128 * len(forms), parts=parts)
    yield Case("stmatrix", "\n".join(stores), noise, 128 * len(forms), parts=parts)
    turn = 'asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out[threadIdx.x]) : "r"(in[threadIdx.x]));'
    yield Case("movmatrix", turn, noise, 32)


CASES = [*dense_products(), *sparse_products(), *wmma_products(), *wmma_moves(), *row_moves()]
