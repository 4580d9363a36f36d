"""Kernels of the kinds that the other rules were written for, where the corpus has few or none."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.ablation.specimen import HALVES, Inputs, Specimen
from gpuemu import Op
from gpuemu_core.model.observation import Observation
from gpuemu_core.ops import resolve_op
from gpuemu_core.ops.normalisations import softmax
from gpuemu_core.oracle.agreement import Emulation
from gpuemu_core.oracle.caveats import Caveats

Array = Any
Source = Callable[[Inputs, Observation], tuple[Observation, Caveats]]
NUMPY, TORCH = {"framework": "numpy"}, {"framework": "torch", "device": "cpu"}
SINGLE, GRAD = {**NUMPY, "dtypes": "float32"}, {**TORCH, "grad": True}
_EACH, _PER_ROW = "x[B, H] -> [B, H]", "x[B, H] -> [B]"


def _tf32(x: Array) -> Array:
    return (np.ascontiguousarray(x).view(np.uint32) >> 13 << 13).view(np.float32)


def _llama_norm(x: Array, w: Array) -> Array:
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _into_half(x: Array) -> Array:
    out = np.empty(x.shape, np.float16)
    out[...] = np.tanh(x)
    return out


def precisions() -> Iterator[Specimen]:
    declared = {**TORCH, "dtypes": "float32", "precision": "bfloat16"}
    yield Specimen(
        "silu in bfloat16, declared", lambda x: functional.silu(x.bfloat16()).float(), "silu", declared
    )
    norm = Op("x[B, H], w[H]: float32 -> [B, H]: float32", _llama_norm)
    yield Specimen("a norm with a float32 weight", _llama_norm, norm, {**TORCH, "dtypes": HALVES})
    yield Specimen("a reference with a half buffer", lambda x: np.tanh(x), Op(_EACH, _into_half), SINGLE)
    yield Specimen("a serial sum", lambda x: x.cumsum(-1)[..., -1], "sum", SINGLE)
    single, cap = {**TORCH, "dtypes": "float32"}, Op(_EACH, lambda x: 50 * torch.tanh(x / 50))
    yield Specimen(
        "a soft cap by sigmoid", lambda x: 50 * (2 * torch.sigmoid(x / 25) - 1), cap, single, cases=30
    )
    yield Specimen("elu by exp", lambda x: torch.where(x > 0, x, x.exp() - 1), "elu", TORCH)

    def nearly_gelu(x: Array) -> Array:
        return functional.gelu(x, approximate="tanh")

    yield Specimen("tanh for erf, with atol", nearly_gelu, "gelu", {**single, "atol": 1e-3, "rtol": 1e-4})
    calibrated = resolve_op("tanh").changed(scales={"float32": (2e3, 2e3)})
    yield Specimen("tanh to 10 bits, calibrated", lambda x: _tf32(np.tanh(x)), calibrated, SINGLE, cases=20)


def _one_pass_variance(x: Array) -> Array:
    return (x * x).mean(-1) - x.mean(-1) * x.mean(-1)


def as_written() -> Iterator[Specimen]:
    """Each kernel is its reference, run in the case's dtype: what `compare` and a compiler's check meet."""
    functions: dict[str, tuple[str, Callable[..., Array], dict[str, Any]]] = {
        "a running sum in half": (_EACH, lambda x: np.cumsum(x, -1), {**NUMPY, "dtypes": "float16"}),
        "a column sum in half": ("x[B, H] -> [H]", lambda x: x.sum(0), {**NUMPY, "dtypes": HALVES}),
        "a sigmoid that overflows": (_EACH, lambda x: np.exp(x) / (1 + np.exp(x)), NUMPY),
        "a one-pass variance": (_PER_ROW, _one_pass_variance, TORCH),
        "bins": (f"{_EACH}: int32", lambda x: (np.tanh(x) * 3000).astype(np.int32), NUMPY),
    }
    for name, (signature, function, options) in functions.items():
        yield Specimen(name, function, Op(signature, function), options)
    emulated = {**TORCH, "device": "emulated", "dtypes": "float32"}
    rising = Op(_EACH, lambda x: x.exp() / (1 + x.exp()))
    yield Specimen("a sigmoid that overflows, emulated", rising.reference, rising, emulated, cases=30)
    yield Specimen(
        "a sigmoid that overflows, 10% too small",
        lambda x: 0.9 * rising.reference(x),
        rising,
        emulated,
        False,
        30,
        also=("reference_breaks",),
    )
    halved = Op("x[B, H] -> [H]", lambda x: x.sum(0))
    yield Specimen(
        "a column sum in half, from the end", lambda x: x[::-1].sum(0), halved, {**NUMPY, "dtypes": HALVES}
    )
    yield Specimen(
        "a column sum in half, a row short",
        lambda x: x[1:].sum(0),
        halved,
        {**NUMPY, "dtypes": HALVES},
        False,
    )


def _last_of_equals(x: Array) -> Array:
    return x.shape[-1] - 1 - np.argsort(x[:, ::-1], kind="stable")


def _sum_of_chosen(x: Array, y: Array, order: Callable[[Array], Array]) -> Array:
    return np.take_along_axis(y, order(x)[:, :10], -1).astype(np.float32).sum(-1)


class _Gated(torch.autograd.Function):  # type: ignore[misc]
    """exp(a)·b, whose backward pass starts from its result."""

    @staticmethod
    def forward(context: Any, a: Array, b: Array) -> Array:
        y = (a.float().exp() * b).to(a.dtype)
        context.save_for_backward(a, y)
        return y

    @staticmethod
    def backward(context: Any, upstream: Array) -> tuple[Array, Array]:
        a, y = context.saved_tensors
        return upstream * y, (upstream * a.float().exp()).to(a.dtype)


def _one_tied_row(draw: Any) -> Array:
    """Rows of distinct keys, but for the first."""
    return np.argsort(draw.rng.uniform(draw.shape)) * (np.arange(draw.shape[0]) > 0)[:, None]


def _from_uniform(x: Array) -> Array:
    return -np.log(softmax(x) * x.shape[-1]).mean(-1)


def _from_uniform_in_base_2(x: Array) -> Array:
    level = np.logaddexp2.reduce(x * np.float32(np.log2(np.e)), -1) * np.float32(np.log(2))
    return level - x.mean(-1) - np.float32(np.log(x.shape[-1]))


def _cold_softmax(x: Array) -> Array:
    return np.exp(30 * x - np.logaddexp.reduce(30 * x.astype(np.float64), -1, keepdims=True).astype(x.dtype))


def _recurrence(x: Array, g: Array) -> Array:
    states = [x[:, 0]]
    for step in range(1, x.shape[1]):
        states.append(states[-1] * g[:, step].exp() + x[:, step])
    return torch.stack(states, 1)


def _closed_decay(x: Array, g: Array) -> Array:
    """The first gate's gradient is zero, and here a sum that cancels."""
    total = g.cumsum(1)
    return total.exp() * (x * (-total).exp()).cumsum(1)


