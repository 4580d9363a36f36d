"""Kernels that reduce a row: padding, rank, the gradient of a loss, and a maximum with ties."""

import torch
import triton
import triton.language as tl

import gpuemu
from benchmarks.field_bugs.entry import GRADIENTS, MISREAD, OFFSETS, PADDING, RANK, WRONG, Bug, Family

BLOCK = 512


@triton.jit
def layernorm_kernel(x_ptr, w_ptr, b_ptr, out_ptr, width, eps, MASK_AGAIN: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * width
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        sums += tl.load(x_ptr + row + columns, mask=columns < width, other=0).to(tl.float32)
    mean = tl.sum(sums) / width
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        centred = tl.load(x_ptr + row + columns, mask=columns < width, other=0).to(tl.float32) - mean
        if MASK_AGAIN:
            centred = tl.where(columns < width, centred, 0)
        sums += centred * centred
    scale = tl.rsqrt(tl.sum(sums) / width + eps)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        x = tl.load(x_ptr + row + columns, mask=inside).to(tl.float32)
        w, b = tl.load(w_ptr + columns, mask=inside), tl.load(b_ptr + columns, mask=inside)
        tl.store(out_ptr + row + columns, (x - mean) * scale * w + b, mask=inside)


def build_layernorm(fault):
    def layernorm(x, w, b, eps=1e-5):
        x, w, b = x.contiguous(), w.contiguous(), b.contiguous()
        out = torch.empty_like(x)
        layernorm_kernel[(x.numel() // len(w),)](x, w, b, out, len(w), eps, fault is None, BLOCK)
        return out

    return layernorm


@triton.jit(do_not_specialize=["width"])
def rmsnorm_kernel(x_ptr, flow_ptr, out_ptr, width, eps, BLOCK: tl.constexpr):
    """With a `flow_ptr`, the gradient."""
    row = tl.program_id(0).to(tl.int64) * width
    squares, products = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row + columns, mask=columns < width, other=0).to(tl.float32)
        squares += x * x
        if flow_ptr is not None:
            products += x * tl.load(flow_ptr + row + columns, mask=columns < width, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(squares) / width + eps)
    along = tl.sum(products) * scale / width
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        out = tl.load(x_ptr + row + columns, mask=columns < width).to(tl.float32) * scale
        if flow_ptr is not None:
            out = (
                tl.load(flow_ptr + row + columns, mask=columns < width).to(tl.float32) - out * along
            ) * scale
        tl.store(out_ptr + row + columns, out, mask=columns < width)


def build_rmsnorm(fault):
    def over_rows(x, flow, rows):
        out = torch.empty_like(x)
        rmsnorm_kernel[(rows,)](x, flow, out, x.numel() // rows, 1e-6, BLOCK)
        return out

    class RMSNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x = x.contiguous()
            ctx.save_for_backward(x)
            return over_rows(x, None, x.numel() // x.shape[-1])

        @staticmethod
        def backward(ctx, flow):
            (x,) = ctx.saved_tensors
            rows = len(torch.atleast_2d(x)) if fault == "first_axis" else x.numel() // x.shape[-1]
            return over_rows(x, flow.contiguous(), rows)

    return lambda x: RMSNorm.apply(x)


@triton.jit
def loss_kernel(
    logits_ptr, target_ptr, loss_ptr, slope_ptr, width, ignored,
    ZERO_IGNORED: tl.constexpr, PAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(target_ptr + row)
    top, total = -float("inf"), 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits_ptr + row * width + columns, mask=columns < width, other=PAD).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
        top = new_top
    normaliser = top + tl.log(total)
    chosen = tl.load(logits_ptr + row * width + target, mask=target != ignored, other=0).to(tl.float32)
    tl.store(loss_ptr + row, tl.where(target != ignored, normaliser - chosen, 0))
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits_ptr + row * width + columns, mask=columns < width).to(tl.float32)
        slope = tl.exp(x - normaliser) - (columns == target).to(tl.float32)
        if ZERO_IGNORED:
            slope = tl.where(target != ignored, slope, 0)
        tl.store(slope_ptr + row * width + columns, slope, mask=columns < width)


def build_cross_entropy(fault):
    class Losses(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, target, ignored):
            losses = logits.new_empty(len(logits), dtype=torch.float32)
            slopes = torch.empty_like(logits, dtype=torch.float32)
            pad = 0.0 if fault == "zero_padding" else -float("inf")
            loss_kernel[(len(logits),)](
                logits, target, losses, slopes, logits.shape[1], ignored, fault != "ignored_rows", pad, BLOCK
            )
            ctx.save_for_backward(slopes)
            return losses

        @staticmethod
        def backward(ctx, flow):
            flow = flow[:1] if fault == "first_upstream" else flow
            return ctx.saved_tensors[0] * flow[:, None], None, None

    def cross_entropy(logits, target, ignore_index=-100, reduction="mean"):
        losses = Losses.apply(logits.contiguous(), target.contiguous(), ignore_index)
        if reduction == "none":
            return losses
        return losses.sum() / ((target != ignore_index).sum() if reduction == "mean" else 1)

    return cross_entropy


@triton.jit
def peak_kernel(x_ptr, peak_ptr, place_ptr, row_stride, width, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    x_ptr += row.to(tl.int64) * row_stride if WIDE else (row * row_stride).to(tl.int64)
    peak, place = -float("inf"), 0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + columns, mask=columns < width, other=-float("inf")).to(tl.float32)
        peak = tl.maximum(peak, tl.max(x))
        # The last of a tie, where the reference takes the first.
        place = tl.maximum(place, tl.max(tl.where(x == peak, columns, 0)))
    tl.store(peak_ptr + row, tl.maximum(peak, 0))
    tl.store(place_ptr + row, place)


def build_peak(fault):
    class Peak(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x = x if x.stride(1) == 1 else x.contiguous()
            peaks, places = x.new_empty(len(x)), x.new_empty(len(x), dtype=torch.int64)
            peak_kernel[(len(x),)](x, peaks, places, x.stride(0), x.shape[1], fault != "late_cast", BLOCK)
            ctx.save_for_backward(peaks, places)
            ctx.shape = x.shape
            return peaks

        @staticmethod
        def backward(ctx, flow):
            peaks, places = ctx.saved_tensors
            flow = flow if fault == "ungated" else flow * (peaks > 0)
            return flow.new_zeros(ctx.shape).scatter(1, places[:, None], flow[:, None])

    return lambda x: Peak.apply(x)


POSITIVE_PEAK = gpuemu.Op("x[B, H] -> [B]", lambda x: x.max(dim=1).values.relu(), name="positive_peak")

LAYERNORM = Family("layernorm", "layernorm", build_layernorm)
RMSNORM = Family("rmsnorm", "rmsnorm", build_rmsnorm, grad=True)
CROSS_ENTROPY = Family("cross_entropy", "cross_entropy", build_cross_entropy, grad=True)
PEAK = Family("positive_peak", POSITIVE_PEAK, build_peak, grad=True)

BUGS = [
    Bug(PADDING, LAYERNORM, "variance", "padding, less the mean, enters the variance", WRONG),
    Bug(PADDING, CROSS_ENTROPY, "zero_padding", "pads the logits with 0", WRONG),
    Bug(OFFSETS, PEAK, "late_cast", "casts to int64 after the multiplication", MISREAD),
    Bug(GRADIENTS, CROSS_ENTROPY, "ignored_rows", "ignored rows get a gradient", ("gradient",)),
    Bug(GRADIENTS, CROSS_ENTROPY, "first_upstream", "one upstream value for every row", ("gradient",)),
    Bug(GRADIENTS, PEAK, "ungated", "the gradient passes a closed ReLU", ("gradient",)),
    Bug(RANK, RMSNORM, "first_axis", "the backward pass takes the first axis for the rows", ("gradient",)),
]
