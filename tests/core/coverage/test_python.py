"""What is recorded of plain Python. A line is named by the comment at its end."""

import functools
import linecache
import logging
import math
import subprocess
import sys
import textwrap
import threading
import weakref

import numpy as np
import pytest

from gpuemu_core.base.errors import UsageError
from gpuemu_core.coverage.recorder import Recorder
from gpuemu_core.model.coverage import Coverage
from gpuemu_core.model.expressions import parse_condition, parse_expression

WIDE = 2880
TUNED = {(64, 4096): "a", (8, 96): "b"}
BLOCKS = {768: 256, 1280: 128}
LIMITS = ((100, 16), (1000, 64))
PLANS = {}


@pytest.fixture(autouse=True)
def recording_never_fails(caplog):
    caplog.set_level(logging.DEBUG, "gpuemu.coverage")
    yield
    assert not [each.exc_text for each in caplog.get_records("call") if each.name == "gpuemu.coverage"]


def recorded(function, *arguments, **keywords):
    recorder = Recorder()
    recorder.call(function, *arguments, **keywords)
    return recorder.coverage()


def name_of(file, line):
    return linecache.getline(file, line).partition("  # ")[2].strip()


def outcomes(coverage):
    return {name_of(*each.site[:2]): set(each.outcomes) for each in coverage.visits}


def texts(coverage):
    return [each.text for each in coverage.conditions]


def branching(n):
    if n > 5:  # if
        n += 1
    elif n == 3:  # elif
        pass
    block = 64 if n % 2 else 32  # choice
    for _ in range(n):  # for
        if block > 100:  # inner
            continue
    while n > 8:  # while
        n -= 4
    match n:
        case 1 | 2:  # case
            block = 0
        case _:
            block = 1
    if block:  # last
        math.sqrt(block)


@pytest.mark.parametrize(
    ("n", "expected"),
    [
        (0, "false|false|false|no trip||false|false|true"),
        (1, "false|false|true|one trip|false|false|true|false"),
        (2, "false|false|false|two trips|false|false|true|false"),
        (3, "false|true|true|more trips|false|false|false|true"),
        (9, "true||false|more trips|false|false,true|false|true"),
    ],
)
def test_each_kind_of_branch_has_its_outcomes(n, expected):
    found = outcomes(recorded(branching, n))
    names = ["if", "elif", "choice", "for", "inner", "while", "case", "last"]
    assert "|".join(",".join(sorted(found[name])) for name in names) == expected


def test_a_guard_is_excused_and_a_call_that_raises_is_recorded():
    def kernel(n):
        assert n % 8 == 0
        if n > 4096:  # guard
            raise ValueError("wide" if n > 9000 else "too wide")
        if n == 16:  # later
            return

    recorder = Recorder()
    with pytest.raises(ValueError, match="too wide"):
        recorder.call(kernel, 8192)
    found = recorder.coverage()
    assert outcomes(found) == {"guard": {"true"}, "later": set()}
    assert [each.excused for each in found.visits] == [{"true"}, set()]
    assert texts(found)[:2] == ["n % 8 == 0", "n > 4096"]
    assert 16 in [each.value for each in found.constants]


def ceil_of(a, b):
    return (a + b - 1) // b


def settings(width):
    block = 1 << (width - 1).bit_length()
    return block, 4


def inlined(x):
    m, n = x.shape
    tiles = ceil_of(n, 128)
    if n == WIDE and tiles > 4 and m % 3:
        pass


def through_a_helper(x):
    block, _ = settings(x.shape[-1] * 2)
    return block >= 512


def reassigned(x):
    n = len(x)
    twice = 2 * n
    x = x.T
    return twice < len(x)


def over_a_table(x):
    for limit, block in LIMITS:
        if x.size <= limit:
            return block


def looked_up(x):
    config = TUNED.get(x.shape)
    return config is not None and x.ndim == 2


def matched(x):
    match x.shape:
        case (1, 2880):
            return 1
        case (m, _) if m > 77:
            return 2


