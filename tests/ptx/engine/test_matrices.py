"""What the tensor cores do with undefined elements, and the forms that are refused. conformance/ has their bits."""

import numpy as np
import pytest

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_ptx.engine.modules import LoadedModule
from tests.ptx.engine.bench import Array, run

DENSE = (
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {r0,r1,r2,r3}, {r0,r1,r2,r3}, {r4,r5}, {r6,r7,r8,r9};"
)
SPARSE = (
    DENSE.replace("mma", "mma.sp").replace("{r0,r1,r2,r3}, {r4", "{r0,r1}, {r4").replace(";", ", r10, 0;")
)
FIRST_TWO_OF_FOUR = 0x44444444


def kernel_of(code):
    """Each lane has twelve words of `in` in r0 to r11, and leaves r0 to r3 in `out`."""
    text = f""".version 8.5 .target sm_90 .address_size 64
    .visible .entry matrices(.param .u64 in, .param .u64 out) {{
      .reg .b32 r<12>, lane, row; .reg .b64 from, to; .shared .align 16 .b8 tile[512];
      mov.u32 lane, %laneid; ld.param.u64 from, [in]; ld.param.u64 to, [out];
      mad.wide.u32 from, lane, 48, from; mad.wide.u32 to, lane, 16, to;
      mov.u32 row, tile; mad.lo.u32 row, lane, 16, row;
      ld.global.v4.b32 {{r0,r1,r2,r3}}, [from]; ld.global.v4.b32 {{r4,r5,r6,r7}}, [from+16];
      ld.global.v4.b32 {{r8,r9,r10,r11}}, [from+32];
      {code}
      st.global.v4.b32 [to], {{r0,r1,r2,r3}};
      ret;
    }}"""
    return LoadedModule(text).kernel("matrices")


def undefined_results(code, lane, register):
    """The lanes and registers that are spoilt if one byte of one register is undefined."""
    words = np.zeros((32, 12), np.int32)
    words[:, 10] = FIRST_TWO_OF_FOUR
    given, out = Array(words), Array(size=128)
    given.buffer.need_states()[48 * lane + 4 * register] = 1
    run(kernel_of(code), 1, 32, given, out)
    return {tuple(place) for place in np.argwhere(out.states.reshape(32, 4)).tolist()}


def holders(rows, columns):
    return {(row % 8 * 4 + column // 2, row // 8 * 2 + column % 2) for row in rows for column in columns}


@pytest.mark.parametrize(
    ("code", "lane", "register", "spoilt"),
    [
        pytest.param(DENSE, 9, 1, holders([10], range(8)), id="a row of A"),
        pytest.param(DENSE, 13, 5, holders(range(16), [3]), id="a column of B"),
        pytest.param(DENSE, 6, 9, holders([9], [5]), id="an element of C"),
        pytest.param(SPARSE, 12, 4, holders(range(16), [3]), id="a row of B that a sparse A selects"),
        pytest.param(SPARSE, 13, 4, set(), id="one that it does not"),
        pytest.param(SPARSE, 8, 10, holders([2], range(8)), id="metadata"),
        pytest.param(SPARSE, 9, 10, set(), id="metadata of a lane that is not selected"),
    ],
)
def test_an_undefined_element_spoils_only_the_sums_that_it_is_in(code, lane, register, spoilt):
    assert undefined_results(code, lane, register) == spoilt


def test_an_undefined_element_is_followed_through_a_transposing_load():
    code = "st.shared.v4.b32 [row], {r4,r5,r6,r7}; ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {r0,r1,r2,r3}, [row];"
    # Row 3 and column 2 of the second tile.
    assert undefined_results(code, 11, 5) == {(4 * 2 + 3 // 2, 1)}


def test_ldmatrix_ignores_the_addresses_of_lanes_that_have_no_row():
    code = """st.shared.v4.b32 [row], {r4,r5,r6,r7}; shr.u32 r8, lane, 3; mad.lo.u32 row, r8, 99999, row;
    ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r0}, [row];"""
    given, out = Array(np.arange(32 * 12)), Array(size=128)
    run(kernel_of(code), 1, 32, given, out)
    assert out.values[::4].tolist() == [12 * (lane // 4) + 4 + lane % 4 for lane in range(32)]


@pytest.mark.parametrize(
    "code",
    [
        DENSE.replace("m16n8k16", "m16n8k32"),
        DENSE.replace("row.col", "col.row"),
        DENSE.replace("f32.f16.f16.f32", "f32.e2m1.e2m1.f32"),
        DENSE.replace(".f32.f16.f16", ".kind::f8f6f4.f32.e4m3.e4m3"),
        DENSE.replace("{r4,r5}", "{r4}"),
        SPARSE.replace("r10, 0", "r10, 4"),
        "ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {r0,r1}, [row];",
        "wmma.load.a.sync.aligned.col.m8n8k32.shared.s4 {r0}, [row];",
        "wmma.load.c.sync.aligned.row.m16n16k8.shared.s32 {r0,r1,r2,r3,r4,r5,r6,r7}, [row];",
        "tcgen05.wait::ld.sync.aligned;",
    ],
    ids=lambda code: code.split()[0],
)
def test_other_forms_are_refused_by_name(code):
    with pytest.raises(Unsupported, match=code.split()[0].rstrip(";")):
        run(kernel_of(code), 1, 32, Array(np.zeros(32 * 12)), Array(size=128))
