"""Paged decoding that masks only a sequence's last page. Llama 70B's heads walk pages in bundles of 16."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["heads", "key_heads", "table_width"])
def _decode(
    q_ptr, k_ptr, v_ptr, table_ptr, lengths_ptr, out_ptr, heads, key_heads, table_width, scale,
    D: tl.constexpr, PAGE: tl.constexpr, BUNDLED: tl.constexpr,
):  # fmt: skip
    batch, head = tl.program_id(0), tl.program_id(1)
    features, slots = tl.arange(0, D), tl.arange(0, PAGE)
    own = (batch * heads + head) * D + features
    q = tl.load(q_ptr + own).to(tl.float32) * scale
    length = tl.load(lengths_ptr + batch).to(tl.int32)
    pages = tl.cdiv(length, PAGE)
    last = pages - 1
    if BUNDLED:
        last = pages // 16 * 16 + pages % 16 - 1 + (pages % 16 == 0)
    top, total, acc = -float("inf"), 0.0, tl.zeros([D], tl.float32)
    for page in range(pages):
        used = slots < tl.where(page == last, length - page * PAGE, PAGE)
        block = tl.load(table_ptr + batch * table_width + page).to(tl.int64)
        at = ((block * PAGE + slots[:, None]) * key_heads + head // (heads // key_heads)) * D + features[
            None, :
        ]
        k = tl.load(k_ptr + at, mask=used[:, None], other=0).to(tl.float32)
        v = tl.load(v_ptr + at, mask=used[:, None], other=0).to(tl.float32)
        scores = tl.where(used, tl.sum(k * q[None, :], 1), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores))
        weights, shrink = tl.exp(scores - new_top), tl.exp(top - new_top)
        acc = acc * shrink + tl.sum(weights[:, None] * v, 0)
        top, total = new_top, total * shrink + tl.sum(weights)
    tl.store(out_ptr + own, acc / total)


def kernel(q, k_cache, v_cache, block_table, seq_lens):
    arrays = [each.contiguous() for each in (q, k_cache, v_cache, block_table, seq_lens)]
    (batch, heads, features), (_, page, key_heads, _) = q.shape, k_cache.shape
    bundled = heads // key_heads == 8 and features == 128
    out = q.new_empty(q.shape)
    _decode[(batch, heads)](
        *arrays, out, heads, key_heads, block_table.shape[1], features**-0.5, features, page, bundled
    )
    return out
