"""`where`: each phrase holds of every wrong element, and chance does not give it."""

import re

import numpy as np
import pytest

from gpuemu_core.oracle.location import locate

PERIODIC = re.compile("of every|odd|even")


def where(wrong, judged=None, tiles=()):
    return locate(wrong, np.ones_like(wrong) if judged is None else judged, "BSH"[-wrong.ndim :], tiles)


def marked(shape, rule):
    """`rule` takes an element's indices, then its flattened one."""
    return np.broadcast_to(rule(*np.indices(shape), np.arange(np.prod(shape)).reshape(shape)), shape)


@pytest.mark.parametrize(
    ("region", "phrase"),
    [
        (np.s_[:, 96:], "only in the last partial tile (H from 96 of 100)"),
        (np.s_[5, :], "only in the last row"),
        (np.s_[:, 0], "only in the first column"),
        (np.s_[:, :], "everywhere"),
        (np.s_[1:, :], "only from index 1 along S"),
        (np.s_[2, 50], "only at index 50 along H"),
        (np.s_[:, [7, 50, 61]], "only at indices 7, 50 and 61 along H"),
        (np.s_[:, np.r_[3:9, 70:90]], "only at indices 3 to 8 and 70 to 89 along H"),
        (np.s_[:, np.r_[20:23, 25:30, 33:100]], "only from index 20 along H"),
        (np.s_[1::2, :], "only at indices 1, 3 and 5 along S"),
        (np.s_[[0, 2, 5], [90, 3, 41]], None),
    ],
)
def test_only_patterns_that_the_data_shows(region, phrase):
    wrong = np.zeros((6, 100), bool)
    wrong[region] = True
    assert where(wrong) == phrase


@pytest.mark.parametrize("exceeding", [1, 0.3])
@pytest.mark.parametrize(
    ("shape", "rule", "phrase"),
    [
        ((3, 4096), lambda i, j, _: j % 16 == 15, "only at index 15 of every 16 along H"),
        ((2000,), lambda j, _: j % 32 == 0, "only at index 0 of every 32 along H"),
        ((9, 100), lambda i, j, _: j % 3 == 0, "only at index 0 of every 3 along H"),
        ((9, 1500), lambda i, j, _: j % 100 == 99, "only at index 99 of every 100 along H"),
        ((9, 500), lambda i, j, _: np.isin(j % 32, [3, 17]), "only at indices 3 and 17 of every 32 along H"),
        (
            (9, 500),
            lambda i, j, _: (j + 2) % 32 < 5,
            "only at indices 0 to 2 and 30 to 31 of every 32 along H",
        ),
        ((4, 256), lambda i, j, _: j % 64 >= 32, "only at indices 32 to 63 of every 64 along H"),
        ((9, 999), lambda i, j, _: j % 8 > 0, "only at indices 1 to 7 of every 8 along H"),
        ((40, 64), lambda i, j, _: i % 2 == 1, "only in odd rows"),
        ((3, 40, 96), lambda b, i, j, _: i % 2 == 0, "only at even indices along S"),
        (
            (64, 64),
            lambda i, j, _: (j % 2 == 1) & (i % 4 == 0),
            "only in odd columns and only at index 0 of every 4 along S",
        ),
        ((37, 1000), lambda i, j, at: at % 16 == 15, "only at index 15 of every 16 along (S, H) flattened"),
        ((37, 1024), lambda i, j, at: at % 16 == 15, "only at index 15 of every 16 along H"),
        (
            (3, 7, 99),
            lambda b, i, j, at: at % 64 >= 32,
            "only at indices 32 to 63 of every 64 along (B, S, H) flattened",
        ),
        (
            (9, 7, 32),
            lambda b, i, j, _: (7 * b + i) % 4 == 3,
            "only at index 3 of every 4 along (B, S) flattened",
        ),
        (
            (3, 2000),
            lambda i, j, _: (j % 16 == 15) & (i == 2),
            "only at index 15 of every 16 along H and only in the last row",
        ),
        (
            (30, 1000),
            lambda i, j, _: (j % 4 == 3) & (j >= 896),
            "only in the last partial tile (H from 896 of 1000) and only at index 3 of every 4 along H",
        ),
    ],
)
def test_periods_are_found_even_if_few_of_their_elements_exceed_the_budget(shape, rule, phrase, exceeding):
    assert where(marked(shape, rule) & (np.random.default_rng(0).random(shape) < exceeding)) == phrase


