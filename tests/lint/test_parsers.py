"""Properties of the parsers: they find what was put in, and refuse the rest with Malformed."""

import contextlib
import struct
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuemu_lint.instructions import CLASSES, ptx_classes, sass_classes
from gpuemu_lint.kernels import Place
from gpuemu_lint.parsers import Malformed, containers, ptx, resources, sass
from gpuemu_lint.parsers.listing import opcodes_of
from gpuemu_ptx.syntax.names import demangle
from tests.lint.support import HEADER, ptx_kernel

quick = settings(max_examples=30)

PTX_STATEMENTS = {
    "ld.global.v4.b32 { %r1, %r2, %r3, %r4 }, [ %rd1 + 0 ];": "ld.global.v4.b32",
    "@!%p1 st.shared::cta.b16 [%r1], %rs1;": "st.shared::cta.b16",
    "cp.async.cg.shared.global [ %r1 + 0 ], [ %rd1 + 0 ], 0x10, %r2;": "cp.async.cg.shared.global.b128",
    "mma.sync.aligned.m16n8k8\n{%f1},\n{%r1},\n{%r2};": "mma.sync.aligned.m16n8k8",
    "{ .reg .pred p; wait: @p bra wait; }": "bra",
    "$L__BB0_1: ret;": "ret",
    ".reg .b32 %r<9>;": None,
    '.pragma "nounroll; // {";': None,
    "proto : .callprototype (.param .b32 _) _ ();": None,
    ".loc 1 0 3": None,
}
PTX_FILLERS = [" ", "\n", "\t\n\n", " // add.f64 %fd1; }\n", " /* .entry fake() { \n mul.f64; */ "]
PTX_DECLARATIONS = [
    ".global .align 4 .b8 table[3] = {1, 2, 3};",
    ".extern .func (.param .b32 r) vprintf(.param .b64 a);",
    '.file 1 "/src//a;b{.cu"\n',
    ".section .debug_abbrev { .b8 1 \n label: .b8 17 }",
]
names = st.from_regex(r"[a-z_][\w$]{0,6}", fullmatch=True, alphabet=st.characters(codec="ascii"))
ptx_bodies = st.lists(st.tuples(st.sampled_from(list(PTX_STATEMENTS)), st.sampled_from(PTX_FILLERS)))
ptx_modules = st.dictionaries(names, st.tuples(ptx_bodies, st.sampled_from(PTX_DECLARATIONS)), max_size=3)


def damaged(text):
    """The text with one stretch replaced."""
    cuts = st.tuples(
        st.integers(0, len(text)), st.integers(0, 12), st.text('{};"/*.@:0x9 \n\t(é', max_size=5)
    )
    return cuts.map(lambda cut: text[: cut[0]] + cut[2] + text[cut[0] + cut[1] :])


@quick
@given(ptx_modules)
def test_ptx_opcodes_are_found_whatever_surrounds_them(module):
    text = HEADER + "".join(
        f"{declaration} .visible .entry {name}(.param .u64 a) .maxntid 32, 1, 1 {{{''.join(sum(body, ()))}}}"
        for name, (body, declaration) in module.items()
    )
    functions = ptx.parse(text).functions
    assert list(functions) == list(module)
    for name, (body, _) in module.items():
        expected = Counter(filter(None, (PTX_STATEMENTS[statement] for statement, _ in body)))
        assert {opcode: use.count for opcode, use in opcodes_of(functions, name).items()} == expected


@quick
@given(st.integers(1, len(ptx_kernel(values=2)) - 2))
def test_ptx_cut_inside_a_kernel_is_always_refused(length):
    with pytest.raises(Malformed, match="truncated"):
        ptx.parse(HEADER + ptx_kernel(values=2)[:length])


@given(damaged(HEADER + "".join(PTX_DECLARATIONS) + f".entry k() {{ {' '.join(PTX_STATEMENTS)} }}"))
def test_damaged_ptx_never_crashes(text):
    with contextlib.suppress(Malformed):
        assert ptx.parse(text).target.startswith("sm_")


