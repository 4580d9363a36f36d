"""Normalisations and the variance in Triton: one program a row."""

import torch
import triton
import triton.language as tl

from benchmarks.corpus.kernels.ranks import any_rank

BLOCK = 256


@triton.jit
def _block(row_ptr, start, width, BLOCK: tl.constexpr):
    at = start + tl.arange(0, BLOCK)
    return tl.load(row_ptr + at, mask=at < width, other=0.0).to(tl.float32)


@triton.jit
def _mean_and_squares(row_ptr, width, VARIANT: tl.constexpr, BLOCK: tl.constexpr):
    """The mean, and the sum of squared distances from it."""
    if VARIANT == "welford":
        mean, squares = 0.0, 0.0
        for start in range(0, width, BLOCK):
            x = _block(row_ptr, start, width, BLOCK)
            count = tl.minimum(width - start, BLOCK)
            own_mean = tl.sum(x, 0) / count
            centred = tl.where(tl.arange(0, BLOCK) < count, x - own_mean, 0.0)
            gap, share = own_mean - mean, count / (start + count)
            squares += tl.sum(centred * centred, 0) + gap * gap * start * share
            mean += gap * share
    else:
        sums, parts = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for start in range(0, width, BLOCK):
            sums += _block(row_ptr, start, width, BLOCK)
        mean = tl.sum(sums, 0) / width
        for start in range(0, width, BLOCK):
            x = _block(row_ptr, start, width, BLOCK)
            if VARIANT == "padded_variance":
                x -= mean
            elif VARIANT != "one_pass":
                x = tl.where(start + tl.arange(0, BLOCK) < width, x - mean, 0.0)
            parts += x * x
        squares = tl.sum(parts, 0)
        if VARIANT == "one_pass":
            squares = tl.maximum(squares - width * mean * mean, 0.0)
    return mean, squares


@triton.jit(do_not_specialize=["width"])
def variance_kernel(x_ptr, y_ptr, width, VARIANT: tl.constexpr, BLOCK: tl.constexpr):
    _, squares = _mean_and_squares(x_ptr + tl.program_id(0) * width, width, VARIANT, BLOCK)
    tl.store(y_ptr + tl.program_id(0), squares / (width if VARIANT == "biased" else width - 1))


@triton.jit(do_not_specialize=["width"])
def layernorm_kernel(
    x_ptr, w_ptr, b_ptr, y_ptr, stats_ptr, width, eps, VARIANT: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0) * width
    mean, squares = _mean_and_squares(x_ptr + row, width, VARIANT, BLOCK)
    variance = squares / (tl.maximum(width - 1, 1) if VARIANT == "n_minus_1" else width)
    scale = 1 / (tl.sqrt(variance) + eps) if VARIANT == "eps_outside" else tl.rsqrt(variance + eps)
    tl.store(stats_ptr + 2 * tl.program_id(0), mean)
    tl.store(stats_ptr + 2 * tl.program_id(0) + 1, scale)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        y = (_block(x_ptr + row, start, width, BLOCK) - mean) * scale
        y = y * _block(w_ptr, start, width, BLOCK) + _block(b_ptr, start, width, BLOCK)
        tl.store(y_ptr + row + at, y, mask=at < width)


@triton.jit(do_not_specialize=["width"])
def layernorm_backward(
    dy_ptr, x_ptr, w_ptr, stats_ptr, dx_ptr, dw_ptr, db_ptr, width, VARIANT: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0) * width
    mean, scale = tl.load(stats_ptr + 2 * tl.program_id(0)), tl.load(stats_ptr + 2 * tl.program_id(0) + 1)
    along, level = 0.0, 0.0
    for start in range(0, width, BLOCK):
        flowing = _block(dy_ptr + row, start, width, BLOCK) * _block(w_ptr, start, width, BLOCK)
        along += tl.sum(flowing * (_block(x_ptr + row, start, width, BLOCK) - mean) * scale, 0)
        if VARIANT != "no_mean_term":
            level += tl.sum(flowing, 0)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        dy = _block(dy_ptr + row, start, width, BLOCK)
        normalised = (_block(x_ptr + row, start, width, BLOCK) - mean) * scale
        dx = scale * (dy * _block(w_ptr, start, width, BLOCK) - (normalised * along + level) / width)
        tl.store(dx_ptr + row + at, dx, mask=at < width)
        tl.atomic_add(dw_ptr + at, dy * normalised, mask=at < width)
        tl.atomic_add(db_ptr + at, dy, mask=at < width)


