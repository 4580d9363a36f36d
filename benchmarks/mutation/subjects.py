"""The Triton ops that gpuemu was tuned on: the public wrapper of each, its schema, and the kernels behind it."""

import ast
import contextlib
import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

import gpuemu
from benchmarks.mutation.mutants import NotRun, first_line, installed, is_compiled_out, mutants_of
from benchmarks.third_party_cases import imported
from gpuemu_core.model.domains import Between
from gpuemu_core.ops import resolve_op


@dataclass(frozen=True)
class Subject:
    name: str
    wrapper: Callable
    op: gpuemu.Op
    module: str
    # Kernels that only the result depends on, and those that compute or save something for the gradients.
    forward: tuple[str, ...]
    backward: tuple[str, ...]
    # The sizes for a one-shape test: as in a model, and with no power of two.
    typical: Mapping[str, object]
    ragged: Mapping[str, object]

    language = "Triton"

    @property
    def kernels(self):
        return self.forward + self.backward

    def jit_function(self, kernel):
        with gpuemu.emulate():
            found = getattr(importlib.import_module(self.module), kernel)
        while not hasattr(found, "src"):  # autotuners and heuristics wrap it
            found = found.fn
        return found

    def source(self, kernel):
        return self.jit_function(kernel).src

    def place(self, kernel):
        """The file and the line at which its source begins."""
        function = self.jit_function(kernel)
        return function.fn.__code__.co_filename, first_line(function)

    def statements(self, kernel):
        """How many its body has, without a docstring."""
        function = ast.parse(self.source(kernel)).body[0]
        count = sum(isinstance(node, ast.stmt) for each in function.body for node in ast.walk(each))
        return count - (ast.get_docstring(function) is not None)

    def mutants(self):
        for kernel in self.kernels:
            yield from mutants_of(self.name, kernel, self.jit_function(kernel))

    @contextlib.contextmanager
    def holding(self, mutant):
        """The unmutated campaign comes first: it shows which versions of the kernel the wrapper launches."""
        function = self.jit_function(mutant.kernel)
        if is_compiled_out(mutant, function):
            raise NotRun("not reached")
        with installed(function, mutant.source):
            yield


def liger(name):
    return imported(f"liger_kernel.transformers.functional:liger_{name}")


def softmax(x):
    return liger("softmax")(x)


def rms_norm(x, w, eps=1e-6):
    return liger("rms_norm")(x, w, eps, in_place=False)  # by default, backward overwrites its argument


def layer_norm(x, w, b, eps=1e-5):
    return liger("layer_norm")(x, w, b, eps)


def group_norm(x, w, b, G):
    return liger("group_norm")(x, w, b, x.shape[1], G, 1e-5)


def group_norm_reference(x, w, b, G):
    groups = x.reshape(len(x), G, -1)
    centred = groups - groups.mean(-1, keepdim=True)
    normalised = centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    return normalised.reshape(x.shape) * w[:, None] + b[:, None]


def centred_values(draw):
    """Liger's group norm takes the variance in one pass, which loses it beside a large mean."""
    family = "gaussian" if draw.family in ("large_mean", "constant") else draw.family
    return Between().draw(replace(draw, family=family))


def sparsemax(x):
    return liger("sparsemax")(x)


def sparsemax_reference(x):
    ordered = x.sort(-1, descending=True).values
    thresholds = (ordered.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1)
    return (x - thresholds.amax(-1, keepdim=True)).relu()


def kl_div(log_q, p):
    return liger("kl_div")(log_q, p, reduction="batchmean")


def kl_div_reference(log_q, p):
    return (p * (p.clamp(min=1e-10).log() - log_q)).sum() / len(p)


def neighborhood_attention(q, k, v, window, dilation):
    return liger("fused_neighborhood_attention")(q, k, v, window, dilation)


