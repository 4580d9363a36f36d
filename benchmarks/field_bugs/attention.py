"""Prefill and decode attention, and pooling over padded sequences."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import gpuemu
from benchmarks.field_bugs.entry import MAPPING, MASKED, MISREAD, OVERFLOW, PADDING, WRONG, Bug, Family
from gpuemu import domains

BLOCK = 32


@triton.jit
def absorb(scores, v, top, total, acc, GUARD: tl.constexpr):
    """One step of the online softmax. Without GUARD, a row that has seen no key yet computes Inf − Inf."""
    new_top = tl.maximum(top, tl.max(scores, axis=1))
    base = tl.where(new_top == -float("inf"), 0, new_top) if GUARD else new_top
    weights, shrink = tl.exp(scores - base[:, None]), tl.exp(top - base)
    acc = acc * shrink[:, None] + tl.dot(weights.to(v.dtype), v)
    return new_top, total * shrink + tl.sum(weights, axis=1), acc


@triton.jit
def library_tanh(x):
    return libdevice.tanh(x)


@triton.jit
def tanh_by_exponentials(x):
    rising, falling = tl.exp(x), tl.exp(-x)
    return (rising - falling) / (rising + falling)


@triton.jit(do_not_specialize=["heads", "key_heads", "queries", "keys", "shift", "window"])
def prefill_kernel(
    q_ptr, k_ptr, v_ptr, mask_ptr, out_ptr, heads, key_heads, queries, keys, shift, window, scale, cap,
    D: tl.constexpr, BLOCK: tl.constexpr, GROUPED: tl.constexpr, GUARD: tl.constexpr, TANH: tl.constexpr,
):  # fmt: skip
    batch, head = tl.program_id(2).to(tl.int64), tl.program_id(1)
    key_head = head // (heads // key_heads) if GROUPED else head % key_heads
    rows, features = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, D)[None, :]
    own = ((batch * heads + head) * queries + rows) * D + features
    q = tl.load(q_ptr + own, mask=rows < queries, other=0)
    top = tl.full([BLOCK], -float("inf"), tl.float32)
    total, acc = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, D], tl.float32)
    for start in range(0, keys, BLOCK):
        at = start + tl.arange(0, BLOCK)
        offsets = ((batch * key_heads + key_head) * keys + at[:, None]) * D + features
        k = tl.load(k_ptr + offsets, mask=at[:, None] < keys, other=0)
        v = tl.load(v_ptr + offsets, mask=at[:, None] < keys, other=0)
        behind = rows + shift - at[None, :]
        visible = (at[None, :] < keys) & (behind >= 0) & (behind < window)
        if mask_ptr is not None:
            place = (batch * queries + rows) * keys + at[None, :]
            visible &= tl.load(mask_ptr + place, mask=visible & (rows < queries), other=0) != 0
        scores = tl.dot(q, tl.trans(k)) * scale
        if cap is not None:
            scores = cap * TANH(scores / cap)
        scores = tl.where(visible, scores, -float("inf"))
        top, total, acc = absorb(scores, v, top, total, acc, GUARD)
    tl.store(out_ptr + own, acc / total[:, None], mask=rows < queries)


def prefill(fault, q, k, v, mask, causal, window, scale=None, cap=None):
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    (batch, heads, queries, features), (_, key_heads, keys, _) = q.shape, k.shape
    shift = keys if not causal else 0 if fault == "top_left" else keys - queries
    window = window + (fault == "window_too_wide") if causal and window else queries + keys
    out = torch.empty_like(q)
    prefill_kernel[(triton.cdiv(queries, BLOCK), heads, batch)](
        q, k, v, mask, out, heads, key_heads, queries, keys, shift, window, scale or features**-0.5, cap,
        features, BLOCK, fault != "head_modulo", fault != "unguarded",
        tanh_by_exponentials if fault == "two_exponentials" else library_tanh,
    )  # fmt: skip
    return out


def build_grouped(fault):
    return lambda q, k, v, causal=False, window=None: prefill(fault, q, k, v, None, causal, window)


def build_capped(fault):
    return lambda q, k, v, scale=None: prefill(fault, q, k, v, None, False, None, scale, 50.0)


def build_masked(fault):
    return lambda q, k, v, mask: prefill(fault, q, k, v, mask.contiguous(), False, None)


@triton.jit(do_not_specialize=["key_heads", "group", "table_width", "page"])
def paged_kernel(
    q_ptr, k_ptr, v_ptr, table_ptr, lengths_ptr, out_ptr, key_heads, group, table_width, page, scale,
    D: tl.constexpr, BLOCK: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    batch, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    length = tl.load(lengths_ptr + (0 if FAULT == "first_length" else batch))
    members, features = tl.arange(0, 16)[:, None], tl.arange(0, D)[None, :]
    own = ((batch * key_heads + key_head) * group + members) * D + features
    q = tl.load(q_ptr + own, mask=members < group, other=0)
    top = tl.full([16], -float("inf"), tl.float32)
    total, acc = tl.zeros([16], tl.float32), tl.zeros([16, D], tl.float32)
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        used = at < length
        block = tl.load(table_ptr + batch * table_width + at // page, mask=used, other=0).to(tl.int64)
        offsets = ((block * page + at % page)[:, None] * key_heads + key_head) * D + features
        k = tl.load(k_ptr + offsets, mask=used[:, None], other=0)
        # A weight of 0 does not cancel what an unused slot holds.
        v = tl.load(v_ptr + offsets, mask=used[:, None] | (FAULT == "unused_slots"), other=0)
        scores = tl.where(used[None, :], tl.dot(q, tl.trans(k)) * scale, -float("inf"))
        top, total, acc = absorb(scores, v, top, total, acc, True)
    tl.store(out_ptr + own, acc / total[:, None], mask=members < group)


def build_paged(fault):
    def paged_attention(q, k_cache, v_cache, block_table, seq_lens):
        arrays = [x.contiguous() for x in (q, k_cache, v_cache, block_table, seq_lens)]
        (batch, heads, features), (_, page, key_heads, _) = q.shape, k_cache.shape
        out = torch.empty_like(arrays[0])
        paged_kernel[(batch, key_heads)](
            *arrays, out, key_heads, heads // key_heads, block_table.shape[1], page, features**-0.5,
            features, BLOCK, fault,
        )  # fmt: skip
        return out

    return paged_attention


@triton.jit(do_not_specialize=["longest", "width"])
def pool_kernel(x_ptr, lengths_ptr, out_ptr, longest, width, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    batch, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    length = tl.load(lengths_ptr + batch)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, longest, BLOCK):
        at = start + tl.arange(0, BLOCK)[:, None]
        inside = (at < longest) & (columns[None, :] < width)
        x = tl.load(x_ptr + (batch * longest + at) * width + columns[None, :], mask=inside, other=0)
        x = x.to(tl.float32)
        sums += tl.sum(x * (at < length) if FAULT == "times_mask" else tl.where(at < length, x, 0), axis=0)
    count = longest if FAULT == "padded_length" else length
    tl.store(out_ptr + batch * width + columns, sums / count, mask=columns < width)


def build_pool(fault):
    def mean_pool(x, lengths):
        batch, longest, width = x.shape
        out = x.new_empty(batch, width)
        grid = (batch, triton.cdiv(width, BLOCK))
        pool_kernel[grid](x.contiguous(), lengths.contiguous(), out, longest, width, BLOCK, fault)
        return out

    return mean_pool


MEAN_POOL = gpuemu.Op(
    "x[B, N, H], lengths[B]: int32 -> [B, H]",
    lambda x, lengths: torch.stack([row[:n].mean(0) for row, n in zip(x, lengths.tolist(), strict=True)]),
    name="mean_pool",
    dims={"B": range(1, 9)},
    domains={"lengths": domains.Lengths("N"), "x": domains.Padded(lengths="lengths")},
)

GROUPED = Family("gqa_attention", "gqa_attention", build_grouped)
CAPPED = Family("capped_attention", "gqa_attention(softcap=50.0)", build_capped)
WITH_MASK = Family("masked_attention", "masked_attention", build_masked)
PAGED = Family("paged_attention", "paged_attention", build_paged)
POOL = Family("mean_pool", MEAN_POOL, build_pool)

BUGS = [
    Bug(PADDING, PAGED, "unused_slots", "loads unused value slots, under a weight of 0", ("non_finite",)),
    Bug(PADDING, POOL, "times_mask", "multiplies padding by 0", ("non_finite",)),
    Bug(MAPPING, GROUPED, "head_modulo", "`head % Hkv` for `head // group`", WRONG),
    Bug(MAPPING, GROUPED, "top_left", "the causal mask assumes equal lengths", WRONG),
    Bug(MAPPING, GROUPED, "window_too_wide", "the window is one key too wide", WRONG),
    Bug(MAPPING, PAGED, "first_length", "one length for the whole batch", MISREAD),
    Bug(MAPPING, POOL, "padded_length", "divides by the padded length", WRONG),
    Bug(MASKED, GROUPED, "unguarded", "NaN once the window has left the first block", ("non_finite",)),
    Bug(MASKED, WITH_MASK, "unguarded", "NaN when the mask hides the first block", ("non_finite",)),
    Bug(OVERFLOW, CAPPED, "two_exponentials", "tanh is Inf / Inf past 88 times a cap of 50", ("non_finite",)),
]