def assigned(x):
    *_, n = x.shape
    even = n % 128 == 0
    return even and len(x) > 9


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (inlined, "x_shape_1 == 2880 and (x_shape_1 + 128 - 1) // 128 > 4 and (x_shape_0 % 3 != 0)"),
        (inlined, "x_shape_1 % 128 == 0"),
        (through_a_helper, "1 << bit_length(x_shape_m1 * 2 - 1) >= 512"),
        (reassigned, "2 * x_shape_0 < x_shape_0_"),
        (over_a_table, "x_size <= 1000"),
        (
            looked_up,
            "(x_shape_0 == 64 and x_shape_1 == 4096 or (x_shape_0 == 8 and x_shape_1 == 96)) and x_ndim == 2",
        ),
        (matched, "x_shape_len == 2 and x_shape_0 == 1 and (x_shape_1 == 2880)"),
        (matched, "x_shape_len == 2 and x_shape_0 > 77"),
        (assigned, "x_shape_m1 % 128 == 0 and x_shape_0 > 9"),
        (lambda x: BLOCKS.get(len(x), 64), "x_shape_0 == 768 or x_shape_0 == 1280"),
        (lambda x: len(x) in {96, 48}, "x_shape_0 == 96 or x_shape_0 == 48"),
        (lambda x: min(x.size, 1024), "x_size < 1024"),
        (lambda x: math.ceil(len(x) / 24), "x_shape_0 % 24 == 0"),
        (lambda x: [b for b in (64, 48) if len(x) % b == 0], "x_shape_0 % 48 == 0"),
        (lambda x, eps=1e-5: eps < 1e-6 or len(x) / 2 > 7, "eps < 1e-06 or x_shape_0 / 2 > 7"),
        (lambda x: x.dtype == np.float16 and len(x) > 7, "x_dtype_is_float16 != 0 and x_shape_0 > 7"),
        (lambda x: np.isfinite(x).all() and 3 < len(x) <= 7, "3 < x_shape_0 and x_shape_0 <= 7"),
        (lambda x: len(x) & (len(x) - 1) == 0, "x_shape_0 & x_shape_0 - 1 == 0"),
    ],
)
def test_a_condition_is_whole_and_in_raw_sizes(function, text):
    for shape in ((5, 40), (6, 70)):
        found = recorded(function, np.zeros(shape, np.float32))
        assert text in texts(found)
        for each in found.conditions:
            assert parse_condition(each.text).names == each.values.keys()


@pytest.mark.parametrize(
    "test",
    [
        lambda m, n: -n // 4 > -m,
        lambda m, n: (n | m) ^ 3 > n << 1 >> 2,
        lambda m, n: n**2 > 3 * m and not n**-0.5 > 0.4,
        lambda m, n: (n > 4) + (m > 4) == 2,
        lambda m, n: abs(n - m) > math.gcd(m, n),
        lambda m, n: int(math.sqrt(n)) < math.ceil(math.log2(m)),
        lambda m, n: next_power_of_2(n) == max(m, n, 4),
        lambda m, n: n not in range(2, 11, 3),
        lambda m, n: (m, n) in ((3, 4), (8, 8)),
    ],
)
def test_a_conditions_text_means_what_its_code_does(test):
    condition = parse_condition(recorded(test, 5, 7).conditions[0].text)
    sizes = np.arange(1, 13)
    for m in range(1, 13):
        assert list(condition({"m": m, "n": sizes})) == [bool(test(m, int(n))) for n in sizes]


def next_power_of_2(n):
    return 1 << (n - 1).bit_length()


def test_constraints_keep_their_own_grammar():
    assert parse_expression("n / 2")({"n": 5}) == 2
    assert parse_condition("n / 2")({"n": 5}) == 2.5
    for text in ("not n", "-n", "n < 1.5", "pow2(n)"):
        with pytest.raises(UsageError):
            parse_expression(text)
    with pytest.raises(UsageError):
        parse_condition("__import__('os')")


