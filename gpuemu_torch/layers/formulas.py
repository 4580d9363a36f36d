"""Built-in references for the common families of transformers, for when their own file cannot be trusted.

Classes of one name differ from family to family, so each formula lists those that are known to follow it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from gpuemu_core.sdk.kernels import Function


def _unit_rms(x: Any, eps: float) -> Any:
    wide = x.float()
    return wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()


def rms_norm(self: Any, hidden_states: Any) -> Any:
    return self.weight * _unit_rms(hidden_states, self.variance_epsilon).to(hidden_states.dtype)


def offset_rms_norm(self: Any, x: Any) -> Any:
    return (_unit_rms(x, self.eps) * (1 + self.weight.float())).to(x.dtype)


def gated_mlp(self: Any, x: Any) -> Any:
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def joint_gated_mlp(self: Any, hidden_states: Any) -> Any:
    gate, up = self.gate_up_proj(hidden_states).chunk(2, -1)
    return self.down_proj(self.activation_fn(gate) * up)


def gpt2_mlp(self: Any, hidden_states: Any) -> Any:
    return self.dropout(self.c_proj(self.act(self.c_fc(hidden_states))))


def silu(self: Any, input: Any) -> Any:
    return input * input.sigmoid()


def gelu(self: Any, input: Any) -> Any:
    return input / 2 * (1 + torch.erf(input / math.sqrt(2)))


def gelu_tanh(self: Any, input: Any) -> Any:
    return input / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)))


def rotary_angles(self: Any, x: Any, position_ids: Any) -> Any:
    if "dynamic" in self.rope_type or self.rope_type == "longrope":
        raise NotImplementedError("its frequencies follow the length")
    angles = (position_ids.unsqueeze(-1).float() * self.inv_freq.float()).tile(2)
    return tuple((each * self.attention_scaling).to(x.dtype) for each in (angles.cos(), angles.sin()))


def rotate(q: Any, k: Any, cos: Any, sin: Any, unsqueeze_dim: int = 1) -> Any:
    """Pairs lie half the rotated width apart. Elements beyond that width stay."""
    cos, sin, width = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim), cos.shape[-1]

    def turned(x: Any) -> Any:
        low, high = x[..., :width].chunk(2, -1)
        moved = x[..., :width] * cos + torch.cat([-high, low], -1) * sin
        return torch.cat([moved.to(x.dtype), x[..., width:]], -1)

    return turned(q), turned(k)


def attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Any = None,
    **_: Any,
) -> Any:
    """As transformers' attention functions are called, with a mask that is added to the scores."""
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = query @ key.transpose(2, 3) * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    for term in (position_bias, attention_mask):
        scores = scores if term is None else scores + term
    return (scores.float().softmax(-1).to(value.dtype) @ value).transpose(1, 2), None


def attention_block(
    self: Any,
    hidden_states: Any,
    position_embeddings: Any = None,
    attention_mask: Any = None,
    cache: Any = None,
    **kwargs: Any,
) -> Any:
    cache = kwargs.pop("past_key_values", None) if cache is None else cache
    projections = (self.q_proj, self.k_proj, self.v_proj)
    q, k, v = (each(hidden_states).unflatten(-1, (-1, self.head_dim)) for each in projections)
    if hasattr(self, "q_norm"):
        q, k = self.q_norm(q), self.k_norm(k)
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    if getattr(self, "use_rope", True):
        q, k = rotate(q, k, *position_embeddings)
    if cache is not None:
        k, v = cache.update(k, v, self.layer_idx)
    kwargs |= {
        "dropout": self.attention_dropout * self.training,
        "sliding_window": getattr(self, "sliding_window", getattr(self.config, "sliding_window", None)),
    }
    mixed, _ = self.gpuemu_attend(self, q, k, v, attention_mask, scaling=self.head_dim**-0.5, **kwargs)
    return self.o_proj(mixed.flatten(2)), None


_LLAMAS = ("Llama", "Mistral", "Ministral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "SmolLM3")
_COUSINS = (*_LLAMAS, "Granite", "Olmo2")
_DENSE = tuple(family for family in _COUSINS if family != "Mixtral")
_GEMMAS = ("Gemma", "Gemma2", "Gemma3")


def _each(families: tuple[str, ...], suffix: str, formula: Function) -> dict[str, Function]:
    return {family + suffix: formula for family in families}


# By class, or by an attention class and the function that it calls.
FORMULAS: Mapping[str, Function] = {
    **_each((*_COUSINS, "Phi3"), "RMSNorm", rms_norm),
    **_each(_GEMMAS, "RMSNorm", offset_rms_norm),
    **_each((*_DENSE, *_GEMMAS), "MLP", gated_mlp),
    **_each((*_COUSINS, "Gemma", "Gemma2", "Phi3"), "RotaryEmbedding", rotary_angles),
    **_each((*_LLAMAS, "Gemma"), "Attention", attention_block),
    **_each((*_COUSINS, *_GEMMAS, "Phi3"), "Attention.apply_rotary_pos_emb", rotate),
    **_each((*_COUSINS, *_GEMMAS, "Phi3", "GPT2"), "Attention.eager_attention_forward", attention),
    "Phi3MLP": joint_gated_mlp,
    "GPT2MLP": gpt2_mlp,
    "SiLUActivation": silu,
    "GELUActivation": gelu,
    "GELUTanh": gelu_tanh,
    "NewGELUActivation": gelu_tanh,
}
