import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuemu_core.base.rng import LANES, Rng, derive, splitmix, words

ROOT = Path(__file__).parents[3]
VECTORS = json.loads((ROOT / "docs/rng-vectors.json").read_text())


@pytest.fixture(scope="module")
def rust(tmp_path_factory):
    program = tmp_path_factory.mktemp("rust") / "rng"
    subprocess.run(["rustc", "--edition", "2021", ROOT / "examples/rng.rs", "-o", program], check=True)
    return lambda *arguments: subprocess.check_output([program, *map(str, arguments)], text=True).split()


def test_splitmix_gives_its_published_outputs():
    assert [splitmix(1234567, i) for i in range(2)] == [6457827717110365317, 3203168211198807973]


@pytest.mark.parametrize("vector", VECTORS["vectors"], ids=lambda vector: vector["key"])
def test_published_vectors(vector):
    key = derive(int(vector["key"], 16), *vector["labels"])
    drawn = words(key, 3 * LANES)
    assert {index: f"{drawn[int(index)]:016x}" for index in vector["words"]} == vector["words"]


@pytest.mark.parametrize("key", [0, 42, 2**64 - 1])
@pytest.mark.parametrize("labels", [(), ("input", "né")])
def test_rust_agrees_bit_for_bit(rust, key, labels):
    count = 4 * LANES + 17
    assert rust(f"{key:x}", count, *labels) == [f"{word:016x}" for word in words(derive(key, *labels), count)]


@given(st.integers(0, 2**64 - 1), st.integers(0, 3 * LANES))
def test_a_shorter_draw_is_a_prefix(key, count):
    assert np.array_equal(words(key, count), words(key, 3 * LANES)[:count])


def test_single_choices_walk_lane_zero():
    rng = Rng(7)
    assert [rng.word() for _ in range(4)] == words(7, 4 * LANES)[::LANES].tolist()


@given(st.integers(-(2**63), 2**63 - 1), st.integers(0, 2**64))
def test_integers_stay_in_bounds(low, span):
    high = min(low + span, 2**63 - 1)
    drawn = Rng(span & 0xFFFF).integers(low, high, (50,))
    assert low <= int(drawn.min()) and int(drawn.max()) <= high


def test_distributions_have_their_moments():
    normal, flat = Rng(1).gaussian((400_000,)), Rng(2).uniform((400_000,))
    assert abs(normal.mean()) < 0.01 and abs(normal.std() - 1) < 0.01
    assert abs(flat.mean() - 0.5) < 0.005 and flat.min() >= 0 and flat.max() < 1
    assert set(Rng(3).integers(-2, 2, (200,))) == {-2, -1, 0, 1, 2}
