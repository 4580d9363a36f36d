import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from gpuemu_core.live.watch import entries, processes

NAME = st.text("abZ_09*?", min_size=1, max_size=5)
DOTTED = st.lists(NAME, min_size=1, max_size=3).map(".".join)
PATH = st.tuples(DOTTED, st.sampled_from(["", "[sdpa]", "[0].forward", "[flash_*]"])).map("".join)
OP = st.sampled_from(
    [
        None,
        "silu",
        "rmsnorm(eps=1e-5, w=m.weight)",
        "refs:f(x=h[0, 1], y=k.transpose(1, 2))",
        "gelu(a='tanh')",
    ]
)
ENTRIES = st.lists(st.tuples(DOTTED, PATH, OP), max_size=4, unique_by=lambda entry: entry[:2])
SPACE = st.sampled_from(["", " ", "\t", "\u00a0"])
SEPARATOR = st.sampled_from([",", ";", "\n", "\r\n", ",\n", ", \\\n", ",,", " # why, not\n"])


def read(text):
    wanted = entries.parse(text)
    return wanted.auto, [(each.module, each.path, each.op) for each in wanted.entries], wanted.problems


@seed(16)
@given(ENTRIES, st.booleans(), SPACE, SEPARATOR, st.sampled_from(["", '"']))
def test_what_is_written_is_read(listed, auto, space, separator, quote):
    items = [f"{m}{space}:{space}{path}" + (f"{space}={space}{op}" if op else "") for m, path, op in listed]
    text = quote + space + (separator + space).join([*items, *["Auto"] * auto]) + quote
    assert read(text) == (auto, listed, [])


@seed(16)
@given(st.text(max_size=30) | st.text("ab.:=,;*()[]'\" \n#\\", max_size=30))
def test_any_text_is_read_or_complained_of(text):
    wanted = entries.parse(text)
    for entry in wanted.entries:
        assert entry.steps and read(f"{entry}")[1] == [(entry.module, entry.path, None)]
    assert all("\n" not in problem for problem in wanted.problems)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeffsrc/ops.py::f=silu\r\n", [("src.ops", "f", "silu")]),
        ("\u201cops:f=silu\u201d", [("ops", "f", "silu")]),
        ("'ops:f', 'ops:g=silu'", [("ops", "f", None), ("ops", "g", "silu")]),
        ("ops:f=silu, ops:f=silu", [("ops", "f", "silu")]),
        ("ops:f=rmsnorm(eps=1e-5,\n  offset=1)", [("ops", "f", "rmsnorm(eps=1e-5, offset=1)")]),
        ("off", []),
    ],
)
def test_as_people_type_it(text, expected):
    assert read(text) == (False, expected, [])


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("torch.nn.functional.silu=silu", "as in torch.nn.functional:silu=silu"),
        ("ops:f=rmsnorm(eps=1, ops:g", "brackets do not match"),
        ("auto ops:f", "commas between entries"),
        ("ops:f=silu ops:g=gelu", "commas between entries"),
        ("atuo", "write auto or"),
        ("ops:f=silu, ops:f=gelu", "named twice"),
    ],
)
def test_a_slip_is_named(text, advice):
    (problem,) = read(text)[2]
    assert advice in problem


@pytest.mark.parametrize(
    ("words", "is_watched"),
    [
        (["server.py", "gpuemu"], True),
        (["-X", "dev", "-um", "uvicorn", "app:app"], True),
        (["-B", "-c", "from multiprocessing.spawn import spawn_main", "--multiprocessing-fork"], True),
        (["/env/bin/gpuemu", "run", "server.py"], True),
        (["-Wignore", "-mgpuemu", "run", "server.py"], True),
        ([], True),
        (["/env/bin/gpuemu", "fuzz", "run"], False),
        (["-W", "error", "-m", "gpuemu", "reproduce", "0x1"], False),
        (["-P", "-m", "gpuemu_core.fuzz.worker", "3", "4"], False),
        (["/env/lib/torch/_inductor/compile_worker/__main__.py", "--workers=2"], False),
        (["-c", "from multiprocessing.resource_tracker import main;main(5)"], False),
    ],
)
def test_which_processes_are_watched(monkeypatch, words, is_watched):
    monkeypatch.setattr("sys.orig_argv", ["python", *words])
    assert processes.is_watched() == is_watched
