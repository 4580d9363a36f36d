"""Bulk and tensor copies. Each kernel makes its own tensor map."""

import math

import numpy as np

from tests.ptx.conformance.harness import Case
from tests.ptx.conformance.hopper.unit import HOPPER
from tests.ptx.conformance.matrices.operands import elements

WORDS = 4096
ELEMENTS = "u8 u16 u32 s32 u64 s64 f16 f32 f32_ftz f64 bf16 tf32 tf32_ftz".split()  # noqa: SIM905
MAP = "__device__ __align__(128) unsigned map[32];"


def width_of(element):
    return int("".join(filter(str.isdigit, element))) // 8


def make_map(tensor, element, sizes, strides, box, *, swizzle=0, fill=0, steps=None):
    fields = [
        ("rank", len(sizes) - 1),
        ("elemtype", ELEMENTS.index(element)),
        ("swizzle_mode", swizzle),
        ("fill_mode", fill),
        ("interleave_layout", 0),
    ]
    lists = {
        "global_dim": sizes,
        "global_stride": strides,
        "box_dim": box,
        "element_stride": steps or [1] * len(box),
    }
    fields += [
        (name, f"{axis}, {each}") for name, values in lists.items() for axis, each in enumerate(values)
    ]
    replaced = "\n".join(
        f'"tensormap.replace.tile.{name}.shared::cta.b1024.b{64 if name == "global_stride" else 32} [%0], {value};"'
        for name, value in fields
    )
    return f"""__shared__ __align__(128) unsigned draft[32];
    if (tid < 32) {{
      draft[tid] = 0; __syncwarp();
      if (!tid) asm volatile({replaced} "tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;"
        :: "r"(at(draft)), "l"({tensor}) : "memory");
      __syncwarp();
      asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
        " [%0], [%1], 128; fence.proxy.tensormap::generic.acquire.gpu [%0], 128;"
        :: "l"(map), "r"(at(draft)) : "memory");
    }}
    __syncthreads();"""


def kernel(name, body, inputs=lambda seeded: seeded.bits(2 * WORDS, np.uint32), **more):
    launch = {"block": (64, 1, 1), "shared_bytes": 4 * WORDS, "helpers": MAP} | more
    return Case(name, body, inputs, WORDS, unit=HOPPER, **launch)


def coordinates(corner):
    return "{" + ", ".join(map(str, corner)) + "}"


