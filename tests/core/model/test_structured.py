"""Structured inputs are valid for any seed and size, reach their edge cases, and refuse bad schemas."""

import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuemu
from gpuemu import domains as d
from gpuemu_core.base import dtypes
from gpuemu_core.model.values import FAMILIES

quick = settings(max_examples=30)
recipes = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2**64 - 1),
        "values": st.sampled_from([name for name in FAMILIES if name != "nan_injected"]),
        "layouts": st.sampled_from(["contiguous", "broadcast"]),
    }
)
small = st.integers(1, 40)


def make(inputs, sizes, recipe=None, **domains):
    op = gpuemu.Op(f"{inputs} -> []", lambda *arguments: 0.0, domains=domains)
    return gpuemu.Case(op, sizes=sizes, **(recipe or {})).inputs


def many(inputs, sizes, name, **domains):
    return np.stack([make(inputs, sizes, {"seed": seed}, **domains)[name] for seed in range(20)])


@quick
@given(recipes, small, small)
def test_indices_are_in_range_and_never_all_ignored(recipe, count, bound):
    recipe["layouts"] = "contiguous"
    sizes = {"N": count, "V": bound}
    ids = make("x[V], ids[N]: int32", sizes, recipe, ids=d.Indices("2 * V", ignore=-5))["ids"]
    assert ids.dtype == np.int32 and set(ids) <= {-5, *range(2 * bound)} and (ids >= 0).any()


@quick
@given(recipes, small, st.integers(0, 3))
def test_distinct_indices_do_not_repeat_in_a_row(recipe, count, spare):
    ids = make("ids[3, K]: int64", {"K": count}, recipe, ids=d.Indices(f"K + {spare}", distinct=True))["ids"]
    assert all(len(set(row) & set(range(count + spare))) == count for row in ids)


def test_indices_and_lengths_reach_their_edges():
    ids = many("ids[N]: int64", {"N": 8}, "ids", ids=d.Indices(50_000, ignore=-100))
    assert {-100, 0, 49_999} <= set(ids.flat)
    lengths = many("n[B]: int32", {"B": 8}, "n", n=d.Lengths(200, shortest=0))
    assert {0, 127, 128, 129, 200} <= set(lengths.flat) <= set(range(201))


def test_a_scalar_can_be_an_index_or_a_length():
    made = make("x[N], at: int, n: int", {"N": 5}, at=d.Indices("N"), n=d.Lengths("N"))
    assert type(made["at"]) is int and made["at"] in range(5) and made["n"] in range(1, 6)


@quick
@given(recipes, small, st.integers(0, 300), st.integers(0, 300))
def test_cu_seqlens_partition_their_tokens(recipe, count, more, yet_more):
    sizes = {"B": count, "M": count + more, "N": count + more + yet_more}
    made = make(
        "q[M], k[N], of_q[B + 1]: int32, of_k[B + 1]: int32, longest: int",
        sizes,
        recipe,
        of_q=d.CuSeqlens("M"),
        of_k=d.CuSeqlens("N", shortest="of_q"),
        longest=d.MaxSeqlen("of_k"),
    )
    queries, keys = np.diff(made["of_q"]), np.diff(made["of_k"])
    assert made["of_q"][0] == made["of_k"][0] == 0 and (queries.sum(), keys.sum()) == (sizes["M"], sizes["N"])
    assert (queries >= 1).all() and (keys >= queries).all() and made["longest"] == keys.max()


def test_sequences_may_be_empty_if_asked():
    offsets = many("x[T], cu[B + 1]: int32", {"T": 50, "B": 4}, "cu", cu=d.CuSeqlens("T", shortest=0))
    assert np.diff(offsets).min() == 0


