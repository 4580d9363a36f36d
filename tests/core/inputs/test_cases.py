from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuemu
from gpuemu_core.base import dtypes
from gpuemu_core.inputs.plans import case_seed, pack, unpack
from gpuemu_core.model import layouts
from gpuemu_core.model.seeds import parse_seed, parse_strategy
from gpuemu_core.model.values import ADVERSARIAL, FAMILIES
from gpuemu_core.ops import resolve_op

ROWS = gpuemu.Op("x[B, H], w[H] -> [B, H]", lambda x, w: x * w)


def campaign(op, count=100, seed=0, strategy="default"):
    op = resolve_op(op)
    return [gpuemu.Case.from_seed(op, case_seed(op, seed, index, strategy)) for index in range(count)]


@pytest.mark.parametrize("seed", range(3))
def test_a_campaign_covers_every_family_dtype_and_layout(seed):
    cases = campaign(ROWS, seed=seed)
    assert {family for case in cases for family in case.values.values()} == set(ADVERSARIAL)
    assert min(Counter(case.dtype for case in cases).values()) >= 33
    assert {layout for case in cases for layout in case.layouts.values()} == set(layouts.LAYOUTS)
    assert len({case.seed for case in cases}) == 100


def test_boundary_sizes_reach_both_ends_and_cases_stay_small():
    cases = campaign(ROWS, 400, strategy="boundary")
    assert {1, 31, 33, 127, 129, 65537} <= {case.sizes["H"] for case in cases}
    assert max(ROWS.elements(case.sizes) for case in cases) <= 2**19


def test_regular_sizes_are_powers_of_two():
    cases = [
        case for case in campaign(ROWS, strategy="regular") if "huge_stride" not in case.layouts.values()
    ]
    assert all(size & (size - 1) == 0 for case in cases for size in case.sizes.values())


def test_a_users_attention_is_not_given_a_sequence_that_its_reference_cannot_square():
    op = gpuemu.Op("q[B, H, N, D], k[B, H, N, D], v[B, H, N, D] -> [B, H, N, D]", lambda q, k, v: q)
    sizes = [case.sizes for case in campaign(op, 300)]
    assert max(s["B"] * s["H"] * s["N"] ** 2 for s in sizes) < 2**23
    assert max(s["N"] for s in sizes) > 512


def test_dims_and_constraints_hold_in_every_case():
    op = gpuemu.Op(
        "q[Hq, D], k[Hkv, D], table[N + 1, 2 * D], K: int -> [Hq, K]",
        lambda *given: None,
        dims={"D": range(8, 257, 8), "Hq": range(1, 33), "N": [5, 900]},
        constraints=["Hq % Hkv == 0", "K <= N"],
    )
    cases = campaign(op)
    for case in cases:
        s = case.sizes
        assert s["Hq"] % s["Hkv"] == 0 and s["D"] % 8 == 0 and s["D"] <= 256 and s["N"] in (5, 900)
        assert case.inputs["table"].shape == (s["N"] + 1, 2 * s["D"]) and case.inputs["K"] == s["K"] <= s["N"]
    assert sum(1 < case.sizes["Hkv"] < case.sizes["Hq"] for case in cases) >= 5


def test_listed_sizes_are_used_even_when_they_are_large():
    op = gpuemu.Op("x[B, H] -> [B, H]", lambda x: x, dims={"H": [4096, 131072]})
    assert {case.sizes["H"] for case in campaign(op, 30)} == {4096, 131072}


def test_nan_injection_is_its_own_strategy():
    def has_nan(case):
        return any(not np.isfinite(values).all() for values in case.inputs.values())

    assert not any(map(has_nan, campaign(ROWS, 40)))
    assert sum(map(has_nan, campaign(ROWS, 40, strategy="nan-injected"))) >= 30


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "int8", "int64"])
@pytest.mark.parametrize("bounds", [(0.1, 1.3), (-0.3, 7), (2, None), (None, -1)])
def test_bounds_hold_after_rounding(dtype, bounds):
    op = gpuemu.Op("x[N] -> [N]", lambda x: x, domains={"x": bounds})
    for family in ADVERSARIAL:
        values = gpuemu.Case(op, sizes={"N": 200}, dtype=dtype, values=family).inputs["x"]
        wide = values.astype(np.float64)
        assert values.dtype.name == dtype and np.isfinite(wide).all()
        assert (bounds[0] or -np.inf) <= wide.min() and wide.max() <= (bounds[1] or np.inf)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_makes_scalars_and_empty_arrays(family):
    op = gpuemu.Op("s[], x[N] -> [N]", lambda s, x: x, dims={"N": range(9)})
    inputs = gpuemu.Case(op, sizes={"N": 0}, values=family).inputs
    assert inputs["s"].shape == () and inputs["x"].shape == (0,)


