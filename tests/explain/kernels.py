"""Kernels with one bug each. A comment names each line that a test looks for."""

import torch
import triton
import triton.language as tl

import gpuemu

ROWS = {"B": range(1, 200), "H": range(1, 600)}
ROW_SUM = gpuemu.Op("x[B, H] -> [B]", lambda x: x.sum(-1), dims=ROWS)
ROW_MAX = gpuemu.Op("x[B, H] -> [B]", lambda x: x.amax(-1), dims=ROWS)
DOUBLE = gpuemu.Op("x[B, H] -> [B, H]", lambda x: 2 * x, dims=ROWS)
SOFTMAX = gpuemu.Op("x[B, H] -> [B, H]", lambda x: x.softmax(-1), dims=ROWS)
GAIN = gpuemu.Op("x[B, H], w[H] -> [B, H]", lambda x, w: x * w, dims=ROWS)


@triton.jit
def summed(x, y, H, BUG: tl.constexpr):
    row = tl.program_id(0)
    total = tl.zeros([16], tl.float32)
    stop = H // 16 * 16 if BUG == "tail" else H
    for start in range(0, stop, 16):  # the loop
        columns = start + tl.arange(0, 16)
        if BUG == "short":
            inside = columns < H - 1  # one short
        elif BUG == "long":
            inside = columns <= H  # one long
        else:
            inside = columns < H
        values = tl.load(x + row * H + columns, inside, other=0.0)  # the load
        if BUG == "narrow":
            total = (total + values).to(tl.float16).to(tl.float32)  # narrow
        else:
            total += values  # the running sum
    tl.store(y + row, tl.sum(total))  # the sum's store


def row_sum(bug, spare_row=False):
    def kernel(x):
        rows, width = x.shape
        padded = torch.cat([x, x[:1]]) if spare_row else x.contiguous()
        y = torch.empty(rows, dtype=x.dtype, device="cuda")
        summed[(rows,)](padded, y, width, bug)
        return y

    return kernel


@triton.jit
def largest(x, y, H, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(  # pads with zero
        x + row * H + columns,
        mask=columns < H,
        other=0.0,
    )
    top = tl.max(values)  # the maximum
    tl.store(y + row, top)


def row_max(x):
    y = torch.empty(len(x), dtype=x.dtype, device="cuda")
    largest[(len(x),)](x.contiguous(), y, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y


@triton.jit
def naive(x, y, H, BLOCK: tl.constexpr):
    at = tl.program_id(0) * H + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < H
    weights = tl.exp(tl.load(x + at, inside, other=-float("inf")))  # overflows
    tl.store(y + at, weights / tl.sum(weights), inside)  # divides


def softmax(x):
    y = torch.empty(x.shape, dtype=x.dtype, device="cuda")
    naive[(len(x),)](x.contiguous(), y, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y


@triton.jit
def doubled(x, y, H, row_stride, column_stride, BUG: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.program_id(1) * 16 + tl.arange(0, 16)
    inside = columns < H  # the mask
    if BUG == "strides":  # noqa: SIM108
        at = row * column_stride + columns * row_stride  # swapped
    else:
        at = row * row_stride + columns * column_stride
    values = 2 * tl.load(x + at, inside)
    out = y + row * H + columns
    if BUG == "unmasked":
        tl.store(out, values)  # unmasked
    elif BUG == "skipped":
        if row != 1:  # skips a row
            tl.store(out, values, inside)
    elif BUG == "tail" and tl.program_id(1) == 1:
        tl.store(out, values + 1, inside)  # the second tile's store
    else:
        tl.store(out, values, inside)  # the usual store


def double(bug):
    def kernel(x):
        y = torch.empty(x.shape, dtype=torch.float32, device="cuda")
        tiles = x.shape[1] // 16 if bug == "grid" else triton.cdiv(x.shape[1], 16)
        doubled[len(x), tiles](x, y, x.shape[1], *x.stride(), bug)  # the launch
        return y.to(x.dtype)

    return kernel


@triton.jit
def shared(x, y, scratch, H):
    row, columns = tl.program_id(0), tl.arange(0, 16)
    if row == 0:
        tl.store(scratch, 2.0)  # the writer
    factor = tl.load(scratch)  # the reader
    tl.store(y + row * H + columns, factor * tl.load(x + row * H + columns, columns < H), columns < H)


def racy_double(x):
    y = torch.empty_like(x)
    shared[(len(x),)](x, y, torch.zeros(1, device="cuda"), x.shape[1])
    return y


@triton.jit
def products(x, dy, parts, H):
    at, inside = tl.program_id(0) * H + tl.arange(0, 16), tl.arange(0, 16) < H
    part = tl.load(x + at, inside) * tl.load(dy + at, inside)
    tl.store(parts + at, part, inside & (tl.program_id(0) > 0))  # leaves out the first row


class Gain(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w):
        context.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(context, dy):
        x, w = context.saved_tensors
        products[(len(x),)](x, dy.contiguous(), parts := torch.zeros_like(x), x.shape[1])
        return dy * w, parts.sum(0)  # sums the parts


@triton.jit
def weighted(x, y, H, BUG: tl.constexpr):
    at = tl.arange(0, 16)
    values = tl.load(x + tl.program_id(0) * H + at, at < H, other=0.0)
    is_seen = at[None, :] <= at[:, None] + (BUG == "sees_next")  # the causal mask
    is_seen &= at[None, :] < H
    scores = tl.where(is_seen, values[None, :], -float("inf"))  # hides the future
    weights = tl.exp(scores)
    means = tl.sum(weights * values[None, :], 1) / tl.sum(weights, 1)
    if BUG == "halved":
        means /= 2  # halves
    tl.store(y + tl.program_id(0) * H + at, means, at < H)


def _causal_means(x):
    future = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)
    return ((x[:, None] + future).softmax(-1) * x[:, None]).sum(-1)


CAUSAL = gpuemu.Op("x[B, H] -> [B, H]", _causal_means, dims={"H": range(1, 17)})


def causal(bug):
    def kernel(x):
        y = x.new_empty(x.shape)
        weighted[(len(x),)](x.contiguous(), y, x.shape[1], bug)
        return y

    return kernel


@triton.jit
def added_up(x, y, H, BUG: tl.constexpr):
    row, total = tl.program_id(0), 0.0
    for start in range(0, H, 16):
        columns = start + tl.arange(0, 16)
        values = tl.load(x + row * H + columns, columns < H, other=0.0)
        total = tl.sum(values) if BUG == "overwrites" else total + tl.sum(values)  # the total
    tl.atomic_add(y + row, total)  # adds up


def atomic_sum(bug):
    kept = {}

    def kernel(x):
        y = (x.new_empty if bug == "unfilled" else x.new_zeros)(len(x))  # allocates
        y = kept.setdefault(len(x), y) if bug == "kept" else y
        added_up[(len(x),)](x.contiguous(), y, x.shape[1], bug)
        return y.clone()

    return kernel