def test_thresholds_and_the_numbers_of_unknown_operands_are_constants():
    def kernel(x, limit=30):
        large = x > 12
        y = np.clip(np.where(np.abs(x) > 20.0, x, 0), -limit, limit)
        return y, large, np.count_nonzero(x) // 48, np.count_nonzero(x) == 777, len(x) == 99

    found = {(each.value, each.role) for each in recorded(kernel, np.ones(3)).constants}
    values = {(each, "value") for each in (12, 20.0, 30, -30)}
    assert found == values | {(48, "divisor"), (777, "size")}


def test_none_of_the_kernels_code_runs_a_second_time():
    ran = []

    class Spy(tuple):
        def __getattr__(self, name):
            ran.append(name)
            return 3

        def __eq__(self, other):
            return ran.append("eq")

        def __len__(self):
            ran.append("len")
            return 1

        @property
        def width(self):
            ran.append("width")
            return 4

    def kernel(spy, n):
        return n > 9 and spy.width > 2 and spy.other == 3 and spy == (1,) and len(spy) and spy

    assert texts(recorded(kernel, Spy((1,)), 1))[0].startswith("n > 9")
    assert ran == []


def test_an_array_is_freed_when_the_kernel_drops_it():
    def kernel():
        x = np.zeros(4)
        seen = weakref.ref(x)
        assert len(x) == 4
        del x
        return seen() is None

    assert Recorder().call(kernel)


def test_locals_gives_what_it_would():
    def kernel(n):
        named = locals()
        later = n > 3
        return dict(named), later

    assert Recorder().call(kernel, 5) == ({"n": 5}, True)


@functools.lru_cache
def warps_for(n):
    return 8 if n >= 4096 else 4  # warps


def plan_for(n):
    return 1 if n == 1234 else 2


def cached(n):
    if n not in PLANS:
        PLANS[n] = plan_for(n)
    return warps_for(n + 1)


def test_what_is_recorded_does_not_depend_on_caches():
    first, second = recorded(cached, 77), recorded(cached, 77)
    assert first == second
    assert texts(first) == ["n == 1234", "n + 1 >= 4096"]
    assert outcomes(first)["warps"] == {"false"}


def test_a_long_loop_is_cut_short_and_excuses_what_may_have_happened():
    def kernel():
        total = 0
        for at in range(20_000):
            if at == 19_999:  # late
                total += 1
        return total

    late = next(each for each in recorded(kernel).visits if name_of(*each.site[:2]) == "late")
    assert late.outcomes == {"false"}
    assert "true" in late.excused


def test_libraries_and_other_threads_are_not_recorded():
    def kernel():
        thread = threading.Thread(target=branching, args=(3,))
        thread.start()
        thread.join()
        return textwrap.fill(str(np.median(np.arange(5))))

    assert recorded(kernel) == Coverage()


def test_another_tracer_sees_what_it_would_and_changes_nothing():
    def traced(call):
        lines = []

        def note(frame, event, argument):
            lines.extend([(event, frame.f_lineno)] * (frame.f_code is branching.__code__))
            return note

        before = sys.gettrace()
        sys.settrace(note)
        try:
            result = call(branching, 3)
            assert sys.gettrace() is note
        finally:
            sys.settrace(before)
        return lines, result

    lines, found = traced(recorded)
    assert lines == traced(lambda function, n: function(n))[0]
    assert found == recorded(branching, 3)


def test_a_breakpoint_in_the_kernel_works(tmp_path):
    (script := tmp_path / "stops.py").write_text(
        "from gpuemu_core.coverage.recorder import Recorder\n"
        "def kernel(n):\n    breakpoint()\n    m = n + 1\n    return m * 2\n"
        "print('result', Recorder().call(kernel, 20))\n"
    )
    commands = "until 5\np m\nc\n"
    done = subprocess.run(
        [sys.executable, script], input=commands, capture_output=True, text=True, check=True
    )
    assert "(Pdb) 21" in done.stdout
    assert "result 42" in done.stdout
    assert "Unknown" not in done.stdout
