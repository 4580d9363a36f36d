"""Finding who wrote an element, and which element an offset is."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpuemu_core.causes.memory import Memories
from gpuemu_core.causes.source import assigned_in, line_at
from gpuemu_core.model.trace import Access, Accesses, Instruction, Place, Step, Tensor, Trace

MEMORY, HERE = object(), Place("a.py", 1)
LANES = st.lists(
    st.tuples(st.integers(0, 7), st.booleans()), min_size=1, max_size=4, unique_by=lambda each: each[0]
)
ACCESSES = st.lists(
    st.tuples(st.sampled_from(["load", "store"]), st.sampled_from([1, 2, 4]), LANES), max_size=8
)


def launched(trace, accesses):
    work, steps = trace.begin("kernel", HERE, (1,), ()), []
    for count, (action, size, lanes) in enumerate(accesses):
        steps.append(step := Step())
        step.instruction, step.time = Instruction(HERE, action, action), work.time(count)
        step.access = Access(
            MEMORY, size * np.array([at for at, _ in lanes]), np.array([on for _, on in lanes]), size
        )
    work.log = SimpleNamespace(
        accesses=lambda _: Accesses.of(steps), step=lambda time: steps[time - work.time(0)]
    )
    work.writes[MEMORY] = []
    return steps


@given(ACCESSES, st.sampled_from([1, 2, 4]), st.integers(0, 8))
def test_writers_are_the_last_stores_to_each_byte(accesses, size, before):
    steps, last = launched(trace := Trace(), accesses), {}
    for step in steps[:before]:
        access = step.access
        for lane in np.flatnonzero(access.active) if step.instruction.action == "store" else ():
            last |= {access.offsets[lane] + byte: (step, lane) for byte in range(access.size)}
    offsets = size * np.arange(8)
    found = Memories(trace).writers(MEMORY, offsets, size, before)
    assert {
        (at, each.step, lane) for each in found for at, lane in zip(each.asked, each.lanes, strict=True)
    } == {
        (at, *last[byte])
        for at, offset in enumerate(offsets)
        for byte in range(offset, offset + size)
        if byte in last
    }


def test_work_with_no_log_hides_the_stores_before_it():
    launched(trace := Trace(), [("store", 4, [(0, True), (1, True)])])
    trace.begin("cublas", HERE, (1,), ()).writes[MEMORY] = []
    (later,) = launched(trace, [("store", 4, [(1, True)])])
    hidden, known = Memories(trace).writers(MEMORY, np.array([0, 4]), 4, later.time + 1)
    assert (hidden.step.instruction.action, hidden.asked.tolist()) == ("unseen", [0])
    assert (known.step, known.asked.tolist()) == (later, [1])


@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 2)), max_size=3), st.randoms(use_true_random=False)
)
def test_offsets_and_indices_agree_in_any_layout(axes, random):
    stride, laid = 4, []
    for size, gap in axes:
        laid.append((size, stride))
        stride *= size + gap
    random.shuffle(laid)
    tensor = Tensor("x", MEMORY, 8, tuple(size for size, _ in laid), tuple(step for _, step in laid), 4)
    every = np.arange(-8, stride + 16)
    indices, is_element = tensor.indices_of(every)
    assert every[is_element].tolist() == sorted(tensor.offsets().tolist())
    assert [tensor.offset_of(each) for each in indices[is_element]] == every[is_element].tolist()


def test_a_statement_is_whole_but_cuda_in_a_string_is_not_one(tmp_path):
    (path := tmp_path / "a.py").write_text(
        'x = f(\n    1,\n)\nS = """\nint a;\nint b;\n"""\nif (a and\n  b):\n  c\n'
    )
    found = [line_at(Place(str(path), number)) for number in (2, 6, 9, 10, 99)]
    assert [(each.line, each.last, each.text) for each in found] == [
        (1, 3, "x = f(1)"),
        (6, 6, "int b;"),
        (8, 9, "if (a and b):"),
        (10, 10, "c"),
        (99, 99, ""),
    ]


def test_a_variable_is_named_only_where_the_text_leaves_no_doubt():
    texts = ["float sum = f(a, b = 1);", "for start in range(n):", "row, total = f(), g()", "f(x, mask=m)"]
    assert list(map(assigned_in, texts)) == ["sum", "start", "", ""]