def open_answers() -> Iterator[Specimen]:
    nans = {**NUMPY, "strategy": "mixed,nan_injected"}
    yield Specimen(
        "a sum that clamps its terms",
        lambda x: np.clip(x, -1e30, 1e30).sum(-1),
        "sum",
        {**nans, "dtypes": "float32"},
    )
    yield Specimen("a clamped root", lambda x: x.clamp(min=0).sqrt(), Op(_EACH, lambda x: x.sqrt()), TORCH)
    textbook = Op(_EACH, lambda x: torch.log(1 + torch.exp(20 * x)) / 20)
    yield Specimen("a stable softplus", lambda x: functional.softplus(x, 20), textbook, TORCH)
    short = {"H": range(1, 257)}
    ranks = Op(f"{_EACH}: int64", lambda x: np.argsort(x), dims=short)
    yield Specimen("a sort that puts the last of equals first", _last_of_equals, ranks, NUMPY, cases=20)
    chosen = Op(
        "x[B, H]: int32, y[B, H] -> [B]: float32",
        lambda x, y: _sum_of_chosen(x, y, np.argsort),
        dims={"B": range(2, 5), "H": range(16, 65)},
        domains={"x": _one_tied_row},
    )
    yield Specimen(
        "a sum over the ten least",
        lambda x, y: _sum_of_chosen(x, y, _last_of_equals),
        chosen,
        SINGLE,
        cases=4,
    )
    yield Specimen(
        "a sum over ten, too large where they tie",
        lambda x, y: _sum_of_chosen(x, y, np.argsort) + np.float32(0.1) * ~x.any(-1),
        chosen,
        SINGLE,
        False,
        4,
    )
    top = Op(_PER_ROW, lambda x: x.amax(-1), dims=short)
    yield Specimen("a maximum with one winner", lambda x: x.max(-1).values, top, GRAD, cases=30)
    divergence = Op(_PER_ROW, _from_uniform, dims={"B": range(64, 257), "H": [1, 2]})
    yield Specimen("a divergence from uniform", _from_uniform_in_base_2, divergence, SINGLE)
    cold = Op(_EACH, lambda x: softmax(30 * x), dims={"H": range(2, 65)})
    yield Specimen("a cold softmax by logsumexp", _cold_softmax, cold, SINGLE, cases=20)
    decay = Op(
        "x[B, T], g[B, T] -> [B, T]", _recurrence, dims={"T": range(2, 9)}, domains={"g": (-1.0, -0.1)}
    )
    yield Specimen("a decay in closed form", _closed_decay, decay, {**GRAD, "dtypes": "float32"}, cases=8)
    few = {**GRAD, "dims": {"H": "2..4"}}
    yield Specimen(
        "a layer norm over few elements", lambda x: functional.layer_norm(x, x.shape[-1:]), "layernorm", few
    )
    yield Specimen("zeros for a relu", lambda x: np.zeros_like(x), "relu", NUMPY, False)
    rng = np.random.default_rng(0)

    def dither(x: Array) -> Array:
        return x * (1 + 0.1 * rng.uniform(size=x.shape)).astype(x.dtype)

    yield Specimen("dither left out", lambda x: x.copy(), Op(_EACH, dither, dims=short), SINGLE, False, 10)
    yield Specimen(
        "dither, with atol", dither, Op(_EACH, dither, dims=short), {**SINGLE, "atol": 1e-3}, cases=10
    )