def test_ptx_counts_callees_once_and_points_at_the_users_line():
    module = ptx.parse(
        HEADER
        + """
        .func (.param .b32 r) twice(.param .b32 a) { .loc 1 3 1 mul.f64 %fd1, %fd1, %fd1; call twice; }
        .entry k() {
            .loc 2 99 1, function_name $L__info_string0, inlined_at 1 12 5
            call.uni (r0), twice, (p0); call.uni (r0), twice, (p0); add.f32 %f1, %f1, %f1;
        }
        .file 1 "/src/gr\\303\\266\\303\\237e.py"
        .file 2 "/site/triton/language/standard.py"
        """
    )
    uses = opcodes_of(module.functions, "k")
    assert (uses["mul.f64"].count, uses["mul.f64"].place) == (1, Place("/src/größe.py", 3))
    assert uses["add.f32"].place == Place("/src/größe.py", 12)


sass_lines = st.tuples(
    st.sampled_from(["", "@P0 ", "@!UPT "]),
    st.sampled_from(["LDG.E.128", "STL.64", "HGMMA.64x128x16.F32", "EXIT", "NOP"]),
    st.integers(1, 9999),
)


def sass_listing(sections):
    lines = []
    for name, body in sections.items():
        lines += [
            f'\t.section\t.text.{name},"ax",@progbits',
            f'   .other  {name},@"STO_CUDA_ENTRY STV_DEFAULT"',
        ]
        for index, (guard, opcode, line) in enumerate(body):
            lines.append(f'\t//## File "/cuda/include/x.h", line 1 inlined at "k.cu", line {line}')
            lines += [
                f'\t//## File "k.cu", line {line}',
                f"   /*{16 * index:04x}*/  {guard}{opcode} R1 ;",
                ".L_x_1:",
            ]
    return "\n".join(lines)


@quick
@given(st.dictionaries(names, st.lists(sass_lines), max_size=3))
def test_sass_opcodes_lines_and_offsets_are_found(sections):
    parsed = sass.parse(sass_listing(sections))
    assert list(parsed) == list(sections)
    for name, body in sections.items():
        assert parsed[name].is_kernel
        assert parsed[name].instructions == Counter(
            (op, Place("k.cu", n)) for _, op, n in body if op != "NOP"
        )
        assert list(parsed[name].local_accesses) == [
            16 * i for i, (_, op, _) in enumerate(body) if "STL" in op
        ]


@given(damaged(sass_listing({"k": [("@P0 ", "STL.64", 3), ("", "CALL.ABS `(f)", 4)]})))
def test_damaged_sass_never_crashes(text):
    assert sum(section.instructions.total() for section in sass.parse(text).values()) <= 2


def resource_dump(functions):
    lines = ["64-bit ELF: type=ET_EXEC, ABI=8, sm=100a, toolkit=13.4, flags=0x9006402"]
    for name, (_, threads, offsets) in functions.items():
        lines += [f".nv.info.{name}", "\tValue:\tAt Entry Fragments", ""]  # a blank line does not end it
        lines += [f"\t\tSpillRefill : \tOffset : {offset:#x}" for offset in offsets]
        lines += [
            "\tAttribute:\tEIATTR_REQNTID",
            "\tFormat:\tEIFMT_SVAL",
            f"\tValue:\t{threads:#x} 0x2 0x1 ",
            "",
        ]
    lines += [".nv.callgraph", "Resource usage:"]
    for name, (registers, _, _) in functions.items():
        lines += [f" Function {name}:", f"  REG:{registers} STACK:UNKNOWN SHARED:0 LOCAL:0 CONSTANT[0]:548"]
    return "\n".join(lines)


@quick
@given(
    st.dictionaries(
        names, st.tuples(st.integers(0, 255), st.integers(1, 512), st.sets(st.integers(0, 2**20)))
    )
)
def test_resources_stay_with_their_function(functions):
    cubin = resources.parse(resource_dump(functions))
    assert (cubin.arch, cubin.toolkit) == ("sm_100", "13.4")
    found = {name: (f.figures["REG"], f.threads // 2, f.spill_offsets) for name, f in cubin.functions.items()}
    assert found == functions


@given(damaged(resource_dump({"k": (32, 64, {16})})))
def test_damaged_resources_never_crash(text):
    with contextlib.suppress(Malformed):
        assert resources.parse(text).arch.startswith("sm_")


@quick
@given(st.dictionaries(names, st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 9999)), min_size=1)))
def test_logged_spills_add_up_a_kernels_functions(kernels):
    log = "".join(
        f"ptxas info    : Compiling entry function '{name}' for 'sm_90'\n"
        + "".join(
            f"ptxas info    : Function properties for f\n    8 bytes stack frame, {stores} bytes "
            f"spill stores, {loads} bytes spill loads\n"
            for stores, loads in functions
        )
        for name, functions in kernels.items()
    )
    assert resources.logged_spills(log) == {
        n: tuple(map(sum, zip(*f, strict=True))) for n, f in kernels.items()
    }


