"""What a launch says of its steps, for `gpuemu explain`."""

import functools
import struct
from pathlib import Path

import numpy as np
import pytest

from gpuemu import KernelFault
from gpuemu_core.sdk.traces import Place, Trace
from gpuemu_cuda.toolchain import ptx_of
from gpuemu_ptx.engine.layout import ENTRY_BYTES
from gpuemu_ptx.engine.modules import LoadedModule
from tests.ptx.conformance import emulated, harness, records
from tests.ptx.engine.bench import Array, run
from tests.ptx.engine.consistency import chain, check, inputs, stores_to

SOURCE = Path(__file__).with_name("traced.cu")
BUILDS = pytest.mark.parametrize("flags", [(), ("-G",)], ids=["optimised", "-G"])


@functools.cache
def module(*flags):
    text = SOURCE.read_text()
    return LoadedModule(ptx_of(f'#line 1 "{SOURCE}"\n{text}', name=SOURCE.name, flags=flags))


def line_of(text):
    (found,) = [number for number, line in enumerate(SOURCE.read_text().splitlines(), 1) if text in line]
    return Place(str(SOURCE), found)


def floats(values, dtype=np.float32):
    return Array(values, dtype=dtype)


def begun(grid, room=1 << 24, focus=None):
    work = (trace := Trace(room)).begin("kernel", Place("", 0), (grid, 1, 1), ())
    work.focus = focus and frozenset(focus)
    return trace, work


def traced(kernel, grid, block, *arguments, flags=(), **options):
    trace, work = begun(grid, **options)
    kernel = module(*flags).kernel(kernel) if isinstance(kernel, str) else kernel
    run(kernel, grid, block, *arguments, work=work)
    return trace


def failed(kernel, block, *arguments, flags=()):
    """The finding, which is the same without a trace, and the last steps of the thread that it names."""
    trace, work = begun(1)
    faults = []
    for given in (None, work):
        with pytest.raises(KernelFault) as caught:
            run(module(*flags).kernel(kernel), 1, block, *arguments, work=given)
        faults.append(caught.value)
    assert (str(faults[0]), faults[0].details) == (str(faults[1]), faults[1].details)
    return trace, faults[1], list(work.log.last_steps((0, 0, 0), tuple(faults[1].details["thread"])))


def store_of(trace, array, index):
    offset = index * array.values.itemsize
    return [each for each in stores_to(trace, array.buffer) if each.access.offsets[0] == offset][-1]


def having(steps, action):
    return [step for step in steps if step.instruction.action == action]