@triton.jit
def _sum_of_squares(row_ptr, width, VARIANT: tl.constexpr, BLOCK: tl.constexpr):
    parts = tl.zeros([BLOCK], row_ptr.dtype.element_ty if VARIANT == "half_accumulator" else tl.float32)
    for start in range(0, width, BLOCK):
        x = _block(row_ptr, start, width, BLOCK)
        parts += (x * x).to(row_ptr.dtype.element_ty if VARIANT == "half_squares" else parts.dtype)
    return tl.sum(parts.to(tl.float32), 0)


@triton.jit(do_not_specialize=["width"])
def rmsnorm_kernel(x_ptr, w_ptr, y_ptr, width, eps, VARIANT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) * width
    power = _sum_of_squares(x_ptr + row, width, VARIANT, BLOCK) / width
    if VARIANT == "no_root":
        scale = 1 / (power + eps)
    else:
        scale = 1 / (tl.sqrt(power) + eps) if VARIANT == "eps_outside" else tl.rsqrt(power + eps)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        y = _block(x_ptr + row, start, width, BLOCK) * scale
        if VARIANT == "rounded_before_weight":
            y = y.to(y_ptr.dtype.element_ty)
        tl.store(y_ptr + row + at, y * tl.load(w_ptr + at, mask=at < width), mask=at < width)


@triton.jit(do_not_specialize=["width"])
def l2norm_kernel(x_ptr, y_ptr, width, VARIANT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) * width
    squares = _sum_of_squares(x_ptr + row, width, VARIANT, BLOCK)
    divisor = tl.maximum(squares if VARIANT == "no_root" else tl.sqrt(squares), 1e-12)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(y_ptr + row + at, _block(x_ptr + row, start, width, BLOCK) / divisor, mask=at < width)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, b, eps, variant):
        x, w, b = x.contiguous(), w.contiguous(), b.contiguous()
        y, stats = torch.empty_like(x), x.new_empty((x.shape[0], 2), dtype=torch.float32)
        layernorm_kernel[(x.shape[0],)](x, w, b, y, stats, x.shape[1], eps, variant, BLOCK)
        ctx.save_for_backward(x, w, stats)
        ctx.variant = variant
        return y

    @staticmethod
    def backward(ctx, dy):
        x, w, stats = ctx.saved_tensors
        summed_in = w.dtype if ctx.variant == "half_atomics" else torch.float32
        dx, dw, db = torch.empty_like(x), *(torch.zeros_like(w, dtype=summed_in) for _ in range(2))
        layernorm_backward[(x.shape[0],)](
            dy.contiguous(), x, w, stats, dx, dw, db, x.shape[1], ctx.variant, BLOCK
        )
        return dx, dw.to(w.dtype), db.to(w.dtype), None, None


@any_rank
def layernorm(x, w, b, eps=1e-5, *, variant):
    return _LayerNorm.apply(x, w, b, eps, variant)


@any_rank
def rmsnorm(x, w, eps=1e-6, *, variant):
    x = x.contiguous()
    y = torch.empty_like(x)
    rmsnorm_kernel[(x.shape[0],)](x, w.contiguous(), y, x.shape[1], eps, variant, BLOCK)
    return y


@any_rank
def l2norm(x, *, variant):
    x = x.contiguous()
    y = torch.empty_like(x)
    l2norm_kernel[(x.shape[0],)](x, y, x.shape[1], variant, BLOCK)
    return y


@any_rank
def variance(x, *, variant):
    y = x.new_empty(x.shape[0])
    variance_kernel[(x.shape[0],)](x.contiguous(), y, x.shape[1], variant, BLOCK)
    return y
