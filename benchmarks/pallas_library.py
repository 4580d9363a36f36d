"""Campaigns on the Pallas kernels that JAX ships, as they are and with a fault planted in their source.

python benchmarks/pallas_library.py [NAME...]
"""

from __future__ import annotations

import importlib
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

import gpuemu

CASES = 4


@dataclass(frozen=True)
class Kernel:
    module: str  # under jax.experimental.pallas.ops
    call: Callable[..., Any]  # takes the module, then the op's arguments
    signature: str
    reference: Callable[..., Any]
    faults: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # text to find, and to put there
    grad: bool = False
    precision: str | None = None


def attention(q: Any, k: Any, v: Any, lengths: Any = None, *, causal: bool = False) -> Any:
    """Heads come before positions."""
    scores, keys = q @ k.mT, jnp.arange(k.shape[-2])
    if causal:
        scores = jnp.where(keys <= jnp.arange(q.shape[-2])[:, None], scores, -jnp.inf)
    if lengths is not None:
        scores = jnp.where(keys < lengths[:, None, None, None], scores, -jnp.inf)
    return jax.nn.softmax(scores) @ v


def causal(q: Any, k: Any, v: Any) -> Any:
    return attention(q, k, v, causal=True)


def layer_norm(x: Any, w: Any, b: Any) -> Any:
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * w + b


def mha(module: Any, *qkv: Any) -> Any:
    sizes = module.BlockSizes(*[16] * 6)
    return module.mha(*(x.swapaxes(1, 2) for x in qkv), None, causal=True, block_sizes=sizes).swapaxes(1, 2)


def splash(module: Any, q: Any, k: Any, v: Any) -> Any:
    mask = module.mask_lib.MultiHeadMask([module.mask_lib.CausalMask((256, 256))] * len(q))
    with jax.ensure_compile_time_eval():
        kernel = module.make_splash_mha_single_device(mask, block_sizes=module.BlockSizes.get_default())
    return kernel(q, k, v)


GROUPS, LENGTHS = (100, 0, 156), (40, 7, 64, 17)


def grouped(x: Any, w: Any) -> Any:
    return jnp.concatenate([part @ each for part, each in zip(jnp.split(x, [100, 100]), w, strict=True)])


def paged(module: Any, q: Any, k: Any, v: Any) -> Any:
    pages = [x.swapaxes(0, 1).reshape(2, 16, 16, 128) for x in (k, v)]
    table, lengths = jnp.arange(16).reshape(4, 4), jnp.array(LENGTHS)
    options = {"pages_per_compute_block": 2, "megacore_mode": "kv_head"}
    return module.paged_attention(q.reshape(4, 16, 128), *pages, lengths, table, **options).reshape(q.shape)


def ragged_paged(module: Any, q: Any, k: Any, v: Any) -> Any:
    pages = jnp.stack([k, v], 3).transpose(0, 2, 1, 3, 4).reshape(16, 16, 4, 128)
    tables = jnp.array(LENGTHS), jnp.arange(16).reshape(4, 4), jnp.arange(5), jnp.array([4])
    options = {"num_kv_pages_per_block": 2, "num_queries_per_block": 2}
    return module.ragged_paged_attention(q.reshape(4, 16, 128), pages, *tables, **options).reshape(q.shape)