def loaded(trace, store):
    """The elements whose values reach it."""
    loads = having(chain(trace, [store], ["value"]), "load")
    accesses = [each.access for each in loads if not each.access.is_shared]
    return {(each.tensor.name, (each.offsets[0] - each.tensor.start) // each.size) for each in accesses}


def spelt(compare):
    left, right = (each.values[0] for each in inputs(compare))
    return f"{left:g} {compare.instruction.word} {right:g} is {compare.values[0]}"


def behind(branch):
    """The tests that it goes by itself."""
    tests = [each for each in inputs(branch, "condition") if each.instruction.action != "branch"]
    while any(each.instruction.action != "compare" for each in tests):
        tests = [
            x for each in tests for x in ([each] if each.instruction.action == "compare" else inputs(each))
        ]
    return [spelt(each) for each in tests]


@pytest.mark.parametrize(
    ("way", "lines_of_y", "lines_of_z"),
    [
        (0, [], ["either[threadIdx"]),
        (1, ["either[threadIdx"], []),
        (2, ["way == 2"], ["either[threadIdx"]),
        (3, ["way == 3"], ["either[threadIdx"]),
    ],
)
def test_a_launch_names_the_lines_that_stored_to_each_buffer(way, lines_of_y, lines_of_z):
    y, z, flags = floats([0] * 64), floats([0] * 64), Array(size=32)
    result = run(module().kernel("two_ways"), 1, 32, y, z, flags, way)
    wanted = {y: lines_of_y, z: lines_of_z, flags: ["flags[threadIdx"]}
    assert set(result.store_lines) == {(each.buffer, line_of(x)) for each in wanted for x in wanted[each]}


@BUILDS
def test_a_store_leads_to_its_operands_by_line_and_name(flags):
    x, y = floats(range(40)), floats([0] * 64)
    trace = traced("padded", 2, 32, x, y, 40, struct.pack("f", 0.5), flags=flags)
    store = store_of(trace, y, 35)
    assert (store.program, store.thread, store.values.tolist()) == ((1, 0, 0), (3, 0, 0), [np.float32(1 / 7)])
    assert (store.instruction.place, store.instruction.dtype) == (line_of("2.5f"), "float32")
    assert store.access.tensor.name == "y" and store is store_of(trace, y, 35)
    steps = chain(trace, [store], ["value"])
    assert {
        (each.instruction.word, each.values[0], each.instruction.place.line)
        for each in steps
        if each.instruction.action in ("compute", "constant", "load")
    } == {
        ("/", np.float32(1 / 7), line_of("2.5f").line),
        ("constant", 2.5, line_of("2.5f").line),
        ("*", 17.5, line_of("* scale").line),
        ("load", 35, line_of("// fetches").line),
    }
    assert [(each.instruction.variable, each.values[0]) for each in having(steps, "argument")] == [
        ("scale", 0.5)
    ]
    address = chain(trace, inputs(store, "address"))
    assert {(each.instruction.word, each.values[0]) for each in having(address, "index")} == {
        ("blockIdx.x", 1),
        ("threadIdx.x", 3),
    }
    (load,) = having(steps, "load")
    assert behind(*inputs(load, "condition")) == ["35 < 40 is True"]


@BUILDS
def test_a_value_that_a_branch_left_alone_is_a_select(flags):
    y = floats([0] * 64)
    trace = traced("padded", 2, 32, floats(range(40)), y, 40, struct.pack("f", 0.5), flags=flags)
    (kept,) = having(chain(trace, [store_of(trace, y, 41)], ["value"]), "select")
    (branch,) = inputs(kept, "condition")
    assert (kept.values[0], kept.instruction.dtype, kept.instruction.place) == (
        0,
        "float32",
        line_of("// pads"),
    )
    assert behind(branch) == ["41 < 40 is False"]


def test_a_reduction_is_followed_through_a_loop_shuffles_and_shared_memory():
    values, y = np.random.default_rng(0).normal(size=200), floats([0] * 2)
    trace = traced("row_sums", 2, 64, floats(values), y, 100)
    store = store_of(trace, y, 1)
    assert loaded(trace, store) == {("x", at) for at in range(100, 200)}
    steps = chain(trace, [store], ["value"])
    assert {each.instruction.place for each in having(steps, "sum")} == {
        line_of("sum += x"),
        line_of("__shfl"),
    }
    assert [each.instruction.word for each in having(steps, "extreme")] == ["max"]
    shared = [each.access for each in having(steps, "load") if each.access.is_shared]
    assert [(each.tensor.name, each.tensor.shape, each.offsets[0]) for each in shared] == [
        ("partial", (2,), 0),
        ("partial", (2,), 4),
    ]
    assert {each.program for each in stores_to(trace, shared[0].memory)} == {(1, 0, 0)}
    (end,) = [each for each in having(steps, "select") if each.thread == (40, 0, 0)]
    (branch,) = [each for each in inputs(end, "condition") if each.instruction.word == "loop"]
    assert (branch.instruction.place, behind(branch)) == (line_of("// trips"), ["104 < 100 is False"])
    assert check(trace, [store])["sum"] == 100 + 62


@pytest.mark.parametrize(("n", "test"), [(0, "0 < 0 is False"), (2, "2 < 2 is False")])
def test_a_loop_leaves_its_variable_to_the_test_that_ended_it(n, test):
    trace = traced("repeats", 1, 1, floats([2, 3]), y := floats([0]), n)
    kept = having(chain(trace, [store_of(trace, y, 0)], ["value"]), "select")[0]
    assert (kept.values[0], behind(inputs(kept, "condition")[0])) == (y.values[0], [test])


@BUILDS
def test_an_element_that_was_not_stored_has_a_detour(flags):
    y, z = floats([0] * 32), floats([0] * 32)
    log = traced("stops_short", 1, 32, floats(range(32)), y, z, 32, flags=flags).works[0].log
    (branch,) = log.detours(y.buffer)
    assert (branch.thread, branch.instruction.place) == ((31, 0, 0), line_of("// short"))
    assert behind(branch) == ["31 < 31 is False"]
    assert not list(log.detours(z.buffer))


@pytest.mark.parametrize(
    ("thread", "tests"),
    [(2, ["1 >= 2 is False"]), (29, ["28 < 25 is False"]), (22, ["21 < 20 is False"])],
)
def test_a_test_is_shown_as_the_source_has_it(thread, tests):
    y = floats([0] * 32)
    trace = traced("borders", 1, 32, floats(range(32)), y, 25)
    (kept,) = having(chain(trace, [store_of(trace, y, thread)], ["value"]), "select")
    assert behind(*inputs(kept, "condition")) == tests
    assert check(trace, stores_to(trace, y.buffer))["compare"] > 32


def test_packed_halves_are_a_step_each():
    values, y = np.arange(16) / 2, floats([0] * 16, np.float16)
    trace = traced("halves", 1, 2, floats(values, np.float16), y)
    stores = [store_of(trace, y, at) for at in range(8, 16)]
    assert [(each.instruction.dtype, each.values[0]) for each in stores] == [
        ("float16", x) for x in y.values[8:]
    ]
    wanted = [[8, 10], [9, 11], [11], [10], [15], [12], [14], [15]]
    assert [sorted(at for _, at in loaded(trace, each)) for each in stores] == wanted
    assert check(trace, stores)["compute"] >= 5


def test_a_mere_copy_has_the_type_that_its_parameter_points_to():
    y = floats([0] * 32)
    trace = traced("_Z8reversesPKfPf", 1, 32, floats(range(32)), y)
    steps = chain(trace, [store_of(trace, y, 3)], ["value"])
    assert [(each.instruction.action, each.instruction.dtype, each.values[0]) for each in steps] == [
        (action, "float32", 28) for action in ("store", "load", "store", "load")
    ]


@BUILDS
def test_values_are_followed_through_local_arrays_and_recursion(flags):
    y = floats([0] * 2)
    trace = traced("calls", 1, 2, floats(range(16)), y, 6, flags=flags)
    store = store_of(trace, y, 1)
    assert loaded(trace, store) == {("x", 8), ("x", 11)}
    products = having(chain(trace, [store], ["value"]), "compute")
    assert [(each.instruction.word, each.values[0]) for each in products] == [("*", 704), ("*", 88)]
    assert check(trace, [store])["move"] > 4


def test_atomics_and_votes_lead_to_every_thread():
    total, votes = floats([0]), Array(size=32)
    trace = traced("counts", 1, 32, floats(range(32)), total, votes)
    updates = stores_to(trace, total.buffer)
    assert [each.values[0] for each in updates] == np.cumsum(range(32)).tolist()
    assert [inputs(each)[0].values[0] for each in having(updates, "atomic")] == list(range(32))
    (choice,) = inputs(store_of(trace, votes, 5))
    assert loaded(trace, *inputs(choice, "condition")) == {("x", at) for at in range(32)}


@pytest.mark.parametrize(("n", "casts"), [(30, [10]), (3 * 2**32 + 30, [10, 10])])
def test_what_a_compiler_adds_does_not_pass_for_the_users(n, casts):
    trace = traced("activates", 1, 1, floats([100, 2, 20]), y := floats([0] * 4), n)
    chains = [chain(trace, [store_of(trace, y, at)]) for at in range(4)]
    assert [
        [(each.instruction.word, each.values[0]) for each in having(steps, "compute") if each.values]
        for steps in chains[:2]
    ] == [[("+", np.inf), ("exp", np.inf)], [("exp", y.values[1])]]
    assert not having(chains[2], "select") + having(chains[2], "compare")
    assert [each.values[0] for each in having(chains[3], "cast")] == casts


def test_an_element_of_a_product_comes_from_its_row_and_its_column():
    a, b = (floats(each, np.float16) for each in np.random.default_rng(0).normal(size=(2, 256)))
    trace = traced("multiplies", 1, 32, a, b, c := floats([0] * 256))
    store = store_of(trace, c, 16 * 11 + 5)
    assert loaded(trace, store) == {
        each for k in range(16) for each in (("a", 16 * 11 + k), ("b", 16 * k + 5))
    }
    assert check(trace, stores_to(trace, c.buffer))["product"] == 256


@BUILDS
def test_the_log_ends_with_the_access_that_strayed(flags):
    x = floats(range(8))
    _, _, (load, *_) = failed("gathers", 4, x, Array([1, 2, 9, 3]), floats([0] * 4), flags=flags)
    assert (load.instruction.action, load.thread, load.values) == ("load", (2, 0, 0), None)
    assert (load.access.memory, load.access.offsets[0], load.access.tensor.name) == (x.buffer, 36, "x")


def test_a_stray_access_keeps_the_memory_of_its_pointer():
    x, y = floats(range(8)), floats([0] * 4)
    index = (y.buffer.address - x.buffer.address) // 4
    kernel = written(f"ld.param.u64 %d0, [x]; ld.global.f32 %r0, [%d0+{4 * index}];")
    _, work = begun(1)
    with pytest.raises(KernelFault, match="outside its allocation"):
        run(kernel, 1, 1, x, y, work=work)
    (load,) = work.log.last_steps((0, 0, 0), None)
    assert (load.access.memory, load.access.offsets[0]) == (x.buffer, 4 * index)


def test_the_log_ends_with_a_branch_on_an_undefined_value():
    trace, _, (branch, *_) = failed("tests_unwritten", 1, Array(size=1), Array(size=1))
    assert (branch.instruction.action, branch.instruction.place) == ("branch", line_of("// undefined"))
    assert loaded(trace, *inputs(branch, "condition")) == {("x", 0)}


def test_the_log_ends_with_a_barrier_that_others_go_round():
    _, _, (barrier, *_) = failed("goes_round", 64, Array(size=64), 40)
    assert (barrier.instruction.word, barrier.instruction.place) == ("barrier", line_of("// skipped"))
    assert behind(*inputs(barrier, "condition")) == ["0 < 40 is True"]


def test_a_race_names_both_accesses_and_the_log_has_them():
    trace, fault, steps = failed("races", 64, Array(size=64))
    load, details = next(each for each in steps if each.access.is_shared), fault.details
    rivals = [
        each for each in stores_to(trace, load.access.memory) if each.access.offsets == load.access.offsets
    ]
    assert [(list(each.program), list(each.thread), *each.instruction.place) for each in rivals] == [
        tuple(details[f"other_{key}"] for key in ("program", "thread", "file", "line"))
    ]


def written(body):
    """A kernel with the parameters x and y, and some registers."""
    text = f""".version 8.0 .target sm_90 .address_size 64
    .func (.reg .f32 doubled) twice(.reg .f32 given) {{ add.f32 doubled, given, given; ret; }}
    .visible .entry k(.param .u64 x, .param .u64 y) {{
      .reg .b64 %d<4>; .reg .b32 %r<4>; .reg .pred %p;
      {body}
      ret;
    }}"""
    return LoadedModule(text).kernel("k")


def test_a_guard_is_a_condition_and_what_it_turns_off_is_an_idle_row():
    kernel = written(
        """ld.param.u64 %d0, [x]; ld.param.u64 %d1, [y]; mov.u32 %r0, %tid.x; setp.lt.u32 %p, %r0, 2;
        mad.wide.u32 %d0, %r0, 4, %d0; mad.wide.u32 %d1, %r0, 4, %d1;
        mov.b32 %r1, 0f40E00000; @%p ld.global.b32 %r1, [%d0];
        call (%r2), twice, (%r1);
        selp.b32 %r3, %r2, %r1, %p; st.global.b32 [%d1], %r3;"""
    )
    x, y = floats([3, 4]), floats([0] * 3)
    trace = traced(kernel, 1, 3, x, y)
    table = trace.works[0].log.accesses(x.buffer)
    assert (table.offsets.tolist(), table.active.tolist()) == ([0, 4, 8], [True, True, False])
    on, off = (chain(trace, [store_of(trace, y, at)], ["value"]) for at in (1, 2))
    assert [each.values[0] for each in on if each.instruction.action != "move"] == [8, 8, 8, 4]
    assert [spelt(each) for each in inputs(on[-1], "condition")] == ["1 < 2 is True"]
    assert [(each.instruction.action, each.values[0]) for each in off[1:]] == [
        ("select", 7),
        ("select", 7),
        ("constant", 7),
    ]
    assert [spelt(each) for step in off[1:3] for each in inputs(step, "condition")] == ["2 < 2 is False"] * 2


def test_a_constant_in_a_register_keeps_its_bits():
    kernel = written(
        """ld.param.u64 %d1, [y]; mov.b32 %r0, 1065353216; mov.f32 %r1, 3;
        add.f32 %r2, %r0, %r1; st.global.b32 [%d1], %r2;"""
    )
    trace = traced(kernel, 1, 1, 0, y := floats([0]))
    assert [each.values[0] for each in chain(trace, stores_to(trace, y.buffer), ["value"])] == [4, 4, 1, 3]


def test_bulk_copies_are_followed_element_by_element():
    kernel = written(
        """.shared .align 16 .b8 tile[32]; .shared .align 8 .b64 landed;
        ld.param.u64 %d0, [x]; ld.param.u64 %d1, [y];
        mbarrier.init.shared.b64 [landed], 1; fence.proxy.async;
        mbarrier.arrive.expect_tx.shared.b64 _, [landed], 32;
        cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%d0], 32, [landed];
        again: mbarrier.try_wait.parity.shared.b64 %p, [landed], 0; @!%p bra again;
        cp.async.bulk.global.shared::cta.bulk_group [%d1], [tile+16], 16;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    )
    trace = traced(kernel, 1, 1, Array(range(10, 18)), y := Array(size=4))
    stores = stores_to(trace, y.buffer)
    assert [(each.values[0], loaded(trace, each)) for each in stores] == [
        (10 + at, {("argument 0", at)}) for at in range(4, 8)
    ]
    assert check(trace, stores) == {"store": 8, "load": 4}


def padded(**options):
    y = floats([0] * 256)
    trace = traced("padded", 8, 32, floats([1, 2] * 128), y, 256, struct.pack("f", 1), **options)
    assert y.values.tolist() == [2.5, 1.25] * 128
    return trace.works[0], stores_to(trace, y.buffer)


def test_only_the_stores_are_kept_of_blocks_out_of_focus():
    work, stores = padded(focus=[(5, 0, 0)])
    assert [each.values[0] for each in stores] == [2.5, 1.25] * 128
    assert [(each.is_followed, bool(inputs(each))) for each in stores] == [
        (at // 32 == 5,) * 2 for at in range(256)
    ]
    assert not work.is_cut


@pytest.mark.parametrize(("entries", "is_cut"), [(1200, False), (300, True), (0, True)])
def test_when_room_runs_low_the_stores_go_last(entries, is_cut):
    work, stores = padded(room=entries * ENTRY_BYTES + 1)
    followed = [each.is_followed for each in stores]
    assert (work.is_cut, len(stores) < 256) == (is_cut, is_cut)
    assert (
        followed == sorted(followed, reverse=True) and sum(followed) < 64 and any(followed) == bool(entries)
    )


@pytest.mark.parametrize(
    ("suite", "case"),
    [
        pytest.param(suite, case, id=f"{suite}-{case.name}")
        for suite, step in (("threads", 3), ("matrices", 4))
        for case in harness.cases_of(suite)[::step]
    ],
)
def test_a_traced_kernel_computes_what_the_gpu_did_by_steps_that_agree(suite, case):
    trace = Trace(room=64 << 20, whole=64)
    work = trace.begin(case.name, Place("", 0), case.grid, ())
    output, result = emulated.launched(suite, case, work)
    assert records.differences(case, output, records.read(suite)[case.name]) == []
    stores = stores_to(trace, result.written[-1])
    assert sum(check(trace, stores[:: len(stores) // 4 + 1]).values()) > 0
