"""More Triton ops of Liger-Kernel and fla-core."""

import math

import torch
import torch.nn.functional as F

import gpuemu
from benchmarks.mutation.subjects import Subject, both_ways, liger, rowwise
from benchmarks.third_party_cases import imported
from gpuemu_core.ops import resolve_op


def cross_entropy(logits, target, ignore_index=-100, reduction="mean", label_smoothing=0.0):
    # It writes the gradient over the logits, and gives a wrong one if they are transposed.
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    return liger("cross_entropy")(logits.contiguous().clone(), target, **options)


def fused_add_rms_norm(x, residual, w, eps=1e-6):
    return liger("fused_add_rms_norm")(x, residual, w, eps, in_place=False)


def geglu(a, b):
    return liger("geglu")(a.clone(), b.clone())  # backward writes over both


def tvd(p, q, label):
    return liger("tvd")(p, q, label, reduction="sum", ignore_index=0)


def tvd_reference(p, q, label):
    return ((p - q).abs().sum(1) * (label != 0)).sum() / 2


def poly_norm(x, w, b):
    return liger("poly_norm")(x, w, b, in_place=False)


def poly_norm_reference(x, w, b):
    powers = (x**3, x**2, x)
    normalised = (each * (each.square().mean(-1, keepdim=True) + 1e-6).rsqrt() for each in powers)
    return sum(weight * each for weight, each in zip(w, normalised, strict=True)) + b


def relu_squared(x):
    return liger("relu_squared")(x)


def rope(q, k, cos, sin):
    return liger("rope")(q.clone(), k.clone(), cos, sin)  # it rotates in place


def jsd(log_q, log_p, label):
    return liger("jsd")(log_q, log_p, label, ignore_index=0)


def jsd_reference(log_q, log_p, label):
    log_m = torch.logaddexp(log_p, log_q) - math.log(2)
    rows = sum((each.exp() * (each - log_m)).sum(1) for each in (log_p, log_q)) / 2
    return (rows * (label != 0)).sum() / (label != 0).sum().clamp(min=1)


def mean_pooling(x):
    return imported("fla.ops.utils.pooling:mean_pooling")(x, 16)


def mean_pooling_reference(x):
    padding = -x.shape[1] % 16
    counts = F.pad(x.new_ones(x.shape[1]), (0, padding)).view(-1, 16).sum(1)
    return F.pad(x, (0, 0, 0, 0, 0, padding)).unflatten(1, (-1, 16)).sum(2) / counts[:, None, None]


SUBJECTS = (
    Subject(
        "liger.cross_entropy",
        cross_entropy,
        resolve_op("cross_entropy"),
        "liger_kernel.ops.cross_entropy",
        (),
        ("liger_cross_entropy_kernel",),
        {"N": 32, "V": 4096},
        {"N": 7, "V": 5003},
    ),
    rowwise(
        "liger.fused_add_rms_norm",
        fused_add_rms_norm,
        resolve_op("fused_add_rmsnorm"),
        "liger_kernel.ops.fused_add_rms_norm",
        (),
        both_ways("_fused_add_rms_norm_{}_kernel"),
    ),
    rowwise(
        "liger.geglu",
        geglu,
        gpuemu.Op("a[..., H], b[..., H] -> [..., H]", lambda a, b: F.gelu(a, approximate="tanh") * b),
        "liger_kernel.ops.geglu",
        ("_geglu_tanh_forward_kernel",),
        ("_geglu_tanh_backward_kernel",),
    ),
    Subject(
        "liger.tvd",
        tvd,
        gpuemu.Op(
            "p[B, V], q[B, V], label[B]: int64 -> []: float32",
            tvd_reference,
            domains={"p": "probabilities", "q": "probabilities", "label": (0, 3)},
            no_grad=["q"],
            dtypes=["float32"],  # It sums in the input's dtype: see docs/mutation.md.
        ),
        "liger_kernel.ops.tvd",
        (),
        ("_tv_distance_kernel",),
        {"B": 32, "V": 4096},
        {"B": 7, "V": 5003},
    ),
    Subject(
        "liger.jsd",
        jsd,
        gpuemu.Op(
            "log_q[B, V], log_p[B, V], label[B]: int64 -> []",
            jsd_reference,
            domains={"log_q": (None, 0), "log_p": (None, 0), "label": (0, 3)},
            no_grad=["log_p"],
        ),
        "liger_kernel.ops.jsd",
        (),
        ("_jsd_kernel",),
        {"B": 32, "V": 4096},
        {"B": 7, "V": 5003},
    ),
    rowwise(
        "liger.poly_norm",
        poly_norm,
        gpuemu.Op("x[..., H], w[3], b[] -> [..., H]", poly_norm_reference),
        "liger_kernel.ops.poly_norm",
        (),
        both_ways("_poly_norm_{}_kernel"),
    ),
    rowwise(
        "liger.relu_squared",
        relu_squared,
        gpuemu.Op("x[..., H] -> [..., H]", lambda x: x.relu().square()),
        "liger_kernel.ops.relu_squared",
        ("_relu_squared_forward_kernel",),
        ("_relu_squared_backward_kernel",),
    ),
    Subject(
        "liger.rope",
        rope,
        resolve_op("rope_qk"),
        "liger_kernel.ops.rope",
        ("_triton_rope",),
        (),
        {"B": 2, "C": 1, "Hq": 8, "Hkv": 2, "S": 64, "D": 64},
        {"B": 3, "C": 1, "Hq": 6, "Hkv": 3, "S": 37, "D": 40},
    ),
    Subject(
        "fla.mean_pooling",
        mean_pooling,
        gpuemu.Op(
            "x[B, T, H, D] -> [B, cdiv(T, 16), H, D]", mean_pooling_reference, constraints=["B * H <= 65535"]
        ),
        "fla.ops.utils.pooling",
        ("mean_pooling_fwd_kernel",),
        ("mean_pooling_bwd_kernel",),
        {"B": 2, "T": 128, "H": 4, "D": 64},
        {"B": 3, "T": 75, "H": 3, "D": 50},
    ),
)
