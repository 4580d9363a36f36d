"""Matrix products and attention in Triton."""

import torch
import triton
import triton.language as tl

BLOCK = 32


@triton.jit(do_not_specialize=["M", "N", "K", "a_row", "a_col", "b_row", "b_col"])
def matmul_kernel(
    a_ptr, b_ptr, c_ptr, M, N, K, a_row, a_col, b_row, b_col, VARIANT: tl.constexpr, BLOCK: tl.constexpr
):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK).to(tl.int64)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK).to(tl.int64)[None, :]
    acc = tl.zeros([BLOCK, BLOCK], a_ptr.dtype.element_ty if VARIANT == "half_accumulator" else tl.float32)
    end = K // BLOCK * BLOCK if VARIANT == "dropped_tail" else K
    for start in range(tl.program_id(2) * BLOCK, end, tl.num_programs(2) * BLOCK):
        k = start + tl.arange(0, BLOCK).to(tl.int64)
        a = tl.load(a_ptr + rows * a_row + k[None, :] * a_col, (rows < M) & (k[None, :] < K), 0.0)
        b = tl.load(b_ptr + k[:, None] * b_row + columns * b_col, (k[:, None] < K) & (columns < N), 0.0)
        if VARIANT == "bfloat16_operands":
            a, b = a.to(tl.bfloat16), b.to(tl.bfloat16)
        part = tl.dot(a, b, input_precision="tf32" if VARIANT == "tf32" else "ieee").to(acc.dtype)
        acc = part if VARIANT == "overwrite" else acc + part
    if VARIANT == "split_k":
        tl.atomic_add(c_ptr + rows * N + columns, acc, (rows < M) & (columns < N))
    else:
        tl.store(c_ptr + rows * N + columns, acc, (rows < M) & (columns < N))


def matmul(a, b, *, variant):
    (m, k), n, split = a.shape, b.shape[1], variant == "split_k"
    c = a.new_zeros((m, n), dtype=torch.float32) if split else a.new_empty((m, n))
    grid = (triton.cdiv(m, BLOCK), triton.cdiv(n, BLOCK), 4 if split else 1)
    matmul_kernel[grid](a, b, c, m, n, k, *a.stride(), *b.stride(), variant, BLOCK)
    return c.to(a.dtype)


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["q_ptr", "k_ptr", "v_ptr"])
def attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, length, scale,
    D: tl.constexpr, CAUSAL: tl.constexpr, VARIANT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    features = tl.program_id(1) * length * D + tl.arange(0, D)[None, :]
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    q = tl.load(q_ptr + rows * D + features, rows < length, 0.0)
    if VARIANT == "scaled_query":
        q = (q * (scale * 1.44269504)).to(q.dtype)
    top, total = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    acc = tl.zeros([BLOCK, D], q.dtype if VARIANT == "half_accumulator" else tl.float32)
    for start in range(0, length, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        k = tl.load(k_ptr + keys[:, None] * D + features, keys[:, None] < length, 0.0)
        v = tl.load(v_ptr + keys[:, None] * D + features, keys[:, None] < length, 0.0)
        scores = tl.dot(q, tl.trans(k))
        if VARIANT != "no_scale" and VARIANT != "scaled_query":
            scores *= scale
        if VARIANT != "tail_mask":
            scores = tl.where(keys[None, :] < length, scores, -float("inf"))
        if CAUSAL:
            last = rows + 1 if VARIANT == "sees_next" else rows
            scores = tl.where(keys[None, :] <= last, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        if VARIANT == "scaled_query":
            weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        else:
            weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        kept = acc if VARIANT == "no_rescale" else acc * shrink[:, None]
        acc = (kept + tl.dot(weights.to(v.dtype), v)).to(acc.dtype)
        top = new_top
    tl.store(out_ptr + rows * D + features, acc / total[:, None], rows < length)
    if lse_ptr is not None:
        tl.store(lse_ptr + tl.program_id(1) * length + rows, (top + tl.log(total))[:, None], rows < length)


@triton.jit(
    do_not_specialize=["length"], do_not_specialize_on_alignment=["q_ptr", "k_ptr", "v_ptr", "do_ptr"]
)
def attention_backward(
    q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, do_ptr, dq_ptr, dk_ptr, dv_ptr, length, scale,
    D: tl.constexpr, VARIANT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program a block of keys. The probabilities are rebuilt from the saved log-sum-exp."""
    features = tl.program_id(1) * length * D + tl.arange(0, D)[None, :]
    keys = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    k = tl.load(k_ptr + keys * D + features, keys < length, 0.0)
    v = tl.load(v_ptr + keys * D + features, keys < length, 0.0)
    dk, dv = tl.zeros([BLOCK, D], tl.float32), tl.zeros([BLOCK, D], tl.float32)
    for start in range(0, length, BLOCK):
        rows = start + tl.arange(0, BLOCK)[:, None]
        q = tl.load(q_ptr + rows * D + features, rows < length, 0.0)
        do = tl.load(do_ptr + rows * D + features, rows < length, 0.0)
        out = tl.load(out_ptr + rows * D + features, rows < length, 0.0)
        lse = tl.load(lse_ptr + tl.program_id(1) * length + rows, rows < length, 0.0)
        p = tl.where(tl.trans(keys) < length, tl.exp(tl.dot(q, tl.trans(k)) * scale - lse), 0.0)
        centre = tl.sum(out.to(tl.float32) * do.to(tl.float32), 1)[:, None]
        ds = (p * (tl.dot(do, tl.trans(v)) - centre)).to(q.dtype)
        dv += tl.dot(tl.trans(p.to(q.dtype)), do)
        dk += tl.dot(tl.trans(ds), q)
        tl.atomic_add(dq_ptr + rows * D + features, tl.dot(ds, k) * scale, rows < length)
    tl.store(dk_ptr + keys * D + features, dk if VARIANT == "unscaled_dk" else dk * scale, keys < length)
    tl.store(dv_ptr + keys * D + features, dv, keys < length)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, variant):
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        out = _attend(q, k, v, False, "plain", lse)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.variant = variant
        return out

    @staticmethod
    def backward(ctx, do):
        q, k, v, out, lse = ctx.saved_tensors
        heads, length, features = q.shape
        dq, dk, dv = torch.zeros_like(q, dtype=torch.float32), torch.empty_like(k), torch.empty_like(v)
        attention_backward[(triton.cdiv(length, BLOCK), heads)](
            q,
            k,
            v,
            out,
            lse,
            do.contiguous(),
            dq,
            dk,
            dv,
            length,
            features**-0.5,
            features,
            ctx.variant,
            BLOCK,
        )
        return dq.to(q.dtype), dk, dv, None


def _attend(q, k, v, causal, variant, lse=None):
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    heads, length, features = q.shape
    out = torch.empty_like(q)
    grid = (triton.cdiv(length, BLOCK), heads)
    attention_kernel[grid](q, k, v, out, lse, length, features**-0.5, features, causal, variant, BLOCK)
    return out


def attention(q, k, v, *, variant):
    if any(each.requires_grad for each in (q, k, v)):
        return _Attention.apply(q, k, v, variant)
    return _attend(q, k, v, False, variant)


def causal_attention(q, k, v, *, variant):
    return _attend(q, k, v, True, variant)
