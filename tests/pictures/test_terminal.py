"""The map of the error in a terminal."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuemu_core.base import dtypes
from gpuemu_core.model.explanation import Picture
from gpuemu_core.model.verdict import Comparison
from gpuemu_core.pictures.terminal import drawn
from tests.pictures.support import picture


def cells(lines):
    return [found[1] for line in lines if (found := re.fullmatch(r" *\d* \|(.*)\|", line))]


def test_each_degree_of_error_has_its_mark():
    errors = [((0, 1), 1), ((0, 2), 2), ((0, 3), 11), ((0, 4), 2000), ((1, 0), np.nan), ((1, 1), np.inf)]
    shown = picture((2, 6), *errors, axes="BH")
    shown.comparison.budget[1, 5] = np.inf
    assert drawn(shown) == [
        "y[2, 6], as found",
        "down: B (0 to 1); across: H (0 to 5)",
        "   0",
        "0 |..OXW.|",
        "1 |@N...?|",
        "? not judged  . right  O >1x budget  X >10x  W >1000x  N NaN or inf  @ worst",
    ]


def test_results_with_one_element_or_none():
    assert drawn(picture((), ((), 20))) == ["y[], as found", " |@|", "@ worst, >10x budget"]
    assert drawn(picture((3, 0))) == ["y[3, 0], as found: no elements"]
    assert cells(drawn(picture((1, 3, 1)))) == ["..."]


@pytest.mark.parametrize("dtype", dtypes.NAMES)
def test_a_wrong_value_of_any_dtype_is_not_shown_as_nan(dtype):
    actual = np.array([1, 0, 0], dtypes.to_numpy(dtype))
    expected = dtypes.widen(np.ones_like(actual))
    assert cells(drawn(Picture("", Comparison("y", actual, expected, np.zeros(3))))) == [".@W"]


@given(st.lists(st.sampled_from([1, 2, 13, 65, 1000, 70001]), min_size=1, max_size=5), st.data())
def test_the_map_is_small_and_loses_no_element(shape, data):
    while np.prod(shape, dtype=float) > 2e5:
        shape.pop()
    worst, other = (tuple(data.draw(st.integers(0, size - 1)) for size in shape) for _ in range(2))
    alone = cells(drawn(picture(shape, (worst, 2))))
    assert re.sub("[. ]", "", "".join(alone)) == "@" and len(alone) <= 12 and len(alone[0]) <= 64
    lines = drawn(picture(shape, (other, 2), (worst, 20)))
    assert re.sub("[. ]", "", "".join(cells(lines))).upper() in ("@", "@O", "O@")
    assert max(map(len, lines[:-1])) <= 74 and "".join(lines).isascii()


def test_the_labels_say_where_a_cell_is():
    lines = drawn(picture((700, 1000), ((0, 0), 20), ((650, 520), 2), axes="BH"))
    assert lines[1] == "down: B (0 to 699, 64 to a cell); across: H (0 to 999, 16 to a cell)"
    assert lines[-2].startswith("640 |") and lines[-2].index("o") == lines[2].index("512")
    assert lines[-1].endswith("lower case: at most half the cell")


def test_a_periodic_fault_is_folded():
    lines = drawn(picture((3, 4096), (np.s_[:, 15::16], 20), axes="BH"))
    assert "H (0 to 4095, modulo 64)" in lines[1] and cells(lines)[1:] == [("." * 15 + "X") * 4] * 2
    assert cells(drawn(picture((1000, 3), (np.s_[1::2], 20))))[2:] == ["...", "XXX"] * 5
    assert cells(drawn(picture((9000,), (np.s_[::8], 20))))[1] == "X......." * 8
    lines = drawn(picture((37, 1001), (np.arange(37037).reshape(37, -1) % 64 >= 32, 20), axes="BH"))
    assert "(B, H) flattened" in lines[1] and set(cells(lines)[1:]) == {"." * 32 + "X" * 32}


def test_scattered_errors_do_not_look_like_wrong_everywhere():
    some = np.random.default_rng(0).random((200, 4096)) < 0.05
    assert set("".join(cells(drawn(picture(some.shape, (some, 20)))))) == {"x", "@"}
    assert set("".join(cells(drawn(picture(some.shape, (..., 20)))))) == {"X", "@"}


def test_of_many_axes_those_that_show_the_pattern_are_drawn():
    lines = drawn(picture((2, 3, 5, 64), (np.s_[:, 1, 3:], 20), axes="BHND"))
    assert lines[1] == "down: H (0 to 2); across: N (0 to 4); overlaid: B, D"
    assert cells(lines) == [".....", "...@X", "....."]


def test_names_stay_on_their_line():
    lines = drawn(picture((2, 2), axes=["a\nb", "\x1b[2J"], title="\u2028\ud800"))
    assert all(line.isprintable() for line in lines) and "a\\nb" in lines[1]
