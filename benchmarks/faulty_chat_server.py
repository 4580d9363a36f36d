"""The example chat server, with three faults: two in compiled code, and one in a layer's source."""

import torch

from benchmarks.planted import planting
from examples.chat_server import app, model

__all__ = ["app"]

_passes = planting({"layers.17.mlp": "scaled", "layers.25.self_attn": "column"})
model.forward = torch.compile(
    type(model).forward.__get__(model), dynamic=True, options={"post_grad_custom_post_pass": _passes}
)


def tailless_norm(x, norm=model.model.layers[6].post_attention_layernorm):
    """It leaves the last tile out of the mean."""
    wide = x.float()
    return norm.weight * (wide * torch.rsqrt(wide[..., :512].square().mean(-1, keepdim=True) + 1e-5)).to(
        x.dtype
    )


model.model.layers[6].post_attention_layernorm.forward = tailless_norm