def neighborhood_reference(q, k, v, window, dilation):
    at = torch.arange(q.shape[2])
    distance = (at[:, None] - at).abs()
    near = (distance <= window // 2 * dilation) & (distance % dilation == 0)
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return scores.masked_fill(~near, -torch.inf).softmax(-1) @ v


def l2norm(x):
    return imported("fla.modules.norm.l2norm:l2norm")(x)


def hgrn(x, g, h0):
    return imported("fla.ops:fused_recurrent_hgrn")(x, g, h0, output_final_state=True)


def hgrn_reference(x, g, h0):
    """h[t] = exp(g[t])·h[t − 1] + x[t], by doubling, so that a long sequence takes few steps."""
    states = torch.cat([h0[:, None], x], 1)
    decay = torch.cat([torch.zeros_like(h0[:, None]), g.exp()], 1)
    step = 1
    while step < states.shape[1]:
        states = torch.cat([states[:, :step], states[:, step:] + decay[:, step:] * states[:, :-step]], 1)
        decay = torch.cat([decay[:, :step], decay[:, step:] * decay[:, :-step]], 1)
        step *= 2
    return states[:, 1:], states[:, -1]


def matmul(a, b):
    return imported("fla.ops.utils.matmul:matmul")(a, b)


def logsumexp(x):
    return imported("fla.ops.utils.logsumexp:logsumexp_fwd")(x, dtype=x.dtype)


def both_ways(stem, forward="forward", backward="backward"):
    return stem.format(forward), stem.format(backward)


rowwise = functools.partial(Subject, typical={"...": [256], "H": 512}, ragged={"...": [141], "H": 200})

SUBJECTS = {
    subject.name: subject
    for subject in (
        rowwise(
            "liger.softmax",
            softmax,
            resolve_op("softmax"),
            "liger_kernel.ops.softmax",
            ("_softmax_single_block_forward_kernel", "_softmax_multi_block_forward_kernel"),
            ("_softmax_single_block_backward_kernel", "_softmax_multi_block_backward_kernel"),
        ),
        rowwise(
            "liger.rms_norm",
            rms_norm,
            resolve_op("rmsnorm"),
            "liger_kernel.ops.rms_norm",
            (),
            both_ways("_rms_norm_{}_kernel") + both_ways("_block_rms_norm_{}_kernel"),
        ),
        rowwise(
            "liger.layer_norm",
            layer_norm,
            resolve_op("layernorm"),
            "liger_kernel.ops.layer_norm",
            (),
            both_ways("_layer_norm_{}_kernel"),
        ),
        Subject(
            "liger.group_norm",
            group_norm,
            gpuemu.Op(
                "x[B, C, L], w[C], b[C], G: int -> [B, C, L]",
                group_norm_reference,
                dims={"G": [1, 2, 3, 4]},
                # These three keep clear of the defects that docs/mutation.md lists.
                dtypes=["float32"],
                domains={"x": centred_values},
                constraints=["C % G == 0", "C * L >= 4 * G"],
            ),
            "liger_kernel.ops.group_norm",
            (),
            both_ways("_group_norm_{}_kernel"),
            {"B": 4, "C": 32, "L": 256, "G": 4},
            {"B": 3, "C": 6, "L": 50, "G": 3},
        ),
        rowwise(
            "liger.sparsemax",
            sparsemax,
            gpuemu.Op("x[..., H] -> [..., H]", sparsemax_reference),
            "liger_kernel.ops.sparsemax",
            ("_sparsemax_forward_kernel",),
            ("_sparsemax_backward_kernel",),
        ),
        Subject(
            "liger.kl_div",
            kl_div,
            gpuemu.Op(
                "log_q[B, V], p[B, V] -> []: float32",
                kl_div_reference,
                domains={"log_q": (None, 0), "p": "probabilities"},
                no_grad=["p"],
            ),
            "liger_kernel.ops.kl_div",
            ("_kldiv_kernel_forward",),
            ("_kldiv_kernel_backward_scaled",),
            {"B": 32, "V": 4096},
            {"B": 7, "V": 5003},
        ),
        Subject(
            "liger.neighborhood_attention",
            neighborhood_attention,
            gpuemu.Op(
                "q[B, H, N, D], k[B, H, N, D], v[B, H, N, D], window: int, dilation: int -> [B, H, N, D]",
                neighborhood_reference,
                # Its kernels are compiled again for every size, so the sizes are few.
                dims={"B": 2, "H": 3, "N": [16, 37, 64, 100], "D": [40, 64]},
                domains={"window": 7, "dilation": [1, 2]},
            ),
            "liger_kernel.ops.fused_neighborhood_attention",
            (
                "_neighborhood_mask_kernel",
                "_fused_neighborhood_attention_qk_kernel",
                "_fused_neighborhood_attention_av_kernel",
            ),
            (),
            {"B": 2, "H": 3, "N": 64, "D": 64},
            {"B": 2, "H": 3, "N": 100, "D": 40},
        ),
        rowwise(
            "fla.l2norm",
            l2norm,
            resolve_op("l2norm(eps=1e-6, eps_mode='inside')"),
            "fla.modules.norm.l2norm",
            (),
            both_ways("l2norm_{}_kernel", "fwd", "bwd") + both_ways("l2norm_{}_kernel_row", "fwd", "bwd"),
        ),
        Subject(
            "fla.hgrn",
            hgrn,
            gpuemu.Op(
                "x[B, T, D], g[B, T, D], h0[B, D] -> o[B, T, D], ht[B, D]",
                hgrn_reference,
                domains={"g": (None, 0)},
            ),
            "fla.ops.hgrn.fused_recurrent",
            ("fused_recurrent_hgrn_fwd_kernel",),
            ("fused_recurrent_hgrn_bwd_kernel",),
            {"B": 2, "T": 128, "D": 128},
            {"B": 3, "T": 63, "D": 100},
        ),
        Subject(
            "fla.matmul",
            matmul,
            gpuemu.Op("a[B, M, K], b[K, N] -> [B, M, N]", torch.matmul),
            "fla.ops.utils.matmul",
            ("matmul_kernel",),
            (),
            {"B": 2, "M": 256, "K": 256, "N": 256},
            {"B": 2, "M": 141, "K": 200, "N": 75},
        ),
        rowwise(
            "fla.logsumexp",
            logsumexp,
            resolve_op("logsumexp"),
            "fla.ops.utils.logsumexp",
            ("logsumexp_fwd_kernel",),
            (),
        ),
    )
}