def load(name, element, sizes, strides, box, corner, *, offset=0, **options):
    counts = [-(-size // step) for size, step in zip(box, options.get("steps", [1] * 5), strict=False)]
    body = f"""{make_map("in", element, sizes, strides, box, **options)}
    __shared__ u64 bar; if (!tid) init(&bar, 1);
    stage(out, {WORDS});
    if (!tid) {{
      expect(&bar, {math.prod(counts) * width_of(element)});
      asm volatile("cp.async.bulk.tensor.{len(box)}d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
        " [%0], [%1, {coordinates(corner)}], [%2];" :: "r"(at(smem) + {offset}), "l"(map), "r"(at(&bar)) : "memory");
    }}
    wait(&bar, 0); copy(out, smem, {WORDS});"""
    return kernel(f"tensor_load_{name}", body)


def operands(element):
    """What is added, and then what it is added to."""
    type = element.removesuffix("_ftz").replace("tf32", "f32")
    if type[0] in "us":
        return lambda seeded: (
            seeded.bits(2 * WORDS, np.uint32) >> seeded.choice(2 * WORDS, np.uint32([0, 29]))
        )
    width = width_of(type)

    def floats(seeded):
        kinds = [np.concatenate(elements(seeded, type, "c", 1024 // width)) for _ in range(2)]
        return np.concatenate([np.resize(each, 4 * WORDS // width) for each in kinds]).astype(f"u{width}")

    return floats


def stored(name, element, prelude, instruction):
    body = f"""{prelude} copy(out, in + {WORDS}, {WORDS}); asm volatile("fence.proxy.async;" ::: "memory");
    stage(in, {WORDS});
    if (!tid) {{ asm volatile("{instruction};" :: "l"(map), "r"(at(smem)), "l"(out) : "memory"); finish_stores(); }}"""
    return kernel(name, body, operands(element))


def store(name, element, sizes, strides, box, corner, *, update="", **options):
    opcode = f"cp{'.reduce' * bool(update)}.async.bulk.tensor.{len(box)}d.global.shared::cta{update}.tile.bulk_group"
    prelude = make_map("out", element, sizes, strides, box, **options)
    return stored(f"tensor_store_{name}", element, prelude, f"{opcode} [%0, {coordinates(corner)}], [%1]")


def tensor_update(update, element):
    row = 256 // width_of(element)
    return store(f"{update}_{element}", element, [row - 3, 60], [256], [row, 64], [0, 0], update=f".{update}")


def bulk_update(update, type):
    noftz = ".noftz" * (update == "add" and type.endswith("f16"))
    opcode = f"cp.reduce.async.bulk.global.shared::cta.bulk_group.{update}{noftz}.{type}"
    return stored(
        f"bulk_{update}_{type}", type.replace("b32", "u32"), "", f"{opcode} [%2], [%1], {4 * WORDS}"
    )


PIPELINE = """__shared__ u64 full[2], empty[2];
if (!tid) for (int i = 0; i < 2; ++i) init(full + i, 1), init(empty + i, 32);
__syncthreads();
if (tid < 32) {
  unsigned leader, is_leader;
  asm volatile("{.reg .pred p; elect.sync %0|p, -1; selp.u32 %1, 1, 0, p;}" : "=r"(leader), "=r"(is_leader));
  out[64 + tid] = 2 * leader + is_leader;
  for (int turn = 0; is_leader && turn < 16; ++turn) {
    wait(empty + turn % 2, turn / 2 % 2 ^ 1);
    bulk_load(at(smem + turn % 2 * 64), in + 64 * turn, 128, at(full + turn % 2));  // before it is expected
    expect(full + turn % 2, 256);
    bulk_load(at(smem + turn % 2 * 64 + 32), in + 64 * turn + 32, 128, at(full + turn % 2));
  }
} else {
  unsigned sum = 0;
  for (int turn = 0; turn < 16; ++turn) {
    wait(full + turn % 2, turn / 2 % 2);
    sum = 3 * sum + smem[turn % 2 * 64 + tid] - smem[turn % 2 * 64 + 63 - tid];
    arrive(empty + turn % 2);
  }
  smem[256 + tid] = sum; fence_proxy();
  asm volatile("bar.sync 1, 32;" ::: "memory");
  if (tid == 32) bulk_store(out, at(smem + 288), 128), finish_stores();
}"""
TRANSACTIONS = """__shared__ u64 bar;
if (tid) return;
init(&bar, 2);
auto look = [&] { unsigned over;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p;}"
    : "=r"(over) : "r"(at(&bar)) : "memory");
  *out++ = over + 1; };
asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], 48;" :: "r"(at(&bar)) : "memory"); look();
expect(&bar, 16); look(); arrive(&bar); look();
for (int i = 0; i < 2; ++i) {
  asm volatile("mbarrier.complete_tx.shared::cta.b64 [%0], 32;" :: "r"(at(&bar)) : "memory"); look();
}"""

CASES = [
    kernel("bulk_pipeline", PIPELINE),
    kernel("mbarrier_transactions", TRANSACTIONS),
    *(
        load(
            f"swizzle_{mode}_at_{offset}",
            "f16",
            [100, 30],
            [208],
            [8 << mode, 24],
            [8, 3],
            swizzle=mode,
            offset=offset,
        )
        for mode in range(4)
        for offset in (0, 384)
    ),
    *(
        load(f"narrow_{mode}", "u32", [40, 30], [160], [2 << mode, 24], [4, 3], swizzle=mode)
        for mode in (1, 2, 3)
    ),
    load("rank_1", "u8", [1001], [], [256], [800]),
    load("around", "u32", [18, 5], [80], [32, 9], [-4, -2]),
    load("outside", "u16", [18, 5], [80], [32, 9], [0, 5]),
    *(
        load(f"nan_{each}", each, [7, 5], [64], [16, 8], [0, -1], fill=1)
        for each in ("f16", "bf16", "f32", "f64", "tf32")
    ),
    *(load(each, each, [64, 60], [256], [64, 60], [0, 0]) for each in ("tf32", "tf32_ftz", "f32_ftz")),
    load("rank_3", "u64", [9, 4, 5], [640, 80], [4, 3, 6], [6, 2, -1]),
    load("rank_5", "u16", [20, 3, 4, 3, 2], [48, 160, 800, 0], [16, 2, 3, 2, 2], [8, 2, 1, 0, 0], swizzle=1),
    load("steps", "u32", [16, 20, 9], [64, 1280], [8, 11, 6], [4, 12, 1], steps=[1, 3, 2]),
    *(
        store(f"swizzle_{mode}", "u16", [104, 30], [208], [8 << mode, 24], [8, 13], swizzle=mode)
        for mode in range(4)
    ),
    store("narrow", "u32", [40, 30], [160], [8, 24], [4, 3], swizzle=3),
    store("tail", "u32", [18, 8], [256], [32, 8], [0, 0]),
    store("tail_of_bytes", "u8", [35], [], [64], [16]),
    store("tf32", "tf32", [64, 60], [256], [64, 60], [0, 0]),
    store("steps", "u32", [16, 20, 9], [64, 1280], [8, 11, 6], [4, 12, 1], steps=[1, 3, 2]),
    *(tensor_update("add", each) for each in ("u32", "u64", "f16", "bf16", "f32", "f32_ftz", "f64", "tf32")),
    *(
        tensor_update(update, each)
        for update in ("min", "max")
        for each in ("u32", "s32", "s64", "f16", "bf16")
    ),
    *(tensor_update(update, "u32") for update in ("inc", "dec", "and", "or", "xor")),
    *(bulk_update("add", each) for each in ("s32", "f16", "bf16", "f32", "f64")),
    bulk_update("max", "u64"),
    bulk_update("xor", "b32"),
]