def ends_of_float16() -> Iterator[Specimen]:
    half = {"dtypes": "float16"}
    fourth = Op("x[B, H], w[B, H] -> [B, H]", lambda x, w: x.float() * x * w * (x > 0))
    yield Specimen(
        "a masked product that overflows",
        lambda x, w: (x.float() * x * w).half() * (x > 0),
        fourth,
        {**TORCH, **half},
    )
    yield Specimen(
        "a gradient from the saved result",
        lambda a, b: _Gated.apply(a, b),
        Op("a[B, H], b[B, H] -> [B, H]", lambda a, b: a.exp() * b),
        {**GRAD, **half, "dims": {"H": "1..256"}},
    )
    dot = Op("x[B, H], y[B, H] -> [B]", lambda x, y: (x.float() * y).sum(-1))
    yield Specimen("a sum of half products", lambda x, y: (x * y).sum(-1), dot, {**TORCH, **half})


def _told(**caveats: Any) -> Source:
    return lambda _, seen: (seen, Caveats(**caveats))


def _beside(emulated: Callable[[Array], Array], *, quantises: bool) -> Source:
    def source(inputs: Inputs, seen: Observation) -> tuple[Observation, Caveats]:
        def rerun(is_exact: bool, arrays: Sequence[Array]) -> list[Array]:
            x = arrays[0] if arrays else inputs["x"]
            return [emulated(x.astype(np.float64 if is_exact and not quantises else np.float32))]

        return seen, Caveats(emulation=Emulation([emulated(inputs["x"])], rerun, quantises))

    return source


def _packed(levels: Array) -> Array:
    codes = np.floor(np.clip(levels, -1e4, 1e4)).astype(np.int32) & 0xFF
    return codes[:, 0] << 8 | codes[:, 1]