DECODING = "q[4, 2, 8, 128], k[4, 2, 64, 128], v[4, 2, 64, 128] -> [4, 2, 8, 128]"
KERNELS = {
    "gpu softmax": Kernel(
        "gpu.softmax",
        lambda m, x: m.softmax(x),
        "x[5, 100] -> [5, 100]",
        jax.nn.softmax,
        {"result stored over the input": ("probs_ref.at[pl.ds", "input_ref.at[pl.ds")},
    ),
    "gpu layer norm": Kernel(
        "gpu.layer_norm",
        lambda m, x, w, b: m.layer_norm(x, w, b),
        "x[2, 3, 200], w[200], b[200] -> [2, 3, 200]",
        layer_norm,
        {
            "all programs on one slice of dw": (
                "plgpu.store(dw_ref.at[col_idx]",
                "plgpu.store(dw_ref.at[col_idx % 128]",
            )
        },
        grad=True,
    ),
    "gpu rms norm": Kernel(
        "gpu.rms_norm",
        lambda m, x, w, b: m.rms_norm(x, w, b),
        "x[2, 3, 200], w[200], b[200] -> [2, 3, 200]",
        lambda x, w, b: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w + b,
        grad=True,
    ),
    "gpu attention": Kernel(
        "gpu.attention",
        mha,
        "q[1, 2, 32, 16], k[1, 2, 32, 16], v[1, 2, 32, 16] -> [1, 2, 32, 16]",
        causal,
        {"heads share a block of dq": ("(i, k, j, 0),  # dq", "(i, k, 0, 0),")},
        grad=True,
    ),
    "gpu decoding": Kernel(
        "gpu.decode_attention",
        lambda m, q, k, v: m.mqa(q, k, v, sm_scale=1.0, block_k=16, k_splits=2),
        "q[2, 20, 16], k[2, 64, 16], v[2, 64, 16] -> [2, 20, 16]",
        attention,
    ),
    "tpu matmul": Kernel(
        "tpu.matmul",
        lambda m, x, y: m.matmul(x, y, block_shape=(8, 128), block_k=128),
        "x[16, 256], y[256, 256] -> [16, 256]",
        jnp.matmul,
        {
            "the sum's axis is parallel": ('"parallel", "arbitrary")', '"parallel", "parallel")'),
            "one reset for all columns": (
                "pl.program_id(2) == 0",
                "pl.program_id(2) + pl.program_id(1) == 0",
            ),
        },
    ),
    "tpu flash attention": Kernel(
        "tpu.flash_attention",
        lambda m, q, k, v: m.flash_attention(q, k, v, causal=True),
        "q[1, 1, 256, 128], k[1, 1, 256, 128], v[1, 1, 256, 128] -> [1, 1, 256, 128]",
        causal,
        {"the keys' axis is parallel": ('"arbitrary",', '"parallel",')},
        grad=True,
    ),
    "tpu splash attention": Kernel(
        "tpu.splash_attention.splash_attention_kernel",
        splash,
        "q[2, 256, 128], k[2, 256, 128], v[2, 256, 128] -> [2, 256, 128]",
        causal,
        {
            "every axis of the backward pass is parallel": (
                '("arbitrary", "arbitrary", "arbitrary")',
                '("parallel",) * 3',
            )
        },
        grad=True,
    ),
    "tpu grouped matmul": Kernel(
        "tpu.megablox.gmm",
        lambda m, x, w: m.gmm(x, w, jnp.array(GROUPS)),
        "x[256, 200], w[3, 200, 256] -> [256, 256]",
        grouped,
        {
            "groups are parallel": (
                '("parallel", "arbitrary", "arbitrary")',
                '("parallel", "parallel", "arbitrary")',
            )
        },
    ),
    "tpu paged attention": Kernel(
        "tpu.paged_attention.paged_attention_kernel",
        paged,
        DECODING,
        lambda q, k, v: attention(q, k, v, jnp.array(LENGTHS)),
        {
            "no wait": ("async_copy.wait()", "pass"),
            "the batch is parallel": (
                '("parallel", "arbitrary", "arbitrary")',
                '("parallel", "parallel", "arbitrary")',
            ),
        },
        precision="bfloat16",  # It rounds keys and values to that, whatever they were.
    ),
    "tpu ragged paged attention": Kernel(
        "tpu.ragged_paged_attention.kernel",
        ragged_paged,
        DECODING,
        lambda q, k, v: attention(q, k, v, jnp.array(LENGTHS)),
        {"no wait": ("async_copy.wait()", "pass")},
    ),
}


def campaign(kernel: Kernel, fault: str | None = None) -> gpuemu.Result:
    module = importlib.import_module(f"jax.experimental.pallas.ops.{kernel.module}")
    if fault is not None:
        source, (old, new) = inspect.getsource(module), kernel.faults[fault]
        if old not in source:
            raise LookupError(f"{kernel.module} no longer has {old!r}")
        file, module = inspect.getfile(module), types.ModuleType(f"planted_in_{kernel.module}")
        sys.modules[module.__name__] = module
        exec(compile(source.replace(old, new), file, "exec"), vars(module))
    op = gpuemu.Op(kernel.signature, kernel.reference, dtypes=["float32"], precision=kernel.precision)
    call = jax.jit(lambda *arguments: kernel.call(module, *arguments))
    return gpuemu.fuzz(call, op, iterations=CASES, seed=0, grad=kernel.grad, device="cpu")


def main() -> None:
    print(f"JAX {jax.__version__}, {CASES} cases each")
    for name in sys.argv[1:] or KERNELS:
        for fault in (None, *KERNELS[name].faults):
            result = campaign(KERNELS[name], fault)
            kinds = ", ".join(sorted({str(failure.kind) for failure in result.failures}))
            print(f"{name:28}{fault or 'as shipped':46}{kinds or ('passes' if result.ok else 'not judged')}")
            if fault is None and (result.warnings or not result.ok):
                print(result)


if __name__ == "__main__":
    main()