@pytest.mark.parametrize(
    ("shape", "lanes", "period", "phrase"),
    [
        ((1, 40), [15], 16, "only at index 15 of every 16 along H"),
        ((4, 20), [15], 16, "only at index 15 along H"),
        ((4, 40), [5], 32, "only at indices 5 and 37 along H"),
        ((1, 100), range(32, 64), 64, "only at indices 32 to 63 and 96 to 99 along H"),  # 2 of 4 blocks
        ((1, 230), range(32, 64), 64, "only at indices 32 to 63 of every 64 along H"),
        ((1, 512), range(32, 128), 128, "only at indices 32 to 127 of every 128 along H"),
        ((1, 384), range(64, 96), 96, "only at indices 64 to 95 of every 96 along H"),
        ((4, 64), range(32, 64), 64, "only from index 32 along H"),
    ],
)
def test_one_or_two_periods(shape, lanes, period, phrase):
    assert where(marked(shape, lambda i, j, _: np.isin(j % period, lanes))) == phrase


def test_a_period_of_what_was_judged_is_not_one_of_the_errors():
    judged = marked((40, 500), lambda i, j, _: (i % 2 == 1) & (j % 64 < 32))
    assert where(judged & (np.random.default_rng(0).random(judged.shape) < 0.5), judged) is None


def test_one_stray_error_unsays_a_period():
    wrong = marked((2, 4096), lambda i, j, _: j % 2 == 1).copy()
    wrong[1, 2000] = True
    assert "odd" not in (where(wrong) or "")


def shape_from(rng):
    bits = [(12,), (5, 9), (3, 5, 7)][rng.integers(3)]
    return tuple(int(rng.choice([2 ** rng.integers(most), rng.integers(1, 2**most)])) for most in bits)


def clumps(rng, shape, _):
    wrong = np.zeros(shape, bool)
    for start in rng.integers(shape[-1], size=rng.integers(2, 9)):
        wrong[..., start : start + rng.integers(1, 20)] = True
    return wrong


def blocks(rng, shape, _):
    wrong = np.zeros(shape, bool)
    for start in rng.integers(shape[-1], size=rng.integers(2, 9)) // 16 * 16:
        wrong[..., start : start + 16] = True
    return wrong


SCATTERED = {
    "elements": lambda rng, shape, share: rng.random(shape) < share,
    "columns": lambda rng, shape, share: np.broadcast_to(rng.random(shape[-1]) < share, shape),
    "rows": lambda rng, shape, share: (rng.random((*shape[:-1], 1)) < share) & (rng.random(shape) < 0.7),
    "clumps": clumps,
    "aligned blocks": blocks,
}


def periodic_by_chance(name, cases):
    rng, found = np.random.default_rng(0), []
    while len(found) < cases:
        wrong = SCATTERED[name](rng, shape_from(rng), 10 ** rng.uniform(-2.5, -0.1))
        if wrong.sum() > 1:
            found.append(bool(PERIODIC.search(where(wrong) or "")))
    return sum(found)


@pytest.mark.parametrize("name", SCATTERED)
def test_scattered_errors_seldom_get_a_period(name):
    assert periodic_by_chance(name, 400) <= 4


def allowed_by(phrase, shape):
    """The elements of which a phrase speaks, read from its words alone."""
    names = "BSH"[-len(shape) :]
    index, allowed = dict(zip(names, np.indices(shape), strict=True)), np.ones(shape, bool)
    for part in phrase.removeprefix("only ").split(" and only "):
        axes = re.findall("[BSH]", part) or ["S" if "row" in part else "H"]
        sizes = [shape[names.index(axis)] for axis in axes]
        at = np.ravel_multi_index([index[axis] for axis in axes], sizes)
        part, _, period = part.partition(" of every ")
        at = at % int(period.split()[0]) if period else at
        if start := re.search(r"from (?:index )?(\d+)", part):
            allowed &= at >= int(start[1])
        elif ranges := re.findall(r"(\d+)(?: to (\d+))?", part):
            allowed &= np.any([(int(low) <= at) & (at <= int(high or low)) for low, high in ranges], axis=0)
        else:
            words = {"odd": at % 2 == 1, "even": at % 2 == 0, "first": at == 0, "last": at == at.max()}
            allowed &= words[re.search("|".join(words), part)[0]]
    return allowed


def test_every_phrase_holds_of_every_wrong_element():
    rng, periodic = np.random.default_rng(0), 0
    for _ in range(500):
        shape, period = shape_from(rng), rng.choice([2, 3, 4, 8, 16, 24, 64])
        flat = np.arange(np.prod(shape)).reshape(shape)
        at = [*np.indices(shape), flat][rng.integers(len(shape) + 1)]
        wrong = (at + rng.integers(period)) % period < rng.choice([1, rng.integers(1, period)])
        wrong &= (rng.random(shape) < rng.choice([1, 0.5, 0.1])) & (at >= rng.choice([0, 0, at.max() // 2]))
        wrong.flat[rng.integers(flat.size, size=rng.choice([0, 0, 1]))] = True
        if (phrase := where(wrong)) and "everywhere" not in phrase:
            assert not (wrong & ~allowed_by(phrase, shape)).any(), phrase
            periodic += bool(PERIODIC.search(phrase))
    assert periodic > 100