def _every_other_row(_: Inputs, seen: Observation) -> tuple[Observation, Caveats]:
    skipped = np.zeros(seen.outputs[0].shape, bool)
    skipped[1::2] = True
    return replace(seen, outputs=[seen.outputs[0] * ~skipped], skipped=[skipped]), Caveats()


def _with_loss_scale(inputs: Inputs, seen: Observation) -> tuple[Observation, Caveats]:
    """The backward pass of x·sigmoid(x), step by step in float16, under a loss scale of 1,024."""
    x = torch.tensor(np.asarray(inputs["x"]), requires_grad=True)
    upstream = (torch.tensor(seen.upstream[0]).float() * 1024).clamp(-6e4, 6e4).half()
    (x * torch.sigmoid(x)).backward(upstream)
    return replace(seen, upstream=[upstream.numpy()], gradients={"x": x.grad.numpy()}), Caveats(is_live=True)


def _first_write_wins(x: Array, at: Array) -> Array:
    out = np.zeros_like(x)
    out[at[::-1]] = x[::-1]
    return out


def _last_write_wins(x: Array, at: Array) -> Array:
    out = x * 0
    out[at] = x
    return out


def other_sources() -> Iterator[Specimen]:
    """Rules that only live calls and samples reach, on a campaign's cases."""
    default_tf32: Source = lambda _, seen: (replace(seen, framework_precision="tf32"), Caveats())  # noqa: E731
    tensor_cores, hidden = (lambda a, b: _tf32(a) @ _tf32(b)), _told(on_gpu=True)
    yield Specimen("tf32 by default", tensor_cores, "matmul", SINGLE, cases=20, source=default_tf32)
    yield Specimen("tf32 in native code", tensor_cores, "matmul", SINGLE, cases=20, source=hidden)
    yield Specimen(
        "tf32 after a scale",
        lambda a, b: _tf32(a * 3) @ _tf32(b) / 3,
        "matmul",
        SINGLE,
        cases=20,
        source=hidden,
    )
    fused = _beside(lambda x: _one_pass_variance(x[:, ::-1].copy()), quantises=False)
    variance = Op(_PER_ROW, _one_pass_variance, dims={"B": range(64, 257)})
    yield Specimen("a one-pass variance in another order", _one_pass_variance, variance, SINGLE, source=fused)
    pack = Op("x[B, 2] -> [B]: int32", lambda x: _packed(x / 0.003), dims={"B": range(4096, 16385)})
    divided = _beside(lambda x: _packed(x / x.dtype.type(0.003)), quantises=True)
    yield Specimen(
        "packed codes by a reciprocal",
        lambda x: _packed(x * np.float32(1 / 0.003)),
        pack,
        SINGLE,
        source=divided,
    )
    yield Specimen("half of a grid", lambda x: np.tanh(x), "tanh", SINGLE, cases=20, source=_every_other_row)
    scaled = {**GRAD, "dtypes": "float16"}
    yield Specimen(
        "a high loss scale", lambda x: x * torch.sigmoid(x), "silu", scaled, cases=30, source=_with_loss_scale
    )
    gain = _told(unexplained=["gain"])
    yield Specimen("an unseen gain", lambda x: 2 * np.tanh(x), "tanh", SINGLE, cases=10, source=gain)
    scatter = Op(
        "x[N], at[N]: int64 -> [N]",
        _last_write_wins,
        domains={"at": lambda draw: draw.rng.integers(0, draw.shape[0] - 1, draw.shape)},
    )
    twice = _told(doubt=lambda: "it writes twice to one place")
    yield Specimen("a scatter in another order", _first_write_wins, scatter, SINGLE, cases=20, source=twice)
    above = Op("x[N] -> [M]", lambda x: x[x >= x.mean()])
    yield Specimen(
        "elements above the mean",
        lambda x: x[x >= x.cumsum()[-1] / len(x)],
        above,
        SINGLE,
        source=_told(is_inferred=True),
    )


def specimens() -> Iterator[Specimen]:
    for group in (precisions, as_written, open_answers, ends_of_float16, other_sources):
        yield from group()
