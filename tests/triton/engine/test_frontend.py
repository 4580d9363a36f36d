"""The private Triton interfaces that the engine leans on, and the reading of their output."""

import inspect
import re

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.language.extra.cuda import libdevice

from gpuemu_core.base.errors import Unsupported
from gpuemu_triton.engine.lowering.libdevice import is_known
from gpuemu_triton.frontend import read_program
from gpuemu_triton.ir.parser import parse
from tests.triton.engine.direct import TARGET, program

pytestmark = pytest.mark.emulator


@triton.jit
def halve(x):
    tl.store(x, tl.load(x) * 0.5)


def test_canary_triton_still_prints_the_generic_form(capfd):
    compiled = program(halve, torch.zeros(1))
    assert '"builtin.module"()' in compiled.ttir
    assert [op.name for op in compiled.flow.ops if op.name.startswith("tt.")] == [
        *("tt.func", "tt.load", "tt.store", "tt.return"),
    ]
    assert capfd.readouterr() == ("", "")


def test_ttir_from_tritons_cache_can_be_analysed(tmp_path):
    source = triton.compiler.ASTSource(halve, {"x": "*fp16"})
    (tmp_path / "halve.ttir").write_text(triton.compile(source, TARGET).asm["ttir"])
    (store,) = read_program(tmp_path / "halve.ttir").precision.rounded_stores
    assert (store.narrowing.dtype, store.narrowing.file) == ("float16", __file__)


def test_every_libdevice_function_that_triton_names_is_known():
    symbols = set(re.findall(r'"(__nv_\w+)"', inspect.getsource(libdevice)))
    assert len(symbols) > 250
    assert {symbol for symbol in symbols if not is_known(symbol)} <= {"__nv_rcp64h"}


def quoted(text):
    escaped = (chr(byte) if 32 <= byte < 127 and byte != 34 else f"\\{byte:02X}" for byte in text.encode())
    return '"' + "".join(piece * 2 if piece == "\\" else piece for piece in escaped) + '"'


TEXT = st.lists(st.sampled_from([*'"\\{}<>()[],: =%^#\né', " : (", "loc(", "->", "({", "#loc1"])).map("".join)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(TEXT, TEXT.filter(bool))
def test_any_text_in_a_message_or_a_path_stays_text(message, path):
    module = f"""
        #loc1 = loc({quoted(path)}:7:1)
        "builtin.module"() ({{
          "tt.func"() <{{sym_name = "k"}}> ({{
          ^bb0(%x: i1 loc("x"(#loc1))):
            "tt.assert"(%x) <{{message = {quoted(message)}, more = 3 : i32}}> : (i1) -> () loc(#loc1)
          }}) : () -> () loc(#loc1)
        }}) : () -> () loc(#loc1)
    """
    (op,) = parse(module)["k"].body().ops
    assert op.attributes == {"message": message, "more": 3}
    assert (op.location.file, op.location.line) == (path, 7)


def test_the_custom_form_is_refused():
    with pytest.raises(Unsupported, match="cannot read this TTIR"):
        parse("module {\n}")
