"""Attention as inference runs it: grouped heads, windows, masks, packed sequences and caches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuemu_core.base.errors import Undefined
from gpuemu_core.model.domains import Domain, Draw
from gpuemu_core.model.op import Op
from gpuemu_core.model.structured import BlockTable, CuSeqlens, Indices, Lengths, Mask, MaxSeqlen
from gpuemu_core.model.structured_values import Padded, PagedCache
from gpuemu_core.ops.attention import HEAD_SIZES, QUERY_OR_KEY, SCALES
from gpuemu_core.ops.conventions import within
from gpuemu_core.ops.define import Array, Gradients, builtin
from gpuemu_core.ops.grouped_heads import Attention

# Two or more key heads under larger groups tell `head // group` from `head % Hkv`.
_HEADS = {"Hq": [1, 2, 4, 6, 8], "Hkv": [1, 2, 3, 4], "D": HEAD_SIZES}
_WINDOWS = [1, 2, 7, 16, 33, 64, 100]
_ALIASES = {
    "window": ("sliding_window", "window_size", "sliding_window_size"),
    "softcap": ("logit_cap", "logits_soft_cap", "soft_cap", "logit_softcap"),
    "max_seqlen": ("max_seq_len", "max_len", "max_s", "max_input_len", "max_context_len"),
    "max_seqlen_q": ("max_query_len", "max_q_len", "max_q"),
    "max_seqlen_k": ("max_seqlen_kv", "max_kv_len", "max_k_len", "max_k"),
}


@dataclass(frozen=True)
class _Window(Domain):
    """Without a causal mask libraries differ on what a window hides, so it is then too wide to hide a key."""

    @property
    def needs(self) -> tuple[str, ...]:
        return ("causal",)

    def draw(self, draw: Draw) -> int:
        return draw.rng.choice(_WINDOWS) if draw.inputs["causal"] else max(draw.sizes.values())


def _rules(options: dict[str, Any]) -> Attention:
    return Attention(**{name: value for name, value in options.items() if not name.startswith("max_seqlen")})


def _heads_first(*arrays: Array) -> list[Array]:
    """Swaps the axes of heads and length, so it is its own inverse."""
    return [array.swapaxes(-2, -3) for array in arrays]


def _dense(q: Array, k: Array, v: Array, mask: Array = None, **options: Any) -> Array:
    return _rules(options).forward(q, k, v, mask)


def _dense_vjp(
    upstream: tuple[Array], q: Array, k: Array, v: Array, mask: Array = None, **options: Any
) -> Gradients:
    return dict(zip("qkv", _rules(options).backward(upstream[0], q, k, v, mask), strict=True))


def _length_first(q: Array, k: Array, v: Array, **options: Any) -> Array:
    return _rules(options).forward(*_heads_first(q, k, v)).swapaxes(-2, -3)


def _length_first_vjp(upstream: tuple[Array], q: Array, k: Array, v: Array, **options: Any) -> Gradients:
    gradients = _rules(options).backward(*_heads_first(upstream[0], q, k, v))
    return dict(zip("qkv", _heads_first(*gradients), strict=True))


def _sequences(q: Array, k: Array, offsets: tuple[Array, ...]) -> Iterator[tuple[slice, slice]]:
    """Each sequence's queries and keys. One array of offsets serves for both."""
    of_q, of_k = within("cu_seqlens", offsets[0], len(q) + 1), within("cu_seqlens", offsets[-1], len(k) + 1)
    if (np.diff(of_q) < 0).any() or (np.diff(of_k) < 0).any():
        raise Undefined("cu_seqlens must not decrease")
    for at in range(len(of_q) - 1):
        yield slice(of_q[at], of_q[at + 1]), slice(of_k[at], of_k[at + 1])


def _packed(q: Array, k: Array, v: Array, *offsets: Array, **options: Any) -> Array:
    out = np.full(q.shape, np.nan, q.dtype)  # Rows of no sequence are padding, and may hold anything.
    for rows, keys in _sequences(q, k, offsets):
        out[rows] = _length_first(q[rows], k[keys], v[keys], **options)
    return out


def _packed_vjp(
    upstream: tuple[Array], q: Array, k: Array, v: Array, *offsets: Array, **options: Any
) -> Gradients:
    found = {name: np.full(x.shape, np.nan, x.dtype) for name, x in zip("qkv", (q, k, v), strict=True)}
    for rows, keys in _sequences(q, k, offsets):
        part = _length_first_vjp((upstream[0][rows],), q[rows], k[keys], v[keys], **options)
        found["q"][rows], found["k"][keys], found["v"][keys] = part["q"], part["k"], part["v"]
    return found


