"""The parser gives back what was written, and Malformed for the rest."""

import contextlib
import functools
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuemu_cuda.toolchain import ptx_of
from gpuemu_ptx.analysis.precision import analyse
from gpuemu_ptx.syntax import names, parser
from gpuemu_ptx.syntax.model import (
    Address,
    AddressByte,
    Float,
    Group,
    Integer,
    Malformed,
    Place,
    Register,
    Sink,
    Special,
    Symbol,
)
from gpuemu_ptx.syntax.parser import parse, parse_statements

HEADER = ".version 8.5\n.target sm_90a\n.address_size 64\n"
SOURCE = Path(__file__).with_name("data") / "syntax.cu"
SCAN = "_ZN4rows4scanILb1EEEvPK6__halfPfji"


def kernel(body, after=""):
    return parse(f"{HEADER}.entry k(.param .u64 p) {{ {body} }}\n{after}").functions["k"]


def read_whole(text):
    return [function for function in parse(text).functions.values() if function.body is not None]


@functools.cache
def compiled(*flags):
    return ptx_of(f'#line 1 "{SOURCE}"\n{SOURCE.read_text()}', flags=flags)


def line_of(words):
    return next(number for number, line in enumerate(SOURCE.read_text().splitlines(), 1) if words in line)


# Each strategy gives a value with one way to write it.
gaps = st.sampled_from(["", " ", "\n\t", " /* }; */ ", ' // " {\n'])
registers = st.sampled_from(
    [("%r0", Register("%r0", "b32")), ("%r19", Register("%r19", "b32")), ("x$1", Register("x$1", "f32"))]
)
symbols = st.sampled_from([("p", Symbol("p")), ("$table", Symbol("$table"))])
integers = st.builds(
    lambda number, form: (form.format(number), Integer(number)),
    st.integers(0, 2**64 - 1),
    st.sampled_from(["{}", "{}U", "{:#x}", "0X{:X}U", "0{:o}", "{:#b}"]),
) | st.integers(1, 2**63 - 1).map(lambda number: (f"-{number}", Integer(-number)))
floats = st.integers(0, 2**32 - 1).map(lambda bits: (f"0f{bits:08X}", Float(bits, 32))) | st.integers(
    0, 2**64 - 1
).map(lambda bits: (f"0d{bits:016x}", Float(bits, 64)))
addresses = st.builds(
    lambda base, offset, gap: (f"[{gap}{base[0]}{gap}+{offset}]", Address(base[1], offset)),
    registers | symbols,
    st.integers(-99, 99),
    gaps,
)
others = st.sampled_from(
    [
        ("_", Sink()),
        ("%tid.x", Special("%tid.x")),
        ("%r20", Special("%r20")),
        ("!q", Register("q", "pred", True)),
    ]
)
singles = registers | symbols | integers | floats | others


def grouped(members, start, separator, end):
    return start + separator.join(text for text, _ in members) + end, tuple(value for _, value in members)


vectors = st.lists(singles, min_size=1, max_size=4).map(lambda members: grouped(members, "{", ",", "}"))
pairs = st.tuples(registers, registers).map(lambda members: grouped(members, "", "|", ""))
operands = (
    singles
    | addresses
    | vectors.map(lambda each: (each[0], Group(each[1], "{")))
    | pairs.map(lambda each: (each[0], Group(each[1], "|")))
)
guards = st.sampled_from([("", None), ("@q ", Register("q", "pred")), ("@!q ", Register("q", "pred", True))])
opcodes = st.sampled_from(["ret", "add.f32", "ld.shared::cta.v2.b32", "mma.sync.aligned.m16n8k8"])
statements = st.tuples(st.booleans(), guards, opcodes, st.lists(operands, max_size=4), gaps)


@given(st.lists(st.lists(statements, max_size=4), max_size=2))
def test_a_printed_module_is_read_back(bodies):
    text, expected = HEADER, {}
    for number, body in enumerate(bodies):
        text += f".visible .entry k{number}(.param .u64 p) {{ .reg .b32 %r<20>; .reg .f32 x$1; .reg .pred q;"
        instructions, labels = expected[f"k{number}"] = [], {}
        for index, (labelled, guard, opcode, members, gap) in enumerate(body):
            if labelled:
                text += f"L{index}:{gap}"
                labels[f"L{index}"] = index
            written, values = grouped(members, f"{guard[0]}{opcode} ", f"{gap},{gap}", f"{gap};{gap}")
            instructions.append((opcode, values, guard[1], text.count("\n") + 1))
            text += written
        text += "}"
    assert {
        function.name: ([(i.opcode, i.operands, i.guard, i.line) for i in function.body], function.labels)
        for function in read_whole(text)
    } == expected


@given(st.data())
def test_damaged_ptx_is_read_or_refused(data):
    text = compiled()
    pieces = st.text('{}[]();,"/*.@:!|<>=+-0x9f \n%é', max_size=4) | st.sampled_from(text.split())
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.randoms(use_true_random=False)).randrange(len(text))
        text = text[:start] + data.draw(pieces) + text[start + data.draw(st.integers(0, 12)) :]
    with contextlib.suppress(Malformed):
        functions = read_whole(text)
        assert all(0 < each.line <= text.count("\n") + 1 for function in functions for each in function.body)
        if functions:
            analyse(sorted(functions, key=lambda function: -len(function.body)))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("(1 + 2) * 3 << 1", Integer(18)),
        ("WARP_SZ - 1", Integer(31)),
        ("-7 / 2", Integer(-3)),
        ("~0 >> 60", Integer(15)),
        ("-1 < 1U ? 5 : 6", Integer(6)),
        ("(.s64) 0xFFFFFFFFFFFFFFFF", Integer(-1)),
        ("-0f3F800000", Float(0xBF800000, 32)),
        ("1.5e0 + .5", Float(0x4000000000000000, 64)),
        ("[16]", Address(None, 16)),
        ("[a - 4*2]", Address(Symbol("a"), -8)),
        ("a+8", Symbol("a", 8)),
        ("[t, {1, 2}]", Group((Symbol("t"), Group((Integer(1), Integer(2)), "{")), "[")),
    ],
)
def test_operands(text, value):
    assert parse_statements(f"mov.b64 $0, {text}")[0].operands == (Symbol("$0"), value)