@quick
@given(recipes, st.integers(1, 4), st.integers(1, 6), st.integers(1, 9))
def test_a_paged_cache_holds_nan_exactly_where_no_sequence_reads(recipe, batch, width, size):
    made = make(
        "cache[P, 2, S], table[B, L]: int32, n[B]: int32",
        {"P": batch * width, "S": size, "B": batch, "L": width},
        recipe,
        n=d.Lengths("L * S"),
        table=d.BlockTable("P", lengths="n", block_size="S", padding=-1),
        cache=d.PagedCache(table="table", lengths="n", axis=-1, values="positive"),
    )
    used = np.zeros(made["cache"].shape, bool)
    for row, length in zip(made["table"], made["n"], strict=True):
        blocks = -(-length // size)
        assert len(set(row[:blocks]) - {-1}) == blocks and set(row[blocks:]) <= {-1}
        for position in range(length):
            used[row[position // size], :, position % size] = True
    assert (made["cache"][used] > 0).all() and np.isnan(made["cache"][~used]).all()


@quick
@given(recipes, small, small)
def test_padding_starts_at_each_length(recipe, batch, longest):
    made = make(
        "ids[B, N]: int64, n[B]: int32",
        {"B": batch, "N": longest},
        recipe,
        n=d.Lengths("N", shortest=0),
        ids=d.Padded(lengths="n", values=d.Indices(9), unused=-1),
    )
    for row, length in zip(made["ids"], made["n"], strict=True):
        assert (row[:length] >= 0).all() and (row[length:] == -1).all()


@quick
@given(recipes, st.lists(small, min_size=1, max_size=3))
def test_a_mask_leaves_something_in_every_row_in_each_spelling(recipe, shape):
    signature = f"x[N], mask{shape}"
    plain = make(f"{signature}: bool", {}, recipe, mask=d.Mask())["mask"]
    assert plain.any(axis=-1).all()
    assert (make(f"{signature}: int32", {}, recipe, mask=d.Mask(inverted=True))["mask"] == ~plain).all()
    assert (make(signature, {}, recipe, mask=d.Mask())["mask"] == np.where(plain, 0, -np.inf)).all()


def test_masks_often_hide_whole_leading_blocks():
    masks = many("mask[1, M, N]: bool", {"M": 70, "N": 200}, "mask", mask=d.Mask())
    assert (~masks[..., :64].any(axis=(1, 2, 3))).sum() >= 5


@quick
@given(recipes)
def test_rotary_tables_lie_on_the_unit_circle(recipe):
    tables = {"cos": d.Cosines(repeated=True), "sin": d.Sines("cos", repeated=True)}
    cos, sin = make("cos[S, 8], sin[S, 8]", {"S": 30}, recipe, **tables).values()
    np.testing.assert_allclose(cos**2 + sin**2, 1, atol=1e-6)
    assert (cos[:, :4] == cos[:, 4:]).all() and (sin[:, :4] == sin[:, 4:]).all()
    assert len(set(zip(cos.ravel() > 0, sin.ravel() > 0, strict=True))) == 4


@pytest.mark.parametrize(
    ("inputs", "domain", "message"),
    [
        ("a[N]", d.Indices("N"), r"give it an integer type, as in 'a\[...\]: int32'"),
        ("a[N]: int32", d.Indices("n"), "unknown dimension 'n'; did you mean 'N'"),
        ("a[N]: int32", d.Indices("N +"), "cannot read"),
        ("a[N]: int32", d.Indices(2.5), "expected an expression"),
        ("a[N]: int32", d.Indices("N", ignore="pad"), "unknown input 'pad'"),
        ("a[N]: int32", d.Indices("N", ignore="x"), "'x' to be a whole number"),
        ("a[N]: int32", d.Indices(3, distinct=True), "no room for 9 distinct indices"),
        ("a[N]: int8", d.Indices(1000), "int8 cannot hold 999"),
        ("a[N]: uint8", d.Indices(5, ignore=-1), "uint8 cannot hold -1"),
        ("a[N]: int32", d.Lengths(3, shortest="N"), "no length lies from 9"),
        ("a[N, 2]: int32", d.CuSeqlens("N"), "one axis"),
        ("a[N]: int32", d.CuSeqlens(3), "8 sequences need 8 tokens"),
        ("a[N]: int32", d.CuSeqlens(30, shortest=-1), "must not be negative"),
        ("a[N]: int32", d.BlockTable("N", lengths="n", block_size=4), "two axes"),
        ("a[N, 1]: int32", d.BlockTable(99, lengths="n", block_size=4), "cannot hold a length of 7"),
        ("a[N, 2]: int32", d.BlockTable(5, lengths="n", block_size=4), "need 18 blocks"),
        ("a[N, 9]: int32", d.Padded(lengths="n"), "choose another value with unused="),
        ("a[N, 9]", d.Padded(lengths="n", axis=0), "other than the first"),
        ("a[2, 9]", d.Padded(lengths="n"), r"to have shape \[2\], not \[9\]"),
        ("a[N, 3]", d.Padded(lengths="n"), "cannot hold a length of 7"),
        ("a[N, 9]", d.Padded(lengths="n", values="posative"), "did you mean 'positive'"),
        ("a[N, 4]", d.PagedCache(table="n", lengths="n"), "a block table, with two axes"),
        ("a[N]", d.Cosines(repeated=True), "must be even"),
        ("a: bool", d.Mask(), "named last axis"),
    ],
)
def test_a_domain_that_cannot_serve_says_why(inputs, domain, message):
    with pytest.raises(gpuemu.UsageError, match=message):
        make(f"x[N], n[N]: int32, {inputs}", {"N": 9}, n=7, a=domain)


@pytest.mark.parametrize(
    ("name", "sizes", "digest"),
    [
        ("paged_attention", {"B": 3, "L": 4}, "3d8d133b121e"),
        ("varlen_attention_qk", {"B": 3, "M": 40, "N": 90}, "e12a7c3c7991"),
        ("masked_attention", {"M": 9, "N": 70}, "7bb31137b21c"),
        ("rope", {"S": 9}, "7a02be0c747a"),
        ("rope_cached", {"T": 9, "P": 20}, "4311a33ab6be"),
        ("cross_entropy", {"N": 30, "V": 9}, "81c0381d1604"),
        ("fp8_block_matmul", {"M": 3, "N": 5}, "2e32bd2a933e"),
        ("sampling_from_probs", {"B": 3, "V": 30}, "2aa270c1223c"),
    ],
)
def test_a_seed_gives_the_same_bytes_everywhere(name, sizes, digest):
    inputs = gpuemu.Case(name, sizes=sizes, seed=7).inputs.values()
    parts = [dtypes.bits(x).tobytes() if isinstance(x, np.ndarray) else repr(x).encode() for x in inputs]
    assert hashlib.sha256(b"".join(parts)).hexdigest()[:12] == digest