def test_masks_leave_something_in_every_row():
    for seed in range(20):
        x = gpuemu.Case("softmax", sizes={"...": [5], "H": 70}, values="masked", seed=seed).inputs["x"]
        assert np.isneginf(x).any() and np.isfinite(x).any(axis=-1).all()


@given(
    st.sampled_from(layouts.LAYOUTS),
    st.lists(st.integers(1, 5), max_size=4).map(tuple),
    st.integers(0, 1000),
    st.sampled_from(["float32", "bfloat16", "int8", "bool"]),
)
def test_a_layout_holds_the_same_values(name, shape, variant, dtype):
    layout = layouts.arrange(name, shape, variant)
    counting = np.arange(np.prod(shape, dtype=int)).reshape(shape) % 90
    values = layouts.conform(counting.astype(dtypes.to_numpy(dtype)), layout)
    buffer = layouts.HostBuffer(values, layout)
    assert np.array_equal(buffer.view, values) and buffer.gaps_intact()
    if layouts.suits(name, shape) and name != "contiguous":
        assert layout != layouts.arrange("contiguous", shape)


def test_a_layout_can_be_left_out():
    op = gpuemu.Op(ROWS.signature, ROWS.reference, layouts=["no-huge-stride"])
    assert {layout for case in campaign(op) for layout in case.layouts.values()} == set(layouts.EVERYDAY)
    with pytest.raises(gpuemu.UsageError, match="no layout is left"):
        layouts.canonical_layouts(["padded", "no_padded"])


def test_gaps_hold_nan_and_a_write_there_shows():
    buffer = layouts.HostBuffer(np.ones((3, 4), np.float32), layouts.arrange("padded", (3, 4)))
    assert np.isnan(buffer.storage[4])
    buffer.storage[4] = np.nan
    assert not buffer.gaps_intact()


@pytest.mark.parametrize("rows", [3, 4, 129, 4097])
def test_a_huge_stride_fits_int32_but_its_last_row_does_not(rows):
    stride = layouts.arrange("huge_stride", (rows, 7)).strides[0]
    assert stride < 2**31 <= stride * (rows - 1)


@given(st.integers(0, 2**64 - 1), st.integers(0, 5000))
def test_seeds_hold_their_plan(campaign_seed, index):
    seed = case_seed(ROWS, campaign_seed, index)
    assert pack(unpack(seed)) == seed < 2**63
    assert parse_seed(str(seed)) == parse_seed(hex(seed).upper()) == seed


@pytest.mark.parametrize("text", ["", "-1", "0xZZ", "1.5", "12abc", str(2**64), "９"])  # noqa: RUF001
def test_bad_seeds_are_refused(text):
    with pytest.raises(gpuemu.UsageError, match="bad seed"):
        parse_seed(text)


def test_a_seed_from_another_mapping_version_is_refused():
    with pytest.raises(gpuemu.UsageError, match="not the seed of a case"):
        gpuemu.Case.from_seed(ROWS, case_seed(ROWS, 0, 0) | 3 << 62)


def test_strategies_combine_but_do_not_contradict():
    assert parse_strategy("Boundary, NaN") == ("boundary", "nan_injected")
    with pytest.raises(gpuemu.UsageError, match="exclude each other"):
        parse_strategy(["regular", "boundary"])


def test_an_oversized_case_is_refused_before_it_allocates():
    with pytest.raises(gpuemu.UsageError, match="the limit is 134,217,728"):
        gpuemu.Case(ROWS, sizes={"B": 10**6, "H": 10**6})


def test_the_repr_of_a_case_makes_it_again():
    for case in campaign("layernorm", 20):
        twin = eval(repr(case))
        assert twin.recipe() == {**case.recipe(), "layouts": twin.layouts}
        assert all(
            np.asarray(a).tobytes() == np.asarray(b).tobytes()
            for a, b in zip(*(c.inputs.values() for c in (case, twin)), strict=True)
        )