def test_inner_scopes_have_names_of_their_own():
    function = kernel(
        """.reg .b32 t; .reg .v2 .f32 v;
        { .reg .pred t; @t bra done; done: } { bra done; done: neg.s32 t, t.b1; }
        mov.f32 v, v.y; done: list: .branchtargets done, done;"""
    )
    first, second, outer, vector = function.body
    assert [function.labels[branch.operands[0].name] for branch in (first, second)] == [1, 2]
    assert (function.labels["done"], function.branch_targets) == (4, {"list": ("done", "done")})
    assert first.guard.name != "t" and first.guard.type == "pred"
    assert outer.operands == (Register("t", "b32"), Register("t", "b32", selector="b1"))
    assert vector.operands[0].members[1] == vector.operands[1] != vector.operands[0].members[0]


def test_declarations():
    module = parse(
        f"""{HEADER}.global .s16 rows[][2] = {{{{1}}, {{-2, 3}}}}; .extern .shared .align 16 .b8 rest[];
        .extern .func (.param .b32 r) other(); .func f() .noreturn {{ }} .func f(); .alias other, f;
        .entry k(.param .u64 .ptr.global.align 1 x, .param .align 64 .b8 map[128]) .reqntid 8, 2 {{ }}"""
    )
    rows, rest = module.variables.values()
    assert (rows.size, [each.value for each in rows.initial]) == (8, [1, 0, -2, 3])
    assert (rest.space, rest.size, rest.alignment, rest.linkage) == ("shared", 0, 16, "extern")
    assert module.functions["other"].body == () and module.functions["f"].directives == {"noreturn": ()}
    assert [(each.size, each.alignment) for each in module.functions["k"].parameters] == [(8, 8), (128, 64)]
    assert (module.version, module.target, module.functions["k"].directives) == (
        (8, 5),
        "sm_90a",
        {"reqntid": (8, 2)},
    )


def test_made_up_code_keeps_the_last_real_place():
    function = kernel("nop; .loc 1 7 1 nop; .loc 1 0 1 nop;", '.file 1 "a.cu", 12, 34')
    assert [each.places for each in function.body] == [(), (Place("a.cu", 7),), (Place("a.cu", 7),)]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("mov.b32 a, 09;", "expected a number"),
        ("mov.b32 a, 1 / 0;", "divided by zero"),
        ("mov.b64 a, 0x10000000000000000;", "64 bits"),
        ("ld.b32 a, [b;", "expected ']'"),
        (".reg .q32 a;", ".q32"),
        (".local .b8 a[2] = {1, 2, 3};", "3 initial values"),
        ("ret", "truncated or damaged"),
        ("{" * 99 + "}" * 99, "nested"),
        (f"mov.b32 a, {'(' * 999}1{')' * 999};", "nested"),
    ],
    ids=lambda value: value[:24],
)
def test_a_fault_is_named_with_its_line(body, cause):
    with pytest.raises(Malformed, match=f"line 6: .*{cause}"):
        assert kernel(f"\nret;\n{body}").body


def test_there_is_a_limit_on_size(monkeypatch):
    monkeypatch.setattr(parser, "MAX_CHARACTERS", 20)
    with pytest.raises(Malformed, match="over the limit of 20"):
        parse(HEADER)


@pytest.mark.parametrize("flags", [(), ("-G",)])
def test_what_nvcc_writes(flags):
    module = parse(compiled(*flags))
    variables, scan = module.variables, module.functions[SCAN]
    assert variables["row"].initial == (Symbol("table", 8, generic=True),)
    assert variables["packed"].initial[2] == AddressByte(Symbol("table", 4, generic=True), 1)
    assert variables["managed"].managed and not variables["row"].managed
    assert scan.directives["maxntid"] == (128, 1, 1)
    assert names.short_name(scan.name) == "scan<true>"
    assert [names.short_name(name) for name, each in scan.variables.items() if each.space == "shared"] == [
        "partial"
    ]
    assert names.parameter_names(scan) == ("x", "out", "argument 2", "n")
    assert names.parameter_names(module.functions["hidden"]) == ("argument 0", "argument 1", "argument 2")


def test_inlined_calls_are_followed_to_the_outermost():
    exponential = next(each for each in parse(compiled()).functions[SCAN].body if each.name == "ex2")
    own = [Place(str(SOURCE), line_of(words)) for words in ("float inner", "float outer", "= outer")]
    assert list(exponential.places[-3:]) == own and len(exponential.places) > 3
    assert names.users_place(exponential.places) == own[0]


@pytest.mark.parametrize(
    ("file", "is_users"),
    [
        ("/home/me/project/include/norm.cuh", True),
        ("/usr/local/cuda-13.0/bin/../targets/x86_64-linux/include/crt/mma.hpp", False),
        ("/env/site-packages/torch/include/c10/util/Half.h", False),
        ("/opt/cccl/include/cub/block/block_scan.cuh", False),
    ],
)
def test_a_projects_own_headers_are_the_users(file, is_users):
    frames = [Place(file, 1), Place("k.cu", 2)]
    assert names.users_place(frames) == frames[not is_users]