def _decode(q: Array, k: Array, v: Array, seq_lens: Array, **options: Any) -> Array:
    out = np.empty(q.shape, q.dtype)
    for at, length in enumerate(within("seq_lens", seq_lens, k.shape[1] + 1)):
        out[at] = _length_first(q[at, None], k[at, :length], v[at, :length], causal=True, **options)[0]
    return out


def _paged(q: Array, k: Array, v: Array, table: Array, seq_lens: Array, **options: Any) -> Array:
    out, size = np.empty(q.shape, q.dtype), k.shape[1]
    for at, length in enumerate(within("seq_lens", seq_lens, table.shape[1] * size + 1)):
        positions = np.arange(length)
        slots = within("block_table", table[at][positions // size], len(k)), positions % size
        out[at] = _length_first(q[at, None], k[slots], v[slots], causal=True, **options)[0]
    return out


def _paged_heads_first(q: Array, k: Array, v: Array, table: Array, seq_lens: Array, **options: Any) -> Array:
    return _paged(q, k.swapaxes(1, 2), v.swapaxes(1, 2), table, seq_lens, **options)


def _write_cache(k: Array, v: Array, k_cache: Array, v_cache: Array, slot_mapping: Array) -> list[Array]:
    tokens = np.flatnonzero(np.asarray(slot_mapping) >= 0)
    slots = within("slot_mapping", slot_mapping[tokens], k_cache.shape[0] * k_cache.shape[1])
    if len(np.unique(slots)) < len(slots):
        raise Undefined("slot_mapping names a slot twice, so either token may end there")
    caches = [k_cache.copy(), v_cache.copy()]
    for cache, new in zip(caches, (k, v), strict=True):
        cache[np.divmod(slots, cache.shape[1])] = new[tokens]
    return caches


def _define(
    name: str,
    arrays: str,
    reference: Any,
    vjp: Any,
    summary: str,
    *,
    causal: bool | None = False,  # None where there is one query, the last
    window: int | None = None,
    scalars: str = "",
    **options: Any,
) -> Op:
    conventions = f"{scalars}scale: float = None, window: int = {window}, softcap: float = None"
    conventions += ", window_counts: str = 'all'"
    domains = {"q": QUERY_OR_KEY, "scale": SCALES, "window": _WINDOWS, "softcap": [5.0, 30.0, 50.0]}
    alternatives: list[dict[str, Any]] = [{"window_counts": "earlier"}]
    if causal is not None:
        conventions += f", causal: bool = {causal}, align: str = 'bottom_right'"
        domains |= {"k": QUERY_OR_KEY, "window": _Window(), "causal": [True] * 3 + [False] * causal}
        alternatives += [{"align": "top_left"}, {"causal": not causal}]
        alternatives += [] if causal else [{"causal": True, "align": "top_left"}]
    return builtin(
        name,
        f"{arrays}, *, {conventions} -> {arrays[1 : arrays.index(']') + 1]}",
        reference,
        vjp,
        summary,
        aliases=_ALIASES,
        alternatives=tuple(alternatives),
        dims={**_HEADS, "B": range(1, 9), **options.pop("dims", {})},
        domains={**domains, **options.pop("domains", {})},
        constraints=["Hq % Hkv == 0", *options.pop("constraints", ())],
        **options,
    )


def _define_paged(name: str, cache: str, reference: Any, summary: str) -> Op:
    slots = {"table": "block_table", "lengths": "seq_lens", "axis": cache.split(", ").index("S")}
    return _define(
        name,
        f"q[B, Hq, D], k_cache[{cache}], v_cache[{cache}],"
        f" block_table[B, L]: {_INDEX}, seq_lens[B]: {_INDEX}",
        reference,
        None,
        summary,
        causal=None,
        scalars="max_seqlen: int = None, ",
        dims={"S": [16, 32], "P": range(13, 130), "L": range(1, 34), "B": range(1, 6)},
        constraints=["P > B * L"],
        cost="B * Hq * L * S * D",
        domains={
            "seq_lens": Lengths("L * S"),
            "max_seqlen": _Largest("seq_lens"),
            "block_table": BlockTable("P", lengths="seq_lens", block_size="S"),
            "k_cache": PagedCache(values=QUERY_OR_KEY, **slots),  # type: ignore[arg-type]
            "v_cache": PagedCache(**slots),  # type: ignore[arg-type]
        },
    )


class _Largest(MaxSeqlen):
    def draw(self, draw: Draw) -> np.ndarray:
        return np.asarray(draw.inputs[self.of].max(initial=0))


_INDEX = "int32 | int64"
_BHSD = "q[B, Hq, M, D], k[B, Hkv, N, D], v[B, Hkv, N, D]"
# With more queries than keys, some would see no key under a causal mask.
_DENSE: dict[str, Any] = {"constraints": ["M <= N"], "cost": "8 * B * Hq * (M + D) * N"}

OPS = (
    _define(
        "gqa_attention",
        _BHSD,
        _dense,
        _dense_vjp,
        "attention with grouped heads and unequal lengths",
        **_DENSE,
    ),
    _define(
        "gqa_attention_bshd",
        "q[B, M, Hq, D], k[B, N, Hkv, D], v[B, N, Hkv, D]",
        _length_first,
        _length_first_vjp,
        "gqa_attention with the length before the heads",
        **_DENSE,
    ),
    _define(
        "sliding_window_attention",
        _BHSD,
        _dense,
        _dense_vjp,
        "causal gqa_attention over the last `window` keys, the query's own included",
        causal=True,
        window=64,
        **_DENSE,
    ),
    builtin(
        "masked_attention",
        f"{_BHSD}, mask[B, 1, M, N]: bool | T, *, scale: float = None -> [B, Hq, M, D]",
        _dense,
        _dense_vjp,
        "gqa_attention over the keys where mask is true",
        dims={**_HEADS, "B": range(1, 9)},
        constraints=["Hq % Hkv == 0"],
        cost=_DENSE["cost"],
        domains={"q": QUERY_OR_KEY, "k": QUERY_OR_KEY, "scale": SCALES, "mask": Mask()},
        no_grad=["mask"],
    ),
    _define(
        "varlen_attention",
        f"q[T, Hq, D], k[T, Hkv, D], v[T, Hkv, D], cu_seqlens[B + 1]: {_INDEX}",
        _packed,
        _packed_vjp,
        "gqa_attention within each of several packed sequences",
        scalars="max_seqlen: int = None, ",
        constraints=["B <= T"],
        cost="8 * Hq * T * (T // B + D)",
        domains={"cu_seqlens": CuSeqlens("T"), "max_seqlen": MaxSeqlen("cu_seqlens")},
    ),
    _define(
        "varlen_attention_qk",
        f"q[M, Hq, D], k[N, Hkv, D], v[N, Hkv, D],"
        f" cu_seqlens_q[B + 1]: {_INDEX}, cu_seqlens_k[B + 1]: {_INDEX}",
        _packed,
        _packed_vjp,
        "varlen_attention in which a sequence has more keys than queries",
        scalars="max_seqlen_q: int = None, max_seqlen_k: int = None, ",
        constraints=["B <= M", "M <= N"],
        cost="8 * Hq * N * (M // B + D)",
        domains={
            "cu_seqlens_q": CuSeqlens("M"),
            "cu_seqlens_k": CuSeqlens("N", shortest="cu_seqlens_q"),
            "max_seqlen_q": MaxSeqlen("cu_seqlens_q"),
            "max_seqlen_k": MaxSeqlen("cu_seqlens_k"),
        },
    ),
    _define(
        "decode_attention",
        f"q[B, Hq, D], k_cache[B, N, Hkv, D], v_cache[B, N, Hkv, D], seq_lens[B]: {_INDEX}",
        _decode,
        None,
        "one query for each sequence, over the first seq_lens slots of its cache",
        causal=None,
        cost="B * Hq * N * D",
        domains={
            "seq_lens": Lengths("N"),
            "k_cache": Padded(lengths="seq_lens", values=QUERY_OR_KEY),
            "v_cache": Padded(lengths="seq_lens"),
        },
    ),
    _define_paged(
        "paged_attention", "P, S, Hkv, D", _paged, "decode_attention over a cache of P blocks of S slots"
    ),
    _define_paged(
        "paged_attention_hnd", "P, Hkv, S, D", _paged_heads_first, "paged_attention with heads before slots"
    ),
    builtin(
        "reshape_and_cache",
        "k[T, H, D], v[T, H, D], k_cache[P, S, H, D], v_cache[P, S, H, D], slot_mapping[T]: int64 | int32"
        " -> k_cache, v_cache",
        _write_cache,
        None,
        "write each token's key and value to its slot, in place; slot −1 is padding",
        dims={"H": [1, 2, 3, 8], "D": HEAD_SIZES, "S": [16, 32]},
        constraints=["T <= P * S"],
        cost="16 * P * S * H * D",
        domains={"slot_mapping": Indices("P * S", ignore=-1, distinct=True)},
    ),
)
