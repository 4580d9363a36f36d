"""Every kernel of the corpus. Reading this list imports no framework."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gpuemu_core.model.op import Op
from gpuemu_core.ops import resolve_op

# The fault kinds of the published study (Sarkar, gpuemu preprints, 2026), then our own.
KINDS = ("published", "subtle", "other")
_OWN_OPS = (
    "softplus",
    "variance",
    "argmax",
    "cross_entropy",
    "rotary",
    "conv1d",
    "long_conv",
    "embedding",
    "quantise",
)
_LANGUAGES = {"in_torch": "torch", "in_jax": "jax", "in_tensorflow": "tf", "in_cuda": "cuda"}


@dataclass(frozen=True)
class Entry:
    module: str
    function: str
    variant: str
    grad: bool
    fault: str | None = None  # one of KINDS; None for a control
    twin_variant: str | None = None  # the control that a fault was seeded in

    @property
    def language(self) -> str:
        return _LANGUAGES.get(self.module, "triton")

    @property
    def family(self) -> str:
        return "sum" if self.function.endswith("_sum") else self.function

    @property
    def name(self) -> str:
        return f"{self.language}_{self.function}{'_backward' * self.grad}_{self.variant}"

    @property
    def framework(self) -> str:
        return self.language if self.language in ("jax", "tf") else "torch"

    @property
    def twin(self) -> Entry | None:
        return Entry(self.module, self.function, self.twin_variant, self.grad) if self.twin_variant else None

    def kernel(self) -> Callable[..., Any]:
        module = importlib.import_module(f"{__package__}.kernels.{self.module}")
        return functools.partial(getattr(module, self.function), variant=self.variant)

    def options(self, device: str) -> dict[str, Any]:
        """What a campaign has to be told. JAX and TensorFlow choose their own device."""
        device = device if self.framework == "torch" else "auto"
        return {"framework": self.framework, "device": device, "grad": self.grad}

    def op(self) -> Op:
        if self.family in _OWN_OPS:
            return getattr(importlib.import_module(f"{__package__}.ops"), self.family)
        return resolve_op(self.family)


def _forms(
    module: str, functions: str, controls: str = "plain", *, grad: bool = False, **faults: str
) -> Iterator[Entry]:
    """Faults are seeded in the first control."""
    for function in functions.split():
        yield from (Entry(module, function, variant, grad) for variant in controls.split())
        for kind, variants in faults.items():
            yield from (Entry(module, function, v, grad, kind, controls.split()[0]) for v in variants.split())


ENTRIES = (
    *_forms("elementwise", "gelu", published="no_half", subtle="tanh_for_erf"),
    *_forms("elementwise", "gelu_tanh", "plain hardware_tanh", subtle="cubic_typo"),
    *_forms(
        "elementwise",
        "silu",
        "plain fast_exp",
        published="wrong_factor",
        subtle="truncating_cast slightly_high",
    ),
    *_forms("elementwise", "relu", other="floor_grid unmasked_store"),
    *_forms("elementwise", "leaky_relu", published="wrong_slope"),
    *_forms("elementwise", "elu", other="misplaced_alpha"),
    *_forms("elementwise", "sigmoid", other="overflow"),
    *_forms("elementwise", "tanh", subtle="short_series"),
    *_forms("elementwise", "softplus", other="no_threshold"),
    *_forms("elementwise", "swiglu", "plain rounded_gate", grad=True, other="product_rule"),
    *_forms("softmaxes", "softmax", published="tail_mask", other="no_max"),
    *_forms("softmaxes", "softmax", "online", published="no_rescale", other="masked_start"),
    *_forms("softmaxes", "softmax", grad=True, other="last_block_only strided_upstream"),
    *_forms("softmaxes", "log_softmax", published="tail_mask"),
    *_forms("softmaxes", "logsumexp", other="short_loop"),
    *_forms("softmaxes", "cross_entropy", subtle="guarded_log"),
    *_forms(
        "norms",
        "layernorm",
        "plain welford",
        subtle="n_minus_1 one_pass eps_outside",
        other="padded_variance",
    ),
    *_forms("norms", "layernorm", grad=True, subtle="half_atomics", other="no_mean_term"),
    *_forms(
        "norms",
        "rmsnorm",
        "plain rounded_before_weight",
        published="no_root",
        subtle="eps_outside half_accumulator half_squares",
    ),
    *_forms("norms", "l2norm", published="no_root"),
    *_forms("norms", "variance", "plain welford", subtle="biased one_pass"),
    *_forms(
        "reductions",
        "row_sum",
        published="overwrite",
        subtle="half_accumulator",
        other="unit_stride int32_offset",
    ),
    *_forms("reductions", "split_sum", other="race not_zeroed"),
    *_forms("reductions", "serial_sum"),
    *_forms("reductions", "cumsum", published="overwrite", subtle="half_carry"),
    *_forms("reductions", "argmax", other="last_tie"),
    *_forms(
        "products",
        "matmul",
        "plain tf32 split_k",
        published="overwrite",
        subtle="half_accumulator bfloat16_operands",
        other="dropped_tail",
    ),
    *_forms(
        "products",
        "attention",
        "plain scaled_query",
        published="no_scale no_rescale tail_mask",
        subtle="half_accumulator",
    ),
    *_forms("products", "attention", grad=True, other="unscaled_dk"),
    *_forms("products", "causal_attention", other="sees_next"),
    *_forms("layers", "rotary", subtle="half_angle", other="backwards"),
    *_forms("layers", "conv1d", other="no_halo"),
    *_forms("layers", "embedding", other="skips_zero"),
    *_forms("layers", "quantise", subtle="truncating_cast", other="no_clamp"),
    *_forms("in_torch", "row_sum cumsum variance logsumexp", "own"),
    *_forms("in_torch", "gelu silu relu tanh sigmoid softmax log_softmax cross_entropy", "own", grad=True),
    *_forms("in_torch", "layernorm rmsnorm matmul attention", "own", grad=True),
    *_forms("in_torch", "gelu_tanh softmax layernorm attention", "composite"),
    *_forms("in_torch", "swiglu rmsnorm", "composite", grad=True),
    *_forms("in_torch", "softmax", "by_logsumexp"),
    *_forms("in_torch", "silu", "by_tanh"),
    *_forms("in_torch", "row_sum matmul", "float32_result"),
    *_forms("in_torch", "long_conv", "by_fft"),
    *_forms("in_jax", "gelu", "own", subtle="tanh_for_erf"),
    *_forms("in_jax", "attention", "own", published="no_scale"),
    *_forms("in_jax", "logsumexp matmul", "own"),
    *_forms("in_jax", "softmax", "own", grad=True),
    *_forms("in_jax", "rmsnorm", published="no_root"),
    *_forms("in_tensorflow", "silu", "own", published="wrong_factor"),
    *_forms("in_tensorflow", "layernorm", subtle="eps_outside"),
    *_forms("in_cuda", "softmax", published="tail_mask"),
    *_forms("in_cuda", "rmsnorm", published="no_root"),
    *_forms("in_cuda", "row_sum", subtle="half_accumulator"),
)
BY_NAME = {entry.name: entry for entry in ENTRIES}