@quick
@given(st.lists(st.binary(max_size=9), min_size=1, max_size=4), st.data())
def test_containers_give_their_parts_back_and_notice_a_cut(bodies, data):
    fats = [struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body for body in bodies]
    archive = b"!<arch>\n" + b"".join(
        b"%-48s%-10d`\n%s" % (b"k.o/", len(f), f + b"\n" * (len(f) % 2)) for f in fats
    )
    assert containers.members(archive) == fats
    whole = b"".join(fats)
    containers.require_whole(whole)
    cut = data.draw(st.integers(2, len(fats[-1]) - 4))
    for read, damaged_data in ((containers.members, archive), (containers.require_whole, whole)):
        with pytest.raises(Malformed, match="truncated"):
            read(damaged_data[:-cut])


@given(st.sampled_from([b"\x7fELF\x02", b"\x50\xed\x55\xba", b"!<arch>\n"]), st.binary(max_size=90))
def test_damaged_containers_never_crash(magic, rest):
    assert containers.identify(magic + rest) is not None
    for read in (containers.require_whole, containers.members):
        with contextlib.suppress(Malformed):
            read(magic + rest)


@given(st.text("_Z4scalePfiILEv0", max_size=16))
def test_any_symbol_has_a_name(tail):
    assert demangle(f"_Z{tail}")


@pytest.mark.parametrize(
    ("opcode", "expected"),
    [
        ("LDG.E.U16.CONSTANT", "global_load_16"),
        ("LDG.E.LTC128B", "global_load_32"),
        ("LDGSTS.E.BYPASS.128", "global_load_128"),
        ("LDGSTS.E.LTC128B.64", "global_load_64"),
        ("STG.E.ENL2.256", "global_store_256"),
        ("LDSM.16.MT88.4", "shared_load_128"),
        ("LDGDEPBAR", ""),
        ("HFMA2.MMA", "fma"),
        ("HMMA.16816.F32", "tensor_core"),
        ("DMMA.884", "tensor_core fp64"),
        ("QGMMA.64x128x32.F32.E4M3.E4M3", "tensor_core async_tensor_core"),
        ("UTCHMMA", "tensor_core async_tensor_core"),
        ("UTMALDG.2D", "bulk_load"),
        ("MUFU.RCP64H", "fp64"),
        ("DEPBAR.LE", ""),
        ("REDUX.SUM", ""),
        ("ld.global.nc.L2::128B.v4.f32", "global_load_128"),
        ("ld.global.f64", "global_load_64"),
        ("ld.param.u64", ""),
        ("st.shared::cta.v2.b16", "shared_store_32"),
        ("st.local.v4.f32", "local_store"),
        ("ldmatrix.sync.aligned.m8n8.x4.shared.b16", "shared_load_128"),
        ("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes", "bulk_load"),
        ("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group", "bulk_store"),
        ("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16", "tensor_core async_tensor_core"),
        ("wgmma.fence.sync.aligned", ""),
        ("wmma.load.a.sync.aligned.row.m16n16k16.global.f16", ""),
        ("cvt.f64.f32", "fp64"),
        ("bar.warp.sync", ""),
    ],
)
def test_instruction_classes(opcode, expected):
    classify = sass_classes if opcode[0].isupper() else ptx_classes
    assert classify(opcode) == {"instructions", *expected.split()}


OPCODE_PARTS = "ld st cp LDG STS LDSM global shared bulk v8 x4 b128 f64 128 U8 4"


@given(st.lists(st.sampled_from(OPCODE_PARTS.split()), min_size=1))
def test_every_class_is_a_metric(parts):
    assert sass_classes(".".join(parts)) | ptx_classes(".".join(parts)) <= set(CLASSES)
